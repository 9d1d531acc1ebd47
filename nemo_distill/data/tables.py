"""Readers for CSV and TSV, Parquet, and Hugging Face datasets. Each yields (line or row number, record)."""

import csv
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_distill.data.text_files import MAX_ROW_CHARACTERS, Records, read_lines
from nemo_distill.errors import BadInput, listing, suggestion

_HEADER_WITHIN = 20  # lines
_DELIMITERS = ",;\t|"
_CONTENT = {"text", "messages", "conversations", "prompt", "instruction", "input", "input_ids"}
_STRUCTURED = {"messages", "conversations", "tools", "input_ids", "labels", "label", "loss_scale"}
_STRUCTURED |= {"logprobs_indices", "logprobs_vals"}


def column_name(written: object) -> str:
    """Columns match whatever their case and the space around them; `Loss scale` is `loss_scale`."""
    return "_".join(str(written).lower().replace("-", " ").split())


def _find_header(path: Path, wanted: Collection[str], preferred: str) -> tuple[int, str, bool]:
    """The header's line, the delimiter, and whether a space follows that. A title may stand above the header."""
    for line, text in itertools.islice(read_lines(path), _HEADER_WITHIN):
        splits = {
            mark: [column_name(cell) for cell in next(csv.reader([text], delimiter=mark), [])] for mark in preferred
        }
        if fitting := [mark for mark, cells in splits.items() if any(cell in wanted for cell in cells)]:
            mark = max(fitting, key=lambda mark: len(splits[mark]))
            return line, mark, 0 < text.count(mark) == text.count(f"{mark} ")
    raise BadInput(
        f"{path}:1: no header with one of the columns {listing(sorted(wanted), 12)} in the first {_HEADER_WITHIN} "
        "lines; add a header, or name your columns in `fields`"
    )


def read_delimited(path: Path, fields: dict[str, str], tabs: bool) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    columns = {field: column_name(column) for field, column in fields.items() if column}
    start, delimiter, spaced = _find_header(path, _CONTENT | set(columns.values()), "\t" * tabs + _DELIMITERS)
    structured = {columns.get(field, field) for field in _STRUCTURED}
    lines = (text for line, text in read_lines(path) if line >= start)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start
    try:
        header = [column_name(cell) for cell in next(reader)]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise BadInput(f"{path}:{start}: the column {repeated[0]!r} appears twice; rename one")
        named = max(index for index, name in enumerate(header) if name) + 1
        line = start + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
                pairs = zip(header, cells, strict=False)
                yield line, {name: _parsed(cell) if name in structured else cell for name, cell in pairs}
            line = start + reader.line_num
    except csv.Error as error:
        remedy = f'put a cell that holds {delimiter!r} or a quote in quotes, with its own quotes doubled ("")'
        raise BadInput(f"{path}:{line}: {error}; {remedy}") from None


def _parsed(cell: str) -> Any:
    """Lists and numbers stand in a cell as JSON. What is not JSON stays text, for the row's checks to name."""
    try:
        return json.loads(cell) if cell.strip() else None
    except (ValueError, RecursionError):
        return cell


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """What gives a value of an Arrow type the shape that it had as JSON, if it needs that.

    Arrow gives every mapping of a column the same keys, with nulls for those it lacked, or else keeps it as JSON text.
    """
    import pyarrow

    if getattr(kind, "extension_name", "") == "arrow.json":
        return lambda value: None if value is None else _parsed(value)
    if pyarrow.types.is_struct(kind):
        inner = {field.name: _restorer(field.type) or _same for field in kind}
        return lambda value: value and {key: inner[key](item) for key, item in value.items() if item is not None}
    if hasattr(kind, "value_field") and (each := _restorer(kind.value_type)):
        return lambda value: value and [each(item) for item in value]
    return None


def _same(value: Any) -> Any:
    return value


def _records(batch: Any) -> Iterator[dict[str, Any]]:
    restorers = {field.name: restore for field in batch.schema if (restore := _restorer(field.type))}
    for record in batch.to_pylist():
        yield record | {name: restore(record[name]) for name, restore in restorers.items()}


def _numbered(batches: Iterable[Any]) -> Records:
    return enumerate(itertools.chain.from_iterable(map(_records, batches)), start=1)


def read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        yield from _numbered(pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20).iter_batches(batch_size=256))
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


def _dataset_batches(dataset: Any) -> Iterator[Any]:
    yield from dataset.with_format("arrow").iter(batch_size=256)


def read_saved_dataset(folder: Path) -> Records:
    import datasets

    try:
        yield from _numbered(_dataset_batches(datasets.load_from_disk(str(folder))))
    except (OSError, ValueError) as error:
        raise BadInput(f"{folder}: not a whole saved dataset ({error}); save it again") from None


def saved_rows(folder: Path) -> int:
    import datasets

    return len(datasets.load_from_disk(str(folder)))


def read_hub_dataset(repository: str, revision: str | None, subset: str | None, split: str, stream: bool) -> Records:
    import datasets

    try:
        dataset = datasets.load_dataset(repository, subset, split=split, revision=revision, streaming=stream)
        yield from _numbered(_dataset_batches(dataset))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BadInput(
            f"cannot get the dataset hf://{repository} ({cause}); check its name, `subset` and `split`, or run "
            "`nemo-distill prepare` where there is a network"
        ) from None
