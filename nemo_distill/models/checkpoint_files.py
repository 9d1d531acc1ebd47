"""Writes Megatron's `torch_dist` checkpoint format, one block of a tensor at a time and without collectives.

Megatron's own writer copies all of a rank's tensors before it writes the first, and needs every rank at the same time.
"""

import collections
import dataclasses
import functools
import math
import os
import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, ShardedTensorFactory
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo  # private, but the format pickles it by this name

PREFIX = "module."
METADATA = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}


@dataclasses.dataclass(frozen=True)
class Written:
    """Where one block or object lies in the files."""

    key: str
    place: _StorageInfo
    block: ShardedTensor | None
    """Without its data. None for an object."""


def pieces_of(entry: Any) -> list[Any]:
    """An entry of a sharded state dict as views of its tensor: two for a gated MLP's first layer, and else one."""
    return list(nested_values([entry.build() if isinstance(entry, ShardedTensorFactory) else entry]))


def block_of(piece: ShardedTensor, data: Tensor, start: Iterable[int], key: str | None = None) -> ShardedTensor:
    """`data` as the part of `piece`'s global tensor that begins at the index `start` of the piece."""
    stacked = piece.prepend_axis_num  # Layers and experts are stacked in leading dimensions.
    data = data.detach()[(None,) * stacked]
    offset = tuple(base + more for base, more in zip(piece.global_offset, (*[0] * stacked, *start), strict=True))
    return ShardedTensor(
        *(key or piece.key, data, data.dtype, tuple(data.shape), tuple(piece.global_shape), offset),
        axis_fragmentations=None,
        allow_shape_mismatch=piece.allow_shape_mismatch,
    )


def boxes(shape: tuple[int, ...], start: int, end: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The index and size of each box, in order, that the flat range from `start` to `end` fills in a tensor."""
    row = math.prod(shape[1:])
    while start < end:
        index, inside = divmod(start, row)
        if inside or end - start < row:
            count = min(end - start, row - inside)
            yield from (((index, *at), (1, *size)) for at, size in boxes(shape[1:], inside, inside + count))
        else:
            count = (end - start) // row * row
            yield (index, *[0] * len(shape[1:])), (count // row, *shape[1:])
        start += count


def on_host(block: ShardedTensor) -> ShardedTensor:
    """With a copy of its data in main memory, which training does not change."""
    return dataclasses.replace(block, data=block.data.to("cpu", copy=True, memory_format=torch.contiguous_format))


def _write_block(file: BinaryIO, block: ShardedTensor | ShardedObject) -> Written:
    start = file.tell()
    if isinstance(block, ShardedObject):
        key, described = block.unique_key, None
        torch.save([block.data], file)
    else:  # torch would save all of the storage that a view looks into.
        key, described, data = block.key, block.without_data(), block.data
        is_alone = data.is_cpu and data.untyped_storage().nbytes() == data.nbytes
        torch.save(data if is_alone else on_host(block).data, file)
    return Written(key, _StorageInfo(Path(file.name).name, start, file.tell() - start), described)


def write_blocks(folder: Path, number: int, blocks: Iterable[ShardedTensor | ShardedObject]) -> list[Written]:
    """Write the file with this number. A block is let go before the next is asked for, and at most one is copied."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"__{number}_0.distcp").open("wb") as file:
        written = list(map(functools.partial(_write_block, file), blocks))
        file.flush()
        os.fsync(file.fileno())
    return written


def write_index(folder: Path, written: Iterable[Written], has_frozen: bool = False) -> None:
    """Make the files of all writers one checkpoint. If it `has_frozen` modules, their layers lack optimizer state."""
    described: dict[str, Any] = {}
    places, counts = {}, collections.Counter[str]()
    for item in written:
        if (block := item.block) is None:
            described[item.key], places[dcp.MetadataIndex(item.key)] = dcp.BytesStorageMetadata(), item.place
            continue
        tensor = dcp.TensorStorageMetadata(dcp.TensorProperties(block.dtype), torch.Size(block.global_shape), [])
        chunk = dcp.ChunkStorageMetadata(torch.Size(block.global_offset), torch.Size(block.local_shape))
        described.setdefault(item.key, tensor).chunks.append(chunk)
        places[dcp.MetadataIndex(item.key, block.global_offset)] = item.place
        counts[item.key] += math.prod(block.local_shape)

    def size(key: str) -> int:
        whole = described[key].size
        if not (has_frozen and key.startswith("optimizer.") and ".layers." in key):
            return math.prod(whole)
        return len({chunk.offsets[0] for chunk in described[key].chunks}) * math.prod(whole[1:])

    if wrong := [key for key, count in counts.items() if count != size(key)]:
        raise RuntimeError(f"the ranks' blocks do not cover {wrong[0]} exactly once")
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(described, storage_data=places)))
    torch.save({"content_metadata": METADATA}, folder / "common.pt")
    save_config(CheckpointingConfig("torch_dist", 1), str(folder))
