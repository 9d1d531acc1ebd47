"""Saving and restoring what trains. A checkpoint gets its name only when every rank has written its part."""

from pathlib import Path

import torch

from nemo_distill.models import weights
from nemo_distill.runs.folder import RunFolder
from nemo_distill.storage import draft_of
from nemo_distill.training.assembly import Strategy
from nemo_distill.training.optimizer_state import gathered_state, restore_state


def _trainable(strategy: Strategy) -> weights.Sharded:
    return {name: entry for name, entry in weights.sharded_tensors(strategy.chunks).items() if entry.data.requires_grad}


def gather_parameters(strategy: Strategy) -> None:
    """After an update each data-parallel rank has only its share of the new weights, until the next forward pass."""
    if strategy.ddp_config.overlap_param_gather:
        strategy.megatron_parallel.force_param_sync()


def save_checkpoint(strategy: Strategy, folder: RunFolder, step: int, keep: int) -> None:
    gather_parameters(strategy)
    model = _trainable(strategy)
    state = {"model": model, "optimizer": gathered_state(strategy.optimizers[0], model)}
    strategy.checkpoint_io.save_checkpoint(
        state, draft_of(folder.checkpoint(step)), {"content_metadata": weights.METADATA}
    )
    torch.distributed.barrier()
    if strategy.is_global_zero:
        folder.commit_checkpoint(step, keep)
    torch.distributed.barrier()


def restore_checkpoint(strategy: Strategy, checkpoint: Path, step: int) -> None:
    weights.fill(_trainable(strategy), checkpoint, strategy.read)
    restore_state(strategy.optimizers[0], _trainable(strategy), checkpoint, step)
