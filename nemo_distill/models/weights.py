"""Loads a rank's part of a model from a Hugging Face folder or a NeMo checkpoint, with every tensor accounted for."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.gpt import GPTModel

from nemo_distill.errors import BadInput, Damaged, listing
from nemo_distill.hf.folder import HfWeights
from nemo_distill.manifest import Manifest
from nemo_distill.models.checkpoint_files import METADATA, PREFIX, pieces_of
from nemo_distill.models.checkpoint_reader import CheckpointReader, damage_in
from nemo_distill.models.slices import FromCheckpoint, FromHf, read_once

Sharded = dict[str, Any]


def sharded_tensors(chunks: Iterable[GPTModel], metadata: dict[str, Any] | None = None) -> Sharded:
    """Where this rank's tensors lie in a checkpoint. Transformer Engine's `_extra_state` is no tensor of the model."""
    return {
        f"{number}/{name}": entry
        for number, chunk in enumerate(chunks)
        for name, entry in chunk.sharded_state_dict(PREFIX, metadata=metadata or METADATA).items()
        if isinstance(entry, ShardedTensor | ShardedTensorFactory)
    }


def content_metadata(checkpoint: Path) -> Any:
    """Checks the small files of `weights/` first. An export's `context/` is the user's to edit. Collective.

    One rank checks, to spare the file system. The others wait for its finding, so that all name the same file.
    """
    manifest = Manifest.of(checkpoint) if torch.distributed.get_rank() == 0 else None
    found: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(found, manifest and manifest.damage(checkpoint, "weights/"))
    if found[0]:
        raise found[0]
    with damage_in(checkpoint / "weights"):
        return dist_checkpointing.load_content_metadata(str(checkpoint / "weights"))


def require_match(checkpoint: Path, reader: CheckpointReader, sharded: Sharded, key: str, vocab_size: int) -> None:
    own = {}
    for entry in sharded.values():
        for tensor in pieces_of(entry):
            own[tensor.key] = tuple(tensor.global_shape), tensor.allow_shape_mismatch and "score" not in tensor.key
    everyone: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, own)
    needed = {name: value for part in everyone for name, value in part.items()}
    stored = {name: tuple(tensor.size) for name, tensor in reader.tensors.items() if name.startswith(PREFIX)}

    def fits(name: str) -> bool:
        shape, is_vocabulary = needed[name]
        found = stored[name]
        return bool(found[1:] == shape[1:] and found[0] >= vocab_size if is_vocabulary else found == shape)

    # NeMo's own distillation leaves its projection in the student's checkpoint.
    extra = [name for name in stored.keys() - needed.keys() if not re.search("_loss_modules|_extra_state", name)]
    problems = {
        "lacks the tensors": needed.keys() - stored.keys(),
        "has tensors that the model has no place for:": extra,
        "has other shapes for": [
            f"{n} ({stored[n]}, not {needed[n][0]})" for n in needed.keys() & stored.keys() if not fits(n)
        ],
    }
    if found := [f"{problem} {listing(sorted(names))}" for problem, names in problems.items() if names]:
        raise BadInput(f"{key}: {checkpoint} {', and '.join(found)}; its architecture must be the model's")


def read_into(blocks: Iterable[ShardedTensor], checkpoint: Path) -> None:
    """Copy a checkpoint's values into the blocks. Collective; each rank asks for any parts.

    Main memory holds one stored block at a time. Raises `Damaged` if what is read is not as it was written.
    """
    content_metadata(checkpoint)
    reader = CheckpointReader(checkpoint)
    for block in blocks:
        reader.fill(block.data, block.key, block.global_offset)
        if not block.allow_shape_mismatch and reader.tensors[block.key].size != block.global_shape:
            raise Damaged.of(checkpoint / "weights" / ".metadata", f"{block.key} has another shape than the model's")


def load_weights(
    chunks: list[GPTModel],
    stored: Path | HfWeights,
    key: str,
    vocab_size: int,
    is_new: Callable[[str], bool] = lambda _: False,
) -> None:
    """Load the weights that the recipe's `key` gave, but for projections and what `is_new`. Collective."""
    sharded = sharded_tensors(chunks, content_metadata(stored) if isinstance(stored, Path) else None)
    sharded = {name: entry for name, entry in sharded.items() if not (is_new(entry.key) or ".projections." in name)}
    if isinstance(stored, HfWeights):
        return read_once(sharded.values(), FromHf(stored))
    require_match(stored, reader := CheckpointReader(stored), sharded, key, vocab_size)
    return read_once(sharded.values(), FromCheckpoint(reader))
