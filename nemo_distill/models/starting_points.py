"""Checkpoints that a run starts from: converted, random, or derived from another. Each is made once, in one process."""

from pathlib import Path

import torch

from nemo_distill.models import nemo_files
from nemo_distill.models.architecture import Architecture
from nemo_distill.models.cutting import cut
from nemo_distill.models.gpt import whole_gpt
from nemo_distill.models.hf_files import read_hf
from nemo_distill.models.hf_tensors import EMBEDDING, OUTPUT
from nemo_distill.models.labels import head_order
from nemo_distill.models.selection import Kept


def convert(source: Path, shape: Architecture, key: str, folder: Path) -> None:
    nemo_files.write_weights(folder, shape, read_hf(source, shape, key), f"{key}: {source}")


def _new_head(shape: Architecture, seed: int) -> torch.Tensor:
    assert shape.num_labels
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape.num_labels, shape.hidden_size, generator=generator) * shape.init_method_std


def initialise(shape: Architecture, seed: int, folder: Path) -> None:
    """Random weights are drawn whole, so that they are the same in every layout."""
    torch.manual_seed(seed)
    tensors = nemo_files.named_tensors(whole_gpt(shape, torch.float32, initialise=True))
    nemo_files.write_weights(
        folder, shape, tensors | ({OUTPUT: _new_head(shape, seed)} if shape.num_labels else {}), "student"
    )


def derive(
    source: Path, before: Architecture, key: str, after: Architecture, kept: Kept | None, seed: int, folder: Path
) -> None:
    """Cut a model, give it a classifier's head or put that in its teacher's order, or both."""
    tensors = nemo_files.read_tensors(source, before, key)
    tensors = cut(tensors, before, kept) if kept else tensors
    if after.num_labels != before.num_labels:
        tensors[OUTPUT] = _new_head(after, seed).to(tensors[EMBEDDING].dtype)
    elif order := head_order(before, after):
        tensors[OUTPUT] = tensors[OUTPUT][order]
    nemo_files.write_weights(folder, after, tensors, key)
