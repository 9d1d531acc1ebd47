"""The Architecture that the keys of a Hugging Face config describe, as `transformers` 4.57 or 5 writes them."""

import copy
from typing import Any

from nemo_distill.errors import listing
from nemo_distill.hf.keys import HONOURED, ROTATION, TOKEN_IDS, Unsupported, honoured_keys
from nemo_distill.specs.architecture import Architecture
from nemo_distill.transformers_import import transformers

ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "squared_relu",
    "swish": "silu",
    "gelu_python": "gelu",
}
SAME = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "seq_length": "max_position_embeddings",
    "share_embeddings_and_output_weights": "tie_word_embeddings",
    "attention_dropout": "attention_dropout",
    "init_method_std": "initializer_range",
}
LLAMA3_ROPE = {
    "scale_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "old_context_len": "original_max_position_embeddings",
}
EXPERT_COUNT = {"mixtral": "num_local_experts", "qwen3_moe": "num_experts"}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _with_defaults(written: dict[str, Any]) -> dict[str, Any]:
    """But for the rotation, of which this has the family's defaults alone."""
    given = {name: copy.deepcopy(value) for name, value in honoured_keys(written).items() if name not in ROTATION}
    if counts := [given[name] for name in EXPERT_COUNT.values() if name in given]:  # To 5 the two names are one.
        given.setdefault(EXPERT_COUNT[given["model_type"]], counts[0])
    if given["model_type"] == "mistral" and "layer_types" in given:  # as AutoConfig reads a file
        given["model_type"] = "ministral"
    config = transformers().AutoConfig.for_model(**given)
    return dict(config.to_dict(), num_labels=config.num_labels)


def _window(config: dict[str, Any], longest: int) -> tuple[int, int] | None:
    """In `longest` tokens, a layer whose window is as long equals one that has none."""
    window, kinds = config.get("sliding_window"), set(config.get("layer_types") or [_SLIDING])
    if unknown := kinds - {_FULL, _SLIDING}:
        raise Unsupported(f"layers of {listing(sorted(unknown))} (layer_types)")
    if not window or kinds == {_FULL}:
        return None
    if _FULL in kinds and window < longest:
        raise Unsupported(f"a mix of full attention and a sliding window of {window} tokens (layer_types)")
    return window - 1, 0


def _rotation_by(key: str, written: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """With the settings under `key`, which is 4.57's `rope_scaling` or 5's `rope_parameters`."""
    family, inner = config["model_type"], written.get(key) or {}
    if inner.keys() & {_FULL, _SLIDING}:
        used = config.get("layer_types") or [_SLIDING if config.get("sliding_window") else _FULL]
        inner, *others = (inner.get(kind) for kind in used)
        if not inner or any(other != inner for other in others):
            raise Unsupported(f"layers that differ in their rotation ({key})")
    outer = {name: written[name] for name in ROTATION if written.get(name) is not None}
    rope = {"original_max_position_embeddings": config["max_position_embeddings"]}
    rope |= {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    # Where a setting is given twice, the version that has this key decides.
    beside = ["rope_theta", "partial_rotary_factor"] if key == "rope_scaling" else ["original_max_position_embeddings"]
    rope |= outer | inner | {name: outer[name] for name in beside if name in outer}

    first, second = ("type", "rope_type") if key == "rope_scaling" else ("rope_type", "type")
    kind, part = rope.get(first, rope.get(second, "default")), rope.get("partial_rotary_factor") or 1
    fields = {"rotary_base": rope["rope_theta"]}
    if family == "nemotron":
        fields["rotary_percent"] = part
    elif part != 1 and (key, kind) != ("rope_parameters", "default"):  # There, 5 rotates whole heads all the same.
        raise Unsupported(f"partial_rotary_factor {part}")
    if kind == "llama3" and family in ("llama", "mistral", "ministral"):
        return fields | {"family": "llama"} | {ours: rope[theirs] for ours, theirs in LLAMA3_ROPE.items()}
    if kind not in ("default", "linear") or (kind == "linear" and family == "nemotron"):
        raise Unsupported(f"{key} of type {kind!r}")
    return fields | ({"seq_len_interpolation_factor": rope["factor"]} if kind == "linear" else {})


def _rotation(written: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    keys = [key for key in ("rope_scaling", "rope_parameters") if written.get(key)] or ["rope_scaling"]
    first, *others = (_rotation_by(key, written, config) for key in keys)
    if others and others != [first]:
        raise Unsupported("one rotation in rope_scaling and another in rope_parameters", "keep one in config.json")
    return first


def _family_fields(config: dict[str, Any]) -> dict[str, Any]:
    family = config["model_type"]
    fields: dict[str, Any] = {"family": "mistral" if family == "ministral" else family}
    fields |= {"add_qkv_bias": family == "qwen2", "qk_layernorm": family.startswith("qwen3")}
    if "attention_bias" in HONOURED[family]:
        if bool(config["attention_bias"]) != bool(config.get("mlp_bias")):
            raise Unsupported("biases in only one of attention and MLP (attention_bias, mlp_bias)")
        fields["add_bias_linear"] = bool(config["attention_bias"])
    if family == "nemotron":
        fields |= {"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True, "gated_linear_unit": False}
    if family in EXPERT_COUNT:
        fields["num_moe_experts"] = config[EXPERT_COUNT[family]]
        fields["moe_router_topk"] = config["num_experts_per_tok"]
        fields["moe_aux_loss_coeff"] = config["router_aux_loss_coef"] * config["output_router_logits"]
    if family == "qwen3_moe":
        if config["mlp_only_layers"] or config["decoder_sparse_step"] != 1:
            raise Unsupported("dense layers among the MoE layers (mlp_only_layers, decoder_sparse_step)")
        fields["moe_ffn_hidden_size"] = config["moe_intermediate_size"]
        fields["moe_router_pre_softmax"] = not config["norm_topk_prob"]
    return fields


def architecture_of(written: dict[str, Any], tokens: int = 0, only_teaches: bool = False) -> Architecture:
    """Raises Unsupported for what would not come out exact in sequences of `tokens` tokens.

    Unless the model `only_teaches`, it must also be exact in all the positions that its config gives it.
    """
    config = _with_defaults(written)
    if config["hidden_act"] not in ACTIVATIONS:
        raise Unsupported(f"the activation {config['hidden_act']!r} (hidden_act)")
    head_size = config.get("head_dim")
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config["architectures"] or ())
    return Architecture(
        **{ours: config[theirs] for ours, theirs in SAME.items()},
        **_family_fields(config) | _rotation(written, config),
        window_size=_window(config, tokens if only_teaches else max(tokens, config["max_position_embeddings"])),  # type: ignore[arg-type]
        kv_channels=None
        if not head_size or head_size * config["num_attention_heads"] == config["hidden_size"]
        else head_size,
        layernorm_epsilon=config["norm_eps" if config["model_type"] == "nemotron" else "rms_norm_eps"],
        activation_func=ACTIVATIONS[config["hidden_act"]],  # type: ignore[arg-type]
        num_labels=config["num_labels"] if is_classifier else None,
        hf_settings={key: written[key] for key in (*TOKEN_IDS, "id2label", "label2id") if written.get(key) is not None},
    )
