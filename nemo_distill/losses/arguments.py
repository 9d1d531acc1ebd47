"""Refuses arguments of the fused head that would give a wrong loss, or an obscure error."""

import typing
from collections.abc import Callable

import torch
from torch import Tensor

from nemo_distill.losses.adjustment import LogitAdjustment
from nemo_distill.losses.divergences import DIVERGENCES
from nemo_distill.losses.sparse import Kind, SparseTargets


def check_settings(divergence: str, beta: float, skew: float, **positive: float | None) -> None:
    if divergence not in DIVERGENCES:
        raise ValueError(f"divergence must be one of {', '.join(DIVERGENCES)}, not {divergence!r}")
    for name, mix_weight in (("beta", beta), ("skew", skew)):
        if not 0 < mix_weight < 1:
            raise ValueError(f"{name} must lie between 0 and 1, not {mix_weight}")
    for name, value in positive.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}")


def check_layer(owner: str, hidden: Tensor, weight: Tensor, tokens: int) -> None:
    if weight.dim() != 2:
        raise ValueError(f"{owner}_weight must be [vocabulary, hidden], not {list(weight.shape)}")
    if hidden.shape != (tokens, weight.shape[1]):
        raise ValueError(f"{owner}_hidden must be [tokens, {weight.shape[1]}] for its layer, not {list(hidden.shape)}")


def check_adjustment(adjustment: LogitAdjustment | None, weight: Tensor | None) -> None:
    if adjustment is None:
        return
    if weight is None:
        raise ValueError("teacher_adjustment needs teacher_hidden and teacher_weight")
    if adjustment.bias is not None and adjustment.bias.shape != (len(weight),):
        raise ValueError(f"teacher_adjustment.bias must be [{len(weight)}], not {list(adjustment.bias.shape)}")
    if adjustment.soft_cap is not None and not 0 < adjustment.soft_cap < torch.inf:
        raise ValueError(f"teacher_adjustment.soft_cap must be above 0 and finite, not {adjustment.soft_cap}")


def check_per_token(tokens: int, **given: Tensor | None) -> None:
    for name, values in given.items():
        if values is not None and values.shape != (tokens,):
            raise ValueError(f"{name} must be [{tokens}], one for each token, not {list(values.shape)}")


def _require(condition: Tensor, problem: str, found: Callable[[], object]) -> None:
    """On a GPU this asserts on the device, so that the host need not wait for it."""
    if not condition.is_cpu:
        torch._assert_async(condition, problem)
    elif not condition:
        raise ValueError(f"{problem}, not {found()}")


def check_ids(name: str, ids: Tensor, vocab_size: int) -> None:
    problem = f"{name} must be below the vocabulary's size, {vocab_size}"
    _require((ids < vocab_size).all(), problem, lambda: int(ids.max()))


def check_main_grad(main_grad: Tensor | None, weight: Tensor) -> None:
    if main_grad is not None and (main_grad.shape != weight.shape or main_grad.dtype != torch.float32):
        raise ValueError(
            f"main_grad must be fp32 and {list(weight.shape)}, not {main_grad.dtype} and {list(main_grad.shape)}"
        )


def check_unscaled(upstream: Tensor) -> None:
    _require(upstream == 1, "with main_grad, scale by token_weights: the factor on total must be 1", upstream.item)


def check_targets(targets: SparseTargets, divergence: str, tokens: int, vocab_size: int) -> None:
    if targets.kind not in typing.get_args(Kind):
        raise ValueError(f"targets.kind must be one of {', '.join(typing.get_args(Kind))}, not {targets.kind!r}")
    if targets.kind in ("sample", "cross_entropy") and divergence != "forward_kl":
        raise ValueError(f"targets of kind {targets.kind} give forward_kl alone, not {divergence}")
    if targets.kind == "bucket" and targets.rest is None:
        raise ValueError("targets of kind bucket need `rest`")
    if targets.indices.shape[:-1] != (tokens,) or targets.logprobs.shape != targets.indices.shape:
        shapes = f"{list(targets.indices.shape)} and {list(targets.logprobs.shape)}"
        raise ValueError(f"targets.indices and targets.logprobs must both be [{tokens}, k], not {shapes}")
    check_per_token(tokens, rest=targets.rest)
    check_ids("targets.indices", targets.indices, vocab_size)
