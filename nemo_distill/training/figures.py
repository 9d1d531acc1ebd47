"""A micro-batch's validation figures."""

import torch

from nemo_distill.losses import classifier
from nemo_distill.models.distiller import Outputs
from nemo_distill.models.stream import Stream
from nemo_distill.plan.job import Job
from nemo_distill.training.heads import class_outputs, class_targets, fused_head
from nemo_distill.training.tally import Tally

_LANGUAGE_MODEL = ("kl", "student_ce", "teacher_ce", "top1_agreement")
_CLASSIFIER = ("accuracy", "teacher_accuracy", "mse", "teacher_mse", "mse_to_teacher")  # besides those


class ValidationFigures:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job = job
        self.tally = Tally([*_LANGUAGE_MODEL, *_CLASSIFIER], job.channels, device)

    def __call__(self, stream: Stream, outputs: Outputs) -> None:
        channels = stream.per_target["channels"]
        self.tally.count_targets(channels)
        if self._job.recipe.task != "language_model":
            return self._classifier(stream, outputs)
        kind = "sample" if self._job.targets_from == "rows" else "bucket"  # A cache holds top-k for validation.
        head = fused_head(self._job, stream, outputs, kind, metrics=True)
        teacher_ce = stream.per_target.get("teacher_ce", head.teacher_ce)
        for name, values in zip(
            _LANGUAGE_MODEL, (head.logits, head.student_ce, teacher_ce, head.agreement), strict=True
        ):
            if values is not None:
                self.tally.add(name, values, channels)
        return None

    def _classifier(self, stream: Stream, outputs: Outputs) -> None:
        task, channels = self._job.recipe.task, stream.per_target["channels"]
        student = class_outputs(outputs.student)
        teacher = class_outputs(outputs.teacher) if outputs.teacher else None
        targets = class_targets(stream, student)
        labelled, targets = ~targets[:, 0].isnan(), targets.nan_to_num()
        for prefix, values in (("", student), ("teacher_", teacher)):
            if values is None:
                continue
            name = f"{prefix}mse" if task == "regression" else f"{prefix or 'student_'}ce"
            self.tally.add(name, classifier.label_term(task, values, targets) * labelled, channels, labelled)
            if task != "regression":
                right = classifier.same_decision(task, values, targets - 0.5)
                self.tally.add(f"{prefix}accuracy", right * labelled, channels, labelled)
        if teacher is not None:
            distance = classifier.teacher_term(task, student, teacher, "forward_kl", 1.0, 0.5)
            self.tally.add("mse_to_teacher" if task == "regression" else "kl", distance, channels)
            self.tally.add("top1_agreement", classifier.same_decision(task, student, teacher), channels)
