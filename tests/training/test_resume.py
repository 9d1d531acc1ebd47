"""A run that is stopped and continued equals one that never stopped."""

import dataclasses
import shutil

import pytest
import torch

from tests import marks, tiny
from tests.layouts import parallel
from tests.trial import Trial, timeless

HIDDEN = {"hidden": [{"student": "decoder.layers.0", "teacher": "decoder.layers.1"}]}
SECTIONS = {"train": {"steps": 3, "global_batch_size": 4, "eval_every": 3}, "optim": {"clip_grad": 1.0}, "loss": HIDDEN}
STOP_AT_ONCE = "train.time_limit=0.001s"


@pytest.mark.parametrize(
    ("layout", "precision", "student"),
    [
        ("one", "fp32", {"config": {"hidden_dropout": 0.1, "attention_dropout": 0.1}}),
        ("dp2", "bf16", {"quantize": "fp8", "freeze": ["*.mlp"]}),
        marks.slow("tp2-pp2", "fp32", {}),
        ("one", "bf16", {"lora": {"rank": 2}}),
    ],
    ids=["dropout", "dp2-bf16-fp8", "tp2-pp2", "lora"],
)
def test_in_the_same_layout_to_the_bit(pair, tmp_path, accelerator, layout, precision, student):
    recipe = pair.recipe(accelerator, student=student, parallel=parallel(layout, accelerator), **SECTIONS)
    recipe["train"]["precision"] = precision
    whole, parted = Trial.of(tmp_path, recipe, "whole").run(), Trial.of(tmp_path, recipe, "parted")
    assert parted.command("run", STOP_AT_ONCE) == 75
    assert parted.folder.checkpoint_steps() == [1]
    parted.run()
    if accelerator == "gpu":  # Attention's backward pass adds in no fixed order there.
        for ours, theirs in zip(timeless(parted.rows()), timeless(whole.rows()), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-2 if precision == "bf16" else 1e-4)
        return
    assert timeless(parted.rows()) == timeless(whole.rows())
    assert timeless(parted.rows("validation")) == timeless(whole.rows("validation"))
    torch.testing.assert_close(parted.stored(""), whole.stored(""), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "second"), [("dp2", "tp2-pp2"), marks.slow("tp2-sp", "pp2-interleaved"), ("ep2", "one")]
)
def test_in_another_layout(pair, tmp_path, first, second):
    if first == "ep2":
        pair = dataclasses.replace(pair, student=tiny.save_model(tmp_path / "experts", "mixtral", num_local_experts=4))
    whole, parted = (Trial.of(tmp_path, pair.recipe(**SECTIONS), name) for name in ("whole", "parted"))
    assert parted.command("run", STOP_AT_ONCE, f"parallel={parallel(first)}") == 75
    parted.run(f"parallel={parallel(second)}")
    for ours, theirs in zip(
        parted.rows() + parted.rows("validation"), whole.run().rows() + whole.rows("validation"), strict=True
    ):
        names = ours.keys() - {"split", "tokens_per_second", "time"}
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names], rel=1e-4)


def test_the_life_of_a_run_folder(pair, tmp_path, capsys):
    data = shutil.copy(pair.data, tmp_path / "rows.jsonl")
    trial = Trial.of(tmp_path, dataclasses.replace(pair, data=data).recipe(**SECTIONS)).run()
    rows = trial.rows()
    assert trial.folder.checkpoint_steps() == [2, 3]
    assert trial.run().rows() == rows
    assert "is finished" in capsys.readouterr().out

    # As a crash in step 3's save leaves it.
    trial.folder.checkpoint(3).rename(trial.path / "checkpoints" / ".step-0000003.partial")
    trial.folder.write_record(dataclasses.replace(trial.folder.record(), exported_step=None))
    with trial.folder.metrics.path.open("a") as file:
        file.write('{"split": "tra')
    assert timeless(trial.run().rows()) == timeless(rows)

    assert [row["step"] for row in trial.run("train.steps=5", "train.micro_batch_size=2").rows()] == [1, 2, 3, 4, 5]
    again = Trial(trial.path / "recipe.yaml")
    assert again.command("run") == 0
    assert trial.command("run", "train.steps=5", "optim.lr=0.5") == 2
    assert "optim.lr: 0.001 -> 0.5" in capsys.readouterr().err
    tiny.write_rows(data, pair.rows[1:])
    assert again.command("run") == 2
    assert "data.train: its content has changed" in capsys.readouterr().err


def test_a_folder_that_holds_other_results_is_left_alone(pair, tmp_path, capsys):
    trial = Trial.of(tmp_path, pair.recipe())
    (trial.path / "hf").mkdir(parents=True)
    assert trial.command("run") == 2
    assert "would replace its hf" in capsys.readouterr().err
