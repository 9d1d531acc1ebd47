"""What a source's path stands for: its files, their fingerprint, and their records."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from nemo_distill.data import builtin, folders, tables, text_files
from nemo_distill.data.records import column_name, is_empty
from nemo_distill.data.text_files import Records
from nemo_distill.errors import BadInput, listing
from nemo_distill.hub import HUB, split_revision
from nemo_distill.recipe.data import Source
from nemo_distill.recipe.values import BUILTIN
from nemo_distill.storage import digest, digest_files

_USUAL_COMPRESSION = 3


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


def is_files(source: Source) -> bool:
    """Whether a source is a file, a glob or a folder of files, rather than a dataset or a Megatron prefix."""
    is_elsewhere = source.path.startswith((HUB, BUILTIN))
    return not (is_elsewhere or _is_prefix(source) or tables.is_saved_dataset(Path(source.path)))


def _is_prefix(source: Source) -> bool:
    return any(Path(source.path + extension).is_file() for extension in (".bin", ".idx"))


def megatron_prefixes(source: Source, default_split: str) -> list[Path]:
    """The `.bin`/`.idx` pairs that a source names, without their extensions. Empty for other sources."""
    if not is_files(source):
        return [Path(source.path)] if _is_prefix(source) else []
    files = folders.files_of(source, default_split).read
    pairs = [file for file in files if file.suffix in (".bin", ".idx")]
    if pairs and len(pairs) < len(files):
        raise BadInput(f"{source.path} holds Megatron .bin/.idx files beside other data; list them as separate sources")
    return sorted({file.with_suffix("") for file in pairs})


def _file_part(path: Path, source: Source) -> Part:
    extension = folders.extension(path)
    read: Callable[[], Records]
    share = functools.partial(text_files.share_before, path)
    if extension in (".jsonl", ".ndjson", ".json"):
        read = functools.partial(text_files.read_json, path)
    elif extension in (".txt", ".text"):
        read = functools.partial(text_files.read_plain, path, source.documents)
    elif extension in (".csv", ".tsv"):
        read = functools.partial(tables.read_delimited, path, source.fields, extension == ".tsv", source.quotes)
    elif extension == ".parquet":
        read = functools.partial(tables.read_parquet, path)
        share = functools.partial(_share_of_rows, tables.parquet_rows, path)
    else:
        raise BadInput(f"{path}: the extension does not say what it holds; use one of {listing(folders.EXTENSIONS, 9)}")
    if not os.access(path, os.R_OK):
        raise BadInput(f"{path} cannot be read; check its permissions, or the link's target")
    size = path.stat().st_size * (_USUAL_COMPRESSION if path.suffix.lower() in (*folders.COMPRESSED, ".parquet") else 1)
    return Part(str(path), read, lambda: digest(extension, digest_files([path])), stamp_of([path]), size, share)


def parts_of(source: Source, default_split: str, sample: bool = False) -> list[Part]:
    """For a `sample`, a dataset on the hub is streamed instead of fetched."""
    parts = _parts_of(source, source.split or default_split, sample)
    if not source.context:
        return parts
    document = _document(source.context)
    return [_with_context(part, document) for part in parts]


def _document(path: str) -> str:
    if path.startswith(BUILTIN):
        return builtin.document(path)
    if not (Path(path).is_file() and os.access(path, os.R_OK)):
        raise BadInput(f"context: {path} is not a file that can be read; name a text file")
    if not (found := list(text_files.read_plain(Path(path), "file"))):
        raise BadInput(f"context: {path} is empty; name a file that holds the document")
    return str(found[0][1]["text"])


def _with_context(part: Part, document: str) -> Part:
    def read() -> Records:
        for line, record in part.read():
            record = {"text": record} if isinstance(record, str) else record
            if isinstance(record, dict):
                name = next((name for name in record if column_name(name) == "context"), "context")
                record[name] = document if is_empty(record.get(name)) else record[name]
            yield line, record

    named = {"fingerprint": lambda: digest(part.fingerprint(), document), "stamp": digest(part.stamp, document)}
    return dataclasses.replace(part, read=read, **named)  # type: ignore[arg-type]


def _parts_of(source: Source, split: str, sample: bool) -> list[Part]:
    if source.path.startswith(BUILTIN):
        read_builtin = functools.partial(builtin.records, source.path, split)
        content = digest(rows := list(read_builtin()))
        size = sum(len(text) for _, record in rows for text in record.values())
        return [Part(source.path, read_builtin, lambda: content, content, size, lambda line, _: line / len(rows))]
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
    return [_file_part(path, source) for path in folders.files_of(source, split).read]
