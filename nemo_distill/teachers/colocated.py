"""A teacher on the student's ranks and in its layout. The `Distiller` runs it stage by stage, inside the schedule."""

from nemo_distill.models.distiller import Outputs, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.teachers.base import Teacher


class Colocated(Teacher):
    def targets(self, batch: PackedBatch, outputs: Outputs) -> Targets:
        return outputs.teacher

    @property
    def source(self) -> str | None:
        return "top_k" if self.is_training and self.job.recipe.loss.logits.top_k else None
