"""Which way of training gives right answers? Toy Llamas learn running totals, and are scored by exact match.

    python scripts/evidence_answers.py --to FOLDER

A row is `07+02+03+05+09+01=` and `07,09,12,17,26,27`, a token a character. The teacher is trained first, on many rows.
For each seed a smaller student is fine-tuned briefly on a few rows, and each method goes on from it for equal steps,
at each of two learning rates.
A run that is finished is not repeated, so the script can be stopped and started again.
"""

import argparse
import dataclasses
import itertools
import json
import random
import statistics
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from nemo_distill import Recipe, distill
from nemo_distill.recipe.generation import Generate
from nemo_distill.runs.folder import RunFolder
from nemo_distill.workflows.generate import generate

TERMS, BATCH, SCORED, RATES = 6, 32, 500, (1e-3, 3e-3)
FINE_TUNING = {"loss": {"logits": {"weight": 0}, "lm": {"weight": 1}}}


def write_rows(folder: Path, counts: dict[str, int]) -> None:
    """A file for each name. No prompt is in two of them, and those of `prompts` have no answers."""
    numbers = iter(random.Random(0).sample(range(9**TERMS), sum(counts.values())))
    for name, count in counts.items():
        with (folder / f"{name}.jsonl").open("w") as file:
            for number in itertools.islice(numbers, count):
                terms = [1 + number // 9**place % 9 for place in range(TERMS)]
                row = {"prompt": "+".join(f"{term:02}" for term in terms) + "="}
                if name != "prompts":
                    row["completion"] = ",".join(f"{total:02}" for total in itertools.accumulate(terms))
                print(json.dumps(row), file=file)


def untrained(folder: Path, layers: int, width: int, seed: int) -> Path:
    if not folder.exists():
        vocabulary = {token: number for number, token in enumerate(["</s>", *"0123456789+=,"])}
        characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        characters.decoder = tokenizers.decoders.Fuse()
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 2 * width}
        sizes |= {"num_attention_heads": 4, "max_position_embeddings": 64, "vocab_size": len(vocabulary)}
        others = {"initializer_range": 0.03, "bos_token_id": 0, "eos_token_id": 0}
        transformers.set_seed(seed)
        model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **others))
        model.save_pretrained(draft := folder.with_suffix(".partial"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="</s>").save_pretrained(draft)
        draft.rename(folder)
    return folder


@dataclasses.dataclass
class Study:
    folder: Path

    def recipe(self, name: str, student: Path, rows: str, steps: int, on_policy: float = 0, **sections: Any) -> Recipe:
        files = {"train": str(self.folder / f"{rows}.jsonl"), "validation": str(self.folder / "validation.jsonl")}
        train = dict.fromkeys(("steps", "eval_every", "save_every"), steps) | {"on_policy": on_policy}
        common = {
            "output_dir": str(self.folder / name),
            "student": {"weights": str(student)},
            "data": files | {"seq_length": 48, "pack": False},
            "sampling": {"max_new_tokens": 24, "batch_size": SCORED},
            "eval": {"score": "exact", "rows": SCORED},
            "optim": {"lr": max(RATES)},
            "train": train | {"global_batch_size": BATCH, "micro_batch_size": BATCH, "precision": "fp32"},
            "parallel": {"devices": 1},
        }
        return Recipe.model_validate(common | sections)

    def trained(self, name: str, student: Path, rows: str, steps: int, **options: Any) -> tuple[Path, float]:
        """The model and its score."""
        run = RunFolder(distill(self.recipe(name, student, rows, steps, **options)))
        return run.path / "hf", run.metrics.rows("validation")[-1]["student_score"]


def summary(scores: list[float]) -> str:
    return f"{100 * statistics.mean(scores):.0f} ({', '.join(f'{100 * score:.0f}' for score in scores)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--to", type=Path, required=True)
    defaults = {"seeds": 3, "rows": 256, "teacher-steps": 600, "first-steps": 400, "steps": 200}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    (folder := given.to.absolute()).mkdir(parents=True, exist_ok=True)
    counts = {"validation": SCORED, "teachers": given.teacher_steps * BATCH, "rows": given.rows}
    write_rows(folder, counts | {"prompts": given.steps * BATCH})
    study, large = Study(folder), untrained(folder / "untrained-teacher", 4, 128, 0)
    weights, score = study.trained("teacher", large, "teachers", given.teacher_steps, **FINE_TUNING)
    teacher: dict[str, Any] = {"teacher": {"weights": str(weights)}}
    scores = {("The teacher", "teachers"): {max(RATES): [score]}}
    methods: dict[tuple[str, str], dict[str, Any]] = {("Fine-tuning", "rows"): FINE_TUNING}
    for rows, answered in (("rows", "rows"), ("prompts", "answered-prompts")):
        asking = study.recipe("asking", weights, rows, 1, **teacher, sampling={"max_new_tokens": 24, "temperature": 0})
        generate(asking, Generate(folder / f"answered-{rows}.jsonl"))
        methods["Fine-tuning on the teacher's answers", f"answered-{rows}"] = FINE_TUNING
        methods["Distillation", answered] = teacher
        methods["On-policy distillation", rows] = teacher | {"on_policy": 1}
    forward = {"on_policy": 1, "loss": {"logits": {"divergence": "forward_kl"}}}
    methods["Forward KL, on-policy", "prompts"] = teacher | forward
    for seed in range(1, given.seeds + 1):
        small = untrained(folder / f"untrained-{seed}", 2, 64, seed)
        start, score = study.trained(f"start-{seed}", small, "rows", given.first_steps, seed=seed, **FINE_TUNING)
        scores.setdefault(("The student at the start", "rows"), {}).setdefault(max(RATES), []).append(score)
        for ((method, rows), options), rate in itertools.product(methods.items(), RATES):
            name = f"{method.split()[0].lower()}-{rows}-{rate}-{seed}"
            _, score = study.trained(name, start, rows, given.steps, seed=seed, optim={"lr": rate}, **options)
            scores.setdefault((method, rows), {}).setdefault(rate, []).append(score)
    print("Exact match in percent: the mean, and each seed's")
    for (method, rows), by_rate in scores.items():
        cells = (f"lr {rate}: {summary(found)}" for rate, found in by_rate.items())
        print(f"{method:<38}{rows:<18}", *cells, sep="  ")


if __name__ == "__main__":
    main()
