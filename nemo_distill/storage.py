"""Files that are whole or absent, and results that are built once and shared between runs."""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from nemo_distill.errors import BadInput


def home() -> Path:
    """Where converted models and tokenised data are kept."""
    if chosen := os.environ.get("NEMO_DISTILL_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nemo-distill"


def in_units(size: float) -> str:
    power = next((power for power in (4, 3, 2) if size >= 1024**power), 1)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB"


def digest(*parts: object) -> str:
    """A name for JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def digest_files(paths: Iterable[Path]) -> str:
    """A name for the files' contents. A file is read again only when its size or times change."""
    return digest([_digest_file(path.resolve()) for path in paths])


def digest_content(content: bytes) -> str:
    """What `digest_files` gives for one file with this content."""
    return digest([xxhash.xxh3_128_hexdigest(content)])


def _digest_file(path: Path) -> str:
    stat = path.stat()
    memo = home() / "digests" / digest(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if memo.exists():
        return memo.read_text()
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            state.update(block)
    write_file(memo, state.hexdigest())
    return state.hexdigest()


def write_file(path: Path, content: str | bytes) -> None:
    """Replace a file in one step, so that a reader or a crash never meets half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_file(path, json.dumps(value, indent=1) + "\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """A JSON record whose `format` this release knows."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        newer = record["format"] > version
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path} is damaged ({error}); restore it, or remove its folder") from None
    if newer:
        raise BadInput(f"{path} has format {record['format']}, and this release reads {version}; upgrade nemo-distill")
    return record


def draft_of(folder: Path) -> Path:
    """Where a folder is written before it gets its name."""
    return folder.with_name(f".{folder.name}.partial")


def remove_folder(folder: Path) -> None:
    """Take a folder's name away first, so that an interrupted removal leaves nothing that looks whole."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """An empty folder that replaces `folder` if the block ends well."""
    draft = draft_of(folder)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        remove_folder(folder)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Hold a lock that ends with the process. If it is taken, wait, or refuse with the message `busy`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError:
            raise BadInput(busy) from None
        yield


def built_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """`folder`, filled by `build` unless it exists. Of several processes one builds and the others wait."""
    if not folder.exists():
        with locked(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                with new_folder(folder) as draft:
                    build(draft)
    return folder
