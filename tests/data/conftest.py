import functools
import itertools

import pytest

from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.hub import local_folder
from tests.data.samples import byte_tokenizer, jsonl, prepared
from tests.data.templates import TEMPLATES


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """Each test tokenises and packs for itself."""
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEMO_DISTILL_HOME", str(tmp_path_factory.mktemp("home")))
        return Tokenizer(local_folder("hf://HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer"))


@pytest.fixture
def corpus_of(plain, tmp_path):
    """Prepares records, all of them for training unless `validation` is None."""
    numbers = itertools.count()
    other = jsonl(tmp_path / "other.jsonl", [{"text": "v"}])

    def prepare(records, validation=other, **settings):
        if isinstance(validation, list):
            validation = jsonl(tmp_path / f"rows{next(numbers)}.jsonl", validation)
        train = jsonl(tmp_path / f"rows{next(numbers)}.jsonl", records)
        return prepared(plain, train, validation=validation, **settings)

    return prepare


@pytest.fixture(scope="session")
def under(tmp_path_factory):
    """The byte tokenizer with one of `TEMPLATES`."""
    return functools.cache(lambda name: byte_tokenizer(tmp_path_factory.mktemp("chat"), TEMPLATES.get(name)))
