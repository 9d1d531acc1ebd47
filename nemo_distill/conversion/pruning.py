"""Prunes a model's tensors, each on its own, down to what pruning keeps."""

import re

import torch
from torch import Tensor

from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.selection import KeptIndices


def _rows(blocks: list[int], size: int) -> list[int]:
    return [block * size + offset for block in blocks for offset in range(size)]


def _qkv_blocks(heads: list[int], arch: Architecture) -> list[int]:
    """Megatron stores each group's query heads, then its key and its value."""
    per_group = arch.num_attention_heads // arch.groups
    blocks = []
    for group in sorted({head // per_group for head in heads}):
        slots = [head % per_group for head in heads if head // per_group == group] + [per_group, per_group + 1]
        blocks += [group * (per_group + 2) + slot for slot in slots]
    return blocks


def _prune_heads_and_neurons(
    name: str, tensor: Tensor, arch: Architecture, heads: list[int] | None, neurons: list[int] | None
) -> Tensor:
    if heads and re.search(r"linear_qkv\.(weight|bias)", name):
        return tensor[_rows(_qkv_blocks(heads, arch), arch.head_size)]
    if heads and name.endswith("linear_proj.weight"):
        return tensor[:, _rows(heads, arch.head_size)]
    if neurons and re.search(r"linear_fc1\.(weight|bias)", name):
        return torch.unflatten(tensor, 0, (-1, arch.ffn_hidden_size))[:, neurons].flatten(0, 1)
    if neurons and name.endswith("linear_fc2.weight"):
        return tensor[:, neurons]
    return tensor


def _prune_channels(name: str, tensor: Tensor, arch: Architecture, kept: KeptIndices, layer: int) -> Tensor:
    if not kept.channels or not kept.norm_gains or re.search(r"[qk]_layernorm|linear_(qkv|fc1)\.bias", name):
        return tensor
    tensor = tensor[kept.channels] if re.search(r"linear_(proj|fc2)\.", name) else tensor[..., kept.channels]
    # A scaled embedding makes up for its smaller scale, and the final norm undoes that for a tied output layer.
    rescale = (arch.hidden_size / len(kept.channels)) ** 0.5 if arch.scale_embeddings else 1.0
    if name.startswith("embedding."):
        return tensor.mul_(rescale)
    factor = 1 / rescale if arch.tied and name.startswith("decoder.final_layernorm") else 1.0
    if not name.endswith(("layer_norm_weight", "layernorm.weight")):
        return tensor.mul_(factor)
    norm = 2 * layer + int(".mlp." in name) + (2 * arch.num_layers + 1 if "post_layernorm" in name else 0)
    centre = float(arch.layernorm_zero_centered_gamma)
    return ((tensor.float() + centre) * (kept.norm_gains[norm] * factor) - centre).to(tensor.dtype)


def prune(tensors: LazyTensors, arch: Architecture, kept: KeptIndices) -> LazyTensors:
    sources: dict[str, tuple[str, int | None]] = {}  # with the layer's number in the pruned model
    for name in tensors:
        if not (match := re.match(r"decoder\.layers\.(\d+)\.(.*)", name)):
            sources[name] = name, None
        elif int(match[1]) in kept.layers:
            place = kept.layers.index(int(match[1]))
            sources[f"decoder.layers.{place}.{match[2]}"] = name, place

    def pruned(new_name: str) -> Tensor:
        name, place = sources[new_name]
        if place is None:
            return _prune_channels(name, tensors[name], arch, kept, arch.num_layers)
        heads, neurons = (lists[place] if lists else None for lists in (kept.heads, kept.neurons))
        inside = _prune_heads_and_neurons(name, tensors[name], arch, heads, neurons)
        return _prune_channels(name, inside, arch, kept, kept.layers[place])

    return LazyTensors(sources, pruned, tensors.dtype)
