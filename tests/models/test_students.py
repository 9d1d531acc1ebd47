"""Pruned, LoRA and classifier students."""

import dataclasses
import json
import random

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests import marks, reference, tiny
from tests.layouts import parallel
from tests.trial import Trial

WIDTHS = {"num_layers": 3, "hidden_size": 32, "ffn_hidden_size": 24, "num_attention_heads": 4, "num_query_groups": 2}


def test_pruning_keeps_the_same_in_every_layout_and_trains_exactly(pair, tmp_path, monkeypatch):
    sizes = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 12, "num_key_value_heads": 4}
    pair = dataclasses.replace(pair, teacher=tiny.save_model(tmp_path / "teacher", **sizes))
    teacher, kept = reference.load(pair.teacher), []
    for layout in ("one", "tp2-pp2"):
        monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / f"home-{layout}"))
        recipe = pair.recipe(student={"weights": None, "prune": WIDTHS}, optim={"lr": 0}, parallel=parallel(layout))
        trial = Trial.of(tmp_path, recipe, layout).run()
        student = reference.load(trial.path / "hf")
        reference.assert_step_equals(
            trial, reference.mean_loss(student, teacher, pair.rows), student.named_parameters()
        )
        reference.assert_validation_equals(trial.rows("validation")[-1], student, teacher, pair.rows)
        kept.append(json.loads((trial.path / "pruning.json").read_text())["kept"] | {"norm_gains": None})
    assert kept[0] == kept[1]
    assert (student.config.hidden_size, student.config.head_dim, student.config.num_key_value_heads) == (32, 4, 2)


def test_pruning_cuts_what_does_nothing(pair, tmp_path):
    """The teacher has a dead layer, dead neurons, heads and channels, so the right cut loses nothing."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 12, "num_key_value_heads": 4}
    model = (
        reference.load(tiny.save_model(tmp_path / "teacher", **sizes, rms_norm_eps=1e-12)).float().requires_grad_(False)
    )
    model.model.embed_tokens.weight[:, ::3] = 0
    for number, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight
        attention[::3], mlp[::3], mlp[:, number % 2 :: 2] = 0, 0, 0
        attention.view(48, 12, 4)[:, [0, 1, 2, 4, 6, 7, 8, 9]] = 0
        if number == 1:
            attention.zero_(), mlp.zero_()
    model.save_pretrained(tmp_path / "teacher")
    recipe = pair.recipe(teacher={"weights": str(tmp_path / "teacher")}, student={"weights": None, "prune": WIDTHS})
    trial = Trial.of(tmp_path, recipe).run()
    assert json.loads((trial.path / "pruning.json").read_text())["kept"]["layers"] == [0, 2, 3]
    assert trial.rows("validation")[0]["kl"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("layout", "recompute"), [marks.slow("tp2", "none"), ("tp2-pp2", "full"), marks.slow("dp2", "none")]
)
def test_lora(pair, tmp_path, accelerator, layout, recompute):
    """Step 2 is compared, as at step 1 the second matrices are 0, and the first have no gradient."""
    train = {"steps": 2, "save_every": 1, "recompute": recompute}
    student = {"lora": {"rank": 4, "alpha": 6, "l1": 1e-3}}
    recipe = pair.recipe(
        accelerator, student=student, train=train, optim={"lr": 0.02}, parallel=parallel(layout, accelerator)
    )
    trial = Trial.of(tmp_path, recipe).run()
    assert all(".adapter." in key for key in trial.stored())
    assert trial.command("export", "--step", 1, "--to", tmp_path / "first") == 0
    teacher = reference.load(pair.teacher)
    assert trial.rows()[0]["logits_loss"] == pytest.approx(
        reference.mean_loss(reference.load(pair.student), teacher, pair.rows).item(), rel=1e-4
    )

    model = peft.PeftModel.from_pretrained(
        reference.load(pair.student), tmp_path / "first" / "adapter", is_trainable=True
    ).double()
    for layer in model.base_model.model.model.layers:  # Megatron's fused layers have one first matrix.
        layer.self_attn.k_proj.lora_A = layer.self_attn.v_proj.lora_A = layer.self_attn.q_proj.lora_A
        layer.mlp.up_proj.lora_A = layer.mlp.gate_proj.lora_A
    adapters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    norm = sum(weight.abs().sum() for weight in adapters.values())
    loss = reference.mean_loss(model, teacher, pair.rows) + 1e-3 * norm
    wanted = reference.gradients(loss, adapters)
    row = trial.rows()[1]
    assert (row["loss"], row["l1_loss"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert row["grad_norm"] == pytest.approx(torch.stack([g.norm() for g in wanted.values()]).norm().item(), rel=1e-4)
    before, after = (trial.stored("optimizer.exp_avg.module.", step) for step in (1, 2))
    for ours, theirs in (
        ("linear_qkv.adapter.linear_in", "q_proj.lora_A"),
        ("linear_fc2.adapter.linear_out", "down_proj.lora_B"),
    ):
        (key,) = (key for key in after if ours in key)
        gradient = torch.stack([value for name, value in wanted.items() if theirs in name])
        assert ((after[key] - 0.9 * before[key]) / 0.1 - gradient).norm() < 1e-4 * gradient.norm()
    for last in (
        reference.load(trial.path / "hf"),
        peft.PeftModel.from_pretrained(reference.load(pair.student), trial.path / "adapter"),
    ):
        reference.assert_validation_equals(trial.rows("validation")[-1], last, teacher, pair.rows)


def _terms(task, ours, theirs, labels):
    """The teacher's term at temperature 1, and the label term, for each row."""
    if task == "regression":
        return (ours - theirs).square().mean(1), (ours - labels).square().mean(1)
    if task == "single_label":
        return (theirs.softmax(1) * (theirs.log_softmax(1) - ours.log_softmax(1))).sum(1), F.cross_entropy(
            ours, labels.long(), reduction="none"
        )
    entropy = lambda logits, wanted: F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)  # noqa: E731
    return entropy(ours, theirs.sigmoid()) - entropy(theirs, theirs.sigmoid()), entropy(ours, labels)


@pytest.mark.parametrize(
    ("task", "layout"),
    [
        marks.slow("single_label", "one"),
        ("single_label", "tp2-pp2-cp2"),
        ("multi_label", "tp2-pp2"),
        ("regression", "tp2"),
        marks.slow("regression", "pp2"),
    ],
)
def test_classifiers(pair, tmp_path, accelerator, task, layout):
    draw, count = random.Random(0), 1 if task == "regression" else 3
    label = {
        "single_label": lambda: draw.randrange(3),
        "multi_label": lambda: draw.choices((0, 1), k=3),
        "regression": lambda: [draw.random()],
    }[task]
    rows = [{"input_ids": row["input_ids"], "label": label()} for row in pair.rows]
    folders = {
        owner: tiny.save_model(tmp_path / owner, seed=seed, num_labels=count)
        for seed, owner in enumerate(("teacher", "student"))
    }
    pair = dataclasses.replace(pair, **folders, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    sections = {
        "data": {"pack": layout != "one"},
        "train": {"steps": None, "epochs": 1},
        "loss": {"lm": {"weight": 0.5}},
    }
    trial = Trial.of(
        tmp_path, pair.recipe(accelerator, task=task, parallel=parallel(layout, accelerator), **sections)
    ).run()

    student, teacher, exported = (
        reference.load(folder, transformers.AutoModelForSequenceClassification)
        for folder in (pair.student, pair.teacher, trial.path / "hf")
    )
    ours, theirs, last = (
        torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in rows])
        for model in (student, teacher, exported)
    )
    labels = torch.tensor([row["label"] for row in rows], dtype=torch.float64)
    from_teacher, from_labels = _terms(task, ours, theirs.detach(), labels)
    reference.assert_step_equals(trial, (from_teacher + 0.5 * from_labels).mean(), student.named_parameters())
    final, names = (
        trial.rows("validation")[-1],
        ("mse_to_teacher", "mse") if task == "regression" else ("kl", "student_ce"),
    )
    assert [final[name] for name in names] == pytest.approx(
        [term.mean().item() for term in _terms(task, last, theirs, labels)], rel=1e-4
    )
    if task == "single_label":
        assert final["accuracy"] == (last.argmax(1) == labels).double().mean()
        assert final["top1_agreement"] == (last.argmax(1) == theirs.argmax(1)).double().mean()


def test_a_language_model_becomes_a_classifier_and_then_a_teacher(pair, tmp_path, capsys):
    rows = [{"text": f"row {n} is {'odd' if n % 2 else 'even'}", "label": n % 2} for n in range(8)]
    pair = dataclasses.replace(pair, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    sections = {"task": "single_label", "optim": {"lr": 0.01}, "train": {"steps": 10, "save_every": 10}}
    first = Trial.of(
        tmp_path, pair.recipe(teacher=None, num_labels=2, loss={"lm": {"weight": 1}}, **sections), "first"
    ).run()
    assert first.rows("validation")[-1]["accuracy"] == 1
    student = {"weights": None, "prune": {"drop_layers": [1]}, "lora": {"rank": 2}}
    second = Trial.of(
        tmp_path, pair.recipe(teacher={"weights": str(first.path)}, student=student, **sections), "second"
    ).run()
    assert second.rows("validation")[-1]["teacher_accuracy"] == 1
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(second.path / "adapter")
    logits = torch.cat(
        [
            model(**tiny.tokenizer()(row["text"], return_tensors="pt", return_token_type_ids=False)).logits
            for row in rows
        ]
    )
    assert second.rows("validation")[-1]["student_ce"] == pytest.approx(
        F.cross_entropy(logits, torch.arange(8) % 2).item(), rel=1e-3
    )

    tiny.write_rows(pair.data, [*rows, {"text": "three", "label": 2}])
    assert first.command("check") == 2
    assert "rows.jsonl:9: `label` is 2" in capsys.readouterr().err
