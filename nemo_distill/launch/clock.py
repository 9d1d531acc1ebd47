"""How a rank knows when to stop: by a signal, or by its deadline."""

import contextlib
import signal
import time
from collections.abc import Iterator

from nemo_distill.launch.stopping import STOP_SIGNALS

_stop_requested = False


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

    def is_out_of_time(self) -> bool:
        """Whether work under way must be given up, as there is just time left to save."""
        return _stop_requested or time.time() + 1.5 * self.seconds["save"] + 1 > self._deadline

    def must_stop(self) -> bool:
        return _stop_requested or time.time() + 1.5 * sum(self.seconds.values()) + 1 > self._deadline
