"""Between a Hugging Face `config.json` and an Architecture, for the families that come out exact."""

import json
from pathlib import Path
from typing import Any

from nemo_distill.errors import BadInput, listing
from nemo_distill.models.architecture import CONFIG_FIELDS, TENSOR_SHAPING, Architecture
from nemo_distill.transformers_import import transformers

FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
    "nemotron": "Nemotron",
}
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "relu": "relu", "relu2": "squared_relu"}
_SAME = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "seq_length": "max_position_embeddings",
    "share_embeddings_and_output_weights": "tie_word_embeddings",
    "rotary_base": "rope_theta",
    "attention_dropout": "attention_dropout",
    "init_method_std": "initializer_range",
}
_LLAMA3_ROPE = {
    "scale_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "old_context_len": "original_max_position_embeddings",
}
_CARRIED = ("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id")
_PROBLEM_TYPES = {"single_label": "single_label_classification", "multi_label": "multi_label_classification"}


def _with_defaults(written: dict[str, Any]) -> dict[str, Any]:
    if rope := written.get("rope_parameters"):  # as transformers 5 saves it
        written = (
            written
            | {"rope_scaling": rope}
            | {k: rope[k] for k in ("rope_theta", "partial_rotary_factor") if k in rope}
        )
    config = transformers().AutoConfig.for_model(**written)
    return dict(config.to_dict(), num_labels=config.num_labels)


def _rotation(config: dict[str, Any]) -> dict[str, Any]:
    scaling = config.get("rope_scaling") or {}
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "llama3" and config["model_type"] == "llama":
        return {ours: scaling[theirs] for ours, theirs in _LLAMA3_ROPE.items()}
    if kind not in ("default", "linear") or (kind == "linear" and config["model_type"] == "nemotron"):
        raise ValueError(f"rope_scaling of type {kind!r}")
    return {"seq_len_interpolation_factor": scaling["factor"]} if kind == "linear" else {}


def _family_fields(config: dict[str, Any]) -> dict[str, Any]:
    family = config["model_type"]
    fields: dict[str, Any] = {"add_qkv_bias": family == "qwen2", "qk_layernorm": family.startswith("qwen3")}
    if family in ("llama", "nemotron", "qwen3", "qwen3_moe"):
        if config["attention_bias"] != (family in ("llama", "nemotron") and config["mlp_bias"]):
            raise ValueError("biases in only one of attention and MLP")
        fields["add_bias_linear"] = config["attention_bias"]
    if family in ("mistral", "mixtral") and config["sliding_window"]:
        fields["window_size"] = (config["sliding_window"] - 1, 0)
    if (
        config.get("use_sliding_window")
        and config.get("sliding_window")
        and "sliding_attention" in (config.get("layer_types") or ["sliding_attention"])
    ):
        raise ValueError("use_sliding_window")
    if family == "nemotron":
        fields |= {"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True, "gated_linear_unit": False}
        fields["rotary_percent"] = config["partial_rotary_factor"]
    if family in ("mixtral", "qwen3_moe"):
        fields["num_moe_experts"] = config["num_local_experts" if family == "mixtral" else "num_experts"]
        fields["moe_router_topk"] = config["num_experts_per_tok"]
        fields["moe_aux_loss_coeff"] = config["router_aux_loss_coef"] * config["output_router_logits"]
    if family == "qwen3_moe":
        if config["mlp_only_layers"] or config["decoder_sparse_step"] != 1:
            raise ValueError("dense layers among the MoE layers")
        fields["moe_ffn_hidden_size"] = config["moe_intermediate_size"]
        fields["moe_router_pre_softmax"] = not config["norm_topk_prob"]
    return fields


def _from_config(written: dict[str, Any]) -> Architecture:
    """Raises ValueError, naming the feature, for what would not come out exact."""
    config = _with_defaults(written)
    if config.get("quantization_config"):
        raise ValueError("quantised weights")
    if config["hidden_act"] not in _ACTIVATIONS:
        raise ValueError(f"the activation {config['hidden_act']!r}")
    head_size = config.get("head_dim")
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config["architectures"] or ())
    return Architecture(
        family=config["model_type"],
        **{ours: config[theirs] for ours, theirs in _SAME.items()},
        **_rotation(config),
        **_family_fields(config),
        kv_channels=None
        if not head_size or head_size * config["num_attention_heads"] == config["hidden_size"]
        else head_size,
        layernorm_epsilon=config["norm_eps" if config["model_type"] == "nemotron" else "rms_norm_eps"],
        activation_func=_ACTIVATIONS[config["hidden_act"]],  # type: ignore[arg-type]
        num_labels=config["num_labels"] if is_classifier else None,
        hf_settings={key: written[key] for key in _CARRIED if written.get(key) is not None},
    )


def read_architecture(folder: Path, key: str) -> Architecture:
    try:
        written = json.loads((folder / "config.json").read_bytes())
        family = written.get("model_type")
    except (OSError, ValueError, AttributeError) as error:
        raise BadInput(f"{key}: cannot read {folder / 'config.json'} ({error}); copy the model again") from None
    if family not in FAMILIES:
        raise BadInput(
            f"{key}: the family {family!r} would not come out exact, and is refused; use {listing(FAMILIES, 9)}"
        )
    try:
        architecture = _from_config(written)
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{key}: this {family} model has {error}, which is not supported; use another model") from None
    if (generation := folder / "generation_config.json").exists():
        settings = architecture.hf_settings | {"generation": json.loads(generation.read_bytes())}
        return architecture.changed(hf_settings=settings)
    return architecture


def _as_family(shape: Architecture, family: str) -> dict[str, Any]:
    kind = "SequenceClassification" if shape.num_labels else "CausalLM"
    config: dict[str, Any] = {"architectures": [f"{FAMILIES[family]}For{kind}"], "model_type": family}
    config |= {theirs: getattr(shape, ours) for ours, theirs in _SAME.items()}
    config |= {"num_key_value_heads": shape.groups, "head_dim": shape.head_size}
    config["hidden_act"] = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == shape.activation_func)
    config["norm_eps" if family == "nemotron" else "rms_norm_eps"] = shape.layernorm_epsilon
    if shape.scale_factor:
        config["rope_scaling"] = {"rope_type": "llama3"} | {
            theirs: getattr(shape, ours) for ours, theirs in _LLAMA3_ROPE.items()
        }
    elif shape.seq_len_interpolation_factor:
        config["rope_scaling"] = {"rope_type": "linear", "factor": shape.seq_len_interpolation_factor}
    if family in ("llama", "nemotron"):
        config |= {"attention_bias": shape.add_bias_linear, "mlp_bias": shape.add_bias_linear}
    if family in ("mistral", "mixtral"):
        config["sliding_window"] = shape.window_size[0] + 1 if shape.window_size else None
    if family == "nemotron":
        config["partial_rotary_factor"] = shape.rotary_percent
    if family in ("mixtral", "qwen3_moe"):
        config["num_local_experts" if family == "mixtral" else "num_experts"] = shape.num_moe_experts
        config["intermediate_size" if family == "mixtral" else "moe_intermediate_size"] = shape.expert_size or 1
        config["num_experts_per_tok"] = shape.moe_router_topk
    if family == "qwen3_moe":
        config["norm_topk_prob"] = not shape.moe_router_pre_softmax
    if shape.num_labels:
        config["id2label"] = {str(number): f"LABEL_{number}" for number in range(shape.num_labels)}
    return config


def _differences(first: Architecture, second: Architecture) -> list[str]:
    unimportant = {
        "num_query_groups",
        "kv_channels",
        "add_qkv_bias",
        "moe_ffn_hidden_size",
        "moe_aux_loss_coeff",
        "hidden_dropout",
    }
    unimportant |= {"ffn_hidden_size"} if first.num_moe_experts else {"moe_router_topk", "moe_router_pre_softmax"}
    unimportant |= set() if first.scale_factor else set(_LLAMA3_ROPE) - {"scale_factor"}
    names = sorted((CONFIG_FIELDS | set(TENSOR_SHAPING)) - unimportant - {"learned_positions"})
    return [f"{name}={getattr(first, name)}" for name in names if getattr(first, name) != getattr(second, name)]


def hf_config(shape: Architecture, task: str = "language_model") -> dict[str, Any]:
    """The config of the first family, its own before others, that reads back as the same model."""
    misses = []
    for family in sorted(FAMILIES, key=lambda family: family != shape.family):
        config = _as_family(shape, family)
        try:
            misses.append(_differences(shape, _from_config(config)))
        except ValueError:
            continue
        if not misses[-1]:
            carried = {key: value for key, value in shape.hf_settings.items() if key in _CARRIED}
            if len(carried.get("id2label", ())) != shape.num_labels:
                carried = {key: value for key, value in carried.items() if key.endswith("token_id")}
            return config | carried | ({"problem_type": _PROBLEM_TYPES.get(task, task)} if shape.num_labels else {})
    fewest = min(misses, key=len)
    raise BadInput(
        f"the student cannot be exported: no family of transformers has its shape with {listing(fewest)}; "
        "change student.config, or set export.hf: false to get the NeMo checkpoint alone"
    )
