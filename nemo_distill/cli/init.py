import shlex
from pathlib import Path
from typing import Annotated

import typer

from nemo_distill.recipe.shipped import copy_recipe, purpose, shipped_recipes


def init(
    name: Annotated[
        str | None, typer.Argument(help="A shipped recipe.", autocompletion=lambda: list(shipped_recipes()))
    ] = None,
    path: Annotated[Path | None, typer.Argument(help="A file or folder. Default: here.")] = None,
) -> None:
    """Copy a shipped recipe; with no name, list them."""
    if name is None:
        for known, file in shipped_recipes().items():
            print(f"{known:<28}{purpose(file)}")
    else:
        copy = copy_recipe(name, path)
        print(f"Wrote {copy}. Next: nemo-distill check {shlex.quote(str(copy))}")
