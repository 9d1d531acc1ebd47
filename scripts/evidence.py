"""Does it work? Students of SmolLM2-135M trained on equal tokens, and scored against the live teacher on held-out data.

    python scripts/evidence.py --wikitext VALID.txt TEST.txt --gsm8k ROWS.jsonl --to FOLDER

Each student starts as the teacher cut to 20 layers. WikiText-2 trains on the first file, and is scored on the second.
A run that is finished is not repeated, so the script can be stopped and started again.
"""

import argparse
import contextlib
import io
import json
import math
import statistics
import time
from pathlib import Path
from typing import Any

from nemo_distill import Recipe, distill
from nemo_distill.runs.folder import RunFolder
from nemo_distill.workflows.cache import fill_cache
from nemo_distill.workflows.evaluate import Prompts, evaluate

TEACHER = "hf://HuggingFaceTB/SmolLM2-135M"
QUESTION_AND_ANSWER = (
    "{% for m in messages %}{{ 'Question: ' if m.role == 'user' else 'Answer: ' }}{{ m.content }}"
    "{{ '\\n' if m.role == 'user' else eos_token }}{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"
)


def first_lines(source: Path, characters: int, to: Path) -> str:
    """A cache covers all of its data, so the data is cut to about what the runs read."""
    to.write_text(source.read_text()[:characters].rpartition("\n")[0] + "\n")
    return str(to)


def methods(folder: Path, with_caches: bool) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {
        "fine-tuning": {"loss": {"logits": {"weight": 0}, "lm": {"weight": 1}}},
        "distillation": {},
    }
    for mode in ("top_k", "sample") if with_caches else ():
        found[mode] = {"teacher": {"weights": TEACHER, "cache": {"path": str(folder / f"cache-{mode}"), "mode": mode}}}
    return found


def scored(folder: RunFolder) -> dict[str, Any]:
    if "kl_from" not in (last := folder.metrics.rows("validation")[-1]):
        return last
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        evaluate(folder.path, (), Prompts((), 0, 1), as_json=True)
    return dict(json.loads(printed.getvalue()))


def line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def figures(row: dict[str, Any]) -> tuple[str, ...]:
    return f"{row['kl']:.3f}", f"{math.exp(row['student_ce']):.1f}", f"{row['top1_agreement']:.1%}"


def compare(name: str, data: dict[str, Any], folder: Path, with_caches: bool) -> list[str]:
    lines: list[str] = []
    for method, sections in methods(folder, with_caches).items():
        common = {
            "name": f"{name}-{method}",
            "output_dir": str(folder / f"{name}-{method}"),
            "teacher": {"weights": TEACHER},
            "student": {"prune": {"num_layers": 20, "calibration_rows": 8}},
            "data": data | {"seq_length": 256, "validation_tokens": 4096},
            "optim": {"lr": 3e-4},
            "train": {"epochs": 1, "global_batch_size": 1, "eval_every": 1000, "save_every": 1000},
            "parallel": {"devices": 1},
        }
        recipe, cost = Recipe.model_validate(common | sections), ""
        if recipe.teacher and recipe.teacher.cache:
            started = time.perf_counter()
            fill_cache(recipe)
            cost = f"{time.perf_counter() - started:.0f}"
        run = RunFolder(distill(recipe))
        start, steps = run.metrics.rows("validation")[0], run.metrics.rows("train")
        if not lines:
            lines.append(line(name, "teacher", 0, f"{math.exp(start['teacher_ce']):.1f}", "100%", "", "", ""))
            lines.append(line(name, "untrained", *figures(start), 0, "", ""))
        speed = statistics.median(row["tokens_per_second"] for row in steps)
        lines.append(
            line(
                name,
                method,
                *figures(scored(run)),
                f"{sum(row['target_tokens'] for row in steps):,}",
                f"{speed:.0f}",
                cost,
            )
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", nargs=2, type=Path, required=True)
    parser.add_argument("--gsm8k", type=Path, required=True)
    parser.add_argument("--to", type=Path, required=True)
    parser.add_argument("--characters", type=int, default=48_000, help="How much of each training file is used.")
    given = parser.parse_args()
    (folder := given.to.absolute()).mkdir(parents=True, exist_ok=True)
    wikitext = {
        "train": first_lines(given.wikitext[0], given.characters, folder / "wikitext.txt"),
        "validation": str(given.wikitext[1]),
    }
    (folder / "gsm8k-last.jsonl").write_text("".join(given.gsm8k.read_text().splitlines(keepends=True)[-200:]))
    files = {
        "train": first_lines(given.gsm8k, given.characters, folder / "gsm8k.jsonl"),
        "validation": str(folder / "gsm8k-last.jsonl"),
    }
    gsm8k = {
        split: {"path": path, "fields": {"prompt": "question", "completion": "answer"}} for split, path in files.items()
    }
    lines = compare("WikiText-2", wikitext, folder, with_caches=True)
    lines += compare("GSM8K", gsm8k | {"chat_template": QUESTION_AND_ANSWER}, folder, with_caches=False)
    headings = ("Data", "Model", "KL", "Perplexity", "Agreement", "Target tokens", "Tokens/s", "Seconds to cache")
    print(line(*headings), line(*["---"] * len(headings)), *lines, sep="\n")


if __name__ == "__main__":
    main()
