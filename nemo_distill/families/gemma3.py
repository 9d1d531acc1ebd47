"""Gemma 3's text model: post-norms, scaled embeddings, and local layers with a window and RoPE of their own."""

from typing import Any

from nemo_distill.families.base import Family, layer_types
from nemo_distill.families.keys import FULL, SLIDING, TOKEN_IDS, Unsupported
from nemo_distill.families.rope import Config, rope_fields
from nemo_distill.families.weights import ModuleNames
from nemo_distill.specs.architecture import Architecture

_REFUSED = {
    "final_logit_softcapping": "a soft cap on its logits",
    "attn_logit_softcapping": "a soft cap in its attention",
    "use_bidirectional_attention": "attention to later tokens",
}


class Gemma3(Family):
    model_type, hf_class, wrappers = "gemma3_text", "Gemma3", ("gemma3",)
    modules = ModuleNames(mlp_norm="pre_feedforward_layernorm")
    unused_tensors = r"^(model\.)?(vision_tower|multi_modal_projector)\."
    renamed = Family.renamed | {"activation_func": "hidden_activation"}
    own_keys = Family.own_keys | {"attention_bias", "query_pre_attn_scalar", "rope_local_base_freq", *_REFUSED}
    own_keys |= {"sliding_window", "sliding_window_pattern", "layer_types"}
    fixed = dict.fromkeys(("qk_layernorm", "post_layernorm", "scale_embeddings", "layernorm_zero_centered_gamma"), True)

    def normalised(self, written: Config) -> Config:
        """From 4B on, the published models hold a vision tower too, and the text model's config inside theirs."""
        if written["model_type"] == self.model_type:
            return written
        classes = [name.replace("ConditionalGeneration", "CausalLM") for name in written.get("architectures") or ()]
        outer = (*TOKEN_IDS, "id2label", "label2id", "quantization_config")
        own = {name: written[name] for name in outer if written.get(name) is not None}
        return dict(written["text_config"]) | own | {"model_type": self.model_type, "architectures": classes}

    def stored_names(self, name: str) -> list[str]:
        inside = f"language_model.{name}", name.replace("model.", "model.language_model.", 1)
        return [*super().stored_names(name), *inside]

    def from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        for key, feature in _REFUSED.items():
            if config[key]:
                raise Unsupported(f"{feature} ({key})")
        scalar = config["query_pre_attn_scalar"]
        return super().from_hf(written, config) | (
            {} if scalar == config["head_dim"] else {"softmax_scale": scalar**-0.5}
        )

    def rope_from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        """The usual keys describe the global layers. 5 has an entry for each type of layer."""
        by_type = written.get("rope_parameters") or {}
        if by_type.keys() - {FULL, SLIDING}:
            raise Unsupported("rope_parameters that are not by layer type", "give full_attention and sliding_attention")
        local = by_type.get(SLIDING) or {}
        if local.get("rope_type", local.get("type", "default")) != "default":
            raise Unsupported("RoPE scaling in its sliding layers (rope_parameters)")
        full = {name: value for name, value in (by_type.get(FULL) or {}).items() if name != "truncate"}  # as 5 reads it
        fields = rope_fields(written | {"rope_parameters": full}, config, self.rope_scalings)
        return fields | {"rotary_base_local": local.get("rope_theta", config["rope_local_base_freq"])}

    def to_hf(self, arch: Architecture) -> Config:
        config: Config = super().to_hf(arch) | {"layer_types": layer_types(arch)}
        config.get("rope_scaling", {}).pop("truncate", None)  # 5 would ignore it.
        config["sliding_window"] = config["sliding_window"] or arch.seq_length  # It must be a number, even if unused.
        config["query_pre_attn_scalar"] = max(1, round((arch.softmax_scale or arch.head_size**-0.5) ** -2))
        return config | {"rope_local_base_freq": arch.rotary_base_local or arch.rotary_base}

    def hf_class_name(self, arch: Architecture) -> str:
        return "Gemma3TextForSequenceClassification" if arch.num_labels else "Gemma3ForCausalLM"

    def refused_by_5(self, arch: Architecture) -> str | None:
        if (hidden := arch.hidden_size) % (heads := arch.num_attention_heads):
            return (
                f"Gemma 3's hidden_size={hidden} must be a multiple of its num_attention_heads={heads}; change either"
            )
        return None

    def stock_nemo(self, arch: Architecture) -> tuple[tuple[str, str], dict[str, Any]] | None:
        """NeMo's Gemma 3 has a global layer at every n-th place, and linear scaling alone."""
        is_global = [arch.window_of(layer) is None for layer in range(arch.num_layers)]
        period = [*is_global, True].index(True) + 1
        is_regular = is_global == [(layer + 1) % period == 0 for layer in range(arch.num_layers)]
        is_gemma = all(getattr(arch, name) for name in self.fixed) and arch.rotary_percent == 1
        if not (is_regular and is_gemma) or arch.rope_scaling:
            return None
        return ("gemma3.Gemma3Config1B", "gemma3.Gemma3Model"), {  # The base class lacks `rope_scaling_factor`.
            "rotary_base": (arch.rotary_base_local or arch.rotary_base, arch.rotary_base),
            "rope_scaling_factor": arch.seq_len_interpolation_factor or 1.0,
            "seq_len_interpolation_factor": None,
            "window_size": arch.window_of(0),
            "interleaved_attn_pattern": (period - 1, 1),
            "window_attn_skip_freq": None,
        }
