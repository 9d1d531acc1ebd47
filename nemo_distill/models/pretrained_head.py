"""The output layer of a `transformers` model as the fused head takes it, and the proof that both give the same logits.

Nothing here reads a config: families spell a scale and a cap in many ways, and some ignore what they spell.
"""

from typing import Any

import torch
from torch import Tensor, nn

from nemo_distill.errors import BadInput
from nemo_distill.losses import LogitAdjustment
from nemo_distill.losses.shards import Shard
from nemo_distill.models.pretrained import states_of, whole_logits
from nemo_distill.models.taps import FINAL

_TOKENS = 12
_BLOCK = 256  # rows of the identity matrix
_SMALL, _LARGE = 2.0**-10, 2.0**24


def _as_matrix(layer: nn.Module, final: Tensor) -> tuple[Tensor, Tensor | None]:
    """Weight and bias. A layer that is quantised or adapted is applied to the identity matrix."""
    if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter:
        return layer.weight.data, None if layer.bias is None else layer.bias.data
    identity = torch.eye(final.shape[-1], dtype=final.dtype, device=final.device)
    bias = layer(identity[:1] * 0)
    weight = torch.cat([(layer(rows) - bias).T for rows in identity.split(_BLOCK)], 1)
    return weight, bias[0] if bias.any() else None


def _after_layer(model: Any, tokens: Tensor, values: Tensor) -> Tensor:
    """The logits that the model gives if its output layer gives these values, one a token."""
    hook = model.get_output_embeddings().register_forward_hook(
        lambda _m, _i, out: values[:, None].expand(out.shape).clone()
    )
    with hook:
        return whole_logits(model, tokens)[0].float()


def _differs(found: Tensor, wanted: Tensor, limit: float) -> bool:
    return found.shape != wanted.shape or not bool((found - wanted).norm() <= limit * wanted.norm())


def _require(is_met: bool, model: Any, key: str, problem: str) -> None:
    if not is_met:
        raise BadInput(f"{key}: this {model.config.model_type} model {problem}; serve it, and give its url instead")


@torch.no_grad()
def head_of(model: Any, key: str, vocab_size: int) -> tuple[Tensor, LogitAdjustment]:
    """The whole weight, and what follows its product. Refuses a model whose own logits are others."""
    drawn = torch.randint(vocab_size, (2, _TOKENS), generator=torch.Generator().manual_seed(0))
    drawn[1, : _TOKENS // 2] = drawn[0, : _TOKENS // 2]
    tokens = drawn.to(model.device)
    final = states_of(model, tokens, []).get(FINAL)
    _require(
        final is not None and final.shape[:2] == tokens.shape,
        model,
        key,
        "does not pass its tokens' states to its output layer",
    )
    assert final is not None
    if not final.isfinite().all():
        raise BadInput(f"{key}: the model's hidden states hold NaN or infinity; give a sound copy")
    limit = 1e-4 if final.dtype == torch.float32 else 0.03
    starts = final[:, : _TOKENS // 2].float()
    # An expert's rounding follows the number of its tokens, and may send a token to another in a later layer.
    has_experts = any("expert" in name or "moe" in name for name, _ in model.named_parameters())
    _require(
        not _differs(starts[1], starts[0], limit * (10 if has_experts else 1)),
        model,
        key,
        "lets a token see later ones",
    )

    weight, bias = _as_matrix(model.get_output_embeddings(), final)
    values = torch.tensor([_SMALL, _LARGE, *torch.linspace(-90, 90, _TOKENS - 2)], device=tokens.device)
    given = _after_layer(model, tokens[:1], values)[:, :vocab_size]
    scale, top = given[0, 0].item() / _SMALL, given[1, 0].item()
    soft_cap = top if 0 < top < scale * _LARGE / 2 else None
    LogitAdjustment(None, scale, soft_cap).apply(ours := values[2:, None].expand(-1, vocab_size).clone())
    problem = "has logits that are not its output layer's, with a bias, a scale and a soft cap"
    _require(not _differs(ours, given[2:], limit), model, key, problem)

    adjustment = LogitAdjustment(bias, scale, soft_cap)
    ours = Shard.of(len(weight), vocab_size, None).logits(final.flatten(0, 1).to(weight.dtype), weight)[:, :vocab_size]
    adjustment.apply(ours)
    theirs = whole_logits(model, tokens).flatten(0, 1)[:, :vocab_size].float()
    _require(not _differs(ours.float(), theirs, limit), model, key, problem)
    return weight, adjustment
