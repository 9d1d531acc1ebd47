"""The ranks that one launcher starts on its own machine."""

import contextlib
import os
import signal
import sys
from multiprocessing.connection import Connection

from nemo_distill.errors import RankLost, RunFailed
from nemo_distill.launch.messages import Call, Failed, Started
from nemo_distill.launch.rank_io import TIMED_OUT
from nemo_distill.launch.server import server_for
from nemo_distill.launch.tasks import Task

_NCCL_TIMEOUT = b"Watchdog caught collective operation timeout"  # torch logs this, and then aborts the process


def _threads(call: Call, local_ranks: int) -> int:
    """A rank's share of the cores. If each rank is a task of Slurm's, this process may have only that share."""
    cores, booked = len(os.sched_getaffinity(0)), os.environ.get("SLURM_CPUS_PER_TASK", "")
    if booked.isdecimal() and "SLURM_STEP_ID" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ:
        return max(1, min(cores, int(booked)) // local_ranks)
    return max(1, cores // call.layout.devices)


class LocalRanks:
    def __init__(self, call: Call, task: Task | None) -> None:
        """Start this task's share of the call's ranks, or without a task all of them."""
        each = call.layout.ranks // (task.count if task else 1)
        first = each * task.number if task else 0
        ranks = range(first, first + each)
        self._call, self._server, self._threads = call, server_for(call.layout.accelerator), _threads(call, each)
        self._process_ids: dict[Connection, int] = {}
        self.connections = {self._server.fork(): rank for rank in ranks}
        call.logs.mkdir(parents=True, exist_ok=True)
        self._log_sizes = {rank: call.log(rank).stat().st_size if call.log(rank).is_file() else 0 for rank in ranks}

    @property
    def have_started(self) -> bool:
        return len(self._process_ids) == len(self.connections)

    def receive(self, connection: Connection) -> object:
        """The next message of the rank on this connection."""
        rank = self.connections[connection]
        try:
            message = connection.recv()
            if isinstance(message, Started):
                self._process_ids[connection] = message.process_id
                connection.send((self._call, rank, self._threads, dict(os.environ), os.getcwd(), sys.path))
        except (EOFError, OSError):
            del self.connections[connection]
            return Failed(self._death(rank, self._process_ids.pop(connection, None)), died=True)
        return message

    def _death(self, rank: int, process_id: int | None) -> RunFailed:
        if process_id is None:
            return RunFailed(f"NeMo could not be imported:\n{self._server.output()[-2000:]}")
        log, remedy = self._call.log(rank), "The same command goes on from the last checkpoint."
        with contextlib.suppress(OSError), log.open("rb") as file:
            file.seek(self._log_sizes[rank])
            if _NCCL_TIMEOUT in file.read():
                return RankLost(f"rank {rank} was ended by NCCL; see {log}. {TIMED_OUT} {remedy}")
        return RankLost(f"rank {rank} was killed, perhaps for lack of memory; see {log}. {remedy}")

    def ask_to_stop(self) -> None:
        self.signal(signal.SIGUSR1)  # Lightning has its own ideas about SIGTERM.

    def signal(self, number: int) -> None:
        for process_id in self._process_ids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process_id, number)

    def close(self) -> None:
        """End all ranks, and wait until none can write any more."""
        self.signal(signal.SIGKILL)
        for connection in self.connections:
            with connection, contextlib.suppress(EOFError, OSError):
                while connection in self._process_ids and connection.poll(30):
                    connection.recv_bytes()
        self.connections, self._process_ids = {}, {}
