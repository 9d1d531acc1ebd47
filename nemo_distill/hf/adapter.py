"""LoRA adapters as a `peft` folder."""

import dataclasses
from pathlib import Path

import safetensors.torch

from nemo_distill.families import FAMILIES
from nemo_distill.families.weights import OUTPUT
from nemo_distill.hf.files import follow_umask
from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.recipe.models import Lora
from nemo_distill.specs.architecture import Architecture
from nemo_distill.storage import write_json

LORA_IN, LORA_OUT = ".adapter.linear_in.weight", ".adapter.linear_out.weight"


def write_adapter(
    folder: Path, tensors: LazyTensors, arch: Architecture, lora: Lora, base: str, revision: str | None = None
) -> None:
    """Under the names of `arch.family`. Layers that only Megatron fuses each get a copy of their first matrix."""
    named, modules, transposed = {}, set(), False
    for rule in FAMILIES[arch.family].weights(arch):
        module = rule.ours.removesuffix(".weight")
        if module + LORA_IN in tensors:
            transposed = rule.transposed
            for name, part in dataclasses.replace(rule, transposed=False).parted(tensors[module + LORA_OUT]).items():
                theirs = name.removesuffix(".weight")
                named[f"base_model.model.{theirs}.lora_A.weight"] = tensors[module + LORA_IN]
                named[f"base_model.model.{theirs}.lora_B.weight"] = part.clone()
                modules.add(theirs.rpartition(".")[2])
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "revision": revision}
    settings = {"target_modules": sorted(modules), "r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": 0.0}
    if arch.num_labels:
        named["base_model.model.score.weight"] = tensors[OUTPUT]
        settings |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    write_json(folder / "adapter_config.json", config | settings | {"bias": "none", "fan_in_fan_out": transposed})
    follow_umask(folder / "adapter_config.json")
