"""How the tasks of one `torchrun` or `srun` connect to the first.

It listens on a free port, and leaves the address and a secret in a file that only the user can read.
"""

import contextlib
import json
import os
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

from nemo_distill.errors import RunFailed
from nemo_distill.launch.tasks import Task
from nemo_distill.storage import digest, home, write_file

_NO_RENDEZVOUS = (
    "the {task.count} tasks of {task.starter} did not find each other through {folder}; set NEMO_DISTILL_HOME to a "
    "folder that all nodes share, and MASTER_ADDR to an address of the first node, or raise parallel.timeout"
)


def leader_host(task: Task) -> str:
    return "127.0.0.1" if task.nodes == 1 else os.environ.get("MASTER_ADDR") or socket.gethostname()


def _own_address(task: Task) -> str:
    host = leader_host(task)
    return host if host.startswith("127.") else ""


@contextlib.contextmanager
def reserved_port(address: str) -> Iterator[int]:
    """A free port for another process to listen on. During the block, the system hands it to no one else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def rank_rendezvous(task: Task | None) -> Iterator[str]:
    """Where the ranks of one call find each other: a file on one node, and a port of the first among several."""
    if task and task.nodes > 1:
        with reserved_port(_own_address(task)) as port:
            yield f"tcp://{leader_host(task)}:{port}"
    else:
        with tempfile.TemporaryDirectory() as scratch:
            yield f"{scratch}/store"


def _rendezvous_file(task: Task) -> Path:
    folder = home() / f"launches-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / digest(task.launch)


def await_followers(task: Task, timeout: float) -> dict[int, Connection]:
    """The connection to each other task, by its number."""
    rendezvous_file, secret = _rendezvous_file(task), secrets.token_hex()
    followers: dict[int, Connection] = {}
    with socket.create_server((_own_address(task), 0), backlog=task.count) as listener:
        listener.settimeout(timeout)
        write_file(rendezvous_file, json.dumps([leader_host(task), listener.getsockname()[1], secret]))
        try:
            while len(followers) < task.count - 1:
                connection = Connection(listener.accept()[0].detach())
                with contextlib.suppress(AuthenticationError, EOFError, OSError):
                    if connection.poll(10) and connection.recv_bytes(16) == b"hello":
                        deliver_challenge(connection, secret.encode())
                        answer_challenge(connection, secret.encode())
                        followers[connection.recv()] = connection
        except TimeoutError:
            raise RunFailed(_NO_RENDEZVOUS.format(task=task, folder=rendezvous_file.parent)) from None
        finally:
            rendezvous_file.unlink()
    return followers


def join_leader(task: Task, timeout: float) -> Connection:
    rendezvous_file, until = _rendezvous_file(task), time.time() + timeout
    while time.time() < until:
        # The file may not be there yet, or be left from an earlier launch.
        with contextlib.suppress(AuthenticationError, EOFError, OSError):
            os.listdir(rendezvous_file.parent)  # NFS would otherwise remember the file's absence.
            host, port, secret = json.loads(rendezvous_file.read_text())
            connected = socket.create_connection((host, port), timeout=10)
            connected.settimeout(None)
            connection = Connection(connected.detach())
            connection.send_bytes(b"hello")
            if connection.poll(60):
                answer_challenge(connection, secret.encode())
                deliver_challenge(connection, secret.encode())
                connection.send(task.number)
                return connection
        time.sleep(0.1)
    raise RunFailed(_NO_RENDEZVOUS.format(task=task, folder=rendezvous_file.parent))
