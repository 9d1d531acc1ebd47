"""The passes over a chunk of logits. Each compiles to vectorised loops on CPU, and to Triton on GPU.

Shapes: n tokens, v columns of this rank's logits. A `norm` [n] is a log-sum-exp: over this rank's columns where a pass
gives one, and over the whole vocabulary where it takes one. A `heat` is 1 / temperature.
Logits may be bf16; all arithmetic is fp32.
"""

import torch
from torch import Tensor

from nemo_distill.losses.divergences import DIVERGENCES, FLOOR, exp

EMPTY = -1e30  # the norm of logits that are all -inf


def scaled(logits: Tensor, heat: Tensor | None) -> Tensor:
    return logits.float() if heat is None else logits.float() * heat


def _shifted(logits_nv: Tensor, heat: Tensor | None, by_n: Tensor) -> Tensor:
    return scaled(logits_nv, heat) - by_n[:, None]


def _log_probabilities(logits_nv: Tensor, heat: Tensor | None, norm_n: Tensor) -> Tensor:
    return _shifted(logits_nv, heat, norm_n).clamp(min=FLOOR)


def _top(logits_nv: Tensor, heat: Tensor | None) -> Tensor:
    return scaled(logits_nv.amax(1), heat).clamp(min=EMPTY)


def local_norm(logits_nv: Tensor, heat: Tensor | None) -> Tensor:
    top_n = _top(logits_nv, heat)
    return top_n + exp(_shifted(logits_nv, heat, top_n)).sum(1).clamp(min=1).log()


def local_kl(p_nv: Tensor, q_nv: Tensor, heat: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Both norms, and KL(p‖q) between the softmaxes over this rank's columns, at one exponential a logit."""
    p_top_n, q_top_n = _top(p_nv, heat), _top(q_nv, heat)
    p, q = _log_probabilities(p_nv, heat, p_top_n), _log_probabilities(q_nv, heat, q_top_n)
    p_sum_n, q_sum_n = exp(p).sum(1).clamp(min=1), exp(q).sum(1).clamp(min=1)
    kl_n = (exp(p) * (p - q)).sum(1) / p_sum_n + (q_sum_n / p_sum_n).log()
    return p_top_n + p_sum_n.log(), q_top_n + q_sum_n.log(), kl_n


def divergence_sums(
    name: str,
    student_nv: Tensor,
    teacher_nv: Tensor,
    student_norm: Tensor,
    teacher_norm: Tensor,
    heat: Tensor | None,
    share: Tensor,
) -> tuple[Tensor, Tensor]:
    """This rank's part of each token's divergence, and of its summed pull."""
    student = _log_probabilities(student_nv, heat, student_norm)
    value, pull = DIVERGENCES[name](student, _log_probabilities(teacher_nv, heat, teacher_norm), share)
    return value.sum(1), pull.sum(1)


def write_gradient(
    name: str | None,
    student_nv: Tensor,
    teacher_nv: Tensor | None,
    student_norm: Tensor,
    teacher_norm: Tensor | None,
    heat: Tensor | None,
    share: Tensor,
    pull_weight: Tensor | None,
    softmax_weight: Tensor,
    cold_norm: Tensor | None,
    label_weight: Tensor | None,
    label_column: Tensor | None,
) -> None:
    """Overwrite the student's logits with the loss's gradient with respect to them.

    It is a weighted sum of the softmax, the divergence's pull, the label's one-hot vector and, where the temperature
    is not 1, the softmax at temperature 1 (given by `cold_norm`).
    """
    student = _log_probabilities(student_nv, heat, student_norm)
    gradient = softmax_weight[:, None] * exp(student)
    if name is not None and teacher_nv is not None and teacher_norm is not None and pull_weight is not None:
        _, pull = DIVERGENCES[name](student, _log_probabilities(teacher_nv, heat, teacher_norm), share)
        gradient = gradient + pull_weight[:, None] * pull
    if label_weight is not None and label_column is not None:
        if cold_norm is not None:
            gradient = gradient + label_weight[:, None] * exp(_log_probabilities(student_nv, None, cold_norm))
        columns = torch.arange(student_nv.shape[1], device=student_nv.device, dtype=torch.int32)
        gradient = gradient - torch.where(columns == label_column[:, None], label_weight[:, None], 0.0)
    student_nv.copy_(gradient)
