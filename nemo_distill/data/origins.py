"""The records that a store's rows were made of, found by reading their source again."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from nemo_distill.data.forms import RowMaker
from nemo_distill.data.records import Reading, named
from nemo_distill.data.sources import parts_of
from nemo_distill.data.store import Rows
from nemo_distill.errors import BadInput
from nemo_distill.recipe.data import Source


@dataclasses.dataclass
class Origin:
    source: Source
    part: str
    line: int
    record: Any
    """As its file has it."""
    rows: range
    """Those of the store. A record of packed ids makes several."""

    def __str__(self) -> str:
        return f"{self.part}:{self.line}"

    def reading(self) -> Reading:
        return next(named([(self.line, self.record)], self.part, self.source.fields, self.source.ignore))[1]

    def stored(self, maker: RowMaker) -> list[bool]:
        """For each row that the record makes, whether a store has it."""
        return [row.target_count > 0 for _, row in maker.rows([(self.line, self.reading())], self.part)]


def origins(
    source: Source, split: str, rows: Rows, maker: RowMaker, wanted: Collection[int] | None = None
) -> Iterator[Origin]:
    """In order, those of all `rows` or of the `wanted` ones. `maker` is the one that made them."""
    places, start = rows.describe(np.arange(len(rows)))[["part", "line"]], 0
    last = len(rows) if wanted is None else max(wanted, default=-1) + 1
    for number, part in enumerate(parts_of(source, split)):
        for line, group in itertools.groupby(part.read(), key=lambda item: item[0]):
            if start >= last:
                return
            end = start
            while end < len(places) and places[end].item() == (number, line):
                end += 1
            if end > start and (wanted is None or any(row in wanted for row in range(start, end))):
                found = [Origin(source, part.name, line, record, range(start, end)) for _, record in group]
                if len(found) > 1:  # A JSON array may stand on one line.
                    ends = itertools.accumulate((sum(one.stored(maker)) for one in found), initial=start)
                    for one, (first, stop) in zip(found, itertools.pairwise(ends), strict=True):
                        one.rows = range(first, stop)
                yield from (one for one in found if any(wanted is None or row in wanted for row in one.rows))
            start = end
    if start < last:
        raise BadInput(f"{source.path} changed while it was read; run the command again")
