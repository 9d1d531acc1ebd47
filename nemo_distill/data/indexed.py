"""Megatron's `.bin`/`.idx` pairs, mapped in place. A document is a row.

Megatron's own reader would import all of `megatron.core`, which `data` and `check` must not wait for.
"""

import collections
import struct
from pathlib import Path
from typing import Any

import numpy as np

from nemo_distill.data.notes import Finding, Notice
from nemo_distill.data.rows import COLUMNS, Array, Kind, token_ids
from nemo_distill.data.sources import stamp_of
from nemo_distill.data.store import ROW, map_array
from nemo_distill.errors import BadInput
from nemo_distill.storage import digest, digest_files, home, remembered, write_file

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of the ids, sequences, document boundaries
_ID_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 1 << 22


class IndexedRows:
    may_be_overlong = False

    def __init__(self, prefix: Path, key: str = "") -> None:
        self._prefix, self.key = prefix, key
        self.files = data, index = Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        for file in self.files:
            if not file.is_file():
                raise BadInput(f"{file} does not exist; a Megatron dataset needs its .bin and its .idx side by side")
        raw = map_array(index, "u1")
        try:
            magic, version, code, sequences, boundaries = _HEADER.unpack(raw[: _HEADER.size].tobytes())
            if (magic, version) != (b"MMIDIDX\0\0", 1) or not sequences:
                raise ValueError("not an index of version 1, or an empty one")
            lengths = np.frombuffer(raw, "<i4", sequences, _HEADER.size)
            self._pointers = np.frombuffer(raw, "<i8", sequences, _HEADER.size + 4 * sequences)
            self._documents = np.frombuffer(raw, "<i8", boundaries, _HEADER.size + 12 * sequences)
            self._tokens = map_array(data, _ID_TYPES[code])
            if self._pointers[-1] // self._tokens.itemsize + lengths[-1] != len(self._tokens):
                raise ValueError("their sizes differ")
        except (struct.error, ValueError, KeyError) as error:
            raise BadInput(
                f"{index} and {data.name} are not a whole Megatron dataset ({error}); copy them again"
            ) from None
        if boundaries < 2 or self._documents[-1] != sequences:  # Written without documents: a sequence is one.
            self._documents = np.arange(sequences + 1)
        self.channels: list[str] = []
        self.findings: dict[Notice, Finding] = {}
        self.counts = collections.Counter(tokens=len(self), tokens_in_all=len(self._tokens))

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedRows, (self._prefix, self.key)

    def __len__(self) -> int:
        return len(self._documents) - 1

    def _starts(self, rows: Array) -> Array:
        first = self._documents[rows]
        starts = self._pointers[np.minimum(first, len(self._pointers) - 1)] // self._tokens.itemsize
        return np.where(first < len(self._pointers), starts, len(self._tokens))

    def describe(self, rows: Array) -> Array:
        table: Array = np.zeros(len(rows), ROW)
        table["length"] = self._starts(rows + 1) - self._starts(rows)
        table["targets"], table["kind"], table["channel"] = np.maximum(table["length"] - 1, 0), Kind.TEXT, -1
        return table

    def column(self, name: str, row: int) -> Array:
        if name != "tokens":
            return np.empty(0, COLUMNS[name])
        start, end = self._starts(np.array([row, row + 1]))
        return self._tokens[start:end]

    def origin(self, row: int) -> str:
        return f"{self.files[0]}, document {row}"

    def require_ids_below(self, vocab_size: int, most: int | None = None) -> None:
        for start in range(0, min(len(self._tokens), most or len(self._tokens)), _BLOCK):
            try:
                token_ids(self._tokens[start : start + _BLOCK], self.files[0].name, vocab_size)
            except ValueError as error:
                raise BadInput(f"{self.files[0]}: {error}") from None


def _note(rows: IndexedRows, vocab_size: int) -> Path:
    return home() / "data" / "notes" / digest(stamp_of(rows.files), vocab_size)


def is_verified(rows: IndexedRows, vocab_size: int) -> bool:
    return bool(remembered(_note(rows, vocab_size)))


def verified(prefix: Path, vocab_size: int) -> IndexedRows:
    """The pair's rows. Its ids are checked the first time that it is used with a vocabulary."""
    rows = IndexedRows(prefix)
    if not is_verified(rows, vocab_size):
        rows.require_ids_below(vocab_size)
        write_file(_note(rows, vocab_size), digest_files(rows.files))
    rows.key = _note(rows, vocab_size).read_text()
    return rows
