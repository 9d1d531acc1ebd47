"""Where each step's sequences come from, and their preparation ahead of the step."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from nemo_distill.data.sequences import Sequence
from nemo_distill.plan.job import Job

Loaded = TypeVar("Loaded")


class BatchSource(Protocol):
    def sequences(self, step: int) -> list[Sequence]:
        """The global batch of a step, counted from 1. The same on every rank, and after a resume."""


class CorpusSource:
    def __init__(self, job: Job) -> None:
        self._job = job

    def sequences(self, step: int) -> list[Sequence]:
        """A run of `epochs` ends with a short batch."""
        corpus, train = self._job.corpus, self._job.recipe.train
        end = step * train.global_batch_size - self._job.shortfall
        last = min(end, corpus.sequences_in(train.epochs)) if train.epochs else end
        return corpus.in_training_order(self._job.recipe.seed, end - train.global_batch_size, last)


def prefetched(load: Callable[[int], Loaded], steps: range) -> Iterator[Loaded]:
    """`load(step)` for each step. A thread loads the next while one is in use."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        for step in steps:
            if step == steps[0]:
                ahead = thread.submit(load, step)
            loaded = ahead.result()
            if step + 1 in steps:
                ahead = thread.submit(load, step + 1)
            yield loaded
