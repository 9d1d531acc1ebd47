"""What one chunk of tokens needs to know, and its loss against a dense teacher or the labels alone.

Shapes: n tokens, v columns of this rank's logits.
"""

import dataclasses

import torch
from torch import Tensor

from nemo_distill.losses import passes
from nemo_distill.losses.compilation import tuned
from nemo_distill.losses.shards import Shard

Terms = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Objective:
    shard: Shard
    divergence: str
    share: Tensor
    """`beta` or `skew`."""
    temperature: float
    heat: Tensor | None
    """1 / temperature, unless that is 1."""
    term_scale: float
    """T², or 1."""
    dft: bool
    compile: bool

    def norm(self, logits_nv: Tensor, cold: bool = False) -> Tensor:
        return self.shard.log_summed(tuned(passes.local_norm, self.compile)(logits_nv, None if cold else self.heat))


@dataclasses.dataclass(frozen=True)
class Chunk:
    student_nv: Tensor
    labels_n: Tensor | None
    """Negative where a token has none."""
    logits_weight_n: Tensor | None
    """The derivative of the total with respect to each token's term, or None if no gradient is wanted."""
    lm_weight_n: Tensor | None


def cross_entropy(shard: Shard, logits_nv: Tensor, cold_norm_n: Tensor, labels_n: Tensor) -> Tensor:
    label_logit_n = passes.scaled(shard.picked(logits_nv, labels_n[:, None])[:, 0], None)
    return torch.where(labels_n >= 0, cold_norm_n - label_logit_n, 0.0)


def label_term(objective: Objective, chunk: Chunk, entropy_n: Tensor) -> tuple[Terms, Tensor | None]:
    """The `lm` term from the cross-entropy, and the weight of the cross-entropy's gradient."""
    assert chunk.labels_n is not None
    factor_n = (chunk.labels_n >= 0) * (torch.exp(-entropy_n) if objective.dft else 1.0)
    weight_n = None if chunk.lm_weight_n is None else chunk.lm_weight_n * factor_n
    return {"student_ce": entropy_n, "lm": entropy_n * factor_n}, weight_n


def dense_terms(objective: Objective, chunk: Chunk, teacher_nv: Tensor | None) -> Terms:
    """Each token's terms. If a gradient is wanted, it replaces the student's logits."""
    shard, student_nv, heat = objective.shard, chunk.student_nv, objective.heat
    norm_n = objective.norm(student_nv)
    terms: Terms = {}
    softmax_weight = torch.zeros_like(norm_n)
    teacher_norm = pull_weight = cold_norm = label_weight = label_column = None

    if teacher_nv is not None:
        teacher_norm = objective.norm(teacher_nv)
        sums = tuned(passes.divergence_sums, objective.compile)
        local = sums(objective.divergence, student_nv, teacher_nv, norm_n, teacher_norm, heat, objective.share)
        value_n, pull_n = shard.summed(torch.stack(local))
        terms["logits"] = value_n * objective.term_scale
        if chunk.logits_weight_n is not None:
            pull_weight = chunk.logits_weight_n * (objective.term_scale / objective.temperature)
            softmax_weight = -pull_weight * pull_n

    if chunk.labels_n is not None:
        cold_norm = None if heat is None else objective.norm(student_nv, cold=True)
        entropy_n = cross_entropy(shard, student_nv, norm_n if cold_norm is None else cold_norm, chunk.labels_n)
        label_terms, label_weight = label_term(objective, chunk, entropy_n)
        terms |= label_terms
        if label_weight is not None:
            label_column = (chunk.labels_n - shard.start).int()
            softmax_weight = softmax_weight + label_weight if heat is None else softmax_weight

    if chunk.logits_weight_n is not None:
        tuned(passes.write_gradient, objective.compile)(
            *(objective.divergence, student_nv, teacher_nv, norm_n, teacher_norm, heat, objective.share),
            *(pull_weight, softmax_weight, cold_norm, label_weight, label_column),
        )
    return terms
