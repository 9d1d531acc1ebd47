"""The turns of a conversation, from the ways in which trainers and APIs write them."""

import dataclasses
import json
import math
import re
from typing import Any

from nemo_distill.data.notes import Notice, notes_of
from nemo_distill.data.records import Reading, column_name, from_json, is_empty, list_from_json

Message = dict[str, Any]
Stretch = tuple[int, int, float]
"""The start and end of some characters, and their weight in the loss."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
THINK, THOUGHT = "<think>", "</think>"

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= dict.fromkeys(("observation", "observations", "function", "function_response"), "tool")
_ROLES |= dict.fromkeys(("tool_response", "tool_result", "tool_results"), "tool")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_CONTENT_KEYS = ("value", "content", "text", "parts")
_WEIGHT_KEYS = ("weight", "loss", "loss_scale", "loss_weight", "train", "training")
_DETAIL_KEYS = ("train_detail", "training_detail")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
_PART = re.compile("text|image|audio|video|document")
_LINKS = ("id", "tool_call_id", "tool_use_id", "index", "type")  # They tie parts together, and say nothing.


@dataclasses.dataclass
class Turn:
    message: Message
    """As a template gets it, with any keys that are not known here."""
    reasoning: str = ""
    weight: float = 1.0
    """0 for a turn that is no target."""
    stretches: list[Stretch] = dataclasses.field(default_factory=list)
    """Parts of the content with factors of their own on the weight."""
    other_keys: list[str] = dataclasses.field(default_factory=list)
    """Those that only the template can use."""

    @property
    def role(self) -> str:
        return str(self.message["role"])

    @property
    def content(self) -> str:
        return str(self.message["content"])

    @property
    def calls(self) -> list[Message]:
        return list(self.message.get("tool_calls", ()))

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.weight > 0 and bool(self.content.strip() or self.calls)


def plain_turn(role: str, content: str) -> Turn:
    return Turn({"role": role, "content": content})


def with_context(turns: list[Turn], context: str) -> list[Turn]:
    """The conversation as the teacher sees it: the context opens the system turn."""
    if turns[0].role != "system":
        return [plain_turn("system", context), *turns]
    message = turns[0].message | {"content": f"{context}\n\n{turns[0].content}"}
    return [dataclasses.replace(turns[0], message=message), *turns[1:]]


def role_name(written: object) -> str:
    role = str(written).strip().lower().replace("-", "_")
    return _ROLES.get(role, role)


def _note_others(given: Message, known: tuple[str, ...], reading: Reading) -> None:
    reading.notes |= notes_of(given)
    for key, value in given.items():
        if key not in known and key not in _LINKS and not is_empty(value):
            reading.note_key(key)


def _factor(given: Any) -> float | None:
    number = from_json(given.lower()) if isinstance(given, str) else given
    return float(number) if isinstance(number, int | float) and 0 <= number < 1e30 else None


def _weight(given: Message, reading: Reading) -> float:
    factors = {key: _factor(given[key]) for key in _WEIGHT_KEYS if key in given and not is_empty(given[key])}
    for key in (key for key, factor in factors.items() if factor is None):
        reading.note_key(key)
    return math.prod(factor for factor in factors.values() if factor is not None)


def _tool_call(given: Any, reading: Reading) -> Message:
    function = from_json(given.get("function") or given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError('a tool call must be like {"function": {"name": ..., "arguments": ...}}')
    key = next((key for key in _ARGUMENT_KEYS if function.get(key)), "arguments")
    _note_others(function, ("name", key), reading)
    if function is not given:
        _note_others(given, ("function",), reading)
    call = {"type": "function", "function": {"name": function["name"], "arguments": function.get(key) or {}}}
    return call | ({"id": given["id"]} if given.get("id") else {})


def _add_calls(turn: Turn, given: Any, reading: Reading) -> None:
    if calls := list_from_json(given):
        made = [_tool_call(call, reading) for call in (calls if isinstance(calls, list) else [calls])]
        turn.message["tool_calls"] = turn.calls + made


def _add_part(turn: Turn, part: Any, results: list[Turn], reading: Reading) -> None:
    part = {"text": part} if isinstance(part, str) else part
    if not isinstance(part, dict):
        raise ValueError("a message's content must be text, a list of parts, or null")
    kind = str(part.get("type") or "text")
    if kind in ("tool_use", "tool_call", "function_call"):
        _add_calls(turn, part.get("value") or part.get("tool_call") or part, reading)
        return
    if kind == "tool_result":
        link = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
        results += _turns({"role": "tool", "content": part.get("content") or ""} | link, reading)
        _note_others({key: value for key, value in part.items() if value is not False}, ("content",), reading)
        return
    is_reasoning = kind in REASONING_KEYS
    keys = ("text", "value", "content", kind) if is_reasoning or kind.endswith("text") else ("text",)
    key = next((key for key in keys if isinstance(part.get(key), str)), None)
    if key is None:
        raise ValueError(
            f"a content part of type {kind!r} has no `text`; remove images and other parts that are not text, "
            "reasoning, tool calls or their results"
        )
    _note_others(part, (key, "signature", *_WEIGHT_KEYS), reading)
    weight = _weight(part, reading)
    if is_reasoning:
        turn.reasoning = "\n".join(filter(None, (turn.reasoning, part[key])))
        if weight != 1:
            reading.note_key("weight", " of reasoning")
        return
    turn.stretches.append((len(turn.content), len(turn.content) + len(part[key]), weight))
    turn.message["content"] += part[key]


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is a list of content parts. Any other list is the JSON that the tool returned."""
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(
        isinstance(part, dict) and (part.keys() == {"text"} or _PART.search(str(part.get("type")))) for part in parts
    )


def _add_content(turn: Turn, content: Any, reading: Reading) -> list[Turn]:
    """Returns the tool results that stood among the parts."""
    results: list[Turn] = []
    if isinstance(content, str):
        turn.message["content"] = content
    elif turn.role in ("tool", "ipython") and not _are_parts(content):
        turn.message["content"] = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, int | float):
        turn.message["content"] = json.dumps(content) if content == content else ""
    else:
        for part in content if isinstance(content, list) else [content]:
            _add_part(turn, part, results, reading)
    return results


def _add_details(turn: Turn, key: str, given: Any, reading: Reading) -> None:
    """axolotl's ranges of characters, which include their ends. What lies in none is no target."""
    try:
        ranges = [(int(one["begin_offset"]), int(one["end_offset"]) + 1, float(one["train"])) for one in given]
    except (TypeError, ValueError, KeyError):
        reading.note_key(key)
        return
    turn.stretches = [(0, len(turn.content), 0.0), *ranges]


def _turns(given: Message, reading: Reading) -> list[Turn]:
    """One turn, or several if it holds tool results."""
    reading.notes |= notes_of(given)
    ignored = reading.ignored
    keys = {key: value for key, value in given.items() if value is not None}
    keys = {key: value for key, value in keys.items() if column_name(key) not in ignored} if ignored else keys
    role = role_name(keys.pop("from", keys.get("role")))
    held = [key for key in _CONTENT_KEYS if key in keys]
    under = next((key for key in held if isinstance(keys[key], str | list)), held[0] if held else None)
    content = keys.pop(under) if under else ""
    if not is_empty(keys.get("content")) and keys["content"] != content:
        reading.note_key("content")
    calls, legacy = keys.pop("tool_calls", None), keys.pop("function_call", None)
    if role in ("function_call", "tool_call"):
        thinks = isinstance(content, str) and content.lstrip().startswith(THINK)
        thought, end, call = content.partition(THOUGHT) if thinks else ("", "", content)
        role, content, calls = "assistant", thought + end, call or calls
    if role not in _KNOWN_ROLES:
        raise ValueError(f"a turn has the role {role!r}; use system, user, assistant or tool")
    turn = Turn(keys | {"role": role, "content": ""})
    results = _add_content(turn, content, reading)
    _add_calls(turn, calls, reading)
    if not turn.calls:
        _add_calls(turn, legacy, reading)
    elif not is_empty(legacy):
        reading.note_key("function_call")
    if not (turn.calls or under or "content" in given):
        reading.notes.add((Notice.NO_CONTENT, ""))
    if len(keys) > ("role" in keys):
        _read_keys(turn, keys, reading)
    if turn.reasoning and turn.weight and not turn.is_target:
        reading.notes.add((Notice.NO_ANSWER, ""))
    is_only_results = results and not turn.content.strip() and not turn.calls
    return results if is_only_results else [turn, *results] if role == "assistant" else [*results, turn]


def _read_keys(turn: Turn, keys: Message, reading: Reading) -> None:
    """What a turn has beside its role, its content and its calls."""
    if turn.role == "assistant":
        turn.weight = _weight(keys, reading)
    for key, value in keys.items():
        if key in ("role", "content", "tool_call_id") or is_empty(value) or (key, value) == ("type", "message"):
            continue
        if turn.role != "assistant" and key in _WEIGHT_KEYS:
            if _factor(value) != 0:
                reading.note_key(key, f" of {turn.role} turns")
        elif turn.role == "assistant" and key in _DETAIL_KEYS:
            _add_details(turn, key, from_json(value), reading)
        elif turn.role == "assistant" and key in REASONING_KEYS and isinstance(value, str) and not turn.reasoning:
            turn.reasoning = value
        elif key not in _WEIGHT_KEYS and value != turn.reasoning:
            turn.other_keys.append(key)


def as_turns(given: Any, reading: Reading) -> list[Turn]:
    given = list_from_json(given)
    if not isinstance(given, list) or not all(isinstance(turn, dict) for turn in given):
        raise ValueError('a conversation must be a list of turns such as {"role": "user", "content": "..."}')
    turns: list[Turn] = []
    for one in given:
        if "role" not in one and sorted(map(role_name, one)) == ["assistant", "user"]:  # A question with its answer.
            pair = sorted(((role_name(key), value) for key, value in one.items()), key=lambda side: side[0] != "user")
            turns += [turn for role, value in pair for turn in _turns({"role": role, "content": value}, reading)]
            continue
        made = _turns(one, reading)
        # ms-swift writes each call as a turn, after the text that goes with it.
        continues = turns and turns[-1].role == "assistant" and role_name(one.get("role")) == "tool_call"
        if continues and made[0].calls and made[0] == Turn(made[0].message | {"content": ""}, weight=turns[-1].weight):
            turns[-1].message["tool_calls"] = turns[-1].calls + made[0].calls
        else:
            turns += made
    return turns
