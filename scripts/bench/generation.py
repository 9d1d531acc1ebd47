"""Decoding beside `transformers`' `generate`, and an on-policy step beside TRL's `GKDTrainer`.

    python scripts/bench/generation.py [--only decoding|step] [--rounds 3] [--tokens 64]

The contenders take turns, and each one's best time counts. In a step both sample at a temperature near 0 and learn at
a rate near 0, so that they write the same answers in every step; the counts of their tokens are printed to show it.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from step import take_turns

from nemo_distill import Recipe, distill
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.hub import local_folder
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.job import Asking, Job
from nemo_distill.report.terminal import Display
from nemo_distill.runs.folder import RunFolder
from nemo_distill.storage import remove_folder
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext

PROMPTS = [
    "What is the capital of Portugal?",
    "Explain why ice floats on water.",
    "Say good morning in French.",
    "A shelf holds 14 jars, and 5 of them are empty. How many are full?",
    "Write a short note that asks a neighbour to water the plants for a week.",
    "Which planet is closest to the sun?",
    "Rewrite this more politely: send me the file now.",
    "Give three tips for sleeping better.",
    "Is a whale a fish? Answer in one sentence.",
    "What does a compiler do?",
    "Correct the grammar: she go to the market every days and buy two apple.",
    "Name a fruit that is yellow.",
    "Summarize in one line: The train left late because of snow, lost more time at the border, and arrived at dawn.",
    "How do I boil an egg?",
    "What is the opposite of narrow?",
    "Write a Python function that reverses a string.",
]
COLD = 1e-4


@dataclasses.dataclass
class Bench:
    given: argparse.Namespace
    work: Path

    def __post_init__(self) -> None:
        self.student, self.teacher = (
            local_folder(name, "model", weights=True) for name in (self.given.student, self.given.teacher)
        )
        render = Tokenizer(self.student).pretrained.apply_chat_template
        self.chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
        self.prompts: list[list[int]] = [render(chat, add_generation_prompt=True) for chat in self.chats]
        for name, chats in (("train", self.chats), ("validation", self.chats[:1])):
            (self.work / f"{name}.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
        ctx = CommandContext(Launcher(self.work / "logs"), Display(Console(file=io.StringIO())))
        plan = ctx.plan(self.recipe())
        self.launcher, self.precision = ctx.launcher, plan.recipe.train.precision
        self.job: Job = dataclasses.replace(plan.job_for(starting.loaded(plan.models.student, ctx)), asking=Asking())

    def recipe(self) -> Recipe:
        files = {name: str(self.work / f"{name}.jsonl") for name in ("train", "validation")}
        train = dict.fromkeys(("steps", "eval_every", "save_every"), self.given.steps) | {"on_policy": 1}
        train |= dict.fromkeys(("global_batch_size", "micro_batch_size"), len(PROMPTS))
        sections = {
            "output_dir": str(self.work / "run"),
            "student": {"weights": str(self.student)},
            "teacher": {"weights": str(self.teacher)},
            "data": files | {"seq_length": max(map(len, self.prompts)) + self.given.tokens},
            "sampling": {"max_new_tokens": self.given.tokens, "temperature": COLD},
            "eval": {"samples": 0},
            "optim": {"lr": 1e-12},
            "train": train | {"precision": self.given.precision},
            "parallel": {"devices": 1},
        }
        return Recipe.model_validate(sections)

    def on_a_rank(self, function: str, *arguments: object) -> Any:
        name = f"generation_peers:{function}"
        return self.launcher.on_ranks(name, arguments, self.job.layout, lambda _: None, precision=self.precision)

    def decoding(self) -> None:
        most, count = self.given.tokens, len(PROMPTS)
        cases = {
            "uneven": [2 * most * (7 * number % count + 1) // count for number in range(count)],
            "short": [most // 2] * count,
            "long": [5 * most] * count,
        }
        found = self.on_a_rank("decoding", self.job, self.student, self.prompts, cases, self.given.rounds)
        print("New tokens a row      tokens/s  generate  ratio  ms a step  generate  equal rows")
        for name, limits in cases.items():
            ours, theirs, equal = found[name]
            lengths = " to ".join(map(str, sorted({min(limits), max(limits)})))
            rates = f"{sum(limits) / ours[0]:>10.0f}{sum(limits) / theirs[0]:>10.0f}"
            steps = f"{1000 * ours[1]:>11.1f}{1000 * theirs[1]:>10.1f}"
            print(f"{lengths:<20}{rates}{theirs[0] / ours[0]:>7.2f}{steps}  {equal} of {count}")

    def our_steps(self) -> dict[str, Any]:
        with contextlib.redirect_stdout(io.StringIO()):
            folder = RunFolder(distill(self.recipe()))
        rows, peak, asked = folder.metrics.rows("train"), folder.record().peak_memory, sum(map(len, self.prompts))
        remove_folder(folder.path)
        print(f"ours: answers of {[row['target_tokens'] for row in rows]} tokens, loss {rows[0]['loss']:.4f}")
        # No model reads an answer's last token.
        tokens = [asked + row["target_tokens"] - len(PROMPTS) for row in rows]
        seconds = [count / row["tokens_per_second"] for count, row in zip(tokens, rows, strict=True)]
        return {"seconds": seconds, "peak_memory": peak}

    def their_steps(self) -> dict[str, Any]:
        settings = (self.given.steps, self.given.tokens, COLD, self.precision)
        found: dict[str, Any] = self.on_a_rank("gkd", self.student, self.teacher, self.chats, *settings)
        print(f"GKDTrainer: answers of {found['tokens']} tokens, loss {found['losses'][0]:.4f}")
        return found

    def step(self) -> None:
        contenders = {"ours": self.our_steps, "GKDTrainer": self.their_steps}
        seconds = take_turns(contenders, self.given.rounds, None)
        if contenders.keys() == seconds.keys():
            print(f"A GKDTrainer step takes {seconds['GKDTrainer'] / seconds['ours']:.2f}× ours")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--teacher", default="hf://HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--student", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=("auto", "bf16", "fp32"), default="auto")
    parser.add_argument("--only", choices=("decoding", "step"))
    for name, default in (("tokens", 64), ("steps", 3), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given, Path(scratch))
        print(f"{bench.job.layout.accelerator}, {bench.precision}, {len(PROMPTS)} prompts, {given.rounds} rounds")
        if given.only != "step":
            bench.decoding()
        if given.only != "decoding":
            bench.step()


if __name__ == "__main__":
    main()
