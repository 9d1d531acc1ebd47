"""`eval.score`: how an answer is judged."""

import copy
import functools
import importlib.util
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from nemo_distill.errors import BadInput, RunFailed

# A dash after a digit or a letter is no sign: 3-4, COVID-19. Commas group thousands, or else part two numbers.
_NUMBER = re.compile(r"(?:(?<![\w)])[-−]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("{,}", ","))
    return Decimal(found[-1].translate({ord(","): None, ord("$"): None, ord("−"): "-"})) if found else None


def _is_exact(answer: str, reference: str) -> bool:
    return answer.strip().casefold() == reference.strip().casefold()


def _has_number(answer: str, reference: str) -> bool:
    return last_number(answer) == last_number(reference)


_BUILTIN = {"exact": _is_exact, "number": _has_number}


def _described(error: BaseException, file: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f" ({Path(file).name}, line {lines[-1]})" if lines else "")


@functools.cache
def _function(file: str, name: str) -> Callable[[str, Any], Any]:
    """As when the file is run as a script, it can import those beside it."""
    spec = importlib.util.spec_from_file_location(f"_score_{Path(file).stem}", file)
    if not (Path(file).is_file() and spec and spec.loader):
        raise BadInput(f"eval.score: {file} does not exist")
    sys.path.append(str(Path(file).parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise BadInput(f"eval.score: {file} cannot be imported: {_described(error, file)}") from None
    try:
        inspect.signature(function := getattr(module, name)).bind("", {})
    except (AttributeError, TypeError):
        raise BadInput(f"eval.score: {file} has no function {name}(answer, row); define it so") from None
    return function  # type: ignore[no-any-return]


class Scorer:
    def __init__(self, name: str) -> None:
        """Raises `BadInput` if a user's function cannot be loaded."""
        self.name, self.needs_reference = name, name in _BUILTIN
        self._file, _, function = name.rpartition(":")
        self._own = None if self.needs_reference else _function(self._file, function)

    def require_reference(self, reference: str | None, origin: str) -> None:
        if self.needs_reference and reference is None:
            raise BadInput(
                f"{origin}: the row has no answer, which eval.score={self.name} compares with; name its column in the "
                "source's `fields`, as in {completion: answer}, or score by a function of your own"
            )
        if self.name == "number" and last_number(reference or "") is None:
            raise BadInput(f"{origin}: the row's answer holds no number, which eval.score=number compares with")

    def __call__(self, answer: str, reference: str | None, record: Any, origin: str) -> float:
        if not self._own:
            return float(_BUILTIN[self.name](answer, reference or ""))
        try:
            given = self._own(answer, copy.deepcopy(dict(record)))
        except (Exception, SystemExit) as error:
            raise RunFailed(f"{origin}: eval.score raised {_described(error, self._file)}") from None
        if not (hasattr(given, "__float__") and math.isfinite(given)):
            raise RunFailed(f"{origin}: eval.score returned {given!r:.60}; it must return a finite number")
        return float(given)
