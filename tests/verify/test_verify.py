"""`verify` passes where the trainer is right, and says what is wrong where it is not."""

import dataclasses
import json
import re
import shutil

import pytest
import transformers

from nemo_distill import Recipe
from nemo_distill.cli import main
from nemo_distill.launch.launcher import Launcher
from nemo_distill.storage import home
from nemo_distill.verify.cases import case_of, machine_cases
from nemo_distill.verify.twins import layout_of
from nemo_distill.workflows import verify as workflow
from tests import in_rank, marks, tiny
from tests.layouts import parallel
from tests.trial import Trial

KINDS = {"loss", "gradients", "update", "resume", "validation", "export"}
LORA = {"lora": {"rank": 64, "l1": 1e-4}}


@pytest.fixture
def verify(tmp_path, capsys, monkeypatch):
    """Of a recipe whose models are a config.json alone, and whose data does not exist."""

    def verified(family="llama", config=None, change=None, accelerator="cpu", **sections):
        transformers.AutoConfig.for_model(family, **config or {}).save_pretrained(tmp_path / "model")
        models = {owner: {"weights": str(tmp_path / "model")} for owner in ("teacher", "student")}
        recipe = models | {"data": {"train": "absent.jsonl"}, "train": {"steps": 1000, "accelerator": accelerator}}
        recipe |= {name: recipe.get(name, {}) | own if isinstance(own, dict) else own for name, own in sections.items()}
        if accelerator == "cpu":  # The test without a recipe compiles the head.
            monkeypatch.setattr(
                workflow, "case_of", lambda *given: dataclasses.replace(case_of(*given), compiles=False)
            )
        if change:
            monkeypatch.setattr(Launcher, "on_ranks", _changed(Launcher.on_ranks, change))
        capsys.readouterr()
        code, shown = Trial.of(tmp_path, recipe).command("verify", "--json"), capsys.readouterr()
        assert shown.out, shown.err
        result = json.loads(shown.out)
        assert code == (0 if result["passed"] else 1)
        checks = {check["name"].rpartition(", ")[2]: check for check in result["checks"]}
        return checks, {name for name, check in checks.items() if not check["passed"]}, shown.err

    return verified


def _changed(on_ranks, change):
    def call(self, function, arguments, *rest, **options):
        if function.endswith(":train_each"):
            function, arguments = in_rank.as_call("tests.verify.stand_ins:train_each", change, *arguments)
        return on_ranks(self, function, arguments, *rest, **options)

    return call


def test_without_a_recipe_the_cases_cover_each_way_to_split(tmp_path):
    cases = list(machine_cases(tmp_path, ["train.accelerator=cpu"], Launcher(tmp_path), "cpu"))
    splits = {layout_of(case).splits for case in cases}
    assert splits >= {"data 2", "tensor 2", "pipeline 2", "pipeline 2, virtual_pipeline 2", "context 2"}
    assert "data 2, expert 2" in splits


def test_without_a_recipe_each_layout_passes(accelerator, capsys):
    """On CPU, one rank runs the cases with features of their own. The tests below have twins on two."""
    ranks = ["parallel.devices=1"] * (accelerator == "cpu")
    assert main(["verify", f"train.accelerator={accelerator}", *ranks, "--json"]) == 0
    shown = capsys.readouterr()
    result = json.loads(shown.out)
    assert (result["passed"], result["accelerator"]) == (True, accelerator)
    assert f"Layers: {result['layers']}\n" in shown.err
    assert all(check["passed"] and check["error"] <= check["limit"] for check in result["checks"])
    names = " ".join(check["name"] for check in result["checks"])
    assert all(word in names for word in ("LoRA", "experts", "fp32: gradients", "bf16: gradients", "dropout"))
    assert not list(home().glob("verify-*"))


PAIRS = [
    {"student": "embedding", "teacher": "decoder.layers.31.mlp", "kind": "mse"},
    {"student": "decoder.layers.20.self_attention", "teacher": "decoder.layers.3.pre_mlp_layernorm", "weight": 2},
]
RECIPES = {
    "top-k-cache": (
        "qwen2",
        "cp2",
        {"teacher": {"cache": {"path": "c"}}, "loss": {"logits": {"divergence": "skew_kl"}}},
    ),
    "sample-cache": ("llama", "one", {"teacher": {"cache": {"path": "c", "mode": "sample"}}, "student": LORA}),
    "balance": ("nemotron", "pp2", {"loss": {"hidden": PAIRS, "balance": "nemo", "lm": {"weight": 1, "dft": True}}}),
    "rows": (
        "mistral",
        "one",
        {"teacher": None, "data": {"isolate_documents": False}, "loss": {"average": "sequence"}},
    ),
    "experts": (
        "qwen3_moe",
        "one",
        {"loss": {"logits": {"top_k": 99, "renormalize": True, "divergence": "reverse_kl"}}},
    ),
    "multi-label": (
        "qwen3",
        "one",
        {"task": "multi_label", "loss": {"lm": {"weight": 1}, "logits": {"temperature": 2}}},
    ),
    "cross-tokenizer": ("gpt2", "tp2-sp", {"loss": {"logits": {"cross_tokenizer": True, "temperature": 2}}}),
    "regression": ("llama", "one", {"task": "regression", "student": LORA, "loss": {"lm": {"weight": 1}}}),
}


@pytest.mark.parametrize("name", marks.cases(RECIPES, "sample-cache", "multi-label", "regression"))
def test_a_recipes_features_pass(verify, accelerator, name):
    family, layout, sections = RECIPES[name]
    checks, failed, _ = verify(family, accelerator=accelerator, parallel=parallel(layout, accelerator), **sections)
    assert not failed, checks
    kinds = KINDS | ({"cache"} if "cache" in name else set())
    assert checks.keys() == {f"{precision}: {kind}" for precision in ("fp32", "bf16") for kind in kinds}


@pytest.mark.parametrize("accelerator", ["gpu"], indirect=True)
@pytest.mark.parametrize("layers", ["portable", "auto"])
@pytest.mark.parametrize("layout", ["one", "dp2", "tp2-sp", "cp2"])
def test_lora_recompute_dropout_and_a_window_on_gpus(verify, accelerator, layers, layout):
    """What no CPU can show: Transformer Engine's gradients, the GPU's generator, and the kernels."""
    student = LORA | {"config": {"hidden_dropout": 0.1, "attention_dropout": 0.1}}
    train = {"recompute": "full", "layers": layers}
    checks, failed, shown = verify(
        "mistral", None, None, accelerator, student=student, train=train, parallel=parallel(layout, "gpu")
    )
    assert not failed, checks
    assert "one call a layer" in shown


def test_a_wrong_gradient_fails_and_its_run_is_kept(verify):
    checks, failed, shown = verify(change="hidden_gradient_a_hundredth_too_large")
    assert failed == {"fp32: gradients", "fp32: resume"}
    assert checks["fp32: gradients"]["error"] == pytest.approx(0.01, rel=0.01)
    (kept,) = re.findall(r"2 of 12 checks failed; .* are in (.*)", shown)
    assert "Layers: portable" in open(f"{kept}/logs/call-rank0.log").read()  # noqa: SIM115
    shutil.rmtree(kept)


@pytest.mark.parametrize(
    ("change", "sections", "wrong"),
    [
        marks.slow("resume_forgets_the_step", {}, {"fp32: update", "bf16: update"}),
        ("fp32_is_killed", {}, {"fp32: run"}),
        (
            "recomputation_draws_other_masks",
            {"student": {"config": {"hidden_dropout": 0.3}}, "train": {"recompute": "full", "precision": "fp32"}},
            {"fp32: dropout"},
        ),
    ],
)
def test_other_faults_fail_their_own_check(verify, change, sections, wrong):
    checks, failed, shown = verify(change=change, **sections)
    assert failed == wrong
    assert checks["bf16: gradients"]["passed"]
    shutil.rmtree(shown.split()[-1])


def test_lora_gets_its_input_gradient_from_a_layer_like_transformer_engines(verify):
    assert not verify(change="engine_norm_linear", student=LORA, parallel=parallel("tp2-sp"))[1]


@marks.thorough
def test_as_nemo_sets_that_layer_up_the_second_update_is_wrong(verify):
    checks, failed, shown = verify(
        change="engine_norm_linear_as_nemo_leaves_it", student=LORA, parallel=parallel("tp2-sp")
    )
    assert "fp32: gradients" in failed and "fp32: loss" not in failed
    assert checks["fp32: gradients"]["detail"].startswith("step 2, ")
    shutil.rmtree(shown.split()[-1])


@pytest.mark.parametrize(("family", "layout"), [("mistral", "cp2"), marks.slow("llama", "cp2"), ("mistral", "tp2-sp")])
def test_a_gpus_calls_of_attention_and_of_the_head_are_right(verify, family, layout):
    checks, failed, _ = verify(family, change="gpu_kernels", parallel=parallel(layout), loss={"lm": {"weight": 0.5}})
    assert not failed, checks


PAIRS = [{"student": "embedding", "teacher": "embedding"}, {"student": "decoder.layers.1.mlp", "teacher": "decoder"}]
PHI = tiny.longrope(12) | {"hidden_size": 64, "num_attention_heads": 4, "partial_rotary_factor": 0.75}


@pytest.mark.parametrize(
    ("family", "config", "change"),
    [
        ("gemma3_text", {"head_dim": 16, "query_pre_attn_scalar": 9}, "gpu_kernels"),
        marks.slow("phi3", PHI, None),
        marks.slow("smollm3", tiny.YARN, None),
        marks.slow("gpt2", {}, None),
    ],
)
def test_the_twins_of_a_family(verify, family, config, change):
    checks, failed, shown = verify(family, config, change, loss={"hidden": PAIRS})
    assert not failed, checks
    assert "stands in" not in shown


def test_a_llama_stands_in_where_no_config_is_at_hand(verify):
    _, failed, shown = verify(teacher={"weights": "/absent"}, student={"weights": None, "prune": {"num_layers": 2}})
    assert not failed
    assert "A Llama stands in for the teacher, whose config is not at hand (teacher.weights: /absent is not" in shown


def test_what_cannot_run_here_is_refused(capsys):
    assert main(["verify", "train.accelerator=cpu", "train.layers=transformer_engine"]) == 2
    assert "train.layers=transformer_engine needs GPUs" in capsys.readouterr().err
    assert main(["verify", "absent.yaml"]) == main(["verify", "task=regression"]) == 2
    assert not list(home().glob("verify-*"))


def test_a_nemo_recipes_twin_has_the_positions_that_its_rope_scaling_reaches(tmp_path):
    models = {"teacher": {"weights": "/absent", "nemo_recipe": "llama31_8b"}, "student": {"nemo_recipe": "llama31_8b"}}
    recipe = Recipe.model_validate(models | {"data": {"train": "absent.jsonl"}, "train": {"steps": 1}})
    case = case_of(recipe, Launcher(tmp_path), print)
    assert case.teachers[""].seq_length == case.student.seq_length == 8 * 8192


def test_teachers_of_every_kind_have_twins(verify, tmp_path):
    transformers.AutoConfig.for_model("phi").save_pretrained(tmp_path / "phi")
    teachers = {
        "own": {"weights": str(tmp_path / "model"), "parallel": {"tensor": 2}},
        "hf": {"weights": str(tmp_path / "phi")},
    }
    teachers["far"] = {"url": "http://teacher.invalid/v1"}  # It is not asked.
    checks, failed, said = verify(teacher=None, teachers=teachers)
    assert checks["fp32: cache"]["name"] == "data 2, teacher: tensor 2, fp32: cache" and not failed
    assert "A Llama stands in for the teachers.hf" in said and "top-k cache stands in for the teachers.far" in said
