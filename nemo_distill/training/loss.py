"""A micro-batch's training loss: its terms, weighed and tallied.

Shapes: n targets on this rank.
"""

import dataclasses
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_distill.losses import HeadOutput, classifier
from nemo_distill.losses.balance import nemo_factors
from nemo_distill.losses.hidden import hidden_term
from nemo_distill.models.distiller import Outputs
from nemo_distill.models.stream import Stream
from nemo_distill.plan.job import Job
from nemo_distill.training.heads import class_outputs, class_targets, fused_head
from nemo_distill.training.tally import Tally

_SPARSE_KINDS: dict[str, Any] = {"top_k": "bucket", "sample": "sample", "rows": "cross_entropy"}


class TrainingLoss:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._loss = job, job.recipe.loss
        pairs = [f"hidden_loss_{number}" for number in range(len(self._loss.hidden))]
        self.tally = Tally(["loss", "logits_loss", "lm_loss", "hidden_loss", *pairs], job.channels, device)

    def __call__(self, stream: Stream, outputs: Outputs) -> Tensor:
        loss, job = self._loss, self._job
        weights, channels = stream.per_target["weights"], stream.per_target["channels"]
        outputs = outputs if loss.logits.weight else dataclasses.replace(outputs, teacher=None)
        hidden_n = self._hidden(stream, outputs)
        on_logits: Tensor | float = loss.logits.weight
        on_hidden: Tensor | float = 1.0
        if loss.balance == "nemo" and loss.lm.weight:  # The ratio is needed before the head can weigh its gradients.
            with torch.no_grad():
                on_logits, on_hidden = self._balanced(self._head(stream, outputs, 1.0), hidden_n, weights)
        head = self._head(stream, outputs, on_logits)
        if loss.balance == "nemo" and not loss.lm.weight:
            _, on_hidden = self._balanced(head, hidden_n, weights)

        self.tally.count_targets(channels)
        per_token = torch.zeros_like(weights)
        for name, term, factor, on in (
            ("logits_loss", head.logits, on_logits, loss.logits.weight),
            ("lm_loss", head.lm, loss.lm.weight, loss.lm.weight),
        ):
            if on and term is not None:
                self.tally.add(name, term * weights, channels)
                per_token = per_token + factor * term.detach() * weights
        self.tally.add("loss", per_token, channels)
        if not loss.hidden:
            return head.total
        self.tally.add("loss", on_hidden * hidden_n, channels[stream.sharded], counts=0.0, sharded=job.layout.sequence)
        return head.total + on_hidden * hidden_n.sum()

    def _hidden(self, stream: Stream, outputs: Outputs) -> Tensor:
        """The weighted hidden-state terms of the targets that this tensor rank holds."""
        weights, channels = (stream.per_target[name][stream.sharded] for name in ("weights", "channels"))
        total = torch.zeros_like(weights)
        for number, (pair, states) in enumerate(zip(self._loss.hidden, outputs.pairs, strict=True)):
            term = hidden_term(pair.kind, *states) * weights
            for name in ["hidden_loss"] + [f"hidden_loss_{number}"] * (len(outputs.pairs) > 1):
                self.tally.add(name, term, channels, sharded=self._job.layout.sequence)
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

    def _head(self, stream: Stream, outputs: Outputs, logits_weight: Tensor | float) -> HeadOutput:
        logits, lm, weights = self._loss.logits, self._loss.lm, stream.per_target["weights"]
        if (task := self._job.recipe.task) == "language_model":
            kind = _SPARSE_KINDS.get(self._job.targets_from) if logits.weight else None
            settings = logits.model_dump(exclude={"weight"}, exclude_none=True)
            settings |= {"logits_weight": logits_weight, "lm_weight": lm.weight, "dft": lm.dft}
            return fused_head(self._job, stream, outputs, kind, token_weights=weights, **settings)
        student = class_outputs(outputs.student)
        label_n = classifier.label_term(task, student, class_targets(stream, student).nan_to_num())
        teacher_n = torch.zeros_like(label_n)
        if outputs.teacher:
            share = (logits.beta or 0.5) if logits.divergence == "jsd" else (logits.skew or 0.1)
            teacher_n = classifier.teacher_term(
                task, student, class_outputs(outputs.teacher), logits.divergence, logits.temperature, share
            )
            teacher_n = teacher_n * (logits.temperature**2 if logits.scale_by_temperature else 1.0)
        return HeadOutput((weights * (logits_weight * teacher_n + lm.weight * label_n)).sum(), teacher_n, label_n)
