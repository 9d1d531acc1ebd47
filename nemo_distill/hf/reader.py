"""Reads any part of one of Megatron's tensors straight from a Hugging Face folder, a few rows at a time."""

import dataclasses
import json
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nemo_distill.errors import BadInput
from nemo_distill.families import FAMILIES
from nemo_distill.families.weights import EMBEDDING
from nemo_distill.hf.folder import Header, HfWeights, damaged, is_read_in_parts, read_headers, weight_files
from nemo_distill.hf.lazy import BLOCK_BYTES, LazyTensors
from nemo_distill.hf.tensors import Place, places, stored_output
from nemo_distill.hf.writer import SAFETENSORS_DTYPES

_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()}


class _Safetensors:
    """The library maps a file, and the kernel then reads far around each page. Plain reads take the rows alone."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._key, self.headers = path, key, read_headers([path], key)
        with path.open("rb") as file:
            described = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._starts = {name: file.tell() + described[name]["data_offsets"][0] for name in self.headers}

    def rows(self, name: str, first: int, count: int, width: int) -> Tensor:
        rows = torch.empty(count, width, dtype=_DTYPES[self.headers[name].dtype])
        with self._path.open("rb") as file:
            file.seek(self._starts[name] + first * width * rows.itemsize)
            if file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
                raise damaged(self._path, self._key, "it is cut short")
        return rows

    def release(self) -> None:
        """It holds nothing."""


class _Pickled:
    """`pytorch_model.bin`, mapped while a tensor is read. A file from before torch 1.6 can only be loaded whole."""

    def __init__(self, path: Path, key: str) -> None:
        self._path, self._key, self._is_mapped = path, key, is_read_in_parts(path)
        self._tensors: dict[str, Tensor] = {}
        self.headers = {
            name: Header(tuple(tensor.shape), SAFETENSORS_DTYPES.get(tensor.dtype, str(tensor.dtype)))
            for name, tensor in self._loaded().items()
        }
        self.release()

    def _loaded(self) -> dict[str, Tensor]:
        try:
            self._tensors = self._tensors or torch.load(self._path, "cpu", weights_only=True, mmap=self._is_mapped)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise damaged(self._path, self._key, str(error).partition("\n")[0] or type(error).__name__) from None
        return self._tensors

    def rows(self, name: str, first: int, count: int, width: int) -> Tensor:
        tensor = self._loaded()[name].detach()
        return (tensor[:, None] if tensor.dim() == 1 else tensor.flatten(0, -2))[first : first + count]

    def release(self) -> None:
        self._tensors = {} if self._is_mapped else self._tensors


class HfReader:
    """Raises `BadInput` for files that do not hold exactly the model."""

    def __init__(self, weights: HfWeights) -> None:
        self._weights, key = weights, weights.key
        paths = weight_files(weights.folder, key)
        files = [_Safetensors(path, key) if path.suffix == ".safetensors" else _Pickled(path, key) for path in paths]
        self._files = {name: file for file in files for name in file.headers}
        headers = {name: file.headers[name] for name, file in self._files.items()}
        self._places = places(headers, weights.arch, f"{key}: {weights.folder}")
        self.rules = {rule.ours: rule for rule in FAMILIES[weights.arch.family].weights(weights.arch)}
        kinds = {headers[place.name].dtype for place in self._places.values() if len(place.size) > 1}
        self.dtype = torch.bfloat16 if kinds == {"BF16"} else torch.float32
        """fp32 holds fp16 exactly."""

    def _blocks(self, place: Place, first: int, count: int) -> Iterator[tuple[int, Tensor]]:
        """Stored rows, with their number counted from `first`. Those of a vector have one column."""
        width = place.size[-1] if len(place.size) > 1 else 1
        step = max(1, BLOCK_BYTES // (4 * width))
        for at in range(0, count, step):
            yield (
                at,
                self._files[place.name].rows(place.name, place.first_row + first + at, min(step, count - at), width),
            )

    def fill(self, target: Tensor, name: str, start: Sequence[int]) -> None:
        """With the part of the tensor `name` that begins at the index `start`. Rows beyond its end become zeros."""
        rule, (row, column) = self.rules[name], (*start, 0)[:2]
        target = target if rule.columns else target[:, None]
        target[max(sum(rule.rows) - row, 0) :].zero_()
        runs, width = list(rule.runs(row, len(target))), target.shape[1]
        if rule.transposed and rule.columns:
            for at, block in self._blocks(self._places[rule.theirs[0]], column, width):
                for run in runs:
                    part = block.narrow(1, run.theirs, run.length).T
                    target.narrow(0, run.ours - row, run.length).narrow(1, at, len(block)).copy_(part)
        else:
            for run in runs:
                for at, block in self._blocks(self._places[run.name], run.theirs, run.length):
                    target.narrow(0, run.ours - row + at, len(block)).copy_(block.narrow(1, column, width))
        for theirs in rule.theirs:
            self._files[self._places[theirs].name].release()

    def whole(self, name: str) -> Tensor:
        rule = self.rules[name]
        self.fill(tensor := torch.empty(sum(rule.rows), *rule.columns, dtype=self.dtype), name, (0, 0))
        return tensor

    def require_one_embedding(self) -> None:
        """Some files hold a tied embedding twice."""
        weights, place = self._weights, self._places[self.rules[EMBEDDING].theirs[0]]
        if output := stored_output(weights.arch, self._files):
            copies = (self._blocks(one, 0, place.size[0]) for one in (place, dataclasses.replace(place, name=output)))
            if not all(torch.equal(first, second) for (_, first), (_, second) in zip(*copies, strict=True)):
                raise BadInput(
                    f"{weights.key}: {weights.folder} ties its embeddings, yet lm_head.weight differs; "
                    "set tie_word_embeddings to false"
                )


def check_weights(weights: HfWeights) -> None:
    """What the files' headers cannot tell."""
    HfReader(weights).require_one_embedding()


def read_hf(weights: HfWeights) -> LazyTensors:
    reader = HfReader(weights)
    return LazyTensors(reader.rules, reader.whole, reader.dtype)
