"""Llama 2 and 3, and the many models that are saved as one."""

from nemo_distill.families.base import Family
from nemo_distill.specs.architecture import Architecture


class Llama(Family):
    model_type, hf_class, nemo_classes = "llama", "Llama", ("llama.LlamaConfig", "llama.LlamaModel")
    own_keys = Family.own_keys | {"attention_bias", "mlp_bias"}
    substitute = "mistral"
    rope_scalings = (*Family.rope_scalings, "llama3")

    def refused_by_5(self, arch: Architecture) -> str | None:
        if (hidden := arch.hidden_size) % (heads := arch.num_attention_heads):
            return (
                f"a llama's hidden_size={hidden} must be a multiple of its num_attention_heads={heads}; change either"
            )
        return "a llama's init_method_std must be 1 at most; lower it" if arch.init_method_std > 1 else None
