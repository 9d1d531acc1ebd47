"""How much memory the fullest rank needs, by part. docs/check.md says how close this comes."""

import dataclasses

from nemo_distill.head_sizes import CHUNK_BYTES, WORTH_COMPILING
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout

_CPU_RUNTIME = 400 << 20  # measured: torch's compiler, and what the allocator keeps of freed tensors


def adapter_parameters(arch: Architecture, rank: int) -> int:
    """Of one layer."""
    attended = arch.num_attention_heads * arch.head_size
    attention = 2 * arch.hidden_size + 2 * attended + 2 * arch.groups * arch.head_size
    mlp = 2 * arch.hidden_size + (2 + arch.gated_linear_unit) * arch.ffn_hidden_size
    return rank * (attention + mlp * (not arch.num_moe_experts))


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


def memory_by_part(
    recipe: Recipe, layout: Layout, precision: str, models: list[Architecture], trains: bool
) -> dict[str, int]:
    """Bytes, for the student and perhaps a live teacher; or, if it does not train, for one model that only runs."""
    by_stage = []
    for number in range(layout.pipeline):
        first, *others = (_Stage(arch, layout, number, 2 if precision == "bf16" else 4) for arch in models)
        by_stage.append(_on_stage(recipe, first, others[0] if others else None, trains))
    fullest = max(by_stage, key=lambda parts: sum(parts.values()))
    if layout.accelerator == "cpu" and models[0].embedding_parameters >= WORTH_COMPILING:
        fullest["compiler, slack"] = _CPU_RUNTIME
    return {name: round(size) for name, size in fullest.items() if size}
