"""The passes over a chunk of logits. Each compiles to vectorised loops on CPU, and to Triton on GPU.

Shapes: n tokens, v columns of this rank's logits. An `lse` [n] is a log-sum-exp: over this rank's columns where a pass
gives one, and over the whole vocabulary where it takes one. `inv_temperature` is None at temperature 1.
Logits may be bf16; all arithmetic is fp32.
"""

import torch
from torch import Tensor

from nemo_distill.losses.divergences import DIVERGENCES, FLOOR, exp

EMPTY = -1e30  # the log-sum-exp of logits that are all -inf


def rows_stay_in_cache(logits_nv: Tensor) -> bool:
    """On a CPU a second loop over a row costs little, and exponentials much. On a GPU it is the other way round."""
    return logits_nv.is_cpu


def scaled(logits: Tensor, inv_temperature: Tensor | None) -> Tensor:
    return logits.float() if inv_temperature is None else logits.float() * inv_temperature


def adjust_logits(logits_nv: Tensor, bias_nv: Tensor | None, scale: Tensor, soft_cap: Tensor | None) -> None:
    """In place, what some models do after their output layer's product."""
    values_nv = (logits_nv.float() if bias_nv is None else logits_nv.float() + bias_nv) * scale
    logits_nv.copy_(values_nv if soft_cap is None else (values_nv / soft_cap).tanh() * soft_cap)


def _shifted(logits_nv: Tensor, inv_temperature: Tensor | None, by_n: Tensor) -> Tensor:
    return scaled(logits_nv, inv_temperature) - by_n[:, None]


def _log_probabilities(logits_nv: Tensor, inv_temperature: Tensor | None, lse_n: Tensor) -> Tensor:
    return _shifted(logits_nv, inv_temperature, lse_n).clamp(min=FLOOR)


def _top(logits_nv: Tensor, inv_temperature: Tensor | None) -> Tensor:
    return scaled(logits_nv.amax(1), inv_temperature).clamp(min=EMPTY)


def local_logsumexp(logits_nv: Tensor, inv_temperature: Tensor | None) -> Tensor:
    if rows_stay_in_cache(logits_nv):
        top_n = _top(logits_nv, inv_temperature)
        return top_n + exp(_shifted(logits_nv, inv_temperature, top_n)).sum(1).clamp(min=1).log()
    # In just this form, the compiler makes it an online softmax, which loads each logit once.
    values_nv = scaled(logits_nv, inv_temperature).clamp(min=EMPTY)
    top_n1 = values_nv.amax(dim=1, keepdim=True)
    return (top_n1 + (values_nv - top_n1).exp().sum(dim=1, keepdim=True).log())[:, 0]


def local_kl(p_nv: Tensor, q_nv: Tensor, inv_temperature: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Both log-sum-exps, and KL(p‖q) between the softmaxes over this rank's columns, at one exponential a logit."""
    p_top_n, q_top_n = _top(p_nv, inv_temperature), _top(q_nv, inv_temperature)
    p, q = _log_probabilities(p_nv, inv_temperature, p_top_n), _log_probabilities(q_nv, inv_temperature, q_top_n)
    p_sum_n, q_sum_n = exp(p).sum(1).clamp(min=1), exp(q).sum(1).clamp(min=1)
    kl_n = (exp(p) * (p - q)).sum(1) / p_sum_n + (q_sum_n / p_sum_n).log()
    return p_top_n + p_sum_n.log(), q_top_n + q_sum_n.log(), kl_n


def divergence_sums(
    name: str,
    student_nv: Tensor,
    teacher_nv: Tensor,
    student_lse: Tensor,
    teacher_lse: Tensor,
    inv_temperature: Tensor | None,
    mix_weight: Tensor,
) -> tuple[Tensor, Tensor]:
    """This rank's part of each token's divergence, and of its summed `grad_term`."""
    student = _log_probabilities(student_nv, inv_temperature, student_lse)
    teacher = _log_probabilities(teacher_nv, inv_temperature, teacher_lse)
    value, grad_term = DIVERGENCES[name](student, teacher, mix_weight)
    return value.sum(1), grad_term.sum(1)


def write_gradient(
    name: str | None,
    student_nv: Tensor,
    teacher_nv: Tensor | None,
    student_lse: Tensor,
    teacher_lse: Tensor | None,
    inv_temperature: Tensor | None,
    mix_weight: Tensor,
    grad_weight: Tensor | None,
    softmax_weight: Tensor,
    unit_lse: Tensor | None,
    label_weight: Tensor | None,
    label_column: Tensor | None,
) -> Tensor | None:
    """Overwrite the student's logits with the loss's gradient with respect to them.

    On a GPU, also give this rank's part of each token's forward KL, whose gradient needs the log-sum-exps alone.
    The gradient is a weighted sum of the softmax, the divergence's `grad_term`, the label's one-hot vector and, where
    the temperature is not 1, the softmax at temperature 1 (given by `unit_lse`).
    """
    student = _log_probabilities(student_nv, inv_temperature, student_lse)
    gradient, value_n = softmax_weight[:, None] * exp(student), None
    if name is not None and teacher_nv is not None and teacher_lse is not None and grad_weight is not None:
        teacher = _log_probabilities(teacher_nv, inv_temperature, teacher_lse)
        value, grad_term = DIVERGENCES[name](student, teacher, mix_weight)
        gradient = gradient + grad_weight[:, None] * grad_term
        if name == "forward_kl" and not rows_stay_in_cache(student_nv):
            # Summed directly, the logits would be needed until the row's end, and the compiler would copy them.
            value_n = value.as_strided(value.shape, value.stride()).sum(1)
    if label_weight is not None and label_column is not None:
        if unit_lse is not None:
            gradient = gradient + label_weight[:, None] * exp(_log_probabilities(student_nv, None, unit_lse))
        columns = torch.arange(student_nv.shape[1], device=student_nv.device, dtype=torch.int32)
        gradient = gradient - torch.where(columns == label_column[:, None], label_weight[:, None], 0.0)
    student_nv.copy_(gradient)
    return value_n
