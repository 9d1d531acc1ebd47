"""Terms between hidden states."""

import torch.nn.functional as F
from torch import Tensor


def hidden_term(kind: str, student: Tensor, teacher: Tensor) -> Tensor:
    """[tokens], in fp32, from two [tokens, hidden] tensors."""
    student, teacher = student.float(), teacher.detach().float()
    if kind == "cosine":
        return 1 - F.cosine_similarity(student, teacher, dim=-1)
    squares = (student - teacher).square()
    return squares.sum(-1) if kind == "mse" else squares.mean(-1)
