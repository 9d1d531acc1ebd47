"""Readers for plain text, JSON lines and JSON arrays, compressed or not. Each yields (line, record)."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import zstandard

from nemo_distill.data.notes import Noted, Notice, quoted
from nemo_distill.encoding import detect_encoding
from nemo_distill.errors import BadInput

MAX_ROW_CHARACTERS = 64 << 20
Records = Iterable[tuple[int, Any]]

_UNDECODED = re.compile("[\udc80-\udcff\x00]")
_DAMAGE = (OSError, EOFError, zlib.error, zstandard.ZstdError)
_BLANK = re.compile(r"\s*")


class _WholeZstd(io.RawIOBase):
    """zstandard's own reader takes a file that was cut short for a shorter file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._frame: Any = None
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        while not self._ready:
            between_frames = self._frame is None or self._frame.eof
            block = (self._frame.unused_data if self._frame and between_frames else b"") or self._file.read(1 << 12)
            if not block:
                if between_frames:
                    return 0
                raise EOFError("the compressed data ends too early")
            if between_frames:
                self._frame = zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()
            self._ready = memoryview(self._frame.decompress(block))
        count = min(len(target), len(self._ready))
        target[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


def _unpacked(file: IO[bytes]) -> IO[bytes]:
    """The file's content from its start."""
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.open(file))
    # zstd starts with a frame, or with a skippable one where `pzstd` wrote it.
    return io.BufferedReader(_WholeZstd(file)) if magic in (b"\x28\xb5\x2f\xfd", b"P*M\x18") else file


def _pieces(path: Path, most: int) -> Iterator[tuple[int, str]]:
    """Numbered lines with `\\n` ends; a line longer than `most` comes in several pieces."""
    line = 1
    try:
        with path.open("rb") as file:
            encoding = detect_encoding(_unpacked(file).read(4096))
            text = io.TextIOWrapper(_unpacked(file), encoding=encoding, errors="surrogateescape")
            while piece := text.readline(most):
                if ("\x00" in piece or not piece.isascii()) and _UNDECODED.search(piece):
                    raise UnicodeError
                yield line, piece
                line += piece.endswith("\n")
    except UnicodeError:
        raise BadInput(f"{path}:{line}: not Unicode text; save the file as UTF-8") from None
    except _DAMAGE as error:
        raise BadInput(f"{path}:{line}: cannot be read ({error}); copy the file again") from None


def share_before(path: Path, line: int, records: list[Any]) -> float:
    """About how much of a file its first `records` take; the next one starts on `line`."""
    with path.open("rb") as file:
        try:
            head = _unpacked(file).read(1 << 22)
        except _DAMAGE as error:
            raise BadInput(f"{path}: cannot be read ({error}); copy the file again") from None
        characters = len(head.decode(detect_encoding(head[:4096]), "ignore")) * path.stat().st_size / file.tell()
    if line <= len(records):  # A JSON array with many rows on a line.
        return len(json.dumps(records, ensure_ascii=b"\\u" in head)) / characters
    before = itertools.takewhile(lambda piece: piece[0] < line, _pieces(path, 1 << 16))
    return sum(len(text) for _, text in before) / characters


def _require_size(characters: int, path: Path, line: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise BadInput(f"{path}:{line}: a row may have {MAX_ROW_CHARACTERS:,} characters at most; split it")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    for line, text in _pieces(path, MAX_ROW_CHARACTERS + 1):
        _require_size(len(text), path, line)
        yield line, text


def read_plain(path: Path, documents: str) -> Records:
    first, size, held = 0, 0, list[str]()
    for line, text in read_lines(path):
        blank = text.isspace()
        if not blank or (held and documents == "file"):
            first, size = (first, size + len(text)) if held else (line, len(text))
            _require_size(size, path, first)
            held.append(text)
        if held and (documents == "line" or (blank and documents == "paragraph")):
            yield first, {"text": "".join(held).rstrip("\n")}
            held = []
    if held:
        yield first, {"text": "".join(held).rstrip("\n")}


def read_json(path: Path) -> Records:
    """An array of rows, or one row after another; the content decides, not the extension."""
    head = next((text.strip() for _, text in _pieces(path, 256) if text.strip()), "")
    return _read_stream(path) if head.startswith("[") or head == "{" else _read_json_lines(path)


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) == len(pairs):
        return mapping
    return Noted(pairs, {(Notice.REPEATED, quoted(key)) for key, value in pairs if value != mapping[key]})


_DECODER = json.JSONDecoder(object_pairs_hook=_mapping)


def _not_json(path: Path, line: int, error: Exception) -> BadInput:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else "nested too deeply, or a number too long"
    return BadInput(f"{path}:{line}: not valid JSON ({cause}); mend or remove the row")


def _read_json_lines(path: Path) -> Records:
    for line, text in read_lines(path):
        if not text.isspace():
            try:
                yield line, _DECODER.decode(text.lstrip("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise _not_json(path, line, error) from None


class _Window:
    """The unread start of a text file."""

    def __init__(self, path: Path) -> None:
        self.path, self.text, self.at, self.line = path, "", 0, 1
        self._pieces = _pieces(path, 1 << 16)

    def widen(self) -> bool:
        parts, size = [self.text[self.at :]], 0
        _require_size(len(parts[0]), self.path, self.line)
        while size <= max(len(parts[0]), 1 << 16) and (piece := next(self._pieces, None)):
            parts.append(piece[1])
            size += len(piece[1])
        self.text, self.at = "".join(parts), 0
        return size > 0

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self.advance(cast(re.Match[str], _BLANK.match(self.text, self.at)).end())
            if self.at < len(self.text) or not self.widen():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                cut_off = error.msg.startswith("Unterminated") or error.pos >= len(self.text) - 16
                if not (cut_off and self.widen()):
                    raise _not_json(self.path, line, error) from None
            except (ValueError, RecursionError) as error:
                raise _not_json(self.path, self.line, error) from None
            else:
                self.advance(end)
                return value


def _read_stream(path: Path) -> Records:
    """Rows that may span lines, read one at a time so that memory does not follow the file's size."""
    window = _Window(path)
    array = window.take("[")
    while window.peek() not in ("", "]"):
        yield window.line, window.value()
        if array and not window.take(",") and window.peek() != "]":
            raise BadInput(f"{path}:{window.line}: not valid JSON (a comma or ] must follow a row); mend the file")
    if window.take("]") != array or window.peek():
        raise BadInput(f"{path}:{window.line}: not valid JSON (the file must be one array of rows); mend the file")
