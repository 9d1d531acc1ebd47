"""What a CPU rank does in place of `verify`'s training: the same, after one of these has changed the trainer."""

import itertools
import os

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from nemo.collections.llm.peft import utils as peft

from nemo_distill.losses import passes, products
from nemo_distill.portable import attention, fused, layers
from nemo_distill.portable.norms import NormLinear
from nemo_distill.training import checkpoints
from nemo_distill.transforms import lora
from nemo_distill.verify import ranks


def train_each(change, jobs):
    globals()[change]()
    ranks.train_each(jobs)


def hidden_gradient_a_hundredth_too_large():
    right = products.hidden_gradient
    products.hidden_gradient = lambda *arguments: right(*arguments) * 1.01


def resume_forgets_the_step():
    right = checkpoints.make_empty_state
    checkpoints.make_empty_state = lambda optimizer, _step: right(optimizer, 0)


def recomputation_draws_other_masks():
    checkpoint = layers.checkpoint
    layers.checkpoint = lambda *arguments, **options: checkpoint(*arguments, preserve_rng_state=False, **options)


def fp32_is_killed():
    train = ranks.train
    ranks.train = lambda job, *rest: os._exit(1) if job.recipe.train.precision == "fp32" else train(job, *rest)


class _EngineNormLinear(NormLinear):
    """As Transformer Engine's `LayerNormLinear` does in 2.9 to 2.15: a gathered normed input takes no gradient back."""

    return_layernorm_output_gathered = False
    in_features = property(lambda self: self.input_size)
    out_features = property(lambda self: self.output_size_per_partition)

    def forward(self, hidden):
        output, bias = super().forward(hidden)
        if self.return_layernorm_output and self.return_layernorm_output_gathered:
            output = output[0], gather_from_sequence_parallel_region(output[1].detach())
        return output, bias


def engine_norm_linear():
    """NeMo's own code then sets the layer up as it would Transformer Engine's."""
    layers.NormLinear = peft.TELayerNormColumnParallelLinear = _EngineNormLinear
    peft.HAVE_TE, peft.TECL, peft.TERL, peft.TELinear, peft.version = True, [_EngineNormLinear], [], (), lambda _: "2.9"


def engine_norm_linear_as_nemo_leaves_it():
    engine_norm_linear()
    make = lora._adapter

    def as_nemo_would(linear, *arguments):
        adapter = make(linear, *arguments)
        adapter.disable_sequence_parallel_comm = peft.get_adapter_attributes_from_linear(linear)[3]
        return adapter

    lora._adapter = as_nemo_would


def _packed_attention(query, key, value, query_ends, key_ends, longest_query, longest_key, window, scale):
    """Causal attention on [tokens, heads, d], with each sequence's last query at its last key, as CUDA's kernels do."""
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    assert query_ends.diff().max() <= longest_query and key_ends.diff().max() <= longest_key
    outputs = []
    for own, seen in zip(*(itertools.pairwise(ends.tolist()) for ends in (query_ends, key_ends)), strict=True):
        q, k, v = (part.transpose(0, 1) for part in (query[slice(*own)], key[slice(*seen)], value[slice(*seen)]))
        behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
        mask = (behind >= 0) & ((behind <= window) | (window < 0))
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


def gpu_kernels():
    """The calls and passes that a GPU would make, on CPU tensors."""

    def flash(query, key, value, *rest, scale, window_size_left, window_size_right):
        *sizes, dropout, is_causal, _debug = rest
        assert is_causal and not (dropout or window_size_right)
        return [_packed_attention(query, key, value, *sizes, window_size_left, scale)]

    def efficient(query, key, value, bias, *rest, scale):
        *sizes, dropout, mask_type, keeps_logsumexp = rest
        assert bias is None and not dropout and mask_type == 2 and query.shape[2] == key.shape[2]
        assert keeps_logsumexp or not query.requires_grad
        return [_packed_attention(query[0], key[0], value[0], *sizes, -1, scale)[None]]

    torch.ops.aten._flash_attention_forward, torch.ops.aten._efficient_attention_forward = flash, efficient
    attention.kernel_for = lambda config: attention.FLASH if config.window_size else attention.EFFICIENT
    passes.rows_stay_in_cache = lambda _: False
    fused._FEWEST_ON_CPU, fused.tuned = (0, 0), lambda function, _: function  # Their own backward passes, uncompiled.
