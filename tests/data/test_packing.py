"""Rows into sequences: nothing lost, nothing twice, and the counts say what the sequences hold."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_distill.data import packing
from nemo_distill.errors import BadInput
from tests.data.samples import EOS, answer, segments, texts

quick = settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def predictions(split):
    """(row, token, label) of each target."""
    return sorted(
        (segment.row[1], token, label)
        for segment in segments(split)
        for token, label in zip(segment.tokens.tolist(), segment.labels.tolist(), strict=True)
        if label != -100
    )


def mixed(shapes, plain):
    """Records of three kinds, each with its tokens and the place of its first target."""
    for number, (kind, length) in enumerate(shapes):
        text = "".join(chr(33 + (number * 7 + at) % 90) for at in range(length - 1))
        tokens = [*plain.pretrained(text).input_ids, EOS]
        half = length // 2
        forms = {"text": {"text": text}, "ids": {"input_ids": tokens}}
        forms["answer"] = {"prompt": text[: half - 1], "completion": text[half - 1 :]}
        yield forms[kind], tokens, half - 1 if kind == "answer" else 1


@quick
@given(
    shapes=st.lists(st.tuples(st.sampled_from(["text", "ids", "answer"]), st.integers(4, 15)), min_size=1, max_size=12),
    seq_length=st.integers(7, 20),
    pack=st.booleans(),
    mask_eod=st.booleans(),
)
def test_sequences_hold_each_target_once(corpus_of, plain, monkeypatch, shapes, seq_length, pack, mask_eod):
    monkeypatch.setattr(packing, "_BLOCK", 5)
    rows = list(mixed(shapes, plain))
    train = corpus_of([record for record, _, _ in rows], seq_length=seq_length, pack=pack, mask_eod=mask_eod).train
    expected = [
        (row, tokens[at - 1], tokens[at])
        for row, (record, tokens, first) in enumerate(rows)
        for at in range(first, min(len(tokens), seq_length) if "prompt" in record else len(tokens))
    ]
    if pack and not mask_eod:
        documents = [row for row, (record, _, _) in enumerate(rows) if "text" in record]
        expected += [(row, EOS, rows[following][1][0]) for row, following in itertools.pairwise(documents)]
    assert predictions(train) == sorted(expected)
    assert (train.statistics["rows"], train.statistics["target_tokens"]) == (len(rows), len(expected))
    sequences = train.between(0, len(train))
    assert all(0 < sequence.length <= seq_length and (pack or len(sequence.segments) == 1) for sequence in sequences)
    with_prompt = [segment.row for segment in segments(train) if "prompt" in rows[segment.row[1]][0]]
    assert len(with_prompt) == len(set(with_prompt))


@quick
@given(st.lists(st.integers(1, 30), max_size=60))
def test_best_fit_leaves_no_two_bins_that_could_be_one(lengths):
    bins = packing.best_fit(lengths, 30)
    assert sorted(itertools.chain(*bins)) == list(range(len(lengths)))
    loads = sorted(sum(lengths[index] for index in members) for members in bins)
    assert max(loads, default=0) <= 30
    assert len(loads) < 2 or loads[0] + loads[1] > 30


def test_text_fills_every_sequence_but_the_last(corpus_of):
    train = corpus_of(texts([5, 30, 2, 7]), seq_length=8).train
    assert [sequence.length for sequence in train.between(0, len(train))] == [8] * 5 + [4]


def test_rows_of_a_few_hundred_tokens_waste_under_five_percent(corpus_of):
    lengths = np.random.default_rng(0).lognormal(5.3, 0.3, 600).astype(int)
    train = corpus_of([{"input_ids": [1] * length} for length in lengths], seq_length=1024).train
    assert train.filled == lengths.sum() / (1024 * len(train)) > 0.95


@pytest.mark.parametrize(
    ("overlong", "expected"),
    [
        ("truncate", {"rows": 2, "tokens": 12, "target_tokens": 7, "truncated_rows": 1, "skipped_rows": 2}),
        ("skip", {"rows": 1, "tokens": 4, "target_tokens": 2, "truncated_rows": 0, "skipped_rows": 3}),
    ],
)
def test_overlong_rows_and_rows_without_an_answer_are_counted(corpus_of, overlong, expected):
    rows = [answer(2, 2), answer(3, 20), answer(8, 2), {"prompt": "q"}]
    assert corpus_of(rows, seq_length=8, overlong=overlong).train.statistics == expected


def test_truncation_keeps_the_start(corpus_of, plain):
    [segment] = segments(corpus_of([answer(3, 20)], seq_length=6).train)
    assert plain.pretrained.decode(segment.tokens) == "pppaaa"
    assert (segment.labels != -100).tolist() == [False, False, True, True, True, False]


def test_overlong_error_names_the_line(corpus_of):
    with pytest.raises(BadInput, match=r"\.jsonl:3: the row has 9 tokens, and data.seq_length is 8"):
        corpus_of([*texts([50]), answer(4, 4), answer(4, 5)], seq_length=8, overlong="error")


@pytest.mark.parametrize("validation", [None, texts([3])])
@pytest.mark.parametrize("rows", [[], [{"prompt": "q"}] * 3, [answer(9, 2)] * 3])
def test_a_source_of_which_nothing_is_left_is_refused(corpus_of, rows, validation):
    with pytest.raises(BadInput, match=r"data\.train: nothing is left of .*\.jsonl"):
        corpus_of(rows, validation=validation, seq_length=8)


def test_validation_is_held_out_by_whole_rows(corpus_of):
    corpus = corpus_of(texts([10] * 200), validation=None, seq_length=8)
    train, validation = ({segment.row[1] for segment in segments(split)} for split in (corpus.train, corpus.validation))
    assert (len(validation), sorted(train | validation), train & validation) == (10, list(range(200)), set())
    assert max(validation) - min(validation) > 100


def test_one_row_cannot_be_both_trained_on_and_held_out(corpus_of):
    with pytest.raises(BadInput, match=r"too few rows.*set data\.validation"):
        corpus_of(texts([100]), validation=None)


@pytest.mark.parametrize("own", [True, False])
@pytest.mark.parametrize(("lengths", "expected"), [([10] * 200, 30), ([900] * 3, 35)])
def test_validation_tokens_is_the_most_that_is_used(corpus_of, lengths, own, expected):
    rows = texts(lengths)
    validation = corpus_of(rows, validation=rows if own else None, validation_tokens=35, seq_length=16).validation
    assert sum(len(segment.tokens) for segment in segments(validation)) == validation.statistics["tokens"] == expected
    assert len(predictions(validation)) == validation.statistics["target_tokens"]


@pytest.mark.parametrize(("lengths", "expected"), [([10, 500] * 20, 10), ([3, 500, 600], 1)])
def test_long_rows_do_not_leave_validation_nearly_empty(corpus_of, lengths, expected):
    counts = corpus_of(texts([3]), validation=texts(lengths), validation_tokens=100).validation.statistics
    assert (counts["rows"], counts["tokens"]) == (expected, 100)


def test_validation_sees_the_same_pieces_packed_or_not(corpus_of, plain):
    rows = [record for record, _, _ in mixed([("text", 40), ("answer", 9), ("ids", 17), ("text", 5)] * 3, plain)]
    packed, unpacked = (corpus_of(rows, validation=rows, seq_length=16, pack=pack).validation for pack in (True, False))
    pieces = [sorted((s.tokens.tolist(), s.labels.tolist()) for s in segments(split)) for split in (packed, unpacked)]
    assert pieces[0] == pieces[1]
    assert packed.statistics == unpacked.statistics
    assert len(packed) < len(unpacked)


def test_the_teachers_view_has_the_students_targets_also_when_truncated(corpus_of, plain):
    train = corpus_of([answer(2, 9, context="hint"), answer(1, 2)], seq_length=6).train
    student, teacher = segments(train), segments(train, with_context=True)
    assert plain.pretrained.decode(teacher[0].tokens) == "hint\n\nppaaa"
    for ours, theirs in zip(student, teacher, strict=True):
        assert ours.labels[ours.labels != -100].tolist() == theirs.labels[theirs.labels != -100].tolist()
