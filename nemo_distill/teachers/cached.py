"""A teacher that is read from its cache: top-k or sampled log-probabilities, and for validation always top-k."""

from nemo_distill.data.batches import MicroBatch
from nemo_distill.models.distiller import Outputs, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.teachers.base import Teacher, annotated_targets


class Cached(Teacher):
    @property
    def source(self) -> str:
        assert self.spec.cache
        return str(self.spec.cache.settings["mode"]) if self.is_training else "top_k"

    def annotate(self, batches: list[MicroBatch]) -> None:
        cache = self.spec.cache
        assert cache
        for batch in batches:
            batch.attach(lambda sequence: cache.read(self.split, sequence))

    def targets(self, batch: PackedBatch, outputs: Outputs | None) -> Targets:
        return annotated_targets(batch, "sample" if self.source == "sample" else "bucket")
