"""What the teacher reads of a piece of a row, and how its targets belong to the student's.

Shapes: n targets of the student, m of the teacher.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from nemo_distill.data.crossing.pairs import Crossing, Flag
from nemo_distill.data.rows import NO_TARGET, Array

Column = Callable[[str], Array]


@dataclasses.dataclass
class TeacherView:
    tokens: Array
    labels: Array
    """As a `Segment`'s."""
    hosts: Array
    """[m]: for each of its targets, the position in the segment of the student's target whose rank gets it."""
    per_teacher_target: dict[str, Array]
    """`labels`, and their `bytes` of text."""
    per_target: dict[str, Array]
    """[n]: `bytes`, the `previous` token or -1, whether the teacher `reads` that far, how many of the teacher's targets
    it `hosts`, and its `pair` among those or -1."""


def _text_bytes(lengths: Array, ids: Array, flags: Array) -> Array:
    return np.asarray(np.maximum(lengths[ids] - (flags & Flag.DUMMY_PREFIX > 0), 0))


def view_of(
    crossing: Crossing, row: Column, start: int, labels: Array, room: int, follower: Column | None = None
) -> TeacherView:
    """Of the piece of a row that begins at `start`, and has these `labels`. The teacher has `room` for so many tokens.

    It reads from its token that holds the piece's first byte, so the pieces of a text share out its targets too.
    """
    theirs, other_flags, anchors, flags = map(row, ("cross_tokens", "cross_flags", "anchors", "pair_flags"))
    end, length = start + len(labels), len(theirs)
    first, last = int(anchors[start]) if start else 0, int(anchors[end]) if end < len(anchors) else length
    inputs, positions = row("tokens")[start:end], np.flatnonzero(labels != NO_TARGET)
    anchors, flags = anchors[start + 1 : end + 1], flags[start + 1 : end + 1]
    theirs, other_flags = theirs[first : last + 1], other_flags[first : last + 1]
    if follower:
        anchors, flags = np.append(anchors, length), np.append(flags, follower("pair_flags")[:1] | Flag.FIRST)
        theirs = np.append(theirs, follower("cross_tokens")[:1])
        other_flags = np.append(other_flags, follower("cross_flags")[:1] | Flag.TARGET)
    anchors, flags, read = anchors[positions] - first, flags[positions], min(last - first, room)
    # Of a row that was cut short, the teacher predicts no more than the student does.
    reach = min(read, anchors[-1] if last < length else read) if len(positions) else 0
    targets = np.flatnonzero(other_flags[1 : reach + 1] & Flag.TARGET) + 1
    hosts = np.minimum(anchors.searchsorted(targets), len(positions) - 1)
    counts = np.bincount(hosts, minlength=len(positions))
    is_paired = (flags & Flag.PAIRED > 0) & np.isin(anchors, targets)
    own_labels = np.full(read, NO_TARGET, np.int64)
    own_labels[targets - 1] = theirs[targets]
    per_target = {
        "bytes": _text_bytes(crossing.student.text_lengths, labels[positions], flags),
        "previous": np.where(flags & Flag.FIRST, -1, inputs[positions].astype(np.int64)),
        "reads": (anchors <= room).astype(np.float32),
        "hosts": counts,
        "pair": np.where(is_paired, targets.searchsorted(anchors) - (np.cumsum(counts) - counts), -1),
    }
    text_bytes = _text_bytes(crossing.teacher.text_lengths, theirs[targets], other_flags[targets])
    per_teacher_target = {"labels": own_labels[targets - 1], "bytes": text_bytes}
    return TeacherView(theirs[:read], own_labels, positions[hosts], per_teacher_target, per_target)
