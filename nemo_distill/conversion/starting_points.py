"""Checkpoints that a run starts from: random, derived or converted. Each is made once, a tensor at a time."""

from pathlib import Path

import torch

from nemo_distill.conversion import nemo_files
from nemo_distill.conversion.pruning import prune
from nemo_distill.families.weights import OUTPUT
from nemo_distill.hf.folder import HfWeights
from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.hf.reader import read_hf
from nemo_distill.models.gpt import whole_gpt
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.labels import head_order
from nemo_distill.specs.selection import KeptIndices


def convert(source: HfWeights, folder: Path) -> None:
    """For weights that ranks cannot read where they lie."""
    nemo_files.write_weights(folder, source.arch, read_hf(source), source.key)


def _new_head(arch: Architecture, seed: int) -> torch.Tensor:
    assert arch.num_labels
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(arch.num_labels, arch.hidden_size, generator=generator) * arch.init_method_std


def _with_new_head(tensors: LazyTensors, arch: Architecture, seed: int) -> LazyTensors:
    return LazyTensors(
        [*tensors, OUTPUT], lambda name: _new_head(arch, seed) if name == OUTPUT else tensors[name], tensors.dtype
    )


def initialise(arch: Architecture, seed: int, folder: Path) -> None:
    """The weights that Megatron draws for a whole model, by its methods and in its order. So no layout changes them."""
    gpt = whole_gpt(arch, torch.float32, initialise=True)
    config, parameters = gpt.config, dict(gpt.named_parameters())

    def drawn(name: str) -> torch.Tensor:
        tensor = torch.empty(parameters[name].shape)
        if tensor.dim() == 1:
            return tensor.fill_(name.endswith("weight") and not arch.layernorm_zero_centered_gamma)
        if "position_embeddings" in name:
            tensor.normal_()  # `nn.Embedding` draws its own first.
        method = config.output_layer_init_method if ".linear_proj." in name or "_fc2." in name else config.init_method
        (config.embedding_init_method if name.startswith("embedding.") else method)(tensor)
        return tensor

    torch.manual_seed(seed)
    tensors = LazyTensors(parameters, drawn, torch.float32)
    nemo_files.write_weights(
        folder, arch, _with_new_head(tensors, arch, seed) if arch.num_labels else tensors, "student"
    )


def derive(
    source: Path | HfWeights,
    before: Architecture,
    key: str,
    after: Architecture,
    kept: KeptIndices | None,
    seed: int,
    folder: Path,
) -> None:
    """Prune a model, give it a classifier's head or put that in its teacher's order, or both."""
    tensors = nemo_files.read_tensors(source, before, key)
    tensors = prune(tensors, before, kept) if kept else tensors
    if after.num_labels != before.num_labels:
        tensors = _with_new_head(tensors, after, seed)
    elif order := head_order(before, after):
        tensors = tensors.changed(lambda name, tensor: tensor[order] if name == OUTPUT else tensor)
    nemo_files.write_weights(folder, after, tensors, key)
