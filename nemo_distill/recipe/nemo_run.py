"""Lets a recipe be an argument of a NeMo-Run task, which Fiddle serialises."""

import sys
from typing import Any

import yaml
from pydantic import BaseModel

from nemo_distill.recipe.values import RESOLVED


def _settings(recipe: BaseModel) -> dict[str, Any]:
    return recipe.model_dump(mode="json", exclude_none=True, warnings=False)


def make_serialisable(kind: type[BaseModel]) -> None:
    """Only in a program that has imported Fiddle, as NeMo-Run does: importing it here would take half a second."""
    if "fiddle" not in sys.modules:
        return
    from fiddle import daglish
    from fiddle.experimental import serialization

    if serialization.find_node_traverser(kind) is None:
        serialization.register_node_traverser(
            kind,
            flatten_fn=lambda recipe: ((_settings(recipe),), None),
            unflatten_fn=lambda values, _: kind.model_validate(values[0], context=RESOLVED),
            path_elements_fn=lambda _: (daglish.Attr("settings"),),
        )
        # NeMo-Run also keeps each task as YAML, for people to read.
        yaml.SafeDumper.add_representer(kind, lambda dumper, recipe: dumper.represent_dict(_settings(recipe)))
