"""What the `data` command prints."""

import json
import re

import pytest

from nemo_distill.report.rows import show_data
from tests.data.samples import answer, jsonl, prepared, texts


@pytest.fixture(autouse=True)
def no_forced_colour(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def test_json_holds_the_counts_and_nothing_else(corpus_of, plain, capsys):
    show_data(corpus_of([answer(2, 9), {"prompt": "q"}], seq_length=8), plain, 3, as_json=True)
    assert json.loads(capsys.readouterr().out) == {
        "train": {"rows": 1, "tokens": 8, "target_tokens": 6, "truncated_rows": 1, "skipped_rows": 1},
        "validation": {"rows": 1, "tokens": 2, "target_tokens": 1, "truncated_rows": 0, "skipped_rows": 0},
    }


def test_rows_are_shown_in_the_files_order_as_they_are(corpus_of, plain, capsys):
    rows = [
        {"prompt": "[/b] :cat: \x1b[2J", "completion": "é", "context": "hint", "channel": "[red]"},
        {"prompt": "no answer"},
        answer(30, 20),
        *texts([50, 3]),
    ]
    show_data(corpus_of(rows, seq_length=32), plain, 3, as_json=False)
    shown = capsys.readouterr().out
    assert re.search(r"sequences +4 +1", shown)
    assert re.search(r"filled +80\.5%", shown)
    assert re.sub(r"\S+\.jsonl", "", shown).partition("]].\n")[2].splitlines() == [
        "",
        ":1: 18 tokens, 3 targets, channel [red]",
        "[/b] :cat: \\x1b[2J[[é</s>]]",
        "As the teacher sees it:",
        "hint",
        "",
        "[/b] :cat: \\x1b[2J[[é</s>]]",
        "",
        ":3: the first 32 of 50 tokens (truncated), 2 targets",
        "p" * 30 + "[[aa]]",
        "",
        ":4: the first 32 of 50 tokens, 31 targets",
        "a[[" + "a" * 31 + "]]",
    ]


def test_each_source_is_shown_and_targets_are_coloured_on_a_terminal(plain, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    paths = [jsonl(tmp_path / f"{name}.jsonl", [{"prompt": "q", "completion": name}] * 2) for name in "ab"]
    show_data(prepared(plain, paths, validation=paths[0]), plain, 3, as_json=False)
    assert re.findall(r"q\x1b\[32m\[\[(.)</s>\]\]", capsys.readouterr().out) == ["a", "b", "a"]
