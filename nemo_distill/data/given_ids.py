"""Rows that come tokenised: their targets by `labels` or masks, their padding, and the rows packed in them."""

import dataclasses
from typing import Any

import numpy as np

from nemo_distill.data import rows
from nemo_distill.data.notes import Notice
from nemo_distill.data.records import TARGET_MASK, Reading, from_json
from nemo_distill.data.rows import NO_TARGET, Array

_LEAST_SHIFTED = 4  # targets, below which labels may equal the next tokens by chance


@dataclasses.dataclass
class Labelled:
    """Tokens with what is learnt from them."""

    tokens: Array
    labels: Array
    weights: Array | None = None
    """One a token, unless all are 1."""
    has_prompt: bool = True
    places: Array | None = None
    """Which of the record's `input_ids` these are, unless all."""
    answers: list[range] = dataclasses.field(default_factory=list)
    """The tokens of each answer, or of a text. Rows of ids do not say."""


def _per_token(reading: Reading, name: str, count: int) -> Array | None:
    """A column of one number a token, none of them negative. Anything else stays unused."""
    if not reading.first(name):
        return None
    try:
        values = rows.numbers(from_json(reading.peek(name)), name)
    except ValueError:
        return None
    if len(values) != count or not ((values >= 0) & (values < 1e30)).all():
        return None
    reading.take(name)
    return values


def _mask(reading: Reading, count: int) -> Array:
    """The product of the masks that mark targets."""
    mask = np.ones(count)
    for name in (name for name in reading.record if TARGET_MASK.fullmatch(name) and reading.first(name)):
        if (values := _per_token(reading, name, count)) is not None:
            # In NeMo's packed files a mask marks the positions that predict, not the tokens that are predicted.
            mask *= np.roll(values, 1) if name == "loss_mask" and reading.first("seq_start_id") else values
        elif reading.peek("labels") is None and not name.startswith("mask"):
            raise ValueError(
                f"{reading.column(name)} must be a 0 or 1 for each of the {count} `input_ids`; line them up, or give "
                "`labels`"
            )
    if type(start := from_json(reading.peek("answer_start_idx"))) is int and start >= 0:
        reading.take("answer_start_idx")
        mask[:start] = 0
    return mask


def _whole_numbers(given: Any) -> list[int]:
    given = from_json(given)
    return given if isinstance(given, list) and all(type(item) is int and item >= 0 for item in given) else []


def _documents(reading: Reading, count: int, attention: Array | None) -> Array:
    """For each token, the number of the row that it belonged to before rows were packed."""
    is_first = np.zeros(count + 1, bool)
    if (positions := _per_token(reading, "position_ids", count)) is not None:
        steps = np.diff(positions)
        is_first[1 : count - 1] |= (steps[:-1] <= 0) & (steps[1:] == 1)  # Padding does not count up.
        if (steps > 1).any():
            reading.used.remove("position_ids")
    if (lengths := _whole_numbers(reading.peek("seq_lengths"))) and sum(lengths) <= count:
        is_first[np.cumsum(lengths)] = True
        reading.take("seq_lengths")
    if (starts := _whole_numbers(reading.peek("seq_start_id"))) and max(starts) <= count:
        is_first[starts] = True
        reading.take("seq_start_id")
    if attention is not None and attention.max() > 1:  # axolotl and LLaMA-Factory number the rows in this mask.
        is_first[1:count] |= attention[1:] != attention[:-1]
    if attention is not None:
        is_first[:count] &= attention > 0
    return np.cumsum(is_first[:count])


def given_ids(reading: Reading, vocab_size: int, is_classified: bool) -> list[Labelled]:
    tokens = labels = rows.token_ids(reading.take("input_ids") or [], "input_ids", vocab_size)
    count, has_labels = len(tokens), reading.peek("labels") is not None and not is_classified
    if has_labels:
        labels = rows.token_ids(reading.take("labels"), "labels", vocab_size, also=NO_TARGET)
        if len(labels) != count:
            raise ValueError(f"`labels` has {len(labels)} ids and `input_ids` {count}; they must line up")
        if _seem_shifted(tokens, labels):
            reading.notes.add((Notice.SHIFTED, ""))
    if reading.record.keys() <= {"input_ids", "labels"}:
        return [Labelled(tokens, labels, has_prompt=has_labels)]
    for name, says_nothing in (("length", count), ("token_type_ids", [0] * count)):
        if name in reading.record and from_json(reading.peek(name)) == says_nothing:
            reading.take(name)
    attention = _per_token(reading, "attention_mask", count)
    kept = np.ones(count, bool) if attention is None else attention > 0
    padding = np.arange(count) > np.flatnonzero(kept).max(initial=-1)
    if has_labels and (labels[padding] == NO_TARGET).all():
        kept |= padding  # No target can see it.
    mask = np.ones(count) if is_classified else _mask(reading, count)
    labels = np.where(mask > 0, labels, NO_TARGET)
    documents = _documents(reading, count, attention)
    if (is_classified or reading.first("logprobs_indices", "context")) and len(set(documents[kept])) > 1:
        reading.used -= {"position_ids", "seq_lengths", "seq_start_id"}  # What the row brings is for the whole of it.
        documents[:] = 0
    places = np.flatnonzero(kept)
    found = []
    for part in np.split(places, np.flatnonzero(np.diff(documents[places])) + 1):
        weights = None if (mask[part] == (mask[part] > 0)).all() else mask[part]
        is_masked, where = has_labels or not mask[part][1:].all(), None if len(part) == count else part
        found.append(Labelled(tokens[part], labels[part], weights, is_masked, where))
    return found


def _seem_shifted(tokens: Array, labels: Array) -> bool:
    places = np.flatnonzero(labels[:-1] != NO_TARGET)
    ours = labels[places]
    return len(places) >= _LEAST_SHIFTED and (ours == tokens[places + 1]).all() and bool((ours != tokens[places]).any())
