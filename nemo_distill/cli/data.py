from typing import Annotated

import typer

from nemo_distill.cli.arguments import AsJson, Overrides, RecipeFile
from nemo_distill.recipe import load_recipe


def data(
    recipe: RecipeFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows to show.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Prepare the data, and show rows as the model sees them."""
    loaded = load_recipe(recipe, overrides or ())
    from nemo_distill.workflows.data import inspect_data

    inspect_data(loaded, show, as_json)
