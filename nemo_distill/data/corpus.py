"""A recipe's data, prepared: the training and validation splits, and the order of training."""

import collections
import dataclasses
import math
from fractions import Fraction
from pathlib import Path

import numpy as np

from nemo_distill.data import indexed, store, warnings
from nemo_distill.data.crossing.pairs import Crossing
from nemo_distill.data.forms import NEEDS_TEXT, RowMaker
from nemo_distill.data.notes import Notice
from nemo_distill.data.order import Blend
from nemo_distill.data.packing import Rules, packed, sample_rows
from nemo_distill.data.rows import Array
from nemo_distill.data.sequences import PackedRows, Sequence
from nemo_distill.data.sources import megatron_prefixes
from nemo_distill.errors import BadInput
from nemo_distill.recipe.data import Data, Source
from nemo_distill.storage import digest

HELD_OUT = 0.05
_ENDS_SEEN = 256  # documents of a Megatron pair whose last tokens stand for all
_STATISTICS = ("rows", "tokens", "target_tokens", "truncated_rows", "skipped_rows")


@dataclasses.dataclass
class Split:
    sources: list[PackedRows]
    statistics: dict[str, int]
    origins: list[Source]
    """Where each of the `sources` was read."""

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    @property
    def key(self) -> str:
        """Equal for splits that hold the same sequences."""
        return digest([source.folder.name for source in self.sources])

    @property
    def filled(self) -> float:
        """The share of the sequences' room that holds tokens."""
        room = sum(len(source) * source.seq_length for source in self.sources)
        return min(1.0, self.statistics["tokens"] / max(room, 1))

    def rows_with(self, column: str) -> int:
        """How many rows of the split's sources have a column."""
        return sum(source.rows.counts[column] for source in self.sources)

    def sequence_of(self, source: int, index: int, with_context: bool = False) -> Sequence:
        return Sequence(self.sources[source], index, sum(map(len, self.sources[:source])) + index, with_context)

    def between(self, start: int, end: int, with_context: bool = False) -> list[Sequence]:
        """Sequences in their stored order."""
        found, first = [], 0
        for number, source in enumerate(self.sources):
            indices = range(max(start - first, 0), min(end - first, len(source)))
            found += [self.sequence_of(number, index, with_context) for index in indices]
            first += len(source)
        return found


@dataclasses.dataclass
class Corpus:
    train: Split
    validation: Split
    shares: list[Fraction]
    """Each training source's share of the sequences."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    """Sentences on whatever of the sources does not reach the model."""
    end_tokens: list[int] = dataclasses.field(default_factory=list)
    """The added tokens with which the training data's answers and documents end, the most frequent first."""

    @property
    def crossing(self) -> Crossing | None:
        """If the teacher has a tokenizer of its own."""
        return next((source.crossing for source in self.train.sources + self.validation.sources), None)

    @property
    def channels(self) -> list[str]:
        sources = self.train.sources + self.validation.sources
        return sorted({name for source in sources for name in (*source.rows.channels, source.channel) if name})

    @property
    def longest_prompt(self) -> int:
        """0 unless the rows keep their prompts."""
        return max(source.rows.counts["longest_prompt"] for source in self.train.sources + self.validation.sources)

    def sequences_in(self, epochs: float) -> int:
        return max(1, math.ceil(Fraction(str(epochs)) * len(self.train)))

    def in_training_order(self, seed: int, start: int, end: int) -> list[Sequence]:
        blend = Blend([len(source) for source in self.train.sources], self.shares, seed)
        return [self.train.sequence_of(source, index) for source, index in blend.between(start, end)]


_Opened = list[tuple[Source, store.Rows]]


def megatron_pairs(source: Source, split: str, maker: RowMaker) -> list[Path]:
    """The prefixes of a source's Megatron files, if it has any and the task can use them."""
    prefixes = megatron_prefixes(source, split)
    if prefixes and maker.num_labels:
        raise BadInput(f"{source.path}: Megatron files hold no labels, which task {maker.task} needs")
    if prefixes and maker.needs_text:
        raise BadInput(f"{source.path}: Megatron files hold ids, and {NEEDS_TEXT}")
    if prefixes and maker.teachers and not source.teacher:
        raise BadInput(f"{source.path}: rows of Megatron files name no teacher; set the source's `teacher`")
    return prefixes


def _opened(sources: list[Source], split: str, maker: RowMaker, report: store.Report) -> _Opened:
    opened: _Opened = []
    for source in sources:
        if prefixes := megatron_pairs(source, split, maker):
            opened += [(source, indexed.verified(prefix, maker.tokenizer.size)) for prefix in prefixes]
        else:
            opened.append((source, store.tokenised(source, split, maker, report)))
    return opened


def _split(name: str, packings: list[tuple[Source, PackedRows]], own_files: bool, data: Data) -> Split:
    sources = [made for _, made in packings]
    statistics = {key: sum(source.counts[key] for source in sources) for key in _STATISTICS}
    for source in sources:
        without_targets = source.rows.counts["without_targets"]
        if own_files:
            statistics["skipped_rows"] += without_targets
        if not len(source):
            total = f"{len(source.rows) + without_targets:,} rows"
            findings = [item for item in source.rows.findings.items() if item[0] is not Notice.NO_TARGET]
            causes = [f"\n  {finding.sentence(notice, source.name, total)}" for notice, finding in findings]
            raise BadInput(
                f"data.{name}: nothing is left of {source.name}: {without_targets} rows have no "
                f"answer or text, and {len(source.rows)} have no target within data.seq_length={data.seq_length}; "
                "check the file and its `fields`, or raise data.seq_length" + "".join(causes)
            )
    if any(source.crossing for source in sources):
        statistics["rows_beyond_teacher_window"] = sum(len(source.beyond_window) for source in sources)
    return Split(sources, statistics, [source for source, _ in packings])


def sequence_shares(sizes: list[tuple[Source, int, int]]) -> list[Fraction]:
    """Shares of sequences that give each source its share of the tokens, from (source, tokens, sequences).

    A source may come several times, as one of several Megatron pairs does.
    """
    if not any(source.weight for source, _, _ in sizes):
        return [Fraction(sequences) for _, _, sequences in sizes]
    # Sources without a weight divide, by their size, what the others leave of 1.
    weights = {id(source): Fraction(str(source.weight)) for source, _, _ in sizes if source.weight}
    weights[0] = 1 - sum(weights.values(), Fraction())
    groups = [id(source) if source.weight else 0 for source, _, _ in sizes]
    tokens: collections.Counter[int] = collections.Counter()
    for group, (_, count, _) in zip(groups, sizes, strict=True):
        tokens[group] += count
    return [weights[group] * sequences / tokens[group] for group, (_, _, sequences) in zip(groups, sizes, strict=True)]


def training_rules(data: Data, maker: RowMaker) -> Rules:
    pack = data.pack and not maker.keeps_prompts
    return Rules(data.seq_length, pack, data.overlong, pack, cross_documents=pack and not data.mask_eod)


def _packing(source: Source, rows: store.Rows, folder: Path, maker: RowMaker) -> tuple[Source, PackedRows]:
    return source, PackedRows(source.path, rows, folder, source.channel, source.teacher, maker.crossing)


def _validation(data: Data, opened: _Opened, rules: Rules, maker: RowMaker) -> tuple[Split, list[Array]]:
    """The validation split, and the rows that it takes from each source."""
    held_out = data.validation is None
    total = max(1, sum(rows.counts["tokens_in_all"] for _, rows in opened))
    packings, taken = [], []
    for source, rows in opened:
        size = rows.counts["tokens_in_all"]
        budget = max(2, data.validation_tokens * size // total)
        if held_out:
            chosen = sample_rows(rows, rules, min(budget, int(HELD_OUT * size)), most=len(rows) - 1)
        else:
            chosen = np.arange(len(rows)) if size <= budget else sample_rows(rows, rules, budget, most=len(rows))
        taken.append(chosen)
        if len(chosen) or not held_out:
            folder = packed(rows, rules, only=chosen, most_tokens=budget if len(chosen) == 1 else None)
            packings.append(_packing(source, rows, folder, maker))
    return _split("validation", packings, not held_out, data), taken


def _end_tokens(opened: _Opened, maker: RowMaker) -> list[int]:
    counts: collections.Counter[int] = collections.Counter()
    for _, rows in opened:
        if isinstance(rows, store.Store):
            own = rows.end_tokens
        else:
            own, seen = collections.Counter(), min(len(rows), _ENDS_SEEN)
            for row in range(seen):
                last = rows.column("tokens", row)[-1:].astype(np.int64)
                own.update(dict.fromkeys(maker.endings.of(last), len(rows) // seen))
        for token, count in own.items():
            if maker.num_labels or maker.endings.is_taught(token, count / len(rows)):
                counts[token] += count
    return [token for token, _ in counts.most_common()]


def prepare_corpus(data: Data, maker: RowMaker, report: store.Report, validation_only: bool = False) -> Corpus:
    rules = training_rules(data, maker)
    train_sources = [] if validation_only and data.validation else data.train
    for split, sources in (("train", train_sources), ("validation", data.validation or [])):
        for source in sources:
            megatron_prefixes(source, split)  # A wrong path is refused before anything is tokenised.
    opened = _opened(train_sources, "train", maker, report)
    own = _opened(data.validation or [], "validation", maker, report)
    # In validation a row is cut at the same places, and has the same targets, packed or not.
    unflowed = dataclasses.replace(rules, flow=False, cross_documents=False)
    validation, taken = _validation(data, own or opened, unflowed, maker)
    packings = []
    for index, (source, rows) in enumerate(opened):
        folder = packed(rows, rules, without=taken[index] if data.validation is None else None)
        packings.append(_packing(source, rows, folder, maker))
    train = _split("train", packings, True, data)
    if not len(validation):
        raise BadInput(
            "data.train has too few rows to hold one out for validation; set data.validation, or split the text into "
            "more documents"
        )
    sizes = [(source, made.counts["tokens"], len(made)) for source, made in packings]
    said = [sentence for source, rows in opened + own for sentence in warnings.about_rows(source, rows, rules)]
    said += warnings.about_window(train.sources + validation.sources, maker.crossing.window) if maker.crossing else ()
    said += warnings.about_files(train_sources, data)
    end_tokens = _end_tokens(opened or own, maker)
    return Corpus(train, validation, sequence_shares(sizes), list(dict.fromkeys(said)), end_tokens)
