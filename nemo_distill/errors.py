"""The ways in which a command ends other than well, each with its exit code."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path


class DistillError(Exception):
    """An outcome whose message says all that the user needs; no traceback is shown."""

    exit_code = 1


class RunFailed(DistillError):
    """Something broke after the input was accepted."""


class RankLost(RunFailed):
    """A rank or its node has gone, frozen or failed in its hardware. Another start may well get further."""

    CODE_VARIABLE = "NEMO_DISTILL_LOST_RANK_CODE"
    """By it, a batch script asks for an exit code of its own for this."""


class BadInput(DistillError, ValueError):
    """A recipe, file or setting cannot be used. The message names it, and the remedy."""

    exit_code = 2


class Damaged(BadInput):
    """A stored file is not as it was written. What can be made again is, and the user then never sees this."""

    file: Path
    fault: str

    @classmethod
    def of(cls, file: Path, fault: str, remedy: str = "restore it from a copy") -> "Damaged":
        error = cls(f"{file} is damaged ({fault}); {remedy}")
        error.file, error.fault = file, fault
        return error


class Stopped(DistillError):
    """The work stopped early, and the same command continues it."""

    exit_code = 75


def suggestion(word: str, known: Iterable[str]) -> str:
    """A remedy for a name that is not among the known ones."""
    names = sorted(known)
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"use one of {listing(names, most=24)}"


def printable(text: str) -> str:
    """Control characters are shown, so that users' text cannot steer the terminal."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def listing(items: Iterable[object], most: int = 6) -> str:
    """Items joined for a message, with a long tail counted instead of shown."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
