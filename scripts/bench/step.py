"""A whole training step, side by side: ours, NeMo's `llm.distill`, a plain `transformers` loop, and cached targets.

    python scripts/bench/step.py [--length 1024] [--batch 1] [--steps 3] [--rounds 3]

The teacher is SmolLM2-360M and the student SmolLM2-135M. Give folders as --teacher and --student where there is no hub.
The contenders take turns, so that a machine whose speed drifts favours none, and each one's best step counts.
"""

import argparse
import contextlib
import io
import itertools
import json
import math
import random
import tempfile
from pathlib import Path
from typing import Any

from nemo_distill import Recipe, distill
from nemo_distill.hub import local_folder
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.placement import accelerator_for, precision_for
from nemo_distill.runs.folder import RunFolder
from nemo_distill.storage import remove_folder
from nemo_distill.workflows.cache import fill_cache


def ours(recipe: Recipe) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()):
        if recipe.teacher and recipe.teacher.cache:
            fill_cache(recipe)
        folder = RunFolder(distill(recipe))
    rows, peak = folder.metrics.rows("train"), folder.record().peak_memory
    remove_folder(folder.path)
    tokens = recipe.train.global_batch_size * recipe.data.seq_length
    return {"seconds": [tokens / row["tokens_per_second"] for row in rows], "peak_memory": peak}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="hf://HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--student", default="hf://HuggingFaceTB/SmolLM2-135M")
    for name, default in (("length", 1024), ("batch", 1), ("steps", 3), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", nargs="*", help="Names of the rows to measure.")
    given = parser.parse_args()
    student, teacher = (local_folder(name, "model", weights=True) for name in (given.student, given.teacher))
    draw = random.Random(0)
    rows = [[draw.randrange(20, 40_000) for _ in range(given.length + 1)] for _ in range(given.batch * given.steps)]

    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        for name, part in (("train", rows), ("validation", [rows[0][:65]])):
            (work / f"{name}.jsonl").write_text("".join(json.dumps({"input_ids": row[:-1]}) + "\n" for row in part))
        common = {
            "output_dir": str(work / "run"),
            "student": {"weights": str(student)},
            "data": {
                "train": str(work / "train.jsonl"),
                "validation": str(work / "validation.jsonl"),
                "seq_length": given.length,
            },
            "train": {
                "steps": given.steps,
                "global_batch_size": given.batch,
                "eval_every": given.steps,
                "save_every": given.steps,
            },
            "parallel": {"devices": 1},
        }

        def recipe(**sections: Any) -> Recipe:
            return Recipe.model_validate(common | sections)

        def cached(mode: str) -> Recipe:
            return recipe(teacher={"weights": str(teacher), "cache": {"path": str(work / mode), "mode": mode}})

        live, launcher = recipe(teacher={"weights": str(teacher)}), Launcher(work / "logs")
        accelerator = accelerator_for(live)
        precision = precision_for(live, accelerator)

        def peer(function: str, *arguments: object) -> Any:
            return launcher.on_ranks(f"peers:{function}", arguments, accelerator, 1, 1, print)

        def nemo() -> Any:
            for source, name in ((student, "student"), (teacher, "teacher")):
                if not (work / name).exists():
                    launcher.alone("peers:as_nemo", source, work / name, precision)
            return peer("nemo_distill", work / "student", work / "teacher", rows, given.batch, precision, None, True)

        contenders = {
            "live": lambda: ours(live),
            "llm.distill": nemo,
            "transformers": lambda: peer("plain_loop", student, teacher, rows, given.batch, precision),
            "fine-tuning": lambda: ours(recipe(loss={"lm": {"weight": 1}})),
            "top_k": lambda: ours(cached("top_k")),
            "sample": lambda: ours(cached("sample")),
        }
        seconds: dict[str, float] = {}
        peaks = {}
        for _, name in itertools.product(range(given.rounds), given.only or contenders):
            found = contenders[name]()
            seconds[name], peaks[name] = min([*found["seconds"][1:], seconds.get(name, math.inf)]), found["peak_memory"]
            print(f"{name}: steps of {', '.join(f'{step:.2f}' for step in found['seconds'])} s", flush=True)
    print(
        f"\n{accelerator}, {precision}, {given.batch} × {given.length} tokens; the best step of {given.rounds} rounds"
    )
    print(f"{'':<14}{'seconds':>9}{'tokens/s':>10}{'peak MiB':>10}")
    for name, step in seconds.items():
        print(f"{name:<14}{step:>9.2f}{given.batch * given.length / step:>10.0f}{peaks[name] / 2**20:>10.0f}")
    for slower, faster in (
        ("llm.distill", "live"),
        ("transformers", "live"),
        ("top_k", "fine-tuning"),
        ("sample", "fine-tuning"),
    ):
        if {slower, faster} <= seconds.keys():
            print(f"A {slower} step takes {seconds[slower] / seconds[faster]:.2f}× a {faster} step")


if __name__ == "__main__":
    main()
