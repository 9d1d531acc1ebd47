"""Several teachers. Each gets every micro-batch with the targets of its own rows alone, and knows of no other."""

import dataclasses
from typing import Any

import torch

from nemo_distill.data.batches import MicroBatch
from nemo_distill.data.sequences import Sequence, TaughtBy
from nemo_distill.generation.batch import Request
from nemo_distill.generation.sampler import Sampler
from nemo_distill.models.distiller import Outputs, TargetGroup, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.teachers.base import Progress, Teacher


class Routed(Teacher):
    def _part(self, batch: MicroBatch, number: int, channels: int) -> MicroBatch:
        def taught(sequences: list[Sequence]) -> list[Sequence]:
            return [TaughtBy(sequence, self.members[number].spec.name) for sequence in sequences]

        own = batch.per_target["channels"] // (channels + 1) == number  # as `Batcher` numbers them
        return dataclasses.replace(
            batch,
            target_indices=batch.target_indices[own],
            per_target={name: values[own] for name, values in batch.per_target.items()},
            sequences=taught(batch.sequences),
            peers=[(taught(sequences), length) for sequences, length in batch.peers],
        )

    def annotate(self, batches: list[MicroBatch]) -> None:
        by_member, channels = [], len(self.job.corpus.channels)
        for number, member in enumerate(self.members):
            member.annotate(parts := [self._part(batch, number, channels) for batch in batches])
            by_member.append([PackedBatch.of(part, self.job.layout.sequence, self.device) for part in parts])
        for batch, packed in zip(batches, zip(*by_member, strict=True), strict=True):
            batch.for_teacher = packed

    def confirm(self, batches: list[PackedBatch]) -> None:
        for number, member in enumerate(self.members):
            member.confirm([batch.for_teacher[number] for batch in batches])

    def run(self, batches: list[PackedBatch]) -> None:
        for number, member in enumerate(self.members):
            member.run([batch.for_teacher[number] for batch in batches])

    def targets(self, batch: PackedBatch, outputs: Outputs | None) -> Targets | list[TargetGroup]:
        groups = []
        for member, part in zip(self.members, batch.for_teacher, strict=True):
            values = member.targets(part, outputs)
            assert not isinstance(values, list)
            if len(part.target_indices):
                groups.append(TargetGroup(part, torch.searchsorted(batch.target_indices, part.target_indices), values))
        return groups or None

    def answers(self, requests: list[Request], sampler: Sampler, progress: Progress) -> list[list[int]]:
        found: dict[int, list[int]] = {}

        def in_all(done: int) -> None:
            progress(len(found) + done)

        for member in self.members:
            if own := {number: one for number, one in enumerate(requests) if one.teacher == member.spec.name}:
                written = member.answers(list(own.values()), sampler, in_all)
                found |= dict(zip(own, written, strict=True))
        return [found[number] for number in range(len(requests))]

    @property
    def source(self) -> str | None:
        sources = {member.source for member in self.members}
        return sources.pop() if len(sources) == 1 else "mixed"

    def with_sources(self, metrics: dict[str, Any], term: str, key: str) -> dict[str, Any]:
        named = {member.spec.name: member for member in self.members}
        each = {name: named[name].with_sources(part, term, key) for name, part in metrics["teachers"].items()}
        return super().with_sources(metrics, term, key) | {"teachers": each}
