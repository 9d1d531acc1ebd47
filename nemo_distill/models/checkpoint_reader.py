"""Reads any part of a tensor from Megatron's `torch_dist` format, one stored block at a time and without collectives.

Megatron's own reader takes all of a rank's tensors in one collective call, and reads the index anew for each call.
A block is what `torch.save` writes, a zip archive with a CRC-32 for each member. `torch.load` does not check those.
"""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import FileSystemReader

from nemo_distill.errors import Damaged


@contextlib.contextmanager
def damage_in(path: Path) -> Iterator[None]:
    """For a block that only parses small files. Unpickling damaged bytes can raise anything."""
    try:
        yield
    except (Damaged, PermissionError):
        raise
    except Exception as error:
        raise Damaged.of(path, f"{type(error).__name__}: {str(error).strip()[:120]}") from None


def _is_sound(block: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(block)) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to write none.
            return bool(archive.infolist()) and not (has_checksums and archive.testzip())
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError):
        return False


def _box(start: Any, end: Any) -> tuple[slice, ...]:
    return tuple(map(slice, start.tolist(), end.tolist()))


class CheckpointReader:
    """Raises `Damaged` if what is read is not as it was written."""

    def __init__(self, checkpoint: Path) -> None:
        self._folder = checkpoint / "weights"
        with damage_in(self._folder / ".metadata"):
            index = FileSystemReader(self._folder).read_metadata()
            self._places: dict[dcp.MetadataIndex, Any] = index.storage_data
            described = index.state_dict_metadata.items()
            self.tensors = {key: one for key, one in described if isinstance(one, dcp.TensorStorageMetadata)}
        self._bounds: dict[str, tuple[Any, Any]] = {}
        self._last: tuple[Any, Tensor] | None = None

    def _blocks_of(self, key: str) -> tuple[Any, Any]:
        """The index at which each block starts, and that at which it ends."""
        if key not in self.tensors:
            raise Damaged.of(self._folder / ".metadata", f"it lacks the tensor {key}")
        if key not in self._bounds:
            chunks = self.tensors[key].chunks
            starts = np.array([chunk.offsets for chunk in chunks])
            self._bounds[key] = starts, starts + np.array([chunk.sizes for chunk in chunks])
        return self._bounds[key]

    def widest_block(self, key: str, dimension: int) -> int:
        starts, ends = self._blocks_of(key)
        return int((ends - starts)[:, dimension].max())

    def _read(self, place: Any) -> Tensor:
        path = self._folder / place.relative_path
        try:
            with path.open("rb") as file:
                file.seek(place.offset)
                block = file.read(place.length)
        except FileNotFoundError:
            raise Damaged.of(path, "it is missing") from None
        if len(block) < place.length:
            raise Damaged.of(path, "it is cut short")
        if not _is_sound(block):
            raise Damaged.of(path, "a tensor fails its checksum")
        with damage_in(path):
            tensor: Tensor = torch.load(io.BytesIO(block), "cpu", weights_only=True)
        return tensor

    def _block(self, key: str, start: Sequence[int]) -> Tensor:
        place = self._places[dcp.MetadataIndex(key, start)]
        if not (self._last and self._last[0] is place):
            self.release()
            self._last = place, self._read(place)
        return self._last[1]

    def release(self) -> None:
        """Let go of the last block, which is kept as the next part may lie in it too."""
        self._last = None

    @torch.no_grad()
    def fill(self, target: Tensor, key: str, start: Sequence[int]) -> None:
        """With the part of a stored tensor that begins at `start`, which also names a stacked layer and expert.

        What lies beyond the stored tensor, as the padding of a vocabulary may, becomes zeros.
        """
        starts, ends = self._blocks_of(key)
        target, first = target.detach()[(None,) * (len(start) - target.dim())], np.array(start)
        inside = np.clip(np.array(self.tensors[key].size) - first, 0, target.shape)
        if (lacking := math.prod(inside)) < target.numel():
            target.zero_()
        lows, highs = np.maximum(starts, first), np.minimum(ends, first + inside)
        for number in np.flatnonzero((lows < highs).all(1)):
            own, low, high = starts[number], lows[number], highs[number]
            part = self._block(key, own.tolist()).reshape((ends[number] - own).tolist())[_box(low - own, high - own)]
            target[_box(low - first, high - first)].copy_(part)
            lacking -= part.numel()
            del part
        if lacking:
            raise Damaged.of(self._folder / ".metadata", f"its blocks do not cover {key}")
