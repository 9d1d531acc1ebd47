"""Runs one model alone, and has it answer the prompts of the training rows, for `generate`."""

import itertools

import torch

from nemo_distill.data.store import Rows
from nemo_distill.errors import BadInput, Stopped
from nemo_distill.generation.batch import Request, draw_key
from nemo_distill.generation.sampler import Sampler
from nemo_distill.launch import rank_io
from nemo_distill.launch.clock import Clock
from nemo_distill.launch.messages import Progress
from nemo_distill.plan.job import Job
from nemo_distill.runs.answers import AnswerFolder
from nemo_distill.training.runner import ModelRunner


def _requests(job: Job, rows: Rows, row: int, number: int, with_context: bool) -> list[Request]:
    """`number` is the row's place among those of all sources."""
    own = rows.column("prompt", row)
    prompt = seen if with_context and len(seen := rows.column("teacher_prompt", row)) else own
    if not (len(own) and (limit := job.answer_limit(len(own), len(prompt) - len(own)))):
        return []
    if prompt.max() >= job.vocab_size:
        raise BadInput(f"{rows.origin(row)}: a text model lacks its image token; set data.special_tokens: text")
    tokens, samples = tuple(prompt.tolist()), range(job.recipe.sampling.samples)
    return [Request(tokens, limit, draw_key(job.recipe.seed, number, sample)) for sample in samples]


def generate(job: Job, folder: AnswerFolder, done: int, with_context: bool, deadline: float) -> None:
    """Answer the rows from `done` on. Collective. Raises `Stopped` at a signal or the deadline."""
    runner, clock, sampling = ModelRunner.without_optimizer(job), Clock(deadline), job.recipe.sampling
    stores = [source.rows for source in job.corpus.train.sources]
    places = itertools.islice(enumerate((rows, row) for rows in stores for row in range(len(rows))), done, None)
    total, sampler = sum(map(len, stores)), Sampler(sampling.temperature, sampling.top_p)
    # One batch on each replica, which is the most that a kill can lose.
    size = max(1, sampling.batch_size * job.layout.data * job.layout.context // sampling.samples)
    while these := list(itertools.islice(places, size)):
        rank_io.report(Progress("Answering prompts", done, total))
        with clock.timing("round"):
            asked = [_requests(job, rows, row, number, with_context) for number, (rows, row) in these]
            written = iter(runner.answers(list(itertools.chain(*asked)), sampler))
            if torch.distributed.get_rank() == 0:
                folder.write(done, [[next(written) for _ in requests] for requests in asked])
        done += len(these)
        if any(runner.any_rank(clock.must_stop())) and done < total:
            raise Stopped(f"Stopped with {done:,} of {total:,} rows answered. The same command continues.")
