"""A new kind needs no change to the training loop."""

import torch

from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher
from tests import in_rank, reference
from tests.trial import Trial


def test_each_entrypoint_is_a_function(tmp_path):
    assert in_rank.run(tmp_path, "tests.training.in_ranks:are_callable", list(Entrypoint))


def test_a_new_teacher_objective_and_transform(pair, tmp_path, monkeypatch):
    on_ranks = Launcher.on_ranks

    def with_new_kinds(self, function, arguments, *rest, **options):
        call = in_rank.as_call("tests.training.new_kinds:with_new_kinds", function, *arguments)
        return on_ranks(self, *call, *rest, **options)

    monkeypatch.setattr(Launcher, "on_ranks", with_new_kinds)
    trial = Trial.of(tmp_path, pair.recipe(parallel={"devices": 2})).run().run("train.steps=3")
    student = reference.load(pair.student)
    logits = torch.cat([reference.outputs(student, row)[0] for row in pair.rows])
    reference.assert_step_equals(trial, -2 * logits.log_softmax(1)[:, 5].mean(), student.named_parameters())
    assert trial.rows()[0]["logits_from"] == "five"
    assert (trial.path / "count.txt").read_text() == "3.0"  # saved, restored at the resume, and read by the export
