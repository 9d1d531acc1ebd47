"""What one chunk of tokens needs to know, and its loss against a dense teacher or the labels alone.

Shapes: n tokens, v columns of this rank's logits.
"""

import dataclasses
import functools

import torch
from torch import Tensor

from nemo_distill.losses import passes
from nemo_distill.losses.compilation import tuned
from nemo_distill.losses.divergences import FLOOR
from nemo_distill.losses.shards import Shard

Terms = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class ChunkConfig:
    shard: Shard
    temperature: float
    inv_temperature: Tensor | None
    """1 / temperature, unless that is 1."""
    mix_weight: Tensor
    """`beta` or `skew`."""
    divergence: str = "forward_kl"
    term_scale: float = 1.0
    """T², or 1."""
    dft: bool = False
    compile: bool = False

    @classmethod
    def of(cls, shard: Shard, device: torch.device, temperature: float, mix_weight: float = 0.5) -> "ChunkConfig":
        # Numbers are passed as tensors, so that one compiled pass serves all their values.
        scalar = functools.partial(torch.full, (), dtype=torch.float32, device=device)
        return cls(shard, temperature, None if temperature == 1 else scalar(1 / temperature), scalar(mix_weight))

    def logsumexp(self, logits_nv: Tensor, unit_temperature: bool = False) -> Tensor:
        """Each token's log-sum-exp over the whole vocabulary. Collective."""
        inv_temperature = None if unit_temperature else self.inv_temperature
        lse_n = tuned(passes.local_logsumexp, self.compile)(logits_nv, inv_temperature)
        return lse_n if self.shard.group is None else self.shard.gathered(lse_n).logsumexp(0)


@dataclasses.dataclass(frozen=True)
class Chunk:
    student_nv: Tensor
    labels_n: Tensor | None
    """Negative where a token has none."""
    logits_weight_n: Tensor | None
    """The derivative of the total with respect to each token's term, or None if no gradient is wanted."""
    lm_weight_n: Tensor | None


def cross_entropy(label_logit_n: Tensor, unit_lse_n: Tensor, labels_n: Tensor) -> Tensor:
    return torch.where(labels_n >= 0, (unit_lse_n - label_logit_n).clamp(max=-FLOOR), 0.0)


def cross_entropy_of(config: ChunkConfig, logits_nv: Tensor, labels_n: Tensor) -> Tensor:
    label_logit_n = config.shard.picked(logits_nv, labels_n[:, None])[:, 0]
    return cross_entropy(label_logit_n, config.logsumexp(logits_nv, unit_temperature=True), labels_n)


def label_term(config: ChunkConfig, chunk: Chunk, entropy_n: Tensor) -> tuple[Terms, Tensor | None]:
    """The `lm` term from the cross-entropy, and the weight of the cross-entropy's gradient."""
    assert chunk.labels_n is not None
    factor_n = (chunk.labels_n >= 0) * (torch.exp(-entropy_n) if config.dft else 1.0)
    weight_n = None if chunk.lm_weight_n is None else chunk.lm_weight_n * factor_n
    return {"student_ce": entropy_n, "lm": entropy_n * factor_n}, weight_n


def _kl(config: ChunkConfig, p_nv: Tensor, q_nv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both log-sum-exps and KL(p‖q), from one exchange. By the chain rule, KL is that between the ranks' shares of
    the mass, plus the mean of the KL within each rank."""
    local = tuned(passes.local_kl, config.compile)(p_nv, q_nv, config.inv_temperature)
    if config.shard.group is None:
        return local
    p_lses, q_lses, within = config.shard.gathered(torch.stack(local)).unbind(1)
    p, q = (lses.log_softmax(0).clamp(min=FLOOR) for lses in (p_lses, q_lses))
    return p_lses.logsumexp(0), q_lses.logsumexp(0), (p.exp() * (p - q + within)).sum(0)


def _divergence(config: ChunkConfig, chunk: Chunk, teacher_nv: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Both log-sum-exps, the divergence unless the gradient's pass will give it, and the summed `grad_term`."""
    student_nv, learns = chunk.student_nv, chunk.logits_weight_n is not None
    if config.divergence == "forward_kl" and passes.rows_stay_in_cache(student_nv):
        teacher_lse, student_lse, value_n = _kl(config, teacher_nv, student_nv)
        return student_lse, teacher_lse, value_n, torch.full_like(value_n, -1.0)
    if config.divergence == "forward_kl" and learns:  # So each logit is loaded twice in all.
        student_lse = config.logsumexp(student_nv)
        return student_lse, config.logsumexp(teacher_nv), None, torch.full_like(student_lse, -1.0)
    if config.divergence == "reverse_kl":
        student_lse, teacher_lse, value_n = _kl(config, student_nv, teacher_nv)
        return student_lse, teacher_lse, value_n, value_n
    student_lse, teacher_lse = config.logsumexp(student_nv), config.logsumexp(teacher_nv)
    local = tuned(passes.divergence_sums, config.compile)(
        config.divergence, student_nv, teacher_nv, student_lse, teacher_lse, config.inv_temperature, config.mix_weight
    )
    value_n, grad_sum_n = config.shard.summed(torch.stack(local))
    return student_lse, teacher_lse, value_n, grad_sum_n


def dense_terms(config: ChunkConfig, chunk: Chunk, teacher_nv: Tensor | None) -> Terms:
    """Each token's terms. If a gradient is wanted, it replaces the student's logits. Collective."""
    shard, student_nv, inv_temperature = config.shard, chunk.student_nv, config.inv_temperature
    terms: Terms = {}
    softmax_weight = student_nv.new_zeros(len(student_nv), dtype=torch.float32)
    teacher_lse = grad_weight = unit_lse = label_weight = label_column = value_n = None

    if teacher_nv is None:
        lse_n = config.logsumexp(student_nv)
    else:
        lse_n, teacher_lse, value_n, grad_sum_n = _divergence(config, chunk, teacher_nv)
        if chunk.logits_weight_n is not None:
            grad_weight = chunk.logits_weight_n * (config.term_scale / config.temperature)
            softmax_weight = -grad_weight * grad_sum_n

    if chunk.labels_n is not None:
        unit_lse = None if inv_temperature is None else config.logsumexp(student_nv, unit_temperature=True)
        label_logit_n = shard.picked(student_nv, chunk.labels_n[:, None])[:, 0]
        entropy_n = cross_entropy(label_logit_n, lse_n if unit_lse is None else unit_lse, chunk.labels_n)
        label_terms, label_weight = label_term(config, chunk, entropy_n)
        terms |= label_terms
        if label_weight is not None:
            label_column = (chunk.labels_n - shard.start).int()
            softmax_weight = softmax_weight + label_weight if inv_temperature is None else softmax_weight

    if chunk.logits_weight_n is not None:
        name = None if teacher_nv is None else config.divergence
        softmaxes = (student_nv, teacher_nv, lse_n, teacher_lse, inv_temperature)
        own_n = tuned(passes.write_gradient, config.compile)(
            name, *softmaxes, config.mix_weight, grad_weight, softmax_weight, unit_lse, label_weight, label_column
        )
        value_n = value_n if own_n is None else shard.summed(own_n)
    if value_n is not None:
        terms["logits"] = value_n.clamp(min=0) * config.term_scale
    return terms


def metric_terms(config: ChunkConfig, chunk: Chunk, teacher_nv: Tensor) -> Terms:
    terms = {"agreement": agreement(config, chunk, config.shard.top(teacher_nv, 1)[1])}
    if chunk.labels_n is not None:
        terms["teacher_ce"] = cross_entropy_of(config, teacher_nv, chunk.labels_n)
    return terms


def agreement(config: ChunkConfig, chunk: Chunk, likeliest_n1: Tensor) -> Tensor:
    return (config.shard.top(chunk.student_nv, 1)[1] == likeliest_n1)[:, 0].float()
