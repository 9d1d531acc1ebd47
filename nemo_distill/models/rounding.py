"""ModelOpt's fake quantisers, with scales that are the same under any tensor parallelism."""

import math
from collections.abc import Iterator
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.nn import TensorQuantizer
from torch import Tensor

from nemo_distill.hf.lazy import row_blocks
from nemo_distill.specs.quantization import NVFP4_BLOCK, Quantization

_CONFIGS = {
    "fp8": mtq.FP8_DEFAULT_CFG,
    "int8": mtq.INT8_DEFAULT_CFG,
    "int4": mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG,
    "nvfp4": mtq.NVFP4_DEFAULT_CFG,
}
E4M3_MAX, E2M1_MAX = 448.0, 6.0
LEAST_AMAX = 1e-20  # A tensor of zeros would have an infinite scale.


def round_to_nvfp4(values: Tensor, amax: Tensor) -> Tensor:
    """What `NVFP4QTensor` gives back, by the same operations: ModelOpt's own simulation needs CUDA.

    Each block has an E4M3 scale, in units of one for the whole tensor, and E2M1 values. Ties go to even.
    """
    blocks, unit = values.float().unflatten(-1, (-1, NVFP4_BLOCK)), amax.float() / (E2M1_MAX * E4M3_MAX)
    scale = blocks.abs().amax(-1, keepdim=True) / (E2M1_MAX * unit)
    scale = scale.clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).float() * unit
    scaled = (blocks / torch.where(scale > 0, scale, 1.0)).clamp(-E2M1_MAX, E2M1_MAX)
    size = scaled.abs()
    spacing = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    rounded: Tensor = (scaled / spacing).round() * spacing * scale
    return rounded.flatten(-2).to(values.dtype)


class Quantizer(TensorQuantizer):
    """For tensors without a gradient."""

    @classmethod
    def of(cls, quantization: Quantization, role: str) -> "Quantizer":
        """`role` is `weight` or `input`."""
        settings = _CONFIGS[quantization.format]["quant_cfg"][f"*{role}_quantizer"]
        if quantization.format == "int4":  # It gets each block as a row.
            settings = settings | {"block_sizes": None, "axis": 0}
        return cls(QuantizerAttributeConfig(**settings))

    def _validate_amax(self, amax: Tensor) -> None:
        """The host would wait for the device in every layer."""

    def _fake_quantize(self, inputs: Tensor) -> Any:
        if self.num_bits == (2, 1):
            return round_to_nvfp4(inputs, self.amax)
        if self.num_bits == (4, 3):  # ModelOpt's CUDA kernel saturates, where torch's cast gives NaN.
            return super()._fake_quantize(inputs.float().clamp(-self.amax, self.amax)).to(inputs.dtype)
        return super()._fake_quantize(inputs)


def _row_amax(weight: Tensor, block: int | None, sharing: Any) -> Tensor:
    """[rows, pieces]: for each piece of a row, the largest size in its block. The ranks in `sharing` split the rows."""
    ranks, width = sharing.size() if sharing else 1, weight.shape[1]
    piece = math.gcd(block := block or width * ranks, width)
    own = torch.unflatten(weight.abs(), 1, (-1, piece)).amax(2).float()
    if piece == block:
        return own
    parts = [torch.empty_like(own) for _ in range(ranks)]
    torch.distributed.all_gather(parts, own, group=sharing)
    whole = torch.unflatten(torch.cat(parts, 1), 1, (-1, block // piece)).amax(2)
    return whole.repeat_interleave(block // piece, 1).chunk(ranks, 1)[int(sharing.rank())]


def weight_amax(weight: Tensor, quantization: Quantization, group: Any = None, splits_inputs: bool = False) -> Tensor:
    """One value for the whole tensor, or [rows, pieces]. Collective over the tensor ranks in `group`."""
    group = group if group is not None and group.size() > 1 else None
    if quantization.format in ("int8", "int4"):
        return _row_amax(weight, quantization.block_size, group if splits_inputs else None)
    amax = weight.abs().amax().float().clamp(min=LEAST_AMAX)
    if group:
        torch.distributed.all_reduce(amax, torch.distributed.ReduceOp.MAX, group=group)
    return amax


def rows_with_amax(
    weight: Tensor, quantization: Quantization, whole: Tensor | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time, as rounding makes many copies. If the weight is a part, `whole` shares its one scale."""
    by_row, whole = quantization.format in ("int8", "int4"), weight if whole is None else whole
    shared = None if by_row else weight_amax(torch.stack(whole.aminmax()), quantization)
    for rows in row_blocks(weight):
        yield rows, weight_amax(weight[rows], quantization) if shared is None else shared


def rounded_weight(weight: Tensor, amax: Tensor, quantization: Quantization) -> Tensor:
    quantizer = Quantizer.of(quantization, "weight")
    quantizer.amax = amax.reshape(-1, 1) if amax.dim() else amax
    rounded: Tensor = quantizer(weight.reshape(amax.numel(), -1) if amax.dim() else weight)
    return rounded.view_as(weight)
