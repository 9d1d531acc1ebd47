"""A training step with each kind of teacher, beside the kind that it would replace.

    python scripts/bench/teachers.py [--only served layout] [--steps 6] [--rounds 5]

served: against a top-k cache. The stand-in server remembers a real model's replies, and holds each back for as long as
a cached step takes. layout: on two ranks, a teacher with tensor parallelism against one in the student's data
parallelism, and against one that `transformers` runs. The contenders take turns. A run counts with the mean of its
steps but the first two, so that a wait cannot hide. A ratio is the median of the rounds', as a host's speed may drift.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from step import ours

from nemo_distill import Recipe
from nemo_distill.hub import local_folder
from nemo_distill.launch.hardware import gpus
from nemo_distill.verify.server import StandIn

LENGTH, ENTRIES = 512, 20
SMOL = "hf://HuggingFaceTB/SmolLM2-360M", "hf://HuggingFaceTB/SmolLM2-135M"
GPT2 = "hf://openai-community/gpt2", "hf://distilbert/distilgpt2"  # SmolLM2's KV heads do not divide by 2.


class Remembering(StandIn):
    delay = 0.0
    replies: dict[tuple[str, bytes], tuple[int, bytes]] = {}

    def encoded_reply(self, path: str, body: bytes, authorization: str | None) -> tuple[int, bytes]:
        if (path, body) not in self.replies:
            self.replies[path, body] = super().encoded_reply(path, body, authorization)
        time.sleep(self.delay if len(body) > LENGTH else 0)
        return self.replies[path, body]


def trainer(work: Path, steps: int, student: str, teacher: dict[str, Any], ranks: int) -> Callable[[], float]:
    draw, files = random.Random(0), {name: work / f"{name}-{ranks}.jsonl" for name in ("train", "validation")}
    for file, lengths in zip(files.values(), ([LENGTH] * steps * ranks, [16]), strict=True):
        rows = ({"input_ids": [draw.randrange(20, 40_000) for _ in range(length)]} for length in lengths)
        file.write_text("\n".join(map(json.dumps, rows)))
    recipe = {
        "output_dir": str(work / "run"),
        "student": {"weights": student},
        "teacher": teacher,
        "data": {name: str(file) for name, file in files.items()} | {"seq_length": LENGTH},
        "train": dict.fromkeys(("steps", "eval_every", "save_every"), steps) | {"global_batch_size": ranks},
        "parallel": {"devices": ranks},
        "export": {"hf": False},
    }

    return lambda: float(statistics.mean(ours(Recipe.model_validate(recipe), LENGTH * ranks)["seconds"][2:]))


def compare(contenders: dict[str, Callable[[], float]], rounds: int) -> None:
    """Each with the first."""
    table = []
    for _ in range(rounds):
        table.append({name: run() for name, run in contenders.items()})
        print(", ".join(f"{name} {seconds:.2f} s" for name, seconds in table[-1].items()), flush=True)
    first, *others = contenders
    for name in others:
        ratios = sorted(row[name] / row[first] for row in table)
        print(f"{name}: {statistics.median(ratios):.2f}× a {first} step ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def served(work: Path, steps: int, rounds: int) -> None:
    with (server := Remembering(local_folder(SMOL[0], "teacher", weights=True))).serving() as url:
        section = {"url": url, "top_k": ENTRIES}
        from_cache = trainer(work, steps, SMOL[1], section | {"cache": {"path": str(work / "cache")}}, 1)

        def cached() -> float:  # Filling it makes the server remember each reply.
            server.delay = from_cache()
            return server.delay

        compare({"cached": cached, "served": trainer(work, steps, SMOL[1], section, 1)}, rounds)


def layout(work: Path, steps: int, rounds: int) -> None:
    if gpus().count == 1:
        print("A teacher's own layout is not measured: it needs two GPUs")
        return
    kinds: dict[str, dict[str, Any]] = {"colocated": {}, "own layout": {"parallel": {"tensor": 2}}}
    kinds["transformers"] = {"backend": "transformers"}
    contenders = {name: trainer(work, steps, GPT2[1], {"weights": GPT2[0]} | keys, 2) for name, keys in kinds.items()}
    compare(contenders, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=("served", "layout"), default=("served", "layout"))
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    for part in given.only:
        with tempfile.TemporaryDirectory() as scratch:
            {"served": served, "layout": layout}[part](Path(scratch), given.steps, given.rounds)
