"""A conversation as text under a chat template, with its answers' places and an account of what was left out."""

import dataclasses

from nemo_distill.data import survival
from nemo_distill.data.answers import AnswerFinder, Span
from nemo_distill.data.chat import Arguments, ChatTemplate
from nemo_distill.data.notes import Notice, quoted
from nemo_distill.data.reasoning import with_reasoning
from nemo_distill.data.records import Reading, is_empty
from nemo_distill.data.turns import THOUGHT, Message, Stretch, Turn


@dataclasses.dataclass
class Conversation:
    turns: list[Turn]
    arguments: Arguments


@dataclasses.dataclass
class Rendered:
    text: str
    answers: list[Stretch]
    details: list[Stretch]
    """Parts of answers that weigh otherwise. A later one overrides an earlier one."""


def rendered(conversation: Conversation, template: ChatTemplate, keep_reasoning: bool, reading: Reading) -> Rendered:
    turns, arguments = conversation.turns, conversation.arguments
    messages = [template.message(turn) for turn in turns]
    try:
        text = template.render(messages, arguments)
    except ValueError:  # Some templates take no reasoning beside both text and calls.
        messages = [template.message(turn, move_reasoning=False) for turn in turns]
        text = template.render(messages, arguments)
    finder = AnswerFinder(template, messages, arguments)
    _note_unread(turns, finder, text, reading)
    wanted = [index for index, turn in enumerate(turns) if turn.is_target]
    spans = dict(zip(wanted, finder.spans(text, wanted), strict=True))
    if keep_reasoning:
        text, spans = with_reasoning(finder, turns, text, spans)
    if (last := len(turns) - 1) in spans and (closer := template.closer(messages[last])):
        text += closer
        spans[last] = spans[last][0], len(text)
    _note_lost(conversation, text, spans, reading)
    answers = [(start, end, turns[index].weight) for index, (start, end) in spans.items()]
    details = [detail for index, span in spans.items() for detail in _details(turns[index], text, span, reading)]
    return Rendered(text, answers, details)


def _note_lost(conversation: Conversation, text: str, spans: dict[int, Span], reading: Reading) -> None:
    turns = conversation.turns
    lost = survival.lost_from_prompts(turns, text, spans, conversation.arguments.get("tools"))
    for index, (start, end) in spans.items():
        if any(str(call["function"]["name"]) not in text[start:end] for call in turns[index].calls):
            raise ValueError(
                "the chat template drops this row's tool calls; set data.chat_template to one that writes them"
            )
        lost |= survival.lost_from_answer(turns[index], text[start:end])
    if survival.RESULTS in lost and survival.has_results_in_answers(turns, text, spans):
        lost.remove(survival.RESULTS)
        reading.notes.add((Notice.RESULTS_TRAINED, ""))
    for kind in lost:
        reading.notes.add((Notice.REASONING, "") if kind == survival.REASONING else (Notice.DROPPED, kind))


def _note_unread(turns: list[Turn], finder: AnswerFinder, text: str, reading: Reading) -> None:
    """A key of a turn, or a list that the template gets, is unused if the text is the same without it."""
    template, messages, arguments = finder.template, finder.messages, finder.arguments

    def is_same(messages: list[Message], arguments: Arguments) -> bool:
        try:
            return template.render(messages, arguments) == text
        except ValueError:
            return False

    def without(keys: set[tuple[str, str]]) -> list[Message]:
        return [{key: one[key] for key in one if (one["role"], key) not in keys} for one in messages]

    for name, value in arguments.items():
        if name in ("tools", "documents"):
            if is_same(messages, arguments | {name: None}):
                reading.notes.add((Notice.DROPPED, "the tool list" if name == "tools" else "the documents"))
        elif name not in template.variables and not is_empty(value):
            reading.notes.add((Notice.ARGUMENTS, quoted(name)))
    if not any(turn.other_keys for turn in turns):
        return
    called = [call["function"]["name"] for turn in turns for call in turn.calls]
    keys = {
        (turn.role, key)
        for turn in turns
        for key in turn.other_keys
        if not (key == "name" and turn.role in ("tool", "ipython") and turn.message[key] in called)
    }
    unused = keys if is_same(without(keys), arguments) else {key for key in keys if is_same(without({key}), arguments)}
    for _, key in unused:
        reading.note_key(key)


def _details(turn: Turn, text: str, span: Span, reading: Reading) -> list[Stretch]:
    """The parts of an answer with weights of their own. Targets come last, so a token that spans both is one."""
    if all(factor == 1 for _, _, factor in turn.stretches):
        return []
    content = turn.content.strip()
    if (at := text.rfind(content, *span)) < 0:
        reading.note_key("weight", f" of parts of a text that the template rewrites, as around {THOUGHT}")
        return []
    offset = at - turn.content.index(content)
    return [
        (max(offset + start, span[0]), min(offset + end, at + len(content)), turn.weight * factor)
        for start, end, factor in sorted(turn.stretches, key=lambda stretch: stretch[2] > 0)
    ]
