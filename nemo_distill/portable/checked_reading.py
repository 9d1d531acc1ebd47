"""Checks a distributed checkpoint as it is read: each rank the blocks that it reads, and so at no further reading.

A block is what `torch.save` writes, a zip archive with a CRC-32 for each member. `torch.load` does not check those.
"""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from megatron.core.dist_checkpointing.strategies import torch as torch_strategy
from torch.distributed.checkpoint.api import CheckpointException

from nemo_distill.errors import Damaged


def _is_sound(block: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(block)) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to write none.
            return bool(archive.infolist()) and not (has_checksums and archive.testzip())
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError):
        return False


class _Reader(torch_strategy.CachedMetadataFileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with damage_in(Path(self.path) / ".metadata"):
            return super().read_metadata()

    def read_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().read_data(plan, planner)
        except FileNotFoundError as error:
            raise Damaged.of(Path(error.filename), "it is missing") from None

    def _slice_file(self, file: Any, place: Any) -> io.BytesIO:
        file.seek(place.offset)
        block = file.read(place.length)
        if len(block) < place.length:
            raise Damaged.of(Path(self.path) / place.relative_path, "it is cut short")
        if not _is_sound(block):
            raise Damaged.of(Path(self.path) / place.relative_path, "a tensor fails its checksum")
        return io.BytesIO(block)


@contextlib.contextmanager
def damage_in(path: Path) -> Iterator[None]:
    """For a block that only parses small files. Unpickling damaged bytes can raise anything."""
    try:
        yield
    except (Damaged, PermissionError):
        raise
    except Exception as error:
        raise Damaged.of(path, f"{type(error).__name__}: {str(error).strip()[:120]}") from None


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Megatron's loads raise `Damaged` in the block, on all ranks, if any meets damage."""
    try:
        with mock.patch.object(torch_strategy, "_get_filesystem_reader", lambda path, **_: _Reader(path)):
            yield
    except CheckpointException as error:
        raise next((cause for cause, _ in error.failures.values() if isinstance(cause, Damaged)), error) from None
