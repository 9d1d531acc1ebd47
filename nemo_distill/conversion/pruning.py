"""Prunes a whole model's tensors down to what pruning keeps."""

import re

import torch
from torch import Tensor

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
        return (tensor.float() * rescale).to(tensor.dtype)
    factor = 1 / rescale if arch.tied and name.startswith("decoder.final_layernorm") else 1.0
    if not name.endswith(("layer_norm_weight", "layernorm.weight")):
        return tensor * factor
    norm = 2 * layer + int(".mlp." in name) + (2 * arch.num_layers + 1 if "post_layernorm" in name else 0)
    centre = float(arch.layernorm_zero_centered_gamma)
    return ((tensor.float() + centre) * (kept.norm_gains[norm] * factor) - centre).to(tensor.dtype)


@torch.no_grad()
def prune(tensors: dict[str, Tensor], arch: Architecture, kept: KeptIndices) -> dict[str, Tensor]:
    result = {}
    for name, tensor in tensors.items():
        match = re.match(r"decoder\.layers\.(\d+)\.(.*)", name)
        if match is None:
            result[name] = _prune_channels(name, tensor, arch, kept, arch.num_layers)
        elif (layer := int(match[1])) in kept.layers:
            place = kept.layers.index(layer)
            heads, neurons = (lists[place] if lists else None for lists in (kept.heads, kept.neurons))
            inside = _prune_heads_and_neurons(name, tensor, arch, heads, neurons)
            result[f"decoder.layers.{place}.{match[2]}"] = _prune_channels(name, inside, arch, kept, layer)
    return result
