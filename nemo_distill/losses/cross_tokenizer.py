"""The fused head for a teacher with another tokenizer. docs/cross-tokenizer.md gives the loss.

Both models' logits are folded into buckets, on which the ordinary passes run. A cross-entropy is that of the label's
bucket plus that of the label within it, so every target has the second part, and only the first differs at a pair.

Shapes: N tokens, n of them in a chunk; on this rank, v rows of an output layer and b buckets.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_distill.head_sizes import WORTH_COMPILING
from nemo_distill.losses.adjustment import LogitAdjustment
from nemo_distill.losses.buckets import BucketShard
from nemo_distill.losses.chunk import Chunk, ChunkConfig, Terms, agreement, cross_entropy_of, dense_terms
from nemo_distill.losses.gradients import Gradients
from nemo_distill.losses.head import HeadOutput, Layer, chunk_tokens, chunks, longest_chunk
from nemo_distill.losses.shards import Shard


@dataclasses.dataclass(frozen=True)
class CrossOutput(HeadOutput):
    divergence: Tensor | None = None
    """[N]: the buckets' KL, times T² if asked. 0 where a token has no pair."""


class _PerToken(NamedTuple):
    labels: Tensor
    previous: Tensor
    paired: Tensor
    on_logits: Tensor
    on_lm: Tensor
    """The weights of the two terms."""


def _logits(layer: Layer, shard: Shard, part: slice, buffer: Tensor, compile: bool) -> Tensor:
    logits_nv = shard.logits(layer.hidden[part], layer.weight, buffer[:, : shard.width])
    if layer.adjustment:
        layer.adjustment.apply(logits_nv[:, : shard.real], compile)
    return logits_nv


class _ChunkedLoss:
    """One buffer takes the teacher's logits, then the student's, and at last their gradient."""

    def __init__(
        self, config: ChunkConfig, buckets: BucketShard, student: Layer, teacher: Layer, most: int, dft: bool
    ) -> None:
        self._config, self._buckets, self._student, self._teacher, self._dft = config, buckets, student, teacher, dft
        self._shards = buckets.student_shard, buckets.teacher_shard(teacher.weight)
        tokens = longest_chunk(len(student.hidden), most)
        self._buffer = max(self._shards, key=lambda shard: shard.width).buffer(student.hidden, tokens)
        self._of_buckets = [buckets.shard.buffer(student.hidden, tokens) for _ in range(2)]

    def _folded(self, part: slice, given: _PerToken, bucket_n: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The student's and the teacher's buckets, the members' shares, and the label's cross-entropy in its bucket."""
        buckets, (own, other), compile = self._buckets, self._shards, self._config.compile
        student_nb, teacher_nb = (buffer[: len(bucket_n)] for buffer in self._of_buckets)
        buckets.teacher.forward(_logits(self._teacher, other, part, self._buffer, compile), teacher_nb)
        buckets.mask(teacher_nb, given.previous, bucket_n)
        student_nv = _logits(self._student, own, part, self._buffer, compile)
        shares_nm, logit_n = buckets.student.forward(student_nv, student_nb, bucket_n)
        within_n = own.summed(logit_n) - own.picked(student_nv, given.labels[:, None])[:, 0]
        return student_nb, teacher_nb, shares_nm, torch.where(buckets.has_company[given.labels], within_n, 0.0)

    def _at_tokens(
        self, gradient_nb: Tensor, shares_nm: Tensor, labels_n1: Tensor, within_n1: Tensor, weight_n1: Tensor
    ) -> Tensor:
        """The gradient at the student's logits, from the buckets' and the `weight` of the term `within` a bucket."""
        buckets, own = self._buckets, self._shards[0]
        bucket_n1, gradient_nv = buckets.of_student[labels_n1], self._buffer[: len(labels_n1), : own.width]
        # The label's is a small difference of large parts, and so is formed in fp32.
        label_n1 = buckets.shard.picked(gradient_nb, bucket_n1) * (-within_n1).exp() + weight_n1 * (-within_n1).expm1()
        buckets.shard.add(gradient_nb, bucket_n1, weight_n1)
        buckets.spread(gradient_nb, shares_nm, gradient_nv)
        own.put(gradient_nv, labels_n1, label_n1)
        return gradient_nv

    def step(self, part: slice, whole: _PerToken, gradients: Gradients, metrics: bool) -> Terms:
        config, given = self._config, _PerToken(*(values[part] for values in whole))
        bucket_n, paired_n = self._buckets.of_student[given.labels], given.paired
        student_nb, teacher_nb, shares_nm, within_n = self._folded(part, given, bucket_n)
        factor_n = torch.exp(-cross_entropy_of(config, student_nb, bucket_n) - within_n) if self._dft else 1.0
        on_lm_n = given.on_lm * factor_n
        weights = given.on_logits * paired_n, given.on_logits * ~paired_n + on_lm_n
        chunk = Chunk(student_nb, bucket_n, *(weights if gradients.are_wanted else (None, None)))
        terms = {"agreement": agreement(config, chunk, config.shard.top(teacher_nb, 1)[1])} if metrics else {}
        found = dense_terms(config, chunk, teacher_nb)
        if gradients.are_wanted:
            columns = given.labels[:, None], within_n[:, None], (given.on_logits + on_lm_n)[:, None]
            gradients.add(part, self._at_tokens(student_nb, shares_nm, *columns))
        entropy_n = found["student_ce"] + within_n
        terms |= {"student_ce": entropy_n, "lm": entropy_n * factor_n, "divergence": found["logits"] * paired_n}
        return terms | {"logits": torch.where(paired_n, found["logits"] + within_n, entropy_n)}


def cross_tokenizer_loss(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    buckets: BucketShard,
    *,
    labels: Tensor,
    previous: Tensor,
    paired: Tensor,
    teacher_adjustment: LogitAdjustment | None = None,
    token_weights: Tensor | float = 1.0,
    temperature: float = 1.0,
    scale_by_temperature: bool = True,
    logits_weight: float | Tensor = 1.0,
    lm_weight: float | Tensor = 0.0,
    dft: bool = False,
    reduce_hidden_grad: bool = True,
    metrics: bool = False,
    chunk_size: int | None = None,
    compile: bool | None = None,
    main_grad: Tensor | None = None,
) -> CrossOutput:
    """As `distillation_loss`, and collective over the ranks of `buckets`.

    Args:
        teacher_hidden: [N, H], the state that predicts each target's pair; anything finite where it has none.
        teacher_weight: `buckets.teacher_rows` of the output layer. An adjustment's bias is split likewise.
        previous: [N], the student's token before each target, or -1 at the start of an answer.
        paired: [N] booleans.
    """
    own, device = buckets.student_shard, student_hidden.device
    compile = student_weight.numel() >= WORTH_COMPILING if compile is None else compile
    config = ChunkConfig.of(buckets.shard, device, temperature)
    config = dataclasses.replace(config, term_scale=temperature**2 if scale_by_temperature else 1.0, compile=compile)
    most = chunk_size or chunk_tokens(max(len(student_weight), len(teacher_weight)), student_hidden)
    layers = Layer(student_hidden, student_weight), Layer(teacher_hidden, teacher_weight, teacher_adjustment)
    chunked = _ChunkedLoss(config, buckets, *layers, most, dft)
    gradients = Gradients(student_hidden, student_weight, own, most, main_grad)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        weights_N = torch.ones_like(labels, dtype=torch.float32) * token_weights
        given = _PerToken(labels, previous, paired, weights_N * logits_weight, weights_N * lm_weight)
        found = [chunked.step(part, given, gradients, metrics) for part in chunks(len(labels), most)]
        names = ["logits", "lm", "student_ce", "divergence", *(["agreement"] if metrics else [])]
        terms = {name: torch.cat([item[name] for item in found] or [weights_N]) for name in names}
        total = (given.on_logits * terms["logits"] + given.on_lm * terms["lm"]).sum()
    return CrossOutput(gradients.attached(total, reduce_hidden_grad), **terms)


@torch.no_grad()
def teacher_cross_entropy(teacher: Layer, buckets: BucketShard, labels: Tensor) -> Tensor:
    """Of the teacher's own targets, over its whole vocabulary. Collective."""
    shard, ids = buckets.teacher_shard(teacher.weight), buckets.teacher_ids[labels]
    config, most = ChunkConfig.of(shard, labels.device, 1.0), chunk_tokens(len(teacher.weight), teacher.hidden)
    buffer, entropy_N = shard.buffer(teacher.hidden, longest_chunk(len(ids), most)), torch.empty_like(ids).float()
    for part in chunks(len(ids), most):
        entropy_N[part] = cross_entropy_of(config, _logits(teacher, shard, part, buffer, False), ids[part])
    return entropy_N
