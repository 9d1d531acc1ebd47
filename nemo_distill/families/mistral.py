"""Mistral; Ministral, which is a Mistral whose layers may differ in their window; and Mixtral."""

from typing import Any

from nemo_distill.families.base import Family, expert_fields
from nemo_distill.families.keys import EXPERTS
from nemo_distill.families.rope import Config
from nemo_distill.families.weights import ModuleNames
from nemo_distill.specs.architecture import Architecture


class Mistral(Family):
    model_type, hf_class, nemo_classes = "mistral", "Mistral", ("mistral.MistralConfig7B", "mistral.MistralModel")
    own_keys = Family.own_keys | {"sliding_window"}
    rope_scalings = (*Family.rope_scalings, "llama3")

    def normalised(self, written: Config) -> Config:
        return written | {"model_type": "ministral"} if "layer_types" in written else written


class Ministral(Mistral):
    model_type, hf_class, fixed = "ministral", "Ministral", {"family": "mistral"}
    own_keys = Mistral.own_keys | {"layer_types"}


class Mixtral(Family):
    model_type, hf_class, nemo_classes = "mixtral", "Mixtral", ("mixtral.MixtralConfig", "mixtral.MixtralModel")
    modules = ModuleNames(mlp="block_sparse_moe", fc1=("w1", "w3"), fc2="w2")
    own_keys = Family.own_keys | EXPERTS | {"sliding_window"}

    def normalised(self, written: Config) -> Config:  # To 5 the two names are one.
        return {"num_local_experts": written["num_experts"]} | written if "num_experts" in written else written

    def from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        return super().from_hf(written, config) | expert_fields(config, "num_local_experts")

    def to_hf(self, arch: Architecture) -> Config:
        experts = {"num_local_experts": arch.num_moe_experts, "num_experts_per_tok": arch.moe_router_topk}
        return super().to_hf(arch) | experts | {"intermediate_size": arch.expert_size or 1}
