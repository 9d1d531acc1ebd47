"""How much memory the fullest rank needs, by part. docs/check.md says how close this comes."""

import dataclasses
from collections.abc import Sequence

from nemo_distill.arithmetic import ceil_div
from nemo_distill.head_sizes import CHUNK_BYTES, WORTH_COMPILING
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout

_CPU_RUNTIME = 400 << 20  # measured: torch's compiler, and what the allocator keeps of freed tensors
_DRAW_BYTES = 32  # for each logit while a token is drawn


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
class _Stage:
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
        return sum(self.layout.layers_by_stage(self.arch.num_layers)[self.number :: self.layout.pipeline])

    @property
    def parameters(self) -> float:
        arch, layout = self.arch, self.layout
        expert = (2 + arch.gated_linear_unit) * (arch.expert_size or 0) * arch.hidden_size
        experts = (arch.num_moe_experts or 0) * expert
        layer = arch.layer_parameters - experts + experts / layout.expert
        has_head = self.is_last and not arch.num_labels and not (arch.tied and layout.pipeline == 1)
        return (self.layers * layer + ((self.number == 0) + has_head) * arch.embedding_parameters) / layout.tensor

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
        inner = arch.expert_size * arch.moe_router_topk if arch.expert_size else arch.ffn_hidden_size
        normed = (6 if arch.post_layernorm else 4) * residual
        return normed + (attention + (4 if arch.gated_linear_unit else 2) * inner) / layout.tensor


def _on_stage(recipe: Recipe, student: _Stage, teacher: _Stage | None, trains: bool) -> dict[str, float]:
    layout, arch, size, train = student.layout, student.arch, student.size, recipe.train
    tokens = train.micro_batch_size * recipe.data.seq_length / layout.context
    parts = {"student" if trains else "teacher": student.parameters * size}
    parts["teacher"] = teacher.parameters * size if teacher else parts.get("teacher", 0)
    passing = tokens * size * max(model.layer_activations() for model in (student, teacher) if model)
    width = (arch.vocab_size or 0) / layout.tensor * (student.is_last and not arch.num_labels)
    head = min(tokens * width * size, CHUNK_BYTES[layout.accelerator]) * (1 + bool(teacher))
    if not trains:
        return parts | {"activations": passing, "head": 3 * head}
    lora = recipe.student.lora
    trained = student.layers * adapter_parameters(arch, lora.rank) / layout.tensor if lora else student.parameters
    micro_batches = train.global_batch_size // (train.micro_batch_size * layout.data)
    interleaved = (layout.pipeline - 1) / layout.virtual_pipeline if layout.virtual_pipeline else 0
    ahead = layout.pipeline - student.number + interleaved
    kept = min(ahead, micro_batches) * student.layers * tokens * size * student.layer_activations(train.recompute)
    kept *= 1.5 if lora else 1
    # The head adds into `main_grad`. The embedding's backward pass, later, forms a gradient of its own first.
    embedding_gradient = arch.embedding_parameters / layout.tensor * size * (student.number == 0 and not lora)
    return parts | {
        "gradients": trained * 4,
        "optimizer": trained * (8 if size == 4 else 12) / (layout.data * layout.context),
        "activations": kept + passing,
        "head": max(head, embedding_gradient),
    }


def _stages(layout: Layout, precision: str, models: list[Architecture]) -> list[list[_Stage]]:
    size = 2 if precision == "bf16" else 4
    return [[_Stage(arch, layout, number, size) for arch in models] for number in range(layout.pipeline)]


def kv_cache_size(recipe: Recipe, layout: Layout, arch: Architecture, decoded: Decoded) -> int:
    """The largest that any rank holds."""
    stages = _stages(layout, recipe.train.precision, [arch])
    return round(max(stage.while_decoding(recipe, decoded)["KV cache"] for (stage,) in stages))


def memory_by_part(
    recipe: Recipe,
    layout: Layout,
    precision: str,
    models: list[Architecture],
    trains: bool,
    decoded: Sequence[Decoded] = (),
) -> dict[str, int]:
    """Bytes, for the student and perhaps a live teacher; or, if it does not train, for one model that only runs.

    A KV cache is freed before the next step begins. So the parts are those of a step or of decoding, whichever is more.
    """
    by_stage = []
    for stages in _stages(layout, precision, models):
        in_step = _on_stage(recipe, stages[0], stages[1] if len(stages) > 1 else None, trains)
        by_stage += [in_step] if trains or not decoded else []
        by_stage += [in_step | stage.while_decoding(recipe, one) for stage, one in zip(stages, decoded, strict=False)]
    fullest = max(by_stage, key=lambda parts: sum(parts.values()))
    if layout.accelerator == "cpu" and models[0].embedding_parameters >= WORTH_COMPILING:
        fullest["compiler, slack"] = _CPU_RUNTIME
    return {name: round(size) for name, size in fullest.items() if size}
