"""The five divergences, element by element, from the student's and the teacher's log-probabilities.

Each gives `(value, grad_term)`. Summed over the vocabulary, `value` is the divergence. Its gradient at the student's
logits is `grad_term - softmax * sum(grad_term)`, so `grad_term` may leave out any multiple of the student's softmax.
"""

import math

import torch
from torch import Tensor

# Log-probabilities are raised to this floor, where exp gives 0 as it does for -inf, but differences stay finite.
FLOOR = -1e4
_LOG2_E = 1 / math.log(2)


def exp(x: Tensor) -> Tensor:
    """Base 2 takes a fifth off the compiled passes on a CPU. Eagerly, it would cost one more operation."""
    return torch.exp2(x * _LOG2_E) if torch.compiler.is_compiling() else torch.exp(x)


def _mixture(p: Tensor, q: Tensor, mix_weight: Tensor) -> Tensor:
    """Never 0, so that its logarithm and ratios to it stay finite where both probabilities underflow."""
    return mix_weight * p + (1 - mix_weight) * q + 1e-36


def forward_kl(student: Tensor, teacher: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    t = exp(teacher)
    return t * (teacher - student), -t


def reverse_kl(student: Tensor, teacher: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    value = exp(student) * (student - teacher)
    return value, value


def jsd(student: Tensor, teacher: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    s, t = exp(student), exp(teacher)
    mixed = _mixture(t, s, beta).log()
    grad_term = (1 - beta) * s * (student - mixed)
    return beta * t * (teacher - mixed) + grad_term, grad_term


def skew_kl(student: Tensor, teacher: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    s, t = exp(student), exp(teacher)
    m = _mixture(t, s, alpha)
    return t * (teacher - m.log()), (alpha - 1) * t * (s / m)


def skew_reverse_kl(student: Tensor, teacher: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    s, t = exp(student), exp(teacher)
    m = _mixture(s, t, alpha)
    value = s * (student - m.log())
    return value, value - alpha * s * (s / m)


DIVERGENCES = {function.__name__: function for function in (forward_kl, reverse_kl, jsd, skew_kl, skew_reverse_kl)}


def log_softmax(logits: Tensor) -> Tensor:
    """Over the last dimension, and finite even where every logit is -inf."""
    return logits.clamp(min=torch.finfo(logits.dtype).min).log_softmax(-1).clamp(min=FLOOR)


def with_gradient(
    name: str, student_logits: Tensor, teacher_logits: Tensor, mix_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """A divergence between two small softmaxes over the last dimension, and its gradient at the student's logits."""
    student = log_softmax(student_logits)
    value, grad_term = DIVERGENCES[name](student, log_softmax(teacher_logits), mix_weight)
    return value.sum(-1).clamp(min=0), grad_term - exp(student) * grad_term.sum(-1, keepdim=True)
