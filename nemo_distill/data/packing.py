"""Which pieces of which rows make each sequence.

Packing does not depend on the seed, which only orders the sequences. A teacher cache therefore serves every seed.
The result is a folder with `packing.json`, `pieces.bin` (`PIECE`s) and `ends.bin` (int64: each sequence's last piece).
"""

import bisect
import collections
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from nemo_distill.data.order import shuffled
from nemo_distill.data.rows import NO_TARGET, Array, Kind
from nemo_distill.data.store import Rows
from nemo_distill.errors import BadInput
from nemo_distill.shared import built_once
from nemo_distill.storage import digest, home, write_json

FORMAT = 1
# `follower` is the row whose first token this piece's last position predicts, or -1.
PIECE = np.dtype([("row", "<i8"), ("start", "<i4"), ("length", "<i4"), ("follower", "<i8")])
_BLOCK = 1 << 15  # rows at a time, which bounds the memory
_MOST_MISSES = 32  # A sample is full once this many rows did not fit.


@dataclasses.dataclass(frozen=True)
class Rules:
    seq_length: int
    pack: bool
    overlong: str
    flow: bool
    """Text runs on from one sequence into the next."""
    cross_documents: bool
    """In flowing text, a document's end predicts the next one's start."""


def fitted(rows: Rows, ids: Array, rules: Rules) -> tuple[Array, Array]:
    """The rows' descriptions once overlong ones are cut, and which were cut. A skipped row has no targets."""
    table = rows.describe(ids)
    overlong = (table["kind"] == Kind.WHOLE) & (table["length"] > rules.seq_length)
    for index in np.flatnonzero(overlong):
        if rules.overlong == "error":
            raise BadInput(
                f"{rows.origin(ids[index])}: the row has {table['length'][index]} tokens, and data.seq_length is "
                f"{rules.seq_length}; raise that, or set data.overlong to truncate or skip"
            )
        if rules.overlong == "skip":
            table["targets"][index] = 0
        elif len(labels := rows.column("labels", ids[index])):
            table["targets"][index] = np.count_nonzero(labels[1 : rules.seq_length] != NO_TARGET)
        elif not rows.counts["label"]:
            table["targets"][index] = rules.seq_length - 1
    table["length"][overlong] = rules.seq_length
    return table, overlong


def _usable_rows(rows: Rows, rules: Rules) -> Iterator[tuple[int, int, int]]:
    """(length, kind, row) of the rows that have a target, shuffled."""
    for start in range(0, len(rows), _BLOCK):
        ids = shuffled(np.arange(start, min(start + _BLOCK, len(rows))), len(rows), key=0)
        table, _ = fitted(rows, ids, rules)
        usable = table["targets"] > 0
        yield from zip(*(column[usable].tolist() for column in (table["length"], table["kind"], ids)), strict=True)


def sample_rows(rows: Rows, rules: Rules, tokens: int, most: int) -> Array:
    """At most `most` usable rows from all over the source, of at most `tokens` tokens, or else one longer row."""
    chosen: list[int] = []
    too_long: list[tuple[int, int, int]] = []
    left = tokens
    for length, kind, row in _usable_rows(rows, rules):
        if len(chosen) >= most or len(too_long) >= _MOST_MISSES:
            break
        if length <= left:
            chosen.append(row)
            left -= length
        else:
            too_long.append((length, kind, row))
    if too_long:
        _, kind, row = min(too_long)
        # The start of a book says more than a stray line.
        if not chosen or (left > 0.9 * tokens and kind != Kind.WHOLE):
            chosen = [row]
    return np.sort(np.array(chosen, np.int64))


def best_fit(lengths: list[int], capacity: int) -> list[list[int]]:
    """Indices grouped into bins: longest first, each into the fullest bin that has room."""
    bins: list[list[int]] = []
    room: list[tuple[int, int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(room, (lengths[index], 0))
        if place == len(room):
            free, number = capacity, len(bins)
            bins.append([])
        else:
            free, number = room.pop(place)
        bins[number].append(index)
        if free > lengths[index]:
            bisect.insort(room, (free - lengths[index], number))
    return [sorted(members) for members in bins]


def _cut(ids: Array, lengths: Array, offsets: Array, size: int) -> Array:
    """Rows cut wherever `offset + position` is a multiple of `size`."""
    counts = (offsets + lengths - 1) // size + 1
    owner = np.repeat(np.arange(len(ids)), counts)
    window = np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts)
    pieces = np.empty(len(owner), PIECE)
    pieces["row"], pieces["follower"] = ids[owner], -1
    pieces["start"] = np.maximum(window * size - offsets[owner], 0)
    pieces["length"] = np.minimum((window + 1) * size - offsets[owner], lengths[owner]) - pieces["start"]
    return pieces


class _Packer:
    def __init__(self, rules: Rules, pieces: IO[bytes], ends: IO[bytes]) -> None:
        self._rules, self._pieces, self._ends = rules, pieces, ends
        self._written = 0
        self._flowed = 0
        self._held = np.empty(0, PIECE)  # The last flowing piece waits to learn its follower.
        self.counts: collections.Counter[str] = collections.Counter()

    def _write(self, pieces: Array, ends: Array) -> None:
        self._pieces.write(pieces.tobytes())
        self._ends.write((self._written + ends).astype("<i8").tobytes())
        self._written += len(pieces)
        self.counts["sequences"] += len(ends)

    def flow(self, ids: Array, lengths: Array) -> None:
        size = self._rules.seq_length
        offsets = (self._flowed + self._held["length"].sum() + np.cumsum(lengths) - lengths) % size
        pieces = np.concatenate([self._held, _cut(ids, lengths, offsets, size)])
        if self._rules.cross_documents:
            crossing = np.flatnonzero(np.diff(pieces["row"]))
            pieces["follower"][crossing] = pieces["row"][crossing + 1]
            self.counts["target_tokens"] += len(crossing)
        pieces, self._held = pieces[:-1], pieces[-1:]
        filled = self._flowed + np.cumsum(pieces["length"], dtype=np.int64)
        self._flowed += int(pieces["length"].sum())
        self._write(pieces, np.flatnonzero(filled % size == 0) + 1)

    def end_flow(self) -> None:
        self._write(self._held, np.ones(len(self._held), np.int64))

    def place(self, ids: Array, lengths: Array) -> None:
        pieces = _cut(ids, lengths, np.zeros_like(lengths), self._rules.seq_length)
        pieces = pieces[(pieces["start"] == 0) | (pieces["length"] > 1)]  # A row's last token alone predicts nothing.
        if not self._rules.pack:
            self._write(pieces, np.arange(len(pieces)) + 1)
        elif bins := best_fit(pieces["length"].tolist(), self._rules.seq_length):
            self._write(pieces[np.concatenate(bins)], np.cumsum([len(members) for members in bins]))


def _blocks(rows: Rows, only: Array | None, without: Array) -> Iterator[Array]:
    for start in range(0, len(rows if only is None else only), _BLOCK):
        ids = np.arange(start, min(start + _BLOCK, len(rows))) if only is None else only[start : start + _BLOCK]
        yield ids[~np.isin(ids, without)]


def _write(folder: Path, rows: Rows, rules: Rules, only: Array | None, without: Array, most_tokens: int | None) -> None:
    with (folder / "pieces.bin").open("wb") as pieces, (folder / "ends.bin").open("wb") as ends:
        packer = _Packer(rules, pieces, ends)
        for flowing in (True, False):
            for ids in _blocks(rows, only, without):
                table, cut = fitted(rows, ids, rules)
                is_lone_text = len(ids) == 1 and table["kind"][0] != Kind.WHOLE
                if most_tokens and is_lone_text and table["length"][0] > most_tokens:
                    table["length"], table["targets"], cut[0] = most_tokens, most_tokens - 1, True
                here = ((table["kind"] == Kind.TEXT) & rules.flow) == flowing
                kept = here & (table["targets"] > 0)
                packer.counts.update(
                    rows=int(kept.sum()),
                    tokens=int(table["length"][kept].sum()),
                    target_tokens=int(table["targets"][kept].sum()),
                    truncated_rows=int((cut & kept).sum()),
                    skipped_rows=int((here & ~kept).sum()),
                )
                if kept.any():
                    (packer.flow if flowing else packer.place)(ids[kept], table["length"][kept].astype(np.int64))
            if flowing:
                packer.end_flow()
    record = {"format": FORMAT, "seq_length": rules.seq_length, "most_tokens": most_tokens, "counts": packer.counts}
    write_json(folder / "packing.json", record)


def packed(
    rows: Rows, rules: Rules, only: Array | None = None, without: Array | None = None, most_tokens: int | None = None
) -> Path:
    """The folder that packs all rows, or `only` some, or all `without` some. A lone text is cut to `most_tokens`."""
    left_out = np.empty(0, np.int64) if without is None else without
    choice = (None if only is None else only.tolist(), left_out.tolist(), most_tokens)
    folder = home() / "data" / digest("packing", FORMAT, rows.key, dataclasses.asdict(rules), choice)
    return built_once(folder, lambda draft: _write(draft, rows, rules, only, left_out, most_tokens))
