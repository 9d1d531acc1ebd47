"""The validation prompts that are answered for a score or as samples, each with its row."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from nemo_distill.data.conversation import Conversation
from nemo_distill.data.corpus import Corpus, Split
from nemo_distill.data.crossing.rows import PairedMaker
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.origins import origins
from nemo_distill.data.prompts import PromptMaker
from nemo_distill.data.rows import Kind
from nemo_distill.data.sources import parts_of
from nemo_distill.data.store import READER, Store
from nemo_distill.recipe.data import Data
from nemo_distill.shared import built_once
from nemo_distill.storage import digest, home, read_versioned, write_file

FORMAT = 1
Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True)
class Question:
    prompt: tuple[int, ...]
    teacher_prompt: tuple[int, ...]
    """With the row's context, if it has one, and under the teacher's tokenizer."""
    reference: str | None = None
    record: Any = None
    """The row as its file has it."""
    origin: str = ""
    """Its file and line."""
    text: str = ""
    """What is asked, for people: of a conversation, the last turn."""
    teacher: str = ""
    """The row's entry of `teachers`."""


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly from all over."""
    count = min(count, len(items))
    return [items[number * len(items) // count] for number in range(count)]


def _candidates(split: Split, with_reference: bool) -> Iterator[tuple[int, int]]:
    """(source, row) of the rows that may have a prompt."""
    for number, source in enumerate(split.sources):
        if isinstance(rows := source.rows, Store):
            ids = np.array([row for row, _ in source.rows_in_order()], np.int64)
            for row in ids[rows.describe(ids)["kind"] == Kind.WHOLE].tolist():
                if not (with_reference and len(rows.column("unanswered", row))):
                    yield number, row


def _read(split: Split, name: str, data: Data, maker: RowMaker, places: list[tuple[int, int]]) -> Iterator[Question]:
    prompter = PromptMaker(maker.tokenizer, data)
    for number, chosen in itertools.groupby(places, key=lambda place: place[0]):
        wanted = {row for _, row in chosen}
        for origin in origins(split.origins[number], name, split.sources[number].rows, maker, wanted):
            stored = itertools.compress(prompter.asked(origin.reading()), origin.stored(maker))
            for row, asked in zip(origin.rows, stored, strict=True):
                if row in wanted and asked and 0 < len(asked.prompt) < data.seq_length:
                    prompt, said = tuple(asked.prompt.tolist()), asked.wording
                    seen = asked.teacher_prompt
                    if isinstance(maker, PairedMaker):
                        seen = maker.teachers_prompt(origin.reading())
                    teachers = prompt if seen is None else tuple(seen.tolist())
                    decode = maker.tokenizer.pretrained.decode
                    text = (
                        said.turns[-1].content
                        if isinstance(said, Conversation)
                        else decode(prompt, skip_special_tokens=True)
                    )
                    name_of_teacher = split.sources[number].teacher_of(row)
                    yield Question(prompt, teachers, asked.reference, origin.record, str(origin), text, name_of_teacher)


def questions_of(corpus: Corpus, data: Data, maker: RowMaker, count: int, with_reference: bool) -> list[Question]:
    """Of `count` rows from all over the validation split, those that have a prompt with room for an answer.

    They are kept on disk: rows that were held out of a large source take a pass over it to find.
    """
    split, name = corpus.validation, "validation" if data.validation else "train"
    if not (places := spread(list(_candidates(split, with_reference)), count)):
        return []

    def build(draft: Path) -> None:
        found = [vars(question) for question in _read(split, name, data, maker, places)]
        write_file(draft / "questions.json", json.dumps({"format": FORMAT, "questions": found}, default=str))

    sources = [split.origins[number] for number in sorted({number for number, _ in places})]
    files = [(source.model_dump(), [part.stamp for part in parts_of(source, name)]) for source in sources]
    key = digest("questions", FORMAT, READER, files, split.key, places, maker.tokenizer.fingerprint, maker.settings)
    stored = read_versioned(built_once(home() / "data" / key, build) / "questions.json", FORMAT)["questions"]
    return [
        Question(**one | {name: tuple(one[name]) for name in ("prompt", "teacher_prompt")})
        for one in stored
        if one["reference"] is not None or not with_reference
    ]
