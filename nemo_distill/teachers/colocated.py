"""A teacher on the student's ranks and in its layout. The `Distiller` runs it stage by stage, inside the schedule."""

import torch

from nemo_distill.models.distiller import Distiller, Outputs, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.teachers.megatron import OnMegatron


class Colocated(OnMegatron):
    def load(self, device: torch.device, student: list[Distiller]) -> None:
        super().load(device, student)
        self.hold([chunk.teacher_model for chunk in student])

    def targets(self, batch: PackedBatch, outputs: Outputs | None) -> Targets:
        assert outputs
        return outputs.teacher
