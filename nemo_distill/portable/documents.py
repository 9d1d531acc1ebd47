"""The documents of a packed batch, and which of their tokens a context rank holds."""

import dataclasses
import itertools

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from nemo_distill.data.rows import Array
from nemo_distill.portable.kv_cache import Prefill
from nemo_distill.portable.router import Balancing


def moved(array: Array, device: torch.device) -> Tensor:
    """The host does not wait for the copy."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def own_ranges(length: int, rank: int, ranks: int) -> list[tuple[int, int]]:
    """A context rank's tokens: one early and one late chunk, which evens out causal attention's work."""
    if ranks == 1:
        return [(0, length)]
    size = length // (2 * ranks)
    return [(chunk * size, (chunk + 1) * size) for chunk in (rank, 2 * ranks - 1 - rank)]


@dataclasses.dataclass
class Documents(PackedSeqParams):
    """Megatron's packing parameters, and the same on the host, so that no layer waits for the device.

    Each piece is one sequence of `cu_seqlens_q`. Its keys, in `cu_seqlens_kv`, are its document's up to its own end.
    """

    lengths: list[int] = dataclasses.field(default_factory=list)
    pieces: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)
    """This rank's tokens in order, as (document, start, end) within the document."""
    key_ranges: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    """The parts of the whole batch that, end to end, are the pieces' keys."""
    balancing: Balancing | None = None
    """In training, if the student's routers have a loss. Layers get no other object of the micro-batch."""
    prefill: Prefill | None = None
    """For prompts, whose keys and values are kept."""

    @classmethod
    def of(cls, cu_seqlens: list[int], ranges: list[tuple[int, int]], device: torch.device) -> "Documents":
        pieces = [
            (number, max(start, first) - first, min(end, last) - first)
            for start, end in ranges
            for number, (first, last) in enumerate(itertools.pairwise(cu_seqlens))
            if max(start, first) < min(end, last)
        ]
        queries, keys = [end - start for _, start, end in pieces], [end for _, _, end in pieces]
        cumulative = moved(np.cumsum([0, *queries], dtype=np.int32), device)
        return cls(
            qkv_format="thd",
            cu_seqlens_q=cumulative,
            cu_seqlens_kv=cumulative if keys == queries else moved(np.cumsum([0, *keys], dtype=np.int32), device),
            max_seqlen_q=max(queries),
            max_seqlen_kv=max(keys),
            lengths=np.diff(cu_seqlens).tolist(),
            pieces=pieces,
            key_ranges=[(max(first for first in cu_seqlens if first <= start), end) for start, end in ranges],
        )
