"""`eval.score`, and samples, in validation, in `eval` and in the report."""

import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_distill.data.scores import Scorer, last_number
from nemo_distill.errors import RunFailed
from tests import reference, tiny
from tests.trial import Trial

ROWS = [{"prompt": f"<i>{'ask ' * n}", "completion": "<script>", "weight": n} for n in range(5)]
SCORE = """
from helper import TURN

def weighed(answer, row):
    return row["weight"] * ord(answer[TURN])

def broken(answer, row):
    return 1 / (row["weight"] - 3)

def silent(answer, row):
    pass
"""


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *[("It costs $1,250.50.", "1250.5"), ("So -7.", "-7"), ("pages 3-4", "4"), ("1,2,3", "3"), ("−$4", "-4")],
        *[(r"\boxed{10{,}000}", "10000"), ("about .5", "0.5"), ("Done.5", "5"), ("#### 18\n", "18"), ("None", None)],
    ],
)
def test_the_last_number(text, number):
    assert last_number(text) == (number and Decimal(number))


@settings(derandomize=True, database=None, max_examples=60)
@given(st.integers(-(10**20), 10**20), st.text("ab .,:\n"), st.booleans())
def test_any_whole_number_is_found(number, words, grouped):
    assert last_number(f"12 or {words} {number:{',' * grouped}} {words}") == number


def test_the_builtin_scores():
    assert [Scorer("exact")(answer, "Straße ", {}, "") for answer in (" STRASSE\n", "Straße.")] == [1, 0]
    assert [Scorer("number")(answer, "2 + 2 = 4", {}, "") for answer in ("4.0!", "4 or 5", "four")] == [1, 0, 0]


@pytest.fixture
def trial(pair, tmp_path):
    (tmp_path / "score.py").write_text(SCORE)
    (tmp_path / "helper.py").write_text("TURN = 1\n")
    data = {"validation": str(tiny.write_rows(tmp_path / "held.jsonl", [{"text": "No prompt."}, *ROWS])), "pack": True}
    sections = {"sampling": {"max_new_tokens": 4}, "eval": {"score": "score.py:weighed", "samples": 2}}
    return Trial.of(tmp_path, pair.recipe(data=data, train={"steps": 2, "eval_every": 1}, **sections))


def test_scores_and_samples(pair, trial, tmp_path, capsys):
    assert trial.command("run", f"eval.score={tmp_path}/score.py:broken") == 1
    assert (
        "held.jsonl:5: eval.score raised ZeroDivisionError: division by zero (score.py, line 8)"
        in capsys.readouterr().err
    )
    first, middle, last = trial.run().rows("validation")

    def answers(model):
        prompts = (tiny.tokenizer()(f"<s>user\n{row['prompt']}</s>\n<s>assistant\n").input_ids for row in ROWS)
        return [tiny.tokenizer().decode(reference.greedy(reference.load(model), prompt, 4)) for prompt in prompts]

    def score(texts):
        return sum(number * ord(text[1]) for number, text in enumerate(texts)) / len(ROWS)

    start, end, teacher = answers(pair.student), answers(trial.path / "hf"), answers(pair.teacher)
    assert (first["student_score"], last["student_score"]) == (score(start), score(end))
    assert first["teacher_score"] == last["teacher_score"] == score(teacher)
    assert "student_score" not in middle and last["student_stopped"] == 0 and last["scored_rows"] == 5
    samples = trial.folder.samples.rows()
    assert [(row["step"], row["origin"][-1]) for row in samples] == [(step, line) for step in range(3) for line in "24"]
    assert (samples[-1]["student"], samples[-1]["teacher"], samples[-1]["reference"]) == (
        end[2],
        teacher[2],
        "<script>",
    )
    page = (trial.path / "report.html").read_text()
    assert "Answers that stop" in page and "Student before training" in page
    assert "&lt;i&gt;ask ask" in page and "&lt;script&gt;" in page and "<script" not in page

    capsys.readouterr()
    assert trial.command("eval", "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["student_score"], found["teacher_score"]) == (score(end), score(teacher))
    assert [(one["student"], one["reference"]) for one in found["continuations"]] == [
        (end[n], "<script>") for n in (0, 2)
    ]
    with pytest.raises(RunFailed, match=r"f:1: eval\.score returned None"):
        Scorer(f"{tmp_path}/score.py:silent")("", None, {}, "f:1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("eval.score=bleu", "'bleu' is not a score"),
        ("eval.score=none.py:f", "none.py does not exist"),
        ("eval.score=score.py:other", "has no function other(answer, row)"),
        ("eval.score=number", "held.jsonl:2: the row's answer holds no number"),
        ("data.validation=builtin://pydoc", "no validation row has a prompt"),
    ],
)
def test_check_refuses_a_score_that_cannot_judge(trial, tmp_path, capsys, monkeypatch, override, message):
    monkeypatch.chdir(tmp_path)
    assert trial.command("check", override) == 2
    assert message in capsys.readouterr().err
