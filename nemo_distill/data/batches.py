"""Micro-batches. Each is one stream of tokens: its sequences end to end, with padding only at the end.

Shapes: T tokens of the stream, N of them targets, K entries a target, C outputs of a classifier.
"""

import collections
import dataclasses
from collections.abc import Callable, Hashable

import numpy as np

from nemo_distill.data.rows import NO_TARGET, Array
from nemo_distill.data.sequences import Segment, Sequence

_LENGTH_STEP = 64  # Streams grow in steps, so that kernels meet few shapes.

PerTarget = dict[str, Array]
"""Further arrays with one entry a target token, such as a teacher's `indices` and `logprobs` [N, K]."""


@dataclasses.dataclass
class MicroBatch:
    tokens: Array  # [T]
    positions: Array  # [T]
    boundaries: list[int]  # where each span of attention starts, and T
    target_places: Array  # [N], in the stream
    per_target: PerTarget  # `labels`, `weights` and `channels` [N] at least
    token_count: int  # without padding
    sequence_lengths: list[int] = dataclasses.field(default_factory=list)


def _averaging_weights(sequences: list[Sequence], average: str) -> dict[Hashable, float]:
    """For each row, what turns the global batch's mean over tokens into its mean over rows or contexts.

    The pieces of a text count as one row. A row that the batch holds twice, as from a small source, counts twice.
    """
    targets: collections.Counter[Hashable] = collections.Counter()
    copies: collections.Counter[Hashable] = collections.Counter()
    contexts: dict[Hashable, int] = {}
    seen: collections.Counter[Hashable] = collections.Counter()
    for sequence in sequences:
        seen[place := (sequence.source.folder, sequence.index)] += 1
        for segment in (segment for segment in sequence.segments if segment.target_count):
            targets[segment.row] += segment.target_count
            copies[segment.row] = max(copies[segment.row], seen[place])
            contexts[segment.row] = segment.context if average == "context" else 0
    members: collections.Counter[int] = collections.Counter()
    for row, context in contexts.items():
        members[context] += copies[row]
    groups = members.pop(0, 0) + len(members)  # A row without a context is a group of its own.
    total = targets.total()
    return {row: total * copies[row] / (groups * members.get(contexts[row], 1) * targets[row]) for row in targets}


def _stacked(arrays: list[Array], filler: float) -> Array:
    width = max(array.shape[1] for array in arrays)
    return np.concatenate(
        [np.pad(item, ((0, 0), (0, width - item.shape[1])), constant_values=filler) for item in arrays]
    )


@dataclasses.dataclass
class Batcher:
    micro_batch_size: int
    data_rank: int
    data_ranks: int
    length_multiple: int
    """What context and sequence parallelism need a stream's length to divide by."""
    isolate_documents: bool
    channels: list[str]
    average: str = "token"
    with_row_logprobs: bool = False
    ranks_in_step: bool = False
    """Pad the data-parallel ranks' n-th micro-batches to one length, as ranks that share experts need."""

    def micro_batches(
        self, sequences: list[Sequence | None], count: int, lookup: Callable[[Sequence], PerTarget] | None = None
    ) -> list[MicroBatch]:
        """This rank's `count` micro-batches of a global batch, which may be short, and have gaps."""
        size = self.micro_batch_size
        groups = [
            [sequence for sequence in sequences[start : start + size] if sequence]
            for start in range(0, count * self.data_ranks * size, size)
        ]
        lengths = np.reshape([sum(sequence.length for sequence in group) for group in groups], (count, -1))
        needed = lengths.max(1) if self.ranks_in_step else lengths[:, self.data_rank]
        present = [sequence for group in groups for sequence in group]
        weights = {} if self.average == "token" else _averaging_weights(present, self.average)
        return [
            self._micro_batch(group, self.stream_length(int(tokens)), weights, lookup)
            for group, tokens in zip(groups[self.data_rank :: self.data_ranks], needed, strict=True)
        ]

    def stream_length(self, tokens: int) -> int:
        step = int(np.lcm(_LENGTH_STEP if tokens > _LENGTH_STEP else 8, self.length_multiple))
        return -(-max(tokens, 1) // step) * step

    def _micro_batch(
        self,
        group: list[Sequence],
        length: int,
        weights: dict[Hashable, float],
        lookup: Callable[[Sequence], PerTarget] | None,
    ) -> MicroBatch:
        segments = [segment for sequence in group for segment in sequence.segments]
        spans = [len(segment.tokens) for segment in segments] if self.isolate_documents else [s.length for s in group]
        batch = self.stream(segments, spans, length, weights)
        batch.sequence_lengths = [sequence.length for sequence in group]
        if lookup and (found := [lookup(sequence) for sequence in group]):
            batch.per_target |= {name: np.concatenate([item[name] for item in found]) for name in found[0]}
        return batch

    def stream(
        self, segments: list[Segment], spans: list[int], length: int, weights: dict[Hashable, float]
    ) -> MicroBatch:
        tokens, labels = np.zeros(length, np.int64), np.full(length, NO_TARGET, np.int64)
        scale, channels = np.ones(length, np.float32), np.zeros(length, np.int64)
        used = 0
        for segment in segments:
            place = slice(used, used + len(segment.tokens))
            tokens[place], labels[place] = segment.tokens, segment.labels
            scale[place] = segment.scale * weights.get(segment.row, 1.0)
            channels[place] = self.channels.index(segment.channel) + 1 if segment.channel else 0
            used = place.stop
        spans = [*spans, length - used] if used < length else spans
        boundaries = np.cumsum([0, *spans])
        positions = np.arange(length) - np.repeat(boundaries[:-1], spans)
        positions[used:] = 0
        places = np.flatnonzero(labels != NO_TARGET)
        per_target: PerTarget = {"labels": labels[places], "weights": scale[places], "channels": channels[places]}
        if classes := [segment.class_target for segment in segments if segment.class_target is not None]:
            per_target["classes"] = np.stack(classes)
        if self.with_row_logprobs and (given := [segment.logprobs for segment in segments if segment.logprobs]):
            per_target["indices"] = _stacked([indices for indices, _ in given], -1).astype(np.int64)
            per_target["logprobs"] = _stacked([values for _, values in given], -np.inf)
        return MicroBatch(tokens, positions, boundaries.tolist(), places, per_target, used)
