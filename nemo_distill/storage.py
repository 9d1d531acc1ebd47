"""Files that are whole or absent, their digests, and locks."""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from nemo_distill.errors import BadInput, Damaged, RunFailed


def home() -> Path:
    """Where pruned and random models and tokenised data are kept."""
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


def remembered(note: Path) -> str | None:
    """The digest that a note in `home` holds, unless the note is missing or damaged."""
    with contextlib.suppress(FileNotFoundError):
        if re.fullmatch(rb"[0-9a-f]{32}", content := note.read_bytes()):
            return content.decode()
    return None


def _digest_note(path: Path) -> Path:
    stat = path.stat()
    return home() / "digests" / digest(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def undigested(paths: Iterable[Path]) -> dict[Path, int]:
    """The size of each of these files that `digest_files` would have to read."""
    there = [path.resolve() for path in paths if path.exists()]
    return {path: path.stat().st_size for path in there if not remembered(_digest_note(path))}


def _digest_file(path: Path) -> str:
    if known := remembered(memo := _digest_note(path)):
        return known
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            state.update(block)
    write_file(memo, state.hexdigest())
    return state.hexdigest()


def flush(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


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
        flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_file(path, json.dumps(value, indent=1) + "\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """A JSON record whose `format` this release knows."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        newer = record["format"] > version
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged.of(path, "it is missing") from None
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged.of(path, str(error), "restore it, or remove its folder") from None
    if newer:
        raise BadInput(f"{path} has format {record['format']}, and this release reads {version}; upgrade nemo-distill")
    return record


def draft_of(folder: Path) -> Path:
    """Where a folder is written before it gets its name."""
    return folder.with_name(f".{folder.name}.partial")


def discard(leftover: Path) -> None:
    """Remove a draft, or what an interrupted removal has left. Of a symbolic link, only the link goes."""
    if leftover.is_symlink():
        leftover.unlink()
    shutil.rmtree(leftover, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Take a folder's name away first, so that an interrupted removal leaves nothing that looks whole."""
    discard(doomed := folder.with_name(f".{folder.name}.removed"))
    with contextlib.suppress(FileNotFoundError):
        folder.rename(doomed)
    discard(doomed)


def full_disk(folder: Path) -> RunFailed | None:
    """Found by trying, as torch reports a full disk as an "iostream error", and free space says nothing of a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(1 << 20))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Make room, and the same command goes on from what was saved."
            return RunFailed(f"cannot write to {folder}: {error.strerror}. {remedy}")
    return None


@contextlib.contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """An empty draft of `folder`. What the block has not moved out of it is removed."""
    discard(draft := draft_of(folder))
    draft.mkdir(parents=True)
    try:
        yield draft
    except (RunFailed, OSError) as error:
        raise full_disk(folder.parent) or error from None
    finally:
        discard(draft)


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
