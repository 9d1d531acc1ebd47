"""Phi-3, and Phi-3.5 and Phi-4 as far as they are saved as one: fused projections, and LongRoPE."""

from typing import Any

from nemo_distill.families.base import Family
from nemo_distill.families.rope import Config
from nemo_distill.families.weights import ModuleNames
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.rope import LongRope


def _with_new_name(scaling: Config) -> Config:
    """Early configs call LongRoPE `su` or `yarn`."""
    return {k: "longrope" if k in ("type", "rope_type") and v in ("su", "yarn") else v for k, v in scaling.items()}


class Phi3(Family):
    model_type, hf_class, nemo_classes = "phi3", "Phi3", ("phi3mini.Phi3Config", "phi3mini.Phi3Model")
    modules = ModuleNames(qkv=("qkv_proj",), fc1=("gate_up_proj",))
    own_keys = Family.own_keys | {"sliding_window", "resid_pdrop", "embd_pdrop"}
    rope_scalings = ("longrope",)

    def rope_from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        scalings = {key: _with_new_name(written.get(key) or {}) for key in ("rope_scaling", "rope_parameters")}
        return super().rope_from_hf(written | scalings, config)

    def broken_rule(self, arch: Architecture) -> str | None:
        if isinstance(arch.rope_scaling, LongRope) and arch.hidden_size // arch.num_attention_heads != arch.head_size:
            return f"with LongRoPE, Phi-3's hidden_size must be {arch.head_size} × num_attention_heads; set both"
        return None

    def to_hf(self, arch: Architecture) -> Config:
        config: Config = super().to_hf(arch) | {
            "partial_rotary_factor": arch.rotary_percent,
            "resid_pdrop": arch.hidden_dropout,
        }
        if isinstance(arch.rope_scaling, LongRope):  # 4.57 takes just these three keys.
            factors = {name: config["rope_scaling"][name] for name in ("short_factor", "long_factor")}
            config["rope_scaling"] = {"type": "longrope"} | factors
        return config
