"""How long a whole command takes, at an efficiency that is given, was measured by a run, or is assumed."""

import contextlib
import math
from pathlib import Path
from typing import NamedTuple

from nemo_distill.arithmetic import ceil_div
from nemo_distill.data.corpus import HELD_OUT
from nemo_distill.errors import Damaged
from nemo_distill.launch.sbatch import working_seconds
from nemo_distill.plan.speed import ASSUMED_EFFICIENCY, StepTime
from nemo_distill.plan.workload import Workload
from nemo_distill.recipe import Recipe
from nemo_distill.storage import digest, home, read_versioned, write_json

FORMAT = 1
_FORWARD_SHARE = 0.5  # of a training step, for as many tokens of validation
_EFFICIENCIES = 1e-6, 1e3


class Efficiency(NamedTuple):
    share: float
    origin: str
    is_assumed: bool = False

    def __str__(self) -> str:
        return f"{100 * self.share:.3g}% of the peak while a rank computes, {self.origin}"


def _note(work: Workload) -> Path:
    """A measurement holds for a device, these models and this length, in any layout."""
    recipe, student = work.recipe, work.constraints.models.get("student")
    teachers = [one.weights or one.url for one in recipe.named_teachers.values()]
    sizes = student and (student.num_layers, student.hidden_size, student.parameters)
    device = work.machine.name, work.machine.flops(recipe.train.precision)
    return home() / "speeds" / digest(device, recipe.train.precision, recipe.data.seq_length, sizes, teachers)


def efficiency_of(work: Workload) -> Efficiency:
    if given := work.recipe.hardware.efficiency:
        return Efficiency(given, "as hardware.efficiency says")
    with contextlib.suppress(Damaged):
        noted = read_versioned(_note(work), FORMAT)
        return Efficiency(noted["efficiency"], f"as measured in {noted['run']}")
    return Efficiency(ASSUMED_EFFICIENCY, "which is an assumption until a run has measured it", is_assumed=True)


def measured_efficiency(work: Workload, step_seconds: float) -> float | None:
    """That at which the estimate of a step is what it took. It is kept for later plans. None if there is none."""
    low, high = _EFFICIENCIES
    if not StepTime(work, high).seconds().total < step_seconds < StepTime(work, low).seconds().total:
        return None
    while high > 1.0001 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if StepTime(work, middle).seconds().total > step_seconds else (low, middle)
    with contextlib.suppress(OSError):
        write_json(_note(work), {"format": FORMAT, "efficiency": low, "run": work.recipe.output_dir})
    return low


def _batches(work: Workload) -> float | None:
    """All of the command's work, in global batches."""
    recipe, amount = work.recipe, work.amount
    tokens = amount.sequence_tokens or recipe.data.seq_length
    guessed = HELD_OUT * (amount.sequences or (amount.steps or 0) * recipe.train.global_batch_size)
    held_out = min(recipe.data.validation_tokens / tokens, amount.validation_sequences or guessed)
    validation = held_out / recipe.train.global_batch_size
    if not work.constraints.trains:
        return amount.sequences and amount.sequences / recipe.train.global_batch_size + validation
    if not amount.steps:
        return None
    validations = 1 + ceil_div(amount.steps, recipe.train.eval_every or ceil_div(amount.steps, 10))
    return amount.steps + _FORWARD_SHARE * validations * validation


def hours_of(work: Workload, efficiency: float) -> float | None:
    """Of `run` or `cache`, without its starts. None while the amount of its work is unknown."""
    batches = _batches(work)
    return batches * StepTime(work, efficiency).seconds().total / 3600 if batches else None


def jobs_for(hours: float, recipe: Recipe) -> int:
    return max(math.ceil(3600 * hours / working_seconds(recipe)), 1)


def in_words(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.{1 if hours < 100 else 0}f} h"
    return f"{60 * hours:.0f} min" if hours >= 1 / 40 else f"{max(3600 * hours, 1):.0f} s"
