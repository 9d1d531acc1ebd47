"""The fused head: both output layers, the loss and its gradients in one walk over chunks of tokens.

Shapes: N tokens, n of them in a chunk, h and H the student's and the teacher's hidden size, v rows of an output layer.
With a `group`, each rank holds v consecutive rows of both output layers, and all N hidden states.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_distill.losses import sparse
from nemo_distill.losses.chunk import Chunk, Objective, Terms, cross_entropy, dense_terms
from nemo_distill.losses.divergences import DIVERGENCES
from nemo_distill.losses.shards import Shard
from nemo_distill.losses.sparse import SparseTargets

_CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}
_WORTH_COMPILING = 1 << 22  # weights in the output layer; a toy model's whole run is shorter than the compilation


@dataclasses.dataclass(frozen=True)
class HeadOutput:
    total: Tensor
    """The weighted sum over tokens and terms. It alone carries a gradient."""
    logits: Tensor | None = None
    """[N]: each token's divergence, times T² if asked, before any weight."""
    lm: Tensor | None = None
    """[N]: each token's label term."""
    student_ce: Tensor | None = None
    teacher_ce: Tensor | None = None
    """[N], with `metrics`, labels and a dense teacher."""
    agreement: Tensor | None = None
    """[N], with `metrics`: 1 where both models' likeliest token is the same."""


def chunk_tokens(width: int, device_type: str) -> int:
    """The default number of tokens in a chunk, for logits of this width."""
    return max(64, _CHUNK_LOGITS.get(device_type, 1 << 25) // width // 64 * 64)


def chunks(tokens: int, most: int) -> Iterator[slice]:
    """Near-equal chunks, so that none is left with a lone token."""
    count = -(-tokens // most)
    return (slice(tokens * index // count, tokens * (index + 1) // count) for index in range(count))


def objective_for(
    weight_vh: Tensor,
    vocab_size: int,
    group: dist.ProcessGroup | None,
    temperature: float = 1.0,
    compile: bool | None = None,
) -> Objective:
    """Forward KL over an output layer."""
    number = lambda value: torch.full((), value, device=weight_vh.device)  # noqa: E731
    return Objective(
        shard=Shard.of(len(weight_vh), vocab_size, group),
        divergence="forward_kl",
        share=number(0.5),
        temperature=temperature,
        heat=None if temperature == 1 else number(1 / temperature),
        term_scale=1.0,
        dft=False,
        compile=weight_vh.numel() >= _WORTH_COMPILING if compile is None else compile,
    )


class _KnownGradients(torch.autograd.Function):
    """Attaches gradients that are already computed to a scalar."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, total: Tensor, gradients: list[Tensor | None]) -> Tensor:
        ctx.gradients = gradients
        return total.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("distillation_loss keeps its gradients for one backward pass; call it again for another")
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(upstream) for gradient in gradients), None, None


def _accumulate(total_vh: Tensor, gradient_nv: Tensor, hidden_nh: Tensor, first: bool) -> None:
    """Add a chunk's weight gradient to the fp32 sum, which the first chunk starts."""
    if gradient_nv.dtype == total_vh.dtype:
        total_vh.addmm_(gradient_nv.T, hidden_nh, beta=0 if first else 1)
    elif gradient_nv.is_cuda:
        torch.addmm(total_vh, gradient_nv.T, hidden_nh, out_dtype=torch.float32, beta=0 if first else 1, out=total_vh)
    else:  # No mixed-precision product on CPU: go through blocks that stay in the cache.
        for block, columns in zip(total_vh.split(2048), gradient_nv.split(2048, 1), strict=True):
            (block.copy_ if first else block.add_)(columns.T @ hidden_nh)


def distillation_loss(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    *,
    targets: SparseTargets | None = None,
    labels: Tensor | None = None,
    token_weights: Tensor | None = None,
    divergence: str = "forward_kl",
    temperature: float = 1.0,
    scale_by_temperature: bool = True,
    beta: float = 0.5,
    skew: float = 0.1,
    top_k: int | None = None,
    renormalize: bool = False,
    logits_weight: float | Tensor = 1.0,
    lm_weight: float | Tensor = 0.0,
    dft: bool = False,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    reduce_hidden_grad: bool = True,
    metrics: bool = False,
    chunk_size: int | None = None,
    compile: bool | None = None,
) -> HeadOutput:
    """The loss of a student against a teacher, summed over tokens, without a `[tokens, vocabulary]` tensor.

    Args:
        student_hidden, teacher_hidden: final hidden states of the target tokens, [N, h] and [N, H].
        student_weight, teacher_weight: the output layers, [v, h] and [v, H].
        targets: sparse targets, in place of the teacher's states and weight.
        labels: [N] ids for the `lm` term. A token with a negative label takes part in no term, but is still computed.
        token_weights: [N] factors on each token's loss.
        divergence, temperature, scale_by_temperature, beta, skew, top_k, renormalize: as in a recipe's `loss.logits`.
        logits_weight, lm_weight, dft: the terms' weights, and `loss.lm.dft`.
        vocab_size: ids from here on are padding. Default: the rows of the narrower output layer.
        group: the ranks over which the vocabulary is split.
        reduce_hidden_grad: sum the hidden states' gradient over `group`. Turn it off if the caller's graph does that.
        metrics: also give `teacher_ce` and `agreement`.
        chunk_size: the most tokens whose logits exist at once.
        compile: use `torch.compile`. Default: yes, unless the output layer is a toy's.
    """
    has_teacher = teacher_hidden is not None or targets is not None
    _check(student_hidden, student_weight, teacher_hidden, teacher_weight, targets, labels, divergence, lm_weight)
    ranks = group.size() if group is not None else 1
    rows = len(student_weight) if teacher_weight is None else min(len(student_weight), len(teacher_weight))
    if ranks > 1 and teacher_weight is not None and len(teacher_weight) != len(student_weight):
        raise ValueError("with a group, both output layers must be padded to the same number of rows")
    if temperature <= 0 or not (0 < beta < 1 and 0 < skew < 1) or not 0 < (vocab_size or rows) <= rows * ranks:
        raise ValueError("temperature must be above 0, beta and skew between 0 and 1, and vocab_size within the layers")
    vocab_size = vocab_size or rows * ranks
    objective = objective_for(student_weight[:rows], vocab_size, group, temperature if has_teacher else 1.0, compile)
    objective = dataclasses.replace(
        objective,
        divergence=divergence,
        share=objective.share.fill_(beta if divergence == "jsd" else skew),
        term_scale=temperature**2 if scale_by_temperature else 1.0,
        dft=dft,
    )
    shard, tokens = objective.shard, len(student_hidden)
    wants_hidden, wants_weight = (torch.is_grad_enabled() and t.requires_grad for t in (student_hidden, student_weight))
    uses_lm = isinstance(lm_weight, Tensor) or lm_weight != 0

    with torch.no_grad(), torch.autocast(student_hidden.device.type, enabled=False):
        weights_N = student_hidden.new_ones(tokens, dtype=torch.float32) if token_weights is None else token_weights.float()
        weights_N = weights_N if labels is None else weights_N * (labels >= 0)
        hidden_grad = student_hidden.new_empty(student_hidden.shape) if wants_hidden else None
        weight_grad = None
        if wants_weight:
            weight_grad = torch.empty_like(student_weight, dtype=torch.promote_types(student_weight.dtype, torch.float32))
            weight_grad[shard.width if tokens else 0 :] = 0
        most = chunk_size or chunk_tokens(shard.width, student_hidden.device.type)
        shape = (max((part.stop - part.start for part in chunks(tokens, most)), default=0), shard.width)
        student_buffer = student_hidden.new_empty(shape)
        teacher_buffer = None if teacher_hidden is None else teacher_hidden.new_empty(shape)
        found: list[Terms] = []

        for part in chunks(tokens, most):
            size, learns = part.stop - part.start, wants_hidden or wants_weight
            here = objective if size > 1 else dataclasses.replace(objective, compile=False)  # 1 would recompile
            chunk = Chunk(
                shard.logits(student_hidden[part], student_weight, student_buffer[:size]),
                labels_n=None if labels is None else labels[part],
                logits_weight_n=weights_N[part] * logits_weight if learns else None,
                lm_weight_n=weights_N[part] * lm_weight if learns and uses_lm else None,
            )
            teacher: Tensor | SparseTargets | None = None if targets is None else targets[part]
            if teacher_hidden is not None and teacher_weight is not None and teacher_buffer is not None:
                teacher = shard.logits(teacher_hidden[part], teacher_weight, teacher_buffer[:size])
            terms = _metrics(here, chunk, teacher) if metrics else {}
            if top_k and isinstance(teacher, Tensor):
                teacher = sparse.top_targets(here, teacher, min(top_k, vocab_size), renormalize)
            is_sparse = isinstance(teacher, SparseTargets)
            found.append(terms | (sparse.sparse_terms if is_sparse else dense_terms)(here, chunk, teacher))  # type: ignore[operator]
            if hidden_grad is not None:
                torch.mm(chunk.student_nv, student_weight[: shard.width], out=hidden_grad[part])
            if weight_grad is not None:
                _accumulate(weight_grad[: shard.width], chunk.student_nv, student_hidden[part], first=part.start == 0)

        names = ["logits"] * has_teacher + ["lm", "student_ce"] * (labels is not None)
        terms = {name: torch.cat([item[name] for item in found] or [weights_N]) for name in (found[0] if found else names)}
        total = (weights_N * (logits_weight * terms.get("logits", 0.0) + lm_weight * terms.get("lm", 0.0))).sum()
        if hidden_grad is not None and reduce_hidden_grad:
            shard.summed(hidden_grad)
    return HeadOutput(_KnownGradients.apply(student_hidden, student_weight, total, [hidden_grad, weight_grad]), **terms)


def _metrics(objective: Objective, chunk: Chunk, teacher: Tensor | SparseTargets | None) -> Terms:
    if teacher is None:
        return {}
    shard, terms = objective.shard, {}
    if isinstance(teacher, SparseTargets):
        likeliest = teacher.indices.gather(1, teacher.logprobs.argmax(1, keepdim=True))
    else:
        likeliest = shard.top(teacher, 1)[1]
        if chunk.labels_n is not None:
            terms["teacher_ce"] = cross_entropy(shard, teacher, objective.norm(teacher, cold=True), chunk.labels_n)
    return terms | {"agreement": (shard.top(chunk.student_nv, 1)[1] == likeliest)[:, 0].float()}


def _check(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor | None,
    teacher_weight: Tensor | None,
    targets: SparseTargets | None,
    labels: Tensor | None,
    divergence: str,
    lm_weight: float | Tensor,
) -> None:
    if divergence not in DIVERGENCES:
        raise ValueError(f"divergence must be one of {', '.join(DIVERGENCES)}, not {divergence!r}")
    if (teacher_hidden is None) != (teacher_weight is None) or (teacher_hidden is not None and targets is not None):
        raise ValueError("give teacher_hidden with teacher_weight, or targets in their place")
    if labels is None and (isinstance(lm_weight, Tensor) or lm_weight or (teacher_hidden is None and targets is None)):
        raise ValueError("labels are needed for the lm term, and where there is no teacher")
    if targets is not None and targets.kind in ("sample", "cross_entropy") and divergence != "forward_kl":
        raise ValueError(f"targets of kind {targets.kind} give forward_kl alone")
    if targets is not None and targets.kind == "bucket" and targets.rest is None:
        raise ValueError("targets of kind bucket need `rest`")
    for hidden, weight in ((student_hidden, student_weight), (teacher_hidden, teacher_weight)):
        if hidden is not None and weight is not None and hidden.shape != (len(student_hidden), weight.shape[-1]):
            raise ValueError(f"hidden states must be [tokens, {weight.shape[-1]}] for this layer, not {list(hidden.shape)}")
