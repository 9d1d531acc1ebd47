"""One pipeline stage of the student and of the teacher, as a ModelOpt `DistillationModel`.

Between stages one tensor travels, [t, 1, width]: the student's hidden states, the teacher's, and those outputs that a
hidden-state term needs from before the last stage. Shapes: n targets, h a hidden size, v rows of an output layer.
"""

import dataclasses
from typing import Any, Self

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from modelopt.torch.distill import DistillationModel
from torch import Tensor, nn

from nemo_distill.losses import LogitAdjustment, SparseTargets
from nemo_distill.losses.buckets import BucketShard
from nemo_distill.models.gpt import seeded
from nemo_distill.models.packed_batch import PackedBatch, output_weight, run_trunk
from nemo_distill.models.taps import tapped
from nemo_distill.recipe.loss import Hidden

STUDENT, TEACHER = "student", "teacher"
Slot = tuple[str, str]
"""A model, and a module's name or "" for the running hidden states."""
Slots = dict[Slot, int]
"""The width of each thing that travels between stages."""


@dataclasses.dataclass
class FinalStates:
    """A model's final hidden states at the target tokens, and this rank's rows of its output layer."""

    hidden_nh: Tensor
    weight_vh: Tensor
    adjustment: LogitAdjustment | None = None
    buckets: BucketShard | None = None
    """Of a teacher with its own tokenizer. The states are then those of its own targets, and the rows the buckets'."""


@dataclasses.dataclass
class Outputs:
    student: FinalStates
    teacher: FinalStates | None
    pairs: list[tuple[Tensor, Tensor]]
    """For each hidden pair, the projected student's and the teacher's states at the batch's `sharded` targets."""


Targets = FinalStates | SparseTargets | None
"""What a teacher says of a micro-batch: all that its logits follow from, some log-probabilities, or nothing."""


@dataclasses.dataclass
class TargetGroup:
    """What one of several teachers says."""

    batch: PackedBatch
    """The micro-batch with that teacher's targets alone."""
    index: Tensor
    """Which of the whole one's targets those are."""
    values: Targets


def tap_key(module: str) -> str:
    """Where a teacher that runs apart leaves a module's output, in a batch's `per_target`."""
    return f"teacher's {module}"


def _projection(student: TransformerConfig, width: int, seed: int, number: int) -> nn.Module:
    if student.hidden_size == width:
        return nn.Identity()
    projection = nn.Linear(student.hidden_size, width, dtype=student.params_dtype)
    weight = torch.randn(projection.weight.shape, generator=seeded(seed, f"projection.{number}"))
    weight *= student.init_method_std
    projection.load_state_dict({"weight": weight, "bias": torch.zeros_like(projection.bias)})
    for parameter in projection.parameters():
        parameter.sequence_parallel = student.sequence_parallel  # type: ignore[attr-defined]
    return projection


class Distiller(DistillationModel, GPTModel):
    @classmethod
    def of(
        cls, student: GPTModel, teacher: GPTModel | None, pairs: list[Hidden], width: int, slots: Slots, seed: int
    ) -> Self:
        """`student` itself becomes the distiller. `width` is the teacher's hidden size, colocated or not."""
        model: Self = cls.convert(student)
        model.modify(teacher or nn.Module(), criterion={})
        model._pairs, model._slots, model._has_teacher = pairs, slots, teacher is not None
        if model.post_process and pairs:
            made = [_projection(model.config, width, seed, number) for number in range(len(pairs))]
            model.projections = nn.ModuleList(made)
        return model

    def train(self, mode: bool = True) -> "Distiller":
        super().train(mode)
        self.teacher_model.eval()
        return self

    def sharded_state_dict(self, *arguments: Any, **options: Any) -> Any:
        with self.hide_teacher_model():
            return super().sharded_state_dict(*arguments, **options)

    def set_input_tensor(self, received: list[Tensor | None] | Tensor | None) -> None:
        self._received = received[0] if isinstance(received, list) else received

    def forward(self, *, batch: PackedBatch, with_teacher: bool) -> Tensor | Outputs:
        """The tensor for the next stage, or on the last the `Outputs`. Collective over tensor and context ranks."""
        received, self._received = self._received, None
        parts = () if received is None else received.split(list(self._slots.values()), -1)
        states: dict[Slot, Tensor] = dict(zip(self._slots, parts, strict=False))
        with_teacher = with_teacher and self._has_teacher
        if with_teacher:  # first, so that its activations are gone before the student's are kept
            with torch.no_grad():
                states |= self._advance(self.teacher_model, TEACHER, batch, states)
        states |= self._advance(self, STUDENT, batch, states)

        if not self.post_process:
            own = states[STUDENT, ""]
            absent = (slot for slot in self._slots if slot not in states)
            states |= {slot: own.new_zeros(*own.shape[:2], self._slots[slot]) for slot in absent}
            return torch.cat([states[slot] for slot in self._slots], -1)
        pairs = []
        for number, pair in enumerate(self._pairs if self.training else ()):
            ours = states[STUDENT, pair.student].squeeze(1)[batch.sharded_indices]
            if self._has_teacher:
                theirs = states[TEACHER, pair.teacher].squeeze(1)[batch.sharded_indices]
            else:
                theirs = batch.per_target[tap_key(pair.teacher)][batch.sharded]
            pairs.append((self.projections[number](ours), theirs.detach()))
        teacher = self._final(self.teacher_model, states[TEACHER, ""], batch) if with_teacher else None
        return Outputs(self._final(self, states[STUDENT, ""], batch), teacher, pairs)

    def _advance(self, gpt: GPTModel, owner: str, batch: PackedBatch, states: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
        gpt.decoder.set_input_tensor(None if gpt.pre_process else states[owner, ""].contiguous())
        with tapped(gpt, [getattr(pair, owner) for pair in self._pairs if self.training]) as outputs:
            outputs[""] = run_trunk(gpt, batch.tokens, batch.positions, batch.document_lengths, batch.documents)
        gpt.decoder.set_input_tensor(None)
        return {(owner, name): output for name, output in outputs.items()}

    def _final(self, gpt: GPTModel, hidden: Tensor, batch: PackedBatch) -> FinalStates:
        # Each tensor rank's part of the vocabulary adds to the gradient. A classifier's head is whole on each.
        group, partial = self.pg_collection.tp, not self.config.arch.num_labels
        if self.config.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=partial, group=group)
        hidden = hidden.squeeze(1).index_select(0, batch.target_indices)
        if partial and not self.config.sequence_parallel:
            hidden = copy_to_tensor_model_parallel_region(hidden, group=group)
        return FinalStates(hidden, output_weight(gpt))
