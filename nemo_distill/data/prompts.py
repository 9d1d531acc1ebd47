"""A row's prompt, which is what precedes its last answer, and rows that keep it for answers that are written later."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nemo_distill.data.chat import MARK
from nemo_distill.data.conversation import Conversation
from nemo_distill.data.forms import RowMaker, View
from nemo_distill.data.given_ids import Labelled, given_ids
from nemo_distill.data.notes import Notice
from nemo_distill.data.records import Reading
from nemo_distill.data.rows import NO_TARGET, Array, Kind, Row
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.data.turns import Turn
from nemo_distill.data.wording import Plain, Segments, form_of, unwanted_by, wording_of
from nemo_distill.recipe.data import Data

_QUESTION = {"role": "user", "content": "?"}


@dataclasses.dataclass
class Asked:
    prompt: Array
    teacher_prompt: Array | None
    """With the row's context, if it has one."""
    reference: str | None
    """The row's own answer. None for a prompt alone."""
    wording: Plain | Segments | Conversation | None
    """What the prompt says. None where only ids can say it."""


def _split_turns(turns: list[Turn]) -> tuple[list[Turn], str | None] | None:
    end = max((index + 1 for index, turn in enumerate(turns) if turn.role != "assistant"), default=0)
    said = [turn for turn in turns[end:] if turn.content.strip() or turn.calls]
    asks = any(turn.role not in ("system", "developer") and turn.content.strip() for turn in turns[:end])
    if not asks or (said and not any(turn.is_target for turn in said)):
        return None
    return turns[:end], "\n".join(turn.content for turn in said) if said else None


def _split(said: Plain | Segments | Conversation) -> tuple[Plain | Segments | Conversation, str | None] | None:
    """The prompt and the answer, unless there is no prompt."""
    if isinstance(said, Conversation):
        found = _split_turns(said.turns)
        return found and (Conversation(found[0], said.arguments), found[1])
    if isinstance(said, Plain):
        return (Plain(said.prompt, ""), said.text if said.text.strip() else None) if said.prompt.strip() else None
    targets = [index for index, (text, label) in enumerate(said.parts) if label and text]
    start = end = targets[-1] + 1 if targets else len(said.parts)
    while start - 1 in targets:
        start -= 1
    answer = "".join(text for text, _ in said.parts[start:end])
    return (Segments(said.parts[:start]), answer or None) if any(text for text, _ in said.parts[:start]) else None


def _first_target(given: Labelled) -> int:
    """Or the row's length, if it has none."""
    return int(np.argmax(np.append(given.labels, 0) != NO_TARGET))


class PromptMaker(RowMaker):
    """With `keeps_answers` off, every row that has a prompt is stored as a prompt alone."""

    keeps_prompts = True

    def __init__(
        self, tokenizer: Tokenizer, data: Data, keeps_answers: bool = True, teachers: Iterable[str] = ()
    ) -> None:
        super().__init__(tokenizer, data=data, teachers=teachers)
        self._keeps_answers = keeps_answers
        self.settings["prompts"] = "with answers" if keeps_answers else "alone"

    def asked(self, reading: Reading) -> list[Asked | None]:
        """One for each of the record's rows, with None for a row that has no prompt."""
        form, context = form_of(reading), reading.text("context")
        if form == "input_ids":
            return [self._asked_in_ids(one, context, reading) for one in given_ids(reading, self.tokenizer.size, False)]
        found = _split(wording_of(reading, form, self.tokenizer.has_template))
        if not found or unwanted_by(reading):
            return [None]
        said, reference = found
        teachers = self._tokens(said, context, reading) if context else None
        # A plain text that came back as `prompt` and answer would be put into the chat template.
        wording = None if isinstance(said, Plain) and self.tokenizer.has_template else said
        return [Asked(self._tokens(said, "", reading), teachers, reference, wording)]

    def as_content(self, asked: Asked, written: str) -> str:
        """The content of the turn that the chat template renders as a prompt and the `written` text after it.

        A template may open the answer in the prompt, as with `<think>`, or write something before every answer.
        """
        if not isinstance(asked.wording, Conversation):
            return written
        prompted, before = self._before_answer(asked.wording)
        if prompted.startswith(before):
            return prompted[len(before) :] + written
        return written.removeprefix(before[len(prompted) :]) if before.startswith(prompted) else written

    def _before_answer(self, said: Conversation) -> tuple[str, str]:
        """A question as a prompt, and as it stands before an answer."""
        render, arguments = self._template.render, self._template.arguments | said.arguments
        before = render([_QUESTION, {"role": "assistant", "content": MARK}], arguments).partition(MARK)[0]
        return render([_QUESTION], arguments, prompt=True), before

    def frame(self, reading: Reading) -> tuple[str, int]:
        """The text that stands between a record's prompt and any answer to it, and the token that ends one."""
        said = wording_of(reading, form_of(reading), self.tokenizer.has_template)
        if not isinstance(said, Conversation):
            return " " * self.tokenizer.has_dummy_prefix, self._end_token(said)
        prompted, before = self._before_answer(said)
        return before[len(prompted) :] if before.startswith(prompted) else "", self._end_token(said)

    def _end_token(self, said: Plain | Segments | Conversation | None) -> int:
        turn_ends = self._template.end_tokens if isinstance(said, Conversation) else []
        return self.tokenizer.vocabulary[turn_ends[0]] if turn_ends else self.tokenizer.end_token

    def would_garble(self, asked: Asked, content: str) -> bool:
        """Whether the template would take reasoning that is not closed for an answer, and put other reasoning first."""
        if not isinstance(asked.wording, Conversation) or "<think>" not in content or "</think>" in content:
            return False
        turns = [_QUESTION, {"role": "assistant", "content": content}]
        return "</think>" in self._template.render(turns, self._template.arguments | asked.wording.arguments)

    def _asked_in_ids(self, given: Labelled, context: str, reading: Reading) -> Asked | None:
        if not (given.has_prompt and (first := _first_target(given))):
            return None
        answer = given.labels[first:]
        answer = answer[: np.argmax(np.append(answer, NO_TARGET) == NO_TARGET)]
        reference = self.tokenizer.pretrained.decode(answer, skip_special_tokens=True) if len(answer) else None
        prompt = Labelled(given.tokens[:first], given.labels[:first])
        teachers = self._with_context(prompt, context, reading).tokens if context else None
        return Asked(prompt.tokens, teachers, reference, None)

    def _tokens(self, said: Plain | Segments | Conversation, context: str, reading: Reading) -> Array:
        if isinstance(said, Conversation):
            view = self._chat_view(said, context, reading, as_prompt=True)
        else:
            view = self._text_view(said, context, reading)
        encode = self.tokenizer.backend.encode
        encodings = (encode(text, add_special_tokens=False) for text in view.texts if text)
        tokens = self._encoded(view, encodings, reading).tokens
        return tokens[:-1] if isinstance(said, Plain) else tokens  # A plain text is given an end token.

    def _rows(self, reading: Reading, views: list[View], encodings: Iterator[Any]) -> list[Row]:
        made = super()._rows(reading, views, encodings)
        for row, asked in zip(made, self.asked(reading), strict=True):
            if not (asked and len(asked.prompt)):
                continue
            if asked.reference is None or not (self._keeps_answers and row.target_count):
                self._leave_unanswered(row, asked)
            row.kind, row.columns["prompt"] = Kind.WHOLE, asked.prompt
            if asked.teacher_prompt is not None:
                row.columns["teacher_prompt"] = asked.teacher_prompt
        return made

    def _leave_unanswered(self, row: Row, asked: Asked) -> None:
        end, scale, row.answers = self._end_token(asked.wording), row.columns.get("loss_scale", ()), []
        row.columns = {name: row.columns[name] for name in row.columns.keys() & {"teacher"}}
        row.columns |= {"loss_scale": np.asarray(scale)} if len(scale) == 1 else {}
        row.columns["tokens"], row.columns["unanswered"] = np.append(asked.prompt, end), np.ones(1)
        row.columns["labels"] = np.append(np.full(len(asked.prompt), NO_TARGET), end)
        row.ends, row.notes = row.ends or [end], row.notes - {(Notice.NO_TARGET, "")}
