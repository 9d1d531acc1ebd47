"""Tokenised rows on disk: written once, named for their content, and memory-mapped.

A store is a folder with `store.json`, `rows.bin` (one `ROW` a row), and for each column that any row has,
`<column>.bin` (the values) and `<column>.ends` (int64: where each row's values end).
"""

import collections
import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
import xxhash

from nemo_distill.data.crossing.pairs import Flag
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.notes import Finding, NoteCounts, Notice, findings
from nemo_distill.data.records import named
from nemo_distill.data.rows import COLUMNS, Array, Row
from nemo_distill.data.sources import Part, megatron_prefixes, parts_of
from nemo_distill.data.text_files import Records
from nemo_distill.data.wording import require_forms
from nemo_distill.errors import BadInput
from nemo_distill.recipe.data import Source
from nemo_distill.shared import built_once, is_whole
from nemo_distill.storage import digest, home, read_versioned, remembered, write_file, write_json

FORMAT = 1
# Raised when the same files are read otherwise. Stores are then made again; what rests on their content stays valid.
READER = 2
MAX_CHANNELS = 1000
ROW = np.dtype(
    [
        *[("length", "<i4"), ("targets", "<i4"), ("kind", "u1")],
        *[("channel", "<i4"), ("context", "<u8")],  # -1 and 0 for none
        *[("part", "<i4"), ("line", "<i8")],
    ]
)
PAIRING = ("tokens_in_all", "cross_tokens_in_all", "given_targets", "paired_targets")
Report = Callable[[str, int], None]


class Rows(Protocol):
    """Rows that can be packed: a store, or Megatron's indexed files."""

    key: str
    channels: list[str]
    counts: collections.Counter[str]
    """Rows that have each column; also `tokens_in_all`, `without_targets` (not stored), `unlabelled`, and
    the tokens of the `longest_prompt`. Under two tokenizers, the `PAIRING` counts too."""
    findings: dict[Notice, Finding]
    may_be_overlong: bool
    """Whether a row can be of a kind that is never split."""

    def __len__(self) -> int: ...
    def describe(self, rows: Array) -> Array: ...
    def column(self, name: str, row: int) -> Array: ...
    def origin(self, row: int) -> str: ...


def map_array(path: Path, dtype: Any) -> Array:
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)


class Store:
    may_be_overlong = True

    def __init__(self, folder: Path, part_names: list[str]) -> None:
        self._folder, self._part_names = folder, part_names
        record = read_versioned(folder / "store.json", FORMAT)
        self.key: str = record["content"]
        self.channels: list[str] = record["channels"]
        self.counts: collections.Counter[str] = collections.Counter(record["counts"])
        self.findings = findings(record.get("notes", {}), part_names)
        self.end_tokens = collections.Counter({int(token): count for token, count in record.get("ends", {}).items()})
        self._table = map_array(folder / "rows.bin", ROW)
        self._columns = {
            name: (map_array(folder / f"{name}.bin", dtype), map_array(folder / f"{name}.ends", "<i8"))
            for name, dtype in COLUMNS.items()
            if self.counts[name]
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._folder, self._part_names)

    def __len__(self) -> int:
        return len(self._table)

    def describe(self, rows: Array) -> Array:
        return self._table[rows]

    def column(self, name: str, row: int) -> Array:
        if name not in self._columns:
            return np.empty(0, COLUMNS[name])
        values, ends = self._columns[name]
        return values[ends[row - 1] if row else 0 : ends[row]]

    def cross_lengths(self, pieces: Array) -> Array:
        """How many of the teacher's own tokens belong to each piece of a row."""
        (anchors, ends), (_, other_ends), rows = self._columns["anchors"], self._columns["cross_tokens"], pieces["row"]
        starts = np.where(rows, ends[rows - 1], 0) + pieces["start"]
        stops, whole = starts + pieces["length"], other_ends[rows] - np.where(rows, other_ends[rows - 1], 0)
        last = np.where(stops < ends[rows], anchors[np.minimum(stops, len(anchors) - 1)], whole)
        return np.asarray(last - np.where(pieces["start"], anchors[starts], 0))

    def origin(self, row: int) -> str:
        return f"{self._part_names[self._table[row]['part']]}:{self._table[row]['line']}"


class _Writer:
    def __init__(self, folder: Path, files: contextlib.ExitStack) -> None:
        self._open: Callable[[str], IO[bytes]] = lambda name: files.enter_context((folder / name).open("wb"))
        self._table = self._open("rows.bin")
        self._columns: dict[str, tuple[IO[bytes], IO[bytes]]] = {}
        self._ends: collections.Counter[str] = collections.Counter()
        self.counts: collections.Counter[str] = collections.Counter()
        self.channels: dict[str, int] = {}
        self.content = xxhash.xxh3_128()
        self.notes = NoteCounts()
        self.end_tokens: collections.Counter[int] = collections.Counter()

    def add(self, row: Row, part: int, line: int) -> None:
        self.notes.add(row.notes, part, line)
        self.end_tokens.update(row.ends)
        if not (targets := row.target_count):
            self.counts["without_targets"] += 1
            return
        for name in row.columns.keys() - self._columns.keys():
            self._columns[name] = self._open(f"{name}.bin"), self._open(f"{name}.ends")
            self._columns[name][1].seek(8 * self.counts["tokens"])  # Earlier rows end at 0.
        for name, (values, ends) in sorted(self._columns.items()):
            if name in row.columns:
                raw = row.columns[name].astype(COLUMNS[name], copy=False).tobytes()
                values.write(raw)
                self.content.update(f"{name}{len(raw)}".encode() + raw)
                self._ends[name] += len(row.columns[name])
                self.counts[name] += 1
            ends.write(self._ends[name].to_bytes(8, "little"))
        length = len(row.columns["tokens"])
        self.counts["tokens_in_all"] += length
        if "prompt" in row.columns:
            longest = len(row.columns.get("teacher_prompt", row.columns["prompt"]))
            self.counts["longest_prompt"] = max(self.counts["longest_prompt"], longest)
        if "pair_flags" in row.columns and "unanswered" not in row.columns:
            self.counts["paired_targets"] += int(np.count_nonzero(row.columns["pair_flags"][1:] & Flag.PAIRED))
            self.counts["given_targets"] += targets
        if "cross_tokens" in row.columns:
            self.counts["cross_tokens_in_all"] += len(row.columns["cross_tokens"])
        self.counts["unlabelled"] += "label" in row.columns and bool(np.isnan(row.columns["label"][0]))
        channel = self.channels.setdefault(row.channel, len(self.channels)) if row.channel else -1
        context = xxhash.xxh3_64_intdigest(row.context_id.encode(errors="replace")) | 1 if row.context_id else 0
        self.content.update(f"{row.kind:d} {row.channel!r} {context}".encode())
        self._table.write(np.array((length, targets, row.kind, channel, context, part, line), ROW).tobytes())


def _needs_own_teacher(source: Source, maker: RowMaker) -> bool:
    return bool(maker.teachers) and not source.teacher


def write(folder: Path, parts: Iterable[tuple[str, Records]], source: Source, maker: RowMaker, report: Report) -> None:
    """Fill a folder with the rows of some parts, each given by its name and its records."""
    with contextlib.ExitStack() as files:
        writer = _Writer(folder, files)
        for number, (name, records) in enumerate(parts):
            for count, (line, row) in enumerate(maker.rows(named(records, name, source.fields, source.ignore), name)):
                if _needs_own_teacher(source, maker) and row.target_count and "teacher" not in row.columns:
                    raise BadInput(
                        f"{name}:{line}: the row names no teacher; give it a `teacher`, or give one to its source, as "
                        f"in {{path: ..., teacher: {maker.teachers[0]}}}"
                    )
                writer.add(row, number, line)
                if len(writer.channels) > MAX_CHANNELS:
                    raise BadInput(
                        f"{name}:{line}: a source may have {MAX_CHANNELS:,} channels at most; if the column means "
                        'something else, leave it out with fields: {channel: ""}'
                    )
                if count % 256 == 0:
                    report(name, writer.counts["tokens_in_all"])
    record = {"format": FORMAT, "content": writer.content.hexdigest(), "channels": list(writer.channels)}
    record |= {"counts": writer.counts, "notes": writer.notes.kinds, "ends": writer.end_tokens}
    write_json(folder / "store.json", record)


def _first_settings(source: Source, maker: RowMaker) -> tuple[object, ...]:
    return source.fields, source.documents, maker.tokenizer.fingerprint, maker.task, maker.num_labels


def _key(names: list[str], source: Source, maker: RowMaker) -> str:
    settings = maker.settings | ({"rows name their teachers": True} if _needs_own_teacher(source, maker) else {})
    return digest(FORMAT, READER, names, _first_settings(source, maker), source.ignore, source.quotes, settings)


def of_first_reader(source: Source, maker: RowMaker) -> Path:
    """Where the first release stored a training source."""
    names = [] if megatron_prefixes(source, "train") else [part.fingerprint() for part in parts_of(source, "train")]
    return home() / "data" / digest(FORMAT, names, _first_settings(source, maker))


def _note(parts: list[Part], source: Source, maker: RowMaker) -> Path:
    """The file that names the store of these very files, so that it is found without reading them."""
    return home() / "data" / "notes" / _key([part.stamp for part in parts], source, maker)


def known(parts: list[Part], source: Source, maker: RowMaker) -> Store | None:
    """The store that an earlier run made of a source's parts, unless they were touched since."""
    if (name := remembered(_note(parts, source, maker))) and is_whole(folder := home() / "data" / name):
        return Store(folder, [part.name for part in parts])
    return None


def tokenised(source: Source, default_split: str, maker: RowMaker, report: Report) -> Store:
    """A source's store, made now unless an earlier run made it."""
    parts = parts_of(source, default_split)
    if (found := known(parts, source, maker)) is not None:
        return found

    def build(draft: Path) -> None:
        # Reading is many times faster than tokenising, so a broken last line is found before that starts.
        for part in parts:
            report(part.name, 0)
            require_forms(named(part.read(), part.name, source.fields, source.ignore), part.name)
        write(draft, ((part.name, part.read()) for part in parts), source, maker, report)

    folder = built_once(home() / "data" / _key([part.fingerprint() for part in parts], source, maker), build)
    write_file(_note(parts, source, maker), folder.name)
    return Store(folder, [part.name for part in parts])
