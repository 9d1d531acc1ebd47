"""Next-token distillation and SFT, through the fused head."""

from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from nemo_distill.losses import HeadOutput, SparseTargets, distillation_loss
from nemo_distill.models.distiller import FinalStates, Outputs, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.objectives.base import Objective
from nemo_distill.objectives.metrics import MetricSums


class LanguageModel(Objective):
    def head(self, batch: PackedBatch, student: FinalStates, targets: Targets, weight: Tensor | float) -> HeadOutput:
        settings = self._loss.logits.model_dump(exclude={"weight", "cross_tokenizer"}, exclude_none=True)
        return self._fused_head(batch, student, targets, **settings, **self._weights(batch, weight))

    def _weights(self, batch: PackedBatch, weight: Tensor | float) -> dict[str, Any]:
        lm, given = self._loss.lm, batch.per_target
        on_lm = lm.weight and lm.weight * given.get("is_data", 1.0)
        return {"token_weights": given["weights"], "logits_weight": weight, "lm_weight": on_lm, "dft": lm.dft}

    def _options(self, student: FinalStates) -> dict[str, Any]:
        main_grad = getattr(student.weight_vh, "main_grad", None)
        return {"reduce_hidden_grad": False, "main_grad": main_grad} | self._job.head_options

    def evaluate(self, batch: PackedBatch, outputs: Outputs, targets: Targets, metrics: MetricSums) -> None:
        head = self._fused_head(batch, outputs.student, targets, metrics=True)
        found = head.logits, head.student_ce, batch.per_target.get("teacher_ce", head.teacher_ce), head.agreement
        for name, values in zip(self.eval_metrics, found, strict=True):
            if values is not None:
                metrics.add(name, values, batch.per_target["channels"])

    def _fused_head(self, batch: PackedBatch, student: FinalStates, targets: Targets, **options: Any) -> HeadOutput:
        dense = (targets.hidden_nh, targets.weight_vh) if isinstance(targets, FinalStates) else (None, None)
        return distillation_loss(
            *(student.hidden_nh, student.weight_vh, *dense),
            teacher_adjustment=targets.adjustment if isinstance(targets, FinalStates) else None,
            targets=targets if isinstance(targets, SparseTargets) else None,
            labels=batch.per_target["labels"],
            vocab_size=self._job.vocab_size,
            group=parallel_state.get_tensor_model_parallel_group(),
            **self._options(student) | options,
        )
