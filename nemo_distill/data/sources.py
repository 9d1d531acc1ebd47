"""What a source's path stands for: its files, their fingerprint, and their records."""

import dataclasses
import functools
import glob
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nemo_distill.data import tables, text_files
from nemo_distill.data.text_files import Records
from nemo_distill.errors import BadInput, listing
from nemo_distill.hub import split_revision
from nemo_distill.recipe.data import ROW_FIELDS, Source
from nemo_distill.recipe.values import BUILTIN, HUB
from nemo_distill.storage import digest, digest_files

_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".txt", ".text", ".csv", ".tsv", ".parquet")
_COMPRESSED = (".gz", ".zst", ".zstd")


@dataclasses.dataclass(frozen=True)
class Part:
    """One file or dataset of a source."""

    name: str
    read: Callable[[], Records]
    fingerprint: Callable[[], str]
    size: int = 0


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
    if extension in (".jsonl", ".ndjson", ".json"):
        read = functools.partial(text_files.read_json, path)
    elif extension in (".txt", ".text"):
        read = functools.partial(text_files.read_plain, path, source.documents)
    elif extension in (".csv", ".tsv"):
        read = functools.partial(tables.read_delimited, path, source.fields, extension == ".tsv")
    elif extension == ".parquet":
        read = functools.partial(tables.read_parquet, path)
    else:
        raise BadInput(f"{path}: the extension does not say what it holds; use one of {listing(_EXTENSIONS, 9)}")
    return Part(str(path), read, lambda: digest(extension, digest_files([path])), path.stat().st_size)


def _python_manual() -> Records:
    """The language reference that comes with Python, a topic a row. Some topics repeat others."""
    from pydoc_data.topics import topics

    return enumerate(({"text": text} for text in dict.fromkeys(topics.values())), start=1)


def parts_of(source: Source, default_split: str, sample: bool = False) -> list[Part]:
    split = source.split or default_split
    if source.path.startswith(BUILTIN):
        if source.path != f"{BUILTIN}pydoc":
            raise BadInput(f"{source.path} is not a built-in source; use {BUILTIN}pydoc")
        return [Part(source.path, _python_manual, lambda: digest(list(_python_manual())))]
    if source.path.startswith(HUB):
        read = functools.partial(tables.read_hub_dataset, *split_revision(source.path), source.subset, split, sample)
        return [Part(source.path, read, lambda: digest(source.path, source.subset, split))]
    if tables.is_saved_dataset(Path(source.path)):
        folder = tables.saved_split(Path(source.path), split)
        files = sorted(folder.glob("data-*.arrow"))
        size = sum(file.stat().st_size for file in files)
        return [Part(str(folder), lambda: tables.read_saved_dataset(folder), lambda: digest_files(files), size)]
    if source.split:
        raise BadInput(f"{source.path} is not a Hugging Face dataset, so it has no `split`; remove that key")
    return [_file_part(path, source) for path in _files(source.path)]


def records_of(part: Part, fields: dict[str, str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """A part's records under the names of the row fields. Other columns are left out."""
    mapped = {field: tables.column_name(column) for field, column in fields.items()}
    unmapped = ROW_FIELDS - set(mapped) - set(mapped.values())
    for line, given in part.read():
        if isinstance(given, str):
            given = {"text": given}
        if not isinstance(given, dict):
            raise BadInput(f'{part.name}:{line}: a row must be an object such as {{"text": "..."}}')
        columns = {tables.column_name(name): value for name, value in given.items()}
        record = {name: value for name, value in columns.items() if name in unmapped}
        for field, column in mapped.items():
            if column not in columns:
                raise BadInput(f"{part.name}:{line}: `fields` names the column {column!r}; this row has {listing(given)}")
            record[field] = columns[column]
        yield line, record | {"columns": list(given)}
