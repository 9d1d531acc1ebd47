"""`prune.parameters`: the shapes that a budget allows, and the one that is taken."""

import dataclasses
import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_distill.errors import BadInput
from nemo_distill.recipe.models import Prune
from nemo_distill.specs.budget import candidates
from nemo_distill.specs.selection import SHAPE
from tests import marks, reference, tiny
from tests.layouts import parallel
from tests.report.samples import model
from tests.trial import Trial

SMOL = model(30, num_query_groups=3, share_embeddings_and_output_weights=True)


def shapes(problem=lambda arch: None, **prune):
    return [one.arch for one in candidates(SMOL, Prune(**prune), lambda arch: arch, problem)]


@pytest.mark.parametrize("typed", ["80M", "80m", "80 M", "0.08B", "8e7", "80_000_000", "80000K", 8e7, 80_000_000])
def test_a_budget_as_it_is_typed(typed):
    assert Prune(parameters=typed).parameters == 80_000_000


@pytest.mark.parametrize("typed", ["80MB", "1,5B", "-4B", "M", "1e999", 0, 1.5, True])
def test_what_is_no_budget(typed):
    with pytest.raises(ValueError):
        Prune(parameters=typed)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.integers(45_000_000, 100_000_000),
    st.sampled_from([{}, {"num_layers": 22}, {"hidden_size": 500}, {"num_query_groups": 2}, {"drop_layers": [3, 4]}]),
)
def test_shapes_fill_the_budget_keep_given_sizes_and_have_round_widths(budget, fixed):
    found = shapes(parameters=budget, **fixed)
    assert len({tuple(getattr(arch, name) for name in SHAPE) for arch in found}) == len(found) > 0
    for arch in found:
        assert 0.9 * budget <= arch.parameters <= budget
        assert arch.hidden_size in (fixed.get("hidden_size"), 576) or not arch.hidden_size % 128
        assert not arch.ffn_hidden_size % 128
        assert arch.model_dump().items() >= ({"num_layers": 28} if "drop_layers" in fixed else fixed).items()


def test_a_budget_that_cannot_be_met_says_why():
    with pytest.raises(BadInput, match="not less than the 134,515,008"):
        shapes(parameters="4B")
    with pytest.raises(BadInput, match=r"parameters=80: no shape .* the nearest have 6,\d+,\d+ and"):
        shapes(parameters=80)
    with pytest.raises(BadInput, match="no shape of that size can be used, as it rains"):
        shapes(lambda arch: "it rains", parameters="80M")


@pytest.mark.parametrize(
    ("family", "layout", "fixed"),
    [
        ("llama", "tp2-pp2", {}),
        marks.slow("gemma3_text", "cp2", {"hidden_size": 24, "num_layers": 3, "num_attention_heads": 2}),
        ("nemotron", "one", {"hidden_size": 24, "num_layers": 3}),
    ],
)
def test_the_best_shape_has_the_kl_that_the_search_found(pair, tmp_path, accelerator, family, layout, fixed):
    sizes = {"num_hidden_layers": 4} | (tiny.GEMMA if family == "gemma3_text" else {})
    pair = dataclasses.replace(pair, teacher=tiny.save_model(tmp_path / "teacher", family, **sizes))
    uncut = reference.load(pair.teacher)
    budget = round(uncut.num_parameters() * (0.5 if fixed else 0.7))
    student = {"weights": None, "prune": {"parameters": budget} | fixed}
    sections = {
        "student": student,
        "optim": {"lr": 0},
        "train": {"steps": 2},
        "parallel": parallel(layout, accelerator),
    }
    trial = Trial.of(tmp_path, pair.recipe(accelerator, **sections))
    assert trial.command("run", "train.time_limit=0.001s") == 75
    stored = (trial.path / "pruning.json").read_text()
    assert (trial.run("parallel=null").path / "pruning.json").read_text() == stored

    best, *others = json.loads(stored)["candidates"]
    exported = reference.load(trial.path / "hf")
    assert 0.9 * budget <= exported.num_parameters() == best["parameters"] <= budget
    with torch.no_grad():
        assert best["kl"] == pytest.approx(reference.mean_loss(exported, uncut, pair.rows).item(), rel=1e-4)
    assert all(best["kl"] <= one["kl"] for one in others if one["kl"] is not None)
    if layout == "tp2-pp2":
        assert len(others) > 4
        assert all(one["num_query_groups"] == 2 <= one["num_layers"] for one in others)


def test_on_prompts_alone_every_token_counts(pair, tmp_path):
    prompts = [{"input_ids": row["input_ids"], "labels": [-100] * len(row["labels"])} for row in pair.rows]
    uncut, data = reference.load(pair.teacher), str(tiny.write_rows(tmp_path / "prompts.jsonl", prompts))
    student = {"weights": None, "prune": {"parameters": uncut.num_parameters() * 0.8 // 1, "hidden_size": 48}}
    sections = {
        "train": {"on_policy": 1},
        "sampling": {"max_new_tokens": 1},
        "optim": {"lr": 0},
        "data": {"train": data},
    }
    trial = Trial.of(tmp_path, pair.recipe(student=student, **sections)).run()
    ids = [row["input_ids"] for row in prompts]
    rows = [{"input_ids": [*prompt, 2, 2]} for prompt in ids]  # Each is stored with an end token.
    wanted = reference.mean_loss(reference.load(trial.path / "hf"), uncut, rows).item()
    assert json.loads((trial.path / "pruning.json").read_text())["candidates"][0]["kl"] == pytest.approx(
        wanted, rel=1e-4
    )


def test_a_classifiers_head_counts_towards_the_budget(pair, tmp_path):
    rows = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": row["input_ids"]} for row in pair.rows]))
    pair = dataclasses.replace(pair, teacher=tiny.save_model(tmp_path / "teacher", num_labels=3, num_hidden_layers=4))
    sections = {
        "student": {"weights": None, "prune": {"parameters": "30k"}},
        "data": {"train": rows, "validation": rows},
    }
    trial = Trial.of(tmp_path, pair.recipe(task="single_label", **sections)).run()
    best = json.loads((trial.path / "pruning.json").read_text())["candidates"][0]
    exported = reference.load(trial.path / "hf", transformers.AutoModelForSequenceClassification)
    assert 27_000 <= exported.num_parameters() == best["parameters"] <= 30_000
    assert best["kl"] == pytest.approx(trial.rows("validation")[0]["kl"], rel=1e-4)
