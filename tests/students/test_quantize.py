"""Quantisation-aware distillation equals the formats' definitions in float64, and its export is what it validated."""

import dataclasses
import json

import pytest
import safetensors.torch
import torch
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from tests import in_rank, marks, reference, tiny
from tests.layouts import parallel
from tests.students import quantized, vllm_loaders
from tests.trial import Trial

FFN = {"intermediate_size": 96}


def test_nvfp4_is_simulated_as_modelopt_stores_it(tmp_path):
    for ours, theirs in in_rank.run(tmp_path, "tests.students.in_ranks:nvfp4_both_ways"):
        assert ours == theirs


# Under tensor 2, int4's blocks of 32 span both ranks in `linear_proj`, and one and a half in `linear_fc2`.
@pytest.mark.parametrize(
    ("kind", "layout", "family", "recompute"),
    [
        ("fp8", "tp2-ep2", "mixtral", "none"),
        ("int8", "tp2", "qwen2", "full"),
        marks.slow("int4", "tp2-pp2", "llama", "none"),
        ("nvfp4", "tp2-sp", "llama", "none"),
        marks.slow("fp8", "dp2-pp2-interleaved", "llama", "none"),
    ],
)
def test_a_step_and_its_export(pair, tmp_path, accelerator, capsys, kind, layout, family, recompute):
    """In about one model of five, fp32 rounds some input the other way than float64, which moves gradients by 2%."""
    stop = stop_after_attempt(1 if kind == "int4" else 5)  # int4 rounds no input.
    for attempt in Retrying(stop=stop, retry=retry_if_exception_type(AssertionError), reraise=True):
        with attempt:
            (folder := tmp_path / str(seed := attempt.retry_state.attempt_number + 2)).mkdir()
            assert_equals_float64(pair, folder, accelerator, capsys, kind, layout, family, recompute, seed)


def assert_equals_float64(pair, tmp_path, accelerator, capsys, kind, layout, family, recompute, seed):
    sizes = FFN | {"seed": seed, "num_hidden_layers": 4 if "interleaved" in layout else 2, "num_local_experts": 4}
    pair = dataclasses.replace(pair, student=tiny.save_model(tmp_path / "student", family, **sizes))
    sections = {"student": {"quantize": kind}, "train": {"recompute": recompute}, "optim": {"lr": 0.01}}
    trial = Trial.of(tmp_path, pair.recipe(accelerator, parallel=parallel(layout, accelerator), **sections)).run()
    student, teacher, (first, last) = (
        reference.load(pair.student),
        reference.load(pair.teacher),
        trial.rows("validation"),
    )

    if kind != "int4":
        amax = quantized.largest_inputs(student, pair.rows)
        torch.testing.assert_close(torch.tensor(trial.folder.record().input_amax).double(), amax, rtol=1e-5, atol=0)
        places = quantized.linears(student).items()
        quantized.round_inputs(student, kind, {name: amax[at] / quantized.BOUNDS[kind] for name, (_, at) in places})
    quantized.round_weights(student, kind, 32 if kind == "int4" else None)
    loss = reference.mean_loss(student, teacher, pair.rows)
    assert first["kl"] == pytest.approx(loss.item(), rel=1e-5)
    reference.assert_step_equals(trial, loss, student.named_parameters())

    served = quantized.load(trial.path / "quantized", kind)
    assert last["kl"] == pytest.approx(reference.mean_loss(served, teacher, pair.rows).item(), rel=1e-5)
    plain = reference.load(trial.path / "hf")
    torch.testing.assert_close(plain.state_dict(), served.state_dict(), rtol=1e-6, atol=1e-7)
    vllm_loaders.require_loadable(trial.path / ("quantized-vllm" if "int" in kind else "quantized"), plain)
    if kind == "int8":
        capsys.readouterr()
        assert trial.command("eval", "--json", "--samples", 0) == 0
        assert json.loads(capsys.readouterr().out)["kl"] == pytest.approx(last["kl"], rel=1e-6)
    if "int" in kind:  # by the library that vLLM reads the format with
        loaded = reference.load(trial.path / "quantized-vllm")
        assert reference.mean_loss(loaded, teacher, pair.rows).item() == pytest.approx(last["kl"], rel=1e-3)


@pytest.mark.parametrize("kind", quantized.BOUNDS)
def test_with_no_update_the_export_is_modelopts_own(pair, tmp_path, kind):
    """Also: with no `student.weights`, the student is the teacher's copy."""
    pair = dataclasses.replace(pair, teacher=tiny.save_model(tmp_path / "teacher", **FFN))
    trial = Trial.of(tmp_path, pair.recipe(student={"weights": None, "quantize": kind}, optim={"lr": 0})).run()
    folders = trial.path / "quantized", tmp_path / "theirs"
    in_rank.run(tmp_path, "tests.students.in_ranks:modelopts_export", pair.teacher, kind, 32, pair.rows, folders[1])
    ours, theirs = (safetensors.torch.load_file(folder / "model.safetensors") for folder in folders)
    theirs = {name: tensor for name, tensor in theirs.items() if "pre_quant_scale" not in name}
    assert {name: (one.dtype, one.shape) for name, one in ours.items()} == {
        name: (one.dtype, one.shape) for name, one in theirs.items()
    }
    for name, tensor in theirs.items():
        torch.testing.assert_close(ours[name].float(), tensor.float(), rtol=1e-5, atol=0, msg=name)
    ours, theirs = (json.loads((folder / "hf_quant_config.json").read_text()) for folder in folders)
    theirs["quantization"] |= {"pre_quant_scale": False} if kind == "int4" else {}  # It says so of any int4.
    assert ours == theirs
    ours, theirs = (json.loads((folder / "config.json").read_text())["quantization_config"] for folder in folders)
    assert ours == theirs
