"""Writes a model as a Hugging Face folder."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from nemo_distill.errors import BadInput
from nemo_distill.families.weights import WeightRule
from nemo_distill.hf import tokens as hf_tokens
from nemo_distill.hf.config import exported_family, hf_config
from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.hf.writer import SafetensorsWriter
from nemo_distill.specs.architecture import Architecture
from nemo_distill.storage import write_json

Tensors = dict[str, torch.Tensor]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Beside a config that names 4.57 or no version, loading any large tokenizer warns falsely that it is a faulty one.
_TRANSFORMERS_VERSION = "5.0.0"


def hf_named(tensors: Mapping[str, torch.Tensor], arch: Architecture) -> Tensors:
    parts = (rule.parted(tensors[rule.ours]) for rule in exported_family(arch).weights(arch))
    return {name: tensor for named in parts for name, tensor in named.items()}


def follow_umask(config: Path) -> None:
    """safetensors writes files that their owner alone can read, and a tokenizer copies some of its own."""
    for file in config.parent.iterdir():
        if file.is_file():
            shutil.copymode(config, file)


def write_tokens(folder: Path, arch: Architecture, tokenizer: Any, end_tokens: Sequence[int]) -> dict[str, Any]:
    """The tokenizer and the generation config. Returns the special ids."""
    exported = hf_tokens.exported_tokenizer(tokenizer, arch, end_tokens)
    hf_tokens.save_tokenizer(exported, folder)
    ids = hf_tokens.token_ids(arch, tokenizer, exported, end_tokens)
    if not arch.num_labels:
        generation = hf_tokens.generation_config(arch, ids, max(tokenizer.get_vocab().values()) + 1)
        write_json(folder / "generation_config.json", generation | {"transformers_version": _TRANSFORMERS_VERSION})
    return ids


def planned_parts(rule: WeightRule, dtype: torch.dtype) -> Tensors:
    return {name: torch.empty(size, dtype=dtype, device="meta") for name, size in rule.sizes.items()}


def plain_parts(rule: WeightRule, tensors: LazyTensors, dtype: torch.dtype) -> Tensors:
    """They are yet to be cast to `dtype`, which is known to hold them."""
    tensor = tensors[rule.ours]
    if dtype == torch.float16 and torch.stack(tensor.aminmax()).half().isinf().any():
        raise BadInput(f"export.dtype: {rule.ours} has values beyond fp16's 65504; use bf16")
    return rule.parted(tensor)


def write_weights(
    folder: Path, arch: Architecture, planned: Callable[[WeightRule], Tensors], parts: Callable[[WeightRule], Tensors]
) -> None:
    """`parts` gives what the files hold of one rule, and `planned` its shapes and dtypes."""
    folder.mkdir(parents=True, exist_ok=True)
    rules = list(exported_family(arch).weights(arch))
    writer = SafetensorsWriter(folder, {name: tensor for rule in rules for name, tensor in planned(rule).items()})
    for rule in rules:
        writer.write(parts(rule))
    writer.close()


def write_settings(
    folder: Path,
    arch: Architecture,
    dtype: torch.dtype,
    task: str,
    tokenizer: Any,
    end_tokens: Sequence[int],
    **settings: Any,
) -> None:
    """All but the weights. `settings` go into `config.json`."""
    ids, version = write_tokens(folder, arch, tokenizer, end_tokens), _TRANSFORMERS_VERSION
    settings |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    write_json(folder / "config.json", hf_config(arch, task) | ids | settings | {"transformers_version": version})
    follow_umask(folder / "config.json")


def write_hf(
    folder: Path,
    arch: Architecture,
    tensors: LazyTensors,
    task: str,
    tokenizer: Any,
    end_tokens: Sequence[int] = (),
    dtype: str | None = None,
) -> None:
    """`end_tokens` end training's answers and documents, or a classifier's rows; the most frequent comes first.

    `dtype` is a recipe's `export.dtype`.
    """
    kind = DTYPES.get(dtype or "", tensors.dtype)
    write_weights(folder, arch, lambda rule: planned_parts(rule, kind), lambda rule: plain_parts(rule, tensors, kind))
    write_settings(folder, arch, kind, task, tokenizer, end_tokens)
