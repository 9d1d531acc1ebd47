"""The distributed optimizer's state, stored in the shapes of the model's own tensors.

So it loads in any layout. Megatron's own formats fail on PyTorch's AdamW, do not move between expert-parallel sizes,
and gather the whole state on one rank.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from torch import Tensor

from nemo_distill.models.weights import Sharded, fill
from nemo_distill.training.optimizer import parts_of


@dataclasses.dataclass
class _Entry:
    """One kind of state of one parameter."""

    sharded: Any
    kind: str
    own: Tensor | None
    """This rank's flat part of it."""
    own_range: slice
    group: Any

    def stored_as(self, whole: Tensor) -> Any:
        changes = {"key": f"optimizer.{self.kind}.{self.sharded.key}", "data": whole.view(self.sharded.data.shape)}
        changes["replica_id"] = (*self.sharded.replica_id[:2], 0)
        dtype = {} if isinstance(self.sharded, ShardedTensorFactory) else {"dtype": torch.float32}
        return dataclasses.replace(self.sharded, **changes, **dtype)


def _entries(optimizer: Any, model: Sharded) -> Iterator[_Entry]:
    by_parameter = {id(entry.data): entry for entry in model.values()}
    for part in parts_of(optimizer):
        for parameter in (parameter for buffer in part.buffers for parameter in buffer.params):
            states, own_range = {}, slice(0)
            if parameter in part.model_param_gbuf_map:
                states = part._get_main_param_and_optimizer_states(parameter)
                found = part._get_model_param_range_map(parameter)["param"]
                own_range = slice(found.start, found.end)
            for kind in ["exp_avg", "exp_avg_sq"] + ["param"] * (parameter.dtype != torch.float32):
                yield _Entry(by_parameter[id(parameter)], kind, states.get(kind), own_range, part.data_parallel_group)


@torch.no_grad()
def gathered_state(optimizer: Any, model: Sharded) -> Sharded:
    """What this rank saves. Data-parallel ranks take turns, so each holds and writes its share."""
    state = {}
    for number, entry in enumerate(_entries(optimizer, model)):
        whole, saver = entry.own, number % entry.group.size()
        if whole is None or entry.group.size() > 1:
            whole = entry.sharded.data.new_zeros(entry.sharded.data.numel(), dtype=torch.float32)
            if entry.own is not None:
                whole[entry.own_range] = entry.own
            torch.distributed.reduce(whole, group=entry.group, group_dst=saver)
        if saver == entry.group.rank():
            state[str(number)] = entry.stored_as(whole.detach().cpu())
    return state


@torch.no_grad()
def restore_state(optimizer: Any, model: Sharded, checkpoint: Path, step: int) -> None:
    for part in parts_of(optimizer):
        is_torch = isinstance(part.optimizer, torch.optim.AdamW)
        for group in part.optimizer.param_groups:
            if not is_torch:  # Transformer Engine counts steps by group.
                group["step"] = step
            for shard in group["params"]:
                state = part.optimizer.state[shard] = {
                    "exp_avg": torch.zeros_like(shard),
                    "exp_avg_sq": torch.zeros_like(shard),
                }
                if is_torch:
                    state["step"] = torch.full((), float(step), device=shard.device)
    own = [(entry, entry.own) for entry in _entries(optimizer, model) if entry.own is not None]
    sizes = [entry.sharded.data.numel() for entry, _ in own]
    wholes = [part if len(part) == size else torch.empty(size) for (_, part), size in zip(own, sizes, strict=True)]
    fill({str(n): entry.stored_as(wholes[n].detach()) for n, (entry, _) in enumerate(own)}, checkpoint)
    for (entry, part), whole in zip(own, wholes, strict=True):
        if whole is not part:
            part.copy_(whole[entry.own_range])
