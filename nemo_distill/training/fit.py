"""Training: what happens around each of the trainer's steps.

The host waits for the device twice in a step: for the gradient's norm, and for the step's metrics.
"""

import math
import time
from collections.abc import Callable
from typing import Any, NoReturn

import lightning.pytorch as pl
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from nemo_distill.errors import RunFailed, Stopped
from nemo_distill.launch import channel
from nemo_distill.launch.clock import Clock, listen_for_stop
from nemo_distill.plan.job import Job
from nemo_distill.plan.schedule import learning_rate
from nemo_distill.runs.folder import RunFolder
from nemo_distill.training.assembly import Rank
from nemo_distill.training.checkpoints import Checkpointer, gather_parameters
from nemo_distill.training.diagnosis import cause_of_nan
from nemo_distill.training.feed import Feed
from nemo_distill.training.loss import TrainingLoss
from nemo_distill.training.optimizer import Optimizer
from nemo_distill.training.peak import PeakMemory
from nemo_distill.training.validation import validate


class _Steps(pl.Callback):
    def __init__(self, rank: Rank, optimizer: Optimizer, feed: Feed, done: int, steps: int, deadline: float) -> None:
        self._rank, self._optimizer, self._feed = rank, optimizer, feed
        self._step, self._steps, self._clock = done, steps, Clock(deadline)
        self._recipe = rank.job.recipe
        self._folder = RunFolder.of(self._recipe)
        self._checkpointer = Checkpointer(rank.strategy, self._folder, self._recipe.train.keep_checkpoints)

    def on_train_start(self, *_: Any) -> None:
        listen_for_stop()  # again, as Lightning has put its own handler there
        self._rank.strategy.optimizers[0].reload_model_params()
        if self._step:
            self._checkpointer.restore(self._step)
        if not self._step or self._rank.job.validates_first:
            self._validate()

    def on_train_batch_start(self, *_: Any) -> None:
        self._started, self._step = time.perf_counter(), self._step + 1
        self._rate = learning_rate(self._recipe.optim, self._step, self._steps)
        self._optimizer.set_learning_rate(self._rate)
        self._loss = TrainingLoss(self._rank.job, self._rank.strategy.root_device)
        self._rank.use(self._loss, with_teacher=bool(self._recipe.loss.logits.weight or self._recipe.loss.hidden))
        # Dropout is seeded anew for each step, so a checkpoint needs no generator's state.
        place = torch.distributed.get_rank() - parallel_state.get_tensor_model_parallel_rank()
        tensor_parallel.model_parallel_cuda_manual_seed(hash((self._recipe.seed, self._step, place)) % 2**48)

    def on_train_batch_end(self, *_: Any) -> None:
        step, train, is_last = self._step, self._recipe.train, self._step == self._steps
        self._clock.seconds["step"] = time.perf_counter() - self._started
        means, sums = self._loss.tally.exchange(
            stop=self._clock.must_stop(), writing=self._checkpointer.is_writing, **self._penalties()
        )
        row = self._train_row(means, sums)
        if not math.isfinite(row["loss"] + row["grad_norm"]):
            self._fail(f"the loss is {row['loss']} and the gradient's norm {row['grad_norm']}", updates=step - 1)
        self._record("train", row)
        if not sums["writing"]:
            self._checkpointer.commit()
        stop = bool(sums["stop"]) and not is_last
        # A validation can be long, so it comes after the save. One that a stop cuts short is made at the resume.
        if is_saved := stop or is_last or step % (train.save_every or 1) == 0:
            self._checkpointer.save(step, self._rank.job.saves_in_background and not (stop or is_last))
        if is_last:
            self._validate()
        elif not stop and step % (train.eval_every or 1) == 0:
            stop = not self._validate(self._must_stop) or self._must_stop()
            if stop and not is_saved:
                self._checkpointer.save(step, in_background=False)
        self._clock.seconds["save"] = self._checkpointer.seconds_to_stop or self._clock.seconds["save"]
        if stop:
            self._checkpointer.finish()
            raise Stopped(
                f"Stopped after step {step} of {self._steps}, with a checkpoint. The same command continues the run."
            )

    def on_exception(self, _trainer: Any, _module: Any, exception: BaseException) -> None:
        channel.fail(exception)  # before Lightning tidies up, which may wait for ranks that have not failed

    def _must_stop(self) -> bool:
        """Asks all ranks during a validation, and names a checkpoint that they have written meanwhile."""
        stop, writing = self._rank.any_wishes(self._clock.must_stop(), self._checkpointer.is_writing)
        if not writing:
            self._checkpointer.commit()
        return stop

    def _fail(self, symptom: str, updates: int) -> NoReturn:
        self._checkpointer.finish()
        last = max(self._folder.checkpoint_steps(), default=None)
        raise RunFailed(
            f"step {self._step}: {symptom}, so the run stops. "
            f"{f'The checkpoint of step {last} is kept' if last else 'No checkpoint was saved yet'}. "
            + cause_of_nan(self._rank, updates)
        )

    def _penalties(self) -> dict[str, Tensor | float]:
        """This rank's part of the terms that belong to no target token."""
        parts: dict[str, Tensor | float] = dict.fromkeys(self._rank.job.router_weights, 0.0)
        for batch in filter(None, (stream.documents.balancing for stream in self._feed.streams)):
            for (name, _layer), term in batch.terms.items():
                parts[name] = parts[name] + term
        return parts | {"l1_loss": self._optimizer.l1_norm}

    def _train_row(self, means: dict[str, Any], sums: dict[str, float]) -> dict[str, Any]:
        row, lora = {"loss": 0.0} | means, self._recipe.student.lora
        for name, weight in (self._rank.job.router_weights | {"l1_loss": lora.l1 if lora else 0.0}).items():
            if weight:
                row |= {"loss": row["loss"] + weight * sums[name], name: sums[name]}
        if "logits_loss" in row and self._rank.job.targets_from != "teacher":
            row["logits_from"] = self._rank.job.targets_from
        elif self._recipe.loss.logits.top_k:
            row["logits_from"] = "top_k"
        speed = self._feed.tokens_in_step / (time.perf_counter() - self._started)
        return row | {"grad_norm": self._rank.strategy.grad_norm, "lr": self._rate, "tokens_per_second": speed}

    def _validate(self, gives_way: Callable[[], bool] = lambda: False) -> bool:
        """Whether it came to its end."""
        with self._clock.timing("validation"):
            gather_parameters(self._rank.strategy)
            figures = validate(self._rank, gives_way)
        if figures is None:
            return False
        for name in ("student_ce", "mse"):
            if not math.isfinite(figures.get(name, 0)):
                self._fail(f"validation's {name} is {figures[name]}", updates=self._step)
        self._record("validation", figures)
        return True

    def _record(self, split: str, figures: dict[str, Any]) -> None:
        if self._rank.strategy.is_global_zero:
            row = {"split": split, "step": self._step} | figures
            self._folder.metrics.append(row)
            channel.report(row)


def train(job: Job, done: int, steps: int, deadline: float) -> int:
    """Run the steps after `done`, and give the peak memory of the fullest rank."""
    peak = PeakMemory()
    rank, optimizer, feed = Rank(job), Optimizer(job.recipe), Feed(job, "train")
    optimizer.connect(rank.module)
    rank.trainer.callbacks.append(_Steps(rank, optimizer, feed, done, steps, deadline))
    batches = feed.training_steps(range(done + 1, steps + 1), rank.strategy.root_device)
    rank.trainer.fit(rank.module, train_dataloaders=batches)
    return peak.of_fullest_rank()
