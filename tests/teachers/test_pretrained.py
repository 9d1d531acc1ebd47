"""Teachers that `transformers` runs: adapters, quantised weights, and models whose logits are not the head's."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers

from nemo_distill.errors import BadInput
from nemo_distill.losses import LogitAdjustment, distillation_loss
from tests import in_rank, reference
from tests.losses.reference import divergence
from tests.trial import Trial


def edited(source, folder, **config):
    file = shutil.copytree(source, folder) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def test_an_adapter_is_applied_and_nothing_is_converted(pair, models, tmp_path, capsys):
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, init_lora_weights=False, target_modules=["q_proj", "lm_head"]
    )
    adapted = peft.get_peft_model(reference.load(models("phi")).float(), settings)
    adapted.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    trial = Trial.of(tmp_path, pair.recipe(teacher={"weights": str(adapter)})).run()
    assert f"Converting {adapter}" not in capsys.readouterr().out
    student = reference.load(pair.student)
    reference.assert_step_equals(
        trial, reference.mean_loss(student, adapted.double(), pair.rows), student.named_parameters()
    )

    settings_file = adapter / "adapter_config.json"
    settings_file.write_text(json.dumps(json.loads(settings_file.read_text()) | {"lora_alpha": 1}))
    assert trial.command("run", "train.steps=2") == 2
    assert "teacher.weights: its content has changed" in capsys.readouterr().err


def test_quantised_weights_load_as_transformers_loads_them(pair, models, tmp_path, monkeypatch):
    """BitNet is the quantiser that needs neither a GPU nor a further package."""
    settings = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    folder = edited(models("llama"), tmp_path / "ternary", quantization_config=settings)
    found = in_rank.run(tmp_path, "tests.teachers.in_ranks:head_logits", folder, pair.rows[0]["input_ids"])
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        own, plain = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (folder, models("llama")))
        wanted, unquantised = (model(torch.tensor([pair.rows[0]["input_ids"]])).logits[0] for model in (own, plain))
    torch.testing.assert_close(torch.tensor(found), wanted, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(wanted, unquantised, atol=0.1)
    assert Trial.of(tmp_path, pair.recipe(teacher={"weights": str(folder)})).command("check") == 0


def test_models_whose_logits_are_not_the_heads_are_refused_and_all_others_pass(models, tmp_path):
    sound = [models(name) for name in ("phi", "gemma2", "granite", "mamba")]
    found = in_rank.run(tmp_path, "tests.teachers.in_ranks:refusals", models("llama"), sound)
    assert all("not its output layer's" in found.pop(name) for name in ("clamped", "one id banned", "a second head"))
    assert "lets a token see later ones" in found.pop("not causal")
    assert set(found.values()) == {None} and len(found) == 2 * len(sound)


def test_missing_weights_are_not_left_random(models, tmp_path):
    folder = edited(models("phi"), tmp_path / "short", num_hidden_layers=4)
    with pytest.raises(BadInput, match=r"lacks model.layers.3.*which would be random"):
        in_rank.run(tmp_path, "tests.teachers.in_ranks:head_logits", folder, [5])


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        ({}, "teacher.backend=megatron", "model_type 'phi' is not supported"),
        ({}, "teacher.parallel.tensor=2", "'phi' is not supported. So transformers runs it.* remove teacher.parallel"),
        ({}, "student={prune: {num_layers: 1}}", "student.prune cannot cut from a teacher that transformers alone"),
        ({}, "loss.hidden=[{student: decoder, teacher: model.layer.1}]", "did you mean 'model.layers.1'"),
        ({"model_type": "wren"}, "seed=1", "transformers .* cannot load .* as a causal language model"),
        ({"quantization_config": {"quant_method": "other"}}, "seed=1", "transformers has no quantiser 'other'"),
        ({"model_type": "wren", "auto_map": {"AutoConfig": "wren.Config"}}, "seed=1", "set trust_remote_code"),
    ],
)
def test_refusals(pair, models, tmp_path, capsys, config, override, message):
    folder = edited(models("phi"), tmp_path / "edited", **config) if config else models("phi")
    assert Trial.of(tmp_path, pair.recipe(teacher={"weights": str(folder)})).command("check", override) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("seed", range(6))
def test_the_head_applies_bias_scale_and_cap_to_real_ids_alone(seed):
    torch.manual_seed(seed)
    hidden, weight, *teacher = (torch.randn(size) for size in ((9, 8), (70, 8), (9, 12), (70, 12)))
    bias, scale, cap = torch.randn(70) if seed % 2 else None, 0.3 + seed, 2.0 if seed % 3 else None
    options = {"teacher_adjustment": LogitAdjustment(bias, scale, cap), "vocab_size": 61, "chunk_size": 4}
    found = distillation_loss(hidden.requires_grad_(), weight, *teacher, **options).total
    theirs = (teacher[0].double() @ teacher[1].double().T + (0 if bias is None else bias)) * scale
    theirs = theirs if cap is None else cap * (theirs / cap).tanh()
    wanted = divergence("forward_kl", (hidden.double() @ weight.double().T)[:, :61], theirs[:, :61], 0.5).sum()
    assert found.item() == pytest.approx(wanted.item(), rel=1e-5)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, hidden)[0] for loss in (found, wanted)), atol=1e-4, rtol=1e-4
    )
