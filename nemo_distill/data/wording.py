"""What a record says, whichever form it has: a conversation, or plain text with the parts that are targets."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Any

from nemo_distill.data.chat import Arguments, shared_start
from nemo_distill.data.conversation import Conversation
from nemo_distill.data.notes import Notice, quoted
from nemo_distill.data.records import Reading, encodable, from_json, is_empty, list_from_json
from nemo_distill.data.turns import Turn, as_turns, plain_turn, role_name, with_context
from nemo_distill.errors import BadInput, listing
from nemo_distill.recipe.data import RESERVED_ARGUMENTS

CONVERSATIONS = ("messages", "conversations", "conversation", "chosen_messages")
PROMPTS = ("prompt", "instruction", "input", "query")
ANSWERS = ("completion", "output", "chosen", "response")
_FORMS = ("input_ids", *CONVERSATIONS[:2], *ANSWERS[:2], "text", *CONVERSATIONS[2:], "segments", *PROMPTS, "chosen")


@dataclasses.dataclass
class Plain:
    """A prompt and the text that is learnt, which get the tokenizer's start and end tokens."""

    prompt: str
    text: str
    is_document: bool = False


@dataclasses.dataclass
class Segments:
    """Texts that are written out with all their tokens, each a target or not."""

    parts: list[tuple[str, bool]]


def form_of(reading: Reading) -> str:
    """Which form a record has. Of several, the most exact one counts: datasets often carry a `text` rendering too."""
    for is_present in (lambda name: reading.peek(name) not in (None, "", []), reading.record.__contains__):
        if form := next(filter(is_present, _FORMS), None):
            return form
    raise ValueError(
        f"a row needs text, messages, conversations, prompt and completion, input and output, or input_ids; this one "
        f"has {listing(reading.written)}. Name your columns in the source's `fields`"
    )


def require_forms(readings: Iterable[tuple[int, Reading]], origin: str) -> None:
    """Read all records, and refuse the first that has none of the forms."""
    for line, reading in readings:
        try:
            form_of(reading)
        except ValueError as error:
            raise BadInput(f"{origin}:{line}: {error}") from None


def wording_of(reading: Reading, form: str, has_template: bool) -> Plain | Segments | Conversation:
    if form == "text":
        if reading.first(*PROMPTS) and (answer_name := reading.first(*ANSWERS)):  # The prompt is then trained too.
            reading.notes.add((Notice.COLUMNS, reading.column(answer_name)))
        return Plain("", reading.text("text"), is_document=True)
    if form == "segments":
        return _segments(from_json(reading.take("segments")) or [], reading)
    if form in CONVERSATIONS:
        turns = _conversation(reading, form)
    else:
        prompt = _prompt(reading)
        answer = next(filter(None, (_text_or_turns(reading, name) for name in ANSWERS)), "")
        if prompt is None and isinstance(answer, str):
            return _without_prompt(reading, answer)
        if isinstance(prompt, str) and isinstance(answer, str) and not has_template:
            system = _system(reading)
            return Plain((f"{system}\n\n" if system else "") + prompt, answer)
        turns = _prompt_and_answer(reading, prompt, answer)
    if turns and turns[0].role != "system" and (system := _system(reading)):
        turns = with_context(turns, system)
    elif turns and str(reading.peek("system")).strip() == turns[0].content.strip():
        reading.take("system")
    return Conversation(turns, _arguments(reading))


def unwanted_by(reading: Reading) -> str | None:
    """The field by which KTO data marks this row's answer as one to avoid."""
    for name in ("kto_tag", "label"):
        given = reading.peek(name)
        tag = from_json(given.lower()) if isinstance(given, str) else given
        if isinstance(tag, bool) or (name == "kto_tag" and tag in (0, 1)):
            reading.take(name)
            return None if tag else name
    return None


def _segments(given: Any, reading: Reading) -> Segments:
    if not isinstance(given, list) or not all(
        isinstance(one, dict) and isinstance(one.get("text"), str) and one.get("label") in (0, 1) for one in given
    ):
        raise ValueError('`segments` must be a list of parts such as {"label": true, "text": "..."}')
    for key in {key for one in given for key in one if not is_empty(one[key])} - {"text", "label"}:
        reading.note_key(key)
    return Segments([(encodable(one["text"]), bool(one["label"])) for one in given])


def _system(reading: Reading) -> str:
    name = reading.first("system", "system_prompt") or "system"
    if isinstance(parts := reading.peek(name), list):
        reading.take(name)
        return encodable(as_turns([{"role": "system", "content": parts}], reading)[0].content)
    return reading.text(name) if name == "system" or isinstance(parts, str) else ""


def _text_or_turns(reading: Reading, name: str) -> str | list[Any]:
    given = reading.peek(name)
    if name == "chosen" and isinstance(given, str) and re.match(r'\s*\[?\s*{\s*"(role|from|content|value)"', given):
        given = from_json(given)
    if isinstance(given, bool) and name in ("chosen", "response", "query"):
        return ""
    if not isinstance(given, list | dict):
        return reading.text(name)
    reading.take(name)
    return given if isinstance(given, list) else [given]


def _prompt(reading: Reading) -> str | list[Any] | None:
    if not reading.record.keys() & set(PROMPTS):
        return None
    # A ready `prompt` beside an instruction is that instruction and its input, written out.
    prompt = _text_or_turns(reading, "prompt")
    prompt = prompt or "\n\n".join(filter(None, (reading.text("instruction"), reading.text("input"))))
    return prompt or _text_or_turns(reading, "query")


def _without_prompt(reading: Reading, answer: str) -> Plain:
    """Splits a `chosen` text that holds its own prompt. The prompt is the start that it shares with `rejected`."""
    if not isinstance(rejected := reading.peek("rejected"), str) or answer != reading.peek("chosen"):
        raise ValueError(f"an answer needs its prompt; this row has {listing(reading.written)}. Set `fields`")
    shared = answer[: shared_start(answer, rejected)]
    cut = max(shared.rfind(" "), shared.rfind("\n"), 0)
    if not cut:
        raise ValueError(f"`chosen` needs its prompt; this row has {listing(reading.written)}. Set `fields`")
    return Plain(answer[:cut], answer[cut:])


def _as_prompt(turns: list[Turn]) -> list[Turn]:
    return [dataclasses.replace(turn, weight=0.0) for turn in turns]


def _answering(reading: Reading, answer: str | list[Any]) -> list[Turn]:
    return [plain_turn("assistant", answer)] if isinstance(answer, str) else as_turns(answer, reading)


def _after_shared(reading: Reading, turns: list[Turn], rejected: str) -> list[Turn]:
    """Of a preferred conversation, the turns that the rejected one has too are the prompt."""
    chosen, other = (list_from_json(reading.peek(name)) for name in (rejected.replace("rejected", "chosen"), rejected))
    if not (isinstance(chosen, list) and isinstance(other, list) and len(chosen) == len(turns)):
        return turns
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], other, strict=False))))
    return _as_prompt(turns[:shared]) + turns[shared:]


def _conversation(reading: Reading, form: str) -> list[Turn]:
    turns = as_turns(reading.take(form) or [], reading)
    if isinstance(mask := reading.peek("mask"), str):  # NeMo names the roles that are no targets.
        roles = set(map(role_name, mask.split(",")))
        if "user" in roles and "assistant" not in roles:
            reading.take("mask")
    if form == "chosen_messages":
        return _after_shared(reading, turns, "rejected_messages")
    name = reading.first(*ANSWERS)
    if turns and turns[-1].role != "assistant" and name and is_answer(reading.peek(name)):
        return _as_prompt(turns) + _answering(reading, _text_or_turns(reading, name))
    return turns


def is_answer(given: Any) -> bool:
    first = given[0] if isinstance(given, list) else given
    if isinstance(first, dict):
        return role_name(first.get("from") or first.get("role")) in ("assistant", "function_call", "tool_call")
    return isinstance(given, str)


def _prompt_and_answer(reading: Reading, prompt: str | list[Any] | None, answer: str | list[Any]) -> list[Turn]:
    answered = _answering(reading, answer)
    if "chosen" in reading.used and answered and answered[0].role != "assistant":  # It holds the prompt too.
        if isinstance(prompt, str) and not any(prompt.strip() in turn.content for turn in answered):
            reading.used -= set(PROMPTS)
        return _after_shared(reading, answered, "rejected")
    if prompt is None:
        raise ValueError(f"an answer needs its prompt; this row has {listing(reading.written)}. Set `fields`")
    if not isinstance(prompt, str):
        return _as_prompt(as_turns(prompt, reading)) + answered
    return [*_history(reading), plain_turn("user", prompt), *answered]


def _history(reading: Reading) -> list[Turn]:
    """Earlier questions and answers in pairs. The answers are targets, as in LLaMA-Factory and ms-swift."""
    pairs = from_json(reading.peek("history"))
    if not isinstance(pairs, list):
        return []
    if all(isinstance(pair, list) and [type(side) for side in pair] == [str, str] for pair in pairs):
        reading.take("history")
        return [turn for asked, said in pairs for turn in (plain_turn("user", asked), plain_turn("assistant", said))]
    if all(isinstance(turn, dict) and role_name(turn.get("role")) in ("system", "user", "assistant") for turn in pairs):
        return as_turns(reading.take("history"), reading)
    return []


def _arguments(reading: Reading) -> Arguments:
    arguments: Arguments = {}
    if isinstance(given := from_json(reading.peek("chat_template_kwargs")), dict):
        reading.take("chat_template_kwargs")
        for name, value in given.items():
            if name not in RESERVED_ARGUMENTS and value is not None:
                arguments[name] = value
            elif not is_empty(value):
                reading.notes.add((Notice.ARGUMENTS, quoted(name)))
    if tools := list_from_json(reading.take("tools")):
        arguments["tools"] = [tools] if isinstance(tools, dict) else tools
    elif functions := _mappings(reading, "functions"):
        arguments["tools"] = [one if "function" in one else {"type": "function", "function": one} for one in functions]
    if documents := _mappings(reading, "documents"):
        arguments["documents"] = documents
    return arguments


def _mappings(reading: Reading, name: str) -> list[dict[str, Any]]:
    given = list_from_json(reading.peek(name))
    if not (isinstance(given, list) and all(isinstance(item, dict) for item in given)):
        return []
    reading.take(name)
    return given
