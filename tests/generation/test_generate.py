"""`nemo-distill generate`."""

import json

import pytest

from tests import reference, tiny
from tests.launch.processes import meanwhile
from tests.layouts import parallel
from tests.trial import Trial

ROWS = [
    {"prompt": "Name a bird", "completion": "wren", "id": 1},
    {"text": "No prompt here."},
    {"messages": [{"role": "user", "content": "Où?"}], "context": "Say here"},
    {"prompt": "p" * 60},
    {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def trial(pair, tmp_path):
    data = {"train": str(tiny.write_rows(tmp_path / "rows.jsonl", ROWS)), "validation": None}
    return Trial.of(tmp_path, pair.recipe(data=data, sampling={"max_new_tokens": 5, "temperature": 0}))


def test_the_teachers_answers_are_data(pair, trial, tmp_path, capsys):
    def answer(model, prompt):
        return reference.greedy(reference.load(model), tiny.tokenizer()(prompt).input_ids, 5)

    file = tmp_path / "answers.jsonl"
    assert trial.command("generate", "--to", file) == 0
    bird, decode = "<s>user\nName a bird</s>\n<s>assistant\n", tiny.tokenizer().decode
    here = answer(pair.teacher, "<s>system\nSay here</s>\n<s>user\nOù?</s>\n<s>assistant\n")
    turns, cut = [*ROWS[2]["messages"], {"role": "assistant", "content": decode(here)}], {"unfinished": True}
    assert read(file) == [
        ROWS[0] | {"completion": decode(answer(pair.teacher, bird))} | cut,
        ROWS[1],
        ROWS[2] | {"messages": turns} | cut,
        reference.answered([5, 6], reference.greedy(reference.load(pair.teacher), [5, 6], 5)) | cut,
    ]
    said = capsys.readouterr().out
    assert "1 of 5 rows is skipped as too long" in said and "3 answers reached sampling.max_new_tokens=5" in said

    (score := tmp_path / "score.py").write_text("def has_id(answer, row):\n    return row.get('id', 0.5)\n")
    assert trial.command("generate", "--to", file, "--keep", "correct", f"eval.score={score}:has_id") == 0
    assert [row.get("id") for row in read(file)] == [1, None]
    assert "Starting" not in capsys.readouterr().out
    assert trial.command("generate", "--to", file, "sampling.temperature=1") == 2
    assert "begun with other sampling.temperature" in capsys.readouterr().err
    file.write_text(edited := file.read_text() + '{"text": "mine"}\n')
    assert trial.command("generate", "--to", file) == 2
    assert "holds what `generate` did not write" in capsys.readouterr().err and file.read_text() == edited


def test_a_kill_a_stop_and_another_layout_change_nothing(trial, tmp_path, around, capsys):
    settings = ["--by", "student", "sampling.temperature=1", "sampling.samples=3", "sampling.batch_size=3"]
    whole = tmp_path / "whole.jsonl"
    assert trial.command("generate", "--to", whole, *settings) == 0
    assert len(read(whole)) == 10 and len({json.dumps(row) for row in read(whole)}) == 10
    command = ["generate", "--to", file := tmp_path / "parts.jsonl", *settings]
    around("killed_at_the_second_write")
    assert trial.command(*command) == 1
    around(None)
    assert trial.command(*command, "train.time_limit=0.001s") == 75
    assert "Stopped with 2 of 5 rows answered" in capsys.readouterr().err and not file.exists()
    shard = tmp_path / ".parts.jsonl.generation" / "rows-000000000001.json"
    shard.write_text(shard.read_text().replace("[[]]", "[[[9]]]"))
    assert trial.command(*command, f"parallel={parallel('dp2')}") == 0
    assert "Continuing after 1 rows" in capsys.readouterr().out and file.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--to", "a.csv"], "name a file that ends in .jsonl"),
        (["--to", "rows.jsonl"], "holds what `generate` did not write"),
        (["--keep", "correct"], "--keep correct needs eval.score"),
        (["--keep", "correct", "eval.score=exact"], "rows.jsonl:3: the row has no answer"),
        (["teacher=null", "loss.lm.weight=1"], "teacher.weights is required by `generate`"),
        (["data.train=[rows.jsonl, {path: rows.jsonl, fields: {channel: ''}}]"], "have different `fields`"),
        (["data.train={path: rows.jsonl, context: none.txt}"], "none.txt is not a file that can be read"),
    ],
)
def test_refusals(trial, tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert trial.command("generate", "--to", "a.jsonl", *arguments) == 2
    assert message in capsys.readouterr().err and read(tmp_path / "rows.jsonl") == ROWS


def test_submit_hands_on_its_options(trial, tmp_path, capsys):
    assert trial.command("submit", "--dry-run", "--command", "generate") == 2
    assert trial.command("submit", "--dry-run", "--to", "a.jsonl") == 2
    options = ["--command", "generate", "--to", tmp_path / "out" / "a b.jsonl", "--by", "student"]
    assert trial.command("submit", "--dry-run", *options, "slurm.container=image", "output_dir=/tmp/elsewhere") == 0
    script = capsys.readouterr().out
    assert f"--to '{tmp_path}/out/a b.jsonl' --by student --keep all" in script
    assert f"ls '{tmp_path}/out/.a b.jsonl.generation'" in script and f"{tmp_path}/out:{tmp_path}/out" in script


@pytest.mark.parametrize(
    ("name", "message"), [("rows.jsonl", "rows.jsonl:1 has changed"), ("a.jsonl", "what `generate` did not write")]
)
def test_a_file_that_changes_meanwhile_is_noticed(trial, tmp_path, capsys, name, message):
    def change():
        return tiny.write_rows(tmp_path / name, [{"prompt": "Another"}, *ROWS[1:]]).read_text()

    with meanwhile(change, when=(tmp_path / ".a.jsonl.generation" / "logs").exists) as results:
        assert trial.command("generate", "--to", tmp_path / "a.jsonl") == 2
    assert message in capsys.readouterr().err and [(tmp_path / name).read_text()] == results
