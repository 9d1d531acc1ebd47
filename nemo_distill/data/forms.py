"""Records of every form, turned into rows of tokens and targets."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nemo_distill.data import chat, rows
from nemo_distill.data.conversation import Conversation, Rendered, rendered
from nemo_distill.data.crossing.pairs import Crossing
from nemo_distill.data.endings import Endings
from nemo_distill.data.given_ids import Labelled, given_ids
from nemo_distill.data.notes import Notice, quoted
from nemo_distill.data.records import Reading, encodable, from_json
from nemo_distill.data.rows import NO_TARGET, Array, Kind, Row
from nemo_distill.data.special_text import SpecialText
from nemo_distill.data.survival import leaves
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.data.turns import with_context
from nemo_distill.data.wording import Plain, Segments, form_of, unwanted_by, wording_of
from nemo_distill.errors import BadInput, suggestion
from nemo_distill.recipe.data import Data

_BATCH_CHARACTERS = 1 << 20
_BATCH_ROWS = 2048
_SETTINGS = ("chat_template_kwargs", "template_date", "reasoning", "special_tokens")
NEEDS_TEXT = "loss.logits.cross_tokenizer needs text, which each model tokenises for itself; give text or conversations"


@dataclass
class View:
    """What the student or the teacher reads of a record, before it is tokenised."""

    wording: Plain | Segments | Rendered
    is_literal: bool = False
    """It holds text that spells special tokens, and is to stay text."""

    @property
    def texts(self) -> list[str]:
        """Tokenised apart and joined."""
        if isinstance(wording := self.wording, Segments):
            return [text for text, _ in wording.parts]
        return [wording.prompt, wording.text] if isinstance(wording, Plain) else [wording.text]


_Batch = list[tuple[int, Reading, list[View]]]


class RowMaker:
    keeps_prompts = False
    """Rows bring their prompts, for answers that are written later. Each is then a sequence of its own."""
    needs_text = False
    """The recipe has two tokenizers, so ids would not say what a row is."""
    crossing: Crossing | None = None
    """If rows hold the teacher's own tokens too."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        task: str = "language_model",
        num_labels: int | None = None,
        data: Data | None = None,
        teachers: Iterable[str] = (),
    ) -> None:
        """A row's `teacher` is read only if there are `teachers` that it could name."""
        self.tokenizer, self.task, self.num_labels, self.teachers = tokenizer, task, num_labels, sorted(teachers)
        self.data = data or Data.model_construct()
        self.settings: dict[str, Any] = {name: getattr(self.data, name) for name in _SETTINGS}
        """Those of the recipe on which a row's tokens depend."""
        self.settings |= {"teachers": self.teachers} if self.teachers else {}
        self._edges = tokenizer.pretrained.bos_token or "", tokenizer.pretrained.eos_token or ""

    @functools.cached_property
    def _template(self) -> chat.ChatTemplate:
        return chat.ChatTemplate(self.tokenizer, self.data)

    @functools.cached_property
    def _special(self) -> SpecialText:
        return SpecialText(self.tokenizer)

    @functools.cached_property
    def endings(self) -> Endings:
        return Endings(self.tokenizer, self.data)

    def prompt_ids(self, question: str) -> list[int]:
        """What a model is given to answer one question: a user's turn under the chat template, or else the text."""
        is_literal = self.settings["special_tokens"] == "text" and bool(self._special.found_in([question]))
        if not self.tokenizer.has_template:
            if is_literal:
                return self._special.encode(question, True)[0] or [self.tokenizer.end_token]
            return self.tokenizer.pretrained(question).input_ids or [self.tokenizer.end_token]
        turn = {"role": "user", "content": self._special.hidden(question) if is_literal else question}
        try:
            text = self._template.render([turn], prompt=True)
        except ValueError as error:
            raise BadInput(f"--prompt: {error}") from None
        if is_literal:
            return self._special.encode(self._special.swapped(text))[0]
        return list(self.tokenizer.pretrained(text, add_special_tokens=False).input_ids)

    def rows(self, readings: Iterable[tuple[int, Reading]], origin: str) -> Iterator[tuple[int, Row]]:
        """(line, row) for each record, or for each row that was packed into it. Texts are tokenised on all cores."""
        batch: _Batch = []
        size = 0
        for line, reading in readings:
            try:
                views = self._views(reading)
            except ValueError as error:
                raise BadInput(f"{origin}:{line}: {error}") from None
            batch.append((line, reading, views))
            size += sum(len(text) for view in views for text in view.texts) or _BATCH_CHARACTERS // 64
            if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_ROWS:
                yield from self._tokenised(batch, origin)
                batch, size = [], 0
        yield from self._tokenised(batch, origin)

    def _views(self, reading: Reading) -> list[View]:
        """The student's view of a record, then the teacher's if it has a context. Empty for rows of ids."""
        if (form := form_of(reading)) == "input_ids":
            if self.needs_text:
                raise ValueError(f"this row has input_ids, and {NEEDS_TEXT}")
            return []
        said = wording_of(reading, form, self.tokenizer.has_template)
        contexts = ["", context] if (context := reading.text("context")) else [""]
        if form != "text" and not self.num_labels and (field := unwanted_by(reading)):
            reading.notes.add((Notice.UNWANTED, reading.column(field)))
            return [View(Segments([]))]
        if isinstance(said, Conversation):
            return [self._chat_view(said, context, reading) for context in contexts]
        return [self._text_view(said, context, reading) for context in contexts]

    def _text_view(self, said: Plain | Segments, context: str, reading: Reading) -> View:
        preface = f"{context}\n\n" if context else ""
        if isinstance(said, Segments):
            return View(Segments([(preface, False), *said.parts]))
        texts = [reading.text("context"), said.prompt, said.text]
        if self.settings["special_tokens"] != "text":  # A row may bring the tokens that it would be given.
            first, (start, end) = 2 if said.is_document else 1, self._edges
            texts[first] = texts[first].removeprefix(start)
            texts[2] = texts[2].removesuffix(end)
        return View(Plain(preface + said.prompt, said.text, said.is_document), self._stays_text(texts, reading))

    def _stays_text(self, texts: Iterable[str], reading: Reading) -> bool:
        mode = self.settings["special_tokens"]
        found = set() if mode == "tokens" else self._special.found_in(texts)
        if mode == "warn":
            reading.notes |= {(Notice.SPECIAL, quoted(token)) for token in found}
        return mode == "text" and bool(found)

    def _chat_view(self, said: Conversation, context: str, reading: Reading, as_prompt: bool = False) -> View:
        if not said.turns:
            return View(Segments([]))
        turns, arguments = with_context(said.turns, context) if context else said.turns, said.arguments
        reading.contents |= {turn.content.strip() for turn in turns}
        if self.num_labels:
            turns = [replace(turn, weight=0.0) for turn in turns]
        own = [[turn.reasoning, *turn.message.values()] for turn in turns]
        if is_literal := self._stays_text(["\0".join(leaves([own, arguments]))], reading):
            hide = self._special.hidden
            turns = [replace(turn, message=hide(turn.message), reasoning=hide(turn.reasoning)) for turn in turns]
            arguments = hide(arguments)
        conversation = Conversation(turns, self._template.arguments | arguments)
        if as_prompt:
            messages = list(map(self._template.message, turns))
            result = Rendered(self._template.render(messages, conversation.arguments, prompt=True), [], [])
        else:
            result = rendered(conversation, self._template, self.settings["reasoning"] == "keep", reading)
        result.text = encodable(self._special.swapped(result.text) if is_literal else result.text)
        return View(result, is_literal)

    def _tokenised(self, batch: _Batch, origin: str) -> Iterator[tuple[int, Row]]:
        views = [view for _, _, views in batch for view in views if not view.is_literal]
        texts = [text for view in views for text in view.texts if text]
        encodings: Iterator[Any] = iter(())
        if texts:
            backend = self.tokenizer.backend
            needs_offsets = any(isinstance(view.wording, Rendered) for view in views)
            encode = backend.encode_batch if needs_offsets else backend.encode_batch_fast
            encodings = iter(encode(texts, add_special_tokens=False))
        for line, reading, views in batch:
            try:
                yield from ((line, row) for row in self._rows(reading, views, encodings))
            except ValueError as error:
                raise BadInput(f"{origin}:{line}: {error}") from None

    def _encoded(self, view: View, encodings: Iterator[Any], reading: Reading) -> Labelled:
        def encode(text: str) -> tuple[list[int], Any]:
            return self._special.encode(text) if view.is_literal else ((made := next(encodings)).ids, made)

        parts = [encode(text) if text else ([], None) for text in view.texts]
        ids, wording = [part[0] for part in parts], view.wording
        number, unknown = self.tokenizer.unknown_token
        found = sum(part.count(number) for part in ids) if unknown else 0
        if found and found > sum(text.count(unknown) for text in view.texts):
            reading.notes.add((Notice.UNKNOWN, quoted(unknown)))
        if isinstance(wording, Rendered):
            return self._weighed(np.array(ids[0], np.int32), parts[0][1], wording, reading)
        if isinstance(wording, Segments):
            tokens = np.array([number for part in ids for number in part], np.int32)
            is_target = np.repeat(np.array([label for _, label in wording.parts], bool), list(map(len, ids)) or 0)
            edges = itertools.pairwise(itertools.accumulate(map(len, ids), initial=0))
            answers = [range(*pair) for pair, (_, label) in zip(edges, wording.parts, strict=True) if label]
        elif self.num_labels:  # A classifier reads a text as `tokenizer(text)` gives it.
            text = "".join(view.texts)
            whole = self._special.encode(text, True)[0] if view.is_literal else self.tokenizer.backend.encode(text).ids
            tokens = np.array(whole if text else [], np.int32)
            is_target, answers = np.zeros(len(tokens), bool), []
        else:
            start = self.tokenizer.start_tokens
            head, body = (part[len(start) :] if part[: len(start)] == start else part for part in ids)
            end = [] if body[-1:] == [self.tokenizer.end_token] else [self.tokenizer.end_token]
            tokens = np.array(start + head + body + end, np.int32)
            is_target = (np.arange(len(tokens)) >= len(start) + len(head)) & bool(wording.text.strip())
            answers = [range(len(start) + len(head), len(tokens))]
        is_document = isinstance(wording, Plain) and wording.is_document
        return Labelled(tokens, np.where(is_target, tokens, NO_TARGET), has_prompt=not is_document, answers=answers)

    def _weighed(self, tokens: Array, encoding: Any, wording: Rendered, reading: Reading) -> Labelled:
        weights, spans = np.zeros(len(tokens)), []
        if len(tokens) and wording.answers:
            starts, ends = np.ascontiguousarray(np.array(encoding.offsets).T)
            for number, (first, last, weight) in enumerate(wording.answers + wording.details):
                stop = starts.searchsorted(last) if first < last else 0
                spans.append(range(ends.searchsorted(first, "right"), stop))
                weights[spans[-1].start : stop] = weight
                if number < len(wording.answers) and stop and tokens[stop - 1] not in self.endings.added:
                    reading.notes.add((Notice.NO_END, ""))
        is_even = all(weight in (0, 1) for _, _, weight in wording.answers + wording.details)
        labels = np.where(weights > 0, tokens, NO_TARGET)
        return Labelled(tokens, labels, None if is_even else weights, answers=spans[: len(wording.answers)])

    def _with_context(self, given: Labelled, context: str, reading: Reading) -> Labelled:
        start, text = self.tokenizer.start_tokens, f"{context}\n\n"
        at = len(start) if given.tokens[: len(start)].tolist() == start else 0
        if self._stays_text([context], reading):
            extra = self._special.encode(text)[0]
        else:
            extra = self.tokenizer.backend.encode(text, add_special_tokens=False).ids
        return Labelled(np.insert(given.tokens, at, extra), np.insert(given.labels, at, [NO_TARGET] * len(extra)))

    def _rows(self, reading: Reading, views: list[View], encodings: Iterator[Any]) -> list[Row]:
        if views:
            own, *teachers = (self._encoded(view, encodings, reading) for view in views)
            given, kind = [own], Kind.TEXT
        else:
            given, context = given_ids(reading, self.tokenizer.size, bool(self.num_labels)), reading.text("context")
            teachers, kind = [self._with_context(given[0], context, reading)] if context else [], Kind.TOKENS
        if not self.num_labels and _is_unfinished(reading):
            for one in (given[-1], *teachers):
                one.labels = self.endings.without_last(one.labels)
        made = [self._row(reading, own, teachers, kind) for own in given]
        reading.note_unused([text for view in views[:1] for text in view.texts])
        for row in made:
            row.notes = reading.notes
            if not row.target_count and not any(notice is Notice.UNWANTED for notice, _ in reading.notes):
                row.notes = reading.notes | {(Notice.NO_TARGET, "")}
        return made

    def _row(self, reading: Reading, own: Labelled, teachers: list[Labelled], without_prompt: Kind) -> Row:
        tokens, labels = own.tokens, own.labels
        channel, context_id = (reading.text(name).strip() or None for name in ("channel", "context_id"))
        row = Row(Kind.WHOLE, channel, context_id, {"tokens": tokens}, answers=own.answers)
        if self.teachers and (teacher := reading.text("teacher").strip()):
            if teacher not in self.teachers:
                raise ValueError(
                    f"the row's teacher {teacher[:60]!r} is not among `teachers`; {suggestion(teacher, self.teachers)}"
                )
            row.columns["teacher"] = np.frombuffer(teacher.encode(), np.uint8)
        if self.num_labels:
            if teachers:
                raise ValueError(f"`context` does not apply to task {self.task}; remove it")
            if reading.peek("logprobs_indices") is not None:
                raise ValueError(f"`logprobs_indices` does not apply to task {self.task}; remove it")
            row.columns["label"] = rows.class_target(from_json(reading.take("label")), self.task, self.num_labels)
        elif not np.array_equal(labels[1:], tokens[1:]):
            row.columns["labels"] = labels
        if not row.target_count:
            if self.keeps_prompts and not isinstance(from_json(reading.peek("loss_scale")), list | None):
                row.columns["loss_scale"] = rows.loss_scale(from_json(reading.peek("loss_scale")), 1)
            reading.used |= {"loss_scale", "logprobs_indices", "logprobs_vals"}
            return row
        row.ends = list({int(tokens[-1])} & self.endings.added) if self.num_labels else self.endings.of(labels)
        if (scale := _scale(reading, own)) is not None:
            row.columns["loss_scale"] = scale
        if teachers:
            row.columns |= _teachers_view(labels, teachers[0].tokens, teachers[0].labels)
            row.answers_with_context = teachers[0].answers
        elif (indices := reading.take("logprobs_indices")) is not None or reading.peek("logprobs_vals") is not None:
            row.columns |= rows.logprobs(indices, reading.take("logprobs_vals"), row.target_count, self.tokenizer.size)
        elif not (self.num_labels or own.has_prompt):
            row.kind = without_prompt
        return row


def _is_unfinished(reading: Reading) -> bool:
    """Whether the row says that its last answer was cut short, so that a model must not learn to stop there."""
    given = reading.peek("unfinished")
    flag = from_json(given.lower()) if isinstance(given, str) else given
    if flag in (0, 1):
        reading.take("unfinished")
    return bool(flag == 1)


def _scale(reading: Reading, own: Labelled) -> Array | None:
    """The row's `loss_scale`, times the weights of its turns."""
    if (given := from_json(reading.take("loss_scale"))) is None:
        return own.weights
    scale = rows.loss_scale(given, len(own.tokens if own.places is None else reading.peek("input_ids")))
    scale = scale[own.places] if own.places is not None and isinstance(given, list) else scale
    return scale if own.weights is None else scale * own.weights


def _teachers_view(labels: Array, teacher_tokens: Array, teacher_labels: Array) -> dict[str, Array]:
    """The row with its context, with exactly the student's targets."""
    teacher_labels = teacher_labels.copy()
    if labels[0] != NO_TARGET:  # Nothing comes before the student's first token, so it is not predicted.
        teacher_labels[np.argmax(teacher_labels != NO_TARGET)] = NO_TARGET
    ours, theirs = (given[1:][given[1:] != NO_TARGET] for given in (labels, teacher_labels))
    if not np.array_equal(ours, theirs):
        raise ValueError("the chat template writes the answer differently once `context` is the system turn")
    return {"teacher_tokens": teacher_tokens, "teacher_labels": teacher_labels}
