"""A pass over the validation split, in which each target token counts once."""

from collections.abc import Callable
from typing import Any

from nemo_distill.launch import channel
from nemo_distill.launch.messages import Progress
from nemo_distill.plan.job import Job
from nemo_distill.training.assembly import Rank
from nemo_distill.training.feed import Feed
from nemo_distill.training.figures import ValidationFigures
from nemo_distill.training.generation import continuations


def validate(rank: Rank, gives_way: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
    """None if it `gives_way`, which all ranks are asked between two batches, and must answer alike."""
    job = rank.job
    figures = ValidationFigures(job, rank.strategy.root_device)
    feed, split = Feed(job, "validation"), job.corpus.validation
    for start in range(0, len(split), feed.batch_size):
        if start and gives_way():
            return None
        channel.report(Progress("Validating", start, len(split)))
        rank.forward(feed.forward_batches(split.between(start, start + feed.batch_size)), figures)
    means = figures.tally.means()
    if "kl" in means and job.targets_from != "teacher":
        means["kl_from"] = "rows" if job.targets_from == "rows" else "top_k"
    return means


def evaluate(
    job: Job, prompts: list[list[int]], length: int, ends: set[int]
) -> tuple[dict[str, Any] | None, dict[str, list[list[int]]]]:
    """A finished student's validation figures, and both models' continuations of the prompts."""
    rank = Rank(job).start_without_optimizer()
    return validate(rank), continuations(rank, Feed(job, "validation").batcher, prompts, length, ends)
