"""Makes each record a row under both tokenizers, with its pairs."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator

import numpy as np

from nemo_distill.data.conversation import Conversation
from nemo_distill.data.crossing.pairs import Answer, Crossing
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.notes import Note, Notice
from nemo_distill.data.prompts import PromptMaker
from nemo_distill.data.records import Reading
from nemo_distill.data.rows import Array, Row
from nemo_distill.data.turns import THINK, THOUGHT, Turn
from nemo_distill.data.wording import Plain, form_of, wording_of
from nemo_distill.errors import BadInput

_OF_STUDENTS_TOKENS = ("loss_scale", "logprobs_indices", "logprobs_vals")
_LOST = {Notice.REASONING: "reasoning", Notice.UNKNOWN: "characters that its tokenizer lacks"}


def _fresh(reading: Reading) -> Reading:
    """One that can be read again, and leaves no notes in the first."""
    record = {name: value for name, value in reading.record.items() if name not in _OF_STUDENTS_TOKENS}
    return dataclasses.replace(reading, record=record, notes=set(), used=set(), contents=set())


def _parts_of(turn: Turn) -> list[str]:
    names = (str(call["function"]["name"]) for call in turn.calls)
    return [turn.reasoning, *turn.content.removeprefix(THINK).split(THOUGHT, 1), *names]


def _parts(reading: Reading, maker: RowMaker) -> list[list[str]]:
    """For each answer, the texts that any template writes as they are."""
    said = wording_of(_fresh(reading), form_of(reading), maker.tokenizer.has_template)
    if isinstance(said, Conversation):
        return [_parts_of(turn) for turn in said.turns if turn.is_target]
    return [[said.text]] if isinstance(said, Plain) else [[text] for text, is_target in said.parts if is_target]


def _of_teacher(notice: Notice, name: str) -> Note | None:
    """What users are told of a note that only the teacher's row has."""
    if lost := name if notice is Notice.DROPPED else _LOST.get(notice):
        return Notice.HIDDEN_FROM_TEACHER, lost
    return (notice, name) if notice is Notice.SPECIAL else None


def _with_labels(row: Row, prefix: str = "") -> tuple[Array, Array]:
    tokens = row.columns[f"{prefix}tokens"]
    return tokens, row.columns.get(f"{prefix}labels", tokens)


class PairedMaker(RowMaker):
    crossing: Crossing

    def __init__(self, student: RowMaker, teacher: RowMaker, crossing: Crossing) -> None:
        super().__init__(student.tokenizer, data=student.data)
        self._student, self.teacher, self.crossing = student, teacher, crossing
        self.keeps_prompts, self.needs_text = student.keeps_prompts, student.needs_text
        self.settings = student.settings | {"teacher's tokenizer": (teacher.tokenizer.fingerprint, crossing.key)}

    def rows(self, readings: Iterable[tuple[int, Reading]], origin: str) -> Iterator[tuple[int, Row]]:
        own, other, third = itertools.tee(readings, 3)
        teachers = self._teachers_rows(((line, _fresh(reading)) for line, reading in other), origin)
        for (line, row), theirs, (_, reading) in zip(self._student.rows(own, origin), teachers, third, strict=True):
            if row.target_count:
                try:
                    self._pair(row, theirs, reading)
                except ValueError as error:
                    raise BadInput(f"{origin}:{line}: {error}") from None
            yield line, row

    def _teachers_rows(self, readings: Iterable[tuple[int, Reading]], origin: str) -> Iterator[Row]:
        try:
            yield from (row for _, row in self.teacher.rows(readings, origin))
        except BadInput as error:
            problem = str(error).replace("data.chat_template", "teacher.chat_template")
            raise BadInput(problem.replace("the chat template", "the teacher's chat template")) from None

    def _pair(self, row: Row, theirs: Row, reading: Reading) -> None:
        """The teacher is shown a row's context. From the last answer back, as only a template writes a `history`."""
        has_context = "teacher_tokens" in theirs.columns
        teacher = _with_labels(theirs, "teacher_" if has_context else "")
        sides = row.answers, theirs.answers_with_context if has_context else theirs.answers
        parts = [[part.encode() for part in answer] for answer in _parts(reading, self._student)]
        answers = [Answer(*one) for one in zip(*(side[::-1] for side in (*sides, parts)), strict=False)][::-1]
        for name in ("teacher_tokens", "teacher_labels", "teacher_prompt"):
            row.columns.pop(name, None)
        row.columns |= self.crossing.columns(_with_labels(row), teacher, answers)
        if "prompt" in row.columns:
            prompt = theirs.columns.get("prompt", np.zeros(0))
            row.columns["teacher_prompt"] = theirs.columns.get("teacher_prompt", prompt)
            row.columns["frames"] = np.frombuffer(json.dumps(self._frames(reading)).encode(), np.uint8)
        row.notes = row.notes | {told for note in theirs.notes - row.notes if (told := _of_teacher(*note))}

    def _frames(self, reading: Reading) -> list[tuple[str, int]]:
        makers = (maker for maker in (self._student, self.teacher) if isinstance(maker, PromptMaker))
        return [maker.frame(_fresh(reading)) for maker in makers]

    @functools.cached_property
    def _prompter(self) -> PromptMaker:
        return PromptMaker(self.teacher.tokenizer, self.data)

    def teachers_prompt(self, reading: Reading) -> Array | None:
        if not (asked := self._prompter.asked(_fresh(reading))[0]):
            return None
        return asked.prompt if asked.teacher_prompt is None else asked.teacher_prompt
