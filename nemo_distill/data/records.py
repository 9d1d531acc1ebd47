"""A file's rows under the names of the row fields, and the account of which columns were used."""

import collections
import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from nemo_distill.data.notes import Note, Notice, notes_of, quoted
from nemo_distill.errors import BadInput, listing
from nemo_distill.recipe.data import ROW_FIELDS

Record = dict[str, Any]

_BY_CHANCE = 8  # characters that a text may hold without repeating a column
_TARGETS = "loss|completion|assistant|response|answer|output|action|target|label|train|trainable|generation|supervised"
TARGET_MASK = re.compile(rf"(?:(?:is_)?(?:{_TARGETS})s?_(?:tokens?_)?)?masks?")
# What other trainers call the row fields, and what they keep beside them.
_OTHER_NAMES = {"query", "response", "conversation", "chosen_messages", "rejected_messages", "system_prompt"}
_OTHER_NAMES |= {"functions", "seq_start_id", "answer_start_idx", "length", "token_type_ids"}
_READ = ROW_FIELDS | _OTHER_NAMES
# Ways to say the same thing. Naming a column for one of them in `fields` chooses it over the others.
_PAIR = {"prompt", "completion", "instruction", "input", "output", "query"}
_CHATS = {"messages"}, {"conversations"}, {"conversation", "chosen_messages"}
_ALTERNATIVES = (
    ({"text"}, *_CHATS, _PAIR, {"input_ids"}, {"segments"}),
    ({"prompt"}, {"instruction", "input"}, {"query"}),
    ({"completion"}, {"output"}, {"response"}, {"chosen"}),
)


@functools.lru_cache(maxsize=1024)
def column_name(written: str) -> str:
    """Columns match whatever their case and the space around them; `Loss scale` is `loss_scale`."""
    return "_".join(str(written).lower().replace("-", " ").split())


def from_json(value: Any) -> Any:
    """The value that JSON text spells, as datasets often hold lists and mappings so. Anything else is returned."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value) if value.strip() else None
    return value


def list_from_json(value: Any) -> Any:
    """As `from_json`, and for each item of a list too: items that differ in shape are often stored as JSON text."""
    value = from_json(value)
    return [from_json(item) for item in value] if isinstance(value, list) else value


def is_empty(value: Any) -> bool:
    """Whether nothing is lost with a value. pandas writes NaN for what is missing."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    if isinstance(value, list | dict):
        return all(item in (None, "", [], {}) for item in (value.values() if isinstance(value, dict) else value))
    return value is None or value != value


def encodable(text: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds half a surrogate pair ({text[error.start]!r}); remove it") from None
    return text


@dataclasses.dataclass
class Reading:
    """A record that is being turned into a row. A column counts as unused unless it was taken."""

    record: Record
    """The values by row field."""
    written: list[Any]
    """The names of all columns, as the file spells them."""
    others: dict[str, Any]
    """The columns that hold no row field."""
    mapped: dict[str, str]
    ignored: Collection[str]
    notes: set[Note]
    used: set[str] = dataclasses.field(default_factory=set)
    contents: set[str] = dataclasses.field(default_factory=set)
    """The texts of its turns."""

    def peek(self, name: str) -> Any:
        return self.record.get(name)

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.record.get(name)

    def first(self, *names: str) -> str | None:
        """The first of some fields that holds something."""
        return next((name for name in names if name in self.record and not is_empty(self.record[name])), None)

    def text(self, name: str) -> str:
        if (value := self.take(name)) is None:
            return ""
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise ValueError(f"`{name}` must be text, not {str(value)[:60]}")
        return "" if value != value else encodable(str(value))

    def column(self, field: str) -> str:
        """The name of a field's column, for a message."""
        return quoted(self.mapped.get(field, field))

    def note_key(self, key: str, of: str = "") -> None:
        if column_name(key) not in self.ignored:
            self.notes.add((Notice.KEYS, quoted(key) + of))

    def note_unused(self, texts: list[str]) -> None:
        """A row field that only repeats some of the row's `texts`, or a field that was taken, has lost nothing."""
        if not self.others and self.used.issuperset(self.record):
            return
        unused = {name: value for name, value in self.record.items() if name not in self.used}
        for name, value in (*unused.items(), *self.others.items()):
            if not is_empty(value) and not (name in _READ and self._repeats(value, texts)):
                self.notes.add((Notice.COLUMNS, self.column(name) if name in unused else quoted(name or "(unnamed)")))

    def _repeats(self, value: Any, texts: list[str]) -> bool:
        if isinstance(value, str):
            part = value.strip()
            return part in self.contents or (len(part) > _BY_CHANCE and any(part in text for text in texts))
        return isinstance(value, list) and any(value == self.record.get(name) for name in self.used)


def _unmapped(fields: dict[str, str]) -> frozenset[str]:
    """The row fields that are read from the columns of their own names."""
    chosen = {field for field, column in fields.items() if column}
    decided = [ways for ways in _ALTERNATIVES if any(way & chosen for way in ways)]
    rivals = {name for ways in decided for way in ways if not way & chosen for name in way}
    return _READ - rivals - set(fields) - set(map(column_name, fields.values()))


def named(
    records: Iterable[tuple[int, Any]], origin: str, fields: dict[str, str], ignore: Iterable[str] = ()
) -> Iterator[tuple[int, Reading]]:
    """(line, reading) for each (line, row) of a file. `fields` and `ignore` are the source's."""
    mapped = {field: column_name(column) for field, column in fields.items() if column}
    ignored = set(map(column_name, ignore))
    unmapped = _unmapped(fields) - ignored
    accounted = unmapped | ignored | set(mapped.values()) | (fields.keys() - mapped.keys())
    for line, given in records:
        if isinstance(given, str):
            given = {"text": given}
        if not isinstance(given, dict):
            raise BadInput(f'{origin}:{line}: a row must be an object such as {{"text": "..."}}')
        columns = {column_name(name): value for name, value in given.items()}
        if len(columns) < len(given):
            for name, count in collections.Counter(map(column_name, given)).items():
                if count > 1 and (name in unmapped or name in mapped.values()):
                    raise BadInput(f"{origin}:{line}: the column {name!r} appears twice; rename one")
        record = {name: value for name, value in columns.items() if name in unmapped}
        for field, column in mapped.items():
            if column not in columns:
                raise BadInput(f"{origin}:{line}: `fields` names the column {column!r}; this row has {listing(given)}")
            record[field] = columns[column]
        others = {name: value for name, value in columns.items() if name not in accounted}
        record |= {name: others.pop(name) for name in list(others) if TARGET_MASK.fullmatch(name)}
        yield line, Reading(record, list(given), others, mapped, ignored, set(notes_of(given)))
