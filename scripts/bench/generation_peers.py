"""What `generation.py` has one rank run: our decoder beside `generate`, and TRL's `GKDTrainer`."""

import functools
import itertools
import math
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from torch import Tensor

from nemo_distill.generation.batch import Request
from nemo_distill.generation.sampler import Sampler
from nemo_distill.plan.job import Job
from nemo_distill.training.peak import PeakMemory
from nemo_distill.training.runner import ModelRunner

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def _generate(model: Any, prompts: list[list[int]], limits: list[int]) -> list[list[int]]:
    """Greedy, padded on the left, and with a limit for each row in place of an end token."""
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    ends = width + torch.tensor(limits, device=model.device)
    whole = model.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        generation_config=transformers.GenerationConfig(max_new_tokens=max(limits), pad_token_id=0),
        stopping_criteria=[lambda so_far, _scores: so_far.shape[1] >= ends],
    )
    return [row[width : width + limit] for row, limit in zip(whole.tolist(), limits, strict=True)]


def decoding(
    job: Job, folder: Path, prompts: list[list[int]], cases: dict[str, list[int]], rounds: int
) -> dict[str, tuple[Any, ...]]:
    """For each case: our and their seconds, in all and for a step after the first token; and the rows that agree."""
    runner = ModelRunner.without_optimizer(job)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[job.recipe.train.precision])
    model.to(runner.strategy.root_device).generation_config.eos_token_id = None

    def ours(limits: list[int]) -> list[list[int]]:
        return runner.answers(
            [Request(tuple(ids), limit) for ids, limit in zip(prompts, limits, strict=True)], Sampler()
        )

    sides, timed = (ours, functools.partial(_generate, model, prompts)), {"first": [1] * len(prompts)} | cases
    best, answers = dict[tuple[str, int], float](), {}
    for _, name, side in itertools.product(range(rounds), timed, range(2)):
        started = time.perf_counter()
        answers[name, side] = sides[side](timed[name])
        best[name, side] = min(best.get((name, side), math.inf), time.perf_counter() - started)
    return {
        name: (
            *((best[name, side], (best[name, side] - best["first", side]) / (max(limits) - 1)) for side in range(2)),
            sum(map(list.__eq__, answers[name, 0], answers[name, 1])),
        )
        for name, limits in cases.items()
    }


class _Watch(transformers.TrainerCallback):
    """TRL writes its answers before a step begins, so a step lasts from one end to the next."""

    def __init__(self) -> None:
        self.ends, self.losses = [time.perf_counter()], list[float]()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.ends.append(time.perf_counter())
            self.losses.append(logs["loss"])


def gkd(
    student: Path, teacher: Path, chats: list[Any], steps: int, tokens: int, temperature: float, precision: str
) -> dict[str, Any]:
    """All rows in one batch, with reverse KL. Gradient checkpointing is off, as it would turn the KV cache off."""
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):  # Else accelerate takes this for a cluster.
        os.environ.pop(name, None)
    peak, counts = PeakMemory(), []

    class Counting(GKDTrainer):
        def compute_loss(self, model: Any, inputs: dict[str, Tensor], *arguments: Any, **options: Any) -> Any:
            counts.append(int((inputs["labels"] >= 0).sum()))
            return super().compute_loss(model, inputs, *arguments, **options)

    load = transformers.AutoModelForCausalLM.from_pretrained
    rows = [{"messages": [*chat, {"role": "assistant", "content": "."}]} for chat in chats]
    with tempfile.TemporaryDirectory() as scratch:
        config = GKDConfig(
            output_dir=scratch,
            lmbda=1.0,
            beta=1.0,
            temperature=temperature,
            max_new_tokens=tokens,
            per_device_train_batch_size=len(chats),
            max_steps=steps,
            learning_rate=1e-12,
            optim="adamw_torch_fused",
            gradient_checkpointing=False,
            bf16=precision == "bf16",
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        trainer = Counting(
            model=load(student, dtype=torch.float32),
            teacher_model=load(teacher, dtype=DTYPES[precision]),
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(student),
            callbacks=[watch := _Watch()],
        )
        trainer.train()
    seconds = [end - start for start, end in itertools.pairwise(watch.ends)]
    return {"seconds": seconds, "tokens": counts, "losses": watch.losses, "peak_memory": peak.so_far()}
