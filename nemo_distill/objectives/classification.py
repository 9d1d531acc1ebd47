"""Sequence classifiers and reward models. Shapes: n rows on this rank, C outputs of the head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_distill.losses import HeadOutput, classifier
from nemo_distill.models.distiller import FinalStates, Outputs, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.objectives.base import Objective
from nemo_distill.objectives.metrics import MetricSums


def _scores(final: FinalStates) -> Tensor:
    return F.linear(final.hidden_nh.float(), final.weight_vh.float())


def _labels(batch: PackedBatch, scores_nC: Tensor) -> Tensor:
    return batch.per_target.get("classes", scores_nC.detach())  # A micro-batch of padding alone brings none.


class Classification(Objective):
    eval_metrics = [*Objective.eval_metrics, "accuracy", "teacher_accuracy", "mse", "teacher_mse", "mse_to_teacher"]

    def head(self, batch: PackedBatch, student: FinalStates, targets: Targets, weight: Tensor | float) -> HeadOutput:
        task, logits, ours = self._job.recipe.task, self._loss.logits, _scores(student)
        label_n = classifier.label_term(task, ours, _labels(batch, ours).nan_to_num())
        teacher_n = torch.zeros_like(label_n)
        if isinstance(targets, FinalStates):
            mix = (logits.beta or 0.5) if logits.divergence == "jsd" else (logits.skew or 0.1)
            theirs = _scores(targets)
            teacher_n = classifier.teacher_term(task, ours, theirs, logits.divergence, logits.temperature, mix)
            teacher_n = teacher_n * (logits.temperature**2 if logits.scale_by_temperature else 1.0)
        total = (batch.per_target["weights"] * (weight * teacher_n + self._loss.lm.weight * label_n)).sum()
        return HeadOutput(total, teacher_n, label_n)

    def evaluate(self, batch: PackedBatch, outputs: Outputs, targets: Targets, metrics: MetricSums) -> None:
        task, channels, student = self._job.recipe.task, batch.per_target["channels"], _scores(outputs.student)
        teacher = _scores(targets) if isinstance(targets, FinalStates) else None
        labels = _labels(batch, student)
        labelled, labels = ~labels[:, 0].isnan(), labels.nan_to_num()
        for prefix, scores in (("", student), ("teacher_", teacher)):
            if scores is None:
                continue
            name = f"{prefix}mse" if task == "regression" else f"{prefix or 'student_'}ce"
            metrics.add(name, classifier.label_term(task, scores, labels) * labelled, channels, labelled)
            if task != "regression":
                right = classifier.same_decision(task, scores, labels - 0.5)
                metrics.add(f"{prefix}accuracy", right * labelled, channels, labelled)
        if teacher is not None:
            distance = classifier.teacher_term(task, student, teacher, "forward_kl", 1.0, 0.5)
            metrics.add("mse_to_teacher" if task == "regression" else "kl", distance, channels)
            metrics.add("top1_agreement", classifier.same_decision(task, student, teacher), channels)
