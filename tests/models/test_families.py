"""Each family gives `transformers`' outputs, and comes back out as it went in."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from tests import in_rank, reference, tiny
from tests.trial import Trial, stored_tensors

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 16}, "head_dim": 12}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen3": ("qwen3", tiny.YARN | tiny.MIXED | {"use_sliding_window": True, "head_dim": 16}),
    "nemotron": ("nemotron", {}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_family(pair, tmp_path, monkeypatch, accelerator, name):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(kernels := tmp_path / "kernels"))
    family, settings = FAMILIES[name]
    pair = dataclasses.replace(pair, student=tiny.save_model(tmp_path / name, family, **settings))
    split = {"tensor": 2} if name in ("qwen3", "llama-biased") else {"context": 2} if name == "mistral" else {}
    recipe = pair.recipe(accelerator, optim={"lr": 0}, parallel=split if accelerator == "cpu" else {"devices": 1})
    trial = Trial.of(tmp_path, recipe).run()
    student, teacher, exported = (reference.load(folder) for folder in (pair.student, pair.teacher, trial.path / "hf"))
    reference.assert_step_equals(trial, reference.mean_loss(student, teacher, pair.rows), student.named_parameters())
    ids = torch.tensor([pair.rows[0]["input_ids"]])
    assert torch.equal(exported(ids).logits, student(ids).logits)
    assert not list(kernels.rglob("*.cpp")), "a small model needs no C++ compiler"


def test_weights_in_shards_and_in_pytorchs_own_format(pair, tmp_path):
    models = {"teacher": reference.load(pair.teacher), "student": reference.load(pair.student)}
    for owner, model in models.items():
        model.float().save_pretrained(tmp_path / owner, safe_serialization=owner == "teacher", max_shard_size="50KB")
        tiny.tokenizer().save_pretrained(tmp_path / owner)
        model.double()
    assert (tmp_path / "teacher" / "model.safetensors.index.json").exists()
    assert (tmp_path / "student" / "pytorch_model.bin.index.json").exists()
    trial = Trial.of(tmp_path, pair.recipe(**{owner: {"weights": str(tmp_path / owner)} for owner in models})).run()
    reference.assert_validation_equals(trial.rows("validation")[0], models["student"], models["teacher"], pair.rows)


@pytest.fixture(scope="module")
def finished(pair, tmp_path_factory):
    loss = {"hidden": [{"student": "decoder.layers.0", "teacher": "decoder.layers.1"}]}
    return Trial.of(tmp_path_factory.mktemp("finished"), pair.recipe(loss=loss)).run()


def test_stock_nemo_opens_the_student(finished, tmp_path):
    others = {
        "gemma3_text": tiny.GEMMA | {"layer_types": [tiny.SLIDING, tiny.FULL] * 2},
        "phi3": {"partial_rotary_factor": 0.5},
        "smollm3": tiny.MIXED,
        "gpt2": {},
    }
    sources = [tiny.save_model(tmp_path / family, family, **settings) for family, settings in others.items()]
    in_rank.run(tmp_path, "tests.models.in_ranks:write_contexts", sources)
    folder = finished.path / "student"
    parts = {key.split(".")[1] for key in stored_tensors(folder)}
    assert parts == {"embedding", "decoder"}
    assert not any(b"nemo_distill" in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    program = f"""
import sys
sys.modules["nemo_distill"] = None
from nemo.lightning import io
model = io.load_context({str(folder)!r}).model
print(type(model).__name__, model.config.num_layers, model.tokenizer.vocab_size)
gemma, phi, smol, gpt2 = (io.load_context(path).model for path in {list(map(str, sources))!r})
print(*(type(model).__name__ for model in (gemma, phi, smol, gpt2)))
print(gemma.config.rotary_base, gemma.config.window_size, gemma.config.interleaved_attn_pattern)
print(gemma.config.rope_scaling_factor, round(gemma.config.softmax_scale**-2), phi.config.rotary_percent)
print(smol.config.no_rope_freq, smol.config.window_attn_skip_freq, gpt2.config.activation_func.__name__)
"""
    # Where there is nvcc and no GPU, stock Megatron cannot be imported without being told what to compile for.
    environment = {"TORCH_CUDA_ARCH_LIST": "8.0"} | dict(os.environ)
    opened = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert opened.stdout.splitlines()[-5:] == [
        f"LlamaModel 4 {tiny.VOCABULARY}",
        "Gemma3Model Phi3Model LlamaModel GPTModel",
        "(50.0, 900.0) 7 (1, 1)",
        "8.0 6 0.5",
        "[0, 0, 0, 1] [1, 0, 1, 1] openai_gelu",
    ], opened.stderr


def test_a_nemo_checkpoint_saved_with_transformer_engine_teaches(pair, finished, tmp_path):
    checkpoint = shutil.copytree(finished.path / "student", tmp_path / "teacher")
    context = json.loads((checkpoint / "context" / "io.json").read_text())
    changed = 0
    for item in context["objects"].values():
        for key, value in item.get("items", ()):
            if "apply_rope_fusion" in str(key) or "persist_layer_norm" in str(key):
                value["value"], changed = True, changed + 1
    assert changed == 2
    (checkpoint / "context" / "io.json").write_text(json.dumps(context))
    trial = Trial.of(tmp_path, pair.recipe(teacher={"weights": str(checkpoint)}, parallel={"pipeline": 2})).run()
    models = reference.load(pair.student), reference.load(finished.path / "hf")
    reference.assert_validation_equals(trial.rows("validation")[0], *models, pair.rows)


def test_a_student_from_a_nemo_recipe_starts_alike_in_every_layout(pair, tmp_path):
    config = {
        "num_layers": 2,
        "hidden_size": 32,
        "ffn_hidden_size": 64,
        "num_attention_heads": 4,
        "num_query_groups": 2,
    }
    student = {"weights": None, "nemo_recipe": "llama32_1b", "config": config | {"vocab_size": 384}}
    one, two = (
        Trial.of(tmp_path, pair.recipe(student=student, parallel={"tensor": n}), f"tp{n}").run() for n in (1, 2)
    )
    assert one.rows()[0]["grad_norm"] == pytest.approx(two.rows()[0]["grad_norm"], rel=1e-5)
    exported = reference.load(two.path / "hf")
    assert exported.config.rope_scaling["factor"] == 32
    reference.assert_validation_equals(two.rows("validation")[-1], exported, reference.load(pair.teacher), pair.rows)


def test_a_gpt_that_transformers_lacks_trains_without_the_export(pair, tmp_path, capsys):
    config = {"position_embedding_type": "learned_absolute", "normalization": "LayerNorm", "activation_func": "gelu"}
    config |= {"gated_linear_unit": False, "add_bias_linear": True, "num_layers": 2}
    trial = Trial.of(tmp_path, pair.recipe(student={"weights": None, "config": config}, train={"steps": 3}))
    assert trial.command("run") == 2
    assert "export.hf: false" in capsys.readouterr().err
    first, *_, last = trial.run("export.hf=false", "parallel.pipeline=2").rows("validation")
    assert last["kl"] < first["kl"]


def test_a_teacher_with_a_missing_tensor_is_refused(pair, tmp_path, capsys):
    teacher = tiny.save_model(tmp_path / "teacher")
    tensors = safetensors.torch.load_file(teacher / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(tensors, teacher / "model.safetensors")
    assert Trial.of(tmp_path, pair.recipe(teacher={"weights": str(teacher)})).command("run") == 2
    assert "model.layers.1.mlp.up_proj.weight" in capsys.readouterr().err


def test_a_nemo_checkpoint_whose_tensors_do_not_match_is_refused(pair, finished, tmp_path, capsys):
    other = Trial.of(
        tmp_path,
        pair.recipe(student={"weights": str(tiny.save_model(tmp_path / "qwen", "qwen3", head_dim=8))}),
        "other",
    ).run()
    mixed = shutil.copytree(finished.path / "student", tmp_path / "mixed")
    shutil.rmtree(mixed / "context")
    shutil.copytree(other.path / "student" / "context", mixed / "context")
    assert Trial.of(tmp_path, pair.recipe(teacher={"weights": str(mixed)})).command("run") == 2
    assert "lacks the tensors module.decoder.layers.self_attention.k_layernorm.weight" in capsys.readouterr().err
