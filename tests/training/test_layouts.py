"""Every layout gives the answer of plain `transformers`."""

import dataclasses

import pytest
import torch

from tests import marks, reference, tiny
from tests.layouts import parallel
from tests.trial import Trial

DENSE = ["one", "dp2", "tp2", "pp3", "pp2-interleaved", "cp2", "dp2-pp2-interleaved", "tp2-pp2-cp2"]
LOSS = {"logits": {"temperature": 2.0}, "lm": {"weight": 0.5}}
FIVE_STEPS = {"train": {"steps": 5, "save_every": 1, "keep_checkpoints": 5, "eval_every": 5}, "loss": LOSS}


def assert_exact(trial, pair, loss=LOSS):
    student, teacher = reference.load(pair.student), reference.load(pair.teacher)
    reference.assert_step_equals(
        trial, reference.mean_loss(student, teacher, pair.rows, loss), student.named_parameters()
    )
    first, last = trial.rows("validation")
    reference.assert_validation_equals(first, student, teacher, pair.rows)
    reference.assert_validation_equals(last, reference.load(trial.path / "hf"), teacher, pair.rows)


@pytest.fixture(scope="module")
def after_five_steps(pair):
    student, teacher = reference.load(pair.student), reference.load(pair.teacher)
    rates = [1e-4 + 9e-4 * (1 + cosine) / 2 for cosine in torch.linspace(0, torch.pi, 5).cos().tolist()]
    reference.train(student, teacher, pair.rows, rates, LOSS)
    return student.state_dict()


@pytest.mark.parametrize("layout", marks.cases(DENSE, "dp2", "pp2-interleaved", "cp2"))
def test_gradients_validation_and_five_steps(pair, tmp_path, accelerator, layout, after_five_steps):
    trial = Trial.of(tmp_path, pair.recipe(accelerator, parallel=parallel(layout, accelerator), **FIVE_STEPS)).run()
    assert_exact(trial, pair)
    start = reference.load(pair.student).state_dict()
    for name, weight in reference.load(trial.path / "hf").state_dict().items():
        assert (weight - after_five_steps[name]).norm() < 1e-3 * (after_five_steps[name] - start[name]).norm(), name


@pytest.mark.parametrize(
    ("layout", "train", "data"),
    [
        ("one", {"micro_batch_size": 4}, {}),
        ("one", {"recompute": "selective"}, {}),
        ("tp2-pp2", {"recompute": "full", "micro_batch_size": 2}, {}),
        marks.slow("dp2", {"recompute": "full"}, {}),
        ("one", {"steps": None, "epochs": 1}, {"pack": True, "seq_length": 100}),
    ],
    ids=["micro-batch-4", "selective", "full", "full-dp2", "packed"],
)
def test_micro_batches_recomputation_and_packing(pair, tmp_path, accelerator, layout, train, data):
    recipe = pair.recipe(accelerator, parallel=parallel(layout, accelerator), train=train, data=data, loss=LOSS)
    assert_exact(Trial.of(tmp_path, recipe).run(), pair)


@pytest.mark.parametrize(("layout", "family"), [marks.slow("ep2", "mixtral"), ("tp2-ep2", "qwen3_moe")])
def test_experts(pair, tmp_path, accelerator, layout, family):
    experts = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    models = {
        owner: tiny.save_model(tmp_path / owner, family, seed, **experts)
        for seed, owner in enumerate(("teacher", "student"))
    }
    pair = dataclasses.replace(pair, **models)
    assert_exact(
        Trial.of(tmp_path, pair.recipe(accelerator, parallel=parallel(layout, accelerator), loss=LOSS)).run(), pair
    )


@pytest.mark.parametrize("layout", [marks.slow("one"), "tp2-pp2"])
def test_bf16_stays_within_its_bound(pair, tmp_path, accelerator, layout):
    recipe = pair.recipe(accelerator, parallel=parallel(layout, accelerator), train={"precision": "bf16"}, loss=LOSS)
    trial = Trial.of(tmp_path, recipe).run()
    student, teacher = reference.load(pair.student), reference.load(pair.teacher)
    loss = reference.mean_loss(student, teacher, pair.rows, LOSS)
    reference.assert_step_equals(trial, loss, student.named_parameters(), tolerance=0.1)
    assert trial.rows()[0]["loss"] == pytest.approx(loss.item(), rel=0.01)
