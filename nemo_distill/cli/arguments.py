"""Arguments that several commands take."""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Work(enum.StrEnum):
    run = "run"
    cache = "cache"


class JobWork(enum.StrEnum):
    run = "run"
    cache = "cache"
    verify = "verify"


RecipeFile = Annotated[
    Path, typer.Argument(metavar="RECIPE", help="A recipe's YAML file, or a run folder.", show_default=False)
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as optim.lr=3e-4; values are YAML.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Command = Annotated[Work, typer.Option(help="The work in question: training, or filling the teacher's cache.")]
