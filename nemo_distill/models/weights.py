"""A model's tensors and Megatron's distributed checkpoints: loading with every tensor accounted for."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.models.gpt import GPTModel

from nemo_distill.errors import BadInput, listing
from nemo_distill.manifest import Manifest
from nemo_distill.models.checkpoint_files import METADATA, pieces_of
from nemo_distill.portable.checked_reading import checked, damage_in

PREFIX = "module."
Sharded = dict[str, Any]


def sharded_tensors(chunks: Iterable[GPTModel], metadata: dict[str, Any] | None = None) -> Sharded:
    """Where this rank's tensors lie in a checkpoint. Transformer Engine's `_extra_state` is no tensor of the model."""
    return {
        f"{number}/{name}": entry
        for number, chunk in enumerate(chunks)
        for name, entry in chunk.sharded_state_dict(PREFIX, metadata=metadata or METADATA).items()
        if isinstance(entry, ShardedTensor | ShardedTensorFactory)
    }


def stored_tensors(checkpoint: Path) -> dict[str, Any]:
    with damage_in(checkpoint / "weights"), checked():
        return dict(dist_checkpointing.load_tensors_metadata(str(checkpoint / "weights")))


def _content_metadata(checkpoint: Path) -> Any:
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


def _require_match(checkpoint: Path, sharded: Sharded, key: str, vocab_size: int) -> None:
    own = {}
    for entry in sharded.values():
        for tensor in pieces_of(entry):
            own[tensor.key] = tuple(tensor.global_shape), tensor.allow_shape_mismatch and "score" not in tensor.key
    everyone: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, own)
    needed = {name: value for part in everyone for name, value in part.items()}
    described = stored_tensors(checkpoint).items()
    stored = {name: tuple(tensor.global_shape) for name, tensor in described if name.startswith(PREFIX)}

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


@torch.no_grad()
def read_into(entries: Iterable[Any], checkpoint: Path) -> None:
    """Copy a checkpoint's values into the tensors that the entries describe. Collective; each rank asks for any parts.

    Main memory holds one stored block at a time. Raises `Damaged` if what is read is not as it was written.
    """
    # As pieces, since Megatron would join those of all gated MLPs into second copies on the device.
    pieces = {str(number): piece for number, piece in enumerate(p for entry in entries for p in pieces_of(entry))}
    targets = {name: piece.data for name, piece in pieces.items()}
    _content_metadata(checkpoint)
    with checked():
        loaded = dist_checkpointing.load(pieces, str(checkpoint / "weights"), validate_access_integrity=False)
    for name, target in targets.items():
        target.copy_(loaded[name].view_as(target))


def _read_once(entries: Iterable[Any], checkpoint: Path) -> None:
    """Of the data-parallel ranks that hold the same tensor, one reads it and sends it to the others."""
    dense = parallel_state.get_data_parallel_group(with_context_parallel=True)
    experts = parallel_state.get_expert_data_parallel_group()
    sizes = {group: [0] * group.size() for group in (dense, experts)}
    readers = []
    for entry in entries:
        group = dense if getattr(entry.data, "allreduce", True) else experts
        reader = sizes[group].index(min(sizes[group]))
        sizes[group][reader] += entry.data.numel()
        readers.append((entry, entry.data.detach(), group, reader))
    read_into([entry for entry, _, group, reader in readers if reader == group.rank()], checkpoint)
    for _, tensor, group, reader in readers:
        if group.size() > 1:
            torch.distributed.broadcast(tensor, group=group, group_src=reader)


def load_weights(
    chunks: list[GPTModel], checkpoint: Path, key: str, vocab_size: int, is_new: Callable[[str], bool] = lambda _: False
) -> None:
    """Load a NeMo 2 checkpoint, which the recipe's `key` gave, but for projections and what `is_new`. Collective."""
    sharded = sharded_tensors(chunks, _content_metadata(checkpoint))
    sharded = {name: entry for name, entry in sharded.items() if not (is_new(entry.key) or ".projections." in name)}
    _require_match(checkpoint, sharded, key, vocab_size)
    _read_once(sharded.values(), checkpoint)
