"""The main memory that a node needs."""

import math

from nemo_distill.families.weights import ModuleNames, weight_rules
from nemo_distill.launch.hardware import booked_memory, main_memory
from nemo_distill.plan.freezing import frozen_parameters
from nemo_distill.plan.machine import CPU_RANK
from nemo_distill.plan.memory import Parts, adapter_parameters, weight_bytes
from nemo_distill.plan.workload import Workload
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout

_GPU_RANK = 8 << 30  # allowed for the stack, CUDA, NCCL, the compiler and one block being read
_LAUNCHER = 3 << 30  # with the process that has imported the stack
_MARGIN = 1.2
SAVING = "a save in the background"


def checkpoint_size(recipe: Recipe, arch: Architecture) -> int:
    lora = recipe.student.lora
    frozen = 0 if lora else frozen_parameters(recipe.student.freeze, arch)
    trained = arch.num_layers * adapter_parameters(arch, lora.rank) if lora else arch.parameters - frozen
    return trained * 14 + frozen * 2 if recipe.train.precision == "bf16" else trained * 12 + frozen * 4


def largest_tensor(arch: Architecture) -> int:
    """In numbers."""
    rules = weight_rules(arch.model_copy(update={"num_layers": 1}), ModuleNames())
    return max(sum(rule.rows) * math.prod(rule.columns) for rule in rules)


def bare_memory(layout: Layout) -> int:
    """For models of no size."""
    return _LAUNCHER + layout.devices * (_GPU_RANK if layout.accelerator == "gpu" else 3 * CPU_RANK)


def streaming_memory(arch: Architecture) -> int:
    """For the one process that cuts, draws or exports a model, which may be stored in fp32."""
    return _LAUNCHER + 3 * 4 * largest_tensor(arch)


def _beside_ranks(work: Workload) -> dict[str, float]:
    """What a node's ranks hold for a while, one at a time."""
    layout, recipe, prune = work.layout, work.recipe, work.recipe.student.prune
    parts: dict[str, float] = {}
    if work.constraints.trains:  # Stages differ in size, hence the margin.
        share = checkpoint_size(recipe, work.constraints.models["student"]) / layout.nodes
        parts[SAVING] = share * (1.25 if layout.pipeline > 1 else 1)
    if work.uncut and work.measuring and prune and prune.parameters:
        own = work.measuring.layout
        rows = min(prune.calibration_rows, work.amount.sequences or prune.calibration_rows)
        states = rows * recipe.data.seq_length * work.uncut.hidden_size * weight_bytes(recipe)
        parts["the uncut model's states"] = (
            states / (own.data * own.context) * min(own.devices, own.ranks / own.pipeline)
        )
    return parts


def _ranks(work: Workload) -> float:
    return work.layout.devices * (_GPU_RANK if work.layout.accelerator == "gpu" else CPU_RANK + work.peak)


def host_memory(work: Workload, saves_in_background: bool = True) -> Parts:
    """By part, at the fullest time. A save needs no copy if it may hold up training."""
    extras = {name: size for name, size in _beside_ranks(work).items() if saves_in_background or name != SAVING}
    largest = dict(sorted(extras.items(), key=lambda item: item[1])[-1:])
    parts = {"launcher": _LAUNCHER} | {n: round(_MARGIN * s) for n, s in ({"ranks": _ranks(work)} | largest).items()}
    if work.constraints.trains:
        alone = streaming_memory(work.uncut or work.constraints.models["student"])
        return max(parts, {"cutting and exporting": alone}, key=lambda one: sum(one.values()))
    return parts


def least_host_memory(work: Workload) -> int:
    return sum(host_memory(work, saves_in_background=False).values())


def can_save_in_background(work: Workload) -> bool:
    return _ranks(work) + _beside_ranks(work)[SAVING] <= min(main_memory(), booked_memory())
