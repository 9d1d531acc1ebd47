from typing import Annotated

import typer

from nemo_distill.cli.arguments import Command, Overrides, RecipeFile, Work
from nemo_distill.recipe import load_recipe


def check(
    recipe: RecipeFile,
    overrides: Overrides = None,
    command: Command = Work.run,
    gpu_memory: Annotated[float | None, typer.Option(min=1, metavar="GIB", help="Plan for GPUs of this size.")] = None,
) -> None:
    """Find what would fail, and print the plan. Needs no GPU and no weights."""
    loaded = load_recipe(recipe, overrides or ())
    from nemo_distill.workflows import check

    check.check(loaded, command.value, gpu_memory)
