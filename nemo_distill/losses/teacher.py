"""What a cache keeps of a teacher's final hidden states, chunk by chunk.

Shapes: N tokens, H the hidden size, v this rank's rows of the output layer.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_distill.losses import sparse
from nemo_distill.losses.adjustment import LogitAdjustment
from nemo_distill.losses.chunk import ChunkConfig, cross_entropy_of
from nemo_distill.losses.head import chunk_tokens, chunks
from nemo_distill.losses.shards import Shard


@torch.no_grad()
def teacher_targets(
    hidden_NH: Tensor,
    weight_vH: Tensor,
    *,
    k: int,
    vocab_size: int,
    adjustment: LogitAdjustment | None = None,
    temperature: float = 1.0,
    uniform: Tensor | None = None,
    labels: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> dict[str, Tensor]:
    """`indices`, `logprobs` and `rest` of the k likeliest tokens, or of k draws if `uniform` [N] is given.

    With `labels`, also `teacher_ce`. With no tokens, nothing. Collective.
    """
    shard, found = Shard.of(len(weight_vH), vocab_size, group), []
    config = ChunkConfig.of(shard, hidden_NH.device, temperature)
    most = chunk_tokens(len(weight_vH), hidden_NH) // (1 if uniform is None else 2)  # Draws need fp64 sums.
    buffer = shard.buffer(hidden_NH, min(most, len(hidden_NH)))
    for part in chunks(len(hidden_NH), most):
        logits_nv, terms = shard.logits(hidden_NH[part], weight_vH, buffer), {}
        if adjustment:
            adjustment.apply(logits_nv[:, : shard.real])
        if labels is not None:
            terms["teacher_ce"] = cross_entropy_of(config, logits_nv, labels[part])
        if uniform is None:
            targets = sparse.top_targets(config, logits_nv, k)
        else:
            targets = sparse.sampled_targets(config, logits_nv, k, uniform[part])
        rest = torch.full_like(targets.logprobs[:, 0], -torch.inf) if targets.rest is None else targets.rest
        found.append(terms | {"indices": targets.indices, "logprobs": targets.logprobs, "rest": rest})
    return {name: torch.cat([item[name] for item in found]) for name in (found[0] if found else ())}
