"""From a file and overrides to a Recipe, and what may change between two starts of a run."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_distill import distill
from nemo_distill.errors import BadInput
from nemo_distill.recipe import load_recipe
from nemo_distill.recipe.comparison import describe_change, fixed_settings
from nemo_distill.recipe.loading import checked_again
from nemo_distill.recipe.values import seconds
from nemo_distill.recipe.yaml_file import dump_yaml
from nemo_distill.runs.folder import RunFolder

SMALLEST = """\
teacher: {weights: "hf://org/big"}
student: {weights: small}
data:
  train: [a.jsonl, {path: b.csv, fields: {text: body}}]
train:
  steps: 10
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads `recipes/tiny.yaml` from the folder above it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").mkdir()

    def loaded(*overrides, more="", text=SMALLEST):
        (tmp_path / "recipes" / "tiny.yaml").write_text(text + more)
        return load_recipe("recipes/tiny.yaml", overrides)

    return loaded


def test_defaults(load, tmp_path):
    recipe = load(more="seed: null\noptim:\n")
    assert (recipe.name, recipe.output_dir, recipe.seed) == ("tiny", str(tmp_path / "runs" / "tiny"), 1234)
    assert recipe.data.model_dump(exclude={"train"}) == {
        "validation": None,
        "validation_tokens": 2_000_000,
        "seq_length": 2048,
        "pack": True,
        "overlong": "truncate",
        "chat_template": None,
        "chat_template_kwargs": {},
        "template_date": "2024-07-26",
        "reasoning": "template",
        "special_tokens": "warn",
        "isolate_documents": True,
        "mask_eod": False,
    }


def test_a_rate_is_a_number_and_a_time_is_four_hours(load):
    recipe = load(more="optim: {lr: 1e-4}\nslurm:\n  time: 4:00:00\n")
    assert (recipe.optim.lr, seconds(recipe.slurm.time)) == (0.0001, 4 * 3600)


@pytest.mark.parametrize(
    ("duration", "expected"),
    [("90", 5400), ("2:30", 150), ("1-2", 93600), ("1-0:30", 88200), ("1-00:00:05", 86405), ("1.5h", 5400), ("9s", 9)],
)
def test_durations_are_slurms(duration, expected):
    assert seconds(duration) == expected


def test_what_paths_are_relative_to(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("SETS", "/sets")
    recipe = load("data.validation=[v.txt, '${SETS}/w.txt', ~/x.txt]", more="output_dir: 2024\ntokenizer: ../words\n")
    assert [source.path for source in recipe.data.validation] == [f"{tmp_path}/v.txt", "/sets/w.txt", "/home/me/x.txt"]
    assert (recipe.data.train[0].path, recipe.teacher.weights) == (f"{tmp_path}/recipes/a.jsonl", "hf://org/big")
    assert (recipe.output_dir, recipe.tokenizer) == (f"{tmp_path}/2024", f"{tmp_path}/words")


def test_overrides(load, tmp_path):
    recipe = load(
        *("optim.lr=3e-4", "optim.betas=[0.8, 0.9]", "train.steps=null", "train.epochs=2", "teacher=", "seed=1"),
        *("data.train.0.weight=0.25", "data.train.1.fields.text=a=b", "data.pack=no", "slurm.time=4:00:00", "seed=2"),
    )
    assert (recipe.optim.lr, recipe.optim.betas, recipe.train.steps, recipe.train.epochs) == (3e-4, (0.8, 0.9), None, 2)
    assert (recipe.teacher, recipe.seed, recipe.data.pack, recipe.slurm.time) == (None, 2, False, "4:00:00")
    first, second = recipe.data.train
    assert (first.path, first.weight, second.fields) == (f"{tmp_path}/recipes/a.jsonl", 0.25, {"text": "a=b"})


def test_an_override_reaches_into_a_source_that_is_one_path(load, tmp_path):
    [source] = load("data.train=c.jsonl", "data.train.fields.text=body").data.train
    assert (source.path, source.fields) == (f"{tmp_path}/c.jsonl", {"text": "body"})


def test_an_override_does_not_reach_through_an_alias(load):
    text = "teacher: &model {weights: w, config: {num_layers: 4}}\nstudent: *model\n" + SMALLEST.split("\n", 2)[2]
    recipe = load("student.config.num_layers=2", text=text)
    assert (recipe.teacher.config, recipe.student.config) == ({"num_layers": 4}, {"num_layers": 2})


def test_a_recipe_that_is_written_out_loads_as_itself(load):
    recipe = load("name='1e3'", "student.config.activation_func=gelu", "slurm.time=4:00:00", "optim.lr=1e-5")
    assert load(text=dump_yaml(recipe.model_dump(mode="json"))) == recipe


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("  step: 3", r":7: train\.step: unknown key; did you mean 'steps'\?"),
        ("  steps: 3", r":7: train\.steps is repeated \(first on line 6\)"),
        ("  epochs: 1", r":7: train\.epochs: cannot stand beside train\.steps"),
        ("  global_batch_size: many", r":7: train\.global_batch_size: must be a valid integer.*'many'"),
        ("  global_batch_size: true", r":7: train\.global_batch_size: takes a value, not true"),
        ("  time_limit: soon", r":7: train\.time_limit: 'soon' is not a duration"),
        ("optim:\n  lr: -1\n  schedule: cos", r":8: optim\.lr: must be greater.*\n.*:9: optim\.schedule: .*'cosine'"),
        ("optim: {lr: nan}", r":7: optim\.lr: must be a finite number"),
        ("loss: kl", ":7: loss: must be a mapping of keys"),
        ("lr: 1e-4", r":7: lr: unknown key; did you mean 'optim\.lr'\?"),
        ("tokenizer: ${NOT_SET_ANYWHERE}/t", ":7: tokenizer: the environment variable NOT_SET_ANYWHERE is not set"),
    ],
)
def test_errors_name_the_file_the_line_and_the_key(load, more, message):
    with pytest.raises(BadInput, match=rf"^recipes/tiny\.yaml{message}"):
        load(more=more)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.steps", "is not an override; write key.path=value"),
        ("optim.lrr=1", r"override 'optim.lrr=1': optim\.lrr: unknown key; did you mean 'lr'"),
        ("train.steps=0", r"override 'train.steps=0': train\.steps: must be greater"),
        ("train.steps=[1", r"override 'train.steps=\[1'"),
        ("train.steps.x=1", "is not a mapping"),
        ("student=null", "student: is required"),
        ("data.train.2.weight=1", "there is no item 2"),
        ("data.train.weight=1", "give the item's number"),
        ("data.train.0.weight=1", "the weights leave no share"),
        ("data.train=[{path: a, weight: 0.7}, {path: b, weight: 0.2}, {path: c, weight: 0.1}, d]", "leave no share"),
        ("data.train.0.fields={question: prompt}", r"'question' is not a row field \(write field: column\)"),
        ("data.validation={path: v, weight: 1}", "takes no weight"),
        ("loss.logits.weight=0", "every term has weight 0"),
        ("loss.logits.beta=0.3", "applies to divergence jsd alone"),
    ],
)
def test_bad_overrides(load, override, message):
    with pytest.raises(BadInput, match=message):
        load(override)


KEYS = ["data", "train", "loss", "student", "config", "path", "fields", "hidden", "kd_config", "name", "0", "1", ""]
VALUES = ["1", "a", "null", "true", "[]", "[1]", "[[]]", "{}", "{1: 2}", "{null: 1}", "1e999", "''", '"\\0"', "~x"]


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(KEYS), min_size=1, max_size=4).map(".".join), st.sampled_from(VALUES))
def test_any_override_is_applied_or_refused(load, key, value):
    try:
        assert load(f"{key}={value}").train.steps == 10
    except BadInput as error:
        assert "override" in str(error) or "tiny.yaml" in str(error)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        *[(free, []) for free in ("train.steps=11", "parallel.tensor=2", "train.micro_batch_size=4", "slurm.time=9")],
        ("train.steps=9", ["  train.steps: 10 -> 9"]),
        ("optim.lr=0.5", ["  optim.lr: 0.0001 -> 0.5"]),
        ("data.train.1.weight=0.5", ["  data.train.1.weight: not set -> 0.5"]),
    ],
)
def test_what_may_change_when_a_run_continues(load, override, expected):
    assert [describe_change(key, *pair) for key, pair in fixed_settings(load(), load(override)).items()] == expected


def test_what_a_program_assigns_is_checked_like_an_override(load, tmp_path):
    recipe = load("loss.logits.temperature=2", "student.config.window_size=null", "slurm.options.exclusive=true")
    assert checked_again(recipe) == recipe
    recipe.output_dir, recipe.data.train = Path("other"), "c.jsonl"
    assert checked_again(recipe).output_dir == str(tmp_path / "other")
    assert checked_again(recipe).data.train == load("data.train=c.jsonl").data.train
    recipe.optim.lr = -1
    with pytest.raises(BadInput, match=r"^recipe: optim\.lr: must be greater than or equal to 0, not -1$"):
        distill(recipe)


@pytest.mark.parametrize("name", ["${HOME}", "${NOT_SET_ANYWHERE}"])
def test_a_resolved_path_is_not_expanded_again(tmp_path, monkeypatch, name):
    (folder := tmp_path / name).mkdir()
    monkeypatch.chdir(folder)
    (folder / "tiny.yaml").write_text(SMALLEST)
    recipe = load_recipe("tiny.yaml", ["slurm.container=./image.sqsh"])
    assert checked_again(recipe) == recipe
    monkeypatch.setenv("RESULTS", "/results")
    recipe.output_dir = "${RESULTS}/run"
    assert checked_again(recipe).output_dir == "/results/run"


@pytest.mark.parametrize("name", ["${HOME}", "${NOT_SET_ANYWHERE}"])
def test_a_run_reads_its_paths_as_it_stored_them(load, tmp_path, monkeypatch, name):
    recipe, run = load(), RunFolder(tmp_path / name)
    recipe.output_dir = recipe.student.weights = str(tmp_path / name)
    run.write_recipe(recipe)
    assert run.recipe() == recipe
    monkeypatch.setenv("MODEL", "other")
    assert run.recipe("student.weights=/models/${MODEL}").student.weights == "/models/other"


@pytest.mark.parametrize("text", ["1.10", "1.1", "1e3", "1_000", "+5", "2."])
def test_a_name_that_looks_like_a_number_keeps_its_spelling(load, text):
    recipe = load(
        f"name={text}", "output_dir=null", f"data.train.0.channel={text}", f"student.config.rotary_base={text}"
    )
    assert recipe.name == recipe.data.train[0].channel == os.path.basename(recipe.output_dir) == text
    assert type(base := recipe.student.config["rotary_base"]) in (int, float) and base == float(text)
