"""Conversations as text under any chat template, with the assistant's part of that text marked."""

import contextlib
import json
import os
from typing import Any

from nemo_distill.data.tokenizer import Tokenizer

Message = dict[str, Any]
Span = tuple[int, int]

_MARK = "\ue000answer\ue001"
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= {"function": "tool", "function_response": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def from_json(value: Any) -> Any:
    """Lists and mappings often stand in a dataset as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value) if value.strip() else None
    return value


def list_from_json(value: Any) -> Any:
    """So do the items of a list, where they differ in shape."""
    value = from_json(value)
    return [from_json(item) for item in value] if isinstance(value, list) else value


def _content(given: Any) -> str:
    if given is None or isinstance(given, str):
        return given or ""
    if isinstance(given, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in given]
        if all(isinstance(part, str) for part in parts):
            return "".join(map(str, parts))
    raise ValueError("a message's content must be text, a list of text parts, or null; remove images and the like")


def _tool_call(given: Any) -> Message:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError('a tool call must be like {"function": {"name": ..., "arguments": ...}}')
    call = {
        "type": "function",
        "function": {"name": function["name"], "arguments": from_json(function.get("arguments")) or {}},
    }
    return call | ({"id": given["id"]} if given.get("id") else {})


def as_messages(turns: Any) -> list[Message]:
    """OpenAI or ShareGPT turns, as chat templates expect them."""
    turns = list_from_json(turns)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError('a conversation must be a list of turns such as {"role": "user", "content": "..."}')
    messages = []
    for turn in turns:
        message = {key: value for key, value in turn.items() if value is not None}
        role = str(message.pop("from", message.get("role"))).lower()
        content = _content(message.pop("value", message.get("content")))
        calls = list_from_json(message.pop("tool_calls", None)) or []
        if legacy := from_json(message.pop("function_call", None)):
            calls = legacy
        if role == "function_call":
            role, content, calls = "assistant", "", from_json(content)
        message |= {"role": _ROLES.get(role, role), "content": content}
        if message["role"] not in _KNOWN_ROLES:
            raise ValueError(f"a turn has the role {role!r}; use system, user, assistant or tool")
        if calls:
            message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        messages.append(message)
    return messages


def with_context(messages: list[Message], context: str) -> list[Message]:
    """The conversation as the teacher sees it: the context opens the system turn."""
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{context}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": context}, *messages]


def _shared_start(first: str, second: str) -> int:
    if first.startswith(second):
        return len(second)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (texts, not paths)


class ChatTemplate:
    """Finds an answer in the rendered text by rendering again with a mark in its place.

    That needs no generation marker, and holds for templates that write earlier turns differently from the last.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        question = [{"role": "user", "content": "?"}]
        self._has_generation_prompt = self.render(question, prompt=True) != self.render(question)
        _, found, after = self.render([*question, {"role": "assistant", "content": _MARK}]).partition(_MARK)
        if not found:
            raise ValueError("the chat template does not write the assistant's turns; set data.chat_template")
        ends = [after.index(token) + len(token) for token in tokenizer.special_texts if token in after]
        self._end_of_turn = after[: min(ends)] if ends else after.rstrip() or after

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            apply = self._tokenizer.pretrained.apply_chat_template
            return str(apply(messages, tools=tools, tokenize=False, add_generation_prompt=prompt))
        except Exception as error:
            raise ValueError(
                f"the chat template fails on this row ({error}); mend it, or set data.chat_template"
            ) from None

    def text_and_answers(self, messages: list[Message], tools: Any, last: int) -> tuple[str, list[Span]]:
        """The rendered conversation, and where the assistant's turns among its `last` turns are."""
        text = self.render(messages, tools)
        return text, [
            self._span(text, messages, index, tools)
            for index, message in enumerate(messages)
            if index >= len(messages) - last
            and message["role"] == "assistant"
            and message.get("weight") != 0  # OpenAI's way to keep a turn out of the loss
            and (message["content"].strip() or "tool_calls" in message)
        ]

    def _span(self, text: str, messages: list[Message], index: int, tools: Any) -> Span:
        marked = [*messages[:index], {"role": "assistant", "content": _MARK}]
        try:
            before, found, after = self.render(marked + messages[index + 1 :], tools).partition(_MARK)
        except ValueError:  # Some templates refuse a tool's result once the call before it is gone.
            before, found, after = "", "", ""
        rest = after[_shared_start(after, self._end_of_turn) :]
        if found and text.endswith(rest):
            end = len(text) - len(rest)
        else:
            before = self.render(marked, tools).partition(_MARK)[0]
            end = _shared_start(text, self.render(messages[: index + 1], tools).rstrip())
        start = _shared_start(text, before)
        if index and self._has_generation_prompt:
            prompt = self.render(messages[:index], tools, prompt=True)
            start = min(start, len(prompt)) if text.startswith(prompt) else start
        for call in messages[index].get("tool_calls", []):
            if str(call["function"]["name"]) not in text[start:end]:
                raise ValueError(
                    "the chat template drops this row's tool calls; set data.chat_template to one that writes them"
                )
        return start, end
