"""What `check` learns of the data."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from nemo_distill.data import survey as surveying
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.survey import survey, survey_of
from nemo_distill.errors import BadInput
from nemo_distill.recipe.data import Data
from tests.data.samples import answer, jsonl, prepared, texts

ROWS = [answer(5 + number % 7, 4 + number % 5) for number in range(1200)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(surveying, "SMALL_BYTES", 0)


def many_files(folder):
    folder.mkdir()
    for start in range(0, len(ROWS), 200):
        jsonl(folder / f"{start}.jsonl", ROWS[start : start + 200])


WRITERS = {
    "a.jsonl": lambda path: path.write_text(LINES, "utf-16"),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "a.jsonl.zst": lambda path: path.write_bytes(zstandard.compress(LINES.encode())),
    "one-line.json": lambda path: path.write_text(json.dumps(ROWS)),
    "indented.json": lambda path: path.write_text(json.dumps(ROWS, indent=4)),
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
    "folder": many_files,
}


@pytest.mark.parametrize("name", WRITERS)
def test_an_estimate_is_close_and_prepares_nothing(plain, tmp_path, all_is_large, name):
    WRITERS[name](tmp_path / name)
    data = Data(train=str(tmp_path / name), seq_length=256)
    estimate = survey(data, RowMaker(plain))
    assert (estimate.exact, estimate.corpus, estimate.columns) == (False, None, {"tokens": 300, "labels": 300})
    assert not (tmp_path / "home").exists()
    truth = survey_of(prepared(plain, data.train, seq_length=256))
    figures = [(found.target_tokens, found.sequences, found.sources[0].tokens) for found in (estimate, truth)]
    assert figures[0] == pytest.approx(figures[1], rel=0.05)
    assert survey(data, RowMaker(plain)).exact


def test_shares_and_own_validation_are_estimated_too(plain, tmp_path, all_is_large):
    first, second = jsonl(tmp_path / "a.jsonl", ROWS), jsonl(tmp_path / "b.jsonl", texts([40] * 500))
    settings = {"validation": second, "validation_tokens": 4000, "seq_length": 32, "pack": False}
    data = Data(train=[{"path": first, "weight": 0.3}, second], **settings)
    estimate, truth = survey(data, RowMaker(plain)), survey_of(prepared(plain, data.train, **settings))
    figures = [(found.target_tokens, found.sequences, found.sources[0].share) for found in (estimate, truth)]
    assert figures[0] == pytest.approx(figures[1], rel=0.02)
    assert set(estimate.validation_columns) == set(truth.validation_columns) == {"tokens"}


def test_small_data_is_prepared(plain, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"text": "abc", "label": 1}, {"text": "de"}])
    found = survey(Data(train=path, validation=path), RowMaker(plain, "single_label", 2))
    assert (found.exact, found.target_tokens, found.sequences, len(found.corpus.train)) == (True, 4, 1, 1)
    assert found.sources == [surveying.SourceFacts(path, tokens=5, sequences=1, share=1.0)]
    assert found.columns == found.validation_columns == {"tokens": 2, "label": 2, "unlabelled": 1}


def test_the_built_in_text(plain, all_is_large):
    assert survey(Data(train="builtin://pydoc"), RowMaker(plain)).sources[0].tokens > 100_000


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([*ROWS[:9], {"body": "a"}, *ROWS], {}, r"a\.jsonl:10: a row needs"),
        (ROWS, {"overlong": "error", "seq_length": 8}, r"a\.jsonl:\d+: the row has"),
        (ROWS, {"validation": "absent.txt"}, r"absent\.txt does not exist"),
    ],
)
def test_errors_show_in_a_sample(plain, tmp_path, all_is_large, rows, settings, message):
    with pytest.raises(BadInput, match=message):
        survey(Data(train=jsonl(tmp_path / "a.jsonl", rows), **settings), RowMaker(plain))
