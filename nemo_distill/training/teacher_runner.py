"""A rank that runs a job's teacher without the student, and so without NeMo's trainer: for `cache` and `generate`."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator

import torch
from megatron.core import parallel_state, tensor_parallel

from nemo_distill.data.batches import MicroBatch
from nemo_distill.generation.batch import Request
from nemo_distill.generation.sampler import Sampler
from nemo_distill.launch.clock import Clock
from nemo_distill.launch.rank import open_store
from nemo_distill.models.distiller import Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.plan.job import Job
from nemo_distill.portable.groups import make_groups
from nemo_distill.serving.connection import ServerError
from nemo_distill.teachers import build_teacher
from nemo_distill.training.provider import report_runs_on
from nemo_distill.training.rank import Rank

_IN_FLIGHT = 4  # micro-batches for each pipeline stage


@contextlib.contextmanager
def continuable(state: str) -> Iterator[None]:
    """If a server fails in the block, say what is kept."""
    try:
        yield
    except ServerError as error:
        raise type(error)(f"{error}. Stopped {state}. The same command continues.") from None


class TeacherRunner(Rank):
    """All its methods are collective, and so is making one."""

    def __init__(self, job: Job, clock: Clock) -> None:
        self.job, timeout, on_gpu = job, job.recipe.parallel.timeout_seconds, job.layout.accelerator == "gpu"
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=open_store(timeout),
            rank=int(os.environ["RANK"]),
            world_size=job.layout.ranks,
            timeout=datetime.timedelta(seconds=timeout),
        )
        make_groups(job.layout, timeout)
        tensor_parallel.model_parallel_cuda_manual_seed(1)  # Megatron's layers fork its generators, and draw nothing.
        report_runs_on(job)
        self.teacher = build_teacher(job, job.teacher, clock.is_out_of_time)
        self.teacher.load(self.device, [])

    @torch.no_grad()
    def forward(self, batches: list[MicroBatch], keep: Callable[[PackedBatch, Targets], None]) -> None:
        """On the last pipeline stage, `keep` gets what the teacher says of each micro-batch."""
        self.teacher.annotate(batches)
        packed = [PackedBatch.of(batch, self.job.layout.sequence, self.device) for batch in batches]
        self.teacher.confirm(packed)
        size = _IN_FLIGHT * stages if (stages := self.job.layout.pipeline) > 1 else 1
        for start in range(0, len(packed), size):
            self.teacher.run(these := packed[start : start + size])
            for batch in these if parallel_state.is_pipeline_last_stage() else ():
                targets = self.teacher.targets(batch, None)
                assert not isinstance(targets, list)
                keep(batch, targets)

    def answers(self, requests: list[Request], sampler: Sampler) -> list[list[int]]:
        return self.teacher.answers(requests, sampler, lambda done: None)
