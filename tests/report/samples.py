"""Run folders with made-up figures."""

import json
import math
import random
from pathlib import Path

from nemo_distill.recipe import Recipe
from nemo_distill.runs.folder import Record, RunFolder
from nemo_distill.specs.architecture import Architecture


def model(layers, **fields):
    shape = {"hidden_size": 576, "ffn_hidden_size": 1536, "num_attention_heads": 9, "vocab_size": 49152}
    return Architecture(family="llama", num_layers=layers, **shape, **fields)


def record(steps=100, teacher=True, finished=True, **fields):
    return Record(model(10, **fields), model(30, **fields) if teacher else None, steps, {}, steps if finished else None)


def recipe(path, **sections):
    least = {"teacher": {"weights": "hf://org/teacher"}, "student": {"prune": {"num_layers": 10}}}
    least |= {"data": {"train": "builtin://pydoc"}, "train": {"steps": 100}, "output_dir": str(path)}
    return Recipe.model_validate(least | sections)


def train_row(step, pace=30.0):
    loss = (0.4 + 3 / (1 + step / pace)) * random.Random(step).uniform(0.9, 1.1)
    figures = {"loss": loss, "logits_loss": loss, "grad_norm": loss * 0.7, "lr": 1e-4 * min(step / 5, 1)}
    return {"split": "train", "step": step, "target_tokens": 4096, "tokens_per_second": 9000 + step % 7} | figures


def validation_row(step, pace=30.0):
    kl = 0.4 + 3 / (1 + step / pace)
    figures = {"kl": kl, "student_ce": 2.5 + kl, "teacher_ce": 2.5, "top1_agreement": math.exp(-kl / 2)}
    return {"split": "validation", "step": step, "target_tokens": 50_000} | figures


def with_channels(row, *names):
    figures = {key: value for key, value in row.items() if key not in ("split", "step") and not key.endswith("_from")}
    return row | {"channels": dict.fromkeys(names, figures)}


def rows(steps, pace=30.0):
    checked = range(0, steps + 1, max(steps // 10, 1))
    both = [train_row(step, pace) for step in range(1, steps + 1)] + [validation_row(step, pace) for step in checked]
    return sorted(both, key=lambda row: row["step"])


def run_folder(path: Path, metrics, run_record=None, **sections):
    folder = RunFolder(path)
    folder.write_recipe(recipe(path, **sections))
    folder.write_record(run_record or record())
    if metrics:  # In one write, as `append` waits for the disk.
        folder.metrics.path.write_text("".join(json.dumps(row) + "\n" for row in metrics))
    return folder
