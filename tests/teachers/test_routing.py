"""Which teacher a row gets, and what `generate` and `eval` do with several."""

import json
import re

import pytest

from nemo_distill import load_recipe
from nemo_distill.report.trackers import scalars
from nemo_distill.workflows.check import checked_plan
from tests import reference, tiny
from tests.data.test_indexed import write_pair
from tests.trial import Trial


def with_teachers(pair, folder, teachers, train, **sections):
    recipe = pair.recipe(**sections) | {"teacher": None, "teachers": teachers}
    recipe["data"] |= {"train": train, "validation": train}
    return Trial.of(folder, recipe)


@pytest.fixture
def two(pair):
    return {"maths": {"weights": str(pair.teacher)}, "code": {"weights": str(pair.student)}}


@pytest.mark.parametrize(
    ("teacher", "override", "message"),
    [
        (None, "seed=1", r"rows.jsonl:2: the row names no teacher"),
        ("Math", "data.train.0.teacher=code", r"rows.jsonl:2: the row's teacher 'Math' .* did you mean 'maths'"),
        ("code", "data.train.0.teacher=cod", "data.train.0.teacher: 'cod' is not among `teachers`; did you mean"),
        ("code", "teacher.weights=x", "teachers cannot stand beside teacher"),
        ("code", "teachers={a.b: {weights: x}}", "'a.b' is no name"),
        (
            "code",
            "teachers.code.parallel.tensor=3",
            "teachers.code.parallel.tensor=3 does not divide the teacher code's",
        ),
        ("code", "teachers.code.parallel.expert=2", "teachers.code.parallel.expert=2 needs a teacher with experts"),
    ],
)
def test_refusals(pair, two, tmp_path, capsys, teacher, override, message):
    rows = [{"text": "one", "teacher": "maths"}, {"text": "two", "teacher": teacher}]
    file = str(tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert with_teachers(pair, tmp_path, two, [{"path": file}]).command("check", override) == 2
    assert re.search(message, capsys.readouterr().err)


def test_megatron_files_need_their_sources_teacher(pair, two, tmp_path, capsys):
    trial = with_teachers(pair, tmp_path, two, write_pair(tmp_path / "rows", [[[5, 6, 7]], [[8, 9]]]))
    assert trial.command("check") == 2 and "rows of Megatron files name no teacher" in capsys.readouterr().err


def test_with_one_teacher_a_column_of_that_name_changes_nothing(pair, tmp_path, capsys):
    """So a cache that was filled before there were `teachers` stays valid."""
    file = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"teacher": "Ms Wren"} for row in pair.rows])
    trial = Trial.of(tmp_path, pair.recipe())
    plain, named = (
        checked_plan(load_recipe(trial.file, more), "run", False, True) for more in ([], [f"data.train={file}"])
    )
    assert plain.corpus.train.key == named.corpus.train.key
    assert "columns that are not used: `teacher`" in "".join(named.warnings)


def test_each_teacher_answers_its_rows_with_the_draws_of_any_other_kind(pair, models, server, tmp_path):
    """The same model thrice. A row's own teacher goes before its source's, and the output keeps both."""
    model, rows = {"weights": str(models("llama"))}, [{"prompt": text} for text in ("a", "Name a bird", "Où?", "2+2")]
    teachers = {"own": model | {"parallel": {"tensor": 2}}, "hf": model | {"backend": "transformers"}}
    teachers["far"] = {"url": server.url, "api": "sglang"}
    named = [row | {"Teacher": name} for row, name in zip(rows, (" hf ", "hf", "", "far"), strict=True)]
    train = [{"path": str(tiny.write_rows(tmp_path / "named.jsonl", named)), "teacher": "own"}]
    sampling = {"max_new_tokens": 5, "samples": 2}
    several = with_teachers(pair, tmp_path, teachers, train, sampling=sampling)
    data = {"train": str(tiny.write_rows(tmp_path / "plain.jsonl", rows))}
    one = Trial.of(tmp_path, pair.recipe(teacher=model, data=data, sampling=sampling), "one")
    written = []
    for trial in (several, one):
        file = trial.path.with_suffix(".jsonl")
        assert trial.command("generate", "--to", file) == 0
        written.append([json.loads(line) for line in file.read_text().splitlines()])
    assert [row.pop("Teacher").strip() for row in written[0]] == ["hf"] * 4 + ["own"] * 2 + ["far"] * 2
    assert written[0][:6] == written[1][:6] and written[0][0] != written[0][1]
    assert written[0][6] != written[0][7]  # A server draws in its own way, from a seed for each answer.


def test_eval_the_report_and_the_trackers_tell_of_each_teacher(pair, two, tmp_path, capsys):
    rows = [row | {"teacher": ("maths", "code")[n % 2], "channel": "ab"[n // 4]} for n, row in enumerate(pair.rows)]
    trial = with_teachers(pair, tmp_path, two, str(tiny.write_rows(tmp_path / "rows.jsonl", rows))).run("optim.lr=0")
    capsys.readouterr()
    assert trial.command("eval", "--json") == 0
    found, student = json.loads(capsys.readouterr().out), reference.load(pair.student)
    reference.assert_validation_equals(found["teachers"]["maths"], student, reference.load(pair.teacher), rows[::2])
    reference.assert_validation_equals(found["teachers"]["code"], student, student, rows[1::2])
    assert [part["target_tokens"] for part in found["channels"].values()] == [43, 35]
    assert "Teacher maths" in (trial.path / "report.html").read_text()
    assert scalars(trial.rows()[0])["train_teachers/code/loss"] == pytest.approx(0, abs=1e-6)
