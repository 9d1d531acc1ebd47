"""The fused head for a teacher with another tokenizer. docs/cross-tokenizer.md gives the loss.

Both models' logits are folded into buckets, on which the ordinary passes run. A cross-entropy is that of the label's
bucket plus that of the label within it, so every target has the second part, and only the first differs at a pair.

Shapes: N tokens, n of them in a chunk; on this rank, v rows of an output layer and b buckets.
"""

import dataclasses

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

    def step(self, part: slice, given: Terms, gradients: Gradients, metrics: bool) -> Terms:
        config, buckets, (own, other), learns = self._config, self._buckets, self._shards, gradients.are_wanted
        labels_n, previous_n, paired_n, on_logits_n, on_lm_n = (values[part] for values in given.values())
        student_nb, teacher_nb = (buffer[: len(labels_n)] for buffer in self._of_buckets)
        bucket_n = buckets.of_student[labels_n]
        teacher_nv = _logits(self._teacher, other, part, self._buffer, config.compile)
        buckets.teacher.forward(teacher_nv, teacher_nb, keep_shares=False)
        buckets.mask(teacher_nb, previous_n, bucket_n)
        student_nv = _logits(self._student, own, part, self._buffer, config.compile)
        shares_nm = buckets.student.forward(student_nv, student_nb, keep_shares=learns)

        within_n = (buckets.shard.picked(student_nb, bucket_n[:, None]) - own.picked(student_nv, labels_n[:, None]))[
            :, 0
        ]
        factor_n = torch.exp(-cross_entropy_of(config, student_nb, bucket_n) - within_n) if self._dft else 1.0
        on_lm_n = on_lm_n * factor_n
        weights = (on_logits_n * paired_n, on_logits_n * ~paired_n + on_lm_n) if learns else (None, None)
        chunk = Chunk(student_nb, bucket_n, *weights)
        terms = {"agreement": agreement(config, chunk, buckets.shard.top(teacher_nb, 1)[1])} if metrics else {}
        found = dense_terms(config, chunk, teacher_nb)
        if learns:
            on_within_n1 = (on_logits_n + on_lm_n)[:, None]
            buckets.shard.add(student_nb, bucket_n[:, None], on_within_n1)
            buckets.spread(student_nb, shares_nm, student_nv)
            own.add(student_nv, labels_n[:, None], -on_within_n1)
            gradients.add(part, student_nv)
        entropy_n = found["student_ce"] + within_n
        terms |= {"divergence": torch.where(paired_n, found["logits"], 0.0), "student_ce": entropy_n}
        return terms | {
            "logits": torch.where(paired_n, found["logits"] + within_n, entropy_n),
            "lm": entropy_n * factor_n,
        }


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
        given = {"labels": labels, "previous": previous, "paired": paired}
        given |= {"logits": weights_N * logits_weight, "lm": weights_N * lm_weight}
        found = [chunked.step(part, given, gradients, metrics) for part in chunks(len(labels), most)]
        names = ["logits", "lm", "student_ce", "divergence", *(["agreement"] if metrics else [])]
        terms = {name: torch.cat([item[name] for item in found] or [weights_N]) for name in names}
        total = (given["logits"] * terms["logits"] + given["lm"] * terms["lm"]).sum()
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
