"""The sentences on what a source loses, which files of a folder are read, and the tokens that end the data."""

import json
import re
import shutil

import pytest

from nemo_distill.data import store
from nemo_distill.data import survey as surveying
from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.forms import RowMaker
from nemo_distill.errors import BadInput
from nemo_distill.recipe.data import Data
from nemo_distill.report.rows import show_data
from tests.data.samples import BOS, EOS, answer, jsonl, prepared, read, say, texts


@pytest.fixture
def said(plain, tmp_path):
    """A source's warnings, without the folder and the remedies."""
    other = jsonl(tmp_path / "other.jsonl", texts([3]))

    def warnings(train, validation=other, **settings):
        found = prepared(plain, train, validation=validation, **settings).warnings
        return [sentence.replace(f"{tmp_path}/", "").partition(";")[0] for sentence in found]

    return warnings


def test_warnings_count_rows_and_come_from_a_store_made_earlier(said, tmp_path):
    rows = [answer(1, 2), answer(1, 2, id=7), answer(2, 9, id=8, url="u"), {"prompt": "q"}, answer(9, 2), answer(1, 2)]
    expected = [
        "a.jsonl: 2 of 6 rows have columns that are not used: `id`, `url` (first at a.jsonl:2)",
        "a.jsonl: 1 of 6 rows is skipped for want of an answer or text to learn (first at a.jsonl:4)",
        "a.jsonl: 1 of 6 rows is truncated to data.seq_length=8 (first at a.jsonl:3)",
        "a.jsonl: 1 of 6 rows is skipped as too long for data.seq_length=8 (first at a.jsonl:5)",
    ]
    path = jsonl(tmp_path / "a.jsonl", rows)
    assert said(path, seq_length=8) == said(path, seq_length=8) == expected
    assert said(shutil.copy(path, tmp_path / "b.jsonl"), seq_length=8) == [
        one.replace("a.js", "b.js") for one in expected
    ]
    assert said({"path": path, "ignore": ["ID", "url"]}) == expected[1:2]


def test_data_prints_them_and_keeps_them_out_of_its_json(corpus_of, plain, capsys):
    corpus = corpus_of([answer(1, 2, **{"\x1b[2J": 1})])
    show_data(corpus, plain, 0, as_json=False)
    assert "1 of 1 rows has columns that are not used: `\\x1b[2j`" in capsys.readouterr().out
    show_data(corpus, plain, 0, as_json=True)
    shown = capsys.readouterr()
    assert list(json.loads(shown.out)) == ["train", "validation"] and corpus.warnings[0] in shown.err


def test_a_survey_counts_its_sample_or_else_all_rows(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(surveying, "SMALL_BYTES", 0)
    data = Data(train=jsonl(tmp_path / "a.jsonl", [answer(2, 9), answer(2, 2)] * 200), seq_length=8)
    [estimated] = surveying.survey(data, RowMaker(plain)).warnings
    assert "150 of 300 sampled rows are truncated" in estimated
    [exact] = prepare_corpus(data, RowMaker(plain), lambda *_: None).warnings
    assert "200 of 400 rows are truncated" in exact and surveying.survey(data, RowMaker(plain)).warnings == [exact]


def test_a_source_of_which_nothing_is_left_says_why(corpus_of):
    with pytest.raises(BadInput, match=r"(?s)nothing is left.*columns that are not used: `reply`"):
        corpus_of([{"prompt": "q", "reply": "a"}])


def test_settings_and_a_new_reader_make_a_new_store_of_the_same_content(under, tmp_path, monkeypatch):
    path = jsonl(tmp_path / "a.jsonl", [{"messages": [say("user", "q"), say("assistant", "a")]}])

    def key(template, **settings):
        data = Data(train=path, validation=path, **settings)
        return prepare_corpus(data, RowMaker(under(template), data=data), lambda *_: None).train.key

    before = key("bare")
    monkeypatch.setattr(store, "READER", store.READER + 1)
    assert before == key("bare") == key("bare", reasoning="keep", template_date="2030-01-01", special_tokens="text")
    assert len(list(tmp_path.glob("home/data/*/store.json"))) == 3
    assert key("moody") != key("moody", template_date="2030-01-01") != key("moody", chat_template_kwargs={"mood": 1})


def folder_of(path, *names):
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        jsonl(path / name, [{"text": name}])
    return str(path)


def test_a_folder_in_splits(said, plain, tmp_path):
    train, test = "data/train_sft-00000-of-00001.jsonl", "data/test_sft-00000-of-00001.jsonl"
    folder = folder_of(tmp_path / "set", train, test, "README.md", "LICENSE.txt", "dataset_info.json")
    assert read(folder) == read(folder, split="train") == read(folder, split="train_sft") == [{"text": train}]
    assert read(folder, split="test") == [{"text": test}]
    assert said(folder) == ["set: 1 of 2 files is left out as another split: test_sft-00000-of-00001.jsonl"]
    assert said(folder, validation=f"{folder}/{test}") == said(folder, validation=folder) == []
    assert prepared(plain, folder, validation=folder).validation.statistics["tokens"] == len(test) + 1
    with pytest.raises(BadInput, match=r"no files of the split 'tests'.*did you mean 'test'"):
        read(folder, split="tests")


def test_files_that_are_not_read_or_should_not_be(said, tmp_path):
    folder = folder_of(tmp_path / "set", "a_train.jsonl", "a_dev.jsonl", "b.jsonl", "c.jsonl.xz", "metadata.json")
    assert said(folder, validation=f"{folder}/b.jsonl") == [
        "set: 1 of 3 files is in data.validation too, so validation scores rows that were trained on: b.jsonl",
        "set: 1 of 5 files is not read, by extension: c.jsonl.xz",
        "set: 1 of 5 files is left out as metadata: metadata.json",
        "set: 1 of 5 files is trained on, though named as held out: a_dev.jsonl",
    ]


def test_bare_quotes_in_a_tsv_file_do_not_join_rows(said, tmp_path):
    (path := tmp_path / "a.tsv").write_text(
        'prompt\tcompletion\nq\t"open\nz\tclose"\ny\t"two\nlines"\nx\t"Hi," I said\n'
    )
    assert [row["completion"] for row in read(path)] == ['"open', 'close"', "two\nlines", '"Hi," I said']
    assert re.fullmatch(r"a\.tsv: 3 of 4 rows have a quote that is read as text.*a\.tsv:2\)", *said(str(path)))
    path.write_text('prompt\tcompletion\nq\t"open\nz\tclose"\n"y"\tx\n')
    assert [list(row.values()) for row in read(path, quotes=True)] == [["q", "open\nz\tclose"], ["y", "x"]]
    assert [list(row.values()) for row in read(path, quotes=False)] == [["q", '"open'], ["z", 'close"'], ['"y"', "x"]]


def test_an_indented_line_stays_in_its_quoted_cell(said, tmp_path):
    (path := tmp_path / "a.tsv").write_text('prompt\tcompletion\nloop\t"while x:\n  \tpass"\n')
    assert (read(path), said(str(path))) == ([{"prompt": "loop", "completion": "while x:\n  \tpass"}], [])


def test_a_row_that_looks_like_a_header_is_named(said, tmp_path):
    (path := tmp_path / "a.csv").write_text("line,genre\nOde,poem\nMemo,text\nPsalm,song\n")
    assert any("is under a header at line 3" in sentence for sentence in said(str(path)))
    path.write_text("Survey of May,\ntext,label\nPsalm,\n")
    assert said(str(path)) == []


def test_an_answer_beside_a_text_that_holds_it_is_counted(said, tmp_path):
    row = {"query": "Which tree has acorns on it?", "response": "The oak has acorns on it."}
    path = jsonl(tmp_path / "a.jsonl", [row | {"text": " ".join(row.values())}])
    assert said(path) == ["a.jsonl: 1 of 1 rows has columns that are not used: `response` (first at a.jsonl:1)"]
    assert said({"path": path, "ignore": ["response"]}) == []
    segment = {"label": True, "text": "Oak.</s>", "weight": 0.1}
    assert "`weight`" in said(jsonl(tmp_path / "b.jsonl", [{"segments": [segment]}]))[0]


@pytest.mark.parametrize("names", [("en/train/0.jsonl", "en/test/0.jsonl"), ("sft.jsonl", "test.jsonl")])
def test_a_test_split_that_a_glob_takes_in_is_named(said, tmp_path, names):
    (warning,) = said(folder_of(tmp_path / "set", *names) + "/**/*.jsonl")
    assert "1 of 2 files is trained on, though named as held out" in warning


def test_a_repeated_key_and_an_unnamed_column_are_counted(said, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "lost", "text": "kept"}\n{"text": "same", "text": "same"}\n')
    (tmp_path / "a.csv").write_text("text,,\nab,lost,\ncd,,\n")
    assert said([str(tmp_path / "a.jsonl"), str(tmp_path / "a.csv")]) == [
        "a.jsonl: 1 of 2 rows has a key twice, and only its last value is read: `text` (first at a.jsonl:1)",
        "a.csv: 1 of 2 rows has columns that are not used: `(unnamed)` (first at a.csv:2)",
    ]


def test_the_end_tokens_are_those_of_the_training_rows_by_frequency(under, tmp_path):
    tokenizer = under("bare")
    end, returned, space = (tokenizer.vocabulary[token] for token in ("<end>", "<return>", "Ċ"))
    rows = [
        *texts([4]),
        *[{"prompt": "q", "completion": "<s>a"}] * 3,
        *[{"input_ids": [1, 256, 2, returned, space, 3], "loss_mask": [0, 1, 1, 1, 1, 0]}] * 2,
        {"input_ids": [1, 2, 3]},
    ]
    validation = jsonl(tmp_path / "b.jsonl", [{"input_ids": [1, 258]}])
    corpus = prepared(tokenizer, jsonl(tmp_path / "a.jsonl", rows), validation=validation)
    assert corpus.end_tokens == [end, returned, EOS]


def test_a_cut_is_no_end_and_a_turn_of_rendered_text_has_one(under, tmp_path):
    tokenizer = under("bare")
    turn, end, returned = (tokenizer.vocabulary[token] for token in ("<turn>", "<end>", "<return>"))
    blocks = [{"input_ids": [1, 2, last]} for last in (returned, *[BOS, turn, 3] * 4)]
    assert prepared(tokenizer, jsonl(tmp_path / "a.jsonl", blocks), seq_length=8).end_tokens == []
    rendered = [{"text": "<turn>user:q<end><turn>assistant:a<end>"}] * 30
    assert prepared(tokenizer, jsonl(tmp_path / "b.jsonl", rendered)).end_tokens == [EOS, end]
