"""A rank's life, from the fork to its outcome."""

import ctypes
import datetime
import logging
import os
import pickle
import pkgutil
import signal
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from nemo_distill.launch import rank_io
from nemo_distill.launch.clock import listen_for_stop
from nemo_distill.launch.messages import Call, Finished, Notice, Started

_PR_SET_PDEATHSIG = 1
_RENDEZVOUS = "NEMO_DISTILL_RENDEZVOUS"
_INHERITED = frozenset(os.environ)  # by the fork server, before the stack adds variables of its own


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        rank_io.report(Notice(record.getMessage()))


def open_store(timeout: float = 300) -> Any:
    """The store through which this rank finds the others, for which it waits `timeout` seconds. Collective."""
    import torch.distributed

    dist: Any = torch.distributed

    place, rank, ranks = os.environ[_RENDEZVOUS], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if not place.startswith("tcp://"):
        return dist.FileStore(place, ranks)
    host, _, port = place.removeprefix("tcp://").rpartition(":")
    return dist.TCPStore(host, int(port), ranks, is_master=rank == 0, timeout=datetime.timedelta(seconds=timeout))


def _take_environment(call: Call, rank: int, given: dict[str, str]) -> None:
    for name in _INHERITED - given.keys():  # The program has unset it since an earlier run.
        os.environ.pop(name, None)
    os.environ.update(given)
    places = {"RANK": rank, "LOCAL_RANK": rank % call.layout.devices, "GROUP_RANK": rank // call.layout.devices}
    places |= {"WORLD_SIZE": call.layout.ranks, "LOCAL_WORLD_SIZE": call.layout.devices}
    os.environ.update({name: str(value) for name, value in places.items()} | {_RENDEZVOUS: call.rendezvous})
    if call.layout.nodes == 1 or call.rendezvous.startswith("tcp://127."):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if call.layout.accelerator == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        os.environ.update(gpu_environment(call.precision, os.environ))


def gpu_environment(precision: str, given: Mapping[str, str]) -> dict[str, str]:
    """What a GPU rank adds to the user's environment."""
    ours = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # Megatron's overlap of communication relies on one queue of kernels.
    if "PYTORCH_ALLOC_CONF" not in given:  # Micro-batches of many lengths would fragment the memory.
        ours["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if precision == "fp32":  # Transformer Engine, and torch in NVIDIA's images, would multiply in TF32.
        ours["NVIDIA_TF32_OVERRIDE"] = "0"
    return {name: value for name, value in ours.items() if name not in given}


def _compute_with(threads: int) -> None:
    """Gives this thread an OpenMP team, and later threads none.

    Gloo's workers would start teams of their own. Once OpenMP has more threads than cores, they sleep after each
    operation instead of spinning, and waking them slows every step.
    """
    import torch

    os.environ["OMP_NUM_THREADS"] = str(threads)  # Without it, Lightning sets a number of its own.
    torch.get_num_threads()  # A thread takes the last number that any thread has set, at its first use of torch.
    torch.set_num_threads(threads)
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.set_num_threads, 1).result()


def _work(call: Call, threads: int) -> object:
    logging.getLogger("nemo_distill").addHandler(_Notices(logging.WARNING))
    if call.layout.accelerator == "gpu":  # Only now: the stack may start CUDA, which does not survive a fork.
        from nemo_distill.portable.stack import import_stack

        import_stack(cpu=False, layers=call.layers)
    _compute_with(int(os.environ.get("OMP_NUM_THREADS") or threads))
    return pkgutil.resolve_name(call.function)(*pickle.loads(call.arguments))


def live(connection: Connection, server: int) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != server:
            os._exit(1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        listen_for_stop()
        connection.send(Started(os.getpid()))
        call, rank, threads, environment, folder, search_path = connection.recv()
        rank_io.connect(connection, call.log(rank), rank)
        try:
            _take_environment(call, rank, environment)
            os.chdir(folder)
            sys.path += [entry for entry in search_path if entry and entry not in sys.path]
            with call.log(rank).open("a") as file:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(file.fileno(), stream.fileno())
            result = _work(call, threads)
        except BaseException as error:
            rank_io.fail(error)
        rank_io.end(Finished(result if rank == 0 else None))
    finally:
        os._exit(1)
