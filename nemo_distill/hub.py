"""`hf://` names as local folders. What was fetched once is used again without the network, unless it has gone."""

import fnmatch
import json
import re
from pathlib import Path

from nemo_distill.errors import BadInput, listing
from nemo_distill.storage import digest, home, write_file, write_json

HUB = "hf://"
_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_SAFETENSORS, _PICKLES = ["model*.safetensors"], ["pytorch_model*.bin"]
_ADAPTER = ["adapter_model.safetensors", "adapter_model.bin"]


def split_revision(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.removeprefix(HUB).partition("@")
    return repository, revision or None


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def local_folder(location: str, key: str, weights: bool = False, adapter: bool = False) -> Path:
    """The folder at `location`, which the recipe's `key` gave. From the hub, weights come only if asked for.

    Those of an `adapter` are PEFT's.
    """
    if not location.startswith(HUB):
        if not Path(location).is_dir():
            raise BadInput(f"{key}: {location} is not a folder; for a model on the hub, write {HUB}org/model")
        return Path(location)
    settings = _fetch(location, key, _SETTINGS, revision=split_revision(location)[1])
    if not weights:
        return settings
    # A snapshot is named for its commit, so the weights belong to the settings that were read.
    for patterns in (_ADAPTER,) if adapter else (_SAFETENSORS, _PICKLES):
        if _files_in(folder := _fetch(location, key, patterns, revision=settings.name), patterns):
            return folder
    raise BadInput(
        f"{key}: cannot get the weights of {location}; check that it has model.safetensors or pytorch_model.bin, "
        "or run `nemo-distill prepare` where there is a network"
    )


def _files_in(folder: Path, patterns: list[str]) -> list[str]:
    """With the links whose files were purged."""
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns))


def _download(location: str, key: str, patterns: list[str], revisions: list[str | None]) -> Path:
    """The first of the `revisions` that the hub still has."""
    from huggingface_hub import errors, snapshot_download

    repository, (revision, *others) = split_revision(location)[0], revisions
    wanted = [*patterns, "README.md"] if patterns == _SETTINGS else patterns  # for its licence, if there is one
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        if others and isinstance(error, errors.RevisionNotFoundError):
            return _download(location, key, patterns, others)
        raise BadInput(
            f"{key}: cannot get {location} ({str(error).strip().splitlines()[0]}); check the name, log in with "
            "`hf auth login` if it is gated, or run `nemo-distill prepare` where there is a network"
        ) from None


def _remembered(memo: Path, patterns: list[str]) -> tuple[Path | None, list[str], bool]:
    """The snapshot of an earlier fetch, the files that it got, and whether they are all still there."""
    if not (memo.exists() and re.fullmatch("[0-9a-f]{40}", (earlier := Path(memo.read_text(errors="replace"))).name)):
        return None, [], False
    try:
        names = json.loads(memo.with_suffix(".files").read_bytes())
        is_known = bool(names or _files_in(earlier, _SAFETENSORS + _PICKLES))  # None may mean a failed download.
    except (OSError, ValueError):  # An earlier release kept no list. Its settings must still need no network.
        names = _files_in(earlier, patterns)
        is_known = bool(names) and patterns == _SETTINGS
    return earlier, names, is_known and earlier.is_dir() and all((earlier / name).exists() for name in names)


def has_weights(location: str, key: str) -> bool:
    """Whether `local_folder` would give a hub model's weights without the network."""
    commit = local_folder(location, key).name
    for patterns in (_SAFETENSORS, _PICKLES):
        _, names, is_there = _remembered(home() / "hub" / digest(location, patterns, commit), patterns)
        if names or not is_there:
            return is_there
    return False


def _fetch(location: str, key: str, patterns: list[str], revision: str | None) -> Path:
    memo = home() / "hub" / digest(location, patterns, revision)
    earlier, names, is_there = _remembered(memo, patterns)
    if earlier and is_there:
        return earlier
    folder = _download(location, key, patterns, [earlier.name, revision] if earlier else [revision])
    # With no network, or from a mirror that serves branches alone, the download gives whatever is left in the cache.
    if not _files_in(folder, patterns) or not all((folder / name).exists() for name in names):
        _download(location, key, patterns, [split_revision(location)[1]])  # At the same commit, it fills `folder`.
    if earlier and earlier.name == folder.name and (gone := [name for name in names if not (folder / name).exists()]):
        raise BadInput(
            f"{key}: {listing(gone)} of {location} have gone from {folder}, and cannot be fetched again here; "
            "run `nemo-distill prepare` where there is a network"
        )
    write_json(memo.with_suffix(".files"), _files_in(folder, patterns))
    write_file(memo, str(folder))
    return folder
