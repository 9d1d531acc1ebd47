"""Which of the student's targets pair with which of the teacher's, in a whole row."""

import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nemo_distill.data.crossing.buckets import Buckets
from nemo_distill.data.crossing.vocabulary import Vocabulary
from nemo_distill.data.rows import NO_TARGET, Array
from nemo_distill.storage import digest

FORMAT = 1


class Flag(enum.IntEnum):
    """The bits of a token in `pair_flags` and `cross_flags`."""

    TARGET = 1
    PAIRED = 2
    """The student's alone. Of a row's first token: if the document before predicts it."""
    FIRST = 4
    """The student's alone. It opens an answer, so the token before masks no bucket."""
    DUMMY_PREFIX = 8
    """It starts with a space that the text lacks."""


class Answer(NamedTuple):
    """An answer, or a text."""

    student: range
    teacher: range
    """Its tokens in each row."""
    parts: list[bytes]
    """What both sides write of it, in order. Bytes are counted from the start of each."""


def _found(texts: list[bytes], parts: Iterable[bytes]) -> list[list[int]]:
    """Where both texts have each part. One that a tokenizer has normalised is looked for line by line."""
    places, floors = [], [0, 0]

    def look_for(part: bytes) -> bool:
        starts = [text.find(part, floor) for text, floor in zip(texts, floors, strict=True)]
        if min(starts) >= 0:
            places.append(starts)
            floors[:] = [start + len(part) for start in starts]
        return min(starts) >= 0

    for part in filter(None, map(bytes.strip, parts)):
        if not look_for(part):
            for line in filter(None, map(bytes.strip, part.split(b"\n"))):
                look_for(line)
    return places


def _anchors(ours: list[bytes], theirs: list[bytes], parts: list[bytes]) -> tuple[Array, Array]:
    """For each of the student's tokens, the teacher's that holds its first byte or -1, and if both start there."""
    texts = [b"".join(ours), b"".join(theirs)]
    own, other = (np.cumsum([0, *map(len, side[:-1])]) for side in (ours, theirs))
    origins = [[0, 0]] if texts[0] == texts[1] or not any(map(bytes.strip, parts)) else _found(texts, parts)
    if not origins:
        return other.searchsorted(own * len(texts[1]) // max(len(texts[0]), 1), "right") - 1, np.zeros(len(own), bool)
    from_own, from_other = np.array(origins).T
    part = np.maximum(from_own.searchsorted(own, "right") - 1, 0)
    places, next_part = own + (from_other - from_own)[part], np.append(from_other[1:], len(texts[1]))[part]
    anchors = other.searchsorted(np.minimum(places, next_part - 1), "right") - 1
    return anchors, other[anchors] == places


def _has_dummy_prefix(spellings: list[bytes], parts: list[bytes]) -> bool:
    text = next(filter(None, parts), b"")
    spaces = len(text) - len(text.lstrip(b" "))
    return b"".join(spellings[: spaces + 1]).startswith(b" " * (spaces + 1))


@dataclasses.dataclass(eq=False)
class Crossing:
    """All that ranks need to know of the two tokenizers."""

    student: Vocabulary
    teacher: Vocabulary
    buckets: Buckets
    window: int
    """The most tokens that the teacher reads at once."""
    isolate_documents: bool = True

    @functools.cached_property
    def key(self) -> str:
        """Of all that pairs depend on, beside the tokenizers."""
        return digest(FORMAT, *((len(one), sorted(one.ends)) for one in (self.student, self.teacher)))

    def columns(
        self, student: tuple[Array, Array], teacher: tuple[Array, Array], answers: list[Answer]
    ) -> dict[str, Array]:
        """Those that a row gains, from each side's tokens and labels."""
        (ours, own_labels), (theirs, other_labels) = student, teacher
        for owner, tokens, vocabulary in (("student", ours, self.student), ("teacher", theirs, self.teacher)):
            if len(tokens) and tokens.max() >= len(vocabulary):
                raise ValueError(f"the {owner} lacks its image token; remove that, or set data.special_tokens: text")
        flags, other_flags = ((labels != NO_TARGET).astype(np.uint8) for labels in (own_labels, other_labels))
        anchors, start_together = np.zeros(len(ours), np.int64), np.zeros(len(ours), bool)
        for own, other, parts in (answer for answer in answers if answer.student and answer.teacher):
            spelt = self.student.spelt(ours[own].tolist()), self.teacher.spelt(theirs[other].tolist())
            found, start_together[own] = _anchors(*spelt, parts)
            anchors[own] = np.maximum(other.start + found, 0)
            flags[own.start] |= Flag.FIRST | Flag.DUMMY_PREFIX * _has_dummy_prefix(spelt[0], parts)
            other_flags[other.start] |= Flag.DUMMY_PREFIX * _has_dummy_prefix(spelt[1], parts)
        rising = np.maximum.accumulate(anchors)
        if len(theirs):
            is_alike = self.buckets.student[ours] == self.buckets.teacher[theirs[rising]]
            are_targets = flags & other_flags[rising] & Flag.TARGET > 0
            is_paired = start_together & is_alike & are_targets & (np.diff(rising, prepend=0) > 0) & (anchors == rising)
            is_paired[0] = is_alike[0] and rising[0] == 0 and (start_together[0] or not flags[0] & Flag.FIRST)
            flags[is_paired] |= np.uint8(Flag.PAIRED)
        return {"cross_tokens": theirs, "cross_flags": other_flags, "anchors": rising, "pair_flags": flags}

    def written(self, answer: list[int], students_lead: bytes, teachers_lead: bytes, end: int) -> list[int]:
        """The teacher's tokens for an answer that the student wrote. A lead is what each writes before any answer."""
        has_end = answer[-1] in self.student.ends
        if self.buckets.are_tokens and students_lead == teachers_lead:
            return [self._teachers_ids[token] for token in answer]
        text = b"".join(self.student.spelt(answer[:-1] if has_end else answer))
        opening = teachers_lead.rstrip(b" ")  # A space belongs to the word after it.
        text = teachers_lead[len(opening) :] + text.removeprefix(students_lead)
        return self.teacher.encode(opening, special=True) + self.teacher.encode(text) + [end] * has_end

    @functools.cached_property
    def _teachers_ids(self) -> dict[int, int]:
        ids = dict(zip(self.buckets.teacher.tolist(), itertools.count()))
        return {number: ids[bucket] for number, bucket in enumerate(self.buckets.student.tolist()) if bucket >= 0}
