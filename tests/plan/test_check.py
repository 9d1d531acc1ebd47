"""What `check` refuses and prints. `run` and `submit` make the same plan."""

import re

import pytest

from nemo_distill import load_recipe
from nemo_distill.recipe.shipped import shipped_recipes
from tests import tiny
from tests.trial import Trial

REFUSALS = {
    "parallel.tensor=3": "parallel.tensor=3 does not divide the student's 2 KV heads; use one of 1, 2",
    "parallel.pipeline=5": "cannot fill 5 pipeline stages. The nearest layouts that work:\n  parallel.pipeline=4",
    "parallel={tensor: 2, devices: 3}": "needs a multiple of 2 ranks, and there are 3",
    "parallel.devices=3": "is not a multiple of train.micro_batch_size=1 × 3 data-parallel ranks; use 9",
    "parallel.expert=2": "needs a model with experts",
    "parallel.virtual_pipeline=2": "needs parallel.pipeline above 1",
    "student.config.hidden_size=64": "student.config does not fit student.weights: it has hidden_size 64, not 32",
    "student.config.hiden_dropout=0.1": "did you mean 'hidden_dropout'?",
    "student.config.tensor_model_parallel_size=2": "is set by parallel",
    "student.nemo_recipe=llama32_1": "did you mean 'llama32_1b'?",
    "student={nemo_recipe: gemma2_2b}": "Gemma2Model is not supported",
    "student.prune.num_layers=9": "student.prune.num_layers=9 is more than the 4",
    "student.prune.num_attention_heads=3": "cannot be kept with 2 KV heads",
    "student.prune.parameters=1B": "student.prune.parameters=1,000,000,000 is not less than",
    "student.prune.parameters=0": "student.prune.parameters: must be greater than or equal to 1, not 0",
    "student.freeze=[embeding]": "'embeding' matches no module of the student; did you mean 'embedding'?",
    "student.freeze=[decoder.layers.4]": "it has embedding, decoder.layers.0 to decoder.layers.3",
    "student.freeze=[decoder, output_layer]": "student.freeze leaves nothing to train",
    "student.quantize={format: int4, block_size: 32}": "blocks of 32, which do not divide the 48 inputs",
    "student={quantize: int4, lora: {}}": "student.quantize: cannot stand beside lora",
    "train.best=student_score": "train.best: this run's validation has no student_score; set eval.score",
    "train.patience=2": "train.patience: needs train.best",
    "optim.decay_steps=2": "applies to schedule: wsd",
    "student.weights=/nowhere": "student.weights: /nowhere is not a folder",
    "data.train=/nowhere.jsonl": "/nowhere.jsonl does not exist",
    "teacher=null": "loss.logits needs a teacher",
    "loss.hidden=[{student: decoder.layers.4, teacher: embedding}]": "the student's layers are 0 to 3",
    "task=regression": "needs a teacher that is a sequence classifier",
    "hardware.gpu=h101": "hardware.gpu: 'h101' is not known; did you mean 'h100'?",
    "hardware.gpu=H100 94GB": "h100 has 80 GiB, unlike 'H100 94GB'",
    "optim.learning_rate=1": "optim.learning_rate: unknown key",
    "student={config: {num_layers: 9000000}}": "make room, or lower train.keep_checkpoints",
}


@pytest.mark.parametrize("override", REFUSALS)
def test_refusal(pair, tmp_path, capsys, override):
    trial = Trial.of(tmp_path, pair.recipe())
    assert trial.command("check", override) == 2
    assert REFUSALS[override] in capsys.readouterr().err
    assert not trial.path.exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda folder: tiny.tokenizer(reverse=True).save_pretrained(folder),
            "disagree: '!' is 3 in the first and 258 in the second",
        ),
        (
            lambda folder: tiny.save_model(folder, vocab_size=200),
            "has 200 rows in its embedding, and the tokenizer 259 tokens",
        ),
        (lambda folder: tiny.save_model(folder, "gemma"), "model_type 'gemma' is not supported"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "model.safetensors is damaged"),
    ],
)
def test_an_unusable_student_is_refused_before_training(pair, tmp_path, capsys, spoil, message):
    spoil(student := tiny.save_model(tmp_path / "student"))
    assert Trial.of(tmp_path, pair.recipe(student={"weights": str(student)})).command("run") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 259]}, "rows.jsonl:1: `input_ids` holds the id 259"),
        ({"text": "question", "context": "facts"}, "set teacher.cache.path"),
        ({"input_ids": [5, 6], "logprobs_indices": [[6]], "logprobs_vals": [[-0.1]]}, "the recipe has a teacher too"),
    ],
)
def test_rows_that_the_recipe_cannot_use(pair, tmp_path, capsys, row, message):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    assert Trial.of(tmp_path, pair.recipe()).command("run", f"data.train={data}") == 2
    assert message in capsys.readouterr().err


def test_the_plan(pair, tmp_path, capsys):
    cache = {"cache": {"path": str(tmp_path / "cache"), "k": 32}}
    assert Trial.of(tmp_path, pair.recipe(teacher=cache, train={"steps": 3})).command("check", "parallel.tensor=2") == 0
    printed = capsys.readouterr().out
    assert "39,296 parameters" in printed
    assert "2 CPU ranks (tensor 2)" in printed
    assert f"{2 * 78 * 32 * 4 / 1024:.1f} KiB in {tmp_path / 'cache'}" in printed
    assert re.search(r"\b187\s+3\b", printed)


def test_a_layout_that_fits_is_offered_and_does_fit(pair, tmp_path, capsys):
    student = {"weights": None, "nemo_recipe": "llama31_8b"}
    recipe = pair.recipe(
        "gpu", student=student, data={"seq_length": 8192}, train={"precision": "bf16"}, output_dir=str(tmp_path)
    )
    trial, small_disk = Trial.of(tmp_path, recipe), "student.config.num_layers=2"
    assert trial.command("check", small_disk, "--gpu-memory", 6) == 2
    overrides = capsys.readouterr().err.partition("this fits: ")[2].split()
    assert overrides
    assert trial.command("check", small_disk, *overrides, "--gpu-memory", 6) == 0


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_parse_and_say_how_to_run_them(name):
    file = shipped_recipes()[name]
    assert load_recipe(file).name == name
    assert file.read_text().splitlines()[1].startswith("# Hardware: ")
    assert re.search(rf"#   nemo-distill (run|submit) recipes/{name}\.yaml", file.read_text())
