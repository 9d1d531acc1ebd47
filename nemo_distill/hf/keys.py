"""Every key of a `config.json` that `transformers` 4.57 or 5 reads for our families: honoured, harmless or refused.

A key that is in none of the tables means nothing to `transformers` either. A test holds them against both versions.
"""

import re
from typing import Any

from nemo_distill.errors import BadInput

CLASS_NAMES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "ministral": "Ministral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "mixtral": "Mixtral",
    "qwen3_moe": "Qwen3Moe",
    "nemotron": "Nemotron",
}
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
ROTATION = (
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
_OF_ALL = {
    *("model_type", "architectures", "auto_map", "num_labels", "id2label", "label2id", *TOKEN_IDS, *ROTATION),
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act", "tie_word_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings", "attention_dropout"),
    "initializer_range",
}
_OF_QWEN = {"rms_norm_eps", "sliding_window", "use_sliding_window"}
_OF_EXPERTS = {
    "num_experts",
    "num_local_experts",
    "num_experts_per_tok",
    "router_aux_loss_coef",
    "output_router_logits",
}
_OF_QWEN_EXPERTS = {"moe_intermediate_size", "norm_topk_prob", "mlp_only_layers", "decoder_sparse_step"}
HONOURED = {
    "llama": _OF_ALL | {"rms_norm_eps", "attention_bias", "mlp_bias"},
    "mistral": _OF_ALL | {"rms_norm_eps", "sliding_window", "layer_types"},
    "ministral": _OF_ALL | {"rms_norm_eps", "sliding_window", "layer_types"},
    "qwen2": _OF_ALL | _OF_QWEN | {"layer_types", "max_window_layers"},
    "qwen3": _OF_ALL | _OF_QWEN | {"layer_types", "max_window_layers", "attention_bias"},
    "mixtral": _OF_ALL | _OF_EXPERTS | {"rms_norm_eps", "sliding_window"},
    "qwen3_moe": _OF_ALL | _OF_QWEN | _OF_EXPERTS | _OF_QWEN_EXPERTS | {"attention_bias"},
    "nemotron": _OF_ALL | {"norm_eps", "attention_bias", "mlp_bias"},
}
HARMLESS = {
    # How the same outputs are computed, stored or returned.
    *("dtype", "torch_dtype", "use_cache", "pretraining_tp", "chunk_size_feed_forward", "torchscript"),
    *("return_dict", "output_attentions", "output_hidden_states", "attn_implementation", "transformers_version"),
    # Of training alone, which the recipe describes.
    *("problem_type", "router_jitter_noise"),
    # Of other kinds of model, or of pipelines.
    *("is_encoder_decoder", "is_decoder", "add_cross_attention", "cross_attention_hidden_size", "tie_encoder_decoder"),
    *("finetuning_task", "task_specific_params", "tokenizer_class", "prefix", "sep_token_id", "decoder_start_token_id"),
    *("tf_legacy_loss", "use_bfloat16"),
}
REFUSED = {
    "quantization_config": "quantised weights",
    "per_layer_config": "layers that differ from each other",
    "pruned_heads": "layers that differ in their heads",
    "transformers_weights": "weights in a file of another name",
    "configuration_files": "another config for each version of transformers",
}
"""What a model has if it gives the key a value."""
_USUAL_FILES = ("model.safetensors", "model.safetensors.index.json")


class Unsupported(BadInput):
    """What a model has that would not come out exact, in words that follow "this model has"."""

    def __init__(self, feature: str, remedy: str = "use another model") -> None:
        super().__init__(f"{feature}, which is not supported; {remedy}")


def _require_stock_class(written: dict[str, Any]) -> None:
    """`auto_map` is often left over from before a family was in `transformers`; then it names no other class."""
    own_code = {str(place).rpartition(".")[2] for place in (written.get("auto_map") or {}).values()}
    stock = re.compile(f"({'|'.join(CLASS_NAMES.values())})(Model|ForCausalLM|ForSequenceClassification)", re.I)
    for name in written.get("architectures") or ():
        if re.search(r"For(?!CausalLM|SequenceClassification)[A-Z]", name):
            raise Unsupported(f"the head of a {name} (architectures)", "use a language model or a sequence classifier")
        if name in own_code and not stock.fullmatch(name):
            raise Unsupported(
                f"code of its own for {name} (auto_map)",
                "if that computes what transformers' class does, remove auto_map from config.json",
            )


def honoured_keys(written: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that makes the model. Raises Unsupported for a key that is refused."""
    for name, feature in REFUSED.items():
        if written.get(name) and written[name] not in _USUAL_FILES:
            raise Unsupported(f"{feature} ({name})")
    if not written.get("is_causal", True):
        raise Unsupported("attention to later tokens (is_causal)")
    _require_stock_class(written)
    return {name: value for name, value in written.items() if name in HONOURED[written["model_type"]]}
