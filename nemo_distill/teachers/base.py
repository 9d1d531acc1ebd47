"""The interface of a teacher."""

from nemo_distill.data.batches import MicroBatch
from nemo_distill.losses.sparse import Kind, SparseTargets
from nemo_distill.models.distiller import Outputs, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.plan.job import Job


class Teacher:
    """For one split, `train` or `validation`. This class itself gives no targets, which is SFT."""

    def __init__(self, job: Job, split: str) -> None:
        self.job, self.split, self.is_training = job, split, split == "train"

    @property
    def source(self) -> str | None:
        """What the metrics give as `logits_from` or `kl_from`. None for the whole vocabulary."""
        return None

    def annotate(self, batches: list[MicroBatch]) -> None:
        """Add arrays to each batch's `per_target`. Called on all ranks, and a step ahead in a thread: no collective."""

    def targets(self, batch: PackedBatch, outputs: Outputs) -> Targets:
        """Called on the last pipeline stage, inside the schedule, so it must not wait for the host."""
        return None


def annotated_targets(batch: PackedBatch, kind: Kind) -> SparseTargets | None:
    """The `indices`, `logprobs` and `rest` that `annotate` added. A micro-batch of padding alone has none."""
    given = batch.per_target
    return SparseTargets(given["indices"], given["logprobs"], kind, given.get("rest")) if "indices" in given else None
