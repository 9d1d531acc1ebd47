"""What `test_checkpoints.py` has ranks run."""

import math
import os
import pkgutil
import signal
import threading

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_distill.models import checkpoint_files
from nemo_distill.objectives.language_model import LanguageModel
from nemo_distill.runs.folder import RunFolder
from nemo_distill.training import train

_PATIENCE = 60  # seconds; only a test that fails comes near it


def are_callable(names):
    return all(callable(pkgutil.resolve_name(name)) for name in names)


def check_boxes():
    @settings(derandomize=True, deadline=None, database=None, max_examples=300)
    @given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 125), st.integers(0, 125))
    def check(shape, start, end):
        numbers, end = torch.arange(math.prod(shape)).view(shape), min(end, math.prod(shape))
        boxes = list(checkpoint_files.boxes(tuple(shape), start, end))
        parts = [numbers[tuple(slice(at, at + n) for at, n in zip(*box, strict=True))] for box in boxes]
        assert [number for part in parts for number in part.flatten().tolist()] == list(range(start, end))
        assert len(boxes) < 2 * len(shape)

    check()
    return True


def _before_the_end_of_a_step(action):
    end = train.TrainLoop.on_train_batch_end
    train.TrainLoop.on_train_batch_end = lambda self, *rest: (action(self.step), end(self, *rest))


def train_with_a_slow_disk(job, *rest):
    """The second rank cannot write step 1 until step 2 has changed the weights."""
    may_write, write = threading.Event(), checkpoint_files.write_blocks

    def write_late(folder, number, blocks):
        assert number == 0 or may_write.wait(_PATIENCE)
        return write(folder, number, blocks)

    def after_the_update(step):
        if step == 2 and torch.distributed.get_rank() == 1:
            assert not RunFolder.of(job.recipe).checkpoint_steps()
            may_write.set()

    checkpoint_files.write_blocks = write_late
    _before_the_end_of_a_step(after_the_update)
    return train.train(job, *rest)


def train_without_copies(job, *rest):
    def earlier_steps_are_saved(step):
        assert RunFolder.of(job.recipe).checkpoint_steps() == list(range(1, step))

    _before_the_end_of_a_step(earlier_steps_are_saved)
    return train.train(job, *rest)


def train_waiting_for_the_next_batches(job, done, steps, deadline):
    made, prepare = {step: threading.Event() for step in range(1, steps + 1)}, train.TrainLoop.load_step

    def prepared(self, step):
        batches = prepare(self, step)
        made[step].set()
        return batches

    def next_are_made(step):
        assert step == steps or made[step + 1].wait(_PATIENCE)

    train.TrainLoop.load_step = prepared
    _before_the_end_of_a_step(next_are_made)
    return train.train(job, done, steps, deadline)


def _in_the_validation_of_step_2(action):
    steps, score = [], LanguageModel.evaluate
    _before_the_end_of_a_step(steps.append)
    LanguageModel.evaluate = lambda *arguments: (steps[-1:] == [2] and action(), score(*arguments))[1]


def train_with_a_signal_in_validation(job, *rest):
    _in_the_validation_of_step_2(lambda: signal.raise_signal(signal.SIGTERM))
    return train.train(job, *rest)


def train_with_a_kill_in_validation(job, *rest):
    _in_the_validation_of_step_2(lambda: os.kill(os.getpid(), signal.SIGKILL))
    return train.train(job, *rest)
