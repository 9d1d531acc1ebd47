"""Classifier terms, hidden-state terms, and NeMo's balance."""

import pytest
import torch

from nemo_distill.losses import classifier
from nemo_distill.losses.hidden import hidden_term, nemo_factors
from tests.losses import reference


def _compare(ours, formula, device, dtype=torch.float32):
    """Values and gradients of two functions of a student's and a teacher's [6, 5] outputs."""
    student, teacher = (3 * torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))).to(dtype)
    results = []
    for function, to in ((ours, device), (formula, torch.float64)):
        leaf = student.to(to, copy=True).requires_grad_()
        value = function(leaf, teacher.to(to))
        value.backward(torch.arange(6).to(value))
        results.append((value.detach().cpu().double(), leaf.grad.cpu().to(dtype)))
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(results[0][1], results[1][1])


def _yes_or_no(logits):
    return torch.stack([logits.sigmoid(), 1 - logits.sigmoid()], -1).log()


@pytest.mark.parametrize("name", reference.DIVERGENCES)
@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_a_classifiers_teacher_term(task, name, device):
    formula = {
        "single_label": lambda s, t: reference.divergence(name, s / 2, t / 2, 0.3),
        "multi_label": lambda s, t: reference.divergence(name, _yes_or_no(s / 2), _yes_or_no(t / 2), 0.3).mean(1),
        "regression": lambda s, t: ((s - t) ** 2).mean(1),
    }[task]
    _compare(lambda s, t: classifier.teacher_term(task, s, t, name, 2.0, 0.3), formula, device)


@pytest.mark.parametrize(
    ("task", "targets", "formula"),
    [
        ("single_label", lambda t: t == t.amax(1, True), lambda s, t: s.logsumexp(1) - s[range(6), t.argmax(1)]),
        ("multi_label", lambda t: t > 0, lambda s, t: -(s * t.sign()).sigmoid().log().mean(1)),
        ("regression", lambda t: t, lambda s, t: ((s - t) ** 2).mean(1)),
    ],
)
def test_a_classifiers_label_term(task, targets, formula, device):
    _compare(lambda s, t: classifier.label_term(task, s, targets(t).float()), formula, device)


def test_same_decision():
    first, second = torch.tensor([[[2.0, 1.0], [-1.0, 1.0]], [[1.0, -1.0], [-1.0, -2.0]]])
    assert classifier.same_decision("single_label", first, second).tolist() == [1, 0]
    assert classifier.same_decision("multi_label", first, second).tolist() == [0.5, 0.5]


HIDDEN = {
    "cosine": lambda s, t: 1 - (s * t).sum(1) / s.norm(dim=1) / t.norm(dim=1),
    "mse": lambda s, t: ((s - t) ** 2).sum(1),
    "mse_mean": lambda s, t: ((s - t) ** 2).mean(1),
}


@pytest.mark.parametrize("kind", HIDDEN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hidden_terms(kind, dtype, device):
    _compare(lambda s, t: hidden_term(kind, s, t), HIDDEN[kind], device, dtype)


@pytest.mark.parametrize("kind", HIDDEN)
@pytest.mark.parametrize("tokens", [0, 2])
def test_hidden_terms_of_zeros_are_finite_and_teach_the_student_alone(kind, tokens):
    student, teacher = (torch.zeros(tokens, 4, requires_grad=True) for _ in range(2))
    (value := hidden_term(kind, student, teacher)).sum().backward()
    assert value.isfinite().all() and student.grad.isfinite().all() and teacher.grad is None


@pytest.mark.parametrize(
    ("logits", "hidden", "lm", "tokens", "factors"),
    [
        (6.0, 2.0, None, 10.0, (1, 3)),
        (6.0, 2.0, 24.0, 10.0, (2, 6)),
        (6.0, 0.0, 24.0, 10.0, (4, 0)),
        (0.0, 0.0, 24.0, 10.0, (0, 0)),  # The student equals the teacher,
        (1e-7, 1e-7, 24.0, 10.0, (0, 0)),  # or does so but for rounding.
        (0.0, 0.0, 0.0, 0.0, (0, 0)),
    ],
)
def test_nemo_balance(logits, hidden, lm, tokens, factors):
    found = nemo_factors(*(None if value is None else torch.tensor(value) for value in (logits, hidden, lm, tokens)))
    assert tuple(map(float, found)) == factors
