"""The interface of a teacher."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from torch import Tensor

from nemo_distill.data.batches import MicroBatch
from nemo_distill.generation.batch import Request
from nemo_distill.generation.sampler import Sampler
from nemo_distill.losses.buckets import BucketShard
from nemo_distill.losses.sparse import Kind, SparseTargets
from nemo_distill.models.distiller import Distiller, Outputs, TargetGroup, Targets, tap_key
from nemo_distill.models.gpt import dtype_of
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.models.taps import FINAL
from nemo_distill.plan.job import Job
from nemo_distill.plan.specs import TeacherSpec

Progress = Callable[[int], None]


class Teacher:
    """This class itself gives no targets, which is SFT. The methods stand in the order in which they are called."""

    device: torch.device

    def __init__(
        self, job: Job, spec: TeacherSpec, members: list["Teacher"], is_out_of_time: Callable[[], bool]
    ) -> None:
        """`is_out_of_time` tells one that waits for something when to give up."""
        self.job, self.spec, self.members, self.is_out_of_time, self.split = job, spec, members, is_out_of_time, "train"

    def load(self, device: torch.device, student: list[Distiller]) -> None:
        """Once, on all ranks, when the process groups are there. `student` is this rank's chunks, if it has any."""
        self.device = device
        for member in self.members:
            member.load(device, student)

    def of_split(self, split: str) -> Self:
        """The loaded teacher for `train` or `validation`. Both share what `load` made."""
        other = copy.copy(self)
        other.split, other.members = split, [member.of_split(split) for member in self.members]
        return other

    def annotate(self, batches: list[MicroBatch]) -> None:
        """Add arrays to each batch's `per_target`, or set its `for_teacher`.

        Called on all ranks, and a step ahead in a thread: no collective.
        """

    def confirm(self, batches: list[PackedBatch]) -> None:
        """Wait for what `annotate` began. If that failed on any rank, all raise a `ServerError`. Collective."""

    def run(self, batches: list[PackedBatch]) -> None:
        """Work on the device, and add to each batch's `per_target`. Collective.

        It gets each micro-batch just before the student does; in a pipeline, all of them before the schedule.
        """

    def targets(self, batch: PackedBatch, outputs: Outputs | None) -> Targets | list[TargetGroup]:
        """Called on the last pipeline stage, inside the schedule, so it must not wait for the host."""
        return None

    def answers(self, requests: list[Request], sampler: Sampler, progress: Progress) -> list[list[int]]:
        """The new tokens that it writes, if its spec `can_answer`. Collective; all ranks give and get the same."""
        return self.members[0].answers(requests, sampler, progress)

    def tensors(self) -> Iterator[tuple[TeacherSpec, str, Tensor]]:
        """This rank's weights by name, in which to look for the cause of a NaN."""
        for member in self.members:
            yield from member.tensors()

    @property
    def is_training(self) -> bool:
        return self.split == "train"

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.job.recipe.train.precision)

    @property
    def source(self) -> str | None:
        """What the metrics give as `logits_from` or `kl_from`. None for the whole vocabulary."""
        return None

    def with_sources(self, metrics: dict[str, Any], term: str, key: str) -> dict[str, Any]:
        """The metrics, with the `source` of their `term` under `key`."""
        return metrics | ({key: self.source} if term in metrics and self.source else {})


class Dense(Teacher):
    """One that gives its final hidden states, and so the whole vocabulary."""

    buckets: BucketShard | None = None

    def load(self, device: torch.device, student: list[Distiller]) -> None:
        super().load(device, student)
        self._tensor_group = parallel_state.get_tensor_model_parallel_group()
        if (crossing := self.job.corpus.crossing) and parallel_state.is_pipeline_last_stage(ignore_virtual=True):
            tables = map(torch.from_numpy, crossing.buckets.tables)
            self.buckets = BucketShard(tables, self._rows, self._tensor_group, device)

    @property
    def _rows(self) -> int:
        return self.job.vocab_rows // self.job.layout.tensor

    def own_rows(self, whole: Tensor) -> Tensor:
        """Of its output layer or bias, those that the head needs beside this rank's shard of the student's."""
        if self.buckets:
            return self.buckets.teacher_rows(whole)
        if self.job.layout.tensor == 1:
            return whole
        own = whole[self._tensor_group.rank() * self._rows :][: self._rows]
        lacking = self._rows - len(own)
        return F.pad(own, (0, 0) * (whole.dim() - 1) + (0, lacking)) if lacking else own

    @property
    def source(self) -> str | None:
        return "top_k" if self.is_training and self.job.recipe.loss.logits.top_k else None

    @property
    def taps(self) -> list[str]:
        """The modules whose outputs the hidden pairs need."""
        pairs = self.job.recipe.loss.hidden if self.is_training and self.job.learns else []
        return list(dict.fromkeys(pair.teacher for pair in pairs))

    def take_final(self, batch: PackedBatch) -> Tensor:
        """The final hidden states that `run` left. The batch lets go of all states, as it lives until the step ends."""
        for name in self.taps:
            del batch.per_target[tap_key(name)]
        return batch.per_target.pop(tap_key(FINAL))


def annotated_targets(batch: PackedBatch, kind: Kind) -> SparseTargets | None:
    """The `indices`, `logprobs` and `rest` that `annotate` added. A micro-batch of padding alone has none."""
    given = batch.per_target
    return SparseTargets(given["indices"], given["logprobs"], kind, given.get("rest")) if "indices" in given else None
