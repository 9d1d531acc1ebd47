"""The YAML dialect, its limits, and files as people save them."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_distill.errors import BadInput
from nemo_distill.recipe.yaml_file import MAX_BYTES, dump_yaml, parse_yaml, read_mapping

quick = settings(max_examples=150, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("1e-4", 1e-4), ("1E5", 1e5), (".5", 0.5), ("-3", -3), ("2_000_000", 2_000_000), ("'1e-4'", "1e-4")],
        *[("4:00:00", "4:00:00"), ("010", "010"), ("2025-01-02", "2025-01-02"), ("no", "no"), ("=", "=")],
        *[("True", True), ("null", None), ("~", None), ("", None)],
    ],
)
def test_scalars_are_what_people_mean(text, expected):
    value = parse_yaml(f"key: {text}", "file")[0]["key"]
    assert (value, type(value)) == (expected, type(expected))


def test_a_merge_may_be_overridden():
    assert parse_yaml("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "file")[0]["b"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 10)}]\n" for level in range(1, 12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a:\n  b: 1\n  c: 2\n  b: 3\n", r":4: a\.b is repeated \(first on line 2\)"),
        ("a: [{b: 1, 'b': 2}]", r":1: a\.0\.b is repeated"),
        ("a:\n\tb: 1\n", ":2: .*indent with spaces"),
        ("a:\xa01\nb: 2\n", "line 1 holds a no-break space"),
        ("a: b: c", ":1: .*in quotes"),
        ("a: 1\n---\na: 2\n", ":2: .*another document"),
        ("a: 1\nb: \x07", ":2: holds the control character 0x7"),
        ("a: !!python/tuple [1]", ":1: could not determine a constructor"),
        ("a: !!bool maybe", "not YAML"),
        ("- a", "must hold `key: value` lines"),
        ("a: " + "[" * 5000, ":1: nested more than 32 deep"),
        ("a: &a [*a]", "32 levels"),
        (BOMB, "more than 100,000 values"),
        ("#" * (MAX_BYTES + 1), "larger than 1 MiB"),
        ("a: 1\nb: café".encode("cp1252"), ":2: not Unicode text"),
    ],
    ids=lambda value: str(value[:24]),
)
def test_refusals_name_the_file_and_the_cause(tmp_path, content, message):
    (path := tmp_path / "r.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(BadInput, match=rf"r\.yaml.*{message}"):
        read_mapping(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_files_as_people_save_them(tmp_path, encoding, end):
    (path := tmp_path / "r.yaml").write_bytes(end.join(["", "a: café 語", "", "b: |", "  x", "  y"]).encode(encoding))
    assert read_mapping(path) == ({"a": "café 語", "b": "x\ny"}, {("a",): 2, ("b",): 4})


words = st.text("01e-+._:~ nul<=é\n#", max_size=6)
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)


@quick
@given(documents)
def test_what_is_written_is_read_back_by_us_and_by_pyyaml(document):
    text = dump_yaml(document)
    assert parse_yaml(text, "file")[0] == yaml.safe_load(text) == document


PIECES = ["a", "1", ": ", ", ", "- ", "\n", " ", "[", "]", "{", "}", "&a ", "*a", "<<", "? ", "'", '"', "\\U", "|"]
PIECES += ["!!int ", "!!float ", "!!timestamp ", "!!set ", "!!binary ", "FFFFFFFF"]


@quick
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_any_text_is_read_or_refused_by_name(text):
    try:
        assert all(1 <= line <= text.count("\n") + 1 for line in parse_yaml(text, "file")[1].values())
    except BadInput as error:
        assert str(error).startswith("file:")
