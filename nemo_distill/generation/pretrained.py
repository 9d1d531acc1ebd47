"""Answers of a `transformers` model, by its own `generate` and with our sampler's draws."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from nemo_distill.data.endings import up_to_end
from nemo_distill.generation.batch import Request
from nemo_distill.generation.sampler import BLOCK, Sampler
from nemo_distill.losses.shards import Shard
from nemo_distill.models.pretrained import depends_on_length, takes


def batches_for(model: Any, requests: dict[int, Request], size: int) -> Iterator[dict[int, Request]]:
    """Shorter prompts are padded on the left, which only a model that takes positions is sure to ignore.

    Rows share their limit, so that none runs past the positions that it may have.
    """
    may_pad = takes(model, "position_ids") and takes(model, "attention_mask") and not depends_on_length(model)
    groups: dict[tuple[int, int], list[tuple[int, Request]]] = {}
    for number, request in sorted(requests.items(), key=lambda item: -len(item[1].prompt)):
        groups.setdefault((request.limit, 0 if may_pad else len(request.prompt)), []).append((number, request))
    for group in groups.values():
        yield from (dict(group[start : start + size]) for start in range(0, len(group), size))


@torch.no_grad()
def generated(
    model: Any, requests: list[Request], sampler: Sampler, ends: Collection[int], vocab_size: int
) -> list[list[int]]:
    """The new tokens for one of `batches_for`, with the end token if a row came to one."""
    width, limit = max(len(request.prompt) for request in requests), requests[0].limit
    if limit <= 0:
        return [[] for _ in requests]
    tokens = torch.tensor([[0] * (width - len(one.prompt)) + [*one.prompt] for one in requests], device=model.device)
    lengths, keys = torch.tensor([(len(one.prompt), one.key) for one in requests], device=model.device).T

    def draw(so_far: Tensor, logits: Tensor) -> Tensor:
        padded = F.pad(logits[:, :vocab_size], (0, -vocab_size % BLOCK), value=-torch.inf)
        drawn = sampler(
            padded, Shard.of(padded.shape[1], vocab_size, None), keys, lengths + so_far.shape[1] - width - 1
        )
        return torch.full_like(logits, -torch.inf).scatter_(1, drawn[:, None], 0.0)

    # In the place of the model's own, which may ask for penalties, beams or forced tokens.
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=limit, eos_token_id=[*ends] or None, pad_token_id=0
    )
    mask = (torch.arange(width, device=model.device) >= width - lengths[:, None]).long()
    written = model.generate(tokens, attention_mask=mask, logits_processor=[draw])[:, width:].tolist()
    return [up_to_end(row, ends) for row in written]
