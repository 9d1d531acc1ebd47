"""Which Hugging Face tensors make each Megatron tensor, how large they are, and how they are joined and parted."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from nemo_distill.specs.architecture import Architecture

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING, OUTPUT, HF_OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight", "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class ModuleNames:
    """What `transformers` calls a family's modules. The defaults are Llama's."""

    trunk: str = "model"
    embedding: str = "embed_tokens"
    positions: str = "embed_positions"
    embedding_output: str = ""
    """The module that gives the sum of the two, if there are learned positions."""
    layers: str = "layers"
    final_norm: str = "norm"
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    """One name, here or in `fc1`, is a module that holds all parts end to end."""
    attention_out: str = "o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    fc1: tuple[str, ...] = ("gate_proj", "up_proj")
    fc2: str = "down_proj"
    post_norms: tuple[str, str] = ("post_attention_layernorm", "post_feedforward_layernorm")


class Run(NamedTuple):
    """Rows that follow one another, from row `ours` of a Megatron tensor, and from row `theirs` of `name`."""

    name: str
    ours: int
    theirs: int
    length: int


@dataclasses.dataclass(frozen=True)
class WeightRule:
    """One Megatron tensor. It needs no other rule, so a reader may take any subset."""

    ours: str
    theirs: tuple[str, ...]
    """One for each part, or one for all parts end to end."""
    rows: tuple[int, ...]
    """Of each part: the whole; gate and up; or query, key and value."""
    columns: tuple[int, ...] = ()
    groups: int = 1
    """Megatron interleaves the parts in this many groups, one for each KV head."""
    transposed: bool = False
    """Theirs are [columns, rows]."""

    @property
    def sizes(self) -> dict[str, tuple[int, ...]]:
        sizes = [(rows, *self.columns) for rows in (self.rows if len(self.theirs) > 1 else [sum(self.rows)])]
        return {name: size[::-1] if self.transposed else size for name, size in zip(self.theirs, sizes, strict=True)}

    def runs(self, first: int, count: int) -> Iterator[Run]:
        """Where these rows of the Megatron tensor come from."""
        ours, is_fused = 0, len(self.theirs) == 1
        for group, (part, rows) in itertools.product(range(self.groups), enumerate(self.rows)):
            size = rows // self.groups
            theirs = group * size + (sum(self.rows[:part]) if is_fused else 0)
            if (start := max(ours, first)) < (end := min(ours + size, first + count)):
                yield Run(self.theirs[0 if is_fused else part], start, theirs + start - ours, end - start)
            ours += size

    def parted(self, tensor: "Tensor") -> "dict[str, Tensor]":
        import torch

        grouped = tensor.unflatten(0, (self.groups, -1)).split([rows // self.groups for rows in self.rows], 1)
        parts = [part.flatten(0, 1) for part in grouped]
        parts = [torch.cat(parts)] if len(self.theirs) < len(parts) else parts
        return {name: part.T if self.transposed else part for name, part in zip(self.theirs, parts, strict=True)}


def _linear(
    ours: str, theirs: list[str], rows: tuple[int, ...], columns: int, bias: bool, groups: int = 1
) -> Iterator[WeightRule]:
    yield WeightRule(f"{ours}.weight", tuple(f"{name}.weight" for name in theirs), rows, (columns,), groups)
    if bias:
        yield WeightRule(f"{ours}.bias", tuple(f"{name}.bias" for name in theirs), rows, (), groups)


def _norm(arch: Architecture, ours: str, theirs: str, size: int) -> Iterator[WeightRule]:
    for kind in ("weight", "bias") if arch.normalization == "LayerNorm" else ("weight",):
        yield WeightRule(ours + kind, (f"{theirs}.{kind}",), (size,))


def _layer(arch: Architecture, names: ModuleNames, ours: str, theirs: str) -> Iterator[WeightRule]:
    hidden, bias, inner = arch.hidden_size, arch.add_bias_linear, arch.expert_size or arch.ffn_hidden_size
    queries, keys = arch.num_attention_heads * arch.head_size, arch.groups * arch.head_size
    attention, inside = f"{ours}.self_attention", f"{theirs}.{names.attention}"
    qkv = [f"{inside}.{name}" for name in names.qkv]
    yield from _norm(arch, f"{attention}.linear_qkv.layer_norm_", f"{theirs}.{names.attention_norm}", hidden)
    yield from _linear(f"{attention}.linear_qkv", qkv, (queries, keys, keys), hidden, arch.has_qkv_bias, arch.groups)
    yield from _linear(f"{attention}.linear_proj", [f"{inside}.{names.attention_out}"], (hidden,), queries, bias)
    for part in ("q", "k") if arch.qk_layernorm else ():
        yield from _norm(arch, f"{attention}.{part}_layernorm.", f"{inside}.{part}_norm", arch.head_size)
    if arch.post_layernorm:
        for linear, name in zip((f"{attention}.linear_proj", f"{ours}.mlp.linear_fc2"), names.post_norms, strict=True):
            yield from _norm(arch, f"{linear}.post_layernorm.", f"{theirs}.{name}", hidden)
    mlp_norm = "pre_mlp_layernorm." if arch.num_moe_experts else "mlp.linear_fc1.layer_norm_"
    yield from _norm(arch, f"{ours}.{mlp_norm}", f"{theirs}.{names.mlp_norm}", hidden)

    mlps = [(f"{ours}.mlp", block := f"{theirs}.{names.mlp}")]
    if experts := arch.num_moe_experts:
        yield from _linear(f"{ours}.mlp.router", [f"{block}.gate"], (experts,), hidden, bias=False)
        mlps = [(f"{ours}.mlp.experts.local_experts.{n}", f"{block}.experts.{n}") for n in range(experts)]
    fc1, rows = (names.fc1, (inner, inner)) if arch.gated_linear_unit else (names.fc1[-1:], (inner,))
    for our_mlp, their_mlp in mlps:
        yield from _linear(f"{our_mlp}.linear_fc1", [f"{their_mlp}.{name}" for name in fc1], rows, hidden, bias)
        yield from _linear(f"{our_mlp}.linear_fc2", [f"{their_mlp}.{names.fc2}"], (hidden,), inner, bias)


def weight_rules(arch: Architecture, names: ModuleNames) -> Iterator[WeightRule]:
    """For all tensors of the model, the embedding first."""
    trunk, hidden, vocabulary = names.trunk, arch.hidden_size, arch.vocab_size or 0
    yield WeightRule(EMBEDDING, (f"{trunk}.{names.embedding}.weight",), (vocabulary,), (hidden,))
    if rows := arch.learned_positions:
        yield WeightRule(
            "embedding.position_embeddings.weight", (f"{trunk}.{names.positions}.weight",), (rows,), (hidden,)
        )
    for number in range(arch.num_layers):
        yield from _layer(arch, names, f"decoder.layers.{number}", f"{trunk}.{names.layers}.{number}")
    yield from _norm(arch, "decoder.final_layernorm.", f"{trunk}.{names.final_norm}", hidden)
    if not arch.tied:
        head = "score.weight" if arch.num_labels else HF_OUTPUT
        yield WeightRule(OUTPUT, (head,), (arch.num_labels or vocabulary,), (hidden,))
