import math

import pytest

from nemo_distill.report.verdict import count, number, verdict
from tests.report.samples import record


def cells(rows, **kind):
    return {figure.label: (figure.before, figure.after, figure.teacher) for figure in verdict(record(**kind), rows)}


def row(step, perplexity, **figures):
    return {"step": step, "student_ce": math.log(perplexity), "teacher_ce": math.log(10)} | figures


def test_language_model():
    rows = [row(0, 160, kl=2.0, top1_agreement=0.25), row(5, 99), row(10, 20, kl=0.5, top1_agreement=0.75)]
    assert cells(rows) == {
        "Parameters": ("", "96.45M", "176.1M"),
        "Size against the teacher": ("", "54.8%", ""),
        "KL to the teacher": ("2.000", "0.5000", ""),
        "Perplexity": ("160.0", "20.00", "10.00"),
        "Top-1 agreement": ("25.0%", "75.0%", ""),
        "Gap closed in cross-entropy": ("", "75.0%", ""),  # From four doublings behind to one.
    }


def test_one_row_or_none():
    assert list(cells([])) == ["Parameters", "Size against the teacher"]
    assert cells([row(0, 160)])["Perplexity"] == ("160.0", "", "10.00")
    assert cells([row(10, 20)])["Perplexity"] == ("", "20.00", "10.00")
    assert not any("Gap" in label for step in (0, 10) for label in cells([row(step, 20)]))


def test_a_student_that_passes_its_teacher_has_closed_the_gap():
    assert cells([row(0, 11), row(1, 5)])["Gap closed in cross-entropy"] == ("", "over 100%", "")


def test_no_teacher():
    rows = [{"step": 0, "student_ce": 0.0}, {"step": 1, "student_ce": 1e4}]
    assert cells(rows, teacher=False) == {"Parameters": ("", "96.45M", ""), "Perplexity": ("1.000", "inf", "")}


def test_a_student_that_starts_ahead_is_measured_by_kl_and_sparse_kl_says_so():
    found = cells([row(0, 9, kl=2.0, kl_from="top_k"), row(1, 9, kl=3.0, kl_from="top_k")])
    assert found["KL to the teacher (from top-k targets)"] == ("2.000", "3.000", "")
    assert found["Gap closed in KL (from top-k targets)"] == ("", "-50.0%", "")


def test_classifier_has_accuracy_and_no_perplexity():
    found = cells([row(3, math.e, accuracy=0.8, teacher_accuracy=0.9)], num_labels=3)
    assert found["Accuracy"] == ("", "80.0%", "90.0%")
    assert found["Cross-entropy"][1] == "1.000"
    assert "Perplexity" not in found


def test_regression_has_squared_error_and_no_agreement():
    shared = {"teacher_mse": 1.0, "mse_to_teacher": 0.5, "top1_agreement": 1.0}
    found = cells([shared | {"step": 0, "mse": 5.0}, shared | {"step": 1, "mse": 2.0}], num_labels=1)
    assert found["Squared error"] == ("5.000", "2.000", "1.000")
    assert found["Gap closed in squared error"][1] == "75.0%"
    assert "Top-1 agreement" not in found


@pytest.mark.parametrize(
    ("text", "expected"),
    [(number(0), "0"), (number(999.99), "1,000"), (number(3e-5), "3.00e-05"), (count(999_999_999), "1B")],
)
def test_numbers(text, expected):
    assert text == expected
