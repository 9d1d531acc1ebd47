"""Every kind of teacher, alone or among others, gives the loss, gradients, validation and answers of float64.

The rows are packed, so a teacher that let them see each other would fail.
"""

import pytest
import torch

from nemo_distill.launch.hardware import gpus
from tests import marks, reference, tiny
from tests.trial import Trial

K = 6
OWN = {"tensor": 2}


def hidden(*names):
    return {"hidden": [{"student": "decoder.layers.1", "teacher": name} for name in names]}


# Teachers by name, each a model and its keys; the student's layout; and the loss.
CASES = {
    "own-tp4-over-tp2": ({"": ("tied", {"parallel": {"tensor": 4}})}, {"devices": 4, "tensor": 2}, {}),
    "own-over-cp2-dp2": ({"": ("llama", {"parallel": {"tensor": 4}})}, {"devices": 4, "context": 2}, hidden("decoder")),
    "own-pp2": ({"": ("tied", {"parallel": OWN})}, {"pipeline": 2}, hidden("embedding", "decoder.layers.1.mlp")),
    "own-experts": ({"": ("mixtral", {"parallel": OWN | {"expert": 2}})}, {}, {"logits": {"divergence": "jsd"}}),
    "bias-tp2": ({"": ("phi", {})}, {"tensor": 2}, hidden("model.layers.1")),
    "cap-pp2": ({"": ("gemma2", {})}, {"pipeline": 2}, {"logits": {"temperature": 2}}),
    "scale-cp2": ({"": ("granite", {})}, {"context": 2}, {"logits": {"top_k": K}}),
    "recurrent": ({"": ("mamba", {})}, {}, {"logits": {"divergence": "reverse_kl"}}),
    "vllm-tp2-pp2": ({"": ("llama", {"api": "vllm"})}, {"tensor": 2, "pipeline": 2}, {}),
    "sglang-cp2": ({"": ("llama", {"api": "sglang"})}, {"context": 2}, {"logits": {"divergence": "reverse_kl"}}),
    "several-cp2-dp2": (
        {"a": ("tied", {}), "b": ("phi", {}), "c": ("llama", {"api": "vllm"}), "d": ("mixtral", {"parallel": OWN})},
        {"devices": 4, "context": 2},
        {},
    ),
    "several-caches-pp2": (
        {"a": ("tied", {"cache": {}}), "b": ("gemma2", {"cache": {}}), "c": ("llama", {"api": "sglang", "cache": {}})}
        | {"d": ("llama", {})},
        {"pipeline": 2},
        {},
    ),
}


def section(name, model, keys, models, server, folder):
    cache = {"cache": {"path": str(folder / f"cache-{name}"), "k": K}} if "cache" in keys else {}
    return keys | cache | ({"url": server.url, "top_k": K} if "api" in keys else {"weights": str(models(model))})


@pytest.mark.parametrize(
    "case", marks.cases(CASES, "own-experts", "own-tp4-over-tp2", "sglang-cp2", "several-caches-pp2")
)
def test_a_teacher_equals_float64(pair, models, server, tmp_path, accelerator, case):
    teachers, layout, loss = CASES[case]
    if accelerator == "gpu" and gpus().count < 4:
        pytest.skip("needs 4 GPUs")
    loss, names = {"lm": {"weight": 0.5}} | loss, list(teachers)
    rows = [row | ({"teacher": names[n % len(names)]} if names[0] else {}) for n, row in enumerate(pair.rows)]
    sections = {name: section(name, *given, models, server, tmp_path) for name, given in teachers.items()}
    file = str(tiny.write_rows(tmp_path / "rows.jsonl", rows))
    recipe = pair.recipe(accelerator, loss=loss, parallel=layout, eval={"samples": 8}, sampling={"max_new_tokens": 4})
    recipe |= {"teacher": None, "teachers": sections} if names[0] else {"teacher": sections[""]}
    recipe["data"] |= {"train": file, "validation": file, "pack": True}
    recipe["train"] |= {"steps": None, "epochs": 1}
    trial, is_cached = Trial.of(tmp_path, recipe), any("cache" in keys for keys in sections.values())
    assert not is_cached or trial.command("cache") == 0
    trial.run("optim.lr=0")

    student, loaded = (
        reference.load(pair.student),
        {name: reference.load(models(one[0])) for name, one in teachers.items()},
    )
    projections = {
        key: w.double().requires_grad_() for key, w in trial.stored().items() if key.startswith("projections.")
    }

    def losses(name, given):
        is_sparse = "api" in sections[name] or "cache" in sections[name]
        given = given | ({"logits": given.get("logits", {}) | {"top_k": K}} if is_sparse else {})
        own = [row for row in rows if row.get("teacher", "") == name]
        return torch.cat([reference.row_losses(student, loaded[name], row, given, projections) for row in own])

    by_teacher, named = {name: losses(name, loss) for name in names}, dict(student.named_parameters()) | projections
    reference.assert_step_equals(trial, torch.cat(list(by_teacher.values())).mean(), named)
    for name in names:
        step, validation = (
            row["teachers"][name] if name else row for row in (trial.rows()[0], trial.rows("validation")[0])
        )
        assert (step["loss"], step["target_tokens"]) == pytest.approx(
            (by_teacher[name].mean().item(), len(by_teacher[name])), rel=1e-4
        )
        assert validation["kl"] == pytest.approx(losses(name, {}).mean().item(), rel=1e-4)
        own = [reference.outputs(loaded[name], row) for row in rows if row.get("teacher", "") == name]
        entropy = torch.cat([-logits.log_softmax(1).gather(1, labels[:, None]) for logits, _, labels in own]).mean()
        assert validation["teacher_ce"] == pytest.approx(entropy.item(), rel=1e-4)
        assert validation.get("kl_from") == ("top_k" if {"api", "cache"} & sections[name].keys() else None)
    if not is_cached and case != "recurrent":  # Mamba's own `generate` does not always agree with its forward pass.
        answers = (reference.greedy(loaded[row.get("teacher", "")], reference.prompt_of(row), 4) for row in rows)
        wanted = [tiny.tokenizer().decode(answer).removesuffix("</s>") for answer in answers]
        assert [row["teacher"] for row in trial.folder.samples.rows() if row["step"] == 0] == wanted
