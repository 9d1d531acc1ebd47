"""The spans of attention of some sequences, as a teacher that runs apart from the student reads them."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from nemo_distill.data.rows import NO_TARGET, Array
from nemo_distill.data.sequences import Sequence


@dataclasses.dataclass(frozen=True)
class Document:
    tokens: Array
    targets: Array
    """The positions in it that predict a target."""
    labels: Array
    """What each of those predicts."""
    places: Array
    """For each of those, the student's target that it belongs to, as in a micro-batch's `target_indices`. Under two
    tokenizers several may belong to one."""
    origin: str
    """The file and line of its first row."""


def documents_of(sequences: Iterable[Sequence], isolate: bool) -> list[Document]:
    """Those that have a target, in the teacher's tokens."""
    found, start = [], 0
    for sequence in sequences:
        for segments in [[one] for one in sequence.segments] if isolate else [sequence.segments]:
            read, places = [one.crossed or one for one in segments], []
            tokens, labels = (joined(getattr(one, name) for one in read) for name in ("tokens", "labels"))
            for one in segments:
                places.append(start + (one.crossed.hosts if one.crossed else np.flatnonzero(one.labels != NO_TARGET)))
                start += len(one.tokens)
            if len(targets := np.flatnonzero(labels != NO_TARGET)):
                origin = sequence.source.rows.origin(segments[0].row[1])
                found.append(Document(tokens, targets, labels[targets], joined(places), origin))
    return found


def shared_out(documents: list[Document], ranks: int) -> list[list[int]]:
    """Their numbers, with about equally many tokens for each rank, and each rank's longest first."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    sizes = [0] * ranks
    for number, document in sorted(enumerate(documents), key=lambda item: -len(item[1].tokens)):
        shares[rank := sizes.index(min(sizes))].append(number)
        sizes[rank] += len(document.tokens)
    return shares


def joined(arrays: Iterable[Array]) -> Array:
    """Whole numbers end to end, of which there may be none."""
    return np.concatenate([np.zeros(0, np.int64), *arrays])
