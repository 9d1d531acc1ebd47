"""The layer spec: Transformer Engine's parts on a GPU that has it, and ours elsewhere, with the same parameters.

Shapes: t tokens on this rank, a heads, d the head size, r of which rotate.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_distill.portable.documents import DocumentAttention, Documents
from nemo_distill.portable.norms import Norm, NormLinear
from nemo_distill.portable.stack import has_transformer_engine


def recomputed(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call now, and again in the backward pass instead of keeping activations.

    Megatron's own checkpointing runs the first call without a graph, which would leave hidden-state terms inside a
    block, and adapters on a frozen input, without a gradient.
    """
    tracker = get_cuda_rng_tracker()
    then = tracker.get_states()

    @contextlib.contextmanager
    def same_dropout() -> Iterator[None]:
        now = tracker.get_states()
        tracker.set_states(dict(then))
        try:
            yield
        finally:
            tracker.set_states(now)

    contexts = lambda: (contextlib.nullcontext(), same_dropout())  # noqa: E731
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=contexts, **options)


def rotary_table(inverse_frequencies: Tensor, positions_t: Tensor, dtype: torch.dtype) -> Tensor:
    """[2, t, 1, r]: cosines, and sines with the sign that each half of a head needs."""
    angles = torch.outer(positions_t.float(), inverse_frequencies.to(positions_t.device))[:, None]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)]).to(dtype)


def _rotated(heads_tad: Tensor, table: Tensor) -> Tensor:
    size = table.shape[-1]
    if size < heads_tad.shape[-1]:
        return torch.cat([_rotated(heads_tad[..., :size], table), heads_tad[..., size:]], -1)
    return torch.addcmul(heads_tad * table[0], heads_tad.roll(size // 2, -1), table[1])


class StreamAttention(SelfAttention):
    """Self-attention over one stream of documents, rotated by each token's own position.

    Megatron's rotation ignores position ids, and needs each document padded for context parallelism.
    """

    recompute = False

    def forward(self, hidden: Tensor, *, rotary_pos_emb: Tensor | None, packed_seq_params: Documents, **_: Any) -> Any:
        heads = [tensor.squeeze(1) for tensor in self.get_query_key_value_tensors(hidden)]
        arguments: tuple[Any, ...] = (*heads, rotary_pos_emb, packed_seq_params)
        attended = (
            recomputed(self._attend, *arguments) if self.recompute and self.training else self._attend(*arguments)
        )
        return self.linear_proj(attended.reshape(len(attended), 1, -1))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, table: Tensor | None, documents: Documents) -> Any:
        if table is not None:
            query, key = _rotated(query, table), _rotated(key, table)
        options = {"attn_mask_type": self.attn_mask_type, "packed_seq_params": documents}
        return self.core_attention(query, key, value.contiguous(), None, **options)


class Layer(TransformerLayer):
    recompute = False

    def forward(self, *arguments: Any, **options: Any) -> Any:
        if self.recompute and self.training:
            return recomputed(super().forward, *arguments, **options)
        return super().forward(*arguments, **options)


def block_spec(config: Any, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    shape = {"num_experts": config.num_moe_experts, "qk_layernorm": config.qk_layernorm}
    if has_transformer_engine():
        from megatron.core.extensions.transformer_engine import TENorm as norm

        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            **shape, moe_grouped_gemm=config.moe_grouped_gemm
        )
    else:
        norm, spec = Norm, gpt_layer_specs.get_gpt_layer_local_spec(**shape, normalization=config.normalization)
        parts, attention = spec.submodules, spec.submodules.self_attention.submodules
        parts.input_layernorm, attention.linear_qkv, parts.sharded_state_dict_keys_map = IdentityOp, NormLinear, {}
        attention.q_layernorm = attention.k_layernorm = Norm if config.qk_layernorm else IdentityOp
        if config.num_moe_experts:
            parts.pre_mlp_layernorm = Norm
        else:
            parts.pre_mlp_layernorm, parts.mlp.submodules.linear_fc1 = IdentityOp, NormLinear
    spec.module, spec.submodules.self_attention.module = Layer, StreamAttention
    # Transformer Engine's packed attention needs bf16, and under context parallelism splits each document apart.
    if not (has_transformer_engine() and config.bf16 and config.context_parallel_size == 1):
        spec.submodules.self_attention.submodules.core_attention = DocumentAttention
    return TransformerBlockSubmodules(layer_specs=[spec] * get_num_layers_to_build(config, vp_stage), layer_norm=norm)
