"""Model families: how each one's config and tensors become an Architecture and Megatron's, and back. Needs no NeMo."""

from nemo_distill.families import gemma3, gpt2, llama, mistral, nemotron, phi3, qwen, smollm3
from nemo_distill.families.base import Family
from nemo_distill.specs.architecture import Architecture

# A student that its own family cannot describe is exported as the first that can, so add new ones at the end.
_CLASSES = (
    *(Family, llama.Llama, mistral.Mistral, qwen.Qwen2, qwen.Qwen3, mistral.Mixtral, qwen.Qwen3Moe, nemotron.Nemotron),
    mistral.Ministral,
    gemma3.Gemma3,
    gpt2.Gpt2,
    smollm3.SmolLM3,
    phi3.Phi3,
)
FAMILIES = {family.model_type: family() for family in _CLASSES}
HF_FAMILIES = {name: family for name, family in FAMILIES.items() if family.hf_class}
READERS = HF_FAMILIES | {wrapper: family for family in HF_FAMILIES.values() for wrapper in family.wrappers}
"""By each `model_type` that can be read."""


def nemo_warnings(arch: Architecture) -> list[str]:
    if FAMILIES[arch.family].stock_nemo(arch):
        return []
    feature = "YaRN or LongRoPE" if arch.rope_scaling else "this arrangement of layers"
    return [f"student/ will not open in stock NeMo, which has no {arch.family} with {feature}"]
