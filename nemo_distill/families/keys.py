"""The keys of a `config.json` that all families share: honoured, harmless or refused. A family lists its own.

A key that is in none of the tables means nothing to `transformers` either. A test holds them against 4.57 and 5.
"""

from nemo_distill.errors import BadInput

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
ROPE = {"rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "original_max_position_embeddings"}
HONOURED = {"model_type", "architectures", "auto_map", "num_labels", "id2label", "label2id", *TOKEN_IDS}
EXPERTS = {"num_experts", "num_local_experts", "num_experts_per_tok", "router_aux_loss_coef", "output_router_logits"}
FULL, SLIDING = "full_attention", "sliding_attention"
HARMLESS = {
    # How the same outputs are computed, stored or returned.
    *("dtype", "torch_dtype", "use_cache", "pretraining_tp", "chunk_size_feed_forward", "torchscript"),
    *("return_dict", "output_attentions", "output_hidden_states", "attn_implementation", "transformers_version"),
    "reorder_and_upcast_attn",
    # Of training alone, which the recipe describes.
    *("problem_type", "router_jitter_noise"),
    # Of other kinds of model, or of pipelines.
    *("is_encoder_decoder", "is_decoder", "add_cross_attention", "cross_attention_hidden_size", "tie_encoder_decoder"),
    *("finetuning_task", "task_specific_params", "tokenizer_class", "prefix", "sep_token_id", "decoder_start_token_id"),
    *("tf_legacy_loss", "use_bfloat16", "classifier_dropout", "hidden_dropout", "summary_type", "summary_use_proj"),
    *("summary_activation", "summary_proj_to_labels", "summary_first_dropout", "summary_last_dropout"),
}
REFUSED = {
    "quantization_config": "quantised weights",
    "per_layer_config": "layers that differ from each other",
    "pruned_heads": "layers that differ in their heads",
    "transformers_weights": "weights in a file of another name",
    "configuration_files": "another config for each version of transformers",
}
"""What a model has if it gives the key a value."""


class Unsupported(BadInput):
    """What a model has that would not come out exact, in words that follow "this model has"."""

    def __init__(self, feature: str, remedy: str = "use another model") -> None:
        super().__init__(f"{feature}, which is not supported; {remedy}")
