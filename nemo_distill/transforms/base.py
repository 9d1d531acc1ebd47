"""The interface of a student transform."""

import abc
from pathlib import Path

from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn

from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.plan.job import Export


class StudentTransform(abc.ABC):
    penalties: dict[str, float] = {}
    """The weights, by metric name, of the loss terms that `finalize_grads` adds."""

    @abc.abstractmethod
    def apply(self, chunk: GPTModel) -> None:
        """Change one pipeline chunk in place, before DDP wraps it and before its weights are loaded."""

    def owns(self, key: str) -> bool:
        """Whether it added this tensor. Starting weights lack those, and checkpoints hold them, trained or not."""
        return False

    def finalize_grads(self, chunks: list[nn.Module]) -> dict[str, Tensor]:
        """Called on all ranks with the finished `main_grad`s. Returns this rank's part of each of the `penalties`."""
        return {}

    def export(self, tensors: LazyTensors, export: Export, to: Path) -> LazyTensors:
        """Plain weights from those of the whole transformed model. It may write a folder of its own under `to`."""
        return tensors
