"""What `transformers` 5 saves is read, and a folder that is not a whole model is refused by `check`."""

import re
import shlex
import shutil

import peft
import pytest
import safetensors.torch
import torch

from nemo_distill.errors import BadInput
from tests import reference, tiny
from tests.models import questions
from tests.models.folders import LLAMA3, assert_same_logits, edit, exported
from tests.trial import Trial


def _rotation(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0} | settings}


SAVED = {
    "llama": _rotation(**LLAMA3) | {"head_dim": 12, "attention_bias": True, "mlp_bias": True},
    "mistral": _rotation(rope_type="linear", factor=2.0) | {"sliding_window": 5},
    "ministral": _rotation() | {"sliding_window": 5, "head_dim": 8},
    "qwen2": _rotation() | {"tie_word_embeddings": True},
    "qwen3": _rotation() | {"head_dim": 16, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0},
    "mixtral": _rotation() | {"num_local_experts": 4, "intermediate_size": 16},  # Stacked, gate and up are square.
    "qwen3_moe": _rotation() | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "nemotron": _rotation(partial_rotary_factor=0.75),
}
STACKED = {"save_original_format": False, "max_shard_size": "20KB"}


@pytest.mark.parametrize("num_labels", [None, 2])
@pytest.mark.parametrize(
    ("family", "options"), [*((family, {}) for family in SAVED), ("mixtral", STACKED), ("qwen3_moe", STACKED)]
)
def test_what_5_saves_comes_out_the_same_in_both_versions(five, tmp_path, family, options, num_labels):
    five.save(source := tmp_path / "source", family, SAVED[family] | {"num_labels": num_labels}, **options)
    if options:
        assert "experts.gate_up_proj" in (source / "model.safetensors.index.json").read_text()
    wanted, folder = five.logits(source), exported(source, tmp_path / "hf")
    for version in (questions, five):
        found = version.use(folder)
        assert found["complaints"] == []
        assert_same_logits(found["logits"], wanted)


def test_megatron_computes_what_5_does(five, pair, tmp_path):
    for owner, family, options in (("teacher", "mixtral", STACKED), ("student", "qwen3", {})):
        five.save(tmp_path / owner, family, SAVED[family], **options)
        tiny.tokenizer().save_pretrained(tmp_path / owner)
    recipe = pair.recipe(**{owner: {"weights": str(tmp_path / owner)} for owner in ("teacher", "student")})
    first = Trial.of(tmp_path, recipe).run().rows("validation")[0]
    labels = torch.tensor([label for row in pair.rows for label in [*row["labels"][1:], -100]])
    for owner in ("teacher", "student"):
        logits = [torch.tensor(five.logits(tmp_path / owner, [row["input_ids"]])[0]) for row in pair.rows]
        wanted = torch.nn.functional.cross_entropy(torch.cat(logits).double(), labels)
        assert first[f"{owner}_ce"] == pytest.approx(wanted.item(), rel=1e-5)


def _change_tensors(folder, change):
    tensors = change(safetensors.torch.load_file(folder / "model.safetensors"))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("old", "new"), [("model.", ""), ("model.embed_tokens", "lm_head")])
def test_a_tied_model_saved_under_other_names(tmp_path, old, new):
    wanted = questions.logits(folder := tiny.save_model(tmp_path / "model", tie_word_embeddings=True))
    _change_tensors(folder, lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()})
    assert_same_logits(questions.logits(exported(folder, tmp_path / "hf")), wanted)


def _written(name, content):
    def spoil(folder):
        if "index" in name:
            (folder / "model.safetensors").unlink()
        (folder / name).write_text(content)

    return spoil


def _cast(dtype, name="model.layers.1.mlp.up_proj.weight"):
    return lambda folder: _change_tensors(folder, lambda tensors: tensors | {name: tensors[name].to(dtype)})


SPOILED = {
    "model.embed_tokens.weight is [259, 32], not [300, 32]": lambda folder: edit(folder, vocab_size=300),
    "self_attn.k_proj.weight is [16, 32], not [8, 32]": lambda folder: edit(folder, num_key_value_heads=1),
    "model.layers.1.mlp.up_proj.weight (I8)": _cast(torch.int8),
    "model.layers.1.mlp.up_proj.weight (F8_E4M3)": _cast(torch.float8_e4m3fn),
    "/config.json is not JSON": _written("config.json", '{"model_type": "llama",'),
    "/config.json is damaged": _written("config.json", "[]"),
    "generation_config.json is not JSON": _written("generation_config.json", ""),
    "generation_config.json is damaged": _written("generation_config.json", "null"),
    "index.json is not JSON": _written("model.safetensors.index.json", "{"),
    "index.json is damaged": _written("model.safetensors.index.json", '{"weight_map": {}}'),
}


@pytest.mark.parametrize("message", SPOILED)
def test_check_names_what_is_wrong(pair, tmp_path, capsys, message):
    SPOILED[message](folder := tiny.save_model(tmp_path / "model"))
    assert Trial.of(tmp_path, pair.recipe(teacher={"weights": str(folder)})).command("check") == 2
    assert message in capsys.readouterr().err


def test_pytorchs_own_format_is_checked_when_it_is_read(tmp_path):
    reference.load(tiny.save_model(tmp_path)).save_pretrained(folder := tmp_path / "bin", safe_serialization=False)
    with pytest.raises(BadInput, match=re.escape("gate_proj.weight is [48, 32], not [40, 32]")):
        exported(edit(folder, intermediate_size=40), tmp_path / "hf")
    (file := folder / "pytorch_model.bin").write_bytes(file.read_bytes()[:5000])
    with pytest.raises(BadInput, match=r"pytorch_model\.bin is damaged"):
        exported(folder, tmp_path / "hf")


def test_an_adapter_is_refused_with_a_command_that_merges_it(pair, tmp_path, capsys, monkeypatch):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    adapted = peft.get_peft_model(reference.load(pair.student).float(), settings)
    adapted.save_pretrained(adapter := tmp_path / "the $HOME 'adapter\"")
    both = shutil.copytree(adapter, shutil.copytree(pair.student, tmp_path / "both"), dirs_exist_ok=True)
    trial = Trial.of(tmp_path, pair.recipe())
    assert trial.command("check", f"student.weights={both}") == 2
    assert "holds both a model and a PEFT adapter" in capsys.readouterr().err
    assert trial.command("check", f"teacher.weights={adapter}", "teacher.backend=megatron") == 2
    message = capsys.readouterr().err
    assert f"is a PEFT adapter for {pair.student}" in message

    monkeypatch.chdir(tmp_path)
    exec(shlex.split(re.search("python -c .*", message)[0])[2], {})
    assert trial.command("check", f"teacher.weights={tmp_path / 'merged'}") == 0
    assert_same_logits(questions.logits("merged"), adapted.double()(torch.tensor(questions.IDS)).logits.tolist())
