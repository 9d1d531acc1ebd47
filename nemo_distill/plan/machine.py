"""The device of a rank and the memory of its node: as this machine has them, as a recipe names them, or assumed."""

import dataclasses

from nemo_distill.launch.hardware import gpus, main_memory
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.hardware import GPUS, Chip, known_gpu
from nemo_distill.specs.layout import Layout

CPU_RANK = 300 << 20  # what a forked rank holds beside its tensors
_USABLE = 0.92  # of a GPU; the rest goes to CUDA, NCCL and fragmentation
_CPU = Chip(0, 0.2, 0.2, 10, 1, 1)  # a rank with a few cores, and gloo
_ASSUMED = "h100"


@dataclasses.dataclass(frozen=True)
class Machine:
    name: str
    chip: Chip
    knows_memory: bool
    knows_speed: bool
    node_memory: float | None
    """In bytes, if it is known."""

    @classmethod
    def of(cls, recipe: Recipe, accelerator: str, elsewhere: bool) -> "Machine":
        """`elsewhere`: the work will be done on another machine, which the recipe may describe."""
        given, here = recipe.hardware, gpus()
        node = given.node_memory and given.node_memory * 2**30
        node = node if elsewhere else min(node or main_memory(), main_memory())
        if accelerator == "cpu":
            return cls("CPU", _CPU, True, False, node or main_memory())
        is_here = bool(here.memory) and not (elsewhere and (given.gpu or given.gpu_memory))
        known = known_gpu(here.name) if is_here else given.gpu
        chip, memory = GPUS[known or _ASSUMED], here.memory / 2**30 if here.memory and is_here else given.gpu_memory
        chip = chip._replace(memory=memory or chip.memory)
        if tflops := given.tflops if elsewhere or not given.gpu else None:
            chip = chip._replace(tflops=tflops, fp32_tflops=tflops)
        name = known.upper() if known else here.name if is_here else "GPU"
        return cls(name, chip, bool(known or memory), bool(known or tflops), node)

    def capacity(self, layout: Layout) -> float:
        """The bytes that a rank's tensors may take."""
        if layout.accelerator == "cpu":
            return (self.node_memory or 0) / layout.devices - CPU_RANK
        return _USABLE * self.chip.memory * 2**30

    def flops(self, precision: str) -> float:
        return 1e12 * (self.chip.tflops if precision == "bf16" else self.chip.fp32_tflops)

    def described(self, precision: str) -> str:
        memory, speed = f"{self.chip.memory:.4g} GiB", f"{self.flops(precision) / 1e12:g} TFLOP/s in {precision}"
        if self.chip is _CPU:
            return f"CPU ranks, each taken to have {speed}"
        if not (self.knows_memory or self.knows_speed):
            return f"an H100 of {memory} and {speed} is assumed; name yours in hardware.gpu"
        guess = " (assumed)"
        return f"{self.name}, {memory}{'' if self.knows_memory else guess}, {speed}{'' if self.knows_speed else guess}"
