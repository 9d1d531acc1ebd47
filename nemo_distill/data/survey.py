"""What a recipe's data holds, in seconds: exact where that is cheap, and else estimated from a sample."""

import dataclasses
import math
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from nemo_distill.data import indexed, store, warnings
from nemo_distill.data.corpus import HELD_OUT, Corpus, megatron_pairs, prepare_corpus, sequence_shares, training_rules
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.order import shuffled
from nemo_distill.data.packing import Rules, fitted
from nemo_distill.data.rows import COLUMNS
from nemo_distill.data.sources import Part, parts_of
from nemo_distill.recipe.data import Data, Source

SMALL_BYTES, _TINY_BYTES = 8 << 20, 1 << 19
_SAMPLE_ROWS = 300
_SAMPLE_CHARACTERS = 1 << 20
_MEASURED_ROWS = 4096  # of rows that are tokenised already
_IDS_A_BYTE = 64  # Checking a Megatron file's ids is at least this much faster than tokenising.


@dataclasses.dataclass
class SourceFacts:
    """None stands for unknown, as for a dataset that is still on the hub."""

    name: str
    tokens: int | None = None
    sequences: int | None = None
    share: float | None = None
    """Of the training sequences."""


@dataclasses.dataclass
class Survey:
    exact: bool
    sources: list[SourceFacts]
    """Those of training."""
    target_tokens: int | None
    """Of training and validation together."""
    sequences: int | None
    """Of training."""
    columns: Counter[str]
    """How many of the training rows seen have each column of the store (all have `tokens`), or are `unlabelled`;
    and, under two tokenizers, their `store.PAIRING` counts."""
    validation_columns: Counter[str]
    corpus: Corpus | None
    warnings: list[str] = dataclasses.field(default_factory=list)
    """As the corpus's. Of a source that is not tokenised yet, they count the rows of a sample."""
    validation_sequences: int | None = None
    bytes_to_store: int = 0
    """What tokenising has yet to write, for the sources whose size is known."""

    @classmethod
    def unknown(cls) -> "Survey":
        return cls(False, [], None, None, Counter(), Counter(), None)

    @property
    def sequence_tokens(self) -> float | None:
        """The mean length of the sequences that training meets."""
        means = [
            one.share and one.tokens and one.sequences and one.share * one.tokens / one.sequences
            for one in self.sources
        ]
        return sum(filter(None, means)) or None


@dataclasses.dataclass
class _Size:
    tokens: float
    targets: float
    sequences: float
    stored: float = 0
    """Bytes, if it is yet to be tokenised."""


@dataclasses.dataclass
class _Found:
    """A source, or one Megatron pair of it, with its rows if they need no tokenising."""

    source: Source
    parts: list[Part]
    rows: store.Rows | None
    work: float
    """What preparing it would take, in bytes of text to tokenise."""


def _columns(sources: Iterable[Counter[str]]) -> Counter[str]:
    totals = sum(sources, Counter[str]())
    pairing = store.PAIRING if totals["cross_tokens"] else ()
    return Counter({name: totals[name] for name in (*COLUMNS, "unlabelled", *pairing) if totals[name]})


def survey_of(corpus: Corpus) -> Survey:
    train, validation = corpus.train, corpus.validation
    return Survey(
        exact=True,
        sources=[
            SourceFacts(source.name, source.counts["tokens"], len(source), float(share / sum(corpus.shares)))
            for source, share in zip(train.sources, corpus.shares, strict=True)
        ],
        target_tokens=train.statistics["target_tokens"] + validation.statistics["target_tokens"],
        sequences=len(train),
        columns=_columns([source.rows.counts for source in train.sources]),
        validation_columns=_columns([source.rows.counts for source in validation.sources]),
        corpus=corpus,
        warnings=corpus.warnings,
        validation_sequences=len(validation),
    )


def survey(data: Data, maker: RowMaker, in_haste: bool = False) -> Survey:
    """Prepares the corpus if little is left to tokenise. Raises `BadInput` for what is wrong in the rows it reads.

    `in_haste`, that must be very little, and a dataset on the hub is not asked for a sample.
    """
    train, validation = _find(data.train, "train", maker), _find(data.validation or [], "validation", maker)
    if (work := sum(found.work for found in train + validation)) <= (_TINY_BYTES if in_haste else SMALL_BYTES):
        return survey_of(prepare_corpus(data, maker, _silent))
    if in_haste and math.isinf(work):
        return Survey.unknown()
    rules, said = training_rules(data, maker), list[str]()
    trained = [_measure(found, maker, rules, said) for found in train]
    validated = [_measure(found, maker, rules, said) for found in validation]
    whole, own = _total([size for size, _ in trained]), _total([size for size, _ in validated])
    kept = 1.0 if validation else 1 - min(HELD_OUT, data.validation_tokens / whole.tokens if whole else 0)
    facts = [
        SourceFacts(found.source.path, math.ceil(size.tokens * kept), math.ceil(size.sequences * kept))
        if size
        else SourceFacts(found.source.path)
        for found, (size, _) in zip(train, trained, strict=True)
    ]
    columns, validation_columns = (_columns(seen for _, seen in split) for split in (trained, validated or trained))
    said += warnings.about_files(data.train, data)
    result = Survey(False, facts, None, None, columns, validation_columns, None, list(dict.fromkeys(said)))
    result.bytes_to_store = round(sum(size.stored for size, _ in trained + validated if size))
    if not whole:
        return result
    result.validation_sequences = (
        math.ceil(own.sequences if validation and own else whole.sequences * (1 - kept)) or None
    )
    counts = [(found.source, fact.tokens or 0, fact.sequences or 0) for found, fact in zip(train, facts, strict=True)]
    shares = sequence_shares(counts)
    for fact, share in zip(facts, shares, strict=True):
        fact.share = float(share / sum(shares))
    result.sequences = sum(sequences for _, _, sequences in counts)
    if own:
        result.target_tokens = round(whole.targets + own.targets * min(1, data.validation_tokens / (own.tokens or 1)))
    return result


def _silent(name: str, tokens: int) -> None:
    """A survey is too short for a progress bar."""


def _total(sizes: list[_Size | None]) -> _Size | None:
    known = [size for size in sizes if size]
    if len(known) < len(sizes):
        return None
    return _Size(*(sum(getattr(size, field.name) for size in known) for field in dataclasses.fields(_Size)))


def _find(sources: list[Source], split: str, maker: RowMaker) -> list[_Found]:
    found = []
    for source in sources:
        prefixes = megatron_pairs(source, split, maker)
        for pair in map(indexed.IndexedRows, prefixes):
            ids = 0 if indexed.is_verified(pair, maker.tokenizer.size) else pair.counts["tokens_in_all"]
            found.append(_Found(source, [], pair, ids / _IDS_A_BYTE))
        if not prefixes:
            parts = parts_of(source, split, sample=True)
            rows = store.known(parts, source, maker)
            size = sum(math.inf if part.size is None else part.size for part in parts)
            found.append(_Found(source, parts, rows, size if rows is None else 0))
    return found


def _measure(found: _Found, maker: RowMaker, rules: Rules, said: list[str]) -> tuple[_Size | None, Counter[str]]:
    """The size of a source, and the counts of the rows that were seen. Its warnings are added to `said`."""
    if isinstance(found.rows, indexed.IndexedRows):
        found.rows.require_ids_below(maker.tokenizer.size, most=1)  # The first block.
    if found.rows is not None:
        said += warnings.about_rows(found.source, found.rows, rules)
        return _size(found.rows, rules, 1.0), found.rows.counts
    sample, share = _first_records(found.parts)
    with tempfile.TemporaryDirectory() as folder:
        store.write(Path(folder), sample.items(), found.source, maker, _silent)
        rows = store.Store(Path(folder), list(sample))
        if size := _size(rows, rules, share or 1.0):
            size.stored = sum(file.stat().st_size for file in Path(folder).iterdir()) / (share or 1.0)
        said += warnings.about_rows(found.source, rows, rules, is_sample=share != 1)
        if maker.crossing:
            said += warnings.about_window_of_sample(found.source, rows, rules, maker.crossing.window)
    return size if share else None, rows.counts


def _first_records(parts: list[Part]) -> tuple[dict[str, list[tuple[int, Any]]], float | None]:
    """The first records, by part, and how much of the source they are."""
    sample: dict[str, list[tuple[int, Any]]] = {}
    rows = characters = passed = 0
    for part in parts:
        records = sample[part.name] = []
        for line, record in part.read():
            if rows >= _SAMPLE_ROWS or characters >= _SAMPLE_CHARACTERS:
                if part.share is None or part.size is None:
                    return sample, None
                within = min(part.share(line, [given for _, given in records]), 1) if records else 0
                return sample, (passed + within * part.size) / sum(other.size or 0 for other in parts)
            records.append((line, record))
            rows, characters = rows + 1, characters + len(str(record))
        passed += part.size or 0
    return sample, 1.0


def _size(rows: store.Rows, rules: Rules, share: float) -> _Size | None:
    """The size of a source of which `rows` are a share. None if none of the rows that are looked at has a target."""
    ids = shuffled(np.arange(min(len(rows), _MEASURED_ROWS)), len(rows), key=0)
    table, _ = fitted(rows, ids, rules)
    table = table[table["targets"] > 0]
    if not len(table):
        return None
    scale = rows.counts["tokens_in_all"] / int(rows.describe(ids)["length"].sum()) / share
    windows = table["length"] / rules.seq_length
    sequences = (windows if rules.pack else np.ceil(windows)).sum()
    return _Size(*(float(count) * scale for count in (table["length"].sum(), table["targets"].sum(), sequences)))
