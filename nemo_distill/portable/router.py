"""An MoE router whose load-balancing loss and z-loss are the same in every layout.

Megatron's are means over whatever tokens a rank holds, padding included. Here each token that is no padding has a term,
and the experts' loads are those of its own sequence, as in Megatron's `seq_aux_loss`.
Shapes: t tokens on this rank, e experts, s sequences of the micro-batch.
"""

import dataclasses
from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor


@dataclasses.dataclass
class Balancing:
    """What the routers need to know of a training micro-batch, and the terms that they leave there."""

    sequence_t: Tensor
    """Each token's sequence. Padding is sequence s."""
    sequences: int
    step_tokens: int
    step_targets: int
    """These two count the global batch."""
    terms: dict[tuple[str, int], Tensor] = dataclasses.field(default_factory=dict)
    """This rank's part of the step's mean, by name and layer, so that a recomputed layer counts once."""


class Router(TopKRouter):
    weights: dict[str, float]
    """Of `load_balancing_loss` and `z_loss`, where they are on."""
    balancing: Balancing | None = None

    def apply_input_jitter(self, hidden: Tensor) -> Any:
        return super().apply_input_jitter(hidden) if self.training else hidden

    def routing(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        probabilities, chosen_te = super().routing(logits)
        if not (batch := self.balancing):
            return probabilities, chosen_te
        logits_te, is_token_t = logits.view(chosen_te.shape).float(), batch.sequence_t < batch.sequences
        total = logits_te.new_zeros(())
        for name, weight in self.weights.items():
            term_t = logits_te.logsumexp(1).square() if name == "z_loss" else self._imbalance(logits_te, chosen_te)
            term = (term_t * is_token_t).sum() / batch.step_tokens
            batch.terms[name, self.layer_number] = term.detach()
            total = total + weight * term
        # All gradients are divided by the count of targets in the end.
        return MoEAuxLossAutoScaler.apply(probabilities, total * max(batch.step_targets, 1)), chosen_te

    def _imbalance(self, logits_te: Tensor, chosen_te: Tensor) -> Tensor:
        """1 for each token of a sequence that loads all experts alike."""
        assert self.balancing
        sequence_t, experts = self.balancing.sequence_t, logits_te.shape[1]
        counts_se = logits_te.new_zeros(self.balancing.sequences + 1, experts)
        counts_se.index_add_(0, sequence_t, chosen_te.float())
        torch.distributed.all_reduce(counts_se, group=self.tp_cp_group)
        loads_se = counts_se / counts_se.sum(1, keepdim=True).clamp(min=1)
        return experts * (loads_se[sequence_t] * logits_te.softmax(1)).sum(1)
