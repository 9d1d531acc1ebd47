"""Training from stored targets: a teacher's cache, and log-probabilities in rows."""

import dataclasses
import json
import shutil

import pytest
import torch

from tests import reference, tiny
from tests.layouts import parallel
from tests.trial import Trial


def cached(pair, folder, name="trial", cache=None, **sections):
    teacher = {"cache": {"path": str(folder / "cache")} | (cache or {})} | sections.pop("teacher", {})
    return Trial.of(folder, pair.recipe(teacher=teacher, **sections), name)


def shards(folder):
    return {file.name for file in (folder / "cache").glob("*.safetensors")}


def test_a_whole_vocabulary_gives_the_live_teachers_step(pair, tmp_path, accelerator):
    sections = {"cache": {"k": tiny.VOCABULARY}, "loss": {"logits": {"temperature": 2.0}}, "accelerator": accelerator}
    filler = cached(
        pair, tmp_path, "filler", parallel=parallel("tp2-pp2-cp2" if accelerator == "cpu" else "one"), **sections
    )
    assert filler.command("cache") == 0
    trial = cached(
        pair,
        tmp_path,
        seed=7,
        teacher={"weights": None},
        train={"micro_batch_size": 4},
        parallel={"devices": 1},
        **sections,
    ).run()
    student, teacher = reference.load(pair.student), reference.load(pair.teacher)
    reference.assert_step_equals(
        trial, reference.mean_loss(student, teacher, pair.rows, sections["loss"]), student.named_parameters()
    )
    reference.assert_validation_equals(trial.rows("validation")[0], student, teacher, pair.rows)


def test_top_k_under_tp_pp_cp(pair, tmp_path):
    logits = {"divergence": "jsd"}
    trial = cached(pair, tmp_path, cache={"k": 5}, loss={"logits": logits, "lm": {"weight": 0.3}})
    assert trial.command("cache", "parallel.devices=3", "train.micro_batch_size=2") == 0
    trial.run("parallel={tensor: 2, pipeline: 2, context: 2}")
    student, loss = reference.load(pair.student), {"logits": logits | {"top_k": 5}, "lm": {"weight": 0.3}}
    reference.assert_step_equals(
        trial, reference.mean_loss(student, reference.load(pair.teacher), pair.rows, loss), student.named_parameters()
    )
    assert (trial.rows()[0]["logits_from"], trial.rows("validation")[0]["kl_from"]) == ("top_k", "top_k")


def test_samples_are_the_same_in_every_layout(pair, tmp_path):
    rows = []
    for layout in ("one", "tp2-pp2-cp2"):
        (folder := tmp_path / layout).mkdir()
        trial = cached(pair, folder, cache={"mode": "sample"}, parallel=parallel(layout))
        assert trial.command("cache") == 0
        rows += trial.run().rows()
    assert [rows[0][name] for name in ("loss", "grad_norm")] == pytest.approx(
        [rows[1][name] for name in ("loss", "grad_norm")], rel=1e-4
    )


def test_a_missing_stale_partial_or_damaged_cache_is_refused_and_mended(pair, tmp_path, capsys):
    teacher = shutil.copytree(pair.teacher, tmp_path / "teacher")
    trial = cached(dataclasses.replace(pair, teacher=teacher), tmp_path)

    def refusal(*overrides):
        assert trial.command("run", *overrides) == 2
        return capsys.readouterr().err

    assert "holds no cache" in refusal()
    assert trial.command("cache", "train.time_limit=0.001s") == 75
    assert "is partial" in refusal()
    assert trial.command("cache") == 0
    whole = shards(tmp_path)
    assert "temperature: 1.0 -> 2.0" in refusal("loss.logits.temperature=2")
    assert "data.train.rows: 8 -> 7" in refusal(
        f"data.train={tiny.write_rows(tmp_path / 'fewer.jsonl', pair.rows[1:])}"
    )
    assert "teacher.weights" in refusal(f"teacher.weights={pair.student}")
    victim = tmp_path / "cache" / min(whole)
    victim.write_bytes(victim.read_bytes()[:-1] + b"\x55")
    assert f"damaged: {victim.name}" in refusal()
    assert trial.command("cache") == 0
    assert shards(tmp_path) == whole
    shutil.rmtree(teacher)
    assert trial.run().rows()[0]["logits_loss"] > 0
    capsys.readouterr()
    assert trial.command("eval", "--json", "--samples", 0) == 0
    assert json.loads(capsys.readouterr().out)["kl"] == pytest.approx(trial.rows("validation")[-1]["kl"])


def test_only_the_teacher_sees_the_context(pair, tmp_path):
    rows = [row | {"context": "facts " * (n + 1)} for n, row in enumerate(pair.rows)]
    pair = dataclasses.replace(pair, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    trial = cached(
        pair, tmp_path, cache={"k": tiny.VOCABULARY}, data={"pack": True}, train={"steps": None, "epochs": 1}
    )
    assert trial.command("cache", "parallel.context=2") == 0
    student, teacher, losses = reference.load(pair.student), reference.load(pair.teacher), []
    for row in rows:
        before = tiny.tokenizer()(row["context"] + "\n\n").input_ids
        seen = {"input_ids": before + row["input_ids"], "labels": [-100] * len(before) + row["labels"]}
        losses.append(reference.row_losses(student, teacher, row, {}, teacher_row=seen))
    reference.assert_step_equals(trial.run(), torch.cat(losses).mean(), student.named_parameters())


def test_log_probabilities_in_rows_need_no_teacher(pair, tmp_path):
    student, teacher, rows, losses = reference.load(pair.student), reference.load(pair.teacher), [], []
    for number, row in enumerate(pair.rows):
        top = reference.outputs(teacher, row)[0].detach().log_softmax(1).topk(2 + number)
        rows.append(row | {"logprobs_indices": top.indices.tolist(), "logprobs_vals": top.values.tolist()})
        losses.append(
            -(top.values.exp() * reference.outputs(student, row)[0].log_softmax(1).gather(1, top.indices)).sum(1)
        )
    pair = dataclasses.replace(pair, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    trial = Trial.of(
        tmp_path, pair.recipe(teacher=None, train={"micro_batch_size": 2}, parallel=parallel("tp2-pp2-cp2"))
    ).run()
    reference.assert_step_equals(trial, torch.cat(losses).mean(), student.named_parameters())
