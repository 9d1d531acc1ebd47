"""Packed sequences, read back as the model sees them."""

import collections
import dataclasses
import functools
import json
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nemo_distill.data.crossing.pairs import Answer, Crossing
from nemo_distill.data.crossing.views import TeacherView, view_of
from nemo_distill.data.packing import FORMAT, PIECE
from nemo_distill.data.rows import NO_TARGET, Array, Kind
from nemo_distill.data.store import Rows, Store, map_array
from nemo_distill.storage import read_versioned

_WINDOW = 1 << 16


@dataclasses.dataclass
class Segment:
    """A row, or the piece of it that lies in one sequence. `labels[i]` is what position i predicts."""

    tokens: Array
    labels: Array
    scale: Array | float = 1.0
    channel: str | None = None
    row: tuple[str, int] = ("", 0)
    context: int = 0
    class_target: Array | None = None
    logprobs: tuple[Array, Array] | None = None
    """Indices and values, each [targets, k]."""
    teacher: str = ""
    """Its entry of `teachers`."""
    crossed: TeacherView | None = None
    """For a teacher with a tokenizer of its own."""

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels != NO_TARGET))


class PackedRows:
    """The sequences that one source's rows were packed into."""

    def __init__(
        self,
        name: str,
        rows: Rows,
        folder: Path,
        channel: str | None,
        teacher: str | None = None,
        crossing: Crossing | None = None,
    ) -> None:
        self.name, self.rows, self.folder, self.channel, self.teacher = name, rows, folder, channel, teacher
        self.crossing, record = crossing, read_versioned(folder / "packing.json", FORMAT)
        self.counts: collections.Counter[str] = collections.Counter(record["counts"])
        self.seq_length: int = record["seq_length"]
        self._lone_row_limit: int | None = record["most_tokens"] if self.counts["rows"] == 1 else None
        self._pieces = map_array(folder / "pieces.bin", PIECE)
        self._ends = map_array(folder / "ends.bin", "<i8")

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedRows, (self.name, self.rows, self.folder, self.channel, self.teacher, self.crossing)

    def __len__(self) -> int:
        return len(self._ends)

    def pieces(self, index: int) -> Array:
        return self._pieces[self._ends[index - 1] if index else 0 : self._ends[index]]

    def longest_first(self, isolate: bool, with_context: bool) -> Iterator[tuple[int, int]]:
        """(The tokens of its longest document, its index) for each sequence."""
        lengths = self._pieces["length"].astype(np.int64)
        if with_context and self.rows.counts["teacher_tokens"]:
            lengths = np.maximum(lengths, [len(self.rows.column("teacher_tokens", row)) for row in self._pieces["row"]])
        longest = (np.maximum if isolate else np.add).reduceat(lengths, np.append(0, self._ends[:-1]))
        return ((int(longest[index]), int(index)) for index in np.argsort(-longest, kind="stable"))

    def teacher_of(self, row: int) -> str:
        return self.rows.column("teacher", row).tobytes().decode() or self.teacher or ""

    def rows_in_order(self) -> Iterator[tuple[int, int]]:
        """Each row that was packed and its length as packed, in the order of the source."""
        for start in range(0, len(self.rows), _WINDOW):
            lengths = np.zeros(_WINDOW, np.int64)
            for at in range(0, len(self._pieces), _WINDOW):
                pieces = self._pieces[at : at + _WINDOW]
                pieces = pieces[pieces["row"] // _WINDOW == start // _WINDOW]
                np.maximum.at(lengths, pieces["row"] - start, pieces["start"] + pieces["length"])
            yield from ((start + int(row), int(lengths[row])) for row in np.flatnonzero(lengths))

    @functools.cached_property
    def beyond_window(self) -> Array:
        """The rows of which a teacher with its own tokenizer cannot read all."""
        found = [np.zeros(0, np.int64)]
        if not (self.crossing and isinstance(self.rows, Store)):
            return found[0]
        for start in range(0, len(self), _WINDOW):
            ends, first = self._ends[start : start + _WINDOW], self._ends[start - 1] if start else 0
            lengths = self.rows.cross_lengths(pieces := self._pieces[first : ends[-1]])
            if not self.crossing.isolate_documents:  # A sequence's pieces share the window.
                edges, before = np.append(0, ends - first), np.append(0, np.cumsum(lengths))
                lengths = before[1:] - np.repeat(before[edges[:-1]], np.diff(edges))
            found.append(pieces["row"][lengths > self.crossing.window])
        return np.unique(np.concatenate(found))

    def segment(self, row: int, start: int, length: int) -> Segment:
        return self._segments(np.array([(row, start, length, -1)], PIECE))[0]

    def segments(self, index: int, with_context: bool) -> list[Segment]:
        segments = self._segments(self.pieces(index))
        return [self._teachers_view(segment) for segment in segments] if with_context else segments

    def _segments(self, pieces: Array) -> list[Segment]:
        described = zip(pieces.tolist(), self.rows.describe(pieces["row"]), strict=True)
        segments = [self._segment(piece, description) for piece, description in described]
        if crossing := self.crossing:
            room = crossing.window
            for segment, (row, start, _, follower) in zip(segments, pieces.tolist(), strict=True):
                own, after = (functools.partial(self.rows.column, row=number) for number in (row, follower))
                segment.crossed = view_of(crossing, own, start, segment.labels, room, after if follower >= 0 else None)
                room -= 0 if crossing.isolate_documents else len(segment.crossed.tokens)
        return segments

    def _segment(self, piece: tuple[int, int, int, int], description: Any) -> Segment:
        row, start, length, follower = piece
        tokens, given = self.rows.column("tokens", row), self.rows.column("labels", row)
        end = start + length
        limit = end if description["kind"] == Kind.WHOLE else self._lone_row_limit or len(tokens)
        ahead = slice(start + 1, min(end + 1, limit))
        segment = Segment(
            tokens=tokens[start:end],
            labels=_padded((given if len(given) else tokens)[ahead].astype(np.int64), length, NO_TARGET),
            channel=self.rows.channels[description["channel"]] if description["channel"] >= 0 else self.channel,
            row=(self.folder.name, row),
            context=int(description["context"]),
            teacher=self.teacher_of(row),
        )
        if follower >= 0:
            segment.labels[-1] = self.rows.column("tokens", follower)[0]
        if len(scale := self.rows.column("loss_scale", row)):
            segment.scale = float(scale[0]) if len(scale) == 1 else _padded(scale[ahead], length, scale[end - 1])
        if len(target := self.rows.column("label", row)):
            segment.labels, segment.class_target = np.where(np.arange(length) == length - 1, 0, NO_TARGET), target
        if len(indices := self.rows.column("logprobs_indices", row)):
            shape, kept = (description["targets"], -1), segment.target_count
            values = self.rows.column("logprobs_vals", row)
            segment.logprobs = indices.reshape(shape)[:kept], values.reshape(shape)[:kept]
        return segment

    def _teachers_view(self, segment: Segment) -> Segment:
        tokens, labels = (self.rows.column(name, segment.row[1]) for name in ("teacher_tokens", "teacher_labels"))
        if not len(tokens):
            return segment
        end = np.flatnonzero(labels[1:] != NO_TARGET)[segment.target_count - 1] + 1
        return dataclasses.replace(segment, tokens=tokens[:end], labels=labels[1 : end + 1].astype(np.int64), scale=1.0)


def _padded(values: Array, length: int, filler: float) -> Array:
    return values if len(values) == length else np.append(values, np.array(filler, values.dtype))


@dataclasses.dataclass
class Sequence:
    """One sequence of a split. Its tokens are read only when they are asked for."""

    source: PackedRows
    index: int
    number: int
    """Its place in the split, whatever the seed."""
    with_context: bool = False

    @functools.cached_property
    def segments(self) -> list[Segment]:
        return self.source.segments(self.index, self.with_context)

    @property
    def identity(self) -> Hashable:
        """Equal for sequences that a batch holds twice."""
        return self.source.folder, self.index

    def column(self, name: str) -> Array:
        """Of its first row."""
        return self.source.rows.column(name, int(self.source.pieces(self.index)["row"][0]))

    @property
    def target_count(self) -> int:
        return sum(segment.target_count for segment in self.segments)

    @property
    def length(self) -> int:
        if self.with_context:
            return sum(len(segment.tokens) for segment in self.segments)
        return int(self.source.pieces(self.index)["length"].sum())


class Answered(Sequence):
    """A row's prompt, with an answer that the student wrote in the place of the row's own."""

    def __init__(self, row: Sequence, answer: list[int], place: int) -> None:
        """`place` tells it from the batch's other answers to this row."""
        super().__init__(row.source, row.index, row.number)
        self._place, prompt, scale, (own,) = place, row.column("prompt"), row.column("loss_scale"), row.segments
        labels = np.array([*[NO_TARGET] * (len(prompt) - 1), *answer], np.int64)
        tokens, weight = np.array([*prompt, *answer[:-1]], np.int64), float(scale[0]) if len(scale) == 1 else 1.0
        identity = (f"answer {place}", own.row[1])
        self.segments = [Segment(tokens, labels, weight, own.channel, identity, own.context, teacher=own.teacher)]
        if crossing := row.source.crossing:
            self.segments[0].crossed = self._crossed(crossing, answer)

    def _crossed(self, crossing: Crossing, answer: list[int]) -> TeacherView:
        (own_lead, _), (lead, end) = json.loads(self.column("frames").tobytes())
        written = crossing.written(answer, own_lead.encode(), lead.encode(), end)
        sides, spans = [], []
        for prompt, new in ((self.column("prompt"), answer), (self.column("teacher_prompt"), written)):
            sides.append((np.array([*prompt, *new], np.int64), np.array([*[NO_TARGET] * len(prompt), *new], np.int64)))
            spans.append(range(len(prompt), len(prompt) + len(new)))
        text = b"".join(crossing.student.spelt(token for token in answer if token not in crossing.student.ends))
        parts = [text.removeprefix(own_lead.encode())]
        columns = crossing.columns(sides[0], sides[1], [Answer(spans[0], spans[1], parts)])
        columns["tokens"], labels = sides[0][0], self.segments[0].labels
        view = view_of(crossing, columns.__getitem__, 0, np.append(labels, NO_TARGET), crossing.window)
        last = max(len(sides[1][0]) - 1, 0)  # As for the student, an answer's last token is no input.
        return dataclasses.replace(view, tokens=view.tokens[:last], labels=view.labels[:last])

    @property
    def identity(self) -> Hashable:
        return self._place

    @property
    def length(self) -> int:
        return len(self.segments[0].tokens)


class TaughtBy(Sequence):
    """A sequence as one of several teachers has it: all its tokens, and the targets of that teacher's rows alone."""

    def __init__(self, whole: Sequence, teacher: str) -> None:
        super().__init__(whole.source, whole.index, whole.number, whole.with_context)
        self.whole, self._teacher = whole, teacher

    @functools.cached_property
    def segments(self) -> list[Segment]:
        return [
            one
            if one.teacher == self._teacher
            else dataclasses.replace(one, labels=np.full_like(one.labels, NO_TARGET))
            for one in self.whole.segments
        ]

    @property
    def length(self) -> int:
        return self.whole.length
