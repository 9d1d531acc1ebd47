"""Notices ranks that have frozen, and work that has stalled."""

import time
from collections.abc import Iterator

from nemo_distill.errors import RankLost, Stopped, listing
from nemo_distill.launch.messages import Alive, Notice

FROZEN_SECONDS = 20.0  # without a heartbeat
QUIET_SECONDS = 300.0  # without progress


class Watch:
    """Its clock runs only while the launcher does, so a job that is suspended as a whole is not frozen."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._looked, self._now = timeout, time.monotonic(), 0.0
        self._beats: dict[int, float] = {}
        self._named: set[int] = set()
        self._progress, self._quiet_limit = 0.0, QUIET_SECONDS
        self._asked_to_stop: float | None = None

    def heard(self, message: object) -> None:
        if isinstance(message, Alive):
            self._beats[message.rank] = self._now
            self._named.discard(message.rank)
        else:
            self._progress, self._quiet_limit = self._now, QUIET_SECONDS

    def stop_was_asked(self) -> None:
        self._asked_to_stop = self._now if self._asked_to_stop is None else self._asked_to_stop

    def look(self) -> Iterator[Notice]:
        """What to tell the user. Raises when waiting has no more use."""
        self._now += min(time.monotonic() - self._looked, 1.0)
        self._looked = time.monotonic()
        frozen = {rank: self._now - last for rank, last in self._beats.items() if self._now - last > FROZEN_SECONDS}
        silence = f"No sign of life from rank {listing(sorted(frozen))} for {max(frozen.values(), default=0):.0f} s"
        goes_on = "The same command goes on from the last checkpoint."
        if self._asked_to_stop is not None and frozen:
            raise Stopped(f"{silence}, so nothing more is saved. {goes_on}")
        if self._asked_to_stop is not None and self._now - self._asked_to_stop > self._timeout:
            raise Stopped(f"The ranks did not stop within parallel.timeout, and were ended. {goes_on}")
        if max(frozen.values(), default=0) > self._timeout:
            raise RankLost(f"{silence}, which is more than parallel.timeout. {goes_on}")
        if frozen.keys() - self._named:
            self._named |= frozen.keys()
            yield Notice(f"warning: {silence}. It is given parallel.timeout; a signal ends the command at once.")
        if self._now - self._progress > self._quiet_limit:
            yield Notice(f"The ranks have reported no progress for {self._quiet_limit / 60:.0f} minutes.")
            self._quiet_limit *= 2
