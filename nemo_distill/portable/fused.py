"""RoPE, SwiGLU and RMSNorm as one compiled kernel each, forward and backward.

Megatron's fused RoPE needs Transformer Engine and ignores position ids; its fused SwiGLU fails without a compiler.
Shapes: t tokens, a heads, d the head size, r of which rotate, f neurons, h the hidden size.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from nemo_distill.losses.compilation import tuned

Result = TypeVar("Result")
_FEWEST_ON_CPU = 1024, 1 << 18  # tokens and numbers; with fewer, compiling takes longer than it saves


def _is_compiled(first: Tensor) -> bool:
    return first.is_cuda or (len(first) >= _FEWEST_ON_CPU[0] and first.numel() >= _FEWEST_ON_CPU[1])


def _run(function: Callable[..., Result], first: Tensor, *others: object) -> Result:
    return (tuned(function, True) if _is_compiled(first) else function)(first, *others)


def _rope(heads_tad: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    size = cos.shape[-1]
    if size < heads_tad.shape[-1]:
        return torch.cat([_rope(heads_tad[..., :size], cos, sin, backward), heads_tad[..., size:]], -1)
    swapped = heads_tad.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(heads_tad * cos, swapped, sin, value=-1 if backward else 1)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads_tad: Tensor, table: Tensor) -> Tensor:
        ctx.table = table
        return _run(_rope, heads_tad, *table, False)

    @staticmethod
    def backward(ctx: Any, gradient_tad: Tensor) -> tuple[Tensor, None]:
        return _run(_rope, gradient_tad.contiguous(), *ctx.table, True), None


def apply_rope(heads_tad: Tensor, table: Tensor) -> Tensor:
    """`table` is one of `Rope.tables`."""
    if not heads_tad.requires_grad:  # In a decode step, autograd's wrapper would take as long as the work.
        return _run(_rope, heads_tad, *table, False)
    rotated: Tensor = _Rope.apply(heads_tad, table)
    return rotated


def _swiglu(both: Tensor) -> Tensor:
    gate_tf, up_tf = both.chunk(2, -1)
    return torch.nn.functional.silu(gate_tf) * up_tf


def _swiglu_backward(both: Tensor, gradient_tf: Tensor) -> Tensor:
    gate_tf, up_tf = both.chunk(2, -1)
    at_gate = torch.ops.aten.silu_backward(gradient_tf * up_tf, gate_tf)
    return torch.cat([at_gate, gradient_tf * torch.nn.functional.silu(gate_tf)], -1)


class _Swiglu(torch.autograd.Function):
    """Keeps its input alone for the backward pass."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _run(_swiglu, both)

    @staticmethod
    def backward(ctx: Any, gradient_tf: Tensor) -> Tensor:
        return _run(_swiglu_backward, *ctx.saved_tensors, gradient_tf.contiguous())


def swiglu(both: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    """Megatron's `bias_swiglu_impl`: [t, 1, f] from the gate and the up projection side by side."""
    both = both if bias is None else both + bias
    if not (both.requires_grad or _is_compiled(both)):
        return _swiglu(both)
    result: Tensor = _Swiglu.apply(both.flatten(0, -2))
    return result.view(*both.shape[:-1], -1)


def _normed(hidden_th: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    scale_t1 = (hidden_th.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return hidden_th * scale_t1, scale_t1


def _rms_norm(hidden_th: Tensor, gain_th: Tensor, epsilon: float) -> Tensor:
    return (_normed(hidden_th, epsilon)[0] * gain_th).to(hidden_th.dtype)


def _rms_norm_backward(
    hidden_th: Tensor, gain_th: Tensor, gradient_th: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    normed_th, scale_t1 = _normed(hidden_th, epsilon)
    at_normed = gradient_th.float() * gain_th
    at_hidden = scale_t1 * (at_normed - normed_th * (at_normed * normed_th).mean(-1, keepdim=True))
    return at_hidden.to(hidden_th.dtype), (gradient_th * normed_th).sum(0, keepdim=True)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_th: Tensor, gain_h: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(hidden_th, gain_h)
        ctx.epsilon = epsilon
        return _run(_rms_norm, hidden_th, gain_h.expand_as(hidden_th), epsilon)

    @staticmethod
    def backward(ctx: Any, gradient_th: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden_th, gain_h = ctx.saved_tensors
        arguments = (gain_h.expand_as(hidden_th), gradient_th.contiguous(), ctx.epsilon)
        at_hidden, at_gain = _run(_rms_norm_backward, hidden_th, *arguments)
        return at_hidden, at_gain.sum(0), None


def rms_norm(hidden: Tensor, gain_h: Tensor, epsilon: float) -> Tensor:
    """PyTorch has a fused kernel for GPUs alone."""
    if hidden.is_cuda or not _is_compiled(hidden):
        return torch.nn.functional.rms_norm(hidden, gain_h.shape, gain_h, epsilon)
    result: Tensor = _RmsNorm.apply(hidden.flatten(0, -2), gain_h, epsilon)
    return result.view(hidden.shape)
