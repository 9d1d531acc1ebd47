"""When does a teacher with another tokenizer beat fine-tuning? From SmolLM2's tokenizer to GPT-2's, over some seeds.

    python scripts/evidence_tokenizers.py --to FOLDER --gsm8k ROWS.jsonl [--only bytes|totals]

`bytes`: DistilGPT-2 learns from a few rows of GSM8K, and is scored in bits per byte on others. Its teacher is
SmolLM2-135M, first fine-tuned on many more rows.
`totals`: the running totals of evidence_answers.py, scored by exact match, with toy Llamas under the real tokenizers.
A run that is finished is not repeated, so the script can be stopped and started again.
"""

import argparse
import itertools
import json
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from evidence_answers import BATCH, FINE_TUNING, Study, write_rows

from nemo_distill import Recipe, distill
from nemo_distill.recipe.generation import Generate
from nemo_distill.runs.folder import RunFolder
from nemo_distill.workflows.generate import generate

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
FEW, PASSES, TEACHERS_ROWS, HELD_OUT = 8, 12, 192, 32
SCORED = 500


def loss_of(on_teacher: float) -> dict[str, Any]:
    return {"loss": {"logits": {"cross_tokenizer": True, "weight": on_teacher}, "lm": {"weight": 1 - on_teacher}}}


METHODS = {"Fine-tuning": loss_of(0), "Across tokenizers": loss_of(1), "Half of each": loss_of(0.5)}


def summary(values: list[float], digits: int) -> str:
    mean, least, most = (f"{function(values):.{digits}f}" for function in (statistics.mean, min, max))
    return f"{mean} ({least} to {most})"


def finished(recipe: Recipe) -> RunFolder:
    """Without its checkpoints, of which the study would leave many."""
    run = RunFolder(distill(recipe))
    shutil.rmtree(run.path / "checkpoints", ignore_errors=True)
    return run


def in_bytes(folder: Path, gsm8k: Path, seeds: range) -> Iterator[str]:
    given = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    rows = [{"prompt": f"Question: {row['question']}\nAnswer:", "completion": f" {row['answer']}"} for row in given]

    def file(name: str, part: slice) -> str:
        (path := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[part]))
        return str(path)

    def recipe(name: str, student: str, part: slice, passes: int, batch: int, **sections: Any) -> Recipe:
        steps = (part.stop - part.start) // batch
        train = {"epochs": passes, "global_batch_size": batch, "micro_batch_size": batch, "eval_every": 2 * steps}
        data = {"train": file(name, part), "validation": file("held-out", slice(-HELD_OUT, None))}
        common = {
            "output_dir": str(folder / name),
            "student": {"weights": f"hf://{student}"},
            "data": data | {"seq_length": 512, "pack": False},
            "optim": {"lr": 2e-4},
            "train": train | {"save_every": steps * passes, "precision": "bf16"},
            "parallel": {"devices": 1},
        }
        return Recipe.model_validate(common | sections)

    if not (adapted := folder / "teacher" / "hf").exists():
        finished(recipe("teacher", TEACHER, slice(1000, 1000 + TEACHERS_ROWS), 1, 4, **FINE_TUNING))
    teacher = {"teacher": {"weights": str(adapted)}}
    runs: dict[str, list[list[dict[str, Any]]]] = {method: [] for method in METHODS}
    for seed, (number, (method, loss)) in itertools.product(seeds, enumerate(METHODS.items())):
        part = slice(seed * FEW, (seed + 1) * FEW)  # Each seed has rows of its own.
        run = finished(recipe(f"bytes-{number}-{seed}", STUDENT, part, PASSES, 2, seed=seed, **teacher, **loss))
        runs[method].append(run.metrics.rows("validation"))
    first = runs["Fine-tuning"][0][0]
    yield f"The teacher: {first['teacher_bits_per_byte']:.3f}; paired: {first['paired']:.1%}. After every other pass:"
    for method, found in runs.items():
        by_pass = ([row["student_bits_per_byte"] for row in rows] for rows in zip(*found, strict=True))
        yield f"| {method} | {' | '.join(summary(values, 3) for values in by_pass)} |"


def untrained(folder: Path, tokenizer: str, layers: int, width: int, seed: int) -> Path:
    if not folder.exists():
        words = transformers.AutoTokenizer.from_pretrained(tokenizer)
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 2 * width}
        sizes |= {"num_attention_heads": 4, "max_position_embeddings": 64, "vocab_size": len(words)}
        others = {"initializer_range": 0.03, "tie_word_embeddings": True, "eos_token_id": words.eos_token_id}
        transformers.set_seed(seed)
        model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **others))
        model.save_pretrained(draft := folder.with_suffix(".partial"))
        words.save_pretrained(draft)
        draft.rename(folder)
    return folder


def in_totals(folder: Path, seeds: range, teacher_steps: int, first_steps: int, steps: int) -> Iterator[str]:
    write_rows(folder, {"validation": SCORED, "teachers": teacher_steps * BATCH, "rows": 256, "prompts": steps * BATCH})
    study, large = Study(folder), untrained(folder / "untrained-teacher", TEACHER, 4, 128, 0)
    weights, score = study.trained("teacher", large, "teachers", teacher_steps, **FINE_TUNING)
    yield f"The teacher: {score:.1%}"
    teacher = {"teacher": {"weights": str(weights)}}
    greedy = {"max_new_tokens": 24, "temperature": 0, "batch_size": 256}
    generate(
        study.recipe("asking", weights, "prompts", 1, **teacher, sampling=greedy), Generate(folder / "answers.jsonl")
    )
    methods: dict[tuple[str, str], dict[str, Any]] = {(name, "rows"): teacher | loss for name, loss in METHODS.items()}
    methods["Fine-tuning", "answers"] = FINE_TUNING
    methods["On-policy", "prompts"] = teacher | loss_of(1) | {"on_policy": 1}
    methods["On-policy for half of the rows", "rows"] = teacher | loss_of(1) | {"on_policy": 0.5}
    scores: dict[tuple[str, str], list[float]] = {}
    for seed in seeds:
        small = untrained(folder / f"untrained-{seed}", STUDENT, 2, 64, seed)
        start, score = study.trained(f"start-{seed}", small, "rows", first_steps, seed=seed, **FINE_TUNING)
        scores.setdefault(("The student at the start", "rows"), []).append(100 * score)
        for number, ((method, rows), options) in enumerate(methods.items()):
            _, score = study.trained(
                f"totals-{number}-{seed}", start, rows, steps, seed=seed, optim={"lr": 1e-3}, **options
            )
            scores.setdefault((method, rows), []).append(100 * score)
    yield from (f"| {rows} | {method} | {summary(values, 0)} |" for (method, rows), values in scores.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--to", type=Path, required=True)
    parser.add_argument("--gsm8k", type=Path, required=True)
    parser.add_argument("--only", choices=("bytes", "totals"))
    for name, default in {"seeds": 3, "teacher-steps": 1200, "first-steps": 400, "steps": 200}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    seeds, lines = range(1, given.seeds + 1), list[str]()
    for name in [given.only] if given.only else ["bytes", "totals"]:
        (folder := given.to.absolute() / name).mkdir(parents=True, exist_ok=True)
        steps = given.teacher_steps, given.first_steps, given.steps
        lines += in_bytes(folder, given.gsm8k, seeds) if name == "bytes" else in_totals(folder, seeds, *steps)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
