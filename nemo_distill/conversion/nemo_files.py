"""Whole models in one process, a tensor at a time: read from any stored form, and written as a NeMo 2 checkpoint."""

import dataclasses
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

from nemo_distill.errors import BadInput
from nemo_distill.families import FAMILIES
from nemo_distill.families.weights import EMBEDDING
from nemo_distill.hf.folder import HfWeights
from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.hf.reader import read_hf
from nemo_distill.models import checkpoint_files, weights
from nemo_distill.models.checkpoint_files import PREFIX
from nemo_distill.models.checkpoint_reader import CheckpointReader
from nemo_distill.models.gpt import gpt_config, nemo_class, whole_gpt
from nemo_distill.specs.architecture import ARCHITECTURE_FILE, ARCHITECTURE_FORMAT, Architecture
from nemo_distill.storage import write_json

_BLOCK_BYTES = 1 << 20  # A larger tensor is stored in blocks of at least an eighth of this.
_FEWEST_BLOCKS, _MOST_BLOCKS = 8, 64  # so that a tensor rank finds blocks of its own, and reads little of others
_FILE_BYTES = 2 << 30  # A parallel file system serves different files from different disks.


def entries_of(gpt: Any, metadata: Any = None) -> weights.Sharded:
    """Where a checkpoint keeps each tensor of a `whole_gpt`."""
    entries = weights.sharded_tensors([gpt], metadata).items()
    return {name.removeprefix(f"0/{PREFIX}"): entry for name, entry in entries}


def stored_tensors(entries: weights.Sharded, reader: CheckpointReader, dtype: torch.dtype) -> LazyTensors:
    def read(name: str) -> torch.Tensor:
        tensor = torch.empty(entries[name].data.shape, dtype=entries[name].data.dtype)
        for piece in checkpoint_files.pieces_of(dataclasses.replace(entries[name], data=tensor)):
            reader.fill(piece.data, piece.key, piece.global_offset)
        reader.release()
        return tensor

    return LazyTensors(entries, read, dtype)


def read_tensors(stored: Path | HfWeights, arch: Architecture, key: str) -> LazyTensors:
    """In bf16 if stored so, and else in fp32."""
    if isinstance(stored, HfWeights):
        return read_hf(stored)
    gpt = whole_gpt(arch, torch.float32)  # It starts the process group, too.
    metadata, reader = weights.content_metadata(stored), CheckpointReader(stored)
    weights.require_match(stored, reader, entries_of(gpt, metadata), key, vocab_size=0)
    is_bf16 = reader.tensors[PREFIX + EMBEDDING].properties.dtype == torch.bfloat16
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    return stored_tensors(entries_of(gpt.to(dtype), metadata), reader, dtype)


def _split(piece: Any) -> Iterator[Any]:
    """Along the dimension that tensor parallelism splits."""
    dimension, size = int(piece.key.endswith(("linear_proj.weight", "linear_fc2.weight"))), piece.data.nbytes
    count = min(max(1 << (size // _BLOCK_BYTES).bit_length() >> 1, _FEWEST_BLOCKS), _MOST_BLOCKS)
    start = [0] * piece.data.dim()
    for part in piece.data.chunk(count if size >= _BLOCK_BYTES else 1, dimension):
        yield checkpoint_files.block_of(piece, part, start)
        start[dimension] += part.shape[dimension]


def write_weights(folder: Path, arch: Architecture, tensors: LazyTensors, where: str) -> None:
    """Asks for each tensor once, in the order in which Megatron builds them."""
    gpt = whole_gpt(arch, tensors.dtype)
    entries, parameters = entries_of(gpt), dict(gpt.named_parameters())
    assert parameters.keys() == set(tensors), parameters.keys() ^ set(tensors)

    def blocks(name: str) -> Iterator[Any]:
        tensor, wanted = tensors[name].to(tensors.dtype), parameters[name].shape
        if tensor.shape != wanted:
            raise BadInput(f"{where}: {name} is {list(tensor.shape)}, but its config says {list(wanted)}")
        for piece in checkpoint_files.pieces_of(dataclasses.replace(entries[name], data=tensor)):
            yield from _split(piece)

    described = gpt.sharded_state_dict(PREFIX, metadata=checkpoint_files.METADATA).values()
    objects = [entry for entry in described if isinstance(entry, ShardedObject)]
    starts = dict(
        zip(parameters, itertools.accumulate((p.nbytes for p in parameters.values()), initial=0), strict=False)
    )
    written = []
    for number, (_, names) in enumerate(itertools.groupby(parameters, lambda name: starts[name] // _FILE_BYTES)):
        own = itertools.chain(itertools.chain.from_iterable(map(blocks, names)), () if number else objects)
        written += checkpoint_files.write_blocks(folder / "weights", number, own)
    checkpoint_files.write_index(folder / "weights", written)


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
