"""Checkpoints that a run starts from: converted, random, or derived from another. Each is made once, in one process."""

from pathlib import Path

import torch

from nemo_distill.conversion import nemo_files
from nemo_distill.conversion.pruning import prune
from nemo_distill.families.weights import EMBEDDING, OUTPUT
from nemo_distill.hf.files import read_hf
from nemo_distill.models.gpt import whole_gpt
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.labels import head_order
from nemo_distill.specs.selection import KeptIndices


def convert(source: Path, arch: Architecture, key: str, folder: Path) -> None:
    nemo_files.write_weights(folder, arch, read_hf(source, arch, key), f"{key}: {source}")


def _new_head(arch: Architecture, seed: int) -> torch.Tensor:
    assert arch.num_labels
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(arch.num_labels, arch.hidden_size, generator=generator) * arch.init_method_std


def initialise(arch: Architecture, seed: int, folder: Path) -> None:
    """Random weights are drawn whole, so that they are the same in every layout."""
    torch.manual_seed(seed)
    tensors = nemo_files.named_tensors(whole_gpt(arch, torch.float32, initialise=True))
    head = {OUTPUT: _new_head(arch, seed)} if arch.num_labels else {}
    nemo_files.write_weights(folder, arch, tensors | head, "student")


def derive(
    source: Path, before: Architecture, key: str, after: Architecture, kept: KeptIndices | None, seed: int, folder: Path
) -> None:
    """Prune a model, give it a classifier's head or put that in its teacher's order, or both."""
    tensors = nemo_files.read_tensors(source, before, key)
    tensors = prune(tensors, before, kept) if kept else tensors
    if after.num_labels != before.num_labels:
        tensors[OUTPUT] = _new_head(after, seed).to(tensors[EMBEDDING].dtype)
    elif order := head_order(before, after):
        tensors[OUTPUT] = tensors[OUTPUT][order]
    nemo_files.write_weights(folder, after, tensors, key)
