"""SmolLM3: a Llama in which some layers have no RoPE."""

from typing import Any

from nemo_distill.families.base import Family, layer_types
from nemo_distill.families.llama import Llama
from nemo_distill.families.rope import Config
from nemo_distill.specs.architecture import Architecture


class SmolLM3(Family):
    model_type, hf_class, nemo_classes = "smollm3", "SmolLM3", Llama.nemo_classes
    own_keys = Llama.own_keys | {"no_rope_layers", "no_rope_layer_interval"}
    own_keys |= {"sliding_window", "use_sliding_window", "layer_types"}

    def from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        """Against its name, `no_rope_layers` has a 1 where a layer has RoPE."""
        lacks_rope = [int(not config["no_rope_layers"][layer]) for layer in range(config["num_hidden_layers"])]
        return super().from_hf(written, config) | {"no_rope_freq": lacks_rope}

    def to_hf(self, arch: Architecture) -> Config:
        config = super().to_hf(arch) | {"layer_types": layer_types(arch), "use_sliding_window": bool(arch.window_size)}
        return config | {"no_rope_layers": [int(bool(arch.rope_of(layer))) for layer in range(arch.num_layers)]}
