"""A record with a new answer in the place of its own, in the form and the columns that it came in."""

import dataclasses
import re
from typing import Any

from nemo_distill.data.prompts import Asked
from nemo_distill.data.records import TARGET_MASK, Reading, Record, column_name, list_from_json
from nemo_distill.data.rows import NO_TARGET
from nemo_distill.data.turns import role_name
from nemo_distill.data.wording import ANSWERS, CONVERSATIONS, PROMPTS, Plain, Segments, form_of, is_answer

_OF_OLD_ANSWER = {"unfinished", "logprobs_indices", "logprobs_vals"}
_OF_OLD_IDS = {"labels", "attention_mask", "position_ids", "seq_lengths", "seq_start_id", "answer_start_idx"}
_OF_OLD_IDS |= {"length", "token_type_ids", *ANSWERS}
_ANSWER_BESIDE = {"prompt": "completion", "instruction": "output", "input": "output", "query": "response"}
_IS_TURNS = re.compile(r'\s*\[?\s*{\s*"(role|from|content|value)"')


@dataclasses.dataclass(frozen=True)
class Answer:
    tokens: list[int]
    text: str
    """Without the end token."""
    end: str | None
    """The end token's text. None if the answer was cut short."""


def _turns(given: Any) -> list[Any]:
    turns = list_from_json(given)
    return list(turns) if isinstance(turns, list) else [turns]


def _unanswered(turns: list[Any]) -> list[Any]:
    while turns and is_answer(turns[-1:]):
        turns = turns[:-1]
    return turns


def _turn_like(turns: list[Any], text: str) -> Record:
    """An assistant's turn with the keys, and the name for the role, that its neighbours use."""
    first = turns[0] if turns else {}
    role = "from" if first.get("from") else "role"
    content = "value" if first.get("value") is not None else "content"
    names = [turn[role] for turn in turns if role_name(turn.get(role)) == "assistant"]
    return {role: names[-1] if names else "gpt" if first.get(role) == "human" else "assistant", content: text}


def _answered(given: Any, text: str) -> list[Any]:
    return [*_unanswered(turns := _turns(given)), _turn_like(turns, text)]


def _holds_turns(reading: Reading, name: str) -> bool:
    given = reading.peek(name)
    return isinstance(given, list | dict) or (name == "chosen" and bool(_IS_TURNS.match(str(given))))


def _in_pair(reading: Reading, asked: Asked, text: str) -> Record:
    question = reading.first(*PROMPTS)
    name = reading.first(*ANSWERS) or next((name for name in ANSWERS if name in reading.mapped), None)
    if not question and isinstance(asked.wording, Plain):  # A `chosen` text held the prompt too.
        return {"prompt": asked.wording.prompt, "chosen": text}
    name = name or next((name for name in ANSWERS if name in reading.record), _ANSWER_BESIDE[question or "prompt"])
    if reading.first(name) and _holds_turns(reading, name):
        return {name: _answered(reading.peek(name), text)}
    if question and _holds_turns(reading, question):
        turns = _turns(reading.peek(question))
        return {question: _unanswered(turns), name: text if reading.first(name) else [_turn_like(turns, text)]}
    return {name: text}


def _fields(reading: Reading, asked: Asked, answer: Answer) -> Record:
    if asked.wording is None:
        prompt = asked.prompt.tolist()
        return {"input_ids": prompt + answer.tokens, "labels": [NO_TARGET] * len(prompt) + answer.tokens}
    if isinstance(asked.wording, Segments):
        parts = [*asked.wording.parts, (answer.text + (answer.end or ""), True)]
        return {"segments": [{"label": label, "text": text} for text, label in parts]}
    if (form := form_of(reading)) not in CONVERSATIONS:
        return _in_pair(reading, asked, answer.text)
    name, turns = reading.first(*ANSWERS), _turns(reading.peek(form))
    if name and form != "chosen_messages" and not is_answer(turns[-1:]) and is_answer(reading.peek(name)):
        return {name: _answered(reading.peek(name), answer.text) if _holds_turns(reading, name) else answer.text}
    return {form: _answered(turns, answer.text)}


def with_fields(record: Record, reading: Reading, fields: Record) -> Record:
    """The record with these row fields, and without what described its old answer."""
    stale = _OF_OLD_ANSWER & reading.record.keys()
    if "input_ids" in fields:
        stale |= {name for name in reading.record if name in _OF_OLD_IDS or TARGET_MASK.fullmatch(name)}
    stale |= {"loss_scale"} if isinstance(list_from_json(reading.peek("loss_scale")), list) else set()
    written, new = {column_name(name): name for name in record}, dict(record)
    for name, value in (dict.fromkeys(stale) | fields).items():
        column = written.get(reading.mapped.get(name, name), name)
        if value is None and name not in reading.mapped:
            new.pop(column, None)
        else:
            new[column] = value
    return new


def with_answer(record: Record, reading: Reading, asked: Asked, answer: Answer) -> Record:
    mark: Record = {"unfinished": True} if answer.end is None else {}
    if asked.reference and asked.reference in str(reading.peek("text") or ""):  # It is the row, rendered.
        mark["text"] = None
    return with_fields(record, reading, _fields(reading, asked, answer) | mark)


def with_teacher(record: Record | str, reading: Reading, name: str) -> Record:
    columns = {"text": record} if isinstance(record, str) else record
    column = reading.mapped.get("teacher", "teacher")
    return columns | {next((one for one in columns if column_name(one) == column), column): name}
