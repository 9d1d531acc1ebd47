"""Records of every form, turned into rows of tokens and targets."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from nemo_distill.data import chat, rows
from nemo_distill.data.rows import NO_TARGET, Array, Kind, Row
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput, listing

Record = dict[str, Any]

_BATCH_CHARACTERS = 1 << 20
_BATCH_ROWS = 2048


@dataclasses.dataclass
class _Wording:
    """What a record says, before it is tokenised."""

    texts: list[str]
    """Tokenised apart and joined. The last holds the targets."""
    answers: list[chat.Span] | None = None
    """Under a chat template, the targets' places in the one text; nothing is added to it."""
    is_document: bool = False


def _encodable(text: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds half a surrogate pair ({text[error.start]!r}); remove it") from None
    return text


def _text(record: Record, name: str) -> str:
    value = record.get(name)
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise ValueError(f"`{name}` must be text, not {str(value)[:60]}")
    return "" if value is None or value != value else _encodable(str(value))  # pandas writes NaN for what is missing.


def _form(record: Record) -> str:
    """Which form a record has. Of several, the most exact one counts: datasets often carry a `text` rendering too."""
    forms = ("input_ids", "messages", "conversations", "completion", "output", "text", "prompt", "instruction", "input")
    for is_present in (lambda name: record.get(name) not in (None, ""), record.__contains__):
        if form := next(filter(is_present, forms), None):
            return form
    raise ValueError(
        f"a row needs text, messages, conversations, prompt and completion, input and output, or input_ids; this one "
        f"has {listing(record['columns'])}. Name your columns in the source's `fields`"
    )


def require_forms(records: Iterable[tuple[int, Record]], origin: str) -> None:
    """Read all records, and refuse the first that has none of the forms."""
    for line, record in records:
        try:
            _form(record)
        except ValueError as error:
            raise BadInput(f"{origin}:{line}: {error}") from None


class RowMaker:
    def __init__(self, tokenizer: Tokenizer, task: str = "language_model", num_labels: int | None = None) -> None:
        self.tokenizer, self.task, self.num_labels = tokenizer, task, num_labels

    @functools.cached_property
    def _template(self) -> chat.ChatTemplate:
        if not self.tokenizer.has_template:
            raise ValueError("a conversation needs a chat template, and the tokenizer has none; set data.chat_template")
        return chat.ChatTemplate(self.tokenizer)

    def rows(self, records: Iterable[tuple[int, Record]], origin: str) -> Iterator[tuple[int, Row]]:
        """(line, row) for each record. Texts are tokenised in batches, on all cores."""
        batch: list[tuple[int, Record, list[_Wording]]] = []
        size = 0
        for line, record in records:
            try:
                views = self._wordings(record)
            except ValueError as error:
                raise BadInput(f"{origin}:{line}: {error}") from None
            batch.append((line, record, views))
            size += sum(len(text) for view in views for text in view.texts) or _BATCH_CHARACTERS // 64
            if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                yield from self._tokenised(batch, origin)
                batch, size = [], 0
        yield from self._tokenised(batch, origin)

    def _wordings(self, record: Record) -> list[_Wording]:
        """The student's view of a record, then the teacher's if it has a context. None for rows of ids."""
        form = _form(record)
        if form == "input_ids":
            return []
        views = [self._wording(record, form, "")]
        if context := _text(record, "context"):
            views.append(self._wording(record, form, context))
        return views

    def _wording(self, record: Record, form: str, context: str) -> _Wording:
        preface = f"{context}\n\n" if context else ""
        if form == "text":
            return _Wording([preface, _text(record, "text")], is_document=True)
        system = _text(record, "system")
        if form in ("messages", "conversations"):
            messages = chat.as_messages(record[form] or [])
            last = len(messages)
        else:
            prompt, answer = self._prompt_and_answer(record)
            if isinstance(prompt, str) and isinstance(answer, str) and not self.tokenizer.has_template:
                return _Wording([preface + (f"{system}\n\n" if system else "") + prompt, answer])
            asked = chat.as_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
            answered = chat.as_messages(
                [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
            )
            messages, last = asked + answered, len(answered)
        if not messages:
            return _Wording([""], answers=[])
        if system and messages[0]["role"] != "system":
            messages = chat.with_context(messages, system)
        if context:
            messages = chat.with_context(messages, context)
        tools = chat.list_from_json(record.get("tools")) or None
        text, answers = self._template.text_and_answers(messages, tools, 0 if self.num_labels else last)
        return _Wording([_encodable(text)], answers)

    @staticmethod
    def _prompt_and_answer(record: Record) -> tuple[Any, Any]:
        def field(name: str) -> Any:
            return record[name] if isinstance(record.get(name), list) else _text(record, name)

        if not {"prompt", "instruction", "input"} & record.keys():
            raise ValueError(f"an answer needs its prompt; this row has {listing(record['columns'])}. Set `fields`")
        # A ready `prompt` beside an instruction is that instruction and its input, written out.
        prompt = field("prompt") or "\n\n".join(filter(None, (_text(record, "instruction"), _text(record, "input"))))
        return prompt, field("completion") or field("output")

    def _tokenised(self, batch: list[tuple[int, Record, list[_Wording]]], origin: str) -> Iterator[tuple[int, Row]]:
        wordings = [view for _, _, views in batch for view in views]
        texts = [text for view in wordings for text in view.texts if text]
        encodings: Iterator[Any] = iter(())
        if texts:
            backend = self.tokenizer.backend
            encode = backend.encode_batch if any(view.answers for view in wordings) else backend.encode_batch_fast
            encodings = iter(encode(texts, add_special_tokens=False))
        for line, record, views in batch:
            try:
                yield line, self._row(record, views, encodings)
            except ValueError as error:
                raise BadInput(f"{origin}:{line}: {error}") from None

    def _encoded(self, view: _Wording, encodings: Iterator[Any]) -> tuple[Array, Array]:
        """A view's tokens, and which of them are targets."""
        parts = [next(encodings) if text else None for text in view.texts]
        ids: list[list[int]] = [part.ids if part else [] for part in parts]
        if view.answers is not None:
            is_target = np.zeros(len(ids[0]), bool)
            if parts[0] and view.answers:
                starts, ends = np.array(parts[0].offsets).T
                for first, last in view.answers:
                    is_target |= (ends > first) & (starts < last)
            return np.array(ids[0], np.int32), is_target
        if self.num_labels:  # A classifier reads a text as `tokenizer(text)` gives it.
            text = "".join(view.texts)
            tokens = np.array(self.tokenizer.backend.encode(text).ids if text else [], np.int32)
            return tokens, np.zeros(len(tokens), bool)
        start = self.tokenizer.start_tokens
        head, body = (part[len(start) :] if part[: len(start)] == start else part for part in ids)
        end = [] if body[-1:] == [self.tokenizer.end_token] else [self.tokenizer.end_token]
        tokens = np.array(start + head + body + end, np.int32)
        return tokens, (np.arange(len(tokens)) >= len(start) + len(head)) & bool(view.texts[-1].strip())

    def _given_ids(self, record: Record) -> list[tuple[Array, Array]]:
        tokens = labels = rows.token_ids(record["input_ids"] or [], "input_ids", self.tokenizer.size)
        if record.get("labels") is not None and not self.num_labels:
            labels = rows.token_ids(record["labels"], "labels", self.tokenizer.size, also=NO_TARGET)
            if len(labels) != len(tokens):
                raise ValueError(f"`labels` has {len(labels)} ids and `input_ids` {len(tokens)}; they must line up")
        if not (context := _text(record, "context")):
            return [(tokens, labels)]
        start = self.tokenizer.start_tokens
        at = len(start) if tokens[: len(start)].tolist() == start else 0
        extra = self.tokenizer.backend.encode(f"{context}\n\n", add_special_tokens=False).ids
        return [(tokens, labels), (np.insert(tokens, at, extra), np.insert(labels, at, [NO_TARGET] * len(extra)))]

    def _row(self, record: Record, views: list[_Wording], encodings: Iterator[Any]) -> Row:
        encoded = [self._encoded(view, encodings) for view in views]
        labelled = [(tokens, np.where(is_target, tokens, NO_TARGET)) for tokens, is_target in encoded]
        (tokens, labels), *teachers = labelled or self._given_ids(record)
        channel, context_id = (_text(record, name).strip() or None for name in ("channel", "context_id"))
        row = Row(Kind.WHOLE, channel, context_id, {"tokens": tokens})
        if self.num_labels:
            if teachers:
                raise ValueError(f"`context` does not apply to task {self.task}; remove it")
            row.columns["label"] = rows.class_target(chat.from_json(record.get("label")), self.task, self.num_labels)
        elif not np.array_equal(labels[1:], tokens[1:]):
            row.columns["labels"] = labels
        if not row.target_count:
            return row
        if (scale := chat.from_json(record.get("loss_scale"))) is not None:
            row.columns["loss_scale"] = rows.loss_scale(scale, len(tokens))
        if teachers:
            row.columns |= _teachers_view(labels, *teachers[0])
        elif (indices := record.get("logprobs_indices")) is not None or record.get("logprobs_vals") is not None:
            row.columns |= rows.logprobs(indices, record.get("logprobs_vals"), row.target_count, self.tokenizer.size)
        elif not self.num_labels and (views[0].is_document if views else record.get("labels") is None):
            row.kind = Kind.TEXT if views else Kind.TOKENS
        return row


def _teachers_view(labels: Array, teacher_tokens: Array, teacher_labels: Array) -> dict[str, Array]:
    """The row with its context, with exactly the student's targets."""
    teacher_labels = teacher_labels.copy()
    if labels[0] != NO_TARGET:  # Nothing comes before the student's first token, so it is not predicted.
        teacher_labels[np.argmax(teacher_labels != NO_TARGET)] = NO_TARGET
    ours, theirs = (given[1:][given[1:] != NO_TARGET] for given in (labels, teacher_labels))
    if not np.array_equal(ours, theirs):
        raise ValueError("the chat template writes the answer differently once `context` is the system turn")
    return {"teacher_tokens": teacher_tokens, "teacher_labels": teacher_labels}
