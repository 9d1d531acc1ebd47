"""What a launcher does on SIGTERM, SIGUSR1 and Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from nemo_distill.errors import Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def stop_at_once(*_: object) -> None:
    raise Stopped("Stopped. The same command goes on from what was saved.")


@contextlib.contextmanager
def on_stop_signal(react: Callable[[], None]) -> Iterator[None]:
    """A second Ctrl-C does not wait. Other signals may come twice without anyone's wish."""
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
