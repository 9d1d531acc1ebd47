"""The fields of `GPTConfig` that an Architecture has no field for: refused, set by the run, or passed on.

A test holds the tables against the installed class.
"""

from typing import Any

UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("multi_latent_attention", "rotary_interleaved", "heterogeneous_block_specs"), False),
    **dict.fromkeys(("moe_router_enable_expert_bias", "moe_apply_probs_on_input", "qk_l2_norm"), False),
    "moe_router_force_load_balancing": False,
    **dict.fromkeys(("mtp_num_layers", "activation_func_clamp_value", "moe_shared_expert_intermediate_size")),
    **dict.fromkeys(("moe_router_topk_scaling_factor", "moe_router_group_topk", "moe_expert_capacity_factor")),
    "moe_router_topk_limited_devices": None,  # an older name of moe_router_group_topk
    "softmax_type": "vanilla",
    "moe_router_score_function": "softmax",
    "moe_layer_freq": 1,
    "glu_linear_offset": 0,
}
"""These change the mathematics in ways that our layers or the export do not follow, unless they have this value."""

ROUTER_TRAINING = {"moe_z_loss_coeff", "moe_input_jitter_eps", "moe_router_load_balancing_type"}

HARMLESS = {
    # Kernels, memory and communication.
    *("apply_rope_fusion", "bias_activation_fusion", "bias_dropout_fusion", "masked_softmax_fusion"),
    *("cross_entropy_loss_fusion", "cross_entropy_fusion_impl", "gradient_accumulation_fusion", "persist_layer_norm"),
    *("memory_efficient_layer_norm", "use_fused_weighted_squared_relu", "fused_single_qkv_rope", "transformer_impl"),
    *("use_te_activation_func", "use_te_rng_tracker", "deterministic_mode", "clone_scatter_output_in_embedding"),
    *("attention_softmax_in_fp32", "apply_query_key_layer_scaling", "disable_parameter_transpose_cache"),
    *("cpu_offloading", "cpu_offloading_num_layers", "cpu_offloading_activations", "cpu_offloading_weights"),
    *("cpu_offloading_double_buffering", "_cpu_offloading_context", "distribute_saved_activations"),
    *("num_microbatches_with_partial_activation_checkpoints", "microbatch_group_size_per_vp_stage"),
    *("tp_comm_overlap", "tp_comm_overlap_cfg", "tp_comm_bulk_wgrad", "tp_comm_bulk_dgrad", "tp_comm_overlap_ag"),
    *("tp_comm_overlap_rs", "tp_comm_overlap_rs_dgrad", "tp_comm_split_ag", "tp_comm_atomic_ag", "tp_comm_split_rs"),
    *("tp_comm_atomic_rs", "tp_comm_overlap_disable_qkv", "tp_comm_overlap_disable_fc1", "symmetric_ar_type"),
    *("cp_comm_type", "variable_seq_lengths", "delay_wgrad_compute", "wgrad_deferral_limit", "moe_extended_tp"),
    *("moe_grouped_gemm", "moe_use_legacy_grouped_gemm", "moe_token_dispatcher_type", "moe_enable_deepep"),
    *("moe_deepep_num_sms", "moe_permute_fusion", "moe_router_fusion"),
    # Hooks, logs and bookkeeping.
    *("finalize_model_grads_func", "grad_scale_func", "no_sync_func", "grad_sync_func", "param_sync_func", "timers"),
    *("barrier_with_L1_time", "test_mode", "config_logger_dir", "moe_per_layer_logging", "init_model_with_meta_device"),
    *("make_vocab_size_divisible_by", "hetereogenous_dist_checkpoint", "generation_config"),
    # Of inference, or of a feature that is off or refused.
    *("flash_decode", "inference_rng_tracker", "inference_sampling_seed", "mlp_chunks_for_prefill", "mrope_section"),
    *("tp_only_amax_red", "use_kitchen", "quant_recipe", "mtp_loss_scaling_factor", "moe_shared_expert_overlap"),
    *("moe_router_num_groups", "moe_router_bias_update_rate", "moe_token_dropping", "moe_token_drop_policy"),
    *("moe_pad_expert_input_to_capacity", "is_hybrid_model", "mamba_state_dim", "mamba_head_dim", "mamba_num_groups"),
    *("mamba_num_heads", "use_mamba_mem_eff_path"),
    "apply_residual_connection_post_layernorm",  # Megatron's own layers do not read it.
}

_SET_BY_THE_RUN = {
    "parallel": ("parallel", "pipeline", "p2p"),
    "train.precision": ("dtype", "bf16", "fp16", "fp8", "fp4", "fp32_residual", "autocast"),
    "train.recompute": ("recompute",),
    "the trainer": (
        *("_spec", "_fn", "init_method", "initialization"),
        *("per_token_loss", "cuda_graph", "backend", "defer_"),
    ),
}


def setter_of(name: str) -> str | None:
    """What sets a field that a recipe's `config` may not."""
    return next((setter for setter, parts in _SET_BY_THE_RUN.items() if any(part in name for part in parts)), None)


def is_unsupported(name: str, value: object) -> bool:
    return name in UNSUPPORTED and value != UNSUPPORTED[name]
