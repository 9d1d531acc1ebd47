"""What these tests have ranks run."""

import json
import os
import pkgutil
import signal
from pathlib import Path

import torch

from nemo_distill.data.sequences import Answered
from nemo_distill.generation import batch
from nemo_distill.generation.batch import Request
from nemo_distill.generation.replica import Replica
from nemo_distill.generation.sampler import Sampler
from nemo_distill.runs.answers import AnswerFolder
from nemo_distill.training.runner import ModelRunner
from nemo_distill.training.sources import OnPolicySource


def decode(job, cases):
    """For each case of (requests, sampler's settings, steps between looks): the answers, and each pass's tokens."""
    runner, passes, forward = ModelRunner.without_optimizer(job), [], Replica.forward
    Replica.forward = lambda self, tokens, *rest: (passes.append(len(tokens)), forward(self, tokens, *rest))[1]
    found = []
    for requests, settings, between in cases:
        batch.steps_between_looks = lambda _device, between=between: between
        found.append((runner.answers([Request(*request) for request in requests], Sampler(*settings)), [*passes]))
        passes.clear()
    return found


def recording_batches(function, job, *rest):
    """Leaves each global batch in the run folder, as rows of ids that say whose answer they hold."""
    sequences = OnPolicySource.sequences

    def recorded(self, step):
        made, rows = sequences(self, step), []
        for sequence in made:
            (segment,), is_own = sequence.segments, isinstance(sequence, Answered)
            ids, labels = segment.tokens.tolist(), [-100, *segment.labels.tolist()]
            rows.append({"input_ids": ids + labels[-1:] * is_own, "labels": labels[: len(ids) + is_own], "own": is_own})
        if torch.distributed.get_rank() == 0:
            Path(job.recipe.output_dir, f"batch-{step}.json").write_text(json.dumps(rows))
        return made

    OnPolicySource.sequences = recorded
    return pkgutil.resolve_name(function)(job, *rest)


def killed_at_the_second_write(function, *arguments):
    write = AnswerFolder.write
    AnswerFolder.write = lambda self, start, rows: (
        os.kill(os.getpid(), signal.SIGKILL) if start else write(self, 0, rows)
    )
    return pkgutil.resolve_name(function)(*arguments)
