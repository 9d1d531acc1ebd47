"""Megatron's `.bin`/`.idx` pairs."""

import struct

import numpy as np
import pytest

from nemo_distill.data import survey
from nemo_distill.data.forms import RowMaker
from nemo_distill.errors import BadInput
from nemo_distill.recipe.data import Data
from tests.data.samples import jsonl, prepared, segments, texts

DOCUMENTS = [[[1, 2], [3, 257]], [], [[4, 5, 257]], [[6, 257]]]  # each a list of sentences


def write_pair(prefix, documents=DOCUMENTS, dtype="<u2"):
    """The layout of `megatron.core.datasets.indexed_dataset`."""
    sentences = [sentence for document in documents for sentence in document]
    lengths = np.array([len(sentence) for sentence in sentences], "<i4")
    pointers = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    boundaries = np.cumsum([0, *map(len, documents)])
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(boundaries))
    arrays = lengths, pointers.astype("<i8"), boundaries.astype("<i8")
    prefix.with_name(f"{prefix.name}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    np.concatenate(sentences).astype(dtype).tofile(f"{prefix}.bin")
    return str(prefix)


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
@pytest.mark.parametrize("name", ["web.v1", "web.v1.bin", "web.v1.idx", "*.bin", ""])
def test_a_pair_by_any_of_its_names_is_mapped_in_place(plain, tmp_path, name, dtype):
    (folder := tmp_path / "pairs").mkdir()
    write_pair(folder / "web.v1", dtype=dtype)
    train = prepared(plain, str(folder / name), validation=str(folder / name)).train
    assert [segment.labels.tolist() for segment in segments(train)] == [[2, 3, 257, 4], [5, 257, 6], [257, -100]]
    assert train.statistics == {"rows": 3, "tokens": 9, "target_tokens": 8, "truncated_rows": 0, "skipped_rows": 1}
    assert not list((tmp_path / "home").rglob("tokens.bin"))


def test_the_pairs_of_a_source_share_its_weight(plain, tmp_path):
    for name, count in {"a": 10, "b": 30}.items():
        write_pair(tmp_path / name, [[[1] * 8]] * count)
    other = jsonl(tmp_path / "c.jsonl", texts([8] * 5))
    corpus = prepared(plain, [{"path": str(tmp_path / "*.bin"), "weight": 0.8}, other], validation=other, seq_length=8)
    assert [source.share for source in survey.survey_of(corpus).sources] == [0.2, 0.6, 0.2]


def test_a_large_pair_is_surveyed_from_its_index(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "SMALL_BYTES", 0)
    found = survey.survey(Data(train=write_pair(tmp_path / "a", [[[1] * 10]] * 100), seq_length=50), RowMaker(plain))
    assert (found.exact, found.sources[0].tokens, found.sequences, found.target_tokens) == (False, 950, 19, 900)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("a.idx", None, r"a\.idx does not exist"),
        ("a.idx", lambda content: content[:40], "not a whole Megatron dataset"),
        ("a.idx", lambda content: b"", "not a whole Megatron dataset"),
        ("a.bin", lambda content: content[:-2], "their sizes differ"),
        ("a.bin", lambda content: content[:-2] + b"\xff\xff", "the id 65535, outside the tokenizer's"),
    ],
)
def test_damaged_pairs(plain, tmp_path, file, damage, message):
    prefix, path = write_pair(tmp_path / "a"), tmp_path / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(BadInput, match=message):
        prepared(plain, prefix)
