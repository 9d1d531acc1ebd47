"""A chat template, and its habits as small conversations show them: how it ends a turn, and what it reads."""

import contextlib
import datetime
import functools
import json
import os
import re
from typing import Any

from nemo_distill.data.records import from_json
from nemo_distill.data.tokenizer import Tokenizer, any_of
from nemo_distill.data.turns import REASONING_KEYS, THINK, THOUGHT, Message, Turn
from nemo_distill.recipe.data import Data

Arguments = dict[str, Any]
"""What a template gets beside the turns: `tools`, `documents`, and variables of its own."""

MARK = "\ue000answer\ue001"

_QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": MARK}
_CALL_ID = "a1b2c3d4e"  # Mistral's templates want nine characters.
_RESULT = {"role": "tool", "content": "!", "tool_call_id": _CALL_ID, "name": "probe"}
_ARGUMENTS = {"key": "value"}


def shared_start(first: str, second: str) -> int:
    if first.startswith(second):
        return len(second)
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (texts, not paths)


def _calling(arguments: Any, content: str | None) -> Message:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _in_style(function: Message, style: str) -> Message:
    given = function["arguments"]
    if style == "mapping":
        given = from_json(given) or {}
    elif style == "text" and not isinstance(given, str):
        given = json.dumps(given, ensure_ascii=False, default=str)
    return function | {"arguments": given}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, data: Data | None = None) -> None:
        if not tokenizer.has_template:
            raise ValueError("a conversation needs a chat template, and the tokenizer has none; set data.chat_template")
        self.tokenizer = tokenizer
        data = data or Data.model_construct()
        self.arguments: Arguments = data.chat_template_kwargs
        self._today = datetime.datetime.fromisoformat(data.template_date).strftime
        added = any_of(tokenizer.special_texts)
        self._added, self._marker = re.compile(added), re.compile(rf"\s*(?:{added})")
        self._final = re.compile(rf"(?:{added})\Z")
        asked, prompted = self.render([_QUESTION]), self.render([_QUESTION], prompt=True)
        self.opening_tokens = set(self._added.findall(prompted))
        """Added tokens that a prompt holds."""
        self.has_generation_prompt = prompted != asked
        self.generation_prompt = prompted[shared_start(prompted, asked) :]
        _, found, self._after_last = self.render([_QUESTION, _ANSWER]).partition(MARK)
        if not found:
            raise ValueError("the chat template does not write the assistant's turns; set data.chat_template")
        end = self._added.search(after := self._after_last)
        self.writes_end_token = end is not None
        self._end_of_turn = after[: end.end()] if end else after.rstrip() or after

    def render(self, messages: list[Message], arguments: Arguments | None = None, prompt: bool = False) -> str:
        given = (self.arguments if arguments is None else arguments) | {"strftime_now": self._today}
        try:
            apply = self.tokenizer.pretrained.apply_chat_template
            return str(apply(messages, tokenize=False, add_generation_prompt=prompt, **given))
        except Exception as error:
            raise ValueError(
                f"the chat template fails on this row ({error}); mend it, or set data.chat_template"
            ) from None

    def _tried(self, *messages: Message) -> str:
        """The text that `messages` add after a question. Empty if the template refuses them."""
        try:
            text = self.render([_QUESTION, *messages])
        except ValueError:
            return ""
        return text[shared_start(text, self.render([_QUESTION])) :]

    @functools.cached_property
    def variables(self) -> set[str]:
        """The words of the template that are no attributes or keys, among them the arguments that it reads."""
        source = self.tokenizer.pretrained.chat_template
        text = " ".join(source.values()) if isinstance(source, dict) else source
        return set(re.findall(r"""(?<![\w.'"])\w+""", text))

    @functools.cached_property
    def _call_style(self) -> tuple[str, str | None]:
        """How the template wants a call's arguments, and what it wants for a call with no text beside it."""
        for content in ("", None):
            if "probe" in (text := self._tried(_calling(_ARGUMENTS, content))):
                return "as given" if str(_ARGUMENTS) in text else "mapping", content
            if "probe" in self._tried(_calling(json.dumps(_ARGUMENTS), content)):
                return "text", content
        return "mapping", ""

    @functools.cached_property
    def _call(self) -> Message:
        return self.message(Turn(_calling(_ARGUMENTS, "")))

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        turns = (_ANSWER | {"content": "!"}, self._call)
        return next((key for turn in turns for key in REASONING_KEYS if MARK in self._tried(turn | {key: MARK})), None)

    @functools.cached_property
    def _doubles_tags(self) -> bool:
        """Whether it writes empty reasoning before an answer that brings its own in tags."""
        return self._tried(_ANSWER | {"content": f"{THINK}!{THOUGHT}{MARK}"}).count(THOUGHT) > 1

    def message(self, turn: Turn, move_reasoning: bool = True) -> Message:
        """A turn with its reasoning and its calls as this template reads them."""
        is_inline = turn.role == "assistant" and turn.content.lstrip().startswith(THINK) and THOUGHT in turn.content
        if move_reasoning and is_inline and not turn.reasoning and self._doubles_tags and self.reasoning_key:
            thoughts, _, answer = turn.content.lstrip().removeprefix(THINK).partition(THOUGHT)
            turn = Turn(turn.message | {"content": answer.lstrip()}, thoughts.strip())
        message = turn.message
        if move_reasoning and turn.reasoning and (key := self.reasoning_key) and not message.get(key):
            message = message | {key: turn.reasoning}
        if "tool_calls" not in message:
            return message
        style, no_content = self._call_style
        calls = [call | {"function": _in_style(call["function"], style)} for call in turn.calls]
        return message | {"tool_calls": calls, "content": turn.content or no_content}

    def closing(self, after: str, by_next_role: bool = True) -> int:
        """How much of what follows an answer's text still belongs to the answer, as its end."""
        length = shared_start(after, self._end_of_turn)
        if by_next_role and (marker := self._marker.match(after, 0 if self.writes_end_token else length)):
            return max(length, marker.end())
        return length

    @functools.cached_property
    def _closers(self) -> dict[bool, str]:
        """What would end the last answer, with and without calls, if the next turn were written."""
        if self.writes_end_token:
            return {False: "", True: ""}
        after = self._tried(_ANSWER, _QUESTION).partition(MARK)[2]
        closer = after[shared_start(after, self._after_last) : self.closing(after)]
        closer = closer if self.final_token(closer) else ""
        alone, answered = self._tried(self._call), self._tried(self._call, _RESULT)
        marker = self._marker.match(answered, len(alone)) if alone and answered.startswith(alone) else None
        return {False: closer, True: marker[0] if marker else closer}

    def closer(self, message: Message) -> str:
        return self._closers["tool_calls" in message]

    def final_token(self, text: str) -> str:
        """The added token with which a text ends, if any."""
        found = self._final.search(text[-128:])
        return found[0] if found else ""

    @functools.cached_property
    def inner_tokens(self) -> set[str]:
        """Added tokens that lie inside an answer, after its reasoning or between its calls, even if they end others."""
        reasoned = {self.reasoning_key: "\ue002"} if self.reasoning_key else {}
        between = self._tried(_ANSWER | reasoned).partition(MARK)[0].partition("\ue002")[2]
        twice = self._tried(self._call | {"tool_calls": self._call["tool_calls"] * 2}).split("probe")
        between += twice[1] if len(twice) == 3 else ""
        return {THINK, THOUGHT, *self._added.findall(between)} - {self.final_token(self._end_of_turn)}

    @functools.cached_property
    def end_tokens(self) -> list[str]:
        """The tokens that end the last answer, an earlier one, and one with tool calls."""
        earlier = self._tried(_ANSWER, _QUESTION).partition(MARK)[2]
        endings = [self._end_of_turn + self.closer(_ANSWER), earlier[: self.closing(earlier)]]
        if "probe" in (called := self._tried(self._call)):
            trailer = self._after_last[len(self._end_of_turn) :]  # what follows any conversation
            endings.append(called.removesuffix(trailer).rstrip() if self.writes_end_token else self.closer(self._call))
        tokens = dict.fromkeys(map(self.final_token, endings))
        return [token for token in tokens if token and token not in self.inner_tokens]


def usable_template(tokenizer: Tokenizer, data: Data | None = None) -> ChatTemplate | None:
    with contextlib.suppress(ValueError):
        return ChatTemplate(tokenizer, data)
    return None


def end_of_turn_tokens(tokenizer: Tokenizer) -> list[int]:
    """The ids with which the tokenizer's chat template ends an answer. Empty without a template that works."""
    template = usable_template(tokenizer)
    return [tokenizer.vocabulary[token] for token in template.end_tokens] if template else []
