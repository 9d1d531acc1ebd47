"""The process that imports the stack once and forks ranks, and the launcher's handle on it."""

import contextlib
import gc
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from nemo_distill.launch import rank
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.stopping import STOP_SIGNALS
from nemo_distill.versions import require_stack


class Server:
    """Ends when the launcher does, however that happens, and takes its ranks with it."""

    def __init__(self, accelerator: str) -> None:
        self._requests, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = (theirs.fileno(), lifeline)
        # This very copy of the package, installed or not, and nothing else from the folder that holds it.
        start = (
            f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); import nemo_distill; "
            f"del sys.path[0]; from {__name__} import serve; serve()"
        )
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", start, accelerator, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        theirs.close()
        os.close(lifeline)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def output(self) -> str:
        """What importing the stack printed."""
        return os.pread(self._output.fileno(), 1 << 20, 0).decode(errors="replace")

    def fork(self) -> Connection:
        """The connection to a new rank, which says `Started` once the stack is imported."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # If the server is gone, the connection's end will tell.
            socket.send_fds(self._requests, [b"!"], [theirs.fileno()])
        return Connection(ours.detach())


_SERVERS: dict[str, Server] = {}


def server_for(accelerator: str) -> Server:
    """Started at the first call. Later runs of the same program share it."""
    if accelerator not in _SERVERS or not _SERVERS[accelerator].is_alive:
        require_stack()
        _SERVERS[accelerator] = Server(accelerator)
    return _SERVERS[accelerator]


def _end_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(0)


def serve() -> None:
    accelerator, requests, lifeline = sys.argv[1], socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3])
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_end_with_launcher, args=(lifeline,), daemon=True).start()
    gc.disable()  # The import makes millions of objects, and all of them stay.
    if accelerator == "cpu":
        from nemo_distill.portable.stack import import_stack

        import_stack(cpu=True)
        for function in Entrypoint:
            pkgutil.resolve_name(function)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server = os.getpid()
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            requests.close()
            os.set_inheritable(descriptors[0], False)
            rank.live(Connection(descriptors[0]), server)
        os.close(descriptors[0])
