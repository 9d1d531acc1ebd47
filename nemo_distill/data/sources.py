"""What a source's path stands for: its files, their fingerprint, and their records."""

import collections
import dataclasses
import functools
import glob
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_distill.data import tables, text_files
from nemo_distill.data.forms import Record
from nemo_distill.data.text_files import Records
from nemo_distill.errors import BadInput, listing
from nemo_distill.hub import split_revision
from nemo_distill.recipe.data import ROW_FIELDS, Source
from nemo_distill.recipe.values import BUILTIN, HUB
from nemo_distill.storage import digest, digest_files

_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".txt", ".text", ".csv", ".tsv", ".parquet")
_COMPRESSED = (".gz", ".zst", ".zstd")
_USUAL_COMPRESSION = 3
# Ways to say the same thing. Naming a column for one of them in `fields` chooses it over the others.
_ALTERNATIVES = (
    (
        {"text"},
        {"messages"},
        {"conversations"},
        {"prompt", "completion", "instruction", "input", "output"},
        {"input_ids"},
    ),
    ({"prompt"}, {"instruction", "input"}),
    ({"completion"}, {"output"}),
)


@dataclasses.dataclass(frozen=True)
class Part:
    """One file or dataset of a source."""

    name: str
    read: Callable[[], Records]
    fingerprint: Callable[[], str]
    """A name for the content, for which all of it may have to be read."""
    stamp: str
    """A name that is known at once, and changes when the content may have."""
    size: int | None = None
    """Roughly, the bytes of text. Unknown for a dataset on the hub."""
    share: Callable[[int, list[Any]], float] | None = None
    """How much of the part its first records take, given the line of the next one and those records."""


def stamp_of(files: Iterable[Path]) -> str:
    stats = {str(file.resolve()): file.stat() for file in files}
    return digest({name: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()})


def _share_of_rows(count: Callable[[Path], int], path: Path, _line: int, records: list[Any]) -> float:
    return len(records) / count(path)


def _extension(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix


def megatron_prefixes(source: Source) -> list[Path]:
    """The `.bin`/`.idx` pairs that a source names, without their extensions. Empty for other sources."""
    if source.path.startswith((HUB, BUILTIN)):
        return []
    if any(Path(source.path + extension).is_file() for extension in (".bin", ".idx")):
        return [Path(source.path)]
    files = [] if tables.is_saved_dataset(Path(source.path)) else _files(source.path)
    pairs = [file for file in files if file.suffix in (".bin", ".idx")]
    if pairs and len(pairs) < len(files):
        raise BadInput(f"{source.path} holds Megatron .bin/.idx files beside other data; list them as separate sources")
    return sorted({file.with_suffix("") for file in pairs})


def _files(location: str) -> list[Path]:
    matches = [Path(location)] if Path(location).exists() else sorted(map(Path, glob.glob(location, recursive=True)))
    if not matches:
        raise BadInput(f"{location} does not exist; a path in a recipe is relative to the recipe's folder")
    files: list[Path] = []
    for match in matches:
        if not match.is_dir():
            files.append(match)
            continue
        for file in sorted(match.rglob("*")):
            hidden = any(part.startswith(".") for part in file.relative_to(match).parts)
            if file.is_file() and not hidden and _extension(file) in (*_EXTENSIONS, ".bin", ".idx"):
                files.append(file)
    if not files:
        raise BadInput(f"{location} holds no data files; these are read: {listing(_EXTENSIONS, 9)}, .bin with .idx")
    return list(dict.fromkeys(files))


def _file_part(path: Path, source: Source) -> Part:
    extension = _extension(path)
    read: Callable[[], Records]
    share = functools.partial(text_files.share_before, path)
    if extension in (".jsonl", ".ndjson", ".json"):
        read = functools.partial(text_files.read_json, path)
    elif extension in (".txt", ".text"):
        read = functools.partial(text_files.read_plain, path, source.documents)
    elif extension in (".csv", ".tsv"):
        read = functools.partial(tables.read_delimited, path, source.fields, extension == ".tsv")
    elif extension == ".parquet":
        read = functools.partial(tables.read_parquet, path)
        share = functools.partial(_share_of_rows, tables.parquet_rows, path)
    else:
        raise BadInput(f"{path}: the extension does not say what it holds; use one of {listing(_EXTENSIONS, 9)}")
    if not os.access(path, os.R_OK):
        raise BadInput(f"{path} cannot be read; check its permissions, or the link's target")
    size = path.stat().st_size * (_USUAL_COMPRESSION if path.suffix.lower() in (*_COMPRESSED, ".parquet") else 1)
    return Part(str(path), read, lambda: digest(extension, digest_files([path])), stamp_of([path]), size, share)


def _python_manual() -> Records:
    """The language reference that comes with Python, a topic a row. Some topics repeat others."""
    from pydoc_data.topics import topics

    return enumerate(({"text": text} for text in dict.fromkeys(topics.values())), start=1)


def parts_of(source: Source, default_split: str, sample: bool = False) -> list[Part]:
    """For a `sample`, a dataset on the hub is streamed instead of fetched."""
    split = source.split or default_split
    if source.path.startswith(BUILTIN):
        if source.path != f"{BUILTIN}pydoc":
            raise BadInput(f"{source.path} is not a built-in source; use {BUILTIN}pydoc")
        content = digest(manual := list(_python_manual()))
        size = sum(len(record["text"]) for _, record in manual)
        return [Part(source.path, _python_manual, lambda: content, content, size, lambda line, _: line / len(manual))]
    if source.path.startswith(HUB):
        read = functools.partial(tables.read_hub_dataset, *split_revision(source.path), source.subset, split, sample)
        name = digest(source.path, source.subset, split)
        return [Part(source.path, read, lambda: name, name)]
    if tables.is_saved_dataset(Path(source.path)):
        folder = tables.saved_split(Path(source.path), split)
        files = sorted(folder.glob("data-*.arrow"))
        size = sum(file.stat().st_size for file in files)
        share = functools.partial(_share_of_rows, tables.saved_rows, folder)
        saved = functools.partial(tables.read_saved_dataset, folder)
        return [Part(str(folder), saved, lambda: digest_files(files), stamp_of(files), size, share)]
    if source.split:
        raise BadInput(f"{source.path} is not a Hugging Face dataset, so it has no `split`; remove that key")
    return [_file_part(path, source) for path in _files(source.path)]


def _unmapped(fields: dict[str, str]) -> frozenset[str]:
    """The row fields that are read from the columns of their own names."""
    chosen = {field for field, column in fields.items() if column}
    decided = [ways for ways in _ALTERNATIVES if any(way & chosen for way in ways)]
    rivals = {name for ways in decided for way in ways if not way & chosen for name in way}
    return ROW_FIELDS - rivals - set(fields) - set(map(tables.column_name, fields.values()))


def named(records: Iterable[tuple[int, Any]], origin: str, fields: dict[str, str]) -> Iterator[tuple[int, Record]]:
    """Records under the names of the row fields. Other columns are left out, and listed as `columns`."""
    mapped = {field: tables.column_name(column) for field, column in fields.items() if column}
    unmapped = _unmapped(fields)
    for line, given in records:
        if isinstance(given, str):
            given = {"text": given}
        if not isinstance(given, dict):
            raise BadInput(f'{origin}:{line}: a row must be an object such as {{"text": "..."}}')
        columns = {tables.column_name(name): value for name, value in given.items()}
        if len(columns) < len(given):
            for name, count in collections.Counter(map(tables.column_name, given)).items():
                if count > 1 and (name in unmapped or name in mapped.values()):
                    raise BadInput(f"{origin}:{line}: the column {name!r} appears twice; rename one")
        record = {name: value for name, value in columns.items() if name in unmapped}
        for field, column in mapped.items():
            if column not in columns:
                raise BadInput(f"{origin}:{line}: `fields` names the column {column!r}; this row has {listing(given)}")
            record[field] = columns[column]
        yield line, record | {"columns": list(given)}
