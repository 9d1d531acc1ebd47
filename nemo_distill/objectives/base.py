"""The interface of an objective, and what all share: the terms' weights, hidden-state terms, and their balancing.

Shapes: n targets on this rank.
"""

import abc

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_distill.losses import HeadOutput
from nemo_distill.losses.hidden import hidden_term, nemo_factors
from nemo_distill.models.distiller import FinalStates, Outputs, TargetGroup, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.objectives.metrics import MetricSums
from nemo_distill.plan.job import Job


def _part(student: FinalStates, group: TargetGroup) -> FinalStates:
    return FinalStates(student.hidden_nh.index_select(0, group.index), student.weight_vh)


class Objective(abc.ABC):
    """Its methods are called on the last pipeline stage, and are collective over tensor and context ranks."""

    eval_metrics = ["kl", "student_ce", "teacher_ce", "top1_agreement"]
    """Like `train_metrics`, fixed in advance: all ranks reduce one table."""

    def __init__(self, job: Job) -> None:
        self._job, self._loss = job, job.recipe.loss
        pairs = [f"hidden_loss_{number}" for number in range(len(self._loss.hidden))]
        self.train_metrics = ["loss", "logits_loss", "lm_loss", "hidden_loss", *pairs]
        self.needs_teacher = bool(self._loss.logits.weight or self._loss.hidden)

    @abc.abstractmethod
    def head(self, batch: PackedBatch, student: FinalStates, targets: Targets, weight: Tensor | float) -> HeadOutput:
        """Each target's teacher term (`logits`) and label term (`lm`), both [n] and unweighted, and their `total`.

        That is the sum of `per_target["weights"] * (weight * logits + loss.lm.weight * lm)`. `targets` may be None.
        """

    @abc.abstractmethod
    def evaluate(self, batch: PackedBatch, outputs: Outputs, targets: Targets, metrics: MetricSums) -> None:
        """Add a validation micro-batch's `eval_metrics` to `metrics`."""

    def score(
        self, batch: PackedBatch, outputs: Outputs, targets: Targets | list[TargetGroup], metrics: MetricSums
    ) -> None:
        """`evaluate`, for each teacher's targets."""
        metrics.count_targets(batch.per_target["channels"])
        if not isinstance(targets, list):
            self.evaluate(batch, outputs, targets, metrics)
            return
        for group in targets:
            self.evaluate(group.batch, Outputs(_part(outputs.student, group), None, []), group.values, metrics)

    def _heads(
        self, batch: PackedBatch, student: FinalStates, targets: Targets | list[TargetGroup], weight: Tensor | float
    ) -> HeadOutput:
        """`head`, for each teacher's targets."""
        if not isinstance(targets, list):
            return self.head(batch, student, targets, weight)
        total = student.hidden_nh.new_zeros((), dtype=torch.float32)
        terms = {name: torch.zeros_like(batch.per_target["weights"]) for name in ("logits", "lm")}
        for group in targets:
            head = self.head(group.batch, _part(student, group), group.values, weight)
            total = total + head.total
            for name, term in terms.items():
                term.index_copy_(0, group.index, getattr(head, name).detach())
        return HeadOutput(total, **terms)

    def loss(
        self, batch: PackedBatch, outputs: Outputs, targets: Targets | list[TargetGroup], metrics: MetricSums
    ) -> Tensor:
        """The loss summed over this rank's targets, never a mean. Adds the `train_metrics` to `metrics`."""
        loss, in_shards = self._loss, self._job.layout.sequence
        weights, channels = batch.per_target["weights"], batch.per_target["channels"]
        targets = targets if loss.logits.weight else None
        hidden_n = self._hidden(batch, outputs, metrics)
        on_logits: Tensor | float = loss.logits.weight
        on_hidden: Tensor | float = 1.0
        if loss.balance == "nemo" and loss.lm.weight:  # The ratio is needed before the head can weigh its gradients.
            with torch.no_grad():
                unweighted = self._heads(batch, outputs.student, targets, 1.0)
                on_logits, on_hidden = self._balanced(unweighted, hidden_n, weights)
        head = self._heads(batch, outputs.student, targets, on_logits)
        if loss.balance == "nemo" and not loss.lm.weight:
            _, on_hidden = self._balanced(head, hidden_n, weights)

        metrics.count_targets(channels)
        per_token = torch.zeros_like(weights)
        is_data = batch.per_target.get("is_data", 1.0)  # The student's own answers are no labels.
        terms: list[tuple[str, Tensor | None, Tensor | float, Tensor | float]] = []
        terms += [("logits_loss", head.logits, on_logits, 1.0)] if loss.logits.weight else []
        terms += [("lm_loss", head.lm, loss.lm.weight, is_data)] if loss.lm.weight else []
        for name, term, factor, counts in terms:
            if term is not None:
                metrics.add(name, weighted := term.detach() * weights * counts, channels, counts)
                per_token = per_token + factor * weighted
        metrics.add("loss", per_token, channels)
        if not loss.hidden:
            return head.total
        metrics.add("loss", on_hidden * hidden_n, channels[batch.sharded], counts=0.0, sharded=in_shards)
        return head.total + on_hidden * hidden_n.sum()

    def _hidden(self, batch: PackedBatch, outputs: Outputs, metrics: MetricSums) -> Tensor:
        """The weighted hidden-state terms of the targets that this tensor rank holds."""
        weights, channels = (batch.per_target[name][batch.sharded] for name in ("weights", "channels"))
        total = torch.zeros_like(weights)
        for number, (pair, states) in enumerate(zip(self._loss.hidden, outputs.pairs, strict=True)):
            term = hidden_term(pair.kind, *states) * weights
            for name in ["hidden_loss", f"hidden_loss_{number}"] if len(outputs.pairs) > 1 else ["hidden_loss"]:
                metrics.add(name, term, channels, sharded=self._job.layout.sequence)
            total = total + pair.weight * term
        return total

    def _balanced(self, head: HeadOutput, hidden_n: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From the sums over the whole micro-batch, which tensor and context ranks share between them."""
        first = float(parallel_state.get_tensor_model_parallel_rank() == 0)
        terms = [weights * 0 if term is None else weights * term.detach() for term in (head.logits, head.lm)]
        hidden = hidden_n.detach().sum() * (1.0 if self._job.layout.sequence else first)
        sums = torch.stack([first * terms[0].sum(), first * terms[1].sum(), first * weights.sum(), hidden])
        torch.distributed.all_reduce(sums, group=parallel_state.get_tensor_and_context_parallel_group())
        on_logits, on_hidden = nemo_factors(sums[0], sums[3], sums[1] if self._loss.lm.weight else None, sums[2])
        return self._loss.logits.weight * on_logits, self._loss.logits.weight * on_hidden
