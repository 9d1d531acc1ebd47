"""The five divergences, element by element, from the student's and the teacher's log-probabilities.

Each gives `(value, pull)`. Summed over the vocabulary, `value` is the divergence. Its gradient with respect to the
student's logits is `pull - softmax * sum(pull)`, so any multiple of the student's softmax may be left out of `pull`.
"""

import torch
from torch import Tensor

# Logits are raised to this floor, where exp gives 0 as it does for -inf, but differences stay finite.
FLOOR = -1e4


def _mixture(first: Tensor, second: Tensor, share: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """p, q and log(share * p + (1 - share) * q) from log p and log q, with no underflow in the logarithm."""
    top = torch.maximum(first, second)
    ratio = torch.exp(-(first - second).abs())
    p, q = torch.where(first >= second, 1.0, ratio), torch.where(first >= second, ratio, 1.0)
    scale = top.exp()
    return p * scale, q * scale, top + torch.log(share * p + (1 - share) * q)


def forward_kl(student: Tensor, teacher: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    t = teacher.exp()
    return t * (teacher - student), -t


def reverse_kl(student: Tensor, teacher: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    value = student.exp() * (student - teacher)
    return value, value


def jsd(student: Tensor, teacher: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    t, s, mixed = _mixture(teacher, student, beta)
    pull = (1 - beta) * s * (student - mixed)
    return beta * t * (teacher - mixed) + pull, pull


def skew_kl(student: Tensor, teacher: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    t, _, mixed = _mixture(teacher, student, alpha)
    return t * (teacher - mixed), -(1 - alpha) * t * torch.exp(student - mixed)


def skew_reverse_kl(student: Tensor, teacher: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    s, _, mixed = _mixture(student, teacher, alpha)
    value = s * (student - mixed)
    return value, value - alpha * s * torch.exp(student - mixed)


DIVERGENCES = {
    divergence.__name__: divergence for divergence in (forward_kl, reverse_kl, jsd, skew_kl, skew_reverse_kl)
}


def between(name: str, student_logits: Tensor, teacher_logits: Tensor, share: Tensor) -> Tensor:
    """A divergence between two small softmaxes over the last dimension, for autograd to differentiate."""
    student, teacher = (logits.clamp(min=FLOOR).log_softmax(-1) for logits in (student_logits, teacher_logits))
    with torch.no_grad():
        value, pull = DIVERGENCES[name](student, teacher, share)
    return value.sum(-1) + (pull * (student - student.detach())).sum(-1)
