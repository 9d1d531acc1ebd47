"""Runs micro-batches through a rank's models, by Megatron's pipeline schedule."""

import contextlib
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listing
from typing import Any

import nemo.lightning as nl
import torch
from lightning.pytorch.trainer.states import TrainerFn
from megatron.core import parallel_state
from nemo.lightning.megatron_parallel import MegatronLossReduction
from torch import Tensor

from nemo_distill.arithmetic import ceil_div
from nemo_distill.data.batches import Batcher, MicroBatch
from nemo_distill.data.sequences import Sequence
from nemo_distill.generation.batch import Request
from nemo_distill.generation.decoder import Decoder
from nemo_distill.generation.replica import Replica
from nemo_distill.generation.sampler import Sampler
from nemo_distill.models.distiller import STUDENT, Outputs
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.objectives.metrics import MetricSums
from nemo_distill.plan.job import Job
from nemo_distill.plan.memory import prefill_tokens
from nemo_distill.training.provider import ModelProvider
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


def _step_functions(loss_fn: LossFn, with_teacher: bool) -> dict[str, Any]:
    forward_step = lambda chunk, batch: chunk.forward_step(batch, with_teacher)  # noqa: E731
    return {"data_step": next, "forward_step": forward_step, "loss_reduction": _Reduction(loss_fn)}


class ModelRunner:
    """A rank's models and trainer. The methods that run or build the models are collective."""

    def __init__(self, job: Job) -> None:
        self.job, self.provider = job, ModelProvider(job)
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

    def batcher(self, average: str = "token") -> Batcher:
        recipe, layout = self.job.recipe, self.job.layout
        return Batcher(
            micro_batch_size=recipe.train.micro_batch_size,
            dp_rank=parallel_state.get_data_parallel_rank(),
            dp_size=layout.data,
            length_multiple=layout.length_multiple,
            isolate_documents=recipe.data.isolate_documents,
            channels=self.job.corpus.channels,
            average=average,
            ranks_in_step=layout.expert > 1,
        )

    def micro_batches(self, sequences: Listing[Sequence | None], average: str = "token") -> list[MicroBatch]:
        """This data-parallel rank's share of a global batch, in as few micro-batches as suit the schedule."""
        layout = self.job.layout
        multiple = layout.pipeline if layout.virtual_pipeline else 1
        count = ceil_div(len(sequences), self.job.recipe.train.micro_batch_size * layout.data * multiple) * multiple
        batches = self.batcher(average).micro_batches(list(sequences), count)
        for sequence in (sequence for batch in batches for sequence in batch.sequences):
            self.job.require_readable(sequence)
        return batches

    def metric_sums(self, names: list[str]) -> MetricSums:
        return MetricSums(names, self.job.corpus.channels, self.strategy.root_device)

    def forward_backward(self, batches: list[PackedBatch], loss_fn: LossFn, with_teacher: bool) -> Tensor:
        """Zero the gradients, accumulate those of all micro-batches, and average them over the ranks' targets."""
        self._is_updated, functions = True, _step_functions(loss_fn, with_teacher)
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

    def forward(self, batches: list[MicroBatch], loss_fn: LossFn) -> None:
        """Run micro-batches in evaluation mode, and give each one's outputs to `loss_fn`."""
        packed = [PackedBatch.of(batch, self.job.layout.sequence, self.strategy.root_device) for batch in batches]
        with self.evaluating():
            functions = _step_functions(loss_fn, with_teacher=True)
            self.strategy.megatron_parallel.validation_step(iter([(packed,)]), **functions)

    def answers(
        self,
        requests: list[Request],
        sampler: Sampler,
        by: str = STUDENT,
        progress: Callable[[int], None] | None = None,
    ) -> list[list[int]]:
        """The new tokens that the job's student or teacher writes. All ranks give and get the same."""
        job, chunks = self.job, self.strategy.chunks
        models = chunks if by == STUDENT else [chunk.teacher_model for chunk in chunks]
        replica = Replica(models, job.vocab_size, self.strategy.root_device)
        sizes = job.recipe.sampling.batch_size, prefill_tokens(job.recipe, job.layout)
        with self.evaluating():
            return Decoder(replica, job.asking.ends, *sizes).answers(requests, sampler, progress or (lambda done: None))

    def any_rank(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is true on any rank. Collective."""
        votes = torch.stack([torch.full((), float(flag), device=self.strategy.root_device) for flag in flags])
        torch.distributed.all_reduce(votes)
        return list(map(bool, votes.tolist()))
