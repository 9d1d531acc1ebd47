"""Where a folder's files keep each tensor of a model, checked by the files' headers."""

import dataclasses
import re
from collections.abc import Collection
from pathlib import Path

from nemo_distill.errors import BadInput, listing
from nemo_distill.families import FAMILIES
from nemo_distill.families.weights import EMBEDDING, HF_OUTPUT, WeightRule
from nemo_distill.hf.folder import Header, read_headers, weight_files
from nemo_distill.specs.architecture import Architecture

_FLOATS = ("BF16", "F16", "F32", "F64")


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a folder keeps a tensor that a `WeightRule` names."""

    name: str
    size: tuple[int, ...]
    """Of the whole stored tensor."""
    first_row: int = 0
    """With the rows of stacked experts counted through."""


def stored_output(arch: Architecture, stored: Collection[str]) -> str | None:
    """The name of the copy of a tied embedding that some files hold as an output layer."""
    return next((name for name in FAMILIES[arch.family].stored_names(HF_OUTPUT) if arch.tied and name in stored), None)


def _place(rule: WeightRule, name: str, arch: Architecture, stored: Collection[str]) -> Place:
    """`transformers` 5 may stack all experts of a layer, gate above up."""
    size, names = rule.sizes[name], FAMILIES[arch.family].stored_names(name)
    if rule.ours == EMBEDDING and (output := stored_output(arch, stored)):
        names.append(output)
    for other in names:
        if other in stored:
            return Place(other, size)
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.\w+\.weight", other):
            start = size[0] * rule.theirs.index(name)
            if (stack := f"{expert[1]}.{'down_proj' if 'linear_fc2' in rule.ours else 'gate_up_proj'}") in stored:
                whole = (arch.num_moe_experts or 0, sum(rule.rows), size[1])
                return Place(stack, whole, int(expert[2]) * whole[1] + start)
    return Place(name, size)


def places(stored: dict[str, Header], arch: Architecture, where: str) -> dict[str, Place]:
    """For each tensor of the model. Refuses weights that are not exactly those of `arch`."""
    rules, unused = FAMILIES[arch.family].weights(arch), FAMILIES[arch.family].unused_tensors
    found = {name: _place(rule, name, arch, stored) for rule in rules for name in rule.theirs}
    needed = {place.name: place.size for place in found.values()}
    if output := stored_output(arch, stored):
        needed[output] = (arch.vocab_size or 0, arch.hidden_size)
    present = {name: stored[name] for name in needed if name in stored}
    if others := [f"{name} ({header.dtype})" for name, header in present.items() if header.dtype not in _FLOATS]:
        raise BadInput(f"{where} has quantised or integer tensors: {listing(others, 3)}; give it in bf16, fp16 or fp32")
    problems = {
        "lacks the tensors": [name for name in needed if name not in stored],
        "has no place for": [n for n in stored if n not in needed and not re.search(unused, n)],
        "has other shapes than config.json says:": [
            f"{name} is {list(header.size)}, not {list(needed[name])}"
            for name, header in present.items()
            if header.size != needed[name]
        ],
    }
    if told := [f"{problem} {listing(names, 4)}" for problem, names in problems.items() if names]:
        raise BadInput(f"{where} {', and '.join(told)}; its weights and config.json must be of one model")
    return found


def missing_weights(folder: Path, key: str) -> str | None:
    """The message for a folder that lacks files of its weights."""
    return missing_files(folder, weight_files(folder, key), "model.safetensors", key)


def missing_files(folder: Path, files: list[Path], usual: str, key: str) -> str | None:
    """With no `files` at all, the `usual` one is named."""
    missing = [file.name for file in files if not file.exists()] if files else [usual]
    return f"{key}: {folder} lacks {listing(missing)}; copy the whole model" if missing else None


def require_whole(folder: Path, arch: Architecture, key: str) -> bool:
    """Check a folder's weights by the files' headers. Returns whether that tells all, as `check_weights` else does.

    PyTorch's own format has no headers, and two copies of a tied embedding may differ.
    """
    if problem := missing_weights(folder, key):
        raise BadInput(problem)
    if (files := weight_files(folder, key))[0].suffix != ".safetensors":
        return False
    places(headers := read_headers(files, key), arch, f"{key}: {folder}")
    return not stored_output(arch, headers)
