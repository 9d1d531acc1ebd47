"""Micro-batches: their layout, and weights that give each average exactly, however a batch is divided."""

import collections
import statistics

import numpy as np
import pytest

from nemo_distill.data.batches import Batcher
from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.forms import RowMaker
from nemo_distill.recipe.data import Data
from tests.data.samples import answer, jsonl, prepared, texts


def batches(sequences, size=1, ranks=1, **settings):
    """The micro-batches of all ranks."""
    settings = {"length_multiple": 1, "isolate_documents": True, "channels": []} | settings
    count = -(-len(sequences) // (size * ranks))
    batchers = [Batcher(size, rank, ranks, **settings) for rank in range(ranks)]
    return [batch for batcher in batchers for batch in batcher.micro_batches(sequences, count)]


def whole(split):
    return split.between(0, len(split))


# (labels, loss_scale, context_id); a target's loss is taken to be its label.
ROWS = [
    (list(range(1, 33)), 1.0, "x"),
    (list(range(100, 108)), 0.5, "x"),
    ([200, 250], 3.0, None),
    ([7], 1.0, 0),
    ([40, 50, 90], 0.0, None),
]


def reference(rows, average):
    groups = collections.defaultdict(list)
    for number, (labels, scale, context) in enumerate(rows):
        group = ("context", context) if average == "context" and context is not None else number
        groups[group].append(scale * statistics.fmean(labels))
    if average == "token":
        return statistics.fmean(scale * label for labels, scale, _ in rows for label in labels)
    return statistics.fmean(map(statistics.fmean, groups.values()))


def mean_loss(found):
    labels, weights = (np.concatenate([batch.per_target[name] for batch in found]) for name in ("labels", "weights"))
    return (labels * weights.astype(np.float64)).sum() / len(labels)


def records(rows):
    return [{"input_ids": [0, *ids], "loss_scale": scale, "context_id": context} for ids, scale, context in rows]


@pytest.mark.parametrize("average", ["token", "sequence", "context"])
@pytest.mark.parametrize(("pack", "seq_length"), [(False, 40), (True, 40), (True, 12)])
def test_averages_are_exact_over_the_global_batch(corpus_of, average, pack, seq_length):
    sequences = whole(corpus_of(records(ROWS), pack=pack, seq_length=seq_length).train)
    for size, ranks in [(1, 1), (4, 1), (1, 3), (2, 2)]:
        assert mean_loss(batches(sequences, size, ranks, average=average)) == pytest.approx(reference(ROWS, average))


@pytest.mark.parametrize("average", ["sequence", "context"])
def test_a_row_that_comes_twice_counts_twice(corpus_of, average):
    train = corpus_of(records(ROWS), pack=False).train
    found = batches(whole(train) + train.between(1, 3), average=average)
    assert mean_loss(found) == pytest.approx(reference(ROWS + ROWS[1:3], average))


@pytest.mark.parametrize(
    ("isolate", "cu_seqlens", "positions"),
    [
        (True, [0, 3, 6, 8, 10, 16], [0, 1, 2, 0, 1, 2, 0, 1, 0, 1]),
        (False, [0, 6, 10, 16], [0, 1, 2, 3, 4, 5, 0, 1, 2, 3]),
    ],
)
def test_spans_of_attention(corpus_of, isolate, cu_seqlens, positions):
    [batch] = batches(whole(corpus_of(texts([3, 5, 2]), seq_length=6).train), size=2, isolate_documents=isolate)
    assert (batch.cu_seqlens, batch.positions[:10].tolist(), batch.token_count) == (cu_seqlens, positions, 10)
    assert batch.target_indices.tolist() == list(range(9))
    assert batch.per_target["labels"].tolist() == batch.tokens[1:10].tolist()


def test_each_micro_batch_is_padded_alone_or_with_those_of_ranks_in_step(corpus_of):
    rows = whole(corpus_of([answer(60, 10), answer(1, 2), answer(9, 9), answer(1, 9)], pack=False).train)
    assert [len(batch.tokens) for batch in batches(rows, ranks=2)] == [128, 24, 8, 16]
    assert [len(batch.tokens) for batch in batches(rows, ranks=2, ranks_in_step=True)] == [128, 24, 128, 24]


def test_ranks_in_step_agree_on_the_length_also_without_a_sequence(corpus_of):
    rows = whole(corpus_of([answer(60, 10), answer(1, 2)], pack=False).train)
    found = batches(rows, ranks=3, length_multiple=6, ranks_in_step=True)
    assert [len(batch.tokens) for batch in found] == [192] * 3
    assert [len(batch.target_indices) for batch in found] == [10, 2, 0]
    assert found[2].cu_seqlens == [0, 192]


def test_channels_are_numbered_for_the_whole_corpus(plain, tmp_path):
    named = jsonl(tmp_path / "a.jsonl", [answer(1, 2, channel="math "), answer(1, 2)])
    bare = jsonl(tmp_path / "b.jsonl", [answer(1, 2)])
    corpus = prepared(
        plain, [{"path": named, "channel": "web"}, bare], validation={"path": bare, "channel": "held"}, pack=False
    )
    assert corpus.channels == ["held", "math", "web"]
    found = batches(whole(corpus.train), ranks=3, channels=corpus.channels)
    assert [batch.per_target["channels"].tolist() for batch in found] == [[2, 2], [3, 3], [0, 0]]


def test_log_probabilities_line_up_with_the_targets_that_are_kept(corpus_of):
    rows = [
        answer(2, 3, logprobs_indices=[[1], [2], [3]], logprobs_vals=[[-1], [-2], [-3]]),
        answer(1, 2, logprobs_indices=[[4, 5], [6]], logprobs_vals=[[-4, -5], [-6]]),
    ]
    [batch] = batches(whole(corpus_of(rows, seq_length=4, pack=False).train), size=2)
    batch.attach_row_logprobs()
    assert batch.per_target["indices"].tolist() == [[1, -1], [2, -1], [4, 5], [6, -1]]
    assert batch.per_target["logprobs"].tolist() == [[-1, -np.inf], [-2, -np.inf], [-4, -5], [-6, -np.inf]]


def test_a_classifiers_target_is_the_last_token_that_is_kept(plain, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"text": "abcdefgh", "label": 1}, {"text": "a", "label": 0}])
    data = Data(train=path, validation=path, seq_length=4)
    corpus = prepare_corpus(data, RowMaker(plain, "single_label", 2), lambda name, tokens: None)
    [batch] = batches(whole(corpus.train), size=2)
    assert (batch.target_indices.tolist(), batch.per_target["classes"].tolist()) == ([3, 4], [[0, 1], [1, 0]])
    assert corpus.train.statistics["target_tokens"] == 2
