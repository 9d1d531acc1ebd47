"""The fused head: both output layers, the loss and its gradients in one loop over chunks of tokens.

Shapes: N tokens, n of them in a chunk, h and H the student's and the teacher's hidden size, v rows of an output layer.
With a `group`, each rank holds v consecutive rows of both output layers, and all N hidden states.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_distill.arithmetic import ceil_div
from nemo_distill.head_sizes import CHUNK_BYTES, WORTH_COMPILING
from nemo_distill.losses import arguments, products, sparse
from nemo_distill.losses.adjustment import LogitAdjustment
from nemo_distill.losses.chunk import Chunk, ChunkConfig, Terms, agreement, dense_terms, metric_terms
from nemo_distill.losses.gradients import Gradients
from nemo_distill.losses.shards import Shard
from nemo_distill.losses.sparse import SparseTargets

_TILE = 256  # tokens. With fewer the products wait for the weights, and between multiples they lose a tenth.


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


def chunk_tokens(rows: int, hidden: Tensor) -> int:
    """The default number of tokens in a chunk, for an output layer of which each rank holds this many rows."""
    logits = CHUNK_BYTES["cpu" if hidden.is_cpu else "gpu"] // products.logits_dtype(hidden).itemsize
    return max(_TILE, logits // rows // _TILE * _TILE)


def chunks(tokens: int, most: int) -> Iterator[slice]:
    """Near-equal chunks, so that none is left with a few tokens. They are cut at whole tiles of a matrix product."""
    count, tile = ceil_div(tokens, most), 1 if most % _TILE else _TILE
    tiles = ceil_div(tokens, tile)
    ends = [min(tokens, ceil_div(tiles * index, count) * tile) for index in range(1, count + 1)]
    return itertools.starmap(slice, itertools.pairwise([0, *ends]))


def longest_chunk(tokens: int, most: int) -> int:
    return max((part.stop - part.start for part in chunks(tokens, most)), default=0)


class Layer(NamedTuple):
    hidden: Tensor
    weight: Tensor
    adjustment: LogitAdjustment | None = None


class _ChunkedLoss:
    """The buffers that all chunks share, and the gradients that they fill."""

    def __init__(
        self,
        config: ChunkConfig,
        student: Layer,
        teacher: Layer | SparseTargets | None,
        top: tuple[int, bool] | None,
        metrics: bool,
        most: int,
        main_grad: Tensor | None,
    ) -> None:
        self._config, self._student, self._teacher, self._top, self._metrics = config, student, teacher, top, metrics
        shard, longest = config.shard, longest_chunk(len(student.hidden), most)
        self._student_buffer = shard.buffer(student.hidden, longest)
        self._teacher_buffer = shard.buffer(teacher.hidden, longest) if isinstance(teacher, Layer) else None
        self.gradients = Gradients(student.hidden, student.weight, shard, most, main_grad)

    def step(self, part: slice, labels_N: Tensor | None, on_logits_N: Tensor, on_lm_N: Tensor | None) -> Terms:
        config, shard, teacher, learns = self._config, self._config.shard, self._teacher, self.gradients.are_wanted
        chunk = Chunk(
            shard.logits(self._student.hidden[part], self._student.weight, self._student_buffer),
            labels_n=None if labels_N is None else labels_N[part],
            logits_weight_n=on_logits_N[part] if learns else None,
            lm_weight_n=on_lm_N[part] if learns and on_lm_N is not None else None,
        )
        if isinstance(teacher, Layer):
            teacher_nv = shard.logits(teacher.hidden[part], teacher.weight, self._teacher_buffer)
            if teacher.adjustment:
                teacher.adjustment.apply(teacher_nv[:, : shard.real], config.compile)
            terms = metric_terms(config, chunk, teacher_nv) if self._metrics else {}
            if self._top:
                terms |= sparse.sparse_terms(config, chunk, sparse.top_targets(config, teacher_nv, *self._top))
            else:
                terms |= dense_terms(config, chunk, teacher_nv)
        elif teacher is not None:
            terms = {"agreement": agreement(config, chunk, teacher[part].likeliest())} if self._metrics else {}
            terms |= sparse.sparse_terms(config, chunk, teacher[part])
        else:
            terms = dense_terms(config, chunk, None)
        self.gradients.add(part, chunk.student_nv)
        return terms


def distillation_loss(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    *,
    teacher_adjustment: LogitAdjustment | None = None,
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
    main_grad: Tensor | None = None,
) -> HeadOutput:
    """The loss of a student against a teacher, summed over tokens. Logits exist for one chunk of tokens at a time.

    Args:
        student_hidden, teacher_hidden: final hidden states of the target tokens, [N, h] and [N, H].
        student_weight, teacher_weight: the output layers, [v, h] and [v, H].
        teacher_adjustment: the bias, scale and soft cap of the teacher's logits, if it has any.
        targets: sparse targets, in place of the teacher's states and weight.
        labels: [N] ids for the `lm` term. A token with a negative label takes part in no term, but is still computed.
        token_weights: [N] factors on each token's loss.
        divergence, temperature, scale_by_temperature, beta, skew, top_k, renormalize: as in a recipe's `loss.logits`.
        logits_weight, lm_weight, dft: the terms' weights, and `loss.lm.dft`.
        vocab_size: ids from here on are padding. Default: the rows of the narrower output layer.
        group: the ranks over which the vocabulary is split. The call is then collective.
        reduce_hidden_grad: sum the hidden states' gradient over `group`. Turn it off if the caller's graph does that.
        metrics: also give `teacher_ce` and `agreement`.
        chunk_size: the most tokens whose logits exist at once.
        compile: use `torch.compile`. Default: yes, unless the output layer is a toy's.
        main_grad: an fp32 buffer in the shape of `student_weight`. The weight's gradient is added to it during this
            call, and needs no memory of its own. `total` must then reach `backward` unscaled, and gives the weight an
            empty sparse gradient, so that hooks on the weight still run.
    """
    tokens, device = len(student_hidden), student_hidden.device
    has_teacher = teacher_hidden is not None or targets is not None
    uses_lm = isinstance(lm_weight, Tensor) or lm_weight != 0
    if (teacher_hidden is None) != (teacher_weight is None) or (teacher_hidden is not None and targets is not None):
        raise ValueError("give teacher_hidden with teacher_weight, or targets in their place")
    if labels is None and (uses_lm or not has_teacher):
        raise ValueError("labels are needed for the lm term, and where there is no teacher")
    positive = {"temperature": temperature, "top_k": top_k, "vocab_size": vocab_size, "chunk_size": chunk_size}
    arguments.check_settings(divergence, beta, skew, **positive)
    arguments.check_layer("student", student_hidden, student_weight, tokens)
    arguments.check_per_token(tokens, labels=labels, token_weights=token_weights)
    arguments.check_main_grad(main_grad, student_weight)
    arguments.check_adjustment(teacher_adjustment, teacher_weight)
    rows, ranks = len(student_weight), 1 if group is None else group.size()
    teacher: Layer | SparseTargets | None = targets
    if teacher_hidden is not None and teacher_weight is not None:
        arguments.check_layer("teacher", teacher_hidden, teacher_weight, tokens)
        if ranks > 1 and len(teacher_weight) != rows:
            raise ValueError("with a group, both output layers must be padded to the same number of rows")
        teacher, rows = Layer(teacher_hidden, teacher_weight, teacher_adjustment), min(rows, len(teacher_weight))
    vocab_size = vocab_size or rows * ranks
    shard = Shard.of(rows, vocab_size, group)
    if labels is not None:
        arguments.check_ids("labels", labels, vocab_size)
    if targets is not None:
        arguments.check_targets(targets, divergence, tokens, vocab_size)

    compile = rows * student_weight.shape[1] >= WORTH_COMPILING if compile is None else compile
    term_scale = temperature**2 if scale_by_temperature else 1.0
    config = ChunkConfig.of(shard, device, temperature if has_teacher else 1.0, beta if divergence == "jsd" else skew)
    config = dataclasses.replace(config, divergence=divergence, term_scale=term_scale, dft=dft, compile=compile)
    top = (min(top_k, vocab_size), renormalize) if top_k else None
    most = chunk_size or chunk_tokens(rows, student_hidden)
    chunked = _ChunkedLoss(config, Layer(student_hidden, student_weight), teacher, top, metrics, most, main_grad)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        if token_weights is None:
            token_weights = torch.ones(tokens, dtype=torch.float32, device=device)
        weights_N = token_weights.float() if labels is None else token_weights.float() * (labels >= 0)
        on_logits_N, on_lm_N = weights_N * logits_weight, weights_N * lm_weight
        found = [chunked.step(part, labels, on_logits_N, on_lm_N if uses_lm else None) for part in chunks(tokens, most)]
        names = ["logits"] if has_teacher else []
        names += ["lm", "student_ce"] if labels is not None else []
        if metrics and has_teacher:
            names += ["agreement", "teacher_ce"] if labels is not None and targets is None else ["agreement"]
        terms = {name: torch.cat([item[name] for item in found] or [weights_N]) for name in names}
        total = (on_logits_N * terms.get("logits", 0.0) + on_lm_N * terms.get("lm", 0.0)).sum()
    return HeadOutput(chunked.gradients.attached(total, reduce_hidden_grad), **terms)
