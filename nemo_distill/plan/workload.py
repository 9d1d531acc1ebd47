"""What a command's ranks hold and do, on which machine. Memory and time are estimated from this alone."""

import dataclasses
import functools

from nemo_distill.plan.constraints import LayoutConstraints
from nemo_distill.plan.machine import Machine
from nemo_distill.plan.memory import FORWARD, Decoded, Parts, importance_memory, memory_by_phase
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout

MEASURING = "measuring importance"


@dataclasses.dataclass(frozen=True)
class Amount:
    """Of work. None stands for unknown."""

    steps: int | None = None
    sequences: int | None = None
    """In the training data."""
    sequence_tokens: float | None = None
    """Their mean length."""
    validation_sequences: int | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    constraints: LayoutConstraints
    """Its recipe is as it was given, but for a resolved precision."""
    layout: Layout
    machine: Machine
    command: str = "run"
    decoded: dict[str, Decoded] = dataclasses.field(default_factory=dict)
    """What the student and the teacher are asked for."""
    uncut: Architecture | None = None
    """The model whose importance is yet to be measured."""
    amount: Amount = Amount()
    to_cache: tuple[TeacherSpec, ...] = ()
    """The teachers whose caches must be filled before a run."""
    shapes: tuple[Architecture, ...] = ()
    """Those that a budget allows the student, the largest first."""

    @property
    def recipe(self) -> Recipe:
        return self.constraints.recipe

    @property
    def capacity(self) -> float:
        return self.machine.capacity(self.layout)

    @functools.cached_property
    def own_phases(self) -> dict[str, Parts]:
        """The memory of the fullest rank, in the phases that have the command's layout."""
        own = self.constraints
        groups = [(one,) for one in own.apart] if own.apart and self.command == "cache" else [own.apart]  # in turn
        each = (memory_by_phase(self.recipe, self.layout, own.models, own.trains, self.decoded, g) for g in groups)
        phases = max(each, key=peak_of)
        if self.command == MEASURING:
            (arch,) = own.models.values()
            return {MEASURING: phases[FORWARD] | {"statistics": importance_memory(self.recipe, self.layout, arch)}}
        return {"decoding": phases["decoding"]} if self.command == "generate" and "decoding" in phases else phases

    @functools.cached_property
    def measuring(self) -> "Workload | None":
        """The uncut model on the same ranks: in the run's layout if it fits there, or else in the nearest."""
        if not self.uncut:
            return None
        constraints = LayoutConstraints({"uncut model": self.uncut}, self.recipe, trains=False)
        own = Workload(constraints, self.layout, self.machine, MEASURING)
        if not constraints.problem(self.layout) and own.fits:
            return own
        others = [dataclasses.replace(own, layout=layout) for layout in constraints.nearest(self.layout, resize=False)]
        return next((one for one in others if one.fits), None) or min(others, key=lambda one: one.peak)

    @functools.cached_property
    def filling(self) -> "Workload | None":
        """What `cache` would do first, with the same recipe."""
        if not self.to_cache:
            return None
        constraints = LayoutConstraints.of({}, list(self.to_cache), self.recipe, trains=False)
        return Workload(constraints, self.layout, self.machine, "cache", amount=self.amount)

    @property
    def phases(self) -> dict[str, Parts]:
        return (self.measuring.own_phases if self.measuring else {}) | self.own_phases

    @property
    def fullest_phase(self) -> str:
        phases = self.phases
        return max(phases, key=lambda name: sum(phases[name].values()))

    @property
    def peak(self) -> int:
        return peak_of(self.phases)

    @property
    def fits(self) -> bool:
        return peak_of(self.own_phases) <= self.capacity and (not self.measuring or self.measuring.fits)


def peak_of(phases: dict[str, Parts]) -> int:
    return max(sum(parts.values()) for parts in phases.values())
