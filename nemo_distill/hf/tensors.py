"""Which Hugging Face tensors make each Megatron tensor, how large they are, and how they are joined and parted."""

import dataclasses
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_distill.errors import BadInput, listing
from nemo_distill.hf.folder import Header, read_headers, weight_files
from nemo_distill.specs.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
HF_EMBEDDING, HF_OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_FLOATS = ("BF16", "F16", "F32", "F64", "bfloat16", "float16", "float32", "float64")  # as safetensors and torch say


@dataclasses.dataclass(frozen=True)
class Mapping:
    ours: str
    theirs: tuple[str, ...]
    """One tensor; gate and up, which are stacked; or query, key and value, which are interleaved by group."""

    def joined(self, parts: "list[Tensor]", arch: Architecture) -> "Tensor":
        import torch

        if len(parts) == 3:
            return torch.cat([part.unflatten(0, (arch.groups, -1)) for part in parts], 1).flatten(0, 1)
        return torch.cat(parts) if len(parts) == 2 else parts[0]

    def parted(self, tensor: "Tensor", arch: Architecture) -> "dict[str, Tensor]":
        if len(self.theirs) == 3:
            sizes = [arch.num_attention_heads // arch.groups * arch.head_size, arch.head_size, arch.head_size]
            parts = [part.flatten(0, 1) for part in tensor.unflatten(0, (arch.groups, -1)).split(sizes, 1)]
        else:
            parts = list(tensor.chunk(len(self.theirs)))
        return dict(zip(self.theirs, parts, strict=True))


def _module(ours: str, theirs: list[str], bias: bool) -> Iterator[Mapping]:
    for kind in ("weight", "bias")[: 1 + bias]:
        yield Mapping(ours + kind, tuple(f"{name}.{kind}" for name in theirs))


def _layer(arch: Architecture, family: str, ours: str, theirs: str) -> Iterator[Mapping]:
    bias, norm_bias = arch.add_bias_linear, arch.normalization == "LayerNorm"
    attention = f"{ours}.self_attention"
    yield from _module(f"{attention}.linear_qkv.layer_norm_", [f"{theirs}.input_layernorm"], norm_bias)
    yield from _module(f"{attention}.linear_qkv.", [f"{theirs}.self_attn.{x}_proj" for x in "qkv"], arch.has_qkv_bias)
    yield from _module(f"{attention}.linear_proj.", [f"{theirs}.self_attn.o_proj"], bias)
    for x in "qk" * arch.qk_layernorm:
        yield from _module(f"{attention}.{x}_layernorm.", [f"{theirs}.self_attn.{x}_norm"], norm_bias)
    mlp_norm = "pre_mlp_layernorm." if arch.num_moe_experts else "mlp.linear_fc1.layer_norm_"
    yield from _module(f"{ours}.{mlp_norm}", [f"{theirs}.post_attention_layernorm"], norm_bias)

    block, *names = (
        ("block_sparse_moe", "w1", "w3", "w2") if family == "mixtral" else ("mlp", "gate_proj", "up_proj", "down_proj")
    )
    mlps = [(f"{ours}.mlp", f"{theirs}.{block}")]
    if arch.num_moe_experts:
        yield from _module(f"{ours}.mlp.router.", [f"{theirs}.{block}.gate"], False)
        mlps = [
            (f"{ours}.mlp.experts.local_experts.{n}", f"{theirs}.{block}.experts.{n}")
            for n in range(arch.num_moe_experts)
        ]
    for our_mlp, their_mlp in mlps:
        first = [f"{their_mlp}.{name}" for name in names[not arch.gated_linear_unit : 2]]
        yield from _module(f"{our_mlp}.linear_fc1.", first, bias)
        yield from _module(f"{our_mlp}.linear_fc2.", [f"{their_mlp}.{names[2]}"], bias)


def mappings(arch: Architecture, family: str) -> list[Mapping]:
    found = [Mapping(EMBEDDING, (HF_EMBEDDING,))]
    for number in range(arch.num_layers):
        found += _layer(arch, family, f"decoder.layers.{number}", f"model.layers.{number}")
    found += _module("decoder.final_layernorm.", ["model.norm"], arch.normalization == "LayerNorm")
    return found if arch.tied else [*found, Mapping(OUTPUT, ("score.weight" if arch.num_labels else HF_OUTPUT,))]


def _size(name: str, arch: Architecture) -> tuple[int, ...]:
    hidden, inner = arch.hidden_size, arch.expert_size or arch.ffn_hidden_size
    queries, keys = arch.num_attention_heads * arch.head_size, arch.groups * arch.head_size
    sizes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("embed_tokens", "lm_head"), (arch.vocab_size or 0, hidden)),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "norm"), (hidden,)),
        **dict.fromkeys(("q_norm", "k_norm"), (arch.head_size,)),
        **dict.fromkeys(("k_proj", "v_proj"), (keys, hidden)),
        **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), (inner, hidden)),
        **dict.fromkeys(("down_proj", "w2"), (hidden, inner)),
        "q_proj": (queries, hidden),
        "o_proj": (hidden, queries),
        "gate": (arch.num_moe_experts or 0, hidden),
        "score": (arch.num_labels or 0, hidden),
    }
    module, kind = name.split(".")[-2:]
    return sizes[module][:1] if kind == "bias" else sizes[module]


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a folder keeps a tensor that `mappings` names."""

    name: str
    size: tuple[int, ...]
    """Of the whole stored tensor."""
    index: tuple[int | slice, ...] = ()


def _place(name: str, arch: Architecture, stored: Collection[str]) -> Place:
    """`transformers` 5 may stack all experts of a layer, gate above up, and calls Mixtral's block `mlp`."""
    size = _size(name, arch)
    names = [name, name.replace(".block_sparse_moe.", ".mlp."), name.replace(".mlp.", ".block_sparse_moe.")]
    names += [HF_OUTPUT] * (name == HF_EMBEDDING and arch.tied)
    names += [other.removeprefix("model.") for other in names]  # from a model that was saved without its head
    for other in names:
        if other in stored:
            return Place(other, size)
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", other):
            is_down, start = expert[3] in ("down_proj", "w2"), size[0] * (expert[3] in ("up_proj", "w3"))
            if (stack := f"{expert[1]}.{'down_proj' if is_down else 'gate_up_proj'}") in stored:
                whole = (arch.num_moe_experts or 0, size[0] * (1 if is_down else 2), size[1])
                return Place(stack, whole, (int(expert[2]), slice(start, start + size[0])))
    return Place(name, size)


def places(stored: dict[str, Header], arch: Architecture, where: str) -> dict[str, Place]:
    """For each tensor of the model. Refuses weights that are not exactly those of `arch`."""
    names = [name for mapping in mappings(arch, arch.family) for name in mapping.theirs]
    found = {name: _place(name, arch, stored) for name in names}
    needed = {place.name: place.size for place in found.values()}
    if arch.tied and HF_OUTPUT in stored:
        needed[HF_OUTPUT] = _size(HF_OUTPUT, arch)
    present = {name: stored[name] for name in needed if name in stored}
    if others := [f"{name} ({header.dtype})" for name, header in present.items() if header.dtype not in _FLOATS]:
        raise BadInput(f"{where} has quantised or integer tensors: {listing(others, 3)}; give it in bf16, fp16 or fp32")
    problems = {
        "lacks the tensors": [name for name in needed if name not in stored],
        "has no place for": [n for n in stored if n not in needed and not n.endswith("rotary_emb.inv_freq")],
        "has other shapes than config.json says:": [
            f"{name} is {list(header.size)}, not {list(needed[name])}"
            for name, header in present.items()
            if header.size != needed[name]
        ],
    }
    if told := [f"{problem} {listing(names, 4)}" for problem, names in problems.items() if names]:
        raise BadInput(f"{where} {', and '.join(told)}; its weights and config.json must be of one model")
    return found


def require_whole(folder: Path, arch: Architecture, key: str) -> None:
    """Check a folder's weights by the files' headers alone. PyTorch's own format has none."""
    files = weight_files(folder, key)
    if missing := [file.name for file in files if not file.exists()] if files else ["model.safetensors"]:
        raise BadInput(f"{key}: {folder} lacks {listing(missing)}; copy the whole model")
    if files[0].suffix == ".safetensors":
        places(read_headers(files, key), arch, f"{key}: {folder}")
