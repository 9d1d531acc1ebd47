"""The losses as their formulas read: float64, full logits and autograd. Imports nothing from nemo_distill."""

import torch
from torch import Tensor

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", "skew_kl", "skew_reverse_kl")


def _kl(p: Tensor, q: Tensor) -> Tensor:
    """KL(p‖q), with 0·log 0 = 0 in the value and in the gradient."""
    return (p * (torch.where(p > 0, p, 1.0).log() - torch.where(p > 0, q, 1.0).log())).sum(-1)


def divergence(name: str, student_logits: Tensor, teacher_logits: Tensor, share: float = 0.5) -> Tensor:
    """Each token's divergence, over the last dimension. `share` is `jsd`'s β or a skew divergence's α."""
    s, t = student_logits.double().softmax(-1), teacher_logits.double().softmax(-1)
    match name:
        case "forward_kl":
            return _kl(t, s)
        case "reverse_kl":
            return _kl(s, t)
        case "jsd":
            m = share * t + (1 - share) * s
            return share * _kl(t, m) + (1 - share) * _kl(s, m)
        case "skew_kl":
            return _kl(t, share * t + (1 - share) * s)
        case "skew_reverse_kl":
            return _kl(s, share * s + (1 - share) * t)
    raise ValueError(name)


def sparse_divergence(name, student_logits, indices, logprobs, kind, rest=None, share=0.5) -> Tensor:
    """Each token's term against a teacher that is known at `indices`, one token at a time."""
    values = [student_logits.sum() * 0]
    for token, (logits, ids, teacher) in enumerate(zip(student_logits, indices, logprobs.double(), strict=True)):
        student, ids, teacher = logits.log_softmax(0), ids[ids >= 0], teacher[ids >= 0]
        others = student[~torch.isin(torch.arange(len(student)), ids)]
        student = student[ids]
        if kind == "bucket" and len(others):
            student = torch.cat([student, others.logsumexp(0, keepdim=True)])
            teacher = torch.cat([teacher, rest[token, None].double()])
        if kind in ("bucket", "renormalized"):
            values.append(divergence(name, student, teacher, share))
        else:
            values.append((teacher.exp() * (teacher - student if kind == "sample" else -student)).sum())
    return torch.stack(values)[1:]


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The ids and log-probabilities of the k likeliest tokens, and the log-probability of all others."""
    logprobs, ids = logits.double().log_softmax(-1).sort(descending=True)
    return ids[:, :k], logprobs[:, :k], logprobs[:, k:].logsumexp(1)


def head(student_hidden, student_weight, teacher_hidden=None, teacher_weight=None, **options) -> dict[str, Tensor]:
    """`total` and each token's terms, for the arguments of `distillation_loss`."""
    get = options.get
    size = get("vocab_size") or min(len(weight) for weight in (student_weight, teacher_weight) if weight is not None)
    name, temperature, labels = get("divergence", "forward_kl"), get("temperature", 1.0), get("labels")
    share = get("beta", 0.5) if name == "jsd" else get("skew", 0.1)
    student = student_hidden.double() @ student_weight[:size].double().T
    teacher = None if teacher_hidden is None else teacher_hidden.double() @ teacher_weight[:size].double().T
    found, weights = {}, get("token_weights", torch.ones(len(student))).double()

    if (targets := get("targets")) is not None:
        sparse = (targets.indices, targets.logprobs, targets.kind, targets.rest)
        found["logits"] = sparse_divergence(name, student / temperature, *sparse, share)
    elif get("top_k"):
        ids, logprobs, rest = top_k(teacher / temperature, get("top_k"))
        kind = "renormalized" if get("renormalize") else "bucket"
        found["logits"] = sparse_divergence(name, student / temperature, ids, logprobs, kind, rest, share)
    elif teacher is not None:
        found["logits"] = divergence(name, student / temperature, teacher / temperature, share)
    if found and get("scale_by_temperature", True):
        found["logits"] = found["logits"] * temperature**2

    if labels is not None:
        weights = weights * (labels >= 0)
        found["student_ce"] = entropy = torch.nn.functional.cross_entropy(student, labels, reduction="none")
        found["lm"] = entropy * (-entropy.detach()).exp() if get("dft") else entropy
    if get("metrics") and teacher is not None:
        found["agreement"] = (student.argmax(1) == teacher.argmax(1)).double()
        if labels is not None:
            found["teacher_ce"] = torch.nn.functional.cross_entropy(teacher, labels, reduction="none")
    elif get("metrics") and targets is not None:
        likeliest = targets.logprobs.masked_fill(targets.indices < 0, -torch.inf).argmax(1, keepdim=True)
        found["agreement"] = (student.argmax(1) == targets.indices.gather(1, likeliest)[:, 0]).double()
    per_token = get("logits_weight", 1.0) * found.get("logits", 0.0) + get("lm_weight", 0.0) * found.get("lm", 0.0)
    return found | {"total": (weights * per_token).sum()}
