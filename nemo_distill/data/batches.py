"""Micro-batches. Each is one stream of tokens: its sequences end to end, with padding only at the end.

Shapes: T tokens of the stream, N of them targets, K entries a target, C outputs of a classifier.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nemo_distill.arithmetic import round_up
from nemo_distill.data.rows import NO_TARGET, Array
from nemo_distill.data.sequences import Segment, Sequence

_LENGTH_STEP = 64  # Streams grow in steps, so that kernels meet few shapes.

PerTarget = dict[str, Array]
"""Further arrays with one entry a target token, such as a teacher's `indices` and `logprobs` [N, K]."""


def _joined(parts: list[PerTarget]) -> PerTarget:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclasses.dataclass
class MicroBatch:
    tokens: Array  # [T]
    positions: Array  # [T]
    cu_seqlens: list[int]  # where each span of attention starts, and T
    target_indices: Array  # [N], in the stream
    per_target: PerTarget  # `labels`, `weights` and `channels` [N] at least
    token_count: int  # without padding
    sequences: list[Sequence] = dataclasses.field(default_factory=list)
    peers: list[tuple[list[Sequence], int]] = dataclasses.field(default_factory=list)
    """The sequences and the padded length of the micro-batch that each data-parallel rank has at this turn."""
    for_teacher: Any = None
    """What a teacher's `annotate` leaves for its `run`."""
    per_teacher_target: PerTarget = dataclasses.field(default_factory=dict)
    """For the targets of a teacher with its own tokenizer. `per_target["hosts"]` counts those of each target."""

    def attach(self, lookup: Callable[[Sequence], PerTarget]) -> None:
        """Add to `per_target` what `lookup` gives for each sequence."""
        if found := [lookup(sequence) for sequence in self.sequences]:
            self.per_target |= _joined(found)

    def attach_row_logprobs(self) -> None:
        """Add the `indices` and `logprobs` that the rows bring, padded to one width."""
        if given := [part.logprobs for sequence in self.sequences for part in sequence.segments if part.logprobs]:
            self.per_target["indices"] = _stacked([indices for indices, _ in given], -1).astype(np.int64)
            self.per_target["logprobs"] = _stacked([values for _, values in given], -np.inf)


def _averaging_weights(sequences: list[Sequence], average: str) -> dict[Hashable, float]:
    """For each row, what turns the global batch's mean over tokens into its mean over rows or contexts.

    The pieces of a text count as one row. A row that the batch holds twice, as from a small source, counts twice.
    """
    targets: collections.Counter[Hashable] = collections.Counter()
    copies: collections.Counter[Hashable] = collections.Counter()
    contexts: dict[Hashable, int] = {}
    seen: collections.Counter[Hashable] = collections.Counter()
    for sequence in sequences:
        seen[place := sequence.identity] += 1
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
    padded = [np.pad(item, ((0, 0), (0, width - item.shape[1])), constant_values=filler) for item in arrays]
    return np.concatenate(padded)


@dataclasses.dataclass
class Batcher:
    micro_batch_size: int
    dp_rank: int
    dp_size: int
    length_multiple: int
    """What context and sequence parallelism need a stream's length to divide by."""
    isolate_documents: bool
    channels: list[str]
    average: str = "token"
    teachers: list[str] = dataclasses.field(default_factory=list)
    """If there are several. A target's `channels` then counts on through one set of channels for each."""
    ranks_in_step: bool = False
    """Pad the data-parallel ranks' n-th micro-batches to one length, as ranks that share experts need."""

    def micro_batches(self, sequences: list[Sequence | None], count: int) -> list[MicroBatch]:
        """This rank's `count` micro-batches of a global batch, which may be short, and have gaps."""
        size = self.micro_batch_size
        starts = range(0, count * self.dp_size * size, size)
        groups = [[sequence for sequence in sequences[start : start + size] if sequence] for start in starts]
        lengths = np.reshape([sum(sequence.length for sequence in group) for group in groups], (count, -1))
        needed = lengths.max(1, keepdims=True).repeat(self.dp_size, 1) if self.ranks_in_step else lengths
        present = [sequence for group in groups for sequence in group]
        weights = {} if self.average == "token" else _averaging_weights(present, self.average)
        padded = list(zip(groups, map(self.padded_length, needed.ravel().tolist()), strict=True))
        turns = (padded[start : start + self.dp_size] for start in range(0, len(padded), self.dp_size))
        return [dataclasses.replace(self._micro_batch(*peers[self.dp_rank], weights), peers=peers) for peers in turns]

    def padded_length(self, tokens: int) -> int:
        step = math.lcm(_LENGTH_STEP if tokens > _LENGTH_STEP else 8, self.length_multiple)
        return round_up(max(tokens, 1), step)

    def _micro_batch(self, group: list[Sequence], length: int, weights: dict[Hashable, float]) -> MicroBatch:
        segments = [segment for sequence in group for segment in sequence.segments]
        spans = [len(segment.tokens) for segment in segments] if self.isolate_documents else [s.length for s in group]
        return dataclasses.replace(self.pack(segments, spans, length, weights), sequences=group)

    def pack(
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
            channels[place] += self.teachers.index(segment.teacher) * (len(self.channels) + 1) if self.teachers else 0
            used = place.stop
        spans = [*spans, length - used] if used < length else spans
        cu_seqlens = np.cumsum([0, *spans])
        positions = np.arange(length) - np.repeat(cu_seqlens[:-1], spans)
        positions[used:] = 0
        target_indices = np.flatnonzero(labels != NO_TARGET)
        per_token: dict[str, Array] = {"labels": labels, "weights": scale, "channels": channels}
        per_target: PerTarget = {name: values[target_indices] for name, values in per_token.items()}
        if classes := [segment.class_target for segment in segments if segment.class_target is not None]:
            per_target["classes"] = np.stack(classes)
        batch = MicroBatch(tokens, positions, cu_seqlens.tolist(), target_indices, per_target, used)
        if views := [segment.crossed for segment in segments if segment.crossed]:
            batch.per_target |= _joined([view.per_target for view in views])
            batch.per_teacher_target = _joined([view.per_teacher_target for view in views])
        return batch
