"""What each command does. Modules are imported when their command runs, so that `--help` answers at once."""

import os
from collections.abc import Sequence
from pathlib import Path

from nemo_distill.errors import BadInput
from nemo_distill.recipe import Recipe, load_recipe
from nemo_distill.recipe.loading import checked_again


def distill(recipe: Recipe | str | os.PathLike[str], overrides: Sequence[str] = ()) -> Path:
    """Do what `nemo-distill run` does, and give the run folder.

    `recipe` is a `Recipe`, or a file to which `overrides` apply. Raises `BadInput`, `RunFailed` or `Stopped`.
    """
    if not isinstance(recipe, Recipe):
        recipe = load_recipe(recipe, overrides)
    elif overrides:
        raise BadInput("overrides apply to a recipe file; give its path, or pass them to load_recipe")
    else:
        recipe = checked_again(recipe)
    from nemo_distill.workflows.run import run

    return run(recipe)
