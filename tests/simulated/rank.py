"""The real trainer, as one rank on the simulated GPU. Only files are left out: no weights are read or written."""

import functools
import math
import os
from concurrent.futures import Executor, Future
from unittest import mock

import torch
from megatron.core.pipeline_parallel import schedules

from nemo_distill.generation.batch import DecodeBatch
from nemo_distill.launch import rank_io
from nemo_distill.models import checkpoint_files, weights
from nemo_distill.runs.folder import RunFolder
from nemo_distill.training import checkpoints, sources, train
from nemo_distill.training.checkpoints import Checkpointer
from nemo_distill.training.peak import PeakMemory
from tests.simulated import faults
from tests.simulated.device import become_gpu_rank


def _in_phase(watch, owner, name, phase):
    """While the function runs, its log is `phase`."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def call(*arguments, **options):
        before = watch.phase
        if phase.startswith("/") and not before.startswith("step"):
            return function(*arguments, **options)
        watch.phase = before + phase if phase.startswith("/") else phase
        try:
            return function(*arguments, **options)
        finally:
            watch.phase = before

    setattr(owner, name, call)


class _AtOnce(Executor):
    """The watch sees one thread, so that one does the others' work."""

    def __init__(self, *_):
        pass

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def _leave_files_out(watch):
    def read_into(blocks, _checkpoint):
        for block in blocks:
            watch.log.calls["bytes read"] += block.data.nbytes
            watch.log.calls["bytes read into main memory"] += block.data.nbytes * block.data.is_cpu

    def write_blocks(_folder, _number, blocks):
        watch.logs["save"].calls["bytes written"] += sum(block.data.nbytes for block in blocks)
        return []

    weights.read_into, checkpoint_files.write_blocks = read_into, write_blocks
    for owner, name in (
        (checkpoint_files, "write_index"),
        (RunFolder, "commit_checkpoint"),
        (rank_io, "report"),
        (PeakMemory, "of_fullest_rank"),
    ):
        mock.patch.object(owner, name).start()


def simulate(job, rank, done, steps, fault):
    """Gives the logs by phase: "start", "resume", "validation", "save", "step N" and "step N/micro-batches".

    An on-policy step also has "step N/sampling" and, for the decode steps in that, "step N/sampling/token".

    `fault` names a function that spoils the trainer first.
    """
    layout = job.layout
    places = {"RANK": rank, "WORLD_SIZE": layout.ranks, "LOCAL_RANK": rank % layout.devices}
    places |= {"GROUP_RANK": rank // layout.devices, "LOCAL_WORLD_SIZE": layout.devices}
    os.environ.update({name: str(value) for name, value in places.items()})
    watch = become_gpu_rank()
    _leave_files_out(watch)
    sources.ThreadPoolExecutor = checkpoints.ThreadPoolExecutor = _AtOnce
    if fault:
        getattr(faults, fault)()
    for name in ("forward_step", "backward_step"):
        _in_phase(watch, schedules, name, "/micro-batches")
    DecodeBatch.step = watch.recording()(DecodeBatch.step)
    for owner, name, phase in (
        (sources.OnPolicySource, "sequences", "/sampling"),
        (DecodeBatch, "step", "/token"),
        (train.TrainLoop, "_validate", "validation"),
        (Checkpointer, "save", "save"),
        (Checkpointer, "commit", "save"),
        (Checkpointer, "restore", "resume"),
    ):
        _in_phase(watch, owner, name, phase)
    start_step = train.TrainLoop.on_train_batch_start

    def on_train_batch_start(self, *arguments):
        watch.phase = f"step {self.step + 1}"
        start_step(self, *arguments)

    train.TrainLoop.on_train_batch_start = on_train_batch_start
    train.TrainLoop.on_train_end = lambda *_: setattr(watch, "phase", "end")
    RunFolder.of(job.recipe).path.mkdir(parents=True, exist_ok=True)
    with watch, torch.autograd.set_multithreading_enabled(False):
        train.train(job, done, steps, math.inf)
    return {phase: vars(log) for phase, log in watch.logs.items()}
