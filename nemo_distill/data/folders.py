"""Which files a path, a glob or a folder stands for. A folder may be laid out in splits, as on the hub."""

import dataclasses
import glob
import os
import re
from pathlib import Path

from nemo_distill.errors import BadInput, listing, suggestion
from nemo_distill.recipe.data import Source

EXTENSIONS = (".jsonl", ".ndjson", ".json", ".txt", ".text", ".csv", ".tsv", ".parquet")
COMPRESSED = (".gz", ".zst", ".zstd")

_KINDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_KINDS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*|([a-z]+)(?:[-_]?\d+)*")
_ABOUT_THE_DATA = re.compile(r"(dataset_infos?|metadata|manifest|stats|statistics|state|config|croissant)\.json")
_PAPERS = re.compile(r"(readme|licen[cs]e|notice|citation|changelog|requirements)(\..*)?")


@dataclasses.dataclass
class Files:
    read: list[Path] = dataclasses.field(default_factory=list)
    other_splits: list[Path] = dataclasses.field(default_factory=list)
    """Left out, though the source names no split."""
    unreadable: list[Path] = dataclasses.field(default_factory=list)
    """In a folder, with an extension that is not read."""
    metadata: list[Path] = dataclasses.field(default_factory=list)
    """In a folder, and left out for a name that may yet be that of data."""
    held_out: list[Path] = dataclasses.field(default_factory=list)
    """Read for training, though their names speak of a test or of validation."""


def extension(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix


def files_of(source: Source, default_split: str) -> Files:
    location, files = source.path, Files()
    matches = [Path(location)] if Path(location).exists() else sorted(map(Path, glob.glob(location, recursive=True)))
    if not matches:
        raise BadInput(f"{location} does not exist; a path in a recipe is relative to the recipe's folder")
    if source.split and not Path(location).is_dir():
        raise BadInput(f"{location} is not a Hugging Face dataset or a folder, so it has no `split`; remove that key")
    for match in matches:
        files.read += _in_folder(match, files) if match.is_dir() else [match]
    if not files.read:
        raise BadInput(f"{location} holds no data files; these are read: {listing(EXTENSIONS, 9)}, .bin with .idx")
    files.read = list(dict.fromkeys(files.read))
    if Path(location).is_dir():
        _choose_split(Path(location), files, source.split, default_split)
    if default_split == "train" and not source.split:
        words = {file: {_KINDS.get(word) for word in re.findall("[a-z]+", file.name.lower())} for file in files.read}
        has_train, root = any("train" in found for found in words.values()), os.path.commonpath(files.read)
        files.held_out = [
            file
            for file, found in words.items()
            if (has_train and found - {None} and "train" not in found)
            or _kind(_splits_of(file.relative_to(root))) in ("validation", "test")
        ]
    return files


def _in_folder(folder: Path, files: Files) -> list[Path]:
    found = []
    for file in sorted(folder.rglob("*")):
        if not file.is_file() or any(part.startswith(".") for part in file.relative_to(folder).parts):
            continue
        if extension(file) in (*EXTENSIONS, ".bin", ".idx"):
            found.append(file)
        elif not _PAPERS.fullmatch(file.name.lower()):
            files.unreadable.append(file)
    data = [file for file in found if not _ABOUT_THE_DATA.fullmatch(file.name.lower())] or found
    files.metadata += sorted(file for file in set(found) - set(data) if not file.name.startswith("dataset_info"))
    rows = [file for file in data if not (extension(file) == ".txt" and _PAPERS.fullmatch(file.name.lower()))]
    return data if not rows or any(extension(file) in (".txt", ".text") for file in rows) else rows


def _splits_of(file: Path) -> list[str]:
    """The names by which a file may belong to a split: its own without numbers, and its folders'."""
    own = _SHARD.fullmatch(file.name.lower().partition(".")[0])
    return ([own[1] or own[2]] if own else []) + [part.lower() for part in reversed(file.parts[:-1])]


def _kind(names: list[str]) -> str | None:
    """`train_sft-00000-of-00002` is a training file."""
    first = [name.partition("_")[0] for name in names[:1]]
    return next((_KINDS[name] for name in first + names[1:] if name in _KINDS), None)


def _choose_split(folder: Path, files: Files, split: str | None, default: str) -> None:
    names = {file: _splits_of(file.relative_to(folder)) for file in files.read}
    kinds = {file: _kind(splits) for file, splits in names.items()}
    if split:
        named = [file for file in files.read if split.lower() in names[file]]
        files.read = named or [file for file in files.read if kinds[file] == _KINDS.get(split.lower(), split)]
        if not files.read:
            known = {splits[0] for splits in names.values() if splits} | set(filter(None, kinds.values()))
            remedy = f"set the source's `split`: {suggestion(split, known)}" if known else "remove that key"
            raise BadInput(f"{folder} has no files of the split {split!r}; {remedy}")
    elif "train" in (present := set(kinds.values())) and present & {"validation", "test"}:
        wanted = ("train", None) if default == "train" else ("validation" if "validation" in present else "test",)
        files.other_splits = [file for file in files.read if kinds[file] not in wanted]
        files.read = [file for file in files.read if kinds[file] in wanted]
