"""The `hardware` section, and the GPUs that it can name."""

import re
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator

from nemo_distill.errors import suggestion
from nemo_distill.recipe.values import Section


class Chip(NamedTuple):
    """Nominal figures. Rates are in GB/s, and in one direction."""

    memory: float
    """GiB."""
    tflops: float
    """Dense, in bf16."""
    fp32_tflops: float
    memory_rate: float
    link_rate: float
    """To the other GPUs of its node."""
    network_rate: float
    """To other nodes, for each GPU of a usual node."""


GPUS = {
    "a10g": Chip(22, 70, 31, 600, 32, 3),
    "a100": Chip(80, 312, 19.5, 2039, 300, 25),
    "a100-40gb": Chip(40, 312, 19.5, 1555, 300, 25),
    "b200": Chip(179, 2250, 75, 7700, 900, 50),
    "gh200": Chip(95, 989, 67, 4000, 150, 25),
    "h100": Chip(80, 989, 67, 3350, 450, 50),
    "h100-nvl": Chip(93, 835, 60, 3900, 64, 25),
    "h100-pcie": Chip(80, 756, 51, 2000, 64, 25),
    "h200": Chip(140, 989, 67, 4800, 450, 50),
    "l4": Chip(22, 121, 30, 300, 32, 3),
    "l40s": Chip(45, 362, 92, 864, 32, 6),
    "rtx-4090": Chip(24, 165, 83, 1008, 32, 3),
}


def _words(name: str) -> set[str]:
    return set(re.split(r"[^a-z0-9]+", name.lower().replace("rtx", "rtx "))) - {""}


def known_gpu(name: str) -> str | None:
    """The entry of `GPUS` for a name as CUDA, Slurm or a user spells it, such as `NVIDIA A100-SXM4-40GB`."""
    return max((known for known in GPUS if _words(known) <= _words(name)), key=len, default=None)


class Hardware(Section):
    gpu: Literal[tuple(GPUS)] | None = None  # type: ignore[valid-type]
    """The GPU that `check`, `plan` and `submit` plan for. Default: this machine's, or else an H100 is assumed."""
    gpu_memory: float | None = Field(default=None, gt=0, le=4096)
    """GiB of one GPU. Default: that of `gpu`."""
    tflops: float | None = Field(default=None, gt=0)
    """Its dense peak, in the run's precision. Default: that of `gpu`."""
    efficiency: float | None = Field(default=None, gt=0, le=1)
    """The share of that peak which a rank reaches while it computes. Default: as a run has measured it, or else 0.5."""
    node_memory: float | None = Field(default=None, gt=0)
    """GiB of main memory that a job can have on a node."""
    force: bool = False
    """Start even what is far from fitting in memory, by the estimate. `submit --force` sets it."""

    @field_validator("gpu", mode="before")
    @classmethod
    def _as_known(cls, given: Any) -> Any:
        if not (known := known_gpu(str(given))):
            raise ValueError(
                f"{str(given)!r} is not known; {suggestion(str(given), GPUS)}; or give gpu_memory and tflops"
            )
        sizes = [int(word[:-2]) for word in _words(str(given)) if re.fullmatch(r"\d+gb", word)]
        if any(abs(size - GPUS[known].memory) > 0.1 * size for size in sizes):
            raise ValueError(f"{known} has {GPUS[known].memory:g} GiB, unlike {str(given)!r}; give that in gpu_memory")
        return known

    @property
    def names_gpu(self) -> bool:
        return bool(self.gpu or self.gpu_memory or self.tflops)
