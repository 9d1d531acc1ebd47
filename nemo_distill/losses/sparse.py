"""A teacher known at a few tokens only: how such targets are taken from its logits, and a chunk's loss against them.

Shapes: n tokens, v columns of this rank's logits, k entries a token.
"""

import dataclasses
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_distill.losses import divergences, passes
from nemo_distill.losses.chunk import Chunk, ChunkConfig, Terms, cross_entropy, label_term
from nemo_distill.losses.compilation import tuned
from nemo_distill.losses.divergences import FLOOR

Kind = Literal["bucket", "renormalized", "sample", "cross_entropy"]


@dataclasses.dataclass(frozen=True)
class SparseTargets:
    """The teacher's log-probabilities, at the loss's temperature, of some ids for each token.

    `kind` says what becomes of the other ids:

    - `bucket`: they are one further outcome, whose log-probability is `rest`. Any divergence applies.
    - `renormalized`: both models are renormalised over the entries. Any divergence applies.
    - `sample`: the entries are weighted draws, and the term is Σ p·(log p − log s).
    - `cross_entropy`: the term is −Σ p·log s.

    A token's ids must be distinct, except in `cross_entropy`, where the probabilities of a repeated id add up.
    """

    indices: Tensor
    """[tokens, k]; -1 marks an unused entry."""
    logprobs: Tensor
    """[tokens, k]"""
    kind: Kind = "cross_entropy"
    rest: Tensor | None = None
    """[tokens]"""

    def __getitem__(self, tokens: slice | Tensor) -> "SparseTargets":
        rest = None if self.rest is None else self.rest[tokens]
        return SparseTargets(self.indices[tokens], self.logprobs[tokens], self.kind, rest)

    def likeliest(self) -> Tensor:
        """[tokens, 1]"""
        return self.indices.gather(1, self.logprobs.masked_fill(self.indices < 0, -torch.inf).argmax(1, keepdim=True))


def top_targets(config: ChunkConfig, teacher_nv: Tensor, k: int, renormalize: bool = False) -> SparseTargets:
    """The k likeliest tokens. Overwrites the logits. Collective."""
    top_nk, ids_nk = config.shard.top(teacher_nv, k)
    ids_nk = torch.where(top_nk > -torch.inf, ids_nk, -1)
    top_nk = passes.scaled(top_nk, config.inv_temperature)
    if renormalize:
        return SparseTargets(ids_nk, top_nk.log_softmax(1), "renormalized")
    # The bucket is summed directly: 1 - Σ p has no digits left where the top holds nearly everything.
    config.shard.add(teacher_nv, ids_nk, -torch.inf)
    rest_n = config.logsumexp(teacher_nv)
    buckets = torch.cat([top_nk, rest_n.masked_fill(rest_n <= passes.EMPTY, -torch.inf)[:, None]], 1).log_softmax(1)
    return SparseTargets(ids_nk, buckets[:, :-1], "bucket", buckets[:, -1])


def sampled_targets(config: ChunkConfig, teacher_nv: Tensor, k: int, uniform_n: Tensor) -> SparseTargets:
    """k distinct draws, weighted so that their expectation over `uniform` is the teacher's distribution.

    Token i is drawn with probability min(1, p_i / τ) and weighs max(p_i, τ), with τ such that there are k draws. So
    the likeliest tokens are kept exactly, and the others are drawn at even steps of τ along their cumulative mass.
    Overwrites the logits. Collective.
    """
    shard = config.shard
    top_nk, ids_nk = shard.top(teacher_nv, k)
    lse_n = config.logsumexp(teacher_nv)
    mass_nv = passes.scaled(teacher_nv, config.inv_temperature).sub_(lse_n[:, None]).exp_()
    top_nk = (passes.scaled(top_nk, config.inv_temperature) - lse_n[:, None]).exp()
    slots_k = torch.arange(top_nk.shape[1], device=top_nk.device)

    columns, here = shard.columns(ids_nk)
    mass_nv.scatter_reduce_(1, columns, 1 - here.float(), "prod")
    from_here_nk = top_nk.flip(1).cumsum(1).flip(1) + shard.summed(mass_nv.sum(1))[:, None]
    exact_nk = (top_nk * (len(slots_k) - slots_k) >= from_here_nk).int().cumprod(1).bool()
    shard.add(mass_nv, ids_nk, top_nk * ~exact_nk)

    cumulative_nv = mass_nv.cumsum(1, dtype=torch.float64)
    ends = shard.gathered(cumulative_nv[:, -1]).cumsum(0)
    rank = shard.group.rank() if shard.group else 0
    before_n1 = ends[rank - 1, :, None] if rank else torch.zeros_like(ends[0, :, None])
    kept_n1 = exact_nk.sum(1, keepdim=True)
    step_n1 = ends[-1, :, None] / (len(slots_k) - kept_n1).clamp(min=1)
    points_nk = (slots_k - kept_n1 + uniform_n[:, None].double()) * step_n1
    mine_nk = (points_nk >= before_n1) & (points_nk < ends[rank, :, None])
    found_nk = torch.searchsorted(cumulative_nv, points_nk - before_n1, right=True).clamp(max=max(shard.real - 1, 0))
    drawn_nk = shard.summed(torch.where(mine_nk, found_nk + shard.start + 1, 0)) - 1

    ids_nk, weights_nk = torch.where(exact_nk, ids_nk, drawn_nk), torch.where(exact_nk, top_nk, step_n1.float())
    # Rounding can let a token whose mass is just τ be drawn twice, in neighbouring slots.
    twice = pad(ids_nk[:, 1:] == ids_nk[:, :-1], (1, 0))
    weights_nk = torch.where(twice, 0.0, weights_nk + (weights_nk * twice).roll(-1, 1))
    return SparseTargets(torch.where(weights_nk > 0, ids_nk, -1), weights_nk.log(), "sample")


def _merged(ids_nk: Tensor, mass_nk: Tensor) -> tuple[Tensor, Tensor]:
    """Each id once, with all its mass."""
    ids_nk, order_nk = ids_nk.sort(1)
    firsts_nk = torch.searchsorted(ids_nk, ids_nk)
    mass_nk = torch.zeros_like(mass_nk).scatter_add_(1, firsts_nk, mass_nk.gather(1, order_nk))
    return torch.where(firsts_nk == torch.arange(ids_nk.shape[1], device=ids_nk.device), ids_nk, -1), mass_nk


def _term(config: ChunkConfig, buckets: Tensor, teacher_nk: Tensor, targets: SparseTargets) -> tuple[Tensor, Tensor]:
    """Each token's term, and its gradient at `buckets`: the student's scaled logits of the entries and the rest."""
    if targets.kind == "renormalized":
        value_n, gradient = divergences.with_gradient(config.divergence, buckets[:, :-1], teacher_nk, config.mix_weight)
        return value_n, pad(gradient, (0, 1))
    if targets.kind == "bucket":
        assert targets.rest is not None
        teacher = torch.cat([teacher_nk, targets.rest[:, None].float()], 1)
        return divergences.with_gradient(config.divergence, buckets, teacher, config.mix_weight)
    student, teacher = divergences.log_softmax(buckets), pad(teacher_nk.clamp(min=FLOOR), (0, 1), value=FLOOR)
    mass = teacher.exp()
    value_n = (mass * (teacher - student if targets.kind == "sample" else -student)).sum(1)
    return value_n, student.exp() * mass.sum(1, keepdim=True) - mass


def sparse_terms(config: ChunkConfig, chunk: Chunk, targets: SparseTargets) -> Terms:
    """Each token's terms. If a gradient is wanted, it replaces the student's logits. Collective."""
    shard, inv_temperature = config.shard, config.inv_temperature
    student_nv, labels_n = chunk.student_nv, chunk.labels_n
    ids_nk, teacher_nk = targets.indices, targets.logprobs.float().masked_fill(targets.indices < 0, -torch.inf)
    if targets.kind == "cross_entropy":
        ids_nk, mass_nk = _merged(ids_nk.contiguous(), teacher_nk.exp())
        teacher_nk = mass_nk.log()
    picked = shard.picked(student_nv, ids_nk if labels_n is None else torch.cat([ids_nk, labels_n[:, None]], 1))
    entries_nk = torch.where(ids_nk >= 0, picked[:, : ids_nk.shape[1]], -torch.inf)
    shard.add(student_nv, ids_nk, -torch.inf)
    rest_n = config.logsumexp(student_nv)
    buckets = torch.cat([passes.scaled(entries_nk, inv_temperature), rest_n[:, None]], 1)
    value_n, gradient = _term(config, buckets, teacher_nk, targets)
    terms = {"logits": value_n * config.term_scale}

    unit_lse = label_weight = label_column = None
    if labels_n is not None:
        unit_rest = rest_n if inv_temperature is None else config.logsumexp(student_nv, unit_temperature=True)
        unit_lse = torch.cat([entries_nk, unit_rest[:, None]], 1).logsumexp(1)
        label_terms, label_weight = label_term(config, chunk, cross_entropy(picked[:, -1], unit_lse, labels_n))
        terms |= label_terms
    if chunk.logits_weight_n is None:
        return terms

    gradient = gradient * (chunk.logits_weight_n * (config.term_scale / config.temperature))[:, None]
    # The rest's gradient spreads over its members by their softmax within it.
    gradient_nk, softmax_weight = gradient[:, :-1], gradient[:, -1].contiguous()
    if labels_n is None or label_weight is None or unit_lse is None:
        unit_lse = None
    else:
        is_label_nk = (ids_nk == labels_n[:, None]) & (ids_nk >= 0)
        unit_nk = (entries_nk - unit_lse[:, None]).exp()
        gradient_nk = gradient_nk + label_weight[:, None] * (unit_nk - is_label_nk.float())
        label_column = torch.where(is_label_nk.any(1), -1, labels_n - shard.start).int()
        if inv_temperature is None:
            softmax_weight, unit_lse = softmax_weight + label_weight * (rest_n - unit_lse).exp(), None
    softmaxes = (student_nv, None, rest_n, None, inv_temperature)  # The teacher's part is in `gradient_nk`.
    tuned(passes.write_gradient, config.compile)(
        None, *softmaxes, config.mix_weight, None, softmax_weight, unit_lse, label_weight, label_column
    )
    shard.add(student_nv, ids_nk, gradient_nk)
    return terms
