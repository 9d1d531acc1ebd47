"""From a file and `key.path=value` overrides to a Recipe, with errors that say where they are."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from nemo_distill.errors import BadInput
from nemo_distill.recipe.comparison import input_paths
from nemo_distill.recipe.data import Source
from nemo_distill.recipe.loss import Logits
from nemo_distill.recipe.schema import Recipe
from nemo_distill.recipe.values import RESOLVED, CommandLineText, Section
from nemo_distill.recipe.yaml_file import KeyPath, parse_yaml, read_mapping

LAST_RECIPE = ".last-recipe.yaml"  # a run's copy of its recipe.yaml, which shows what the user has edited there


def load_recipe(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe file, or a run folder's. Raises `BadInput`, naming the file, line and key, if it is not valid."""
    file = Path(path).expanduser()
    folder = file.parent if file.name == "recipe.yaml" else file
    if (folder / "run.json").exists():
        stored, last = folder / "recipe.yaml", folder / LAST_RECIPE
        if last.exists() and _load(stored, (), RESOLVED).output_dir != _load(last, (), RESOLVED).output_dir:
            return _load(stored, overrides, RESOLVED)
        return load_stored(stored, overrides)
    if file.is_dir():
        raise BadInput(f"{path} is a folder, but no run folder, as it has no run.json; give a recipe's file")
    return _load(file, overrides, {})


def load_stored(file: Path, overrides: Sequence[str]) -> Recipe:
    """Read the recipe that a run wrote, whose paths are resolved already. Those of the overrides are not."""
    return _load(file, overrides, RESOLVED, _relocation(file))


def _relocation(file: Path) -> dict[str, str]:
    """The settings that make a run's recipe mean the folder where it now lies, and the inputs that moved with it."""
    stored, folder = _load(file, (), RESOLVED), os.path.abspath(file.parent)
    settings = {"output_dir": folder}
    for key, old in input_paths(stored).items() if folder != stored.output_dir else ():
        new = os.path.normpath(os.path.join(folder, os.path.relpath(old, stored.output_dir)))
        if old.startswith("/") and not _has_files(old) and _has_files(new):
            settings[key] = new
    return settings


def _has_files(location: str) -> bool:
    return os.path.exists(location) or os.path.exists(f"{location}.idx") or bool(glob.glob(location, recursive=True))


def _load(file: Path, overrides: Sequence[str], context: dict[str, Any], moved: dict[str, str] | None = None) -> Recipe:
    document, lines = read_mapping(file, keep_spelling=True)
    document = _copied(document, str)
    for name, path in (moved or {}).items():
        document = _with_value(document, _key_path(name), path, name)
    places = {key: f"{file}:{line}" for key, line in lines.items()}
    for override in overrides:
        key = _apply(document, override)
        places = {known: place for known, place in places.items() if known[: len(key)] != key}
        for length in range(1, len(key) + 1):
            places.setdefault(key[:length], f"{file}, override {override!r}")
    if document.get("name") is None:
        document["name"] = file.stem
    return _validated(document, context | {"folder": str(file.absolute().parent)}, places, str(file))


def checked_again(recipe: Recipe) -> Recipe:
    """A copy of a recipe that a program may have assigned to. Relative paths are read as an override's would be."""
    document, logits = recipe.model_dump(warnings=False), getattr(recipe.loss, "logits", None)
    if isinstance(logits, Logits) and "divergence" not in logits.model_fields_set:  # Its default follows on_policy.
        del document["loss"]["logits"]["divergence"]
    return _validated(document, RESOLVED, {}, "recipe")


def _validated(document: dict[str, Any], context: dict[str, Any], places: dict[KeyPath, str], origin: str) -> Recipe:
    try:
        return Recipe.model_validate(document, context=context)
    except ValidationError as error:
        raise BadInput("\n".join(_describe(problem, places, origin) for problem in error.errors())) from None


def _copied(value: Any, text: type[str]) -> Any:
    """A copy in which no alias shares its anchor's value, and whose strings are of the given type."""
    if isinstance(value, dict):
        return {key: _copied(item, text) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item, text) for item in value]
    return text(value) if isinstance(value, str) else value


def _key_path(name: str) -> KeyPath:
    return tuple(int(part) if part.isdecimal() and len(part) < 10 else part for part in name.split("."))


def _apply(document: dict[str, Any], override: str) -> KeyPath:
    name, equals, text = override.partition("=")
    if not equals or not all(name.split(".")) or name[0].isdecimal():
        raise BadInput(f"{override!r} is not an override; write key.path=value, such as optim.lr=3e-4")
    key = _key_path(name)
    value = _copied(parse_yaml(text, f"override {override!r}", keep_spelling=True)[0], CommandLineText)
    document.update(_with_value(document, key, value, override))
    return key


def _with_value(node: Any, key: KeyPath, value: Any, override: str) -> Any:
    if not key:
        return value
    if isinstance(index := key[0], int):
        items = node if isinstance(node, list) else [] if node is None else [node]
        if index >= len(items):
            raise BadInput(f"override {override!r}: there is no item {index}; the list has {len(items)}, from 0")
        return [*items[:index], _with_value(items[index], key[1:], value, override), *items[index + 1 :]]
    if isinstance(node, str) and index in Source.model_fields:
        node = {"path": node}
    if not isinstance(node, dict | None):
        hint = "give the item's number, as in data.train.0.weight" if isinstance(node, list) else "set it as a whole"
        raise BadInput(f"override {override!r}: what holds {index!r} is not a mapping; {hint}")
    node = node or {}
    return node | {index: _with_value(node.get(index), key[1:], value, override)}


def _homes(section: type[Section], name: str, prefix: str = "") -> Iterator[str]:
    """The dotted keys that end in `name`, for a key that stands in the wrong section."""
    for key, field in section.model_fields.items():
        if key == name:
            yield prefix + key
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from _homes(kind, name, f"{prefix}{key}.")


def _describe(problem: ErrorDetails, places: dict[KeyPath, str], file: str) -> str:
    key: KeyPath = problem["loc"]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "about_key":
        key = (*key, problem["ctx"]["key"])
        if message.startswith("unknown key; use") and (homes := list(_homes(Recipe, str(key[-1])))):
            message = f"unknown key; did you mean {' or '.join(map(repr, homes[:3]))}?"
    elif problem["type"] == "missing":
        message = "is required; add it"
    elif problem["type"] == "model_type":
        message = f"must be a mapping of keys, not {problem['input']!r}"
    elif problem["type"] != "value_error":
        message = f"{message.replace('Input should', 'must')}, not {problem['input']!r}"
    place = next((places[key[:length]] for length in range(len(key), 0, -1) if key[:length] in places), file)
    return ": ".join(filter(None, (place, ".".join(map(str, key)), message)))
