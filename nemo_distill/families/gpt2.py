"""GPT-2: learned positions, LayerNorm and biases, with linear layers that are stored transposed."""

import dataclasses
from typing import Any

from nemo_distill.families.base import Family
from nemo_distill.families.keys import Unsupported
from nemo_distill.families.rope import Config
from nemo_distill.families.weights import ModuleNames, WeightRule
from nemo_distill.specs.architecture import Architecture


class Gpt2(Family):
    model_type, hf_class = "gpt2", "GPT2"
    modules = ModuleNames(
        trunk="transformer",
        embedding="wte",
        positions="wpe",
        embedding_output="drop",
        layers="h",
        final_norm="ln_f",
        attention_norm="ln_1",
        attention="attn",
        qkv=("c_attn",),
        attention_out="c_proj",
        mlp_norm="ln_2",
        fc1=("c_fc",),
        fc2="c_proj",
    )
    unused_tensors = r"\.attn\.(masked_)?bias$"  # the causal mask
    renamed = {
        "num_layers": "n_layer",
        "hidden_size": "n_embd",
        "ffn_hidden_size": "n_inner",
        "num_attention_heads": "n_head",
        "vocab_size": "vocab_size",
        "seq_length": "n_positions",
        "share_embeddings_and_output_weights": "tie_word_embeddings",
        "init_method_std": "initializer_range",
        "layernorm_epsilon": "layer_norm_epsilon",
        "activation_func": "activation_function",
    }
    own_keys = {"hidden_size", "max_position_embeddings", "num_attention_heads", "num_hidden_layers"}  # other spellings
    own_keys |= {"scale_attn_weights", "scale_attn_by_inverse_layer_idx", "resid_pdrop", "embd_pdrop", "attn_pdrop"}
    fixed: dict[str, Any] = {"position_embedding_type": "learned_absolute", "normalization": "LayerNorm"}
    fixed |= {"gated_linear_unit": False, "add_bias_linear": True}

    def from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        """Its dropout is not taken over: the recipe decides that, and by default a step is the same in every layout."""
        if config["scale_attn_by_inverse_layer_idx"] or not config["scale_attn_weights"]:
            raise Unsupported("another scale in its attention (scale_attn_weights, scale_attn_by_inverse_layer_idx)")
        if config["n_embd"] % config["n_head"]:
            raise ValueError("n_head does not divide n_embd")
        return super().from_hf(written, config) | {"ffn_hidden_size": config["n_inner"] or 4 * config["n_embd"]}

    def rope_from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        return {}

    def to_hf(self, arch: Architecture) -> Config:
        dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop"), arch.hidden_dropout)
        config = super().to_hf(arch) | dropout | {"attn_pdrop": arch.attention_dropout}
        return config | ({"activation_function": "gelu_new"} if arch.activation_func == "gelu_tanh" else {})

    def broken_rule(self, arch: Architecture) -> str | None:
        if arch.hidden_size != arch.num_attention_heads * arch.head_size:
            return f"GPT-2's hidden_size must be {arch.head_size} × num_attention_heads; set both"
        return None

    def hf_class_name(self, arch: Architecture) -> str:
        return super().hf_class_name(arch) if arch.num_labels else "GPT2LMHeadModel"

    def weights(self, arch: Architecture) -> list[WeightRule]:
        """Inside its layers, `Conv1D` takes the place of `Linear`."""
        return [
            dataclasses.replace(rule, transposed=bool(rule.columns) and rule.ours.startswith("decoder.layers."))
            for rule in super().weights(arch)
        ]
