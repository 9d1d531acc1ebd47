"""A teacher that `transformers` runs, as far as its configs tell."""

import dataclasses
from pathlib import Path

from nemo_distill.data.tokenizer import has_tokenizer
from nemo_distill.errors import BadInput
from nemo_distill.hf.folder import read_object, refuse_adapter, weight_files
from nemo_distill.hf.tensors import missing_files, missing_weights
from nemo_distill.hub import HUB, local_folder
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.weights import ask_nemo
from nemo_distill.specs.pretrained import Description
from nemo_distill.storage import digest, digest_files
from nemo_distill.transformers_import import transformers

_ADAPTER = "adapter_config.json"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    key: str
    model: str
    adapter: str | None
    """These two are locations. A PEFT adapter is applied to the model."""
    description: Description
    tokenizer: str | None
    end_tokens: list[int]
    """Those at which `transformers` would end its answers."""
    lack: str | None = None
    """As that of `Weights`."""

    @property
    def location(self) -> str:
        return self.adapter or self.model

    @property
    def is_on_hub(self) -> bool:
        return all(place.startswith(HUB) for place in (self.model, self.location))

    def folders(self) -> tuple[Path, Path | None]:
        """The model's and the adapter's, with their weights fetched."""
        adapter = local_folder(self.adapter, self.key, weights=True, adapter=True) if self.adapter else None
        return local_folder(self.model, self.key, weights=True), adapter

    def fingerprint(self) -> str:
        """Of weights and configs, wherever they lie. Local files are read once for it."""
        parts: list[object] = []
        for place, name in ((self.model, "config.json"), (self.adapter, _ADAPTER)):
            if place and place.startswith(HUB):
                parts.append(local_folder(place, self.key).name)  # the commit
            elif place:
                settings = read_object(Path(place) / name, self.key)
                for unimportant in ("base_model_name_or_path", "_name_or_path", "transformers_version"):
                    settings.pop(unimportant, None)
                parts += [settings, digest_files(_stored(Path(place), name, self.key))]
        return digest(parts)


def _stored(folder: Path, config: str, key: str) -> list[Path]:
    is_adapter = config == _ADAPTER
    files = sorted(folder.glob("adapter_model.*")) if is_adapter else weight_files(folder, key)
    if problem := missing_files(folder, files, "adapter_model.safetensors" if is_adapter else "model.safetensors", key):
        raise BadInput(problem)
    return files


def is_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER).exists() and not (folder / "config.json").exists()


def _base_of(folder: Path, key: str) -> str:
    """As `transformers` finds it: a folder, from the working directory, or else a name on the hub."""
    settings = read_object(folder / _ADAPTER, key)
    if settings.get("task_type") not in (None, "CAUSAL_LM") or "num_virtual_tokens" in settings:
        raise BadInput(f"{key}: {folder} is not an adapter of a language model's layers; merge it, and give the result")
    base, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    if base and Path(base).is_dir():
        return str(Path(base).absolute())
    if not base or base.startswith(("/", ".")):
        raise BadInput(
            f"{key}: the adapter's base model {base!r} is not there; set base_model_name_or_path in {folder / _ADAPTER}"
        )
    return f"{HUB}{base}" + (f"@{revision}" if revision else "")


def find_pretrained(
    location: str, key: str, trust_remote_code: bool, launcher: Launcher, may_lack: bool = False
) -> Pretrained:
    given = local_folder(location, key)
    model, adapter = (_base_of(given, key), location) if is_adapter(given) else (location, None)
    folder = local_folder(model, key)
    refuse_adapter(folder, model, key)
    if not (folder / "config.json").exists():
        raise BadInput(f"{key}: {model} has no config.json, so transformers cannot load it; give a Hugging Face model")
    read_object(folder / "config.json", key)
    lack = missing_weights(folder, key) if may_lack and not model.startswith(HUB) else None
    for place, name in ((None if lack else model, "config.json"), (adapter, _ADAPTER)):
        if place and not place.startswith(HUB):
            _stored(Path(place), name, key)
    files = [folder / "config.json", *sorted(folder.glob("*.py"))]
    about = digest_files(files), trust_remote_code, transformers().__version__, [*Description.__annotations__]
    found = ask_nemo(launcher, Entrypoint.DESCRIBE_PRETRAINED, folder, key, trust_remote_code, about=about)
    tokenizer = location if has_tokenizer(given) else model if has_tokenizer(folder) else None
    settings = next(file for name in ("generation_config.json", "config.json") if (file := folder / name).exists())
    ends = read_object(settings, key).get("eos_token_id")
    ends = [end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int)]
    return Pretrained(key, model, adapter, Description(**found), tokenizer, ends, lack)
