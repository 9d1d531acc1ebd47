"""A model's tensors and Megatron's distributed checkpoints: loading with every tensor accounted for."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

from nemo_distill.errors import BadInput, listing

PREFIX = "module."
METADATA = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
Sharded = dict[str, Any]
Reader = Callable[[Path, Sharded], Sharded]


def sharded_tensors(chunks: Iterable[Any], metadata: dict[str, Any] | None = None) -> Sharded:
    """Where this rank's tensors lie in a checkpoint. Transformer Engine's `_extra_state` is no tensor of the model."""
    return {
        f"{number}/{name}": entry
        for number, chunk in enumerate(chunks)
        for name, entry in chunk.sharded_state_dict(PREFIX, metadata=metadata or METADATA).items()
        if isinstance(entry, ShardedTensor | ShardedTensorFactory)
    }


def read_directly(checkpoint: Path, sharded: Sharded) -> Sharded:
    """Needs no strategy, and lets ranks ask for any parts."""
    return dict(dist_checkpointing.load(sharded, str(checkpoint / "weights"), validate_access_integrity=False))


def stored_tensors(checkpoint: Path) -> dict[str, Any]:
    try:
        return dict(dist_checkpointing.load_tensors_metadata(str(checkpoint / "weights")))
    except Exception as error:
        raise BadInput(
            f"{checkpoint / 'weights'} is not a whole distributed checkpoint ({error}); copy it again"
        ) from None


def _require_match(checkpoint: Path, sharded: Sharded, key: str, vocab_size: int) -> None:
    own = {}
    for entry in sharded.values():
        for tensor in nested_values([entry.build() if isinstance(entry, ShardedTensorFactory) else entry]):
            own[tensor.key] = tuple(tensor.global_shape), tensor.allow_shape_mismatch and "score" not in tensor.key
    everyone: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, own)
    needed = {name: value for part in everyone for name, value in part.items()}
    stored = {
        name: tuple(tensor.global_shape)
        for name, tensor in stored_tensors(checkpoint).items()
        if name.startswith(PREFIX)
    }

    def fits(name: str) -> bool:
        shape, is_vocabulary = needed[name]
        found = stored[name]
        return bool(found[1:] == shape[1:] and found[0] >= vocab_size if is_vocabulary else found == shape)

    # NeMo's own distillation leaves its projection in the student's checkpoint.
    extra = [
        name for name in stored.keys() - needed.keys() if "_loss_modules" not in name and "_extra_state" not in name
    ]
    problems = {
        "lacks the tensors": needed.keys() - stored.keys(),
        "has tensors that the model has no place for:": extra,
        "has other shapes for": [
            f"{n} ({stored[n]}, not {needed[n][0]})" for n in needed.keys() & stored.keys() if not fits(n)
        ],
    }
    if found := [f"{problem} {listing(sorted(names))}" for problem, names in problems.items() if names]:
        raise BadInput(f"{key}: {checkpoint} {', and '.join(found)}; its architecture must be the model's")


def fill(sharded: Sharded, checkpoint: Path, read: Reader = read_directly) -> None:
    """Copy a checkpoint's values into the tensors that `sharded` describes."""
    targets = {name: entry.data for name, entry in sharded.items()}
    with torch.no_grad():
        loaded = read(checkpoint, {"tensors": sharded}).get("tensors", {})
        for name, target in targets.items():
            target.copy_(loaded[name].view_as(target))


def load_weights(chunks: list[Any], checkpoint: Path, key: str, vocab_size: int, read: Reader = read_directly) -> None:
    """Load a NeMo 2 checkpoint, which the recipe's `key` gave. Adapters and projections are not expected in it."""
    metadata = dist_checkpointing.load_content_metadata(str(checkpoint / "weights"))
    sharded = sharded_tensors(chunks, metadata)
    sharded = {
        name: entry for name, entry in sharded.items() if ".adapter." not in name and ".projections." not in name
    }
    _require_match(checkpoint, sharded, key, vocab_size)
    fill(sharded, checkpoint, read)
