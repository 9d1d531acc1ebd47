"""Fills a rank's tensors from files, so that the ranks between them read each byte about once.

Of the data-parallel ranks that hold the same tensor, one reads it and sends it to the others. Tensor ranks each read
their own slice where the files keep it apart. Elsewhere they read what does lie together, and exchange it.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from nemo_distill.families.weights import OUTPUT
from nemo_distill.hf.folder import HfWeights
from nemo_distill.hf.reader import HfReader
from nemo_distill.models.checkpoint_files import PREFIX, pieces_of
from nemo_distill.models.checkpoint_reader import CheckpointReader
from nemo_distill.models.gpt import CLASSIFIER_KEY


class Source(Protocol):
    def fill(self, target: Tensor, key: str, start: Sequence[int]) -> None:
        """As `CheckpointReader.fill`."""

    def shares(self, piece: ShardedTensor, split: int, ranks: int) -> list[int] | None:
        """For a matrix that tensor ranks split along a dimension: how much of the other one each reads for all.

        None if each reads its own slice. All of them must get the same answer.
        """


class FromHf:
    def __init__(self, weights: HfWeights) -> None:
        self._reader, self._names = HfReader(weights), dict[tuple[object, ...], str]()
        for name in self._reader.rules:  # A checkpoint stacks layers and experts in leading dimensions.
            key = re.sub(r"\.\d+\.", ".", name).replace("local_experts", "experts")
            key = CLASSIFIER_KEY if name == OUTPUT and weights.arch.num_labels else key
            self._names[PREFIX + key, *map(int, re.findall(r"\.(\d+)\.", name))] = name

    def fill(self, target: Tensor, key: str, start: Sequence[int]) -> None:
        self._reader.fill(target, self._names[key, *start[: -target.dim()]], start[-target.dim() :])

    def shares(self, piece: ShardedTensor, split: int, ranks: int) -> list[int] | None:
        """A slice of the stored columns would be a few bytes of each page. Rows lie together."""
        rule = self._reader.rules[self._names[piece.key, *piece.global_offset[:-2]]]
        return None if split == rule.transposed else [piece.local_shape[1 - split] // ranks] * ranks


class FromCheckpoint:
    def __init__(self, reader: CheckpointReader) -> None:
        self._reader, self._loads, self.fill = reader, dict[int, int](), reader.fill

    def shares(self, piece: ShardedTensor, split: int, ranks: int) -> list[int] | None:
        """A block is read whole, for its checksum. Where blocks straddle the slices, one rank reads for all."""
        block, own = self._reader.widest_block(piece.key, piece.prepend_axis_num + split), piece.local_shape[split]
        if own % block == 0 or 4 * block <= own:
            return None
        reader = min(range(ranks), key=lambda rank: self._loads.get(rank, 0))
        self._loads[reader] = self._loads.get(reader, 0) + piece.data.numel()
        return [piece.local_shape[1 - split] * (rank == reader) for rank in range(ranks)]


def _read_together(source: Source, piece: ShardedTensor, split: int, shares: list[int], group: Any) -> None:
    own, rank, ranks, other = piece.data.detach(), group.rank(), group.size(), 1 - split
    length, size, start = own.shape[split], [0, 0], list(piece.global_offset)
    size[split], size[other] = length * ranks, shares[rank]
    start[split - 2] -= rank * length
    start[other - 2] += sum(shares[:rank])
    source.fill(read := own.new_empty(size), piece.key, start)
    sent = read.unflatten(split, (ranks, length)).movedim(split, 0).flatten()
    arrived, sizes = own.new_empty(own.numel()), [share * length for share in shares]
    dist.all_to_all_single(arrived, sent, sizes, [sizes[rank]] * ranks, group=group)
    for target, part in zip(own.split(shares, other), arrived.split(sizes), strict=True):
        target.copy_(part.view(target.shape))


def _read(source: Source, piece: ShardedTensor, group: Any) -> None:
    """Collective over the tensor ranks."""
    counts = piece.axis_fragmentations[piece.prepend_axis_num :]
    if group.size() > 1 and len(counts) == 2 and max(counts) > 1:
        split = int(counts[1] > 1)
        if shares := source.shares(piece, split, group.size()):
            return _read_together(source, piece, split, shares, group)
    return source.fill(piece.data.detach(), piece.key, piece.global_offset)


@torch.no_grad()
def read_once(entries: Iterable[Any], source: Source) -> None:
    """Fill the tensors that the entries of a sharded state dict describe. Collective."""
    dense = parallel_state.get_data_parallel_group(with_context_parallel=True)
    experts, tensor = parallel_state.get_expert_data_parallel_group(), parallel_state.get_tensor_model_parallel_group()
    sizes = {group: [0] * group.size() for group in (dense, experts)}
    readers = []
    for entry in sorted(entries, key=lambda entry: -entry.data.numel()):  # so that the readers end up even
        group = dense if getattr(entry.data, "allreduce", True) else experts
        reader = sizes[group].index(min(sizes[group]))
        sizes[group][reader] += entry.data.numel()
        readers.append((entry.data.detach(), group, reader))
        for piece in pieces_of(entry) if reader == group.rank() else ():
            _read(source, piece, tensor)
    for own, group, reader in readers:
        if group.size() > 1:
            dist.broadcast(own, group=group, group_src=reader)
