"""Random arguments for the fused head, and its comparison with the reference."""

import dataclasses

import torch

from nemo_distill.losses import SparseTargets, distillation_loss
from tests.losses import reference

UPSTREAM = 0.5  # The total is not the end of the graph.


def layers(tokens=13, rows=101, teacher_rows=None, dtype=torch.float32, seed=0, spread=2.0):
    """Hidden states and output layers whose logits have a standard deviation of about `spread`."""
    generator = torch.Generator().manual_seed(seed)
    found = {}
    for owner, size, height in (("student", 12, rows), ("teacher", 20, teacher_rows or rows)):
        hidden = torch.randn(tokens, size, generator=generator)
        weight = torch.randn(height, size, generator=generator) * spread / size**0.5
        if dtype == torch.bfloat16:  # Small whole numbers and eighths: the logits are then exact in bf16.
            hidden, weight = hidden.round(), (weight * 8).round() / 8
        found |= {f"{owner}_hidden": hidden.to(dtype), f"{owner}_weight": weight.to(dtype)}
    return found


def labelled(case, size=None):
    """With labels, of which every fifth is no target, and token weights."""
    tokens, generator = len(case["student_hidden"]), torch.Generator().manual_seed(1)
    labels = torch.randint(size or len(case["student_weight"]), (tokens,), generator=generator)
    if "teacher_hidden" in case:  # Some are among the teacher's likeliest tokens, as real labels are.
        labels[::2] = teacher_logits(case)[::2, :size].argmax(1)
    labels[3::5] = -100
    return case | {"labels": labels, "token_weights": torch.rand(tokens, generator=generator) * 2}


def teacher_logits(case):
    return case["teacher_hidden"].double() @ case["teacher_weight"].double().T


def without_teacher(case):
    return {name: value for name, value in case.items() if not name.startswith("teacher_")}


def with_targets(case, kind, k=7, size=None):
    """The teacher's top k in its place, in no order. Every third token has an unused entry."""
    ids, logprobs, rest = reference.top_k(teacher_logits(case)[:, :size], k)
    if ids.shape[1] > 1:
        rest[::3] = rest[::3].logaddexp(logprobs[::3, -1])
        ids[::3, -1], logprobs[::3, -1] = -1, 0.0
    return without_teacher(case) | {"targets": SparseTargets(ids.flip(1), logprobs.flip(1).float(), kind, rest.float())}


def on(device, value):
    if isinstance(value, SparseTargets):
        return SparseTargets(*(on(device, getattr(value, field.name)) for field in dataclasses.fields(value)))
    return value.detach().to(device, copy=True) if isinstance(value, torch.Tensor) else value


def ours(case, device="cpu", frozen=()):
    """The head's outputs and gradients, on the CPU."""
    case = {name: on(device, value) for name, value in case.items()}
    leaves = {name: case[name].requires_grad_() for name in ("student_hidden", "student_weight") if name not in frozen}
    out = distillation_loss(**case)
    if leaves:
        (out.total * UPSTREAM).backward()
    found = vars(out) | {name: leaf.grad for name, leaf in leaves.items()}
    return {name: value.detach().cpu() for name, value in found.items() if value is not None}


def expected(case, frozen=()):
    leaves = {name: case[name].double().requires_grad_() for name in ("student_hidden", "student_weight")}
    found = reference.head(**case | leaves)
    (found["total"] * UPSTREAM).backward()
    found |= {name: leaf.grad for name, leaf in leaves.items() if name not in frozen}
    return {name: value.detach() for name, value in found.items()}


def assert_same(found, wanted, tolerance=2e-5):
    """Each tensor to a share of its largest element. bf16 gradients get bf16's precision."""
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        largest = float(value.abs().max()) if value.numel() else 0.0
        bound = largest * 1e-2 if found[name].dtype == torch.bfloat16 else max(largest, 1.0) * tolerance
        torch.testing.assert_close(found[name].double(), value, rtol=0, atol=bound, msg=f"{name}: {{}}".format)


def check(case, device="cpu", frozen=(), tolerance=2e-5):
    found = ours(case, device, frozen)
    assert_same(found, expected(case, frozen), tolerance)
    return found
