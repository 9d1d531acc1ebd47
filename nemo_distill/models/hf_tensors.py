"""Which Hugging Face tensors make each Megatron tensor, and how they are joined and parted."""

import dataclasses
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors

from nemo_distill.errors import BadInput, listing
from nemo_distill.models.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"


@dataclasses.dataclass(frozen=True)
class Mapping:
    ours: str
    theirs: tuple[str, ...]
    """One tensor; gate and up, which are stacked; or query, key and value, which are interleaved by group."""

    def joined(self, parts: "list[Tensor]", shape: Architecture) -> "Tensor":
        import torch

        if len(parts) == 3:
            return torch.cat([part.unflatten(0, (shape.groups, -1)) for part in parts], 1).flatten(0, 1)
        return torch.cat(parts) if len(parts) == 2 else parts[0]

    def parted(self, tensor: "Tensor", shape: Architecture) -> "dict[str, Tensor]":
        if len(self.theirs) == 3:
            sizes = [shape.num_attention_heads // shape.groups * shape.head_size, shape.head_size, shape.head_size]
            parts = [part.flatten(0, 1) for part in tensor.unflatten(0, (shape.groups, -1)).split(sizes, 1)]
        else:
            parts = list(tensor.chunk(len(self.theirs)))
        return dict(zip(self.theirs, parts, strict=True))


def _module(ours: str, theirs: list[str], bias: bool) -> Iterator[Mapping]:
    for kind in ("weight", "bias")[: 1 + bias]:
        yield Mapping(ours + kind, tuple(f"{name}.{kind}" for name in theirs))


def _layer(shape: Architecture, family: str, ours: str, theirs: str) -> Iterator[Mapping]:
    bias, norm_bias = shape.add_bias_linear, shape.normalization == "LayerNorm"
    attention = f"{ours}.self_attention"
    yield from _module(f"{attention}.linear_qkv.layer_norm_", [f"{theirs}.input_layernorm"], norm_bias)
    yield from _module(f"{attention}.linear_qkv.", [f"{theirs}.self_attn.{x}_proj" for x in "qkv"], shape.has_qkv_bias)
    yield from _module(f"{attention}.linear_proj.", [f"{theirs}.self_attn.o_proj"], bias)
    for x in "qk" * shape.qk_layernorm:
        yield from _module(f"{attention}.{x}_layernorm.", [f"{theirs}.self_attn.{x}_norm"], norm_bias)
    mlp_norm = "pre_mlp_layernorm." if shape.num_moe_experts else "mlp.linear_fc1.layer_norm_"
    yield from _module(f"{ours}.{mlp_norm}", [f"{theirs}.post_attention_layernorm"], norm_bias)

    block, *names = (
        ("block_sparse_moe", "w1", "w3", "w2") if family == "mixtral" else ("mlp", "gate_proj", "up_proj", "down_proj")
    )
    mlps = [(f"{ours}.mlp", f"{theirs}.{block}")]
    if shape.num_moe_experts:
        yield from _module(f"{ours}.mlp.router.", [f"{theirs}.{block}.gate"], False)
        mlps = [
            (f"{ours}.mlp.experts.local_experts.{n}", f"{theirs}.{block}.experts.{n}")
            for n in range(shape.num_moe_experts)
        ]
    for our_mlp, their_mlp in mlps:
        first = [f"{their_mlp}.{name}" for name in names[not shape.gated_linear_unit : 2]]
        yield from _module(f"{our_mlp}.linear_fc1.", first, bias)
        yield from _module(f"{our_mlp}.linear_fc2.", [f"{their_mlp}.{names[2]}"], bias)


def mappings(shape: Architecture, family: str) -> list[Mapping]:
    found = [Mapping(EMBEDDING, ("model.embed_tokens.weight",))]
    for number in range(shape.num_layers):
        found += _layer(shape, family, f"decoder.layers.{number}", f"model.layers.{number}")
    found += _module("decoder.final_layernorm.", ["model.norm"], shape.normalization == "LayerNorm")
    return (
        found if shape.tied else [*found, Mapping(OUTPUT, ("score.weight" if shape.num_labels else "lm_head.weight",))]
    )


def weight_files(folder: Path) -> list[Path]:
    """The files that `transformers` would load. Empty if there are none."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / file for file in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return []


def require_tensors(present: Collection[str], shape: Architecture, where: str) -> None:
    needed = [name for mapping in mappings(shape, shape.family) for name in mapping.theirs]
    harmless = {*needed, *(["lm_head.weight"] if shape.tied else [])}
    extra = [name for name in present if name not in harmless and not name.endswith("rotary_emb.inv_freq")]
    for problem, names in (("lacks the tensors", [n for n in needed if n not in present]), ("has no place for", extra)):
        if names:
            raise BadInput(f"{where} {problem} {listing(names)}; its weights and config.json must be of one model")


def require_whole(folder: Path, shape: Architecture, key: str) -> None:
    """Check a folder's weights by the files' headers alone."""
    files = weight_files(folder)
    if missing := [file.name for file in files if not file.exists()] if files else ["model.safetensors"]:
        raise BadInput(f"{key}: {folder} lacks {listing(missing)}; copy the whole model")
    if files[0].suffix == ".safetensors":
        present = set()
        for path in files:
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    present |= set(file.keys())
            except safetensors.SafetensorError as error:
                raise BadInput(f"{key}: {path} is damaged ({error}); copy it again") from None
        require_tensors(present, shape, f"{key}: {folder}")
