"""A rank's end of the line to its launcher, and its knowledge of when to stop."""

import contextlib
import errno
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import NoReturn

from nemo_distill.errors import DistillError, RunFailed
from nemo_distill.launch.messages import Failed
from nemo_distill.storage import home

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_line: Connection
_log = ""
_stop_requested = False


def connect(line: Connection, log: str) -> None:
    global _line, _log
    _line, _log = line, log


def report(event: object) -> None:
    """Tell the user of progress or of a row of metrics. The first rank speaks for all."""
    if os.environ["RANK"] == "0":
        _line.send(event)


def end(outcome: object) -> NoReturn:
    """Hand over the outcome and wait to be ended, so that no peer meets a closed connection and fails too."""
    with contextlib.suppress(OSError, EOFError):
        sys.stdout.flush()
    with contextlib.suppress(OSError, EOFError):
        _line.send(outcome)
        _line.recv()
    os._exit(0)


def _full_disk() -> RunFailed | None:
    """Found by trying, as torch reports a full disk as an "iostream error", and free space says nothing of a quota."""
    for folder in (os.path.dirname(_log), home()):
        try:
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(os.urandom(1 << 20))
                probe.flush()
                os.fsync(probe.fileno())
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return RunFailed(
                    f"cannot write to {folder}: {error.strerror}. Make room, and the same command goes on from what "
                    "was saved."
                )
    return None


def fail(error: BaseException) -> NoReturn:
    with contextlib.suppress(OSError):  # The disk may be full.
        traceback.print_exception(error)
    if not isinstance(error, DistillError):
        lines = f"{type(error).__name__}: {error}".strip().splitlines()
        summary = " ".join(lines[:1] + lines[1:][-1:])[:600]
        error = _full_disk() or RunFailed(f"rank {os.environ['RANK']} failed: {summary}\nThe traceback is in {_log}")
    end(Failed(error))


def listen_for_stop() -> None:
    def note(*_: object) -> None:
        global _stop_requested
        _stop_requested = True

    for number in STOP_SIGNALS:
        signal.signal(number, note)


class Clock:
    """Knows how long each kind of work took, and so whether another round of it fits before the deadline."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        # Until a save has been timed, a share of the time is set aside for one.
        self.seconds = {"save": min(120.0, 0.05 * (deadline - time.time()))}

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - started

    def must_stop(self) -> bool:
        return _stop_requested or time.time() + 1.5 * sum(self.seconds.values()) + 1 > self._deadline
