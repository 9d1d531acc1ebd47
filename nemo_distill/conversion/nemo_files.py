"""NeMo 2 checkpoints: their weights as whole tensors, and a plain checkpoint written from such tensors."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nemo.lightning as nl
import torch
from megatron.core.dist_checkpointing.mapping import ShardedObject
from nemo.collections.common.tokenizers import AutoTokenizer
from nemo.lightning import io

from nemo_distill.arithmetic import ceil_div
from nemo_distill.errors import BadInput
from nemo_distill.families import FAMILIES
from nemo_distill.families.weights import EMBEDDING
from nemo_distill.models import checkpoint_files, weights
from nemo_distill.models.gpt import gpt_config, nemo_class, whole_gpt
from nemo_distill.specs.architecture import ARCHITECTURE_FILE, ARCHITECTURE_FORMAT, Architecture
from nemo_distill.storage import write_json

Tensors = dict[str, torch.Tensor]
_SPLIT = 8  # Tensor ranks, up to this many, each find blocks of their own, and read no others.
_SMALLEST_SPLIT = 1 << 20  # bytes of a tensor
_FILE_BYTES = 2 << 30  # A parallel file system serves different files from different disks.


def _stored_dtype(checkpoint: Path) -> torch.dtype:
    dtype = weights.stored_tensors(checkpoint)[weights.PREFIX + EMBEDDING].dtype
    return torch.bfloat16 if dtype == torch.bfloat16 else torch.float32


def named_tensors(gpt: Any) -> Tensors:
    entries = weights.sharded_tensors([gpt]).items()
    return {name.removeprefix(f"0/{weights.PREFIX}"): entry.data.detach() for name, entry in entries}


def read_tensors(checkpoint: Path, arch: Architecture, key: str) -> Tensors:
    gpt = whole_gpt(arch, _stored_dtype(checkpoint))
    weights.load_weights([gpt], checkpoint, key, vocab_size=0)
    return named_tensors(gpt)


def _split(piece: Any) -> Iterator[Any]:
    """Along the dimension that tensor parallelism splits."""
    if isinstance(piece, ShardedObject):
        yield piece
        return
    dimension = int(piece.key.endswith(("linear_proj.weight", "linear_fc2.weight")))
    start = [0] * piece.data.dim()
    for part in piece.data.chunk(_SPLIT if piece.data.nbytes >= _SMALLEST_SPLIT else 1, dimension):
        yield checkpoint_files.block_of(piece, part, start)
        start[dimension] += part.shape[dimension]


def write_weights(folder: Path, arch: Architecture, tensors: Tensors, where: str) -> None:
    dtype = tensors[EMBEDDING].dtype
    gpt = whole_gpt(arch, dtype)
    parameters = dict(gpt.named_parameters())
    assert parameters.keys() == tensors.keys(), parameters.keys() ^ tensors.keys()
    for name, parameter in parameters.items():
        if parameter.shape != tensors[name].shape:
            found, wanted = list(tensors[name].shape), list(parameter.shape)
            raise BadInput(f"{where}: {name} is {found}, but its config says {wanted}")
        parameter.data = tensors[name].to(dtype).contiguous()
    entries = gpt.sharded_state_dict(weights.PREFIX, metadata=checkpoint_files.METADATA).values()
    blocks = [block for entry in entries for piece in checkpoint_files.pieces_of(entry) for block in _split(piece)]
    files = ceil_div(sum(tensor.nbytes for tensor in tensors.values()), _FILE_BYTES)
    written = [checkpoint_files.write_blocks(folder / "weights", n, blocks[n::files]) for n in range(files)]
    checkpoint_files.write_index(folder / "weights", itertools.chain(*written))


def write_context(folder: Path, arch: Architecture, dtype: torch.dtype, tokenizer: Any) -> None:
    """What makes weights a NeMo checkpoint. It names NeMo's classes alone.

    A model that those would run wrongly gets no context. One that is more than a `GPTConfig` gets a file of our own.
    """
    if arch.is_beyond_gpt_config:
        write_json(
            folder / ARCHITECTURE_FILE, {"format": ARCHITECTURE_FORMAT, "architecture": arch.model_dump(mode="json")}
        )
        tokenizer.save_pretrained(folder / "tokenizer")
    if not (stock := FAMILIES[arch.family].stock_nemo(arch)):
        return
    (config_class, model_class), settings = stock
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(files := Path(scratch) / "nemo_tokenizer")
        shutil.rmtree(files / "additional_chat_templates", ignore_errors=True)  # NeMo copies no folders.
        has_code = any(files.glob("*.py"))
        model = nemo_class(model_class)(
            gpt_config(arch, dtype, config_class, **settings),
            tokenizer=AutoTokenizer(str(files), trust_remote_code=has_code),
        )
        trainer = nl.Trainer(devices=1, accelerator="cpu", logger=False, strategy=nl.MegatronStrategy())
        io.TrainerContext(model=model, trainer=trainer, extra={}).io_dump(folder / "context", yaml_attrs=["model"])
    io.load_context(folder / "context", subpath="model", build=False)  # NeMo may only warn when it cannot serialise.
