"""NeMo 2 checkpoints: their weights as whole tensors, and a plain checkpoint written from such tensors."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import nemo.lightning as nl
import torch
from megatron.core import dist_checkpointing
from nemo.collections.common.tokenizers import AutoTokenizer
from nemo.lightning import io

from nemo_distill.errors import BadInput
from nemo_distill.models import weights
from nemo_distill.models.architecture import Architecture
from nemo_distill.models.gpt import CLASSES, gpt_config, whole_gpt
from nemo_distill.models.hf_tensors import EMBEDDING

Tensors = dict[str, torch.Tensor]


def _stored_dtype(checkpoint: Path) -> torch.dtype:
    dtype = weights.stored_tensors(checkpoint)[weights.PREFIX + EMBEDDING].dtype
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def named_tensors(gpt: Any) -> Tensors:
    return {
        name.removeprefix(f"0/{weights.PREFIX}"): entry.data.detach()
        for name, entry in weights.sharded_tensors([gpt]).items()
    }


def read_tensors(checkpoint: Path, shape: Architecture, key: str) -> Tensors:
    gpt = whole_gpt(shape, _stored_dtype(checkpoint))
    weights.load_weights([gpt], checkpoint, key, vocab_size=0)
    return named_tensors(gpt)


def write_weights(folder: Path, shape: Architecture, tensors: Tensors, where: str) -> None:
    dtype = tensors[EMBEDDING].dtype
    gpt = whole_gpt(shape, dtype)
    parameters = dict(gpt.named_parameters())
    assert parameters.keys() == tensors.keys(), parameters.keys() ^ tensors.keys()
    for name, parameter in parameters.items():
        if parameter.shape != tensors[name].shape:
            raise BadInput(
                f"{where}: {name} is {list(tensors[name].shape)}, but its config says {list(parameter.shape)}"
            )
        parameter.data = tensors[name].to(dtype).contiguous()
    (folder / "weights").mkdir(parents=True)
    state = {"sharded_state_dict": gpt.sharded_state_dict(weights.PREFIX, metadata=weights.METADATA)}
    dist_checkpointing.save(state, str(folder / "weights"), content_metadata=weights.METADATA)


def write_context(folder: Path, shape: Architecture, dtype: torch.dtype, tokenizer: Any) -> None:
    """What makes weights a NeMo checkpoint. It names NeMo's classes alone."""
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(files := Path(scratch) / "nemo_tokenizer")
        shutil.rmtree(files / "additional_chat_templates", ignore_errors=True)  # NeMo copies no folders.
        has_code = any(files.glob("*.py"))
        model = CLASSES[shape.family][1](
            gpt_config(shape, dtype), tokenizer=AutoTokenizer(str(files), trust_remote_code=has_code)
        )
        trainer = nl.Trainer(devices=1, accelerator="cpu", logger=False, strategy=nl.MegatronStrategy())
        io.TrainerContext(model=model, trainer=trainer, extra={}).io_dump(folder / "context", yaml_attrs=["model"])
    io.load_context(folder / "context", subpath="model", build=False)  # NeMo may only warn when it cannot serialise.
