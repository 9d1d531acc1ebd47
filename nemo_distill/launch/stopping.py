"""What a launcher does on SIGTERM, SIGUSR1 and Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from nemo_distill.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class Interrupted(BaseException):
    """No `Exception`, which a library that is at work when the signal comes might catch, and report as its own."""


def stop_at_once() -> None:
    raise Interrupted


@contextlib.contextmanager
def on_stop_signal(react: Callable[[], None]) -> Iterator[None]:
    """A second Ctrl-C does not wait. Other signals may come twice for one stop request."""
    interrupted = False

    def handle(number: int, _frame: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT and interrupted:
            stop_at_once()
        interrupted |= number == signal.SIGINT
        react()

    may_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in STOP_SIGNALS if may_handle}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """A signal ends the block at once, with `Stopped`."""
    try:
        with on_stop_signal(stop_at_once):
            yield
    except Interrupted:
        raise Stopped("Stopped. The same command goes on from what was saved.") from None
