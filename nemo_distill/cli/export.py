from pathlib import Path
from typing import Annotated

import typer

from nemo_distill.cli.arguments import Run


def export(
    run: Run,
    step: Annotated[int | None, typer.Option(metavar="N", help="Default: the newest checkpoint's.")] = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: RUN/exports/step-N.")] = None,
) -> None:
    """Write a checkpoint as a NeMo student and a Hugging Face model."""
    from nemo_distill.workflows import export

    export.export(run, step, to)
