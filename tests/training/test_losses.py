"""Every term, weight and average, through the real trainer."""

import dataclasses
import shutil

import pytest
import safetensors.torch
import torch

from tests import reference, tiny
from tests.layouts import parallel
from tests.trial import Trial

HIDDEN = [
    {"student": "decoder.layers.0", "teacher": "decoder.layers.4", "kind": "cosine", "weight": 2.0},
    {"student": "decoder.layers.3.mlp", "teacher": "decoder.layers.1.self_attention", "kind": "mse", "weight": 0.1},
    {"student": "embedding", "teacher": "decoder.final_layernorm", "kind": "cosine"},
]
LOGITS = {
    "forward_kl": {"scale_by_temperature": False},
    "reverse_kl": {},
    "jsd": {"beta": 0.3},
    "skew_kl": {"skew": 0.2},
    "skew_reverse_kl": {},
}


def assert_exact(tmp_path, pair, loss, **sections):
    """The rate is 0, so the checkpoint holds the projections that step 1 used."""
    trial = Trial.of(tmp_path, pair.recipe(loss=loss, optim={"lr": 0}, **sections)).run()
    student, teacher = reference.load(pair.student), reference.load(pair.teacher)
    projections = {
        key: value.double().requires_grad_() for key, value in trial.stored().items() if "projections" in key
    }
    wanted = reference.mean_loss(student, teacher, pair.rows, loss, projections)
    reference.assert_step_equals(trial, wanted, dict(student.named_parameters()) | projections)
    return trial


@pytest.mark.parametrize(
    ("divergence", "layout"), list(zip(LOGITS, ("tp2-sp", "cp2", "tp2", "pp2", "tp2-pp2"), strict=True))
)
def test_each_divergence_with_hidden_terms(pair, tmp_path, accelerator, divergence, layout):
    logits = {"divergence": divergence, "temperature": 1.5, "weight": 3.0} | LOGITS[divergence]
    loss = {"logits": logits, "lm": {"weight": 0.7, "dft": divergence == "jsd"}, "hidden": HIDDEN}
    assert_exact(tmp_path, pair, loss, accelerator=accelerator, parallel=parallel(layout, accelerator))


def test_hidden_terms_start_alike_and_are_logged(pair, tmp_path, accelerator):
    rows = []
    for layout, recompute in (("one", "full"), ("tp2", "none"), ("pp2-interleaved", "full")):
        (folder := tmp_path / layout).mkdir()
        sections = {"parallel": parallel(layout, accelerator), "train": {"recompute": recompute}}
        rows += assert_exact(folder, pair, {"hidden": HIDDEN}, accelerator=accelerator, **sections).rows()
    terms = [rows[0][f"hidden_loss_{n}"] * pair.get("weight", 1) for n, pair in enumerate(HIDDEN)]
    assert [row["loss"] for row in rows] == pytest.approx([rows[0]["logits_loss"] + sum(terms)] * 3, rel=1e-5)


@pytest.mark.parametrize("renormalize", [False, True])
def test_top_k_of_a_live_teacher(pair, tmp_path, renormalize):
    loss = {"logits": {"top_k": 7, "renormalize": renormalize, "temperature": 2.0}}
    assert assert_exact(tmp_path, pair, loss, parallel=parallel("tp2-sp")).rows()[0]["logits_from"] == "top_k"


@pytest.mark.parametrize(("average", "layout"), [("token", "dp2"), ("sequence", "cp2"), ("context", "dp2")])
def test_scales_averages_and_channels(pair, tmp_path, average, layout):
    contexts = ["a", "a", "a", "b", "c", "c", "d", "d"]
    scales = [2.0, 0.5, 1.0, 3.0, [n / 4 for n in range(12)], 1.0, 0.0, 1.0]
    rows = [
        row | {"context_id": c, "loss_scale": s, "channel": "common"}
        for row, c, s in zip(pair.rows, contexts, scales, strict=True)
    ]
    rows[3]["channel"] = "rare"
    pair = dataclasses.replace(pair, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    trial = Trial.of(tmp_path, pair.recipe(loss={"average": average}, parallel=parallel(layout))).run()

    student, teacher = reference.load(pair.student), reference.load(pair.teacher)
    losses = [
        reference.row_losses(student, teacher, row, {})
        * (torch.tensor(scale[1:]) if isinstance(scale, list) else scale)
        for row, scale in zip(rows, scales, strict=True)
    ]
    means = torch.stack([loss.mean() for loss in losses])
    by_context = torch.stack([means[[c == context for c in contexts]].mean() for context in "abcd"])
    wanted = {"token": torch.cat(losses), "sequence": means, "context": by_context}[average].mean()
    reference.assert_step_equals(trial, wanted, student.named_parameters())
    reference.assert_validation_equals(trial.rows("validation")[0]["channels"]["rare"], student, teacher, rows[3:4])


def test_fine_tuning_needs_no_teacher(pair, tmp_path):
    loss = {"lm": {"weight": 1}}
    trial = Trial.of(tmp_path, pair.recipe(teacher=None, loss=loss, parallel=parallel("pp2"))).run()
    student = reference.load(pair.student)
    reference.assert_step_equals(trial, reference.mean_loss(student, None, pair.rows, loss), student.named_parameters())
    assert "kl" not in trial.rows("validation")[0]


def test_a_student_equal_to_its_teacher_stays_finite_under_nemos_balance(pair, tmp_path):
    loss = {
        "balance": "nemo",
        "lm": {"weight": 1},
        "hidden": [{"student": "decoder.layers.1", "teacher": "decoder.layers.1"}],
    }
    trial = Trial.of(tmp_path, pair.recipe(teacher={"weights": str(pair.student)}, loss=loss)).run()
    student = reference.load(pair.student)
    wanted = reference.mean_loss(student, None, pair.rows, {"lm": {"weight": 1}})
    reference.assert_step_equals(trial, wanted, student.named_parameters())


def test_nan_stops_the_run_and_keeps_the_last_checkpoint(pair, tmp_path, capsys):
    trial = Trial.of(tmp_path, pair.recipe(optim={"lr": 1e30}, train={"steps": 9, "save_every": 1, "eval_every": 9}))
    assert trial.command("run") == 1
    good = trial.rows()[-1]["step"]
    assert f"step {good + 1}: the loss is" in capsys.readouterr().err
    assert trial.folder.checkpoint_steps()[-1] == good
    assert all(tensor.isfinite().all() for tensor in trial.stored().values())


@pytest.mark.parametrize("owner", ["teacher", "student"])
def test_nan_in_the_given_weights_is_not_blamed_on_the_rate(pair, tmp_path, capsys, owner):
    broken = shutil.copytree(getattr(pair, owner), tmp_path / owner) / "model.safetensors"
    tensors = safetensors.torch.load_file(broken)
    tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(tensors, broken, {"format": "pt"})
    trial = Trial.of(tmp_path, pair.recipe(parallel={"pipeline": 2}, **{owner: {"weights": str(broken.parent)}}))
    assert trial.command("run") == 1
    message = capsys.readouterr().err
    assert f"{owner}.weights" in message and "Lower optim.lr" not in message
    if owner == "teacher":
        assert "linear_fc2.weight holds NaN" in message
        assert trial.rows("validation")[0]["teacher_ce"] is None
        assert trial.command("report") == 0
