"""The command line. Each command imports its workflow when it runs, so `--help` and recipe errors come at once."""

import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import nemo_distill
from nemo_distill.cli import cache, check, data, evaluate, export, init, prepare, report, run, schema, submit, verify
from nemo_distill.errors import DistillError, Stopped
from nemo_distill.transformers_import import keep_torch_out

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


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit code: 0 done, 1 failed, 2 bad input, 75 stopped early."""
    warnings.filterwarnings("ignore", category=FutureWarning)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(arguments, prog_name="nemo-distill")
    except SystemExit as end:
        return int(end.code or 0)
    except (DistillError, OSError) as error:
        with contextlib.suppress(OSError):
            if str(error):
                print(error if isinstance(error, Stopped) else f"error: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, DistillError) else 1
    return 0


def program() -> None:
    """`main`, in a process of its own."""
    keep_torch_out()
    raise SystemExit(main())
