"""Distillation from a teacher with another tokenizer. Shapes: n targets on this rank, m of the teacher's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_distill.losses import HeadOutput
from nemo_distill.losses.cross_tokenizer import CrossOutput, cross_tokenizer_loss, teacher_cross_entropy
from nemo_distill.losses.head import Layer
from nemo_distill.models.distiller import FinalStates, Outputs, TargetGroup, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.objectives.language_model import LanguageModel
from nemo_distill.objectives.metrics import MetricSums
from nemo_distill.plan.job import Job


class CrossTokenizer(LanguageModel):
    eval_metrics = [*LanguageModel.eval_metrics, "paired", "student_bits_per_byte", "teacher_bits_per_byte"]

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.train_metrics.append("paired")

    def head(self, batch: PackedBatch, student: FinalStates, targets: Targets, weight: Tensor | float) -> HeadOutput:
        if not (isinstance(targets, FinalStates) and len(batch.target_indices)):
            return super().head(batch, student, None, weight)
        settings = self._loss.logits.model_dump(include={"temperature", "scale_by_temperature"})
        return self._across(batch, student, targets, **settings, **self._weights(batch, weight))

    def loss(
        self, batch: PackedBatch, outputs: Outputs, targets: Targets | list[TargetGroup], metrics: MetricSums
    ) -> Tensor:
        if len(batch.target_indices):
            metrics.add("paired", batch.per_target["pair"] >= 0, batch.per_target["channels"])
        return super().loss(batch, outputs, targets, metrics)

    def evaluate(self, batch: PackedBatch, outputs: Outputs, targets: Targets, metrics: MetricSums) -> None:
        """The teacher's figures are counted at the student's targets, so `teacher_ce` compares with `student_ce`."""
        if not len(batch.target_indices):
            return
        assert isinstance(targets, FinalStates)
        assert targets.buckets
        own, other = batch.per_target, batch.per_teacher_target
        head, paired_n = self._across(batch, outputs.student, targets, metrics=True), own["pair"] >= 0
        assert head.student_ce is not None
        assert head.agreement is not None
        assert head.divergence is not None
        layer = Layer(targets.hidden_nh, targets.weight_vh, targets.adjustment)
        teacher_n, bytes_n = (
            torch.zeros_like(own["weights"]).index_add_(0, other["hosts"], values_m.float())
            for values_m in (teacher_cross_entropy(layer, targets.buckets, other["labels"]), other["bytes"])
        )
        sums_and_counts: dict[str, tuple[Tensor, Tensor | float]] = {
            "kl": (head.divergence, paired_n),
            "top1_agreement": (head.agreement * paired_n, paired_n),
            "paired": (paired_n, 1.0),
            "student_ce": (head.student_ce, 1.0),
            "teacher_ce": (teacher_n, own["reads"]),
            "student_bits_per_byte": (head.student_ce / math.log(2), own["bytes"]),
            "teacher_bits_per_byte": (teacher_n / math.log(2), bytes_n),
        }
        for name, (values, counts) in sums_and_counts.items():
            metrics.add(name, values, own["channels"], counts)

    def _across(self, batch: PackedBatch, student: FinalStates, teacher: FinalStates, **options: Any) -> CrossOutput:
        assert teacher.buckets
        hosted_n, pair_n = batch.per_target["hosts"], batch.per_target["pair"]
        rows_n = torch.where(pair_n >= 0, hosted_n.cumsum(0) - hosted_n + pair_n, 0)
        states_mH = teacher.hidden_nh if len(teacher.hidden_nh) else F.pad(teacher.hidden_nh, (0, 0, 0, 1))
        return cross_tokenizer_loss(
            *(student.hidden_nh, student.weight_vh, states_mH.index_select(0, rows_n), teacher.weight_vh),
            teacher.buckets,
            teacher_adjustment=teacher.adjustment,
            labels=batch.per_target["labels"],
            previous=batch.per_target["previous"],
            paired=pair_n >= 0,
            **self._options(student) | options,
        )
