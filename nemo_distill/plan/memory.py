"""How much memory the fullest rank needs, by part. docs/check.md says how close this comes."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

from nemo_distill.arithmetic import ceil_div
from nemo_distill.head_sizes import CHUNK_BYTES, WORTH_COMPILING
from nemo_distill.plan.freezing import frozen_parameters
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.models import Lora
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout
from nemo_distill.specs.pretrained import Description

Parts = dict[str, int]
"""Bytes, by what they are for."""
FORWARD = "forward passes"
_CPU_RUNTIME = 400 << 20  # measured: torch's compiler, and what the allocator keeps of freed tensors
_DRAW_BYTES = 32  # for each logit while a token is drawn


def weight_bytes(recipe: Recipe) -> int:
    """Of a weight or an activation, once the precision is resolved."""
    return 2 if recipe.train.precision == "bf16" else 4


def adapter_parameters(arch: Architecture, rank: int) -> int:
    """Of one layer."""
    attended = arch.num_attention_heads * arch.head_size
    attention = 2 * arch.hidden_size + 2 * attended + 2 * arch.groups * arch.head_size
    mlp = 2 * arch.hidden_size + (2 + arch.gated_linear_unit) * arch.ffn_hidden_size
    return rank * (attention + mlp * (not arch.num_moe_experts))


@dataclasses.dataclass(frozen=True)
class Decoded:
    """The answers that a model is asked for at once, on all ranks."""

    answers: int
    tokens: int
    """The longest prompt and the longest answer, together."""

    def slots(self, recipe: Recipe, layout: Layout) -> int:
        return min(recipe.sampling.batch_size, ceil_div(self.answers, layout.data * layout.context))


def prefill_tokens(recipe: Recipe, layout: Layout) -> int:
    """The most tokens in a prefill pass of several prompts: about as many as in a micro-batch."""
    return max(recipe.train.micro_batch_size * recipe.data.seq_length // layout.context, 2048)


@dataclasses.dataclass(frozen=True)
class Stage:
    """One model on one pipeline rank."""

    arch: Architecture
    layout: Layout
    number: int
    size: int
    """Bytes of a weight or an activation."""

    @property
    def is_last(self) -> bool:
        return self.number == self.layout.pipeline - 1

    @property
    def layers(self) -> int:
        """As `Layout.layers_by_stage` deals them out, over all this rank's chunks."""
        each, more = divmod(self.arch.num_layers, self.layout.stages)
        return each * (self.layout.virtual_pipeline or 1) + len(range(self.number, more, self.layout.pipeline))

    @property
    def layer_parameters(self) -> float:
        """Of one layer, on all its tensor ranks."""
        arch = self.arch
        experts = (arch.num_moe_experts or 0) * arch.expert_parameters
        return arch.layer_parameters - experts + experts / self.layout.expert

    @functools.cached_property
    def parameters(self) -> float:
        arch, layout, layer = self.arch, self.layout, self.layer_parameters
        has_head = self.is_last and not arch.num_labels and not (arch.tied and layout.pipeline == 1)
        return (self.layers * layer + ((self.number == 0) + has_head) * arch.embedding_parameters) / layout.tensor

    def trained(self, lora: Lora | None) -> float:
        return self.layers * adapter_parameters(self.arch, lora.rank) / self.layout.tensor if lora else self.parameters

    def while_decoding(self, recipe: Recipe, decoded: Decoded) -> dict[str, float]:
        arch, layout, slots = self.arch, self.layout, decoded.slots(recipe, self.layout)
        keys = slots * decoded.tokens * self.layers * arch.groups * arch.head_size / layout.tensor
        passing = min(max(prefill_tokens(recipe, layout), decoded.tokens), slots * decoded.tokens)
        logits = slots * (arch.vocab_size or 0) / layout.tensor * self.is_last
        activations = passing * self.size * self.layer_activations()
        return {"KV cache": 2 * keys * self.size, "activations": activations, "head": logits * _DRAW_BYTES}

    def layer_activations(self, recompute: str = "none") -> float:
        """Numbers that one layer keeps for each token."""
        arch, layout = self.arch, self.layout
        residual = arch.hidden_size / (layout.tensor if layout.sequence else 1)
        if recompute == "full":
            return residual
        queries, keys = arch.num_attention_heads * arch.head_size, arch.groups * arch.head_size
        # A GPU's kernels for fp32 need keys and values for each query head.
        seen = (queries if layout.accelerator == "gpu" and self.size == 4 else keys) * layout.context
        attention = 2 * queries + 2 * (keys if recompute == "selective" else seen)
        attention += (queries + keys) * arch.qk_layernorm
        normed = (6 if arch.post_layernorm else 4) * residual
        # The fused SwiGLU keeps its input alone; a CPU's allocator keeps some more.
        is_fused = arch.activation_func == "silu" and not arch.num_moe_experts
        mlp = 2 if not arch.gated_linear_unit else 5 if not is_fused else 3 if layout.accelerator == "gpu" else 4
        routed = 2 * arch.moe_router_topk * arch.hidden_size if arch.num_moe_experts else 0
        return normed + routed + (attention + mlp * self.inner) / layout.tensor

    @property
    def inner(self) -> int:
        """The neurons that a token meets."""
        return self.arch.expert_size * self.arch.moe_router_topk if self.arch.expert_size else self.arch.ffn_hidden_size


def _on_stage(recipe: Recipe, stages: dict[str, Stage], trains: bool) -> dict[str, float]:
    student, teacher, *_ = *stages.values(), None
    assert student
    layout, arch, size, train = student.layout, student.arch, student.size, recipe.train
    tokens = train.micro_batch_size * recipe.data.seq_length / layout.context
    parts = {owner: stage.parameters * size for owner, stage in stages.items()}
    passing = [tokens * size * model.layer_activations() for model in stages.values()]
    width = (arch.vocab_size or 0) / layout.tensor * (student.is_last and not arch.num_labels)
    head = min(tokens * width * size, CHUNK_BYTES[layout.accelerator]) * (1 + bool(teacher))
    if not trains:
        return parts | {"activations": max(passing), "head": 3 * head}
    lora = recipe.student.lora
    trained = student.trained(lora)
    if recipe.student.freeze and not lora and layout.pipeline == layout.expert == 1:  # Else this is a bound.
        trained -= frozen_parameters(recipe.student.freeze, arch) / layout.tensor
    if recipe.student.quantize:  # They are rounded once a step.
        parts["quantised weights"] = student.layers * student.layer_parameters * size / layout.tensor
    micro_batches = train.global_batch_size // (train.micro_batch_size * layout.data)
    interleaved = (layout.pipeline - 1) / layout.virtual_pipeline if layout.virtual_pipeline else 0
    ahead = layout.pipeline - student.number + interleaved
    one = student.layers * tokens * size * student.layer_activations(train.recompute)
    one *= 1.5 if lora and layout.accelerator == "cpu" else 1  # measured
    kept, chunk = min(ahead, micro_batches) * one, one / (layout.virtual_pipeline or 1)
    # The teacher runs first in each chunk. A recomputed layer is there with its gradients.
    working = max(passing[0] * (1.5 if train.recompute == "full" else 1), passing[-1] - chunk)
    # The head adds into `main_grad`. The embedding's backward pass, later, forms a gradient of its own first.
    embedding_gradient = arch.embedding_parameters / layout.tensor * size * (student.number == 0 and not lora)
    return parts | {
        "gradients": trained * 4,
        "optimizer": trained * (8 if size == 4 else 12) / (layout.data * layout.context),
        "activations": kept + working,
        "head": max(head, embedding_gradient),
    }


def _regrouped(recipe: Recipe, layout: Layout, teacher: TeacherSpec, number: int, size: int) -> tuple[float, float]:
    """Bytes that stay, and bytes while it runs."""
    stage = Stage(arch := teacher.arch, own := teacher.layout_on(layout), number, size)
    pooled = recipe.train.micro_batch_size * recipe.data.seq_length * layout.data / own.data / own.context
    # Megatron keeps the buffer into which it gathers a layer's input. An output is as large until it is scattered.
    gathered = pooled * arch.hidden_size * own.sequence
    is_copied = own.tensor != layout.tensor or (own.tensor > 1 and recipe.loss.logits.cross_tokenizer)
    head = arch.embedding_parameters / layout.tensor * (stage.is_last and is_copied)
    return (stage.parameters + head + gathered) * size, (pooled * stage.layer_activations() + gathered) * size


def _pretrained(recipe: Recipe, model: Description, size: int) -> tuple[float, float]:
    """Bytes that stay, and bytes while it runs. Quantisers leave the embeddings as they are."""
    whole = min(model.parameters, 2 * model.vocab_size * model.hidden_size) if model.bits else model.parameters
    weights = whole * size + (model.parameters - whole) * (model.bits or 0) / 8
    tokens = recipe.train.micro_batch_size * recipe.data.seq_length
    return weights, tokens * (6 * model.hidden_size + 3 * model.widest_layer) * size


def _with_teachers_apart(
    parts: dict[str, float], recipe: Recipe, layout: Layout, teachers: Sequence[TeacherSpec], number: int, size: int
) -> dict[str, float]:
    """They run in turn, and while the student keeps no activations. In a pipeline, a step's results wait together."""
    train, is_last, parts = recipe.train, number == layout.pipeline - 1, collections.defaultdict(float, parts)
    waiting = train.global_batch_size / layout.data if layout.pipeline > 1 else train.micro_batch_size
    tokens, widths = train.micro_batch_size * recipe.data.seq_length / layout.context, [0]
    for teacher in teachers:
        if teacher.runs_on_megatron:
            kept, passing = _regrouped(recipe, layout, teacher, number, size)
        elif teacher.pretrained and is_last:
            kept, passing = _pretrained(recipe, teacher.pretrained.description, size)
        else:
            continue
        parts["teacher"] += kept
        parts["activations"] = max(parts["activations"], passing)
        logits = min(tokens * (teacher.vocab_size or 0) / layout.tensor * size, CHUNK_BYTES[layout.accelerator])
        # Across tokenizers: one model's logits at a time, both models' buckets, and the members of the student's.
        parts["head"] = max(parts["head"], (3 if recipe.loss.logits.cross_tokenizer else 2) * logits * is_last)
        widths.append(teacher.hidden_size * (is_last + len(recipe.loss.hidden)))
    parts["teacher's states"] = waiting * recipe.data.seq_length / layout.context * max(widths) * size
    return parts


def _decoding_apart(
    recipe: Recipe, layout: Layout, teacher: TeacherSpec, number: int, size: int, decoded: Decoded
) -> dict[str, float]:
    if teacher.runs_on_megatron:
        return Stage(teacher.arch, teacher.layout_on(layout), number, size).while_decoding(recipe, decoded)
    if not (teacher.pretrained and number == layout.pipeline - 1):
        return {}
    # As if a quarter of its heads had keys of their own: a config does not say so in any one way.
    model, slots = teacher.pretrained.description, decoded.slots(recipe, layout)
    return {"KV cache": slots * decoded.tokens * model.num_layers * model.hidden_size * size / 2}


def end_stages(layout: Layout) -> set[int]:
    """The stages that may be the fullest: the first has the most layers and micro-batches, and the last the head."""
    return {0, layout.pipeline - 1}


def importance_memory(recipe: Recipe, layout: Layout, arch: Architecture) -> int:
    """Measuring squares fp32 copies of an MLP's activations, and then of its second weight."""
    tokens = recipe.train.micro_batch_size * recipe.data.seq_length / layout.context
    return round(8 * max(tokens, arch.hidden_size) * arch.ffn_hidden_size / layout.tensor)


def kv_cache_size(recipe: Recipe, layout: Layout, arch: Architecture, decoded: Decoded) -> int:
    """The largest that any rank holds."""
    return round(Stage(arch, layout, 0, weight_bytes(recipe)).while_decoding(recipe, decoded)["KV cache"])


def memory_by_phase(
    recipe: Recipe,
    layout: Layout,
    models: dict[str, Architecture],
    trains: bool,
    decoded: dict[str, Decoded],
    apart: Sequence[TeacherSpec] = (),
) -> dict[str, Parts]:
    """Of the fullest rank in each. `models` share the schedule, and the first may train; other teachers run `apart`.

    A KV cache is freed before the next step begins, so decoding is a phase of its own.
    """
    size, phases = weight_bytes(recipe), collections.defaultdict(list)
    for number in end_stages(layout):
        stages = {owner: Stage(arch, layout, number, size) for owner, arch in models.items()}
        in_step = _on_stage(recipe, stages, trains) if stages else {}
        in_step = _with_teachers_apart(in_step, recipe, layout, apart, number, size) if apart or not stages else in_step
        phases["training" if trains else FORWARD].append(in_step)
        for owner, asked in decoded.items():
            others = [_decoding_apart(recipe, layout, one, number, size, asked) for one in apart if owner == "teacher"]
            own = [stages[owner].while_decoding(recipe, asked)] if owner in stages else []
            for parts in own + others:
                phases["decoding"].append(in_step | parts)
    compiles = layout.accelerator == "cpu" and any(
        one.embedding_parameters >= WORTH_COMPILING for one in models.values()
    )
    fullest = {name: max(found, key=lambda parts: sum(parts.values())) for name, found in phases.items()}
    runtime = {"compiler, slack": _CPU_RUNTIME} if compiles else {}
    return {phase: {n: round(s) for n, s in parts.items() if s} | runtime for phase, parts in fullest.items()}
