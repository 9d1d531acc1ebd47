"""Where each step's sequences come from, and their preparation ahead of the step."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import TypeVar

import numpy as np

from nemo_distill.data.batches import MicroBatch
from nemo_distill.data.sequences import Answered, Sequence
from nemo_distill.generation.batch import Request, draw_key
from nemo_distill.generation.sampler import Sampler
from nemo_distill.plan.job import Job
from nemo_distill.training.runner import ModelRunner

Loaded = TypeVar("Loaded")


class CorpusSource:
    """Its global batches are the same on every rank, in every layout, and after a resume."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def sequences(self, step: int) -> list[Sequence]:
        """The global batch of a step, counted from 1."""
        rows = self._rows(step)
        return self._job.corpus.in_training_order(self._job.recipe.seed, rows.start, rows.stop)

    def annotate(self, batches: list[MicroBatch]) -> None:
        """Add what the loss must know of where targets came from."""

    @property
    def metrics(self) -> dict[str, float]:
        """Of the last global batch."""
        return {}

    def _rows(self, step: int) -> range:
        """Its places in the order of training. A run of `epochs` ends with a short batch."""
        train, copies = self._job.recipe.train, self._job.recipe.copies
        end = (step * train.global_batch_size - self._job.shortfall) // copies
        last = min(end, self._job.corpus.sequences_in(train.epochs)) if train.epochs else end
        return range(end - train.global_batch_size // copies, last)


class OnPolicySource(CorpusSource):
    """The student answers some of a batch's prompts, with the weights that it has. So `sequences` is collective."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner.job)
        self._runner, self._answers = runner, list[list[int]]()

    def _is_students(self, number: int, row: Sequence) -> bool:
        share = Fraction(str(self._job.recipe.train.on_policy))
        is_due = math.floor((number + 1) * share) > math.floor(number * share) or len(row.column("unanswered")) > 0
        return is_due and 0 < len(row.column("prompt")) < self._job.recipe.data.seq_length

    def sequences(self, step: int) -> list[Sequence]:
        job, recipe = self._job, self._job.recipe
        rows = zip(self._rows(step), super().sequences(step), strict=True)
        places = [(row, self._is_students(number, row)) for number, row in rows for _ in range(recipe.copies)]
        requests = {}
        for place, (row, is_students) in enumerate(places):
            if is_students:
                job.require_readable(row)
                prompt = tuple(row.column("prompt").tolist())
                requests[place] = Request(prompt, job.answer_limit(len(prompt)), draw_key(recipe.seed, step, place))
        sampler = Sampler(recipe.sampling.temperature, recipe.sampling.top_p)
        self._answers = self._runner.answers(list(requests.values()), sampler)
        written = dict(zip(requests, self._answers, strict=True))
        return [Answered(row, written[place], place) if own else row for place, (row, own) in enumerate(places)]

    def annotate(self, batches: list[MicroBatch]) -> None:
        for batch in batches:
            batch.attach(lambda one: {"is_data": np.full(one.target_count, not isinstance(one, Answered), np.float32)})

    @property
    def metrics(self) -> dict[str, float]:
        if not (answers := self._answers):
            return {}
        cut = sum(answer[-1] not in self._job.asking.ends for answer in answers)
        return {"answer_tokens": sum(map(len, answers)) / len(answers), "truncated": cut / len(answers)}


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
