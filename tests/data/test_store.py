"""Tokenising once: what the store is keyed by, and that it is whole or absent."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys

import pytest

from nemo_distill.data import store
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.survey import survey
from nemo_distill.errors import BadInput
from nemo_distill.recipe.data import Data
from tests.data.samples import answer, byte_tokenizer, jsonl, prepared, segments, texts


def tokenises(tokenizer, train, **settings):
    reports = []
    prepared(tokenizer, train, lambda name, tokens: reports.append(name), **settings)
    return bool(reports)


def test_a_store_is_keyed_by_content_tokenizer_and_settings(plain, tmp_path):
    rows = [{"text": "ab", "body": "cd"}] * 3
    path = jsonl(tmp_path / "a.jsonl", rows)
    assert tokenises(plain, path)
    assert not tokenises(plain, path, seq_length=4, pack=False)
    assert not tokenises(byte_tokenizer(tmp_path / "same"), shutil.copy(path, tmp_path / "copy.jsonl"))
    assert tokenises(byte_tokenizer(tmp_path / "other", adds_bos=True), path)
    assert tokenises(plain, {"path": path, "fields": {"text": "body"}})
    assert tokenises(plain, jsonl(tmp_path / "a.jsonl", rows * 2))


def test_columns_that_only_some_rows_have(corpus_of):
    rows = [*texts([3]), answer(1, 2, loss_scale=2), *texts([4]), answer(2, 2), answer(1, 3, loss_scale=5)]
    corpus = pickle.loads(pickle.dumps(corpus_of(rows, pack=False)))
    assert [(s.target_count, s.scale) for s in segments(corpus.train)] == [(2, 1), (2, 2), (3, 1), (2, 1), (3, 5)]


@pytest.mark.parametrize("broken", ['{"text": "a', '{"body": "a"}'])
def test_a_broken_last_line_is_found_before_anything_is_tokenised(plain, tmp_path, broken):
    (path := tmp_path / "a.jsonl").write_text('{"text": "abc"}\n' * 5000 + broken)
    reports = []
    with pytest.raises(BadInput, match=r"a\.jsonl:5001: "):
        prepared(plain, str(path), lambda name, tokens: reports.append(tokens))
    assert not any(reports)


def test_a_wrong_path_is_refused_before_anything_is_tokenised(plain, tmp_path):
    with pytest.raises(BadInput, match=r"absent\.jsonl does not exist"):
        prepared(plain, jsonl(tmp_path / "a.jsonl", texts([3])), pytest.fail, validation=str(tmp_path / "absent.jsonl"))


def test_too_many_channels(corpus_of, monkeypatch):
    monkeypatch.setattr(store, "MAX_CHANNELS", 2)
    with pytest.raises(BadInput, match=r":3: a source may have 2 channels at most"):
        corpus_of([answer(1, 2, channel=name) for name in "abc"])


def test_a_process_that_dies_while_writing_leaves_nothing_that_is_used(plain, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", texts([5] * 600))

    def die_midway(name, tokens):
        if tokens > 1000:
            os._exit(9)

    process = multiprocessing.get_context("fork").Process(target=prepared, args=(plain, path, die_midway))
    process.start()
    process.join()
    assert process.exitcode == 9
    assert prepared(plain, path, validation=path).train.statistics["tokens"] == 3000


def test_of_processes_that_start_at_once_one_tokenises(plain, tmp_path):
    path = jsonl(tmp_path / "a.jsonl", texts([20] * 2000))
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(3), context.Queue()

    def rank():
        start.wait()
        results.put((tokenises(plain, path), prepared(plain, path).train.statistics["rows"]))

    processes = [context.Process(target=rank) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert sorted(results.get() for _ in processes) == [(False, 1900), (False, 1900), (True, 1900)]


def test_a_hub_dataset_is_fetched_once_and_then_needs_no_network(plain, monkeypatch):
    import datasets

    calls = []

    def load_dataset(*names, streaming, **choice):
        calls.append((names, choice))
        dataset = datasets.Dataset.from_list(texts([4] * 400))
        return dataset.to_iterable_dataset() if streaming else dataset

    def offline(*names, **choice):
        raise ConnectionError("no network")

    source = {"path": "hf://org/set@v2", "subset": "en"}
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    unfetched = survey(Data(train=source), RowMaker(plain))
    assert (unfetched.sources[0].tokens, unfetched.target_tokens, unfetched.columns) == (None, None, {"tokens": 300})
    assert prepared(plain, source).train.statistics["rows"] == 380
    assert calls[-1] == (("org/set", "en"), {"split": "train", "revision": "v2"})
    monkeypatch.setattr(datasets, "load_dataset", offline)
    assert survey(Data(train=source, seq_length=9), RowMaker(plain)).sources[0].tokens == 380 * 4
    with pytest.raises(BadInput, match=r"hf://org/set \(no network\).*nemo-distill prepare"):
        prepared(plain, source | {"split": "test"})


def test_the_data_layer_imports_no_nemo():
    modules = (
        "nemo_distill.data.survey, nemo_distill.data.batches, nemo_distill.report.rows, nemo_distill.workflows.data"
    )
    code = f"import sys, {modules}; print(*{{'nemo', 'megatron', 'torch', 'datasets'}} & set(sys.modules), end='.')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "."
