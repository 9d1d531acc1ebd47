"""Where the answers lie in a rendered conversation.

An answer is found by rendering again with a mark in its place. That needs no generation marker, and holds for templates
that write earlier turns differently from the last. A long conversation is rendered again in excerpts, so that the time
follows its length.
"""

import bisect
import contextlib

from nemo_distill.data.chat import MARK, Arguments, ChatTemplate, shared_start
from nemo_distill.data.turns import Message

Span = tuple[int, int]

_WHOLE = 32  # turns that need no excerpts
_GROUP = 6  # answers in an excerpt
_LEAD = 12  # Characters before an answer that must match, where a template numbers its turns.


class AnswerFinder:
    def __init__(self, template: ChatTemplate, messages: list[Message], arguments: Arguments) -> None:
        self.template, self.messages, self.arguments = template, messages, arguments
        self._answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        self._questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        self._first_call = [index for index in self._answers if "tool_calls" in messages[index]][:1]

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        return self.template.render(messages, self.arguments, prompt)

    def spans(self, text: str, wanted: list[int]) -> list[Span]:
        """The places of some answers, given by their turns' numbers, in the text of the whole conversation."""
        if len(self.messages) <= _WHOLE:
            return self._spans(text, self.messages, wanted)
        spans: list[Span] = []
        for at in range(0, len(wanted), _GROUP):
            group = wanted[at : at + _GROUP]
            try:
                short, places = self.excerpt(wanted[at - 1] if at else None, group, len(self.messages))
            except ValueError:
                short, places = "", [(0, 0)] * (len(group) + 1)
            for index, (_, lead), (start, end) in zip(group, places, places[1:], strict=False):
                floor = spans[-1][1] if spans else 0
                found = _matching(text, floor, short[lead:start], short[start:end])
                spans.append(found or self._span(text, self.messages, index, floor))
        return spans

    def excerpt(self, previous: int | None, wanted: list[int], length: int) -> tuple[str, list[Span]]:
        """A short rendering of the first `length` turns, and the places in it of the `previous` and `wanted` answers.

        It keeps what templates look at: the opening, the first call, the neighbours, the last question and answer.
        """
        asked = bisect.bisect_left(self._questions, length)
        question = self._questions[max(asked - 1, 0) : asked]
        kept = {*range(self._answers[0]), *range(previous or 0, wanted[-1])}
        for index in (wanted[-1], self._exchange(wanted[-1]).stop, *self._first_call, *question, length - 1):
            kept.update(self._exchange(index))
        numbers = sorted(index for index in kept if index < length)
        messages = [self.messages[index] for index in numbers]
        text = self.render(messages)
        places = [bisect.bisect_left(numbers, index) for index in ([] if previous is None else [previous]) + wanted]
        spans = self._spans(text, messages, places)
        return text, [(0, 0), *spans] if previous is None else spans

    def _exchange(self, index: int) -> range:
        """The answer at or before a turn, and the turns up to the next answer."""
        after = bisect.bisect_right(self._answers, index)
        stop = self._answers[after] if after < len(self._answers) else len(self.messages)
        return range(self._answers[after - 1] if after else 0, stop)

    def _spans(self, text: str, messages: list[Message], wanted: list[int]) -> list[Span]:
        spans: list[Span] = []
        for index in wanted:
            spans.append(self._span(text, messages, index, spans[-1][1] if spans else 0))
        return spans

    def _span(self, text: str, messages: list[Message], index: int, floor: int) -> Span:
        marked, later = [*messages[:index], {"role": "assistant", "content": MARK}], messages[index + 1 :]
        before = found = after = ""
        with contextlib.suppress(ValueError):  # Some templates refuse a tool's result once the call before it is gone.
            before, found, after = self.render(marked + later).partition(MARK)
        is_ended_by_next = bool(later) and later[0]["role"] != "assistant"
        rest = after[self.template.closing(after, is_ended_by_next) :]
        start, end = shared_start(text, before), len(text) - len(rest)
        if not (found and text.endswith(rest) and floor <= start < end):
            if span := self._around_call(text, messages, index):
                start, end = span
                if is_ended_by_next and not self.template.writes_end_token:
                    end += self.template.closing(text[end : end + 128])
            else:
                start = shared_start(text, self.render(marked).partition(MARK)[0])
                end = shared_start(text, self.render(messages[: index + 1]).rstrip())
        if index and self.template.has_generation_prompt:
            prompt = self.render(messages[:index], prompt=True)
            header = prompt[-len(self.template.generation_prompt) :]
            if text.startswith(prompt):
                start = min(start, len(prompt))
            elif (at := text.rfind(header, floor, start)) >= 0:  # Earlier turns change once this one follows them.
                start = at + len(header)
        return max(start, floor), max(start, end, floor)

    def _around_call(self, text: str, messages: list[Message], index: int) -> Span | None:
        """The place of a turn with calls: found by its first call's name, and as long as it is when it comes last."""
        if not (index and (calls := messages[index].get("tool_calls"))):
            return None
        first = calls[0] | {"function": calls[0]["function"] | {"name": f"{MARK}{calls[0]['function']['name']}"}}
        marked = [*messages[:index], messages[index] | {"tool_calls": [first, *calls[1:]]}]
        try:
            before, found, _ = self.render(marked + messages[index + 1 :]).partition(MARK)
            name = len(self.render(marked).partition(MARK)[0])
            short, prompt = self.render(messages[: index + 1]), self.render(messages[:index], prompt=True)
        except ValueError:
            return None
        if not (found and text.startswith(before)):
            return None
        lead, header = short[shared_start(short, prompt) : name], self.template.generation_prompt
        if before.endswith(lead) or not header or header not in before:
            start = len(before) - shared_start(before[::-1], lead[::-1])
        else:
            start = before.rindex(header) + len(header)
        return start, len(before) + shared_start(text[len(before) :], short[name:].rstrip())


def _matching(text: str, floor: int, lead: str, answer: str) -> Span | None:
    """The place of an answer of an excerpt, where `lead` lay between it and the one before."""
    if not answer:
        return None
    for known in (lead, lead[-_LEAD:]):
        earliest = floor + max(len(lead) - len(known) - _LEAD, 0)
        if (at := text.find(known + answer, earliest, floor + len(lead) + len(answer) + _LEAD)) >= 0:
            return at + len(known), at + len(known) + len(answer)
    return None
