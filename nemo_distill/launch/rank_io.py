"""A rank's end of the connection to its launcher."""

import contextlib
import os
import re
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from nemo_distill.errors import DistillError, RankLost, RunFailed
from nemo_distill.launch.messages import Alive, Failed
from nemo_distill.storage import full_disk, home

TIMED_OUT = "It waited too long for another rank. If that one was only slow, raise parallel.timeout."
_BEAT_SECONDS = 2
# How torch, gloo, NCCL and CUDA tell of a peer that has gone, or of a broken device.
_OF_HARDWARE = re.compile(
    r"^Dist(Network|Store)Error|Connection (closed|reset) by peer|Timed out waiting|nccl(Remote|System)Error"
    r"|uncorrectable (ECC|NVLink) error|unspecified launch failure|busy or unavailable"
)

_connection: Connection
_log: Path
_sending = threading.Lock()


def connect(connection: Connection, log: Path, rank: int) -> None:
    global _connection, _log
    _connection, _log = connection, log
    threading.Thread(target=_beat, args=(rank,), name="heartbeat", daemon=True).start()


def _send(message: object) -> None:
    with _sending:
        _connection.send(message)


def _beat(rank: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            _send(Alive(rank))
            time.sleep(_BEAT_SECONDS)


def report(event: object) -> None:
    """Tell the user of progress or of a row of metrics. The first rank speaks for all."""
    if os.environ["RANK"] == "0":
        _send(event)


def end(outcome: object) -> NoReturn:
    """Hand over the outcome and wait to be ended, so that no peer meets a closed connection and fails too."""
    with contextlib.suppress(OSError, EOFError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, EOFError):
        _send(outcome)
        _connection.recv()
    os._exit(0)


def fail(error: BaseException) -> NoReturn:
    with contextlib.suppress(OSError):  # The disk may be full.
        traceback.print_exception(error)
    if not isinstance(error, DistillError):
        lines = f"{type(error).__name__}: {error}".strip().splitlines()
        summary = " ".join(lines[:1] + lines[1:][-1:])[:600]
        advice = f"\n{TIMED_OUT}" if re.search("timed out|timeout", summary, re.IGNORECASE) else ""
        kind = RankLost if _OF_HARDWARE.search(f"{type(error).__name__}: {error}") else RunFailed
        failure = kind(f"rank {os.environ['RANK']} failed: {summary}{advice}\nThe traceback is in {_log}")
        error = full_disk(_log.parent) or full_disk(home()) or failure
    end(Failed(error))
