"""The matrix products of the head and of decoding, in the fastest form that each device has.

Shapes: n tokens, v rows of an output layer, h the hidden size.
"""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_distill.arithmetic import round_up

_FEW = range(3, 33)  # tokens
_BLOCK = 384  # rows of an output layer for each thread; in fp32 they stay in a CPU's cache


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions to multiply in `dtype`. Without, they are many times as slow as in fp32."""
    if dtype != torch.bfloat16:
        return dtype != torch.float16
    if torch.backends.cpu.get_cpu_capability() == "AVX512":  # There oneDNN claims bf16 even if it must emulate it.
        return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def logits_dtype(hidden: Tensor) -> torch.dtype:
    return torch.float32 if hidden.is_cpu and not cpu_multiplies(hidden.dtype) else hidden.dtype


def logits_buffer(like: Tensor, tokens: int, width: int, dtype: torch.dtype) -> Tensor:
    """On CPU, rows that lie a large power of two apart evict each other from the cache, so they get a gap."""
    stride = round_up(width, 64) + 32 if like.is_cpu else width
    whole = like.new_empty(tokens, stride, dtype=dtype)
    if stride > width:  # AMX reads past a row's end and multiplies that by 0, which would keep a NaN.
        whole[:, width:] = 0
    return whole[:, :width]


def _blocks(layer_vh: Tensor, logits_nv: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    rows = _BLOCK * torch.get_num_threads()
    return zip(layer_vh.split(rows), logits_nv.split(rows, 1), strict=True)


def _are_few(hidden: Tensor) -> bool:
    return hidden.dtype == torch.float32 and hidden.is_cpu and hidden.numel() // hidden.shape[-1] in _FEW


def few_token_product(hidden: Tensor, weight_vh: Tensor) -> Tensor:
    """`F.linear`. For a few tokens in fp32, a CPU takes a third less time with the weight on the left."""
    if not _are_few(hidden):
        return F.linear(hidden, weight_vh)
    tokens = len(hidden_nh := hidden.flatten(0, -2))
    if tokens > 8 and tokens % 8:  # The kernels for such a remainder take up to twice as long.
        hidden_nh = F.pad(hidden_nh, (0, 0, 0, -tokens % 8))
    return (weight_vh @ hidden_nh.T).T[:tokens].contiguous().view(*hidden.shape[:-1], -1)


def write_logits(logits_nv: Tensor, hidden_nh: Tensor, weight_vh: Tensor) -> None:
    hidden_nh = hidden_nh.to(logits_nv.dtype)
    if weight_vh.dtype == hidden_nh.dtype and _are_few(hidden_nh):
        logits_nv.copy_(few_token_product(hidden_nh, weight_vh))
        return
    # For a chunk's few tokens, a CPU's fp32 product is a quarter faster in blocks than over the whole vocabulary.
    if weight_vh.dtype == logits_nv.dtype and not (logits_nv.is_cpu and logits_nv.dtype == torch.float32):
        torch.mm(hidden_nh, weight_vh.T, out=logits_nv)
        return
    for rows, columns in _blocks(weight_vh, logits_nv):
        torch.mm(hidden_nh, rows.to(logits_nv.dtype).T, out=columns)


def hidden_gradient(gradient_nv: Tensor, weight_vh: Tensor) -> Tensor:
    if weight_vh.dtype.itemsize >= gradient_nv.dtype.itemsize:
        return gradient_nv @ weight_vh.to(gradient_nv.dtype)
    total_nh = gradient_nv.new_zeros(len(gradient_nv), weight_vh.shape[1])
    for rows, columns in _blocks(weight_vh, gradient_nv):
        total_nh.addmm_(columns, rows.to(columns.dtype))
    return total_nh


def add_weight_gradient(total_vh: Tensor, gradient_nv: Tensor, hidden_nh: Tensor, first: bool) -> None:
    """Add a chunk's weight gradient to the sum, which the first chunk starts."""
    hidden_nh, beta = hidden_nh.to(gradient_nv.dtype), 0 if first else 1
    if gradient_nv.dtype == total_vh.dtype:
        total_vh.addmm_(gradient_nv.T, hidden_nh, beta=beta)
    elif gradient_nv.is_cuda:
        torch.addmm(total_vh, gradient_nv.T, hidden_nh, out_dtype=total_vh.dtype, beta=beta, out=total_vh)
    else:  # CPUs have no product with a wider result.
        for rows, columns in _blocks(total_vh, gradient_nv):
            (rows.copy_ if first else rows.add_)(columns.T @ hidden_nh)
