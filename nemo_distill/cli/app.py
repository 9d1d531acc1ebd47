"""The commands, put together."""

from typing import Annotated

import typer

import nemo_distill
from nemo_distill.cli import cache, check, data, evaluate, export, init, prepare, report, run, schema, submit, verify

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (
    init.init,
    check.check,
    verify.verify,
    data.data,
    prepare.prepare,
    cache.cache,
    run.run,
    submit.submit,
):
    app.command()(_command)
app.command("eval")(evaluate.evaluate)
for _later in (export.export, report.report, schema.schema):
    app.command()(_later)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nemo-distill {nemo_distill.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Distil a GPT-style teacher into a small student, on NeMo, Megatron-Core and ModelOpt."""
