"""Whether every piece of a conversation is in its rendered text, and in the right place."""

import json
import re
from collections.abc import Iterator
from typing import Any

from nemo_distill.data.answers import Span
from nemo_distill.data.records import from_json
from nemo_distill.data.turns import THINK, THOUGHT, Turn

Piece = tuple[str, str]
"""What it is, and its text."""

REASONING, RESULTS = "reasoning", "tool results"
_CONTENT = {"system": "the system text", "developer": "the system text", "user": "questions", "assistant": "answers"}
_SPACE = re.compile(r"\s+")
_SWITCHES = re.compile(r"/(?:no_?)?think\b")  # Templates act on these, and then leave them out.


def leaves(value: Any) -> Iterator[str]:
    """The texts and numbers in a nested value."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += [*item.values(), *item]
        elif isinstance(item, list):
            pending += item
        elif item is not None and not isinstance(item, bool):  # Templates spell these in several ways.
            yield str(item)


def _pieces(turn: Turn) -> list[Piece]:
    pieces = [(REASONING, turn.reasoning)] if turn.reasoning else []
    content = turn.content
    if turn.role == "assistant" and THOUGHT in content:
        thoughts, _, content = content.rpartition(THOUGHT)
        pieces += [(REASONING, part) for part in thoughts.replace(THINK, THOUGHT).split(THOUGHT)]
    parts = content.split(THINK) if turn.role == "assistant" else _SWITCHES.split(content)
    pieces = [(_CONTENT.get(turn.role, RESULTS), part) for part in parts] + pieces
    for function in (call["function"] for call in turn.calls):
        pieces.append(("tool calls", str(function["name"])))
        pieces += [("arguments of tool calls", leaf) for leaf in leaves(from_json(function["arguments"]))]
    return pieces


def _spellings(piece: str) -> Iterator[str]:
    yield piece
    yield json.dumps(piece, ensure_ascii=False)[1:-1]
    yield json.dumps(piece)[1:-1]
    yield repr(piece)[1:-1]
    yield piece.replace("'", "\\'").replace("\n", "\\n")


def _strike(pieces: list[Piece], text: str) -> tuple[set[str], str]:
    """The kinds of the pieces that a text lacks, and the rest of the text. No stretch of it stands for two pieces."""
    missing = set()
    for kind, given in sorted(pieces, key=lambda piece: -len(piece[1])):
        if not (piece := given.strip()):
            continue
        if found := next((spelling for spelling in _spellings(piece) if spelling in text), None):
            text = text.replace(found, "\0", 1)
        elif _SPACE.sub("", piece) not in _SPACE.sub("", text):
            missing.add(kind)
    return missing, text


def lost_from_answer(turn: Turn, text: str) -> set[str]:
    return _strike(_pieces(turn), text)[0]


def has_results_in_answers(turns: list[Turn], text: str, spans: dict[int, Span]) -> bool:
    """Whether a tool's result lies in the answer that called for it."""
    for index, (start, end) in spans.items():
        results = [piece for turn in turns[index + 1 : index + 2] for piece in _pieces(turn) if piece[0] == RESULTS]
        rest = _strike(_pieces(turns[index]), text[start:end])[1]
        if _strike(results, rest)[1] != rest:
            return True
    return False


def lost_from_prompts(turns: list[Turn], text: str, spans: dict[int, Span], tools: Any) -> set[str]:
    """What is missing of the turns that are no targets. All but system text must lie between its answers."""
    lost, left, start = set(), [], 0
    anywhere = [("the tool list", leaf) for leaf in _described(tools)]
    between: list[Piece] = []
    for index, turn in enumerate([*turns, None]):
        if turn and index not in spans:
            (anywhere if turn.role in ("system", "developer") else between).extend(_pieces(turn))
            continue
        end, after = spans.get(index, (len(text), len(text)))
        missing, rest = _strike(between, text[start:end])
        lost |= missing
        left.append(rest)
        between, start = [], after
    lost |= _strike(anywhere, "\0".join(left))[0]
    return {"the reasoning of turns that are no targets" if kind == REASONING else kind for kind in lost}


def _described(tools: Any) -> Iterator[str]:
    """What any way of listing tools must write: the names and descriptions of them and of their parameters."""
    for tool in tools if isinstance(tools, list) else ():
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if isinstance(function, dict):
            schema = function.get("parameters") or function.get("input_schema")
            parameters = schema.get("properties") if isinstance(schema, dict) else None
            parameters = parameters if isinstance(parameters, dict) else {}
            meanings = [one.get("description") for one in parameters.values() if isinstance(one, dict)]
            yield from leaves([function.get("name"), function.get("description"), *parameters, *meanings])
