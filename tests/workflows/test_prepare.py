"""`prepare --command`, which the preparing job of `submit` runs."""

import pytest

from tests import tiny
from tests.trial import Trial

STUDENT = {"weights": None, "config": {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}}


@pytest.mark.parametrize("command", ["run", "cache", "generate"])
def test_prepare_makes_what_one_command_needs_and_no_more(pair, tmp_path, monkeypatch, command):
    def made():
        return {folder for folder in home.glob("*/*") if folder.is_dir() and folder.parent.name in ("data", "models")}

    monkeypatch.setenv("NEMO_DISTILL_HOME", str(home := tmp_path / "home"))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Name a tree", "completion": "elm"}] * 2)
    teacher = {"cache": {"path": str(tmp_path / "cache")}} if command == "cache" else {}
    data, sampling = {"train": str(rows), "validation": None}, {"max_new_tokens": 2}
    trial = Trial.of(tmp_path, pair.recipe(teacher=teacher, student=STUDENT, data=data, sampling=sampling))
    assert trial.command("prepare", "--command", command) == 0
    prepared = made()
    assert {folder.parent.name for folder in prepared} == ({"data", "models"} if command == "run" else {"data"})
    assert trial.command(command, *(["--to", tmp_path / "answers.jsonl"] if command == "generate" else [])) == 0
    assert made() == prepared
