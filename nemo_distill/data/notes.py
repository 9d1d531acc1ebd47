"""What was noticed in rows that did not reach the tokens whole, counted by kind and put into words."""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

from nemo_distill.errors import listing

_MOST_NAMES = 200


class Notice(enum.Enum):
    """Each value ends a sentence that starts with a count of rows. A store keeps the names."""

    COLUMNS = (
        "{has} columns that are not used: {names}{first}; name a column in the source's `fields` to use it, or in its "
        "`ignore` to leave it out"
    )
    KEYS = "{has} keys of turns that are not used: {names}{first}; rename a key, or name it in the source's `ignore`"
    REPEATED = "{has} a key twice, and only its last value is read: {names}{first}; keep one"
    NO_CONTENT = "{has} a turn with no `content`, which is read as empty{first}; put the turn's text under that key"
    DROPPED = (
        "{has} parts that the chat template drops or shortens: {names}{first}; set data.chat_template to one that "
        "writes them"
    )
    REASONING = "{has} reasoning that the chat template drops{first}; to train on it, set data.reasoning: keep"
    HIDDEN_FROM_TEACHER = (
        "{has} parts that the teacher does not get to read: {names}{first}; if its chat template drops them, set "
        "teacher.chat_template to one that writes them"
    )
    NO_ANSWER = "{has} a turn with reasoning but no answer, which is not trained{first}; finish the turn, or remove it"
    RESULTS_TRAINED = (
        "{has} tool results that the chat template writes inside an answer, so they are trained{first}; set "
        "data.chat_template to one that gives them a turn"
    )
    ARGUMENTS = (
        "{has} chat_template_kwargs that the chat template does not read: {names}{first}; remove them, or set "
        "data.chat_template"
    )
    NO_END = (
        "{has} an answer with no end token, so stopping is not trained{first}; set data.chat_template to one that ends "
        "a turn with a special token"
    )
    SPECIAL = (
        "{has} text that is read as special tokens: {names}{first}; set data.special_tokens to `text` to keep it text, "
        "or to `tokens` if that is meant"
    )
    UNKNOWN = "{has} text that the tokenizer turns into {names}{first}; remove it, or set `tokenizer`"
    SHIFTED = "{has} `labels` that seem shifted by one already{first}; line them up with `input_ids`"
    BARE_QUOTES = (
        "{has} a quote that is read as text, as it encloses no cell of its line{first}; set the source's `quotes` to "
        "false if all quotes are text, or to true if cells span lines"
    )
    ABOVE_HEADER = (
        "{is} under a header at {names}, and the lines above that are not read, though they have all its cells{first}; "
        "if the true header stands higher, name its columns in the source's `fields`"
    )
    UNWANTED = (
        "{is} skipped, as a false {names} marks an answer to avoid{first}; if the column means something else, name it "
        "in the source's `ignore`"
    )
    NO_TARGET = "{is} skipped for want of an answer or text to learn{first}; check the rows, and the source's `fields`"
    TRUNCATED = "{is} truncated to {names}{first}; raise that, or set data.overlong: skip"
    OVERLONG = "{is} skipped as too long for {names}{first}; raise that"
    BEYOND_WINDOW = (
        "{is} longer for the teacher than its window of {names}{first}, and only the start pairs; the other targets "
        "learn by cross-entropy. Lower data.seq_length, or shorten the rows"
    )


Note = tuple[Notice, str]
"""What was noticed in a row, and the name of the part, if there is one."""


class Noted(dict[str, Any]):
    """A mapping from a file, with what its reader noticed."""

    def __init__(self, pairs: Iterable[tuple[str, Any]], notes: Iterable[Note]) -> None:
        super().__init__(pairs)
        self.notes = frozenset(notes)


def notes_of(given: Any) -> frozenset[Note]:
    return given.notes if isinstance(given, Noted) else frozenset()


@dataclasses.dataclass
class Finding:
    """The rows of a source in which one kind of thing was noticed."""

    rows: int
    first: str
    names: list[str]

    def sentence(self, notice: Notice, source: str, total: str) -> str:
        verbs = {"is": "is", "has": "has"} if self.rows == 1 else {"is": "are", "has": "have"}
        rest = notice.value.format(names=listing(self.names, 12), first=f" (first at {self.first})", **verbs)
        return f"{source}: {self.rows:,} of {total} {rest}."


class NoteCounts:
    """Counts notes as a store keeps them: by kind, with the first row's part and line."""

    def __init__(self) -> None:
        self.kinds: dict[str, dict[str, Any]] = {}

    def add(self, notes: set[Note], part: int, line: int) -> None:
        for notice, name in sorted(notes, key=lambda note: (note[0].name, note[1])):
            kind = self.kinds.setdefault(notice.name, {"rows": 0, "part": part, "line": line, "names": []})
            if name and name not in kind["names"] and len(kind["names"]) < _MOST_NAMES:
                kind["names"].append(name)
        for notice in {notice for notice, _ in notes}:
            self.kinds[notice.name]["rows"] += 1


def findings(kinds: dict[str, dict[str, Any]], part_names: list[str]) -> dict[Notice, Finding]:
    return {
        notice: Finding(kind["rows"], f"{part_names[kind['part']]}:{kind['line']}", kind["names"])
        for notice in Notice
        if (kind := kinds.get(notice.name))
    }


def quoted(name: object) -> str:
    """A name from a file, short and with no character that could steer a terminal."""
    return f"`{repr(str(name)[:40])[1:-1]}`"
