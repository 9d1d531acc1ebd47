"""The order of training, and how sources are blended."""

import collections
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_distill.data.order import Blend, shuffled
from tests.data.samples import answer, jsonl, prepared, texts

quick = settings(max_examples=50, derandomize=True, deadline=None)
seeds = st.integers(0, 2**32 - 1)
sources = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 100)), min_size=1, max_size=4)


@quick
@given(st.integers(1, 3000), seeds)
def test_a_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(np.arange(size), size, key).tolist()) == list(range(size))


def test_a_shuffle_keeps_no_trace_of_the_order():
    order = shuffled(np.arange(5000), 5000, key=1)
    assert abs(np.corrcoef(order, np.arange(5000))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


@quick
@given(sources, seeds, st.integers(0, 10**12), st.integers(0, 100))
def test_any_stretch_is_found_without_what_came_before_and_holds_the_shares(sources, seed, start, cut):
    sizes, weights = zip(*sources, strict=True)
    blend = Blend(sizes, list(map(Fraction, weights)), seed)
    stretch = blend.between(start, start + 100)
    assert stretch == blend.between(start, start + cut) + blend.between(start + cut, start + 100)
    counts = collections.Counter(source for source, _ in stretch)
    assert all(abs(counts[at] - 100 * weight / sum(weights)) <= len(sizes) for at, weight in enumerate(weights))


@quick
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), seeds, st.integers(0, 5))
def test_without_weights_an_epoch_holds_each_sequence_once(sizes, seed, epoch):
    found = Blend(sizes, list(map(Fraction, sizes)), seed).between(epoch * sum(sizes), (epoch + 1) * sum(sizes))
    assert sorted(found) == [(source, index) for source, size in enumerate(sizes) for index in range(size)]


def test_the_order_depends_on_the_seed_alone(corpus_of, monkeypatch, tmp_path):
    def order(corpus, seed, start=0):
        return [sequence.number for sequence in corpus.in_training_order(seed, start, start + 30)]

    first = corpus_of(texts([8] * 30), seq_length=8)
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / "elsewhere"))
    second = corpus_of(texts([8] * 30), seq_length=8)
    assert (order(first, 1), first.train.key) == (order(second, 1), second.train.key)
    assert order(first, 2) != order(first, 1) != order(first, 1, start=30)


def test_epochs(corpus_of):
    corpus = corpus_of(texts([8] * 30), seq_length=8)
    assert [corpus.sequences_in(epochs) for epochs in (0.001, 0.1, 1, 2.55)] == [1, 3, 30, 77]


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ((None, None, None), (0.125, 0.5, 0.375)),
        ((0.3, None, None), (0.3, 0.4, 0.3)),
        ((6, 1, 3), (0.6, 0.1, 0.3)),
    ],
)
def test_a_weight_is_a_share_of_tokens_however_full_the_sequences_are(plain, tmp_path, weights, expected):
    contents = [answer(5, 5)] * 4, texts([16] * 10), [answer(6, 6)] * 10
    train = [
        {"path": jsonl(tmp_path / f"{name}.jsonl", rows), "weight": weight, "channel": name}
        for name, rows, weight in zip("abc", contents, weights, strict=True)
    ]
    corpus = prepared(plain, train, validation=train[0]["path"], seq_length=16)
    tokens = collections.Counter()
    for sequence in corpus.in_training_order(0, 0, 1200):
        tokens[sequence.source.channel] += sequence.length
    assert [tokens[name] / tokens.total() for name in "abc"] == pytest.approx(expected, abs=0.003)
