"""Every kind of file, saved in the ways that people save it, gives the same records or names what is wrong."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_distill.data import text_files
from nemo_distill.errors import BadInput
from tests.data.samples import jsonl, read

ROWS = [
    {"prompt": 'Café, "naïve"; 1\t2', "completion": "日本語\nПривет 🙂"},
    {"prompt": "007", "completion": "null"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
quick = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def table(rows=ROWS, delimiter=",", header=("prompt", "completion"), end="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


FILES = {
    "a.jsonl": LINES,
    "a.ndjson": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "joined.jsonl": LINES.replace("}\n{", "}\n\n\ufeff{"),
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "titled.csv": "Export of 3 May, all prompts\n\n" + table(header=(" Prompt", "COMPLETION ")) + ",\n",
    "spaced.csv": table().replace("prompt,", "prompt, ").replace('","', '", "').replace("7,", "7, "),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
}
SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "unmarked-utf-16": lambda text: text.encode("utf-16-be"),
    "blank-lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_text_formats_as_people_save_them(tmp_path, name):
    for how, save in SAVED.items():
        (path := tmp_path / name.upper()).write_bytes(save(FILES[name]))
        assert read(path) == ROWS, how


@pytest.mark.parametrize(("extension", "pack"), [("gz", gzip.compress), ("zst", zstandard.compress)])
def test_compressed_files_are_read_whole_or_refused(tmp_path, extension, pack):
    path = tmp_path / f"a.jsonl.{extension}"
    path.write_bytes(whole := pack(LINES.encode()) * 2)
    assert read(path) == ROWS * 2
    path.write_bytes(whole[:-5])
    with pytest.raises(BadInput, match=r"a\.jsonl.*cannot be read"):
        read(path)


@pytest.mark.parametrize(
    ("documents", "expected"),
    [("line", ["é", " b", "c"]), ("paragraph", ["é\n b", "c"]), ("file", ["é\n b\n\nc"])],
)
def test_plain_text(tmp_path, documents, expected):
    for how, save in SAVED.items():
        (path := tmp_path / "a.txt").write_bytes(save("é\n b\n\nc\n"))
        assert [row["text"] for row in read(path, documents=documents)] == expected, how


def test_cells_hold_lists_and_numbers_as_json(tmp_path):
    (path := tmp_path / "a.csv").write_text('ids,Loss scale,channel\n"[1, 2]",0.5,7\n"[3, 4]",,\n')
    assert read(path, fields={"input_ids": "IDs"}) == [
        {"input_ids": [1, 2], "loss_scale": 0.5, "channel": "7"},
        {"input_ids": [3, 4], "loss_scale": None, "channel": ""},
    ]


CALLS = [
    {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [{"arguments": arguments}]}]}
    for arguments in ({"city": "Oslo"}, {"days": 3})
]


@pytest.mark.parametrize("rows", [ROWS, CALLS], ids=["flat", "nested"])
def test_parquet_and_saved_datasets(tmp_path, rows):
    import datasets

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_list(rows)
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=dataset.select([1])).save_to_disk(tmp_path / "splits")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "one") == read(tmp_path / "splits") == rows
    assert read(tmp_path / "splits", split="test") == rows[1:]
    with pytest.raises(BadInput, match=r"no split 'tests'.*did you mean 'test'"):
        read(tmp_path / "splits", split="tests")


def test_values_that_a_dataset_keeps_as_json(tmp_path):
    import datasets

    rows = [{"messages": [{"role": "user", "content": content}]} for content in ("a", [{"text": "b"}])]
    features = datasets.Features(messages=[{"role": datasets.Value("string"), "content": datasets.Json()}])
    dataset = datasets.Dataset.from_list(rows, features=features)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "saved") == read(tmp_path / "a.parquet") == rows


def test_folders_and_globs(tmp_path):
    (tmp_path / "deep" / ".cache").mkdir(parents=True)
    for name in ("b.jsonl", "a.jsonl", "deep/c.jsonl", "deep/.cache/d.jsonl", "README.md"):
        jsonl(tmp_path / name, [{"text": name}])
    for location, expected in {"": "abd", "*.jsonl": "ab", "**/c.*": "d"}.items():
        assert "".join(row["text"][0] for row in read(tmp_path / location)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"prompt": "Q", "completion": "text"}, {"prompt": 1, "completion": 2, "context": 4}),
        ({"text": "q"}, {"text": 1, "context": 4}),
        ({"input": "context"}, {"input": 4, "output": 3}),
        ({"context": ""}, {"text": 2, "output": 3}),
    ],
)
def test_fields_rename_columns_and_choose_the_form(tmp_path, fields, expected):
    path = jsonl(tmp_path / "a.jsonl", [{"q": 1, "text": 2, "output": 3, "context": 4}])
    assert read(path, fields=fields) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', ":3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n7\n', ":2: a row must be an object"),
        ("a.jsonl", b'{"text": "a", "Text": "b"}', ":1: the column 'text' appears twice"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, ":1: not valid JSON .nested too deeply"),
        ("a.json", b'[\n{"text": "a"},\n{"text": b}\n]', ":3: not valid JSON"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', ":2: not valid JSON .a comma"),
        ("a.json", b'[{"text": "a"},\n', "must be one array"),
        ("a.txt", "a\ncafé\n".encode("cp1252"), ":2: not Unicode text; save the file as UTF-8"),
        ("a.csv", b"question,answer\na,b\n", ":1: no header.*`fields`"),
        ("a.csv", b"text,text\na,b\n", ":1: the column 'text' appears twice"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', ":4: 3 cells under a header of 2"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', ":3: unexpected end of data"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.xlsx", b"PK", "the extension does not say"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files_are_named_with_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match=message) as caught:
        read(tmp_path / name)
    assert str(caught.value).startswith(str(tmp_path / name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"text": "a" * 2000})),
        ("a.json", json.dumps([{"text": "a" * 400_000}])),
        ("a.txt", "a\n" * 1000),
        ("a.csv", "text\n" + "a" * 2000),
    ],
    ids=lambda value: value[:7],
)
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(text_files, "MAX_ROW_CHARACTERS", 1000)
    (tmp_path / name).write_text(content)
    with pytest.raises(BadInput, match=r":\d: a row may have 1,000 characters"):
        read(tmp_path / name, documents="file")


def test_an_array_longer_than_the_reading_window(tmp_path):
    rows = [{"text": "é\\" * (number % 50), "loss_scale": number / 7} for number in range(4000)]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    assert read(path) == rows


cells = st.text(st.sampled_from('ab é語,;|"\t\n\u2028\x85'), min_size=1).filter(str.strip)


@quick
@given(st.lists(st.fixed_dictionaries({"prompt": cells, "completion": cells}), max_size=5), st.sampled_from(",;\t|"))
def test_what_the_standard_library_writes_is_read_back(tmp_path, rows, delimiter):
    rows = [{"prompt": row["prompt"], "completion": row["completion"]} for row in rows]
    (tmp_path / "a.csv").write_text(table(rows, delimiter))
    (tmp_path / "a.json").write_text(json.dumps(rows, ensure_ascii=False, indent=len(rows) or None))
    assert read(tmp_path / "a.csv") == read(tmp_path / "a.json") == read(jsonl(tmp_path / "a.jsonl", rows)) == rows


@settings(quick, max_examples=150)
@given(st.sampled_from(sorted(FILES)), st.integers(0, 150), st.integers(0, 20), st.binary(max_size=4))
def test_damage_gives_records_or_a_message_that_names_the_file(tmp_path, name, at, lost, noise):
    content = FILES[name].encode()
    (path := tmp_path / name).write_bytes(content[:at] + noise + content[at + lost :])
    try:
        assert all(isinstance(row, dict) for row in read(path))
    except BadInput as error:
        assert str(error).startswith(f"{path}:")
