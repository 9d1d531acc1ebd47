"""Runs functions on ranks, and turns their outcomes into one."""

import contextlib
import dataclasses
import math
import pickle
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from nemo_distill.errors import DistillError, RankLost, RunFailed, Stopped
from nemo_distill.launch import rendezvous
from nemo_distill.launch.follower import follow
from nemo_distill.launch.local import LocalRanks
from nemo_distill.launch.messages import (
    Alive,
    Call,
    Failed,
    Finished,
    LookFor,
    Notice,
    Shutdown,
    Started,
    StopRequested,
)
from nemo_distill.launch.stopping import Interrupted, on_stop_signal, stop_at_once, stoppable
from nemo_distill.launch.tasks import Task, this_task
from nemo_distill.launch.watch import Watch
from nemo_distill.specs.layout import Layout

Listener = Callable[[object], None]
_ECHO_SECONDS = 0.3
# A failed command's connections stay open until the process ends, which tells the followers that it has spoken.
_LINGERING: list[Connection] = []


@dataclasses.dataclass(eq=False)
class Launcher:
    logs: Path
    task: Task | None = None
    followers: dict[int, Connection] = dataclasses.field(default_factory=dict)
    timeout: float = math.inf
    """How long a frozen rank is waited for."""

    def run_single_process(self, function: str, *arguments: object, listener: Listener = lambda event: None) -> Any:
        """Run a function that needs the stack in one CPU process of this machine."""
        return Launcher(self.logs, timeout=self.timeout).on_ranks(function, arguments, Layout("cpu"), listener)

    def on_ranks(
        self, function: str, arguments: tuple[object, ...], layout: Layout, listener: Listener, **settings: Any
    ) -> Any:
        """Run a function on each rank, and give the first rank's result. `settings` are further fields of `Call`."""
        with rendezvous.rank_rendezvous(self.task) as place:
            call = Call(function, pickle.dumps(arguments), layout, place, self.logs, **settings)
            ranks = LocalRanks(call, self.task)
            try:
                self._tell(call)
                return self._outcome(ranks, layout.ranks, listener, call.can_stop)
            finally:
                self._tell(None)
                ranks.close()
                for connection in self.followers.values():
                    with contextlib.suppress(EOFError, OSError):
                        while connection.poll(60) and connection.recv() is not None:
                            pass

    def all_nodes_have(self, files: list[Path]) -> bool:
        """Between two calls."""
        self._tell(LookFor(files))
        lacking = []
        for number, connection in self.followers.items():
            try:
                while not isinstance(answer := connection.recv(), LookFor):
                    if isinstance(answer, StopRequested):
                        stop_at_once()
            except (EOFError, OSError):
                raise RankLost(f"task {number} was killed; the same command goes on from the last checkpoint") from None
            lacking += answer.files
        return not lacking

    def _tell(self, order: object) -> None:
        for connection in self.followers.values():
            with contextlib.suppress(OSError):
                connection.send(order)

    def _messages(self, ranks: LocalRanks, timeout: float) -> Iterator[object]:
        tasks = {connection: number for number, connection in self.followers.items()}
        connection: Any
        for connection in wait([*ranks.connections, *tasks], timeout):
            try:
                yield connection.recv() if connection in tasks else ranks.receive(connection)
            except (EOFError, OSError):
                del self.followers[tasks[connection]]
                problem = f"task {tasks[connection]} was killed; the same command goes on from the last checkpoint"
                yield Failed(RankLost(problem), died=True)

    def _outcome(self, ranks: LocalRanks, count: int, listener: Listener, can_stop: bool) -> object:
        stop_requests: list[StopRequested] = []
        results: list[object] = []
        failures: list[Failed] = []
        until, watch = math.inf, Watch(self.timeout)
        with on_stop_signal(lambda: stop_requests.append(StopRequested())):
            while len(results) < count and time.monotonic() < until:
                for message in self._messages(ranks, timeout=0.05):
                    watch.heard(message)
                    if isinstance(message, Finished):
                        results.append(message.result)
                    elif isinstance(message, Failed):
                        failures.append(message)
                        until = min(until, time.monotonic() + (_ECHO_SECONDS if count > 1 else 0))
                    elif isinstance(message, StopRequested):
                        stop_requests.append(message)
                    elif not isinstance(message, Started | Alive):
                        listener(message)
                if stop_requests and not (can_stop and ranks.have_started):
                    stop_at_once()
                if stop_requests and can_stop and not failures:
                    listener(Notice("Stopping after this step; Ctrl-C twice stops at once, without saving."))
                    ranks.ask_to_stop()
                    self._tell(stop_requests[0])
                    stop_requests.clear()
                    watch.stop_was_asked()
                for notice in watch.look():
                    listener(notice)
        if failures:
            raise max(failures, key=lambda failure: failure.died).error
        return next((result for result in results if result is not None), None)


def run_as_leader(work: Callable[[Launcher], object], logs: Path, timeout: float) -> None:
    """Do `work` in this process, or, if it is a later task of `torchrun` or `srun`, serve the task that does.

    The tasks wait for each other for `timeout` seconds.
    """
    task = this_task()
    with stoppable():
        if task and task.number:
            follow(task, timeout)
            return
        followers = rendezvous.await_followers(task, timeout) if task and task.count > 1 else {}
        launcher = Launcher(logs, task, followers, timeout)
        try:
            work(launcher)
        except BaseException as error:
            kind = Stopped if isinstance(error, Interrupted) else type(error)
            launcher._tell(Shutdown(kind if issubclass(kind, DistillError) else RunFailed))
            _LINGERING.extend(followers.values())
            raise
        launcher._tell(Shutdown(None))
