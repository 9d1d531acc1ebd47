"""What a Hugging Face folder holds, found without torch and without reading a weight."""

import dataclasses
import functools
import json
import shlex
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from nemo_distill.errors import BadInput
from nemo_distill.hub import HUB, split_revision
from nemo_distill.specs.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class HfWeights:
    """A folder that has its weights."""

    folder: Path
    arch: Architecture
    """As its config says."""
    key: str
    """The recipe key that messages name."""


class Header(NamedTuple):
    size: tuple[int, ...]
    dtype: str


def damaged(file: Path, key: str, reason: object) -> BadInput:
    return BadInput(f"{key}: {file} is damaged ({reason}); copy it again")


def read_object(file: Path, key: str) -> dict[str, Any]:
    """A JSON file of the model that the recipe's `key` gave."""
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise BadInput(f"{key}: cannot read {file} ({error.strerror}); copy it again") from None
    except ValueError as error:
        raise BadInput(f"{key}: {file} is not JSON ({error}); mend it, or copy it again") from None
    if not isinstance(content, dict):
        raise damaged(file, key, "it is not a JSON object")
    return content


def weight_files(folder: Path, key: str) -> list[Path]:
    """The files that `transformers` would load. Empty if there are none."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            files = read_object(index, key).get("weight_map")
            if not (files and isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
                raise damaged(index, key, "it has no weight_map from tensors to files")
            return [folder / file for file in sorted(set(files.values()))]
    return []


def is_read_in_parts(file: Path) -> bool:
    """What torch saved before 1.6 can only be loaded whole."""
    return file.suffix == ".safetensors" or zipfile.is_zipfile(file)


def bytes_a_weight(folder: Path, key: str) -> int:
    """As the config says. Where it is silent, `transformers` has saved fp32."""
    config = read_object(folder / "config.json", key)
    parts = [config, config.get("text_config") or {}]
    named = [part.get(name) for part in parts for name in ("dtype", "torch_dtype")]
    return 2 if {"bfloat16", "float16"} & set(map(str, named)) else 4


def stored_size(folder: Path, key: str, parameters: int) -> int:
    """Of the weights' files, which need not be there."""
    for name in ("model.safetensors.index.json", "pytorch_model.bin.index.json"):
        metadata = read_object(folder / name, key).get("metadata") if (folder / name).exists() else None
        if isinstance(metadata, dict) and isinstance(size := metadata.get("total_size"), int | float):
            return int(size)
    return parameters * bytes_a_weight(folder, key)


def read_headers(files: list[Path], key: str) -> dict[str, Header]:
    headers: dict[str, Header] = {}
    for path in files:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                headers |= {name: Header(tuple(part.get_shape()), part.get_dtype()) for name, part in parts.items()}
        except (safetensors.SafetensorError, OSError) as error:
            raise damaged(path, key, error) from None
    return headers


def refuse_adapter(folder: Path, location: str, key: str) -> None:
    """Also beside a model: `transformers` would apply it, and the model may or may not have it merged already."""
    file, has_model = folder / "adapter_config.json", (folder / "config.json").exists()
    is_on_hub = location.startswith(HUB)  # Then the folder has no weights yet.
    has_weights = is_on_hub or any(folder.glob("adapter_model.*"))
    if not file.exists() or (has_model and not has_weights):
        return
    settings, (source, revision) = read_object(file, key), split_revision(location) if is_on_hub else (location, None)
    as_literal = functools.partial(json.dumps, ensure_ascii=False)
    arguments = as_literal(source) + (f", revision={as_literal(revision)}" if revision else "")
    kind = "SequenceClassification" if settings.get("task_type") == "SEQ_CLS" else "CausalLM"
    load = f"import peft; peft.AutoPeftModelFor{kind}.from_pretrained({arguments})"
    merge = shlex.join(["python", "-c", f'{load}.merge_and_unload().save_pretrained("merged")'])
    remedy = f"merge it with\n  {merge}\nthen copy the tokenizer's files to merged/, and give that folder"
    if has_model and (is_on_hub or weight_files(folder, key)):
        raise BadInput(
            f"{key}: {location} holds both a model and a PEFT adapter, which transformers would apply to it. "
            f"For the model alone, give a copy without adapter_config.json. For the adapted model, {remedy}"
        )
    base = settings.get("base_model_name_or_path") or "another model"
    raise BadInput(f"{key}: {location} is a PEFT adapter for {base}, not a whole model; {remedy}")
