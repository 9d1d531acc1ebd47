"""Readers for CSV and TSV, Parquet, and Hugging Face datasets. Each yields (line or row number, record)."""

import collections
import csv
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_distill.data.notes import Noted, Notice
from nemo_distill.data.records import column_name, from_json
from nemo_distill.data.text_files import MAX_ROW_CHARACTERS, Records, read_lines
from nemo_distill.errors import BadInput, listing, suggestion

_HEADER_WITHIN = 20  # lines
_CONTENT = {"text", "messages", "conversations", "prompt", "instruction", "input", "input_ids"}
_CONTENT |= {"query", "chosen", "conversation", "segments"}
_STRUCTURED = {"messages", "conversations", "tools", "input_ids", "labels", "label", "loss_scale"}
_STRUCTURED |= {"logprobs_indices", "logprobs_vals"}


def _find_header(path: Path, wanted: Collection[str], delimiters: str) -> tuple[int, str, bool]:
    """The header's line, the delimiter, and whether a space follows that. A title may stand above the header."""
    for line, text in itertools.islice(read_lines(path), _HEADER_WITHIN):
        splits = {mark: next(csv.reader([text], delimiter=mark), []) for mark in delimiters}
        if fitting := [mark for mark, cells in splits.items() if any(column_name(cell) in wanted for cell in cells)]:
            mark = max(fitting, key=lambda mark: len(splits[mark]))
            return line, mark, 0 < text.count(mark) == text.count(f"{mark} ")
    raise BadInput(
        f"{path}:1: no header with one of the columns {listing(sorted(wanted), 12)} in the first {_HEADER_WITHIN} "
        "lines; add a header, or name your columns in `fields`"
    )


def _follows_a_row(path: Path, line: int, delimiter: str, width: int) -> bool:
    """Whether the line above the header has `width` cells too. The header may then be a row that names a column."""
    above = [text for number, text in itertools.islice(read_lines(path), line) if number == line - 1]
    return width > 1 and sum(bool(cell.strip()) for cell in next(csv.reader(above, delimiter=delimiter), [])) == width


class _Cells:
    """A file's rows as cells. In a TSV file a quote may be plain text, which shows where it encloses no cell."""

    def __init__(self, lines: Iterator[tuple[int, str]], delimiter: str, spaced: bool, quotes: bool | None) -> None:
        self._lines, self._delimiter, self._may_be_bare = lines, delimiter, quotes is None
        quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
        self._dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced, "quoting": quoting}
        self._taken: list[tuple[int, str]] = []
        self._again: collections.deque[tuple[int, str]] = collections.deque()
        self.line = self._bare_until = 0

    def _feed(self) -> Iterator[str]:
        while numbered := self._again.popleft() if self._again else next(self._lines, None):
            self._taken.append(numbered)
            self.line = self._taken[0][0]
            yield numbered[1]

    def _is_row(self, text: str, width: int) -> bool:
        return text.count(self._delimiter) == width - 1 and bool(text.partition(self._delimiter)[0].strip())

    def next(self, width: int = 0) -> tuple[list[str] | None, bool]:
        """The next row's cells, and whether its quotes were taken for text, to get the `width` of the header."""
        self._taken = []
        try:
            cells = next(csv.reader(self._feed(), strict=True, **self._dialect), None)
            lines = [text for _, text in self._taken if text.strip()]
            joins_rows = len(lines) > 1 and width > 1 and all(self._is_row(text, width) for text in lines)
            if not (self._may_be_bare and joins_rows):
                return cells, self.line <= self._bare_until
            self._bare_until = self._taken[-1][0]
        except csv.Error:
            if not (self._may_be_bare and self._is_row(self._taken[0][1], width)):
                raise
        self._again.extendleft(reversed(self._taken[1:]))
        return self._taken[0][1].rstrip("\n").split(self._delimiter), True


def read_delimited(path: Path, fields: dict[str, str], tabs: bool, quotes: bool | None = None) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    columns = {field: column_name(column) for field, column in fields.items() if column}
    start, delimiter, spaced = _find_header(path, _CONTENT | set(columns.values()), "\t,;|" if tabs else ",;\t|")
    structured = {columns.get(field, field) for field in _STRUCTURED}
    quotes = True if quotes is None and not (tabs and delimiter == "\t") else quotes
    reader = _Cells(((line, text) for line, text in read_lines(path) if line >= start), delimiter, spaced, quotes)
    try:
        header = [column_name(cell) for cell in reader.next()[0] or ()]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise BadInput(f"{path}:{start}: the column {repeated[0]!r} appears twice; rename one")
        named = max(index for index, name in enumerate(header) if name) + 1
        notes = {(Notice.ABOVE_HEADER, f"line {start}")} if _follows_a_row(path, start, delimiter, named) else set()
        while (row := reader.next(len(header)))[0] is not None:
            cells, is_bare = row[0], row[1]
            if any(cell.strip() for cell in cells):
                if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
                pairs = ((name, cell) for name, cell in zip(header, cells, strict=False) if name or cell.strip())
                # Lists and numbers stand in a cell as JSON. What is not JSON stays text, for the row's checks to name.
                values = ((name, from_json(cell) if name in structured else cell) for name, cell in pairs)
                yield reader.line, Noted(values, notes | {(Notice.BARE_QUOTES, "")} if is_bare else notes)
    except csv.Error as error:
        remedy = f'put a cell that holds {delimiter!r} or a quote in quotes, with its own quotes doubled ("")'
        raise BadInput(f"{path}:{reader.line}: {error}; {remedy}") from None


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """What gives a value of an Arrow type the shape that it had as JSON, if it needs that.

    Arrow gives every mapping of a column the same keys, with nulls for those it lacked, or else keeps it as JSON text.
    """
    import pyarrow

    if getattr(kind, "extension_name", "") == "arrow.json":
        return from_json
    if pyarrow.types.is_struct(kind):
        inner = {field.name: _restorer(field.type) or (lambda item: item) for field in kind}
        return lambda value: value and {key: inner[key](item) for key, item in value.items() if item is not None}
    if hasattr(kind, "value_field") and (each := _restorer(kind.value_type)):
        return lambda value: value and [each(item) for item in value]
    return None


def _records(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        restorers = {field.name: restore for field in batch.schema if (restore := _restorer(field.type))}
        for record in batch.to_pylist():
            yield record | {name: restore(record[name]) for name, restore in restorers.items()}


def read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20)
        yield from enumerate(_records(file.iter_batches(batch_size=256)), start=1)
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput(f"{path}: not a whole Parquet file ({error}); copy it again") from None


def parquet_rows(path: Path) -> int:
    import pyarrow.parquet

    return int(pyarrow.parquet.read_metadata(path).num_rows)


def is_saved_dataset(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or ((folder / "state.json").exists() and any(folder.glob("*.arrow")))


def saved_split(folder: Path, split: str) -> Path:
    """The folder of one split of what `save_to_disk` wrote."""
    if not (folder / "dataset_dict.json").exists():
        return folder
    try:
        splits = json.loads((folder / "dataset_dict.json").read_text())["splits"]
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{folder}: not a whole saved dataset ({error}); save it again") from None
    if split not in splits:
        raise BadInput(f"{folder} has no split {split!r}; set the source's `split`: {suggestion(split, splits)}")
    return folder / split


def _read_dataset(dataset: Any) -> Records:
    return enumerate(_records(dataset.with_format("arrow").iter(batch_size=256)), start=1)


def read_saved_dataset(folder: Path) -> Records:
    import datasets

    try:
        yield from _read_dataset(datasets.load_from_disk(str(folder)))
    except (OSError, ValueError) as error:
        raise BadInput(f"{folder}: not a whole saved dataset ({error}); save it again") from None


def saved_rows(folder: Path) -> int:
    import datasets

    return len(datasets.load_from_disk(str(folder)))


def read_hub_dataset(repository: str, revision: str | None, subset: str | None, split: str, stream: bool) -> Records:
    import datasets

    try:
        dataset = datasets.load_dataset(repository, subset, split=split, revision=revision, streaming=stream)
        yield from _read_dataset(dataset)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BadInput(
            f"cannot get the dataset hf://{repository} ({cause}); check its name, `subset` and `split`, or run "
            "`nemo-distill prepare` where there is a network"
        ) from None
