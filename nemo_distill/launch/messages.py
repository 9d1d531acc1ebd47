"""What passes between a launcher and its ranks."""

import dataclasses
from pathlib import Path

from nemo_distill.errors import DistillError


@dataclasses.dataclass(frozen=True)
class Call:
    """A function for each rank of a group to run."""

    function: str
    """As `module:name`, so that the launcher need not import it."""
    arguments: bytes
    accelerator: str
    nodes: int
    devices: int
    rendezvous: str
    """Where the ranks find each other: a file's path, or `tcp://host:port`."""
    log_stem: Path
    layers: str = "auto"
    precision: str = "auto"
    """These two, from the recipe, are needed before the stack is imported."""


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
