"""Which attention kernel a model gets on a GPU, with and without a stand-in for Transformer Engine."""

import sys
import types

import torch

from nemo_distill.models.gpt import rank_config
from nemo_distill.portable import engine, layers
from nemo_distill.specs.layout import Layout
from tests.simulated.device import become_gpu_rank

_attention_backends = {}  # Transformer Engine keeps its last choice under this name, beside the class.


def _engine_with(backend):
    class DotProductAttention:
        def __init__(self, num_attention_heads, kv_channels, num_gqa_groups, attention_dropout, **_):
            self.shapes = [(count, kv_channels) for count in (num_attention_heads, num_gqa_groups, num_gqa_groups)]

        def __call__(self, *heads, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv):
            assert [tensor.shape[1:] for tensor in heads] == self.shapes
            if backend == "none":
                raise ValueError("No dot product attention backend is available")
            _attention_backends.update(
                {f"use_{name}_attention": name == backend for name in ("flash", "fused", "unfused")}
            )

    return types.SimpleNamespace(DotProductAttention=DotProductAttention)


def kernels(arch, cases):
    become_gpu_rank()
    found = []
    for capability, dtype, context, backend in cases:
        torch.cuda.get_device_capability = lambda capability=capability: capability
        sys.modules["transformer_engine.pytorch"] = None
        config = rank_config(arch, dtype, Layout("gpu", devices=2 * context, tensor=2, context=context), 128)
        sys.modules["transformer_engine.pytorch"] = backend and _engine_with(backend)
        engine._probe.cache_clear()
        found.append(layers.attention_kernel(config))
    return found
