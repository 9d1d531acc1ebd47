"""A pass over the validation split, in which each target token counts once."""

from collections.abc import Callable
from typing import Any

from nemo_distill.data.questions import Question, spread
from nemo_distill.data.sequences import Answered, Sequence
from nemo_distill.generation.batch import Request
from nemo_distill.launch import rank_io
from nemo_distill.launch.messages import Progress
from nemo_distill.models.distiller import Outputs
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.objectives import build_objective
from nemo_distill.plan.job import Job
from nemo_distill.training.answers import GreedyAnswers
from nemo_distill.training.runner import ModelRunner


def _sequences(job: Job, answers: GreedyAnswers) -> list[Sequence]:
    """Rows that are prompts alone get the student's answers; at most `eval.rows` of them take part."""
    split = job.corpus.validation
    rows = split.between(0, len(split))
    if not split.rows_with("unanswered"):
        return rows
    alone = spread([row for row in rows if len(row.column("unanswered"))], job.recipe.eval.rows)
    for row in alone:
        job.require_readable(row)
    prompts = [tuple(row.column("prompt").tolist()) for row in alone]
    written = answers.to([Request(prompt, job.answer_limit(len(prompt))) for prompt in prompts])
    own = [Answered(row, answer, row.number) for row, answer in zip(alone, written, strict=True)]
    return [*(row for row in rows if not len(row.column("unanswered"))), *own]


def validate(
    runner: ModelRunner, answers: GreedyAnswers, gives_way: Callable[[], bool] = lambda: False
) -> dict[str, Any] | None:
    """The metrics, or None if it `gives_way`, which is asked between batches, and alike on all ranks. Collective."""
    job, size = runner.job, runner.job.recipe.train.global_batch_size
    answers.forget_students()
    split = _sequences(job, answers)
    teacher, objective = runner.teacher.of_split("validation"), build_objective(job)
    metrics = runner.metric_sums(objective.eval_metrics)

    def score(batch: PackedBatch, outputs: Outputs) -> None:
        objective.score(batch, outputs, teacher.targets(batch, outputs), metrics)

    for start in range(0, len(split), size):
        if start and gives_way():
            return None
        rank_io.report(Progress("Validating", start, len(split)))
        runner.forward(runner.micro_batches(split[start : start + size]), score, teacher)
    means = metrics.all_reduce()[0]
    means |= {"answers_from": "student"} if isinstance(split[-1], Answered) else {}
    return teacher.with_sources(means, "kl", "kl_from")


def evaluate(job: Job, shown: list[Question], length: int | None) -> tuple[dict[str, Any], dict[str, list[list[int]]]]:
    """A finished student's validation metrics and scores, and the models' answers to the `shown` prompts. Collective.

    Those have `length` new tokens at most, or else as many as a scored answer.
    """
    runner = ModelRunner.without_optimizer(job)
    metrics = validate(runner, answers := GreedyAnswers(runner)) or {}
    if job.recipe.eval.score:
        metrics |= answers.report(scores=True)[0]
    return metrics, {owner: answers.to_questions(shown, owner, length) for owner in answers.owners}
