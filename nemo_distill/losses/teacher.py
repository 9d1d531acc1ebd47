"""What a cache keeps of a teacher's final hidden states, chunk by chunk.

Shapes: N tokens, H the hidden size, v this rank's rows of the output layer.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_distill.losses import sparse
from nemo_distill.losses.chunk import cross_entropy
from nemo_distill.losses.head import chunk_tokens, chunks, objective_for


@torch.no_grad()
def teacher_targets(
    hidden_NH: Tensor,
    weight_vH: Tensor,
    *,
    k: int,
    vocab_size: int,
    temperature: float = 1.0,
    uniform: Tensor | None = None,
    labels: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> dict[str, Tensor]:
    """`indices`, `logprobs` and `rest` of the k likeliest tokens, or of k draws if `uniform` [N] is given.

    With `labels`, also `teacher_ce`.
    """
    objective = objective_for(weight_vH, vocab_size, group, temperature, compile=False)
    shard, found = objective.shard, []
    # A quarter of the head's chunk, as the passes here hold fp32 and fp64 copies.
    for part in chunks(len(hidden_NH), chunk_tokens(shard.width, hidden_NH.device.type) // 4):
        logits_nv, terms = shard.logits(hidden_NH[part], weight_vH), {}
        if labels is not None:
            terms["teacher_ce"] = cross_entropy(shard, logits_nv, objective.norm(logits_nv, cold=True), labels[part])
        if uniform is None:
            targets = sparse.top_targets(objective, logits_nv, k)
        else:
            targets = sparse.sampled_targets(objective, logits_nv, k, uniform[part])
        rest = torch.full_like(targets.logprobs[:, 0], -torch.inf) if targets.rest is None else targets.rest
        found.append(terms | {"indices": targets.indices, "logprobs": targets.logprobs, "rest": rest})
    return {name: torch.cat([item[name] for item in found]) for name in (found[0] if found else ())}
