"""A pass over the validation split, in which each target token counts once."""

from collections.abc import Callable
from typing import Any

from nemo_distill.launch import rank_io
from nemo_distill.launch.messages import Progress
from nemo_distill.models.distiller import Outputs
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.objectives import build_objective
from nemo_distill.plan.job import Job
from nemo_distill.teachers import build_teacher
from nemo_distill.training.generation import continuations
from nemo_distill.training.runner import ModelRunner


def validate(runner: ModelRunner, gives_way: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
    """The metrics, or None if it `gives_way`, which is asked between batches, and alike on all ranks. Collective."""
    job, split, size = runner.job, runner.job.corpus.validation, runner.job.recipe.train.global_batch_size
    teacher, objective = build_teacher(job, "validation"), build_objective(job)
    metrics = runner.metric_sums(objective.eval_metrics)

    def score(batch: PackedBatch, outputs: Outputs) -> None:
        metrics.count_targets(batch.per_target["channels"])
        objective.evaluate(batch, outputs, teacher.targets(batch, outputs), metrics)

    for start in range(0, len(split), size):
        if start and gives_way():
            return None
        rank_io.report(Progress("Validating", start, len(split)))
        teacher.annotate(batches := runner.micro_batches(split.between(start, start + size)))
        runner.forward(batches, score)
    means = metrics.all_reduce()[0]
    return means | ({"kl_from": teacher.source} if "kl" in means and teacher.source else {})


def evaluate(
    job: Job, prompts: list[list[int]], length: int, ends: set[int]
) -> tuple[dict[str, Any] | None, dict[str, list[list[int]]]]:
    """A finished student's validation metrics, and both models' continuations of the prompts. Collective."""
    runner = ModelRunner.without_optimizer(job)
    return validate(runner), continuations(runner, prompts, length, ends)
