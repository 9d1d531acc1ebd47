"""Writes safetensors files as `save_pretrained` does, but one tensor at a time: the library takes a whole file's."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from nemo_distill.hf.lazy import row_blocks
from nemo_distill.storage import write_json

SAFETENSORS_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
SAFETENSORS_DTYPES |= {torch.int64: "I64", torch.int32: "I32", torch.int8: "I8", torch.uint8: "U8"}
SAFETENSORS_DTYPES |= {torch.float8_e4m3fn: "F8_E4M3"}


class SafetensorsWriter:
    def __init__(self, folder: Path, planned: Mapping[str, Tensor], shard_size: int | str = "5GB") -> None:
        """`planned` has the shape and dtype that each tensor is to have, on the device `meta`."""
        self._planned, self._places = planned, dict[str, tuple[Path, int]]()
        shards = split_state_dict_into_shards_factory(
            dict(planned),
            get_storage_size=lambda tensor: tensor.nbytes,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=shard_size,
        )
        for file, names in shards.filename_to_tensors.items():
            self._write_header(folder / file, names)
        if shards.is_sharded:
            index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
            write_json(folder / "model.safetensors.index.json", index)

    def _write_header(self, file: Path, names: list[str]) -> None:
        described, starts, end = dict[str, object](__metadata__={"format": "pt"}), {}, 0
        for name in sorted(names, key=lambda name: (-self._planned[name].itemsize, name)):  # so that all are aligned
            tensor = self._planned[name]
            starts[name], end = end, end + tensor.nbytes
            kind = SAFETENSORS_DTYPES[tensor.dtype]
            described[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [starts[name], end]}
        header = json.dumps(described, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        file.write_bytes(len(header).to_bytes(8, "little") + header)
        self._places |= {name: (file, 8 + len(header) + start) for name, start in starts.items()}

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """In any order. Each is cast to its planned dtype."""
        for name, tensor in tensors.items():
            (path, start), planned = self._places.pop(name), self._planned[name]
            assert tensor.shape == planned.shape, name
            with path.open("r+b") as file:
                file.seek(start)
                for rows in row_blocks(tensor := torch.atleast_1d(tensor)):
                    block = tensor[rows].to(planned.dtype, memory_format=torch.contiguous_format, copy=True)
                    file.write(block.view(-1).view(torch.uint8).numpy().data)

    def close(self) -> None:
        assert not self._places, f"{next(iter(self._places))} was not written"
