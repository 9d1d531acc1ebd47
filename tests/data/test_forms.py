"""Each form of row, and the fields that any row may add."""

import numpy as np
import pytest

from nemo_distill.errors import BadInput
from tests.data.samples import byte_tokenizer, marked, row_of


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "abc"}, "a«bc</s>»"),
        ("abc", "a«bc</s>»"),
        ({"text": "abc</s>"}, "a«bc</s>»"),
        ({"prompt": "2+2=", "completion": 4}, "2+2=«4</s>»"),
        ({"input": "q ", "output": "a"}, "q «a</s>»"),
        ({"instruction": "do", "input": "it", "output": "a", "text": "a rendering"}, "do\n\nit«a</s>»"),
        ({"instruction": "do", "input": float("nan"), "output": "a", "system": "s"}, "s\n\ndo«a</s>»"),
        ({"text": "ab", "messages": None, "prompt": "", "completion": ""}, "a«b</s>»"),
    ],
)
def test_forms_without_a_template(plain, record, expected):
    assert marked(plain, row_of(plain, record)) == expected


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "ab"}, "<s>«ab</s>»"),
        ({"text": "<s>ab"}, "<s>«ab</s>»"),
        ({"prompt": "<s>q", "completion": "a"}, "<s>q«a</s>»"),
    ],
)
def test_one_start_token(tmp_path, record, expected):
    tokenizer = byte_tokenizer(tmp_path, adds_bos=True)
    assert marked(tokenizer, row_of(tokenizer, record)) == expected


def test_ids_are_taken_as_they_are(corpus_of):
    rows = [{"input_ids": [5, 6, 7, 8], "labels": [5, -100, 9, 8], "loss_scale": [0, 1, 2, 3]}, {"input_ids": [1, 2]}]
    labelled, bare = corpus_of(rows).train.between(0, 1)[0].segments
    assert (labelled.tokens.tolist(), labelled.labels.tolist()) == ([5, 6, 7, 8], [-100, 9, 8, -100])
    assert labelled.scale[:3].tolist() == [1, 2, 3]
    assert (bare.tokens.tolist(), bare.labels.tolist()) == ([1, 2], [2, -100])


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q"},
        {"prompt": "q", "completion": " "},
        {"input": "q", "output": None},
        {"text": ""},
        {"messages": []},
        {"messages": [{"role": "user", "content": "q"}]},
        {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": None}]},
        {"input_ids": []},
        {"input_ids": [1, 2], "labels": [1, -100]},
    ],
)
def test_rows_without_an_answer_have_no_targets(smollm, record):
    assert row_of(smollm, record).target_count == 0


@pytest.mark.parametrize(
    ("record", "student", "teacher"),
    [
        ({"prompt": "q", "completion": "a"}, "q«a</s>»", "hint\n\nq«a</s>»"),
        ({"text": "ab"}, "a«b</s>»", "hint\n\na«b</s>»"),
        ({"input_ids": [64, 65]}, "a«b»", "hint\n\na«b»"),
    ],
)
def test_only_the_teacher_sees_the_context(plain, record, student, teacher):
    row = row_of(plain, record | {"context": "hint"})
    assert (marked(plain, row), marked(plain, row, "teacher_")) == (student, teacher)


@pytest.mark.parametrize(
    ("task", "label", "expected"),
    [
        ("single_label", 1, [0, 1]),
        ("single_label", "0", [1, 0]),
        ("multi_label", [1, 0.5], [1, 0.5]),
        ("regression", [-3, 2.5], [-3, 2.5]),
        ("single_label", None, [np.nan, np.nan]),
    ],
)
def test_a_classifier_reads_the_text_as_the_tokenizer_gives_it(plain, task, label, expected):
    row = row_of(plain, {"text": "abc", "label": label}, task=task, num_labels=2)
    assert (row.columns["tokens"].tolist(), row.target_count) == (plain.pretrained("abc").input_ids, 1)
    np.testing.assert_array_equal(row.columns["label"], expected)


@pytest.mark.parametrize(
    ("task", "label"), [("single_label", 2), ("single_label", "yes"), ("multi_label", [2, 0]), ("regression", 1.0)]
)
def test_labels_that_do_not_fit_the_head(plain, task, label):
    with pytest.raises(BadInput, match=r"rows\.jsonl:7: `label`"):
        row_of(plain, {"text": "a", "label": label}, task=task, num_labels=2)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "q", "answer": "a"}, "has question, answer. Name your columns in the source's `fields`"),
        ({"completion": "a"}, "an answer needs its prompt"),
        ({"text": ["a"]}, "`text` must be text"),
        ({"text": "a\ud83d"}, "half a surrogate pair"),
        ({"input_ids": [1, 2], "context": "\ud83d"}, "half a surrogate pair"),
        ({"messages": [{"role": "user", "content": "q"}]}, "needs a chat template"),
        ({"input_ids": [1, 999]}, "the id 999, outside the tokenizer's 0 to 260"),
        ({"input_ids": [1.5, 2]}, "list of whole numbers"),
        ({"input_ids": [[1], [2, 3]]}, "list of whole numbers"),
        ({"input_ids": [1, 2], "labels": [2]}, "must line up"),
        ({"text": "ab", "loss_scale": [1, 1]}, "2 numbers for 3 tokens"),
        ({"text": "ab", "loss_scale": -1}, "not negative"),
        ({"text": "ab", "loss_scale": 1e300}, "finite"),
        ({"text": "ab", "loss_scale": "0,5"}, "`loss_scale` must be"),
        ({"text": "a", "logprobs_indices": [[1]]}, "come together"),
        ({"text": "ab", "logprobs_indices": [[1]], "logprobs_vals": [[0]]}, "2 target tokens, but 1 lists"),
        ({"text": "a", "logprobs_indices": [[1]], "logprobs_vals": [[0.7]]}, "log-probability of 0 or less"),
    ],
)
def test_bad_rows_are_named_with_line_and_cause(plain, record, message):
    with pytest.raises(BadInput, match=rf"^rows\.jsonl:7: .*{message}"):
        row_of(plain, record)


def test_tokenizers_must_number_tokens_alike(plain, tmp_path):
    letters = sorted(plain.vocabulary, key=plain.vocabulary.get)[:256]
    plain.require_agreement(byte_tokenizer(tmp_path / "renamed", end="<eot>"), "student", "take another")
    with pytest.raises(BadInput, match=r"'!' is 0 in the first and 255 in the second.*take another"):
        plain.require_agreement(
            byte_tokenizer(tmp_path / "reversed", alphabet=letters[::-1]), "student", "take another"
        )
