"""Hugging Face folders: their weights as Megatron's tensors, and back."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import save_torch_state_dict

from nemo_distill.errors import BadInput
from nemo_distill.models.architecture import Architecture
from nemo_distill.models.hf_config import hf_config
from nemo_distill.models.hf_tensors import mappings, require_tensors, weight_files
from nemo_distill.storage import write_json

Tensors = dict[str, torch.Tensor]


def read_hf(folder: Path, shape: Architecture, key: str) -> Tensors:
    """In bf16 if stored so, and else in fp32, which holds fp16 exactly."""
    stored: Tensors = {}
    for file in weight_files(folder):
        is_safe = file.suffix == ".safetensors"
        stored |= safetensors.torch.load_file(file) if is_safe else torch.load(file, "cpu", weights_only=True)
    require_tensors(stored, shape, f"{key}: {folder}")
    embedding = stored["model.embed_tokens.weight"]
    if shape.tied and not torch.equal(stored.get("lm_head.weight", embedding), embedding):
        raise BadInput(
            f"{key}: {folder} ties its embeddings, yet lm_head.weight differs; set tie_word_embeddings to false"
        )
    dtype = torch.bfloat16 if all(t.dtype == torch.bfloat16 for t in stored.values() if t.dim() > 1) else torch.float32
    tensors = {}
    for mapping in mappings(shape, shape.family):
        try:
            tensors[mapping.ours] = mapping.joined([stored.pop(name).to(dtype) for name in mapping.theirs], shape)
        except RuntimeError:
            raise BadInput(f"{key}: in {folder}, {mapping.theirs[0]} has another shape than config.json says") from None
    return tensors


def hf_named(tensors: Tensors, shape: Architecture) -> Tensors:
    named: Tensors = {}
    for mapping in mappings(shape, hf_config(shape)["model_type"]):
        parts = mapping.parted(tensors[mapping.ours], shape)
        named |= {name: part.clone() if len(parts) > 1 else part.contiguous() for name, part in parts.items()}
    return named


def write_hf(folder: Path, shape: Architecture, tensors: Tensors, task: str, tokenizer: Any) -> None:
    named = hf_named(tensors, shape)
    folder.mkdir(parents=True, exist_ok=True)
    save_torch_state_dict(named, folder, metadata={"format": "pt"})
    dtype = str(named["model.embed_tokens.weight"].dtype).removeprefix("torch.")
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    write_json(folder / "config.json", ids | hf_config(shape, task) | {"dtype": dtype, "torch_dtype": dtype})
    if not shape.num_labels and (generation := shape.hf_settings.get("generation")):
        write_json(folder / "generation_config.json", generation)
    tokenizer.save_pretrained(folder)
