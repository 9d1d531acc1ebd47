"""`plan`, and what `check` counts, at real sizes and from configs alone."""

import json
import random
import re
import shlex

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from nemo_distill import load_recipe
from nemo_distill.plan.speed import StepTime
from nemo_distill.recipe.hardware import known_gpu
from nemo_distill.workflows.check import checked_plan
from tests import tiny
from tests.plan.sizes import config_folder, shipped
from tests.trial import Trial

LARGE = "llama31-70b-multi-node"
ONE_PASS = ("train.steps=1", "train.global_batch_size=16")  # of `shipped`'s rows


@pytest.fixture
def large(tmp_path, monkeypatch):
    return shipped(tmp_path, monkeypatch, LARGE)


def planned(trial, capsys, *arguments):
    capsys.readouterr()
    assert trial.command("plan", "--json", *arguments) == 0
    return json.loads(capsys.readouterr().out)


def checked(trial, capsys, *arguments, code=0):
    capsys.readouterr()
    found, shown = trial.command("check", *arguments), capsys.readouterr()
    assert found == code, (arguments, shown.err)
    return shown.out + shown.err


def gib(text, label):
    return float(re.search(rf"{label} +([\d.]+) GiB", text)[1])


def test_the_shipped_70b_recipe_has_the_planners_choice_without_weights_or_data(large, capsys):
    result = planned(large, capsys, "data.train=/absent", "data.validation=null")
    best, hours = result["layouts"][0], [layout["hours"] for layout in result["layouts"]]
    assert best["overrides"] == [] and hours == sorted(hours) and len(hours) == 10
    assert result["efficiency"] == {"share": 0.5, "is_assumed": True}
    # Its matrix products alone, on 32 GPUs at half of their peak.
    least = (2 * 69.5e9 + 6 * 7.5e9) * 4000 * 64 * 16384 / (32 * 989e12 / 2) / 3600
    assert least < best["hours"] < 1.4 * least
    assert result["disk_gib"]["hub"] == pytest.approx(2 * (70.55e9 + 8.03e9) / 2**30, rel=0.001)
    assert result["disk_gib"]["run"] == pytest.approx(3 * 14 * 8.03e9 / 2**30, rel=0.001)


@pytest.mark.parametrize(
    ("name", "given", "gpus"),
    [
        (LARGE, ["parallel.sequence=false", "parallel.pipeline=3", *ONE_PASS], 16),
        ("qwen25-72b-to-15b", ["hardware.gpu=a100-40gb", "parallel.devices=null"], 8),
        ("minitron-llama31-8b-to-4b", ["train.steps=1"], 4),
        (LARGE, ["hardware=null", "slurm=null", "student.lora.rank=8", "data.seq_length=2048", *ONE_PASS], 8),
    ],
)
def test_each_layout_of_a_plan_passes_check_with_its_figures(tmp_path, monkeypatch, capsys, name, given, gpus):
    trial = shipped(tmp_path, monkeypatch, name)
    for layout in planned(trial, capsys, *given, "--gpus", gpus)["layouts"][::2]:
        shown = checked(trial, capsys, *given, *layout["overrides"])
        assert f"{gpus} GPU ranks" in shown
        assert gib(shown, "Memory of a rank") == pytest.approx(layout["gpu_gib"], abs=0.06)
        assert gib(shown, "Memory of a node") == pytest.approx(layout["host_gib"], abs=0.06)


def test_a_budget_is_planned_with_a_shape_that_suits_each_layout(tmp_path, monkeypatch, capsys):
    trial = shipped(tmp_path, monkeypatch, "minitron-llama31-8b-to-4b")
    given = [
        "student.prune={parameters: 7.9B, num_layers: 32, hidden_size: 4096, ffn_hidden_size: 14336}",
        "parallel.tensor=1",
    ]
    layouts = [one["overrides"] for one in planned(trial, capsys, *given)["layouts"]]
    split = next(one for one in layouts if "parallel.tensor=2" in one)
    shown = [checked(trial, capsys, *given, *one) for one in (layouts[0], split)]
    assert len({re.search("the largest has .*", text)[0] for text in shown}) == 2


def test_whatever_a_refusal_offers_passes(large, capsys):
    draw, offered = random.Random(0), 0
    sizes = {"nodes": (1, 2, 3), "devices": (8, 8, "null"), "tensor": (1, 3, 8, 16), "pipeline": (1, 2, 5, 64)}
    sizes |= {"virtual_pipeline": ("null", "null", 3), "context": (1, 3), "sequence": ("null", "false")}
    for _ in range(12):
        given = [f"parallel.{name}={draw.choice(choices)}" for name, choices in sizes.items()]
        if large.command("check", *given):
            message = capsys.readouterr().err
            for offer in re.findall(r"(?:\n  |this fits: )(\S+=.*)", message) or [pytest.fail(message)]:
                checked(large, capsys, *given, *shlex.split(offer))
                offered += 1
    assert offered > 12


def test_recomputation_and_the_teachers_own_layout_are_taken_where_they_are_needed(tmp_path, monkeypatch, capsys):
    trial = shipped(tmp_path, monkeypatch, "qwen25-72b-to-15b")
    shown = checked(trial, capsys, "teacher.parallel=null", "hardware.gpu=h100", code=2)
    assert "for training, and has 73.6 GiB; this fits: " in shown
    for given, wanted in (
        (["teacher.parallel=null"], "teacher.parallel.tensor=4"),
        (["data.seq_length=131072"], "recompute=full"),
    ):
        assert any(wanted in " ".join(one["overrides"]) for one in planned(trial, capsys, *given)["layouts"])
    assert trial.command("plan", "--gpus", 1) == 2
    assert "this fits: " in capsys.readouterr().err
    assert trial.command("plan", "--gpus", 12) == 2


def test_a_cache_is_offered_only_where_it_pays_and_can_be_used(large, capsys):
    def best(*given):
        return " ".join(planned(large, capsys, "train.global_batch_size=16", *given)["layouts"][0]["overrides"])

    assert "cache" not in best("train.steps=1")
    overrides = best("train.steps=40")
    assert f"teacher.cache.path={large.path}-cache" in overrides
    for command in ("run", "cache"):
        checked(large, capsys, "train.global_batch_size=16", *overrides.split(), "--command", command)
    assert "cache" not in best("train.steps=40", "loss.hidden=[{student: decoder, teacher: decoder}]")
    assert large.command("plan", "train.global_batch_size=16", "train.steps=40") == 0
    assert re.search(r"A cache +pays at 40 passes", capsys.readouterr().out)


def test_the_flops_of_a_step_are_those_that_torch_counts(pair, tmp_path):
    """On one rank, with a peak so low that nothing else takes any time."""
    rows = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * 48}]))
    sections = {"data": {"train": rows}, "train": {"global_batch_size": 1}, "hardware": {"tflops": 1e-12}}
    plan = checked_plan(load_recipe(Trial.of(tmp_path, pair.recipe("gpu", **sections)).file), "run", True, True)
    teacher, student = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        for folder in (pair.teacher, pair.student)
    )
    with FlopCounterMode(display=False) as counter:
        teacher.requires_grad_(False)(ids := torch.full((1, 48), 5))
        student(ids).logits.sum().backward()
    masked = counter.get_flop_counts()["Global"][torch.ops.aten.bmm] / 2  # A causal kernel skips that half.
    assert StepTime(plan.workload, 1.0).seconds().total == pytest.approx(counter.get_total_flops() - masked, rel=0.01)


def test_check_prints_the_plan_from_configs_and_then_fails_for_the_weights(large, tmp_path, capsys):
    folder = config_folder(tmp_path / "70b", "hf://meta-llama/Llama-3.1-70B")
    shown = checked(large, capsys, f"teacher.weights={folder}", "parallel={nodes: 2, devices: 8}", code=2)
    assert "70,553,706,496 parameters" in shown and re.search(
        r"Time +about .* GPU hours, in \d+ jobs of slurm.time", shown
    )
    assert f"{folder} lacks model.safetensors" in shown and "this fits: " in shown


def test_each_disk_is_counted_and_folders_on_one_add_up(tmp_path, monkeypatch, capsys):
    trial = shipped(tmp_path, monkeypatch, LARGE, free=200 << 30)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    small = ("student.lora.rank=16", "student.weights=hf://meta-llama/Llama-3.1-8B")
    assert re.search(rf"146.4 GiB for downloads in {tmp_path / 'hub'}", checked(trial, capsys, *small))
    shown = checked(
        trial, capsys, "student={prune: {num_layers: 4}}", "parallel={nodes: 4, devices: 8, tensor: 8}", code=2
    )
    assert re.search(r"HF_HUB_CACHE 131.4 GiB on the same disk, NEMO_DISTILL_HOME 10.3 GiB on the same disk", shown)
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 100 << 30}))
    assert trial.command("prepare") == 2
    assert "HF_HUB_CACHE" in capsys.readouterr().err


def test_a_large_bubble_many_passes_and_a_small_node_are_named(large, capsys):
    deep = ("parallel={nodes: 2, devices: 8, pipeline: 16}", "train.global_batch_size=4", "train.recompute=full")
    shown = checked(large, capsys, *deep)
    assert "idle for 79% of a step" in shown and "rows.jsonl 1,000 times" in shown
    assert not re.search("bubble leaves|passes over", checked(large, capsys, *ONE_PASS, "parallel.context=8"))
    assert "a node needs about 79.8 GiB of main memory" in checked(large, capsys, "hardware.node_memory=64", code=2)


def test_the_uncut_model_is_counted_in_a_layout_in_which_it_fits(tmp_path, monkeypatch, capsys):
    trial = shipped(tmp_path, monkeypatch, "qwen25-72b-to-15b")
    cut = ("student={prune: {num_layers: 1, hidden_size: 1024}}", "data.seq_length=1024", "hardware.gpu=h100")
    assert re.search(r"measuring importance runs on 8 GPU ranks \(data 4, tensor 2\)", checked(trial, capsys, *cut))
    alone = ("student.weights=hf://Qwen/Qwen2.5-72B-Instruct", "teacher=null", "loss.lm.weight=1", "parallel.devices=1")
    assert "GiB for measuring importance" in checked(trial, capsys, *cut, *alone, code=2)


def test_importance_is_measured_in_that_layout_and_eval_checks_its_memory(pair, tmp_path, capsys, monkeypatch):
    teacher = tiny.save_model(tmp_path / "teacher", intermediate_size=8192, num_hidden_layers=4, initializer_range=0.03)
    recipe = pair.recipe(teacher={"weights": str(teacher), "parallel": {"tensor": 2}}, parallel={"devices": 2})
    recipe["student"] = {"prune": {"num_layers": 2, "ffn_hidden_size": 16}}
    whole, split = Trial.of(tmp_path, recipe, "whole").run(), Trial.of(tmp_path, recipe, "split")
    assert "(tensor 2)" not in capsys.readouterr().out
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / "home"))
    split.run(f"hardware.node_memory={2 * (300 + 15) / 1024}")  # 15 MiB for a rank's tensors
    assert "Starting 2 CPU ranks (tensor 2)" in capsys.readouterr().out
    assert (split.path / "pruning.json").read_text() == (whole.path / "pruning.json").read_text()

    assert whole.command("eval", f"hardware.node_memory={2 * 302 / 1024}") == 2
    assert "for forward passes" in (message := capsys.readouterr().err) and "hardware.force=true" in message


def test_a_run_measures_its_pace_and_later_plans_reckon_with_it(pair, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / "home"))
    trial = Trial.of(tmp_path, pair.recipe(train={"steps": 6, "eval_every": 6, "save_every": 6}))
    assert "an assumption until a run has measured it" in checked(trial, capsys)
    trial.run()
    measured = float(re.search(r"A step takes ([\d.]+) s, so about \d+ s are left", capsys.readouterr().out)[1])
    shown = checked(trial, capsys, f"output_dir={tmp_path / 'other'}")
    assert f"as measured in {trial.path}" in shown
    assert float(re.search(r"A step +([\d.]+) s", shown)[1]) == pytest.approx(measured, rel=0.02)
    assert "25% of the peak" in checked(trial, capsys, "hardware.efficiency=0.25")


@pytest.mark.parametrize(
    ("name", "known"),
    [
        *[("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA A100-SXM4-40GB", "a100-40gb"), ("NVIDIA H100 NVL", "h100-nvl")],
        *[("NVIDIA GeForce RTX 4090", "rtx-4090"), ("rtx4090", "rtx-4090"), ("NVIDIA GH200 480GB", "gh200")],
        *[("NVIDIA L40", None), ("gpu:8", None)],
    ],
)
def test_gpus_are_known_by_any_of_their_names(name, known):
    assert known_gpu(name) == known
