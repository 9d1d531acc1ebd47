"""Causal attention within each document of a token stream, also when context parallelism has split the stream.

Shapes: T tokens of the stream, t of them on this rank, a query heads, g key-value heads, d the head size.
"""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region, get_cuda_rng_tracker
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right

_BLOCK = 512  # queries under one mask, so that no mask grows with the square of the length


def own_ranges(length: int, rank: int, ranks: int) -> list[tuple[int, int]]:
    """A context rank's tokens: one early and one late chunk, which evens out causal attention's work."""
    if ranks == 1:
        return [(0, length)]
    size = length // (2 * ranks)
    return [(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


@dataclasses.dataclass
class Documents(PackedSeqParams):
    """Megatron's packing parameters, and the same on the host, so that no layer waits for the device."""

    lengths: list[int] = dataclasses.field(default_factory=list)
    pieces: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)
    """This rank's tokens in order, as (document, start, end) within the document."""

    @classmethod
    def of(cls, boundaries: list[int], ranges: list[tuple[int, int]], device: torch.device) -> "Documents":
        lengths = np.diff(boundaries).tolist()
        pieces = [
            (number, max(start, first) - first, min(end, last) - first)
            for start, end in ranges
            for number, (first, last) in enumerate(itertools.pairwise(boundaries))
            if max(start, first) < min(end, last)
        ]
        cumulative = torch.tensor(boundaries, dtype=torch.int32).to(device, non_blocking=True)
        sizes = {
            "cu_seqlens_q": cumulative,
            "cu_seqlens_kv": cumulative,
            "max_seqlen_q": max(lengths),
            "max_seqlen_kv": max(lengths),
        }
        return cls(qkv_format="thd", **sizes, lengths=lengths, pieces=pieces)


@functools.lru_cache(maxsize=4)
def _mask(keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a block of queries that ends where the keys end. Every smaller mask is its lower right corner."""
    behind = torch.arange(keys - _BLOCK, keys, device=device)[:, None] - torch.arange(keys, device=device)
    hidden = (behind < 0) if window is None else (behind < 0) | (behind > window)
    return torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)


class DocumentAttention(nn.Module):
    """Megatron's `core_attention`, on PyTorch's fused attention."""

    def __init__(self, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._context_group = pg_collection.cp
        self._window: int | None = config.window_size[0] if config.window_size else None
        self._dropout, self._sequence_parallel = config.attention_dropout, config.sequence_parallel

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, packed_seq_params: Documents, **_: Any
    ) -> Tensor:
        """[t, a·d] from a query [t, a, d], and keys and values [t, g, d]."""
        if self.training and self._dropout and not self._sequence_parallel:
            with get_cuda_rng_tracker().fork():
                return self._attend_all(query, key, value, packed_seq_params)
        return self._attend_all(query, key, value, packed_seq_params)

    def _whole_stream(self, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if (ranks := self._context_group.size()) == 1:
            return key, value
        both = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self._context_group)
        chunks = both.chunk(2 * ranks)
        return torch.cat(chunks[0::2] + chunks[:0:-2]).unbind(1)

    def _attend_all(self, query: Tensor, key: Tensor, value: Tensor, documents: Documents) -> Tensor:
        keys, values = (_parts(tensor, documents.lengths) for tensor in self._whole_stream(key, value))
        queries = _parts(query, [end - start for _, start, end in documents.pieces])
        mask_keys = 1 << (max(documents.lengths) - 1).bit_length() if self._window is None else self._window + _BLOCK
        outputs = []
        for piece, (number, start, end) in zip(queries, documents.pieces, strict=True):
            k, v = keys[number], values[number]
            unwindowed = self._window is None or end <= self._window + 1
            if unwindowed and (start == 0 or piece.is_cuda):
                k, v = (k, v) if end == len(k) else (k[:end], v[:end])
                outputs.append(self._attend(piece, k, v, causal_lower_right(end - start, end) if start else None))
                continue
            for block in piece.split(_BLOCK):
                first, start = 0 if self._window is None else max(0, start - self._window), start + len(block)
                mask = _mask(mask_keys, self._window, block.dtype, block.device)[-len(block) :, first - start :]
                outputs.append(self._attend(block, k[first:start], v[first:start], mask))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).flatten(1)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if query.is_cuda and (mask is not None or query.dtype == torch.float32):
            # Only flash attention takes grouped heads; without this, PyTorch would form the whole score matrix.
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        query, key, value = (tensor[None].transpose(1, 2) for tensor in (query, key, value))
        dropout, grouped = self._dropout * self.training, query.shape[1] != key.shape[1]
        output = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, enable_gqa=grouped
        )
        return output.transpose(1, 2).squeeze(0)


def _parts(tensor: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    return tensor.split(lengths) if len(lengths) > 1 else (tensor,)
