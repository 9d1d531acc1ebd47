"""Runs micro-batches through a rank's models, by Megatron's pipeline schedule."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import nemo.lightning as nl
import torch
from lightning.pytorch.trainer.states import TrainerFn
from megatron.core import parallel_state
from nemo.lightning.megatron_parallel import MegatronLossReduction
from torch import Tensor

from nemo_distill.data.batches import MicroBatch
from nemo_distill.generation.batch import Request
from nemo_distill.generation.decoder import Decoder
from nemo_distill.generation.replica import Replica
from nemo_distill.generation.sampler import Sampler
from nemo_distill.launch.clock import Clock
from nemo_distill.models.distiller import STUDENT, Outputs
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.objectives.metrics import MetricSums
from nemo_distill.plan.job import Job
from nemo_distill.plan.memory import prefill_tokens
from nemo_distill.teachers.base import Teacher
from nemo_distill.training.provider import ModelProvider
from nemo_distill.training.rank import Rank
from nemo_distill.training.strategy import Module, Strategy, build_trainer

LossFn = Callable[[PackedBatch, Outputs], Tensor | None]
"""Called on the last pipeline stage for each micro-batch. Returns the summed loss, or None in forward-only passes."""


class _Reduction(MegatronLossReduction):
    """Hands Megatron a sum and a count. The gradients are divided by the global count, which makes the mean exact."""

    def __init__(self, loss_fn: LossFn) -> None:
        super().__init__()
        self._loss_fn = loss_fn

    def forward(self, batch: PackedBatch, outputs: Outputs) -> tuple[Tensor, Tensor, dict[str, Any]]:
        total = self._loss_fn(batch, outputs)
        count = batch.target_indices.new_full((), len(batch.target_indices), dtype=torch.int)
        return count.float() if total is None else total, count, {}

    def reduce(self, _: Any) -> Tensor:
        """NeMo wants a loss to log. Ours is in the metrics."""
        return torch.zeros(())


def _step_functions(loss_fn: LossFn, teacher: Teacher | None, batches: list[PackedBatch]) -> dict[str, Any]:
    """In a pipeline, a teacher that runs apart does so now: inside the schedule it would stall the other stages."""
    is_ahead = parallel_state.get_pipeline_model_parallel_world_size() > 1
    if teacher and is_ahead:
        teacher.run(batches)

    def forward_step(chunk: Module, batch: PackedBatch) -> Any:
        if teacher and not is_ahead:
            teacher.run([batch])
        return chunk.forward_step(batch, teacher is not None)

    return {"data_step": next, "forward_step": forward_step, "loss_reduction": _Reduction(loss_fn)}


class ModelRunner(Rank):
    """A rank's models and trainer. The methods that run or build the models are collective."""

    def __init__(self, job: Job, clock: Clock | None = None) -> None:
        self.job, self.provider = job, ModelProvider(job, (clock or Clock(math.inf)).is_out_of_time)
        self.teacher = self.provider.any_teacher
        self.module, self.trainer = Module(self.provider), build_trainer(self.provider)
        self.strategy: Strategy = self.trainer.strategy
        self._is_updated = job.learns

    @classmethod
    def without_optimizer(cls, job: Job) -> "ModelRunner":
        """With the models built and loaded, for a job that only runs them forward."""
        runner = cls(job)
        runner.trainer.state.fn, runner.module.trainer = TrainerFn.TESTING, runner.trainer
        runner.strategy.connect(runner.module)
        runner.strategy.setup_environment()
        runner.module.configure_model()
        runner.strategy.setup(runner.trainer)
        return runner

    def fit(self, train_step: Callable[[Any], Tensor], steps: Iterator[Any]) -> None:
        """Build and load the models, and have NeMo's trainer call `train_step` and the optimizer for each item."""
        self.strategy.train_step = train_step
        self.trainer.fit(self.module, train_dataloaders=steps)

    def metric_sums(self, names: list[str]) -> MetricSums:
        return MetricSums(names, self.job.corpus.channels, self.batcher().teachers, self.strategy.root_device)

    def forward_backward(self, batches: list[PackedBatch], loss_fn: LossFn, teacher: Teacher | None) -> Tensor:
        """Zero the gradients, accumulate those of all micro-batches, and average them over the ranks' targets."""
        self._is_updated, functions = True, _step_functions(loss_fn, teacher, batches)
        loss: Tensor = nl.MegatronStrategy.training_step(self.strategy, iter([(batches,)]), **functions)
        return loss

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The models with their current weights, in evaluation mode and without gradients."""
        model = self.strategy.megatron_parallel
        with torch.no_grad():
            if self._is_updated and self.strategy.ddp_config.overlap_param_gather:
                model.force_param_sync()  # After an update each data-parallel rank has only its share of the weights.
            self._is_updated = False
            model.eval()
            yield
            model.train()

    def forward(self, batches: list[MicroBatch], loss_fn: LossFn, teacher: Teacher | None = None) -> None:
        """Run micro-batches in evaluation mode, and give each one's outputs to `loss_fn`."""
        if teacher:
            teacher.annotate(batches)
        packed = [PackedBatch.of(batch, self.job.layout.sequence, self.strategy.root_device) for batch in batches]
        if teacher:
            teacher.confirm(packed)
        with self.evaluating():
            functions = _step_functions(loss_fn, teacher, packed)
            self.strategy.megatron_parallel.validation_step(iter([(packed,)]), **functions)

    def answers(
        self,
        requests: list[Request],
        sampler: Sampler,
        by: str = STUDENT,
        progress: Callable[[int], None] | None = None,
    ) -> list[list[int]]:
        """The new tokens that the job's student or teacher writes. All ranks give and get the same."""
        job, progress = self.job, progress or (lambda done: None)
        sizes = job.recipe.sampling.batch_size, prefill_tokens(job.recipe, job.layout)
        with self.evaluating():
            if by != STUDENT:
                return self.teacher.answers(requests, sampler, progress)
            replica = Replica(self.strategy.chunks, job.vocab_size, self.strategy.root_device)
            return Decoder(replica, job.asking.ends, *sizes).answers(requests, sampler, progress)
