"""The buckets in which two vocabularies are compared. docs/cross-tokenizer.md defines them."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Hashable

import numpy as np

from nemo_distill.data.crossing.vocabulary import Vocabulary
from nemo_distill.data.rows import Array

_END, _REST = "end", "rest"


def _key(vocabulary: Vocabulary, number: int, common: Collection[bytes]) -> Hashable:
    if vocabulary.names[number] is None:
        return None
    if number in vocabulary.special:
        return _END if number in vocabulary.ends else _REST
    text = vocabulary.spellings[number]
    while text and text not in common:
        text = text[:-1]
    return text or _REST


@dataclasses.dataclass(frozen=True, eq=False)
class Buckets:
    student: Array
    teacher: Array
    """Each id's bucket. At -1 it leaves the softmax."""
    merged: Array
    """For one student token after another, the buckets that would extend it into a token of the student's alone."""
    merged_counts: Array
    """How many each student token has."""
    are_tokens: bool
    """Both vocabularies have the same tokens, and each is a bucket."""

    @property
    def tables(self) -> tuple[Array, ...]:
        return self.student, self.teacher, self.merged, self.merged_counts

    @classmethod
    def of(cls, student: Vocabulary, teacher: Vocabulary) -> "Buckets":
        common = student.ordinary.keys() & teacher.ordinary.keys()
        are_tokens = set(student.names) - {None} == set(teacher.names) - {None}
        ours, theirs = (
            one.names if are_tokens else [_key(one, number, common) for number in range(len(one))]
            for one in (student, teacher)
        )
        numbers = {key: number for number, key in enumerate(dict.fromkeys(key for key in ours if key is not None))}
        own, other = (np.array([numbers.get(key, -1) for key in keys], np.int64) for keys in (ours, theirs))
        after = collections.defaultdict(list)
        for text in () if are_tokens else sorted(student.ordinary.keys() - common):
            for cut in range(1, len(text)):
                if text[cut:] in common:
                    after[text[:cut]].append(numbers[text[cut:]])
        lists = [after.get(text, ()) for text in student.spellings]
        merged = np.fromiter(itertools.chain.from_iterable(lists), np.int64)
        return cls(own, other, merged, np.array(list(map(len, lists)), np.int64), are_tokens)
