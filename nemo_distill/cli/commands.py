"""The commands and their arguments. Each imports its workflow when it runs, after the recipe has been read."""

import enum
import functools
import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

import nemo_distill
from nemo_distill.errors import BadInput
from nemo_distill.hub import HUB
from nemo_distill.recipe import load_recipe
from nemo_distill.recipe.generation import Generate
from nemo_distill.recipe.shipped import copy_recipe, purpose, shipped_recipes
from nemo_distill.workflows import distill

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Work = enum.StrEnum("Work", ["run", "cache", "generate"])
JobWork = enum.StrEnum("JobWork", ["run", "cache", "generate", "verify"])
Model = enum.StrEnum("Model", ["teacher", "student"])
Dtype = enum.StrEnum("Dtype", ["bf16", "fp16", "fp32"])
Kept = enum.StrEnum("Kept", ["all", "correct"])

_argument = functools.partial(typer.Argument, show_default=False)
RecipeFile = Annotated[Path, _argument(metavar="RECIPE", help="A recipe's YAML file, or a run folder.")]
Run = Annotated[Path, _argument(metavar="RUN", help="A run folder.")]
Runs = Annotated[list[Path], _argument(metavar="RUN...", help="Run folders.")]
_OVERRIDES = _argument(metavar="[KEY=VALUE]...", help="Such as optim.lr=3e-4; values are YAML.")
Overrides = Annotated[list[str] | None, _OVERRIDES]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Command = Annotated[Work, typer.Option(help="The work in question: training, filling the cache, or writing answers.")]
By = Annotated[Model, typer.Option(help="For generate: the model that answers; the student is the run's newest.")]
Keep = Annotated[Kept, typer.Option(help="For generate: all answers, or those that eval.score finds correct.")]
_TO = typer.Option(metavar="FILE", help="For generate: the .jsonl file to write.", show_default=False)


def _order(to: Path, by: Model, keep: Kept) -> Generate:
    return Generate(Path(os.path.abspath(to.expanduser())), by.value, keep.value)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nemo-distill {nemo_distill.__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Distil a GPT-style teacher into a small student, on NeMo, Megatron-Core and ModelOpt."""


@app.command()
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


@app.command()
def check(
    recipe: RecipeFile,
    overrides: Overrides = None,
    command: Command = Work.run,
    gpu_memory: Annotated[float | None, typer.Option(min=1, metavar="GIB", help="Plan for GPUs of this size.")] = None,
    by: By = Model.teacher,
) -> None:
    """Find what would fail, and print the plan. Needs no GPU and no weights."""
    loaded = load_recipe(recipe, overrides or ())
    from nemo_distill.workflows import check

    check.check(loaded, command.value, gpu_memory, by.value)


@app.command()
def plan(
    recipe: RecipeFile,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(min=1, max=16384, metavar="N", help="Default: the recipe's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the layouts that fit by their estimated hours. Needs only the models' configs and the tokenizer."""
    loaded = load_recipe(recipe, overrides or ())
    from nemo_distill.workflows.plan import print_plan

    print_plan(loaded, gpus, as_json)


@app.command()
def verify(
    recipe: Annotated[str | None, _argument(metavar="[RECIPE]", help="Default: each layout that fits here.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Prove loss, gradients, resume and export on this hardware. Needs no weights."""
    if recipe and "=" in recipe and not Path(recipe).exists():
        overrides, recipe = [recipe, *(overrides or ())], None
    loaded = load_recipe(recipe, overrides or ()) if recipe else None
    from nemo_distill.workflows import verify

    verify.verify(loaded, overrides or (), as_json)


@app.command()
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


@app.command()
def prepare(
    recipe: RecipeFile,
    overrides: Overrides = None,
    command: Annotated[Work | None, typer.Option(help="Prepare only what this command needs.")] = None,
    by: By = Model.teacher,
) -> None:
    """Download and tokenise, so that `run` needs no network."""
    loaded = load_recipe(recipe, overrides or ())
    from nemo_distill.workflows import prepare

    prepare.prepare(loaded, command and command.value, by.value)


@app.command()
def cache(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Run the teacher once, and fill teacher.cache.path."""
    loaded = load_recipe(recipe, overrides or ())
    from nemo_distill.workflows.cache import fill_cache

    fill_cache(loaded)


@app.command()
def generate(
    recipe: RecipeFile,
    to: Annotated[Path, _TO],
    overrides: Overrides = None,
    by: By = Model.teacher,
    keep: Keep = Kept.all,
) -> None:
    """Have the teacher answer the training prompts, and write them as data. Run again, it continues."""
    loaded = load_recipe(recipe, overrides or ())
    from nemo_distill.workflows import generate

    generate.generate(loaded, _order(to, by, keep))


@app.command()
def run(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Prepare, train, validate and export. Run again, it resumes."""
    distill(recipe, overrides or ())


@app.command()
def submit(
    recipe: RecipeFile,
    overrides: Overrides = None,
    command: Annotated[JobWork, typer.Option(help="What the job does.")] = JobWork.run,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the sbatch script, and submit nothing.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job, and exit as it does.")] = False,
    after: Annotated[str | None, typer.Option(metavar="JOB", help="Start once this job has ended well.")] = None,
    to: Annotated[Path | None, _TO] = None,
    by: By = Model.teacher,
    keep: Keep = Kept.all,
    force: Annotated[bool, typer.Option("--force", help="Submit even what is far from fitting in memory.")] = False,
    prepare: Annotated[bool, typer.Option(help="Download and tokenise first, in a job without GPUs.")] = True,
) -> None:
    """Check the recipe, and submit it to Slurm."""
    if command is JobWork.generate and not to:
        raise BadInput("--command generate needs --to FILE")
    if command is not JobWork.generate and (to, by, keep) != (None, Model.teacher, Kept.all):
        raise BadInput("--to, --by and --keep belong to --command generate; add that, or leave them out")
    loaded = load_recipe(recipe, [*(overrides or ()), *(["hardware.force=true"] if force else [])])
    from nemo_distill.workflows import submit

    submit.submit(loaded, command.value, dry_run, wait, after, _order(to, by, keep) if to else None, prepare)


@app.command("eval")
def evaluate(
    run: Run,
    overrides: Overrides = None,
    as_json: AsJson = False,
    prompt: Annotated[list[str] | None, typer.Option(help="For both models to continue; may be repeated.")] = None,
    samples: Annotated[
        int | None,
        typer.Option(min=0, help="Without --prompt, how many to take from the data. Default: eval.samples, or 3."),
    ] = None,
    new_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="The length of a continuation. Default: 32, or sampling.max_new_tokens if the run shows samples.",
        ),
    ] = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="Score this checkpoint.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Score this model, or hf:// name, in the student's place.")
    ] = None,
) -> None:
    """Score a run's student against its teacher; data.validation=PATH gives other data."""
    if step is not None and model is not None:
        raise BadInput("--step and --model each name what to score; give one of the two")
    if model is not None and not model.startswith(HUB):
        model = os.path.abspath(os.path.expanduser(model))
    from nemo_distill.workflows import evaluate

    evaluate.evaluate(run, overrides or (), evaluate.Prompts(prompt or (), samples, new_tokens), as_json, model or step)


@app.command()
def export(
    run: Run,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Default: a finished run's own, or else the newest.")
    ] = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: RUN/exports/step-N.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Of hf/. Default: export.dtype.")] = None,
) -> None:
    """Write a checkpoint as a NeMo student and a Hugging Face model."""
    from nemo_distill.workflows import export

    export.export(run, step, to, dtype and dtype.value)


@app.command()
def status(runs: Runs, as_json: AsJson = False) -> None:
    """Say whether runs are running, stopped, failed or finished, how far they are, and the time left."""
    from nemo_distill.workflows.status import print_status

    print_status(runs, as_json)


@app.command()
def report(
    runs: Runs,
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: report.html, in the run or here.")] = None,
) -> None:
    """Write one HTML page on a run, or on several side by side."""
    from nemo_distill.report.page import is_report, write_report
    from nemo_distill.runs.folder import RunFolder

    folders = [RunFolder.existing(run) for run in runs]
    file = to or (folders[0].path if len(folders) == 1 else Path())
    if file.is_dir() and (file := file / "report.html").exists() and not is_report(file):
        raise BadInput(f"{file} is not a report of ours, and would be replaced; give --to FILE")
    print(write_report(folders, file.absolute()))


@app.command()
def schema() -> None:
    """Print the recipe's JSON Schema, for editors."""
    from nemo_distill.recipe.reference import json_schema

    print(json.dumps(json_schema(), indent=1))
