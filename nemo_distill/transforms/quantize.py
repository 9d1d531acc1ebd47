"""Quantisation-aware training: the linear layers round their weights and inputs, and gradients pass straight through.

`mtq.quantize` is not used. It skips in silence a layer whose `forward` is not Megatron's own, as `NormLinear`'s is, and
its scales differ between layouts where tensor ranks share a block.
"""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLP
from torch import Tensor, nn

from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.models.rounding import Quantizer, rounded_weight, rows_with_amax, weight_amax
from nemo_distill.plan.job import Export
from nemo_distill.portable.norms import NormLinear
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.quantization import LINEARS, Quantization, place_of
from nemo_distill.transforms.base import StudentTransform
from nemo_distill.transforms.quantized_folders import write_quantized


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Tensor, rounded: Tensor) -> Tensor:
        return rounded.view_as(plain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


@dataclasses.dataclass
class _Rounding:
    """No module, so that the model's tensors stay those of a plain one."""

    of_weight: Quantization | None
    of_input: Quantizer | None
    weight: Tensor | None = None
    """Rounded at its first use after an update."""


class _Quantized:
    rounding: _Rounding
    tp_group: Any

    def _forward_impl(self, input: Tensor, weight: Tensor, **options: Any) -> Any:
        own = self.rounding
        if own.of_weight:
            if own.weight is None:
                amax = weight_amax(weight.detach(), own.of_weight, self.tp_group, isinstance(self, RowParallelLinear))
                own.weight = rounded_weight(weight.detach(), amax, own.of_weight)
            weight = _StraightThrough.apply(weight, own.weight)
        if own.of_input:
            input = _StraightThrough.apply(input, own.of_input(input.detach()))
        return super()._forward_impl(input, weight, **options)  # type: ignore[misc]


class QuantNormLinear(_Quantized, NormLinear):
    pass


class QuantColumnLinear(_Quantized, ColumnParallelLinear):
    pass


class QuantRowLinear(_Quantized, RowParallelLinear):
    pass


class QuantExpert(MLP):
    def forward(self, hidden: Tensor, probabilities: Tensor) -> tuple[Tensor, None]:
        """Megatron weighs the input of `linear_fc2`. A server rounds that first, and weighs the output."""
        output, _ = super().forward(hidden)
        return (output * probabilities.unsqueeze(-1)).to(output.dtype), None


_QUANTIZED = {NormLinear: QuantNormLinear, ColumnParallelLinear: QuantColumnLinear, RowParallelLinear: QuantRowLinear}


class Quantize(StudentTransform):
    """Without `rounds_weights`, the weights are rounded already, or are being calibrated on."""

    def __init__(self, quantization: Quantization, arch: Architecture, rounds_weights: bool) -> None:
        self._quantization, self._arch, self._rounds_weights = quantization, arch, rounds_weights
        self._roundings: list[_Rounding] = []
        self.inputs: dict[tuple[int, int], Quantizer] = {}
        """This rank's, by their place in `Quantization.input_amax`."""

    def _input_quantizer(self, layer: int, name: str, device: torch.device) -> Quantizer | None:
        if not self._quantization.of_inputs:
            return None
        if (place := (layer, LINEARS.index(name))) not in self.inputs:
            self.inputs[place] = Quantizer.of(self._quantization, "input")
            if measured := self._quantization.input_amax:
                self.inputs[place].amax = torch.full((), measured[place[0]][place[1]], device=device)
        return self.inputs[place]

    def apply(self, chunk: GPTModel) -> None:
        for layer in chunk.decoder.layers:
            mlps = layer.mlp.experts.local_experts if self._arch.num_moe_experts else [layer.mlp]
            for expert in mlps if self._arch.num_moe_experts else ():
                expert.__class__ = QuantExpert
            for name in LINEARS:
                for parent in mlps if "_fc" in name else [layer.self_attention]:
                    linear = getattr(parent, name)
                    linear.__class__ = _QUANTIZED[type(linear)]  # Any other class is an error, and never left out.
                    of_input = self._input_quantizer(layer.layer_number - 1, name, linear.weight.device)
                    linear.rounding = _Rounding(self._quantization if self._rounds_weights else None, of_input)
                    self._roundings.append(linear.rounding)

    def finalize_grads(self, chunks: list[nn.Module]) -> dict[str, Tensor]:
        for rounding in self._roundings:
            rounding.weight = None
        return {}

    def export(self, tensors: LazyTensors, export: Export, to: Path) -> LazyTensors:
        """The plain model has the rounded weights, as the student was validated with them."""

        def rounded(name: str, weight: Tensor) -> Tensor:
            for rows, amax in rows_with_amax(weight, self._quantization) if place_of(name) else ():
                weight[rows] = rounded_weight(weight[rows], amax, self._quantization)
            return weight

        write_quantized(tensors, export, to)
        return tensors.changed(rounded)
