"""Runs one model alone, and has it answer the prompts of the training rows, for `generate`."""

import itertools

import torch

from nemo_distill.data.sequences import PackedRows
from nemo_distill.errors import BadInput, Stopped
from nemo_distill.generation.batch import Request, draw_key
from nemo_distill.generation.sampler import Sampler
from nemo_distill.launch import rank_io
from nemo_distill.launch.clock import Clock
from nemo_distill.launch.messages import Progress
from nemo_distill.plan.job import Job
from nemo_distill.runs.answers import AnswerFolder
from nemo_distill.training.runner import ModelRunner
from nemo_distill.training.teacher_runner import TeacherRunner, continuable


def _requests(job: Job, source: PackedRows, row: int, number: int) -> list[Request]:
    """`number` is the row's place among those of all sources. Only a teacher is shown a row's context."""
    rows = source.rows
    own = rows.column("prompt", row)
    prompt = seen if not job.with_student and len(seen := rows.column("teacher_prompt", row)) else own
    if not (len(own) and (limit := job.answer_limit(len(own), len(prompt) - len(own)))):
        return []
    if prompt.max() >= job.vocab_size:
        raise BadInput(f"{rows.origin(row)}: a text model lacks its image token; set data.special_tokens: text")
    tokens, samples = tuple(prompt.tolist()), range(job.recipe.sampling.samples)
    return [
        Request(tokens, limit, draw_key(job.recipe.seed, number, sample), source.teacher_of(row)) for sample in samples
    ]


def generate(job: Job, folder: AnswerFolder, done: int, deadline: float) -> None:
    """Answer the rows from `done` on. Collective. Raises `Stopped` at a signal or the deadline."""
    clock, sampling, sources = Clock(deadline), job.recipe.sampling, job.corpus.train.sources
    runner = ModelRunner.without_optimizer(job) if job.with_student else TeacherRunner(job, clock)
    places = itertools.islice(enumerate((one, row) for one in sources for row in range(len(one.rows))), done, None)
    total, sampler = sum(len(source.rows) for source in sources), Sampler(sampling.temperature, sampling.top_p)
    # One batch on each replica, which is the most that a kill can lose.
    sizes = [sampling.batch_size * job.layout.data * job.layout.context]
    # A server is kept busy while a round waits for its longest answers.
    sizes += [
        4 * teacher.section.requests_at_once * job.layout.ranks for teacher in job.teacher.live if teacher.is_served
    ]
    size = max(1, max(sizes) // sampling.samples)
    while these := list(itertools.islice(places, size)):
        rank_io.report(Progress("Answering prompts", done, total))
        with clock.timing("round"), continuable(f"with {done:,} of {total:,} rows answered"):
            asked = [_requests(job, source, row, number) for number, (source, row) in these]
            written = iter(runner.answers(list(itertools.chain(*asked)), sampler))
            if torch.distributed.get_rank() == 0:
                folder.write(done, [[next(written) for _ in requests] for requests in asked])
        done += len(these)
        if any(runner.any_rank(clock.must_stop())) and done < total:
            raise Stopped(f"Stopped with {done:,} of {total:,} rows answered. The same command continues.")
