"""Nemotron and Minitron: LayerNorm with a zero-centred gain, an ungated MLP, and RoPE on part of each head."""

from typing import Any

from nemo_distill.families.base import Family
from nemo_distill.families.rope import Config, rope_fields
from nemo_distill.specs.architecture import Architecture


class Nemotron(Family):
    model_type, hf_class, nemo_classes = "nemotron", "Nemotron", ("nemotron.NemotronConfig", "nemotron.NemotronModel")
    renamed = Family.renamed | {"layernorm_epsilon": "norm_eps", "rotary_percent": "partial_rotary_factor"}
    own_keys = Family.own_keys | {"attention_bias", "mlp_bias"}
    fixed = {"normalization": "LayerNorm", "layernorm_zero_centered_gamma": True, "gated_linear_unit": False}

    def to_hf(self, arch: Architecture) -> Config:
        return {name: value for name, value in super().to_hf(arch).items() if name != "rope_scaling"}

    def rope_from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        """4.57 ignores a Nemotron's scaling. So only a config that 5 has written may have one, and no export."""
        return rope_fields(written, config, () if written.get("rope_scaling") else self.rope_scalings)
