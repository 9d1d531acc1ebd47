"""LoRA on NeMo's PEFT modules: adding adapters to a student, merging them, and naming them as `peft` does."""

import math
from typing import Any

import torch
import xxhash
from megatron.core import parallel_state
from nemo.collections.llm.peft.lora import LoRALinear
from nemo.collections.llm.peft.utils import ParallelLinearAdapter, get_adapter_attributes_from_linear
from torch import Tensor

from nemo_distill.models.architecture import Architecture
from nemo_distill.models.hf_tensors import OUTPUT, mappings
from nemo_distill.portable.norms import NormLinear
from nemo_distill.recipe.models import Lora

_IN, _OUT = ".adapter.linear_in.weight", ".adapter.linear_out.weight"


def seeded(seed: int, name: str) -> torch.Generator:
    """A generator for one named tensor, which is then the same whichever rank draws it."""
    return torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(name.encode(), seed) >> 1)


def add_adapters(gpt: Any, shape: Architecture, lora: Lora, seed: int) -> None:
    """Freeze the model, but for a classifier's head, and adapt its linear layers. Experts stay as they are."""
    gpt.requires_grad_(False)
    if shape.num_labels and gpt.post_process:
        gpt.output_layer.requires_grad_(True)
    for layer in gpt.decoder.layers:
        places = [(layer.self_attention, "linear_qkv"), (layer.self_attention, "linear_proj")]
        places += [] if shape.num_moe_experts else [(layer.mlp, "linear_fc1"), (layer.mlp, "linear_fc2")]
        for parent, name in places:
            linear = getattr(parent, name)
            adapter = _adapter(
                linear, name if shape.gated_linear_unit else "", lora, seeded(seed, f"{layer.layer_number}.{name}")
            )
            if isinstance(linear, NormLinear):
                linear.return_layernorm_output = True
            setattr(parent, name, LoRALinear(linear, adapter))


def _adapter(linear: Any, name: str, lora: Lora, generator: torch.Generator) -> Any:
    """NeMo stores the adapter of a `linear_fc1` as gate and up, so an ungated one goes without its name."""
    input_is_parallel, inputs, outputs, _, _ = get_adapter_attributes_from_linear(linear)
    # NeMo has just asked Transformer Engine's layer for its normed input gathered over the sequence, whose gradient
    # that layer drops. So it hands over this rank's tokens, and the adapter gathers them.
    linear.return_layernorm_output_gathered = False
    adapter = ParallelLinearAdapter(
        *(inputs, outputs, lora.rank, name),
        activation="identity",
        input_is_parallel=input_is_parallel,
        model_parallel_config=linear.config,
        alpha=lora.alpha,
        disable_sequence_parallel_comm=not linear.config.sequence_parallel,
    )
    whole = torch.empty(lora.rank, inputs).uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs), generator=generator)
    parts = whole.chunk(parallel_state.get_tensor_model_parallel_world_size(), dim=int(input_is_parallel))
    with torch.no_grad():
        adapter.linear_in.weight.copy_(parts[parallel_state.get_tensor_model_parallel_rank()])
        adapter.linear_out.weight.zero_()
    return adapter


def without_adapters(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if ".adapter." not in name}


def merged(tensors: dict[str, Tensor], lora: Lora) -> dict[str, Tensor]:
    result = without_adapters(tensors)
    for module in (name.removesuffix(_IN) for name in tensors if name.endswith(_IN)):
        base, update = result[f"{module}.weight"], tensors[module + _OUT].float() @ tensors[module + _IN].float()
        result[f"{module}.weight"] = (base.float() + update * (lora.alpha / lora.rank)).to(base.dtype)
    return result


def as_peft(
    tensors: dict[str, Tensor], shape: Architecture, lora: Lora, base: str, revision: str | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """An adapter's tensors and config. Layers that Megatron fuses each get a copy of their shared first matrix."""
    named, modules = {}, set()
    for mapping in mappings(shape, shape.family):  # Families differ only in their names for experts.
        module = mapping.ours.removesuffix(".weight")
        if module + _IN in tensors:
            for name, part in mapping.parted(tensors[module + _OUT], shape).items():
                theirs = name.removesuffix(".weight")
                named[f"base_model.model.{theirs}.lora_A.weight"] = tensors[module + _IN].clone()
                named[f"base_model.model.{theirs}.lora_B.weight"] = part.clone()
                modules.add(theirs.rpartition(".")[2])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "target_modules": sorted(modules),
    }
    if shape.num_labels:
        named["base_model.model.score.weight"] = tensors[OUTPUT]
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    return named, config | {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": 0.0, "bias": "none"}
