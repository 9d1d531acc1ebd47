"""The log-probabilities that the data's rows bring."""

from nemo_distill.data.batches import MicroBatch
from nemo_distill.models.distiller import Outputs, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.teachers.base import Teacher, annotated_targets


class FromRows(Teacher):
    source = "rows"

    def annotate(self, batches: list[MicroBatch]) -> None:
        rows = getattr(self.job.corpus, self.split)
        if rows.rows_with("logprobs_indices") == rows.rows_with("tokens"):  # Validation rows may lack them.
            for batch in batches:
                batch.attach_row_logprobs()

    def targets(self, batch: PackedBatch, outputs: Outputs | None) -> Targets:
        return annotated_targets(batch, "cross_entropy" if self.is_training else "sample")
