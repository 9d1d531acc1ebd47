"""What a recipe's data loses on its way to the model, in sentences that name the source, the count and the remedy."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nemo_distill.data.folders import EXTENSIONS, files_of
from nemo_distill.data.notes import Finding, Notice
from nemo_distill.data.packing import PIECE, Rules, fitted
from nemo_distill.data.rows import Array
from nemo_distill.data.sequences import PackedRows
from nemo_distill.data.sources import is_files, parts_of
from nemo_distill.data.store import Rows, Store
from nemo_distill.errors import listing
from nemo_distill.recipe.data import Data, Source

_BLOCK = 1 << 16  # rows at a time
_LEAST_PAIRED = 0.5


def about_rows(source: Source, rows: Rows, rules: Rules, is_sample: bool = False) -> list[str]:
    total = f"{len(rows) + rows.counts['without_targets']:,} {'sampled rows' if is_sample else 'rows'}"
    found = rows.findings | _overlong(rows, rules)
    said = [finding.sentence(notice, source.path, total) for notice, finding in found.items()]
    if (targets := rows.counts["given_targets"]) and (share := rows.counts["paired_targets"] / targets) < _LEAST_PAIRED:
        said.append(
            f"{source.path}: only {share:.1%} of the targets in {total} pair with the teacher's, and the others learn "
            "by cross-entropy alone; `nemo-distill data` shows where the tokenizers part. Take a teacher that splits "
            "this text more like the student, or train on its answers, from `nemo-distill generate`."
        )
    return said


def _beyond_window(name: str, rows: Rows, cut: Array, window: int, of: str = "rows") -> list[str]:
    finding = Finding(len(cut), rows.origin(cut[0]), [f"{window:,} tokens"]) if len(cut) else None
    return [finding.sentence(Notice.BEYOND_WINDOW, name, f"{len(rows):,} {of}")] if finding else []


def about_window(packings: list[PackedRows], window: int) -> Iterator[str]:
    """For each source, with its rows that are held out."""
    for key, source in {one.rows.key: one for one in packings}.items():
        cut = np.unique(np.concatenate([one.beyond_window for one in packings if one.rows.key == key]))
        yield from _beyond_window(source.name, source.rows, cut, window)


def about_window_of_sample(source: Source, rows: Store, rules: Rules, window: int) -> list[str]:
    """Nothing is packed yet, so each row's first sequence stands for it."""
    pieces = np.zeros(len(rows), PIECE)
    pieces["row"] = ids = np.arange(len(rows))
    pieces["length"] = np.minimum(rows.describe(ids)["length"], rules.seq_length)
    cut = ids[rows.cross_lengths(pieces) > window] if len(rows) else ids
    return _beyond_window(source.path, rows, cut, window, "sampled rows")


def _overlong(rows: Rows, rules: Rules) -> dict[Notice, Finding]:
    found: dict[Notice, Finding] = {}
    for start in range(0, len(rows) if rows.may_be_overlong and rules.overlong != "error" else 0, _BLOCK):
        ids = np.arange(start, min(start + _BLOCK, len(rows)))
        table, is_overlong = fitted(rows, ids, rules)
        for notice, has_targets in ((Notice.TRUNCATED, True), (Notice.OVERLONG, False)):
            if len(these := ids[is_overlong & ((table["targets"] > 0) == has_targets)]):
                first = Finding(0, rows.origin(these[0]), [f"data.seq_length={rules.seq_length}"])
                found.setdefault(notice, first).rows += len(these)
    return found


def _places(source: Source, split: str) -> dict[str, str]:
    """What a source reads: the names of its files or datasets, by what tells one from another."""
    if is_files(source):
        return {str(file.resolve()): str(file) for file in files_of(source, split).read}
    if Path(f"{source.path}.bin").is_file():
        return {str(Path(f"{source.path}.bin").resolve()): f"{source.path}.bin"}
    return {part.stamp: part.name for part in parts_of(source, split)}


def about_files(train: list[Source], data: Data) -> list[str]:
    """Files of a folder that are not read, and files that are trained on though they should not be."""
    validation = data.validation or []
    trained = [(source, _places(source, "train")) for source in train]
    held_out = {place for source in validation for place in _places(source, "validation")}
    read = held_out | {place for _, places in trained for place in places}
    sentences = []

    def say(source: Source, files: list[Path] | list[str], of: int, what: str, remedy: str) -> None:
        if files:
            count = f"{len(files):,} of {of:,} files {'is' if len(files) == 1 else 'are'}"
            names = listing((Path(file).name for file in files), 3)
            sentences.append(f"{source.path}: {count} {what}: {names}; {remedy}.")

    for source, places in trained:
        both = [name for place, name in places.items() if place in held_out]
        remedy = "validate on other files, or remove data.validation to have rows held out"
        say(source, both, len(places), "in data.validation too, so validation scores rows that were trained on", remedy)
    listed = [(source, files_of(source, "train")) for source in filter(is_files, train)]
    listed += [(source, files_of(source, "validation")) for source in filter(is_files, validation)]
    for source, files in listed:
        total = len(files.read) + len(files.other_splits) + len(files.unreadable) + len(files.metadata)
        unread = [file for file in files.other_splits if train and str(file.resolve()) not in read]
        say(source, unread, total, "left out as another split", "set the source's `split`, or list them as sources")
        remedy = f"convert what is data to one of {listing(EXTENSIONS, 9)}, or name the data files by a glob"
        say(source, files.unreadable, total, "not read, by extension", remedy)
        say(source, files.metadata, total, "left out as metadata", "if that is data, list it as a source")
        named = [file for file in files.held_out if str(file.resolve()) not in held_out]
        say(source, named, total, "trained on, though named as held out", "name the training files alone, by a glob")
    return sentences
