"""Prepared data in the terminal: counts, and rows as the model sees them."""

import itertools
import json
from collections.abc import Iterator

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nemo_distill.data.corpus import Corpus, Split
from nemo_distill.data.rows import NO_TARGET, Array, Kind
from nemo_distill.data.sequences import PackedRows
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import printable
from nemo_distill.report import pairs

_OPEN, _CLOSE = "[[", "]]"
_TARGET_STYLE = "green"
_CHARACTER_TOKENS = 3  # that may follow the first byte of a character


def show_data(corpus: Corpus, tokenizer: Tokenizer, show: int, as_json: bool) -> None:
    """Print the counts of both splits, the warnings and, unless `as_json`, the first `show` training rows."""
    splits = {"train": corpus.train, "validation": corpus.validation}
    console = Console(markup=False, highlight=False, emoji=False, stderr=as_json)
    if as_json:
        print(json.dumps({name: split.statistics for name, split in splits.items()}))
    else:
        console.print(_counts(splits), *([""] if corpus.warnings else []))
    for warning in corpus.warnings:
        _print(console, Text(printable(f"warning: {warning}"), "yellow"))
    if as_json or show <= 0:
        return
    console.print(Text.assemble("\nTargets stand in ", (f"{_OPEN}double brackets{_CLOSE}", _TARGET_STYLE), "."))
    if corpus.crossing:
        console.print(pairs.LEGEND)
    for source, row, length in itertools.islice(_rows_in_turn(corpus.train), show):
        for text in _row(source, row, length, tokenizer):
            _print(console, text)


def _print(console: Console, text: Text) -> None:
    """What the terminal cannot encode is escaped, not fatal."""
    text.plain = text.plain.encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(text, soft_wrap=True)


def _counts(splits: dict[str, Split]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for name in splits:
        table.add_column(name, justify="right")
    for key in splits["train"].statistics:
        table.add_row(key.replace("_", " "), *(f"{split.statistics[key]:,}" for split in splits.values()))
    table.add_row("sequences", *(f"{len(split):,}" for split in splits.values()))
    table.add_row("filled", *(f"{split.filled:.1%}" for split in splits.values()))
    return table


def _rows_in_turn(split: Split) -> Iterator[tuple[PackedRows, int, int]]:
    """(source, row, length as packed): each source's first row, then each one's second, and so on."""
    for turn in itertools.zip_longest(*(source.rows_in_order() for source in split.sources)):
        for source, found in zip(split.sources, turn, strict=True):
            if found:
                yield source, found[0], found[1]


def _row(source: PackedRows, row: int, length: int, tokenizer: Tokenizer) -> Iterator[Text]:
    """A heading, the row, and the teacher's view if that differs."""
    rows, kept = source.rows, min(length, source.seq_length)
    segment = source.segment(row, 0, kept)
    whole = len(rows.column("tokens", row))
    size = f"{kept:,} tokens" if kept == whole else f"the first {kept:,} of {whole:,} tokens"
    is_cut = length < whole and rows.describe(np.array([row]))["kind"][0] == Kind.WHOLE
    facts = [f"{size} (truncated)" if is_cut else size]
    if len(rows.column("unanswered", row)):
        facts = [f"a prompt alone, of {whole - 1:,} tokens"]
        segment.tokens, targets = segment.tokens[:-1], np.zeros(whole - 1, bool)
    elif segment.class_target is None:
        targets = np.append(False, segment.labels[:-1] != NO_TARGET)
        facts.append(f"{targets.sum():,} targets")
    else:
        targets = np.zeros(kept, bool)
        facts.append("no label" if np.isnan(segment.class_target[0]) else f"label {segment.class_target.tolist()}")
    if segment.channel:
        facts.append(f"channel {segment.channel}")
    if segment.teacher:
        facts.append(f"teacher {segment.teacher}")
    view = None if len(rows.column("unanswered", row)) else segment.crossed
    if view:
        facts.append(f"{np.count_nonzero(view.per_target['pair'] >= 0):,} paired")
    yield Text(printable(f"\n{rows.origin(row)}: {', '.join(facts)}"), "bold")
    if view and source.crossing:
        yield from pairs.under_both(segment, view, source.crossing)
        return
    yield _marked(segment.tokens, targets, tokenizer)
    if source.crossing:
        yield from pairs.prompt_of_teacher(rows.column("teacher_prompt", row), source.crossing)
    if len(tokens := rows.column("teacher_tokens", row)):
        yield Text("As the teacher sees it:", "bold")
        end = len(tokens) - (whole - kept)
        yield _marked(tokens[:end], rows.column("teacher_labels", row)[:end] != NO_TARGET, tokenizer)


def _marked(tokens: Array, targets: Array, tokenizer: Tokenizer) -> Text:
    """A stretch is decoded after the one before, as a token decoded alone may lose its space or its character."""

    def decoded(start: int, end: int) -> str:
        return str(tokenizer.pretrained.decode(tokens[start:end].tolist(), clean_up_tokenization_spaces=False))

    text, cuts = Text(), [0, 0, *(np.flatnonzero(np.diff(targets)) + 1).tolist(), len(tokens)]
    for before, start, end in zip(cuts, cuts[1:], cuts[2:], strict=False):
        around = decoded(before, end + _CHARACTER_TOKENS)
        stretch = printable(around[len(decoded(before, start)) : len(decoded(before, end))])
        text.append(*((f"{_OPEN}{stretch}{_CLOSE}", _TARGET_STYLE) if targets[end - 1] else (stretch,)))
    return text
