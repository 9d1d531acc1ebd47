"""Terms and metrics of a sequence classifier. Shapes: N rows, C outputs of the head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_distill.losses import divergences


def teacher_term(
    task: str, student_NC: Tensor, teacher_NC: Tensor, divergence: str, temperature: float, mix_weight: float
) -> Tensor:
    """[N]: a divergence between the softmaxes, or the mean over outputs of the binary KL or the squared error."""
    if task == "regression":
        return (student_NC - teacher_NC.detach()).square().mean(1)
    logits = [student_NC / temperature, teacher_NC / temperature]
    if task == "multi_label":
        logits = [torch.stack([values, torch.zeros_like(values)], -1) for values in logits]
    student, teacher = logits
    with torch.no_grad():
        value, gradient = divergences.with_gradient(divergence, student, teacher, student.new_full((), mix_weight))
    value = value + (gradient * (student - student.detach()).nan_to_num()).sum(-1)
    return value.mean(1) if task == "multi_label" else value


def label_term(task: str, outputs_NC: Tensor, targets_NC: Tensor) -> Tensor:
    """[N]: cross-entropy, or the mean over outputs of the binary cross-entropy or the squared error."""
    if task == "single_label":
        return -(targets_NC * outputs_NC.log_softmax(1)).sum(1)
    if task == "multi_label":
        return F.binary_cross_entropy_with_logits(outputs_NC, targets_NC, reduction="none").mean(1)
    return (outputs_NC - targets_NC).square().mean(1)


def same_decision(task: str, first_NC: Tensor, second_NC: Tensor) -> Tensor:
    """[N]: 1 where the top class is the same, or else the share of the outputs that have the same sign."""
    if task == "single_label":
        return (first_NC.argmax(1) == second_NC.argmax(1)).float()
    return ((first_NC > 0) == (second_NC > 0)).float().mean(1)
