"""With NeMo's own distillation file and full masks, a step equals that of NeMo's `llm.distill` on its stock layers."""

import dataclasses
import random
from pathlib import Path

import pytest
import yaml

from nemo_distill.launch.launcher import Launcher
from tests import tiny
from tests.trial import Trial

PAIRS = [["decoder.layers.0", "decoder.layers.1"], ["decoder.final_layernorm", "decoder.final_layernorm"]]


@pytest.mark.parametrize(
    "kd_config",
    [
        {"kd_loss_scale": 3.0},
        {"intermediate_layer_pairs": PAIRS, "skip_lm_loss": False, "kd_loss_scale": 2.0},
        {"intermediate_layer_pairs": PAIRS},
    ],
    ids=["logits", "all-terms", "hidden"],
)
def test_loss_and_gradient_norm(pair, tmp_path, monkeypatch, kd_config):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "bench")
    draw, launcher = random.Random(0), Launcher(tmp_path / "logs")
    rows = [[draw.randrange(3, tiny.VOCABULARY) for _ in range(17)] for _ in range(4)]
    models = {
        "teacher": tiny.save_model(tmp_path / "teacher", seed=1, num_hidden_layers=3),
        "student": tiny.save_model(tmp_path / "student", seed=2),
    }
    (file := tmp_path / "kd.yaml").write_text(yaml.safe_dump(kd_config))
    for owner, folder in models.items():
        launcher.run_single_process("peers:as_nemo", folder, tmp_path / f"nemo-{owner}", "fp32")
    theirs = launcher.run_single_process(
        "peers:nemo_distill",
        tmp_path / "nemo-student",
        tmp_path / "nemo-teacher",
        rows,
        4,
        "fp32",
        file,
        False,
    )

    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": row} for row in rows])
    recipe = dataclasses.replace(pair, **models, data=data, rows=rows).recipe(loss={"kd_config": str(file)})
    (ours,) = Trial.of(tmp_path, recipe).run().rows()
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["losses"][0], theirs["grad_norms"][0]), rel=1e-4)
