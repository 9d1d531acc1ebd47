"""Stores what a user would have on disk, as this release writes it: `python -m tests.formats.specimen NAME`.

Add a specimen whenever a format's number rises, and never change an old one.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

from tests import tiny
from tests.trial import Trial

HERE = Path(__file__).parent
PLACE = "SPECIMEN"  # stands for the folder in the paths of recipes


def _make(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    teacher = tiny.save_model(folder / "teacher", tie_word_embeddings=True, **sizes)
    rows = [{"text": f"line {n} of some text", "channel": "text"} for n in range(12)]
    rows += [{"prompt": f"{n}+1", "completion": str(n + 1), "loss_scale": 2} for n in range(12)]
    recipe = {
        "teacher": {"weights": str(teacher), "cache": {"path": str(folder / "cache"), "k": 4}},
        "student": {"prune": {"num_layers": 1}, "lora": {"rank": 2}},
        "data": {"train": str(tiny.write_rows(folder / "rows.jsonl", rows)), "seq_length": 48},
        "optim": {"lr": 1e-2},
        "train": {"steps": 3, "global_batch_size": 2, "precision": "fp32", "accelerator": "cpu", "keep_checkpoints": 1},
        "logging": {"tensorboard": False},
    }
    finished, stopped = (Trial.of(folder, recipe, name) for name in ("finished", "stopped"))
    assert finished.command("cache") == 0
    finished.run()
    assert stopped.command("run", "train.time_limit=0.001s") == 75
    for file in folder.rglob("*.yaml"):
        file.write_text(file.read_text().replace(str(folder), PLACE))


def _without_what_is_made_again(entry):
    return None if {"logs", "models", "digests", "notes"} & set(Path(entry.name).parts) else entry


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NEMO_DISTILL_HOME"] = f"{scratch}/home"
        _make(Path(scratch))
        with tarfile.open(HERE / f"{sys.argv[1]}.tar.xz", "x:xz") as archive:
            archive.add(scratch, ".", filter=_without_what_is_made_again)
