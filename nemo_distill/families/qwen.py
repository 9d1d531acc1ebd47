"""Qwen2 (and 2.5), Qwen3 and Qwen3-MoE."""

from typing import Any

from nemo_distill.families.base import Family, expert_fields
from nemo_distill.families.keys import EXPERTS, Unsupported
from nemo_distill.families.rope import Config
from nemo_distill.specs.architecture import Architecture


class Qwen2(Family):
    model_type, hf_class, nemo_classes = "qwen2", "Qwen2", ("qwen2.Qwen2Config", "qwen2.Qwen2Model")
    own_keys = Family.own_keys | {"sliding_window", "use_sliding_window", "layer_types", "max_window_layers"}
    fixed = {"add_qkv_bias": True}

    def to_hf(self, arch: Architecture) -> Config:
        config = super().to_hf(arch)
        if arch.window_size:
            return config | {"use_sliding_window": True, "max_window_layers": 0}
        return {name: value for name, value in config.items() if name != "sliding_window"}


class Qwen3(Qwen2):
    model_type, hf_class, nemo_classes = "qwen3", "Qwen3", ("qwen3.Qwen3Config", "qwen3.Qwen3Model")
    own_keys, fixed = Qwen2.own_keys | {"attention_bias"}, {"qk_layernorm": True}


class Qwen3Moe(Qwen3):
    model_type, hf_class, nemo_classes = "qwen3_moe", "Qwen3Moe", ("qwen3.Qwen3MoEConfig", "qwen3.Qwen3Model")
    own_keys = Qwen3.own_keys - {"layer_types", "max_window_layers"} | EXPERTS
    own_keys |= {"moe_intermediate_size", "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"}

    def normalised(self, written: Config) -> Config:  # To 5 the two names are one.
        return {"num_experts": written["num_local_experts"]} | written if "num_local_experts" in written else written

    def from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        if config["mlp_only_layers"] or config["decoder_sparse_step"] != 1:
            raise Unsupported("dense layers among the MoE layers (mlp_only_layers, decoder_sparse_step)")
        fields = super().from_hf(written, config) | expert_fields(config, "num_experts")
        fields["moe_ffn_hidden_size"] = config["moe_intermediate_size"]
        return fields | {"moe_router_pre_softmax": not config["norm_topk_prob"]}

    def to_hf(self, arch: Architecture) -> Config:
        config = super().to_hf(arch) | {
            "num_experts": arch.num_moe_experts,
            "num_experts_per_tok": arch.moe_router_topk,
        }
        return config | {
            "moe_intermediate_size": arch.expert_size or 1,
            "norm_topk_prob": not arch.moe_router_pre_softmax,
        }
