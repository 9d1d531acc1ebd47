"""A tokenised row, and the checks on the numbers that a record brings along."""

import dataclasses
import enum
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_distill.data.notes import Note

NO_TARGET = -100
Array = NDArray[Any]
_NO_CHANCE = -1000  # A log-probability below this is that of padding.


class Kind(enum.IntEnum):
    """How a row may be laid into sequences."""

    TEXT = 0  # flows on from one sequence into the next
    TOKENS = 1  # stays together if it fits, and is cut into windows if not
    WHOLE = 2  # is never split


@dataclasses.dataclass
class Row:
    kind: Kind
    channel: str | None = None
    context_id: str | None = None
    columns: dict[str, Array] = dataclasses.field(default_factory=dict)
    """Arrays named as in `COLUMNS`. `tokens` is always there; without `labels`, the tokens are the labels."""
    notes: set[Note] = dataclasses.field(default_factory=set)
    ends: list[int] = dataclasses.field(default_factory=list)
    """The end tokens of its answers, or of its text."""
    answers: list[range] = dataclasses.field(default_factory=list)
    answers_with_context: list[range] = dataclasses.field(default_factory=list)
    """Where its answers lie in `tokens`, and in `teacher_tokens`. They are not stored."""

    @property
    def target_count(self) -> int:
        if "label" in self.columns:
            return min(len(self.columns["tokens"]), 1)
        return int(np.count_nonzero(self.columns.get("labels", self.columns["tokens"])[1:] != NO_TARGET))


COLUMNS = {
    "tokens": "<i4",
    "labels": "<i4",
    "loss_scale": "<f4",  # one number, or one a token
    "teacher_tokens": "<i4",  # the row with its context
    "teacher_labels": "<i4",
    "logprobs_indices": "<i4",  # [targets, k] flattened; -1 fills a short list
    "logprobs_vals": "<f4",
    "label": "<f4",  # a classifier's [num_labels] target; NaN if the row has none
    "prompt": "<i4",  # what a model is given to write the row's last answer; kept where answers are to be written
    "teacher_prompt": "<i4",  # the prompt with the row's context, or under the teacher's own tokenizer
    "unanswered": "u1",  # a single 1: the row is a prompt alone, and an end token stands in for its answer
    "teacher": "u1",  # the name, in UTF-8, of the row's own entry of `teachers`
    "cross_tokens": "<i4",  # the row under the teacher's own tokenizer
    "cross_flags": "u1",  # for each of those, the bits of `crossing.pairs.Flag`
    "pair_flags": "u1",  # the same for each of `tokens`
    "anchors": "<i4",  # for each of `tokens`, the last of `cross_tokens` that starts no later in an answer
    "frames": "u1",  # in JSON, for student and teacher: the text between `prompt` and an answer, and the end token
}


def numbers(given: Any, name: str, whole: bool = False) -> Array:
    """A flat list of numbers, or an error that names the field."""
    try:
        array = np.asarray(given)
    except ValueError:
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in ("iu" if whole else "iufb")):
        raise ValueError(f"`{name}` must be a list of {'whole ' if whole else ''}numbers, not {str(given)[:60]}")
    return array.astype(np.int64 if whole else np.float64)


def token_ids(given: Any, name: str, vocab_size: int, also: int = 0) -> Array:
    ids = numbers(given, name, whole=True)
    if (wrong := ids[((ids < 0) | (ids >= vocab_size)) & (ids != also)]).size:
        raise ValueError(
            f"`{name}` holds the id {wrong[0]}, outside the tokenizer's 0 to {vocab_size - 1}; tokenise the data with "
            "the run's tokenizer"
        )
    return ids


def loss_scale(given: Any, tokens: int) -> Array:
    scale = numbers(given if isinstance(given, list) else [given], "loss_scale")
    if isinstance(given, list) and len(scale) != tokens:
        raise ValueError(f"`loss_scale` has {len(scale)} numbers for {tokens} tokens; give one number, or one a token")
    if not ((scale >= 0) & (scale <= np.finfo(np.float32).max)).all():
        raise ValueError("`loss_scale` must be finite, and not negative")
    return scale


def _without_padding(ids: Any, values: Any, vocab_size: int) -> tuple[Any, Any]:
    """One target's ids and values without the padding, which has no probability. Valid, distinct ids all stay."""
    if not (isinstance(ids, list) and isinstance(values, list) and len(ids) == len(values)):
        return ids, values
    are_ids = all(type(one) is int and 0 <= one < vocab_size for one in ids)
    if are_ids and len(set(ids)) == len(ids) and None not in values:
        return ids, values
    is_real = [not (value is None or (isinstance(value, int | float) and value < _NO_CHANCE)) for value in values]
    return list(itertools.compress(ids, is_real)), list(itertools.compress(values, is_real))


def logprobs(indices: Any, values: Any, targets: int, vocab_size: int) -> dict[str, Array]:
    if not (isinstance(indices, list) and isinstance(values, list)):
        raise ValueError("`logprobs_indices` and `logprobs_vals` come together, each with one list a target token")
    if not len(indices) == len(values) == targets:
        raise ValueError(
            f"the row has {targets} target tokens, but {len(indices)} lists in `logprobs_indices` and {len(values)} in "
            "`logprobs_vals`; give one list a target token, the end token included"
        )
    entries = [_without_padding(item, given, vocab_size) for item, given in zip(indices, values, strict=True)]
    ids, values = [token_ids(item, "logprobs_indices", vocab_size) for item, _ in entries], [one for _, one in entries]
    table = np.full((targets, max(1, *map(len, ids))), -1)
    table_values = np.full(table.shape, -np.inf)
    for target, (item, given) in enumerate(zip(ids, values, strict=True)):
        logs = numbers(given, "logprobs_vals")
        if len(logs) != len(item) or len(set(item.tolist())) != len(item) or not (logs <= 1e-3).all():
            raise ValueError(f"target token {target} needs distinct ids, each with a log-probability of 0 or less")
        table[target, : len(item)], table_values[target, : len(item)] = item, logs
    return {"logprobs_indices": table.ravel(), "logprobs_vals": table_values.ravel()}


def class_target(given: Any, task: str, num_labels: int) -> Array:
    """A label as one number for each of the head's outputs."""
    if given is None:
        return np.full(num_labels, np.nan)
    values = numbers(given if isinstance(given, list) else [given], "label")
    if task == "single_label":
        if len(values) != 1 or values[0] not in range(num_labels):
            raise ValueError(f"`label` is {given}; with num_labels={num_labels} it must be from 0 to {num_labels - 1}")
        return np.asarray(np.arange(num_labels) == values[0])
    if len(values) != num_labels or not np.isfinite(values).all():
        raise ValueError(f"`label` is {given}; with num_labels={num_labels} it must be {num_labels} finite numbers")
    if task == "multi_label" and not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"`label` is {given}; for multi_label each of its {num_labels} numbers is from 0 to 1")
    return values
