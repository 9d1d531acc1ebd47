"""The three ways in which a command ends other than well, each with its exit code."""

import difflib
from collections.abc import Iterable


class DistillError(Exception):
    """An outcome whose message says all that the user needs; no traceback is shown."""

    exit_code = 1


class RunFailed(DistillError):
    """Something broke after the input was accepted."""


class BadInput(DistillError, ValueError):
    """A recipe, file or setting cannot be used. The message names it, and the remedy."""

    exit_code = 2


class Stopped(DistillError):
    """The work stopped early, and the same command continues it."""

    exit_code = 75


def suggestion(word: str, known: Iterable[str]) -> str:
    """A remedy for a name that is not among the known ones."""
    names = sorted(known)
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"use one of {listing(names, most=24)}"


def listing(items: Iterable[object], most: int = 6) -> str:
    """Items joined for a message, with a long tail counted instead of shown."""
    words = [str(item) for item in items]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
