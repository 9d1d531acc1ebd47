"""Differences between recipes."""

import os
import re
from collections.abc import Sequence
from typing import Any

from nemo_distill.hub import HUB
from nemo_distill.recipe.generation import ANSWER_METRICS
from nemo_distill.recipe.schema import Recipe

# What a run may change between one start and the next. Its length may grow, which is checked apart.
FREE = (
    *("name", "output_dir", "parallel", "hardware", "logging", "slurm", "export"),
    *("train.micro_batch_size", "train.accelerator", "train.recompute", "train.layers", "train.time_limit"),
    *("train.eval_every", "train.save_every", "train.keep_checkpoints", "train.patience"),
    *("eval", "sampling.batch_size"),
)
# These only steer how files are read, so the tokens that they give are compared.
_OF_READING = re.compile(r"data\.(template_date|special_tokens|\w+\.\d+\.(ignore|quotes|split))")
_TEACHER = r"(teacher|teachers\.[^.]+)"
# Where and how a teacher runs does not change what it says.
_OF_RUNNING = re.compile(rf"{_TEACHER}\.(backend|parallel\.\w+|url|api|api_key_env|timeout|concurrency|model)")
_INPUT = re.compile(
    rf"({_TEACHER}|student)\.weights|{_TEACHER}\.(cache\.path|tokenizer|chat_template)|tokenizer"
    r"|data\.(chat_template|\w+\.\d+\.(path|context))"
)
OF_FIRST_READER = (
    "Its data was tokenised by an earlier release, which misread some rows, and gave a chat template the real date: if "
    "yours writes one, set data.template_date to that day."
)


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key, without those that are not set."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {} if value is None else {prefix: value}
    flat: dict[str, Any] = {}
    for key, item in value.items():
        flat |= flatten(item, f"{prefix}.{key}" if prefix else str(key))
    return flat


def differences(documents: Sequence[Any]) -> dict[str, list[Any]]:
    """Each key on which the documents disagree, with each one's value."""
    flats = [flatten(document) for document in documents]
    values = {key: [flat.get(key) for flat in flats] for flat in flats for key in flat}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def describe_change(key: str, before: Any, after: Any) -> str:
    return f"  {key}: {'not set' if before is None else before} -> {'not set' if after is None else after}"


def is_among(key: str, settings: Sequence[str]) -> bool:
    """Whether a dotted key is one of the settings, or lies under one."""
    return any(key == setting or key.startswith(f"{setting}.") for setting in settings)


def changed_settings(before: Recipe, after: Recipe) -> dict[str, list[Any]]:
    return differences([before.model_dump(mode="json"), after.model_dump(mode="json")])


def fixed_settings(before: Recipe, after: Recipe) -> dict[str, list[Any]]:
    """The changes that keep `after` from continuing a run that `before` started, unless they only move an input."""
    # Validations that choose the best step must compare with one another.
    judging = ["eval.rows"] if before.train.best and before.train.on_policy else []
    judging += ["eval.rows", "eval.score", "sampling.max_new_tokens"] if before.train.best in ANSWER_METRICS else []

    def is_free(key: str, old: Any, new: Any) -> bool:
        if is_among(key, FREE) or _OF_READING.fullmatch(key) or _OF_RUNNING.fullmatch(key):
            return True
        is_longer = key in ("train.steps", "train.epochs") and old and new and new > old
        return is_longer or (is_among(key, ["sampling"]) and not before.train.on_policy)

    changed = changed_settings(before, after)
    if len({os.path.basename(score or "") for score in changed.get("eval.score", ())}) == 1:  # Its file has moved.
        del changed["eval.score"]
    return {key: pair for key, pair in changed.items() if key in judging or not is_free(key, *pair)}


def input_paths(recipe: Recipe) -> dict[str, str]:
    """Where the recipe's inputs lie, by dotted key."""
    paths = {key: value for key, value in flatten(recipe.model_dump(mode="json")).items() if _INPUT.fullmatch(key)}
    return {key: path for key, path in paths.items() if path.startswith(("/", HUB))}
