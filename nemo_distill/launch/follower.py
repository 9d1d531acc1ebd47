"""A task other than the first: it starts the ranks that the leader asks for, and passes their messages on."""

import os
from multiprocessing.connection import Connection, wait

from nemo_distill.errors import RankLost
from nemo_distill.launch.local import LocalRanks
from nemo_distill.launch.messages import Call, LookFor, Shutdown, Started, StopRequested
from nemo_distill.launch.rendezvous import join_leader
from nemo_distill.launch.stopping import on_stop_signal
from nemo_distill.launch.tasks import Task


def _obey(task: Task, leader: Connection) -> Shutdown:
    ranks: LocalRanks | None = None
    stop_requests: list[StopRequested] = []
    try:
        with on_stop_signal(lambda: stop_requests.append(StopRequested())):
            while True:
                while stop_requests:
                    leader.send(stop_requests.pop())
                for connection in wait([leader, *(ranks.connections if ranks else ())], timeout=0.1):
                    if connection is leader:
                        order = leader.recv()
                        if isinstance(order, Shutdown):
                            return order
                        if isinstance(order, StopRequested) and ranks:
                            ranks.ask_to_stop()
                        elif isinstance(order, Call):
                            ranks = LocalRanks(order, task)
                        elif isinstance(order, LookFor):
                            leader.send(LookFor([file for file in order.files if not os.path.exists(file)]))
                        elif order is None:  # The call is over.
                            if ranks:
                                ranks.close()
                            leader.send(None)
                    elif ranks and connection in ranks.connections:
                        message = ranks.receive(connection)
                        if not isinstance(message, Started):
                            leader.send(message)
    finally:
        if ranks:
            ranks.close()


def follow(task: Task, timeout: float) -> None:
    """Ends as the leader does, but without a message, so that the user sees it once."""
    with join_leader(task, timeout) as leader:
        try:
            error = _obey(task, leader).error
        except (EOFError, OSError):
            raise RankLost(f"task {task.number} stops, as the first task is gone") from None
        if error:
            leader.poll(3)  # The starter may end all tasks when one fails: let the leader speak first.
            raise error()
