"""A whole training step, side by side: ours, NeMo's `llm.distill`, a plain `transformers` loop, and cached targets.

    python scripts/bench/step.py [--length N] [--batch N] [--steps 3] [--rounds 3]
    python scripts/bench/step.py --chat [FILE]

On a CPU, SmolLM2-360M teaches SmolLM2-135M. On a GPU, a random Llama of 8B teaches one of 1B, which needs 80 GB and no
network. --teacher and --student take others. The contenders take turns, so that a machine whose speed drifts favours
none, and each one's best step counts.

With --chat the rows are short questions and answers, and both trainers are tried with several ways of batching them.
FILE has JSON lines with `question` and `answer`, as GSM8K's does; without it, the rows are random ones of such lengths.
"""

import argparse
import contextlib
import functools
import io
import itertools
import json
import math
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemo_distill import Recipe, RunFailed, distill
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.hf.reading import read_architecture
from nemo_distill.hub import local_folder
from nemo_distill.launch.hardware import gpus
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.placement import accelerator_for, precision_for
from nemo_distill.runs.folder import RunFolder
from nemo_distill.specs.layout import Layout
from nemo_distill.storage import remove_folder
from nemo_distill.workflows.cache import fill_cache

_LLAMA3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
RANDOM = {
    "random-8b": _LLAMA3 | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "random-1b": _LLAMA3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
}
DEFAULTS = {
    "cpu": ("hf://HuggingFaceTB/SmolLM2-360M", "hf://HuggingFaceTB/SmolLM2-135M", 1024, 1, 16, (1, 2, 4, 8)),
    "gpu": ("random-8b", "random-1b", 4096, 4, 64, (8, 16, 32)),
}
"""The teacher, the student, a text's length, texts and chats in a step, and the chats in a micro-batch to try."""
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16

Row = tuple[list[int], int]
"""Token ids, and how many of them are the prompt."""


def chat_rows(file: str, count: int, student: Path) -> list[Row]:
    if not file:
        draw = random.Random(0)
        sizes = [(round(draw.lognormvariate(4.2, 0.3)), round(draw.lognormvariate(4.7, 0.45))) for _ in range(count)]
        return [([draw.randrange(20, 40_000) for _ in range(prompt + answer)], prompt) for prompt, answer in sizes]
    encode = Tokenizer(student).pretrained.encode
    with open(file) as lines:
        pairs = [json.loads(line) for line in itertools.islice(lines, count)]
    prompts = [encode(f"<|im_start|>user\n{pair['question']}<|im_end|>\n<|im_start|>assistant\n") for pair in pairs]
    return [(ids + encode(f"{pair['answer']}<|im_end|>"), len(ids)) for ids, pair in zip(prompts, pairs, strict=True)]


def ours(recipe: Recipe, tokens: int) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()):
        if recipe.teacher and recipe.teacher.cache:
            fill_cache(recipe)
        folder = RunFolder(distill(recipe))
    rows, peak = folder.metrics.rows("train"), folder.record().peak_memory
    remove_folder(folder.path)
    return {"seconds": [tokens / row["tokens_per_second"] for row in rows], "peak_memory": peak}


def forward_flops(folder: Path, rows: list[Row]) -> float:
    """Of the matrix products and causal attention; the output layer works on targets alone."""
    arch = read_architecture(folder, "model")
    attended = arch.num_attention_heads * arch.head_size
    layer = sum(2 * len(ids) * (arch.layer_parameters + len(ids) * attended) for ids, _ in rows)
    return arch.num_layers * layer + sum(2 * (len(ids) - prompt) * arch.embedding_parameters for ids, prompt in rows)


def take_turns(contenders: dict[str, Callable[[], Any]], rounds: int, tokens: int | None) -> dict[str, float]:
    """Prints, and gives, each one's best step."""
    seconds: dict[str, float] = {}
    peaks = {}
    for _, name in itertools.product(range(rounds), contenders):
        try:
            found = contenders[name]()
        except RunFailed as error:  # A peer may run out of memory.
            print(f"{name} is not measured: {error}", flush=True)
            continue
        seconds[name], peaks[name] = min([*found["seconds"][1:], seconds.get(name, math.inf)]), found["peak_memory"]
        print(f"{name}: steps of {', '.join(f'{step:.2f}' for step in found['seconds'])} s", flush=True)
    print(f"\n{'':<28}{'seconds':>9}{'tokens/s' if tokens else '':>10}{'peak MiB':>10}")
    for name, step in seconds.items():
        print(f"{name:<28}{step:>9.2f}{round(tokens / step) if tokens else '':>10}{peaks[name] / 2**20:>10.0f}")
    return seconds


def arguments() -> argparse.Namespace:
    teacher, student, length, texts, chats, micro = DEFAULTS["gpu" if gpus().count else "cpu"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--teacher", default=teacher, help=f"A folder, an hf:// name, or one of {', '.join(RANDOM)}.")
    parser.add_argument("--student", default=student)
    parser.add_argument("--chat", nargs="?", const="", metavar="FILE")
    parser.add_argument("--micro", nargs="+", type=int, default=micro, help="With --chat: rows in a micro-batch.")
    parser.add_argument("--precision", choices=("auto", "bf16", "fp32"), default="auto")
    for name, default in (("length", length), ("batch", None), ("steps", 3), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", nargs="*", default=[""], help="Measure the rows whose names start so.")
    given = parser.parse_args()
    given.batch = given.batch or (texts if given.chat is None else chats)
    return given


def compare(given: argparse.Namespace, work: Path) -> None:
    launcher = Launcher(work / "logs")
    for name in RANDOM.keys() & {given.student, given.teacher}:
        launcher.run_single_process("peers:save_random", RANDOM[name], work / name)
    student, teacher = (
        work / name if name in RANDOM else local_folder(name, "model", weights=True)
        for name in (given.student, given.teacher)
    )
    draw = random.Random(0)
    texts = [([draw.randrange(20, 40_000) for _ in range(given.length)], 1) for _ in range(given.batch)]
    rows = texts if given.chat is None else chat_rows(given.chat, given.batch, student)  # Every step has them all.
    for name, part in (("train", rows), ("validation", [(rows[0][0][:64], 1)])):
        lines = (json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}) for ids, prompt in part)
        (work / f"{name}.jsonl").write_text("\n".join(lines))
    # NeMo is given one more id: it takes the last as a label alone, where we run the layers on it too.
    ids, prompts = [[*ids, 0] for ids, _ in rows] * given.steps, [prompt for _, prompt in rows] * given.steps
    tokens = sum(len(row) for row, _ in rows)

    def recipe(micro: int = 1, **sections: Any) -> Recipe:
        files = {name: str(work / f"{name}.jsonl") for name in ("train", "validation")}
        train = {"global_batch_size": given.batch, "micro_batch_size": micro, "precision": given.precision}
        common = {
            "output_dir": str(work / "run"),
            "student": {"weights": str(student)},
            "teacher": {"weights": str(teacher)},
            "data": files | {"seq_length": max(len(row) for row, _ in rows), "pack": False},
            "train": train | dict.fromkeys(("steps", "eval_every", "save_every"), given.steps),
            "parallel": {"devices": 1},
        }
        return Recipe.model_validate(common | sections)

    def trainer(micro: int = 1, **sections: Any) -> Callable[[], Any]:
        return lambda: ours(recipe(micro, **sections), tokens)

    def cached(mode: str) -> Callable[[], Any]:
        return trainer(teacher={"weights": str(teacher), "cache": {"path": str(work / mode), "mode": mode}})

    precision = precision_for(recipe(), accelerator := accelerator_for(recipe()))

    def peer(function: str, *arguments: object) -> Any:
        return launcher.on_ranks(f"peers:{function}", arguments, Layout(accelerator), print, precision=precision)

    def nemo(micro: int = 1, packed: bool = False) -> Any:
        for source, name in ((student, "student"), (teacher, "teacher")):
            if not (work / name).exists():
                launcher.run_single_process("peers:as_nemo", source, work / name, precision)
        models = (work / "student", work / "teacher")
        return peer("nemo_distill", *models, ids, given.batch, precision, None, True, prompts, micro, packed)

    contenders = {
        "live": trainer(),
        "llm.distill": nemo,
        "transformers": lambda: peer("plain_loop", student, teacher, ids, given.batch, precision),
        "fine-tuning": trainer(teacher=None, loss={"lm": {"weight": 1}}),
        "top_k": cached("top_k"),
        "sample": cached("sample"),
    }
    if given.chat is not None:
        contenders = {}
        for micro in given.micro:
            contenders[f"live, {micro} rows"] = trainer(micro)
            for kind in ("padded", "packed")[: 1 + (micro > 1)]:
                contenders[f"llm.distill, {micro} {kind}"] = functools.partial(nemo, micro, kind == "packed")
    print(
        f"{accelerator}, {precision}, {given.batch} rows of {tokens:,} tokens in all; the best of {given.rounds} rounds"
    )
    chosen = {name: contender for name, contender in contenders.items() if name.startswith(tuple(given.only))}
    seconds = take_turns(chosen, given.rounds, tokens)
    best = {name.partition(",")[0]: step for name, step in sorted(seconds.items(), key=lambda item: -item[1])}
    for slower, faster in (
        ("llm.distill", "live"),
        ("transformers", "live"),
        ("top_k", "fine-tuning"),
        ("sample", "fine-tuning"),
    ):
        if {slower, faster} <= best.keys():
            print(f"A {slower} step takes {best[slower] / best[faster]:.2f}× a {faster} step")
    if "live" in best:
        rate = (3 * forward_flops(student, rows) + forward_flops(teacher, rows)) / best["live"]
        name = peer("gpu_name") if accelerator == "gpu" and precision == "bf16" else ""
        peak = next((flops for model, flops in PEAK_FLOPS.items() if model in name), None)
        print(
            f"A live step does {rate / 1e12:.2f} TFLOP/s" + (f", {rate / peak:.0%} of an {name}'s peak" if peak else "")
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments(), Path(scratch))
