"""What passes between a launcher and its ranks, and between the leader and its followers."""

import dataclasses
from pathlib import Path

from nemo_distill.errors import DistillError
from nemo_distill.specs.layout import Layout


@dataclasses.dataclass(frozen=True)
class Call:
    """A function for each rank of a group to run."""

    function: str
    """As `module:name`, so that the launcher need not import it."""
    arguments: bytes
    layout: Layout
    rendezvous: str
    """Where the ranks find each other: a file's path, or `tcp://host:port`."""
    logs: Path
    can_stop: bool = False
    """A signal asks the function to stop, and does not end it."""
    layers: str = "auto"
    precision: str = "auto"
    """These two, from the recipe, are needed before the stack is imported."""

    def log(self, rank: int) -> Path:
        return self.logs / f"{self.function.rpartition(':')[2]}-rank{rank}.log"


@dataclasses.dataclass(frozen=True)
class Progress:
    label: str
    done: int
    total: int | None


@dataclasses.dataclass(frozen=True)
class Notice:
    text: str


@dataclasses.dataclass(frozen=True)
class RunsOn(Notice):
    """The layers, attention kernel and versions that the ranks use."""

    layers: str


@dataclasses.dataclass(frozen=True)
class Started:
    process_id: int


@dataclasses.dataclass(frozen=True)
class Alive:
    """A heartbeat."""

    rank: int


@dataclasses.dataclass(frozen=True)
class Finished:
    result: object


@dataclasses.dataclass(frozen=True)
class Failed:
    error: DistillError
    died: bool = False
    """The process ended without a word. Its peers' errors are then only echoes."""


@dataclasses.dataclass(frozen=True)
class StopRequested:
    """A task got a signal."""


@dataclasses.dataclass(frozen=True)
class LookFor:
    """The leader asks whether a follower's node has these files, and is told those that it lacks."""

    files: list[Path]


@dataclasses.dataclass(frozen=True)
class Shutdown:
    """The leader's last message: how the command ended, if not well."""

    error: type[DistillError] | None
