"""The spans of attention of some sequences, as a teacher that runs apart from the student reads them."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from nemo_distill.data.rows import NO_TARGET, Array
from nemo_distill.data.sequences import Sequence


@dataclasses.dataclass(frozen=True)
class Document:
    start: int
    """Where it lies when the sequences are put end to end, as in a micro-batch."""
    tokens: Array
    targets: Array
    """The positions in it that predict a target."""
    labels: Array
    """What each of those predicts."""
    origin: str
    """The file and line of its first row."""

    @property
    def places(self) -> Array:
        """Its part of a micro-batch's `target_indices`."""
        return self.start + self.targets


def documents_of(sequences: Iterable[Sequence], isolate: bool) -> list[Document]:
    """Those that have a target."""
    found, start = [], 0
    for sequence in sequences:
        for segments in [[one] for one in sequence.segments] if isolate else [sequence.segments]:
            tokens, labels = (np.concatenate([getattr(one, name) for one in segments]) for name in ("tokens", "labels"))
            if len(targets := np.flatnonzero(labels != NO_TARGET)):
                origin = sequence.source.rows.origin(segments[0].row[1])
                found.append(Document(start, tokens.astype(np.int64), targets, labels[targets], origin))
            start += len(tokens)
    return found


def shared_out(documents: list[Document], ranks: int) -> list[list[Document]]:
    """About equally many tokens for each rank, and each rank's longest first."""
    shares: list[list[Document]] = [[] for _ in range(ranks)]
    sizes = [0] * ranks
    for document in sorted(documents, key=lambda document: -len(document.tokens)):
        shares[rank := sizes.index(min(sizes))].append(document)
        sizes[rank] += len(document.tokens)
    return shares


def joined(arrays: Iterable[Array]) -> Array:
    """Whole numbers end to end, of which there may be none."""
    return np.concatenate([np.zeros(0, np.int64), *arrays])
