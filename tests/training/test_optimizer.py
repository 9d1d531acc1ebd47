"""The `optim` keys, against PyTorch's AdamW."""

import pytest

from tests import reference
from tests.layouts import parallel
from tests.trial import Trial

OPTIM = {"lr": 4e-3, "min_lr": 1e-3, "warmup_steps": 2, "betas": [0.7, 0.8], "weight_decay": 2.0, "clip_grad": 0.2}
RATES = {"linear": [2e-3, 4e-3, 3e-3, 2e-3, 1e-3], "constant": [2e-3, 4e-3, 4e-3, 4e-3, 4e-3]}


@pytest.mark.parametrize(("schedule", "decay_embeddings"), [("linear", True), ("constant", False)])
def test_schedule_betas_decay_and_clipping(pair, tmp_path, accelerator, schedule, decay_embeddings):
    """Two stages each hold a copy of the tied embedding, and both copies must decay alike."""
    optim = OPTIM | {"schedule": schedule, "decay_embeddings": decay_embeddings}
    train = {"steps": 5, "eval_every": 5, "save_every": 5}
    recipe = pair.recipe(accelerator, optim=optim, train=train, parallel=parallel("pp2", accelerator))
    trial = Trial.of(tmp_path, recipe).run()
    assert [row["lr"] for row in trial.rows()] == pytest.approx(RATES[schedule])
    assert trial.rows()[0]["grad_norm"] > OPTIM["clip_grad"]

    student, teacher = reference.load(pair.student), reference.load(pair.teacher)
    settings = {"betas": (0.7, 0.8), "decay": 2.0, "decay_embeddings": decay_embeddings, "clip": 0.2}
    norms = reference.train(student, teacher, pair.rows, RATES[schedule], **settings)
    assert [row["grad_norm"] for row in trial.rows()] == pytest.approx(norms, rel=1e-3)
    start, wanted = reference.load(pair.student).state_dict(), student.state_dict()
    for name, weight in reference.load(trial.path / "hf").state_dict().items():
        assert (weight - wanted[name]).norm() < 1e-3 * (wanted[name] - start[name]).norm(), name
