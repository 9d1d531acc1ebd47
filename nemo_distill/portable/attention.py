"""Causal attention within each document of a packed batch, also when context parallelism has split it.

Shapes: t tokens on this rank, a query heads, g key-value heads, d the head size.
"""

import functools
from typing import Any, cast

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, get_cuda_rng_tracker
from torch import Tensor, nn

from nemo_distill.portable.documents import Documents

FLASH = "PyTorch's flash attention, one call a layer"
EFFICIENT = "PyTorch's memory-efficient attention, one call a layer"
BY_DOCUMENT = "PyTorch's scaled_dot_product_attention, one call a document"

_BLOCK = 512  # queries under one mask, so that no mask grows with the square of the length
_ALIGNMENT = 8  # elements
_CAUSAL_FROM_BOTTOM_RIGHT = 2


def kernel_for(config: Any) -> str:
    """The best of PyTorch's kernels for a model. A CPU has none for packed documents, and loses nothing by that."""
    if config.use_cpu_initialization or config.kv_channels % 8:
        return BY_DOCUMENT
    capability = torch.cuda.get_device_capability()
    is_large = capability == (8, 0) or capability[0] in (9, 10)  # Others lack the shared memory for the widest heads.
    if config.bf16 and capability >= (8, 0) and config.kv_channels <= (256 if is_large else 192):
        return FLASH
    # The memory-efficient kernel's backward pass would forget a window, and is unproven with dropout on documents.
    return BY_DOCUMENT if config.bf16 or config.window_size or config.attention_dropout else EFFICIENT


@functools.lru_cache(maxsize=4 * _ALIGNMENT)
def _whole_mask(keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a block of queries that ends where the keys end. Every smaller mask is its lower right corner."""
    columns = torch.arange(keys + -keys % _ALIGNMENT, device=device)
    behind = torch.arange(keys - _BLOCK, keys, device=device)[:, None] - columns
    hidden = (behind < 0) if window is None else (behind < 0) | (behind > window)
    return torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)[:, :keys]


def _mask(query: Tensor, keys: int, most_keys: int, window: int | None) -> Tensor:
    """A view that all layers share, and whose rows start at the aligned addresses that CUDA's kernels need."""
    wide = most_keys + (keys - most_keys) % _ALIGNMENT
    return _whole_mask(wide, window, query.dtype, query.device)[-len(query) :, -keys:]


def _for_each_head(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """On a GPU only flash attention takes grouped heads. Without this, PyTorch would form the whole score matrix."""
    return tuple(tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))


def _parts(tensor: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    return tensor.split(lengths) if len(lengths) > 1 else (tensor,)


class DocumentAttention(nn.Module):
    """Megatron's `core_attention`, on PyTorch's fused attention."""

    def __init__(self, config: Any, layer_number: int, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.kernel = kernel_for(config)
        self._context_group = pg_collection.cp
        self._window: int | None = config.arch.window_of(layer_number - 1)
        self._scale: float | None = config.softmax_scale
        self._dropout, self._sequence_parallel = config.attention_dropout, config.sequence_parallel

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, packed_seq_params: Documents, **_: Any
    ) -> Tensor:
        """[t, a·d] from a query [t, a, d], and keys and values [t, g, d]."""
        attend = self._by_document if self.kernel == BY_DOCUMENT else self._at_once
        if len(packed_seq_params.key_ranges) > 1:  # A prompt is whole on its rank, whatever the layout.
            key, value = self._of_all_context_ranks(key, value)
        if self.training and self._dropout and not self._sequence_parallel:
            with get_cuda_rng_tracker().fork():
                return attend(query, key, value, packed_seq_params).flatten(1)
        return attend(query, key, value, packed_seq_params).flatten(1)

    def _of_all_context_ranks(self, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        both = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self._context_group)
        chunks = both.chunk(2 * self._context_group.size())
        return torch.cat(chunks[0::2] + chunks[:0:-2]).unbind(1)

    def _at_once(self, query: Tensor, key: Tensor, value: Tensor, documents: Documents) -> Tensor:
        """Both kernels align a piece's last query with its last key.

        These are the operators behind `varlen_attn`, which has no dropout and no fp32, and whose arguments for grouped
        heads differ between releases of torch.
        """
        if len(documents.key_ranges) > 1:
            key, value = (torch.cat([part[slice(*pair)] for pair in documents.key_ranges]) for part in (key, value))
        # With a longest query of 1, flash attention would take the call for a decoding step, which has no backward.
        longest = max(documents.max_seqlen_q, 2), max(documents.max_seqlen_kv, 2)
        sizes = (documents.cu_seqlens_q, documents.cu_seqlens_kv, *longest)
        if self.kernel == FLASH:
            window = {"window_size_left": -1 if self._window is None else self._window, "window_size_right": 0}
            dropout = self._dropout * self.training
            output, *_ = torch.ops.aten._flash_attention_forward(
                query, key, value, *sizes, dropout, True, False, scale=self._scale, **window
            )
        else:
            heads = [tensor[None].contiguous() for tensor in (query, *_for_each_head(query, key, value))]
            learns = any(tensor.requires_grad for tensor in heads)
            output, *_ = torch.ops.aten._efficient_attention_forward(
                *heads, None, *sizes, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, learns, scale=self._scale
            )
        return cast(Tensor, output).reshape(query.shape)

    def _by_document(self, query: Tensor, key: Tensor, value: Tensor, documents: Documents) -> Tensor:
        key, value = _for_each_head(query, key, value) if query.is_cuda else (key, value)
        keys, values = (_parts(tensor, documents.lengths) for tensor in (key, value))
        queries = _parts(query, [end - start for _, start, end in documents.pieces])
        longest = 1 << (max(documents.lengths) - 1).bit_length()
        mask_keys = longest if self._window is None else min(longest, self._window + _BLOCK)
        outputs = []
        for piece, (number, start, end) in zip(queries, documents.pieces, strict=True):
            k, v = keys[number], values[number]
            if start == 0 and (self._window is None or end <= self._window + 1):
                outputs.append(self._attend(piece, *((k, v) if end == len(k) else (k[:end], v[:end])), None))
                continue
            for block in piece.split(_BLOCK):
                first, start = 0 if self._window is None else max(0, start - self._window), start + len(block)
                mask = _mask(block, start - first, mask_keys, self._window)
                outputs.append(self._attend(block, k[first:start], v[first:start], mask))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = (tensor[None].transpose(1, 2) for tensor in (query, key, value))
        dropout, grouped = self._dropout * self.training, query.shape[1] != key.shape[1]
        output = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, scale=self._scale, enable_gqa=grouped
        )
        return output.transpose(1, 2).squeeze(0)
