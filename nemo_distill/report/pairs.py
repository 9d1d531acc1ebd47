"""A row under both tokenizers, token by token, with its pairs marked."""

import itertools
from collections.abc import Iterator

import numpy as np
from rich.text import Text

from nemo_distill.data.crossing.pairs import Crossing
from nemo_distill.data.crossing.views import TeacherView
from nemo_distill.data.crossing.vocabulary import Vocabulary
from nemo_distill.data.rows import NO_TARGET, Array
from nemo_distill.data.sequences import Segment
from nemo_distill.errors import printable

_PAIRED, _ALONE = "green", "yellow"
LEGEND = Text.assemble("Their tokens are parted by |, and one that has no pair stands in ", ("{braces}", _ALONE), ".")


def _text(vocabulary: Vocabulary, ids: list[int]) -> str:
    """A token that is part of a character shows its bytes."""
    return printable(b"".join(vocabulary.spelt(ids)).decode(errors="backslashreplace"))


def _marked(vocabulary: Vocabulary, tokens: Array, labels: Array, is_paired: Array) -> Text:
    ids = [*tokens.tolist(), *labels[-1:][labels[-1:] != NO_TARGET].tolist()]
    are_targets, pairs, text = [False, *(labels != NO_TARGET)], iter(is_paired), Text()
    for is_target, group in itertools.groupby(zip(are_targets, ids, strict=False), key=lambda item: item[0]):
        stretch = [token for _, token in group]
        if not is_target:
            text.append(_text(vocabulary, stretch))
            continue
        spelt = (_text(vocabulary, [token]) for token in stretch)
        marked = [Text(one, _PAIRED) if next(pairs) else Text(f"{{{one}}}", _ALONE) for one in spelt]
        text.append(Text.assemble("[[", Text("|", "dim").join(marked), "]]"))
    return text


def under_both(segment: Segment, view: TeacherView, crossing: Crossing) -> Iterator[Text]:
    hosted, pair = view.per_target["hosts"], view.per_target["pair"]
    theirs = np.isin(np.arange(len(view.hosts)), (np.cumsum(hosted) - hosted + pair)[pair >= 0])
    yield _marked(crossing.student, segment.tokens, segment.labels, pair >= 0)
    yield Text(f"As the teacher reads it: {len(view.tokens):,} tokens, {len(theirs):,} targets", "bold")
    yield _marked(crossing.teacher, view.tokens, view.labels, theirs)


def prompt_of_teacher(tokens: Array, crossing: Crossing) -> Iterator[Text]:
    yield Text(f"As the teacher reads it: {len(tokens):,} tokens", "bold")
    yield Text(_text(crossing.teacher, tokens.tolist()))
