"""Terms between hidden states, and NeMo's rule for weighing them against the other terms."""

import torch
import torch.nn.functional as F
from torch import Tensor

_NEGLIGIBLE = 1e-6  # a token; below it a term is rounding noise, which a ratio would blow up


def hidden_term(kind: str, student: Tensor, teacher: Tensor) -> Tensor:
    """[tokens], in fp32, from two [tokens, hidden] tensors."""
    student, teacher = student.float(), teacher.detach().float()
    if kind == "cosine":
        return 1 - F.cosine_similarity(student, teacher, dim=-1)
    squares = (student - teacher).square()
    return squares.sum(-1) if kind == "mse" else squares.mean(-1)


def _ratio(wanted: Tensor, present: Tensor, tokens: Tensor) -> Tensor:
    return torch.where(present > _NEGLIGIBLE * tokens, wanted / present, 0.0)


def nemo_factors(logits: Tensor, hidden: Tensor, lm: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Factors on the logits term and on the hidden term, from one micro-batch's detached sums.

    The hidden term is brought to the size of the logits term. With an `lm` term, their sum is brought to its size.
    """
    on_hidden = _ratio(logits, hidden, tokens)
    on_both = torch.ones_like(logits) if lm is None else _ratio(lm, logits + on_hidden * hidden, tokens)
    return on_both, on_both * on_hidden
