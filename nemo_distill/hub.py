"""`hf://` names as local folders. What was fetched once is used again without the network."""

from pathlib import Path

from nemo_distill.errors import BadInput
from nemo_distill.recipe.values import HUB
from nemo_distill.storage import digest, home, write_file

_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]


def split_revision(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.removeprefix(HUB).partition("@")
    return repository, revision or None


def local_folder(location: str, key: str, weights: bool = False) -> Path:
    """The folder at `location`, which the recipe's `key` gave. From the hub, weights come only if asked for."""
    if not location.startswith(HUB):
        if not Path(location).is_dir():
            raise BadInput(f"{key}: {location} is not a folder; for a model on the hub, write {HUB}org/model")
        return Path(location)
    settings = _fetch(location, key, _SETTINGS, revision=split_revision(location)[1])
    if not weights:
        return settings
    # A snapshot is named for its commit, so the weights belong to the settings that were read.
    folder = _fetch(location, key, ["model*.safetensors"], revision=settings.name)
    return folder if any(folder.glob("*.safetensors")) else _fetch(location, key, ["pytorch_model*.bin"], settings.name)


def _fetch(location: str, key: str, patterns: list[str], revision: str | None) -> Path:
    memo = home() / "hub" / digest(location, patterns, revision)
    if memo.exists() and (folder := Path(memo.read_text())).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    repository = split_revision(location)[0]
    try:
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        raise BadInput(
            f"{key}: cannot get {location} ({str(error).strip().splitlines()[0]}); check the name, log in with "
            "`hf auth login` if it is gated, or run `nemo-distill prepare` where there is a network"
        ) from None
    write_file(memo, str(folder))
    return folder
