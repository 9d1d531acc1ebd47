"""The load-balancing loss and the z-loss of a student with experts, against their formulas in float64."""

import dataclasses

import pytest
import torch

from tests import reference, tiny
from tests.layouts import parallel
from tests.trial import Trial

WEIGHTS = {"load_balancing_loss": 0.5, "z_loss": 0.05}
CONFIG = {"moe_aux_loss_coeff": 0.5, "moe_z_loss_coeff": 0.05}


@pytest.fixture(scope="module")
def experts(pair, tmp_path_factory):
    """The padding token's embedding is zero, where a norm's gradient is huge."""
    return dataclasses.replace(
        pair, student=tiny.save_model(tmp_path_factory.mktemp("moe"), "mixtral", num_local_experts=4)
    )


def router_terms(student, sequences):
    """Each sequence is a list of rows."""
    balance = z = tokens = 0
    for rows in sequences:
        outputs = [student(torch.tensor([row["input_ids"]]), output_router_logits=True).router_logits for row in rows]
        for logits in map(torch.cat, zip(*outputs, strict=True)):
            loads = logits.topk(2).indices.flatten().bincount(minlength=4) / (2 * len(logits))
            balance = balance + 4 * (loads * logits.softmax(1).sum(0)).sum()
            z = z + logits.logsumexp(1).square().sum()
        tokens += len(logits)
    return {"load_balancing_loss": balance / tokens, "z_loss": z / tokens}


@pytest.mark.parametrize(
    ("layout", "train", "is_packed"),
    [
        ("one", {"micro_batch_size": 4}, False),
        ("tp2-ep2", {"micro_batch_size": 2}, False),
        ("pp2", {"recompute": "full"}, False),
        ("tp2-pp2-cp2", {"steps": None, "epochs": 1, "recompute": "full"}, True),
    ],
)
def test_no_layout_micro_batch_or_padding_changes_them(experts, tmp_path, accelerator, layout, train, is_packed):
    recipe = experts.recipe(
        accelerator,
        student={"config": CONFIG},
        parallel=parallel(layout, accelerator),
        train=train,
        data={"pack": True, "seq_length": 200} if is_packed else {},
    )
    trial, student = Trial.of(tmp_path, recipe).run(), reference.load(experts.student)
    terms = router_terms(student, [experts.rows] if is_packed else [[row] for row in experts.rows])
    loss = reference.mean_loss(student, reference.load(experts.teacher), experts.rows)
    loss = loss + sum(WEIGHTS[name] * term for name, term in terms.items())
    reference.assert_step_equals(trial, loss, student.named_parameters())
    assert {name: trial.rows()[0][name] for name in terms} == pytest.approx(
        {name: term.item() for name, term in terms.items()}, rel=1e-4
    )


def test_jitter_reaches_the_students_training_alone(experts, tmp_path):
    noisy = {"weights": str(experts.student), "config": {"moe_input_jitter_eps": 0.5}}
    trial = Trial.of(tmp_path, experts.recipe(teacher=noisy, student=noisy)).run()
    model = reference.load(experts.student)
    reference.assert_validation_equals(trial.rows("validation")[0], model, model, experts.rows)
    assert trial.rows()[0]["loss"] > 1e-3
