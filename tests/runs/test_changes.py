"""A run and a cache are compared with a recipe by content, nulls included, wherever the files now lie."""

import dataclasses
import datetime
import json
import os
import re
import shutil

import pytest

from nemo_distill.cli import main
from nemo_distill.recipe.loading import LAST_RECIPE
from tests import tiny
from tests.launch.runs import assert_identical
from tests.trial import Trial

STOP = ("run", "train.time_limit=0.001s")


@pytest.fixture
def project(pair, tmp_path):
    """Copies of the inputs, with a teacher that has a window."""
    (folder := tmp_path / "project").mkdir()
    teacher = tiny.save_model(folder / "teacher", "mistral", sliding_window=4)
    student, data = shutil.copytree(pair.student, folder / "student"), shutil.copy(pair.data, folder / "rows.jsonl")
    return dataclasses.replace(pair, teacher=teacher, student=student, data=data)


def refusal(trial, capsys, *arguments):
    assert trial.command(*arguments) == 2
    return capsys.readouterr().err


def test_a_setting_that_becomes_null_or_an_edited_config_is_a_change(project, tmp_path, capsys):
    live = Trial.of(tmp_path, project.recipe(train={"steps": 2}), "live")
    cached = Trial.of(tmp_path, project.recipe(teacher={"cache": {"path": str(tmp_path / "cache")}}), "cached")
    assert (live.command(*STOP), cached.command("cache")) == (75, 0)
    for trial in (live, cached):
        assert "window_size: [3, 0] -> not set" in refusal(trial, capsys, "check", "teacher.config={window_size: null}")
    config = project.teacher / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 500}))
    assert "the teacher's rotary_base: 10000.0 -> 500.0" in refusal(live, capsys, "run")


def test_a_run_knows_its_cache_by_content(project, tmp_path, capsys):
    cache = tmp_path / "cache"
    trial = Trial.of(tmp_path, project.recipe(teacher={"cache": {"path": str(cache)}}, train={"steps": 3}))
    assert (trial.command("cache"), trial.command(*STOP)) == (0, 75)
    cache.rename(tmp_path / "moved")
    assert trial.command("cache", "train.precision=bf16") == trial.command("check") == 0
    assert trial.command(*STOP) == 75
    assert "was filled again" in capsys.readouterr().out
    shutil.rmtree(cache)
    project.teacher.rename(tmp_path / "first teacher")
    tiny.save_model(project.teacher, "mistral", seed=9, sliding_window=4)
    assert trial.command("cache") == 0
    assert "teacher.cache: its content has changed" in refusal(trial, capsys, "run")
    trial.run(f"teacher.cache.path={tmp_path / 'moved'}", f"teacher.weights={tmp_path / 'first teacher'}")


def test_a_run_goes_on_after_it_and_its_inputs_have_moved(project, tmp_path, capsys):
    recipe = project.recipe(train={"steps": 4, "eval_every": 4})
    whole, trial = Trial.of(tmp_path, recipe, "whole").run(), Trial.of(project.data.parent, recipe)
    assert trial.command(*STOP) == 75
    moved = Trial(project.data.parent.rename(tmp_path / "moved") / trial.file.name)
    assert main(["run", str(moved.path), STOP[1]]) == 75
    assert main(["run", str(moved.path / "recipe.yaml"), STOP[1]]) == 75
    assert moved.folder.checkpoint_steps() == [2, 3] and not project.data.parent.exists()

    other = tiny.save_model(tmp_path / "other", seed=5, num_hidden_layers=4, tie_word_embeddings=True)
    assert main(["check", str(moved.path), f"student.weights={other}"]) == 2
    assert "student.weights: its content has changed" in capsys.readouterr().err
    student, rows = ((tmp_path / "moved" / name).rename(tmp_path / name) for name in ("student", "rows.jsonl"))
    paths = (f"student.weights={student}", f"data.train={rows}", f"data.validation={rows}")
    assert main(["run", str(moved.path), *paths, "train.time_limit=null"]) == 0
    assert_identical(moved, whole)


def test_edits_of_a_runs_own_recipe_count(project, tmp_path, capsys):
    trial = Trial.of(tmp_path, project.recipe(train={"steps": 2}))
    assert trial.command(*STOP) == 75
    written = (own := trial.path / "recipe.yaml").read_text()
    own.write_text(written.replace(" lr: 0.001", " lr: 0.5"))
    assert main(["run", str(own)]) == 2
    assert "optim.lr: 0.001 -> 0.5" in capsys.readouterr().err
    own.write_text(own.read_text().replace(f"output_dir: {trial.path}", f"output_dir: {tmp_path / 'again'}"))
    assert main(["check", str(own)]) == 0
    assert str(tmp_path / "again") in capsys.readouterr().out

    tiny.save_model(project.student, seed=7, num_hidden_layers=4, tie_word_embeddings=True)
    trial.run()
    assert "has changed since this run began" in capsys.readouterr().out
    tiny.save_model(project.teacher, "mistral", seed=9, sliding_window=4)
    tiny.write_rows(project.data, tiny.uneven_rows(seed=1))
    assert trial.command("eval", "--samples", 0) == 0
    assert re.findall(r"(\S+) has changed since", capsys.readouterr().err) == ["data.validation", "teacher.weights"]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_what_rests_on_a_finished_run_goes_on_from_its_shelved_student(pair, tmp_path, family):
    model = {"weights": str(tiny.save_model(tmp_path / "model", family))}
    first = Trial.of(tmp_path, pair.recipe(student=model), "first").run()
    teacher, student = {"cache": {"path": str(tmp_path / "cache")}}, {"lora": {"rank": 2}}
    recipe = pair.recipe(teacher=teacher, student=student, train={"steps": 2})
    second, old = Trial.of(tmp_path, recipe), [f"{owner}.weights={first.path}" for owner in ("teacher", "student")]
    assert (second.command("cache", *old), second.command(*STOP, *old)) == (0, 75)
    first.run("train.steps=2")
    assert second.command("run", *old) == 2
    second.run(*(f"{override}/exports/step-0000001/student" for override in old))


def test_a_cached_run_goes_on_without_its_teacher(project, tmp_path, capsys):
    trial = Trial.of(tmp_path, project.recipe(teacher={"cache": {"path": str(tmp_path / "cache")}}, train={"steps": 3}))
    assert (trial.command("cache"), trial.command(*STOP)) == (0, 75)
    for file in (kept := tmp_path / "cache" / "tokenizer").iterdir():
        file.unlink()
    assert trial.command("cache") == 0
    shutil.rmtree(project.teacher)
    assert main(["run", str(trial.path)]) == 75
    assert "set teacher.weights=null" in refusal(trial, capsys, "run", f"teacher.weights={tmp_path / 'absent'}")
    trial.run("teacher.weights=null")
    (kept / "tokenizer_config.json").write_text("{}")
    assert "tokenizer_config.json is damaged" in refusal(trial, capsys, "check")


def test_more_epochs_go_on_where_the_short_last_batch_ended(pair, tmp_path):
    trial = Trial.of(tmp_path, pair.recipe(train={"steps": None, "epochs": 1, "global_batch_size": 3})).run()
    assert trial.command("run", "train.epochs=2", STOP[1]) == 75
    trial.run("train.epochs=2").run("train.epochs=3")
    targets = [row["target_tokens"] for row in trial.rows()]
    assert [sum(targets[start : start + 3]) for start in range(0, len(targets), 3)] == [78] * 3


def test_eval_and_report_say_what_they_do_not_use_or_cannot_compare(pair, tmp_path, capsys):
    rows = [row | {"channel": "red\x1b[31m"} for row in pair.rows]
    first = Trial.of(tmp_path, pair.recipe(), "first").run()
    assert "eval does not use student.weights" in refusal(first, capsys, "eval", f"student.weights={pair.teacher}")
    channels = f"data.validation={tiny.write_rows(tmp_path / 'channels.jsonl', rows)}"
    assert first.command("eval", "--samples", 0, "optim.lr=1e-3", "slurm.account=x", "data.train=absent", channels) == 0
    shown = capsys.readouterr()
    assert "eval does not use slurm.account" in shown.err and "eval does not use data.train" in shown.err
    assert "has changed" not in shown.err
    assert "red\\x1b[31m" in shown.out and "\x1b" not in shown.out

    others = tiny.write_rows(tmp_path / "others.jsonl", tiny.uneven_rows(seed=1))
    second = Trial.of(tmp_path, pair.recipe(data={"validation": str(others)}), "second").run()
    assert first.rows("validation")[0]["target_tokens"] == second.rows("validation")[0]["target_tokens"]
    assert first.command("report", second.path, "--to", tmp_path / "both.html") == 0
    assert "validation sets differ" in (tmp_path / "both.html").read_text()


def test_a_run_and_a_cache_of_the_first_release_keep_the_day_of_their_template(pair, tmp_path, capsys):
    rows = [{"prompt": f"{n}+1", "completion": str(n + 1)} for n in range(8)]
    pair = dataclasses.replace(pair, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    data, cache = {"chat_template": "{{ strftime_now('%d %b') }}" + tiny.TEMPLATE}, tmp_path / "cache"
    recipe = pair.recipe(teacher={"cache": {"path": str(cache)}}, data=data, train={"steps": 3})
    trial, day = Trial.of(tmp_path, recipe), "data.template_date=2026-03-09"
    assert (trial.command("cache", day), trial.command(*STOP, day)) == (0, 75)
    assert trial.command("check", "name=other", "output_dir=null") == 0
    (trial.path / LAST_RECIPE).unlink()
    for file, dated in (
        (cache / "cache.json",) * 2,
        (trial.path / "recipe.yaml", trial.path / "tokenizer/tokenizer_config.json"),
    ):
        file.write_text(re.sub(r'(,\n "|\n  )template_date.*', "", file.read_text()))
        os.utime(dated, (datetime.datetime(2026, 3, 9, 12).timestamp(),) * 2)
    assert trial.command("check", "name=other", "output_dir=null") == 0
    assert "set data.template_date" in refusal(trial, capsys, "check", "data.template_date=2026-03-10")
    (trial.path / "tokenizer/tokenizer_config.json").touch()  # The run began on a later day than its cache.
    assert trial.command(*STOP) == 75
    assert trial.run().folder.recipe().data.template_date == "2026-03-09"
    assert trial.command("check", "data.template_date=2026-03-10") == 2
