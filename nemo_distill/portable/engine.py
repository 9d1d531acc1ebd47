"""What is particular to Transformer Engine."""

import functools
import importlib
import os
import sys
from typing import Any

import torch


def has_transformer_engine() -> bool:
    return sys.modules.get("transformer_engine.pytorch") is not None


@functools.cache
def _probe(heads: int, groups: int, head_size: int, dropout: float, window: tuple[int, int] | None) -> str | None:
    engine = sys.modules["transformer_engine.pytorch"]
    settings = {"qkv_format": "thd", "attn_mask_type": "padding_causal", "window_size": window}
    query, key, value = (
        torch.zeros(1024, count, head_size, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for count in (heads, groups, groups)
    )
    ends = torch.tensor([0, 300, 1024], dtype=torch.int32, device="cuda")
    try:
        attention = engine.DotProductAttention(heads, head_size, groups, dropout, **settings)
        attention(query, key, value, cu_seqlens_q=ends, cu_seqlens_kv=ends, max_seqlen_q=724, max_seqlen_kv=724)
        chosen = importlib.import_module(engine.DotProductAttention.__module__)._attention_backends
    except (ValueError, RuntimeError, AttributeError) as error:
        print(f"Transformer Engine's attention is not used: {error}")  # to the rank's log
        return None
    if chosen["use_flash_attention"]:
        return "flash-attn through Transformer Engine, one call a layer"
    return "cuDNN attention through Transformer Engine, one call a layer" if chosen["use_fused_attention"] else None


def engine_attention(config: Any) -> str | None:
    """The kernel that Transformer Engine would take for a model's packed documents, if it has a fused one.

    It is found by a trial call. On GPUs before Hopper there is none without flash-attn, and the layer would fail or
    take quadratic memory. It also needs bf16, and under context parallelism splits each document apart.
    """
    if not (has_transformer_engine() and config.bf16 and config.context_parallel_size == 1):
        return None
    if config.deterministic_mode:  # Megatron refuses to build the layer otherwise.
        os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    heads = config.num_attention_heads // config.tensor_model_parallel_size
    groups = config.num_query_groups // config.tensor_model_parallel_size
    window = tuple(config.window_size) if config.window_size else None
    return _probe(heads, groups, config.kv_channels, config.attention_dropout, window)
