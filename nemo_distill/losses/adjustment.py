"""What some models do to the product of their output layer. Shapes: n tokens, v rows of that layer on this rank."""

import dataclasses
import functools

import torch
from torch import Tensor

from nemo_distill.losses import passes
from nemo_distill.losses.compilation import tuned


@dataclasses.dataclass(frozen=True)
class LogitAdjustment:
    """The logits are `soft_cap * tanh(scale * (product + bias) / soft_cap)`, or without a cap what is inside it."""

    bias: Tensor | None = None
    """[v], split over ranks as the output layer's rows are."""
    scale: float = 1.0
    soft_cap: float | None = None

    def apply(self, logits_nv: Tensor, compile: bool = False) -> None:
        """In place, on a rank's first columns."""
        if not logits_nv.numel() or (self.bias is None and self.scale == 1 and self.soft_cap is None):
            return
        scalar = functools.partial(torch.full, (), dtype=torch.float32, device=logits_nv.device)
        bias_nv = None if self.bias is None else self.bias[: logits_nv.shape[1]].expand_as(logits_nv)
        soft_cap = None if self.soft_cap is None else scalar(self.soft_cap)
        tuned(passes.adjust_logits, compile)(logits_nv, bias_nv, scalar(self.scale), soft_cap)
