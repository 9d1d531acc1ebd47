"""Nemotron and Minitron: LayerNorm with a zero-centred gain, an ungated MLP, and RoPE on part of each head."""

from nemo_distill.families.base import Family


class Nemotron(Family):
    model_type, hf_class, nemo_classes = "nemotron", "Nemotron", ("nemotron.NemotronConfig", "nemotron.NemotronModel")
    renamed = Family.renamed | {"layernorm_epsilon": "norm_eps", "rotary_percent": "partial_rotary_factor"}
    own_keys = Family.own_keys | {"attention_bias", "mlp_bias"}
    fixed = {"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True, "gated_linear_unit": False}
    rope_scalings = ()
