"""Puts back the reasoning that a chat template drops, for `data.reasoning: keep`."""

import contextlib

from nemo_distill.data.answers import AnswerFinder, Span
from nemo_distill.data.survival import REASONING, lost_from_answer
from nemo_distill.data.turns import THINK, THOUGHT, Turn

_EMPTY = (f"{THINK}\n\n{THOUGHT}\n\n", f"{THINK}{THOUGHT}", THOUGHT)  # What templates write for no reasoning.


def with_reasoning(
    finder: AnswerFinder, turns: list[Turn], text: str, spans: dict[int, Span]
) -> tuple[str, dict[int, Span]]:
    """The text with every answer's reasoning, and the answers' places in it."""
    parts, places, length, previous, copied = [], {}, 0, None, 0
    for index, (start, end) in spans.items():
        lead, answer = text[copied:start], text[start:end]
        if REASONING in lost_from_answer(turns[index], answer):
            restored = _as_last(finder, turns[index], previous, index, answer)
            lead, answer = restored or _written_in(finder, turns[index], lead, answer)
        parts += [lead, answer]
        places[index] = (length + len(lead), length + len(lead) + len(answer))
        length, previous, copied = places[index][1], index, end
    return "".join(parts) + text[copied:], places


def _as_last(finder: AnswerFinder, turn: Turn, previous: int | None, index: int, answer: str) -> tuple[str, str] | None:
    """An answer and what leads up to it, as the template writes them at the end of a conversation."""
    template = finder.template
    with contextlib.suppress(ValueError):
        text, ((_, lead), (start, end)) = finder.excerpt(previous, [index], index + 1)
        last = text[start:end]
        if REASONING not in lost_from_answer(turn, last):
            ending = template.final_token(answer)  # The answer keeps its end, on which the next turn may rest.
            if ending and template.writes_end_token:
                last = last.removesuffix(template.final_token(last))
            return text[lead:start], last if last.endswith(ending) else last + ending
    return None


def _written_in(finder: AnswerFinder, turn: Turn, lead: str, answer: str) -> tuple[str, str]:
    """For a template that writes no reasoning at all. The tag with which it opens a new answer is no target."""
    thoughts, tag, rest = turn.content.rpartition(THOUGHT)
    for empty in _EMPTY:
        lead, answer = lead.removesuffix(empty), answer.removeprefix(empty)
    if turn.reasoning:
        thoughts = f"{THINK}\n{turn.reasoning.strip()}\n{THOUGHT}\n\n"
    else:
        space = rest[: len(rest) - len(rest.lstrip())]
        thoughts += tag if answer.startswith(space) else tag + space
    _, opens, space = finder.template.generation_prompt.rpartition(THINK)
    if opens and not space.strip():
        lead = lead.removesuffix(opens + space) + opens + space
        thoughts = thoughts.lstrip().removeprefix(THINK).removeprefix(space)
    return lead, thoughts + answer
