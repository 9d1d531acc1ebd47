"""Sparse targets come back from their four-byte words to the stated precision."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_distill.cache.entries import MAX_VOCABULARY, decode, encode
from nemo_distill.errors import RunFailed


def _round_trip(ids, logits, vocab_size):
    """`logits` has one more column than `ids`, the bucket's."""
    wanted = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    words = encode(ids, wanted[:, :-1], wanted[:, -1], vocab_size)
    assert words.dtype == np.uint32 and words.shape == ids.shape
    read = decode(words, vocab_size)

    order = np.argsort(-wanted[:, :-1], 1, kind="stable")
    assert (read["indices"] == np.take_along_axis(ids, order, 1)).all()
    wanted[:, :-1] = np.take_along_axis(wanted, order, 1)
    found = np.column_stack([read["logprobs"], read["rest"]]).astype(np.float64)
    coarseness = max(2 ** np.ceil(np.log2(vocab_size)) / 262_144, 1e-3)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=0.01 * coarseness)
    assert (np.abs(np.exp(found) - np.exp(wanted)).sum(1) / 2 <= 0.001 * coarseness).all()
    np.testing.assert_allclose(np.exp(found).sum(1), 1, atol=1e-6)


@pytest.mark.parametrize("vocab_size", [64, 257, 49_152, 131_072, 131_073, 262_144, 262_145, MAX_VOCABULARY])
@pytest.mark.parametrize("k", [1, 14, 64])
def test_round_trip(vocab_size, k):
    random = np.random.default_rng(0)
    ids = np.tile(np.linspace(vocab_size - 1, 0, k).astype(np.int64), (3000, 1))
    logits = random.uniform(-1, 0, (3000, k + 1)) * random.choice([0.0, 0.1, 5.0, 20.0, 60.0], (3000, 1))
    logits[:, -1] = logits[:, :-1].max(1) + random.uniform(-60, np.log(vocab_size), 3000)
    _round_trip(ids, logits, vocab_size)


@settings(derandomize=True, deadline=None, database=None)
@given(
    vocab_size=st.integers(1, MAX_VOCABULARY),
    entries=st.lists(st.tuples(st.floats(0, 1), st.floats(-63, 0)), max_size=20),
    bucket=st.floats(-63, 13) | st.just(-np.inf),
)
def test_any_target_round_trips(vocab_size, entries, bucket):
    places, logits = zip(*entries, (1.0, 0.0), strict=True)
    _round_trip((np.array([places]) * (vocab_size - 1)).astype(np.int64), np.array([[*logits, bucket]]), vocab_size)


def test_unused_entries_stay_unused_and_tiny_ones_stay_above_zero():
    ids, logprobs = np.array([[-1, 9, 7, 0]]), np.array([[0.0, -200.0, -np.inf, 0.0]])
    read = decode(encode(ids, logprobs, np.array([-np.inf]), 10), 10)
    assert read["indices"].tolist() == [[0, 9, -1, -1]] and read["rest"].tolist() == [-np.inf]
    np.testing.assert_allclose(read["logprobs"], [[0, -64, -np.inf, -np.inf]], atol=1e-6)


def test_words_are_laid_out_as_documented():
    words = encode(np.array([[5, 262_143, -1]]), np.array([[-16.0, 0.0, 0.0]]), np.array([-4.0]), 262_144)
    codes = [round((2 + 4) / 12 * 16_382), round(4 / 8 * 16_382), 16_383]
    assert words.tolist() == [[262_143 << 14 | codes[0], 5 << 14 | codes[1], codes[2]]]


def test_no_tokens():
    read = decode(encode(np.empty((0, 3), np.int64), np.empty((0, 3)), np.empty(0), 100), 100)
    assert [value.shape for value in read.values()] == [(0, 3), (0, 3), (0,)]


@pytest.mark.parametrize(
    ("ids", "logprobs", "rest", "vocab_size", "error"),
    [
        ([1, 2], [-1, np.nan], -1, 10, RunFailed),
        ([1, 2], [-1, -1], np.nan, 10, RunFailed),
        ([-1, -1], [np.nan, np.nan], -np.inf, 10, RunFailed),
        ([1, 10], [-1, -1], -1, 10, ValueError),
        ([1, 2], [-1, -1], -1, MAX_VOCABULARY + 1, ValueError),
    ],
)
def test_what_cannot_be_stored_is_refused(ids, logprobs, rest, vocab_size, error):
    with pytest.raises(error):
        encode(np.array([ids]), np.array([logprobs]), np.array([rest]), vocab_size)
