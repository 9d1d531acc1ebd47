"""What a recipe's `weights` and `nemo_recipe` stand for, from configs alone."""

import contextlib
import dataclasses
import importlib.metadata
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nemo_distill.data.tokenizer import has_tokenizer
from nemo_distill.errors import BadInput, Damaged
from nemo_distill.hf.folder import bytes_a_weight, read_object, refuse_adapter, weight_files
from nemo_distill.hf.reading import read_architecture
from nemo_distill.hf.tensors import missing_weights, require_whole
from nemo_distill.hub import HUB, local_folder
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher
from nemo_distill.runs.folder import RunFolder
from nemo_distill.specs.architecture import ARCHITECTURE_FILE, ARCHITECTURE_FORMAT, Architecture
from nemo_distill.specs.gpt_fields import UNSUPPORTED
from nemo_distill.storage import digest, digest_files, home, read_versioned, write_json


@dataclasses.dataclass(frozen=True)
class Weights:
    location: str
    key: str
    folder: Path
    is_nemo: bool
    arch: Architecture
    """As stored."""
    tokenizer: str | None
    lack: str | None = None
    """The message for a folder that has its config, but not its weights. Such a one can only be planned with."""

    @property
    def is_on_hub(self) -> bool:
        return self.location.startswith(HUB)

    @property
    def bytes_a_weight(self) -> int:
        if not self.is_nemo:
            return bytes_a_weight(self.folder, self.key)
        return 2 if sum(file.stat().st_size for file in self.files) < 3 * self.arch.parameters else 4

    @property
    def files(self) -> list[Path]:
        return (
            sorted((self.folder / "weights").glob("*.distcp")) if self.is_nemo else weight_files(self.folder, self.key)
        )

    def fingerprint(self) -> str:
        """Equal for the same weights wherever they lie. Local files are read once for it."""
        if self.lack:
            raise BadInput(self.lack)
        return digest(self.folder.name) if self.is_on_hub else digest_files(self.files)  # on the hub, the commit


def ask_nemo(launcher: Launcher, question: Entrypoint, *arguments: object, about: object = None) -> Any:
    """The answer of a function of `nemo_config`. It needs NeMo imported, which is slow, so it is remembered."""
    versions = [importlib.metadata.version("nemo-toolkit"), sorted(Architecture.model_fields), UNSUPPORTED]
    memo = home() / "descriptions" / digest(question, arguments[:1], about, versions)
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(memo.read_bytes())
    write_json(memo, launcher.run_single_process(question, *arguments))
    return json.loads(memo.read_bytes())


def _of_run(run: RunFolder, location: str, key: str) -> Weights:
    record = run.record()
    if record.exported_step is None or not (run.path / "student").is_dir():
        raise BadInput(f"{key}: the run {location} has no student/ yet; finish it, or use `nemo-distill export`")
    return Weights(location, key, run.path / "student", True, record.student, str(run.path / "tokenizer"))


def _of_export(file: Path, location: str, key: str) -> Weights:
    """Of a `student/` that has an `ARCHITECTURE_FILE`."""
    try:
        arch = Architecture.model_validate(read_versioned(file, ARCHITECTURE_FORMAT).get("architecture"))
    except ValidationError:
        raise Damaged.of(file, "it describes no model") from None
    return Weights(location, key, file.parent, True, arch, str(file.parent / "tokenizer"))


def _of_checkpoint(folder: Path, location: str, key: str, launcher: Launcher) -> Weights:
    if not (folder / "weights" / "metadata.json").exists():
        raise BadInput(f"{key}: {folder} has no weights/metadata.json; copy the whole checkpoint")
    if read_object(folder / "weights" / "metadata.json", key).get("sharded_backend") == "zarr":
        raise BadInput(f"{key}: {folder} is stored with zarr; have NeMo save it in its default format, torch_dist")
    files = [path for path in (folder / "context" / "io.json", folder / "weights" / ".metadata") if path.exists()]
    found = ask_nemo(launcher, Entrypoint.DESCRIBE_CHECKPOINT, folder, key, about=digest_files(files))
    tokenizer = found["tokenizer"]
    tokenizer = tokenizer if tokenizer is None or tokenizer.startswith(HUB) else str(folder / tokenizer)
    return Weights(location, key, folder, True, Architecture(**found["architecture"]), tokenizer)


def find_weights(location: str, key: str, launcher: Launcher, may_lack: bool = False) -> Weights:
    """From configs and headers alone. `key` is the recipe key that gave `location`. It `may_lack` the weights."""
    folder = local_folder(location, key)
    if (run := RunFolder(folder)).is_started:
        return _of_run(run, location, key)
    if (file := folder / ARCHITECTURE_FILE).exists() and (folder / "weights").is_dir():
        return _of_export(file, location, key)
    if (folder / "context").is_dir():
        return _of_checkpoint(folder, location, key, launcher)
    refuse_adapter(folder, location, key)
    if not (folder / "config.json").exists():
        raise BadInput(
            f"{key}: {location} is not a Hugging Face model (config.json), a NeMo 2 checkpoint (context/ and weights/) "
            "or a run folder; give one of those"
        )
    arch = read_architecture(folder, key)
    lack = missing_weights(folder, key) if may_lack and not location.startswith(HUB) else None
    if not (lack or location.startswith(HUB)):
        require_whole(folder, arch, key)
    return Weights(location, key, folder, False, arch, location if has_tokenizer(folder) else None, lack)
