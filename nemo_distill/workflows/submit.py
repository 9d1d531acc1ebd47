"""`submit`: check a recipe here, and have Slurm run a frozen copy of it."""

import sys
from pathlib import Path

from pydantic import ValidationError

from nemo_distill.errors import BadInput, RunFailed, Stopped
from nemo_distill.launch import sbatch, slurm
from nemo_distill.launch.booking import booking
from nemo_distill.launch.launcher import Launcher
from nemo_distill.launch.sbatch import Options
from nemo_distill.plan.constraints import LayoutConstraints
from nemo_distill.plan.placement import place
from nemo_distill.plan.resources import MemoryCheck, bare_memory, host_memory
from nemo_distill.plan.teacher import for_teacher_alone
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.generation import Generate
from nemo_distill.recipe.values import seconds
from nemo_distill.report.terminal import warn
from nemo_distill.runs.folder import RunFolder, recipe_text
from nemo_distill.specs.layout import Layout
from nemo_distill.storage import digest, home, write_file
from nemo_distill.verify.cases import case_of
from nemo_distill.verify.twins import layout_of
from nemo_distill.workflows.check import checked_plan, server_warnings
from nemo_distill.workflows.generate import require_order

_VERIFY_TIME = "00:20:00"


def _require_stable(recipe: Recipe) -> None:
    """The job reads the paths a second time, and would expand a `${NAME}` that is part of a folder's name."""
    try:
        is_stable = Recipe.model_validate(recipe.model_dump()).model_dump() == recipe.model_dump()
    except ValidationError:
        is_stable = False
    if not is_stable:
        raise BadInput(
            "a folder of the recipe has ${…} in its name, which the job would take for a variable; rename it"
        )


def _frozen(recipe: Recipe, layout: Layout, memory: int) -> tuple[Recipe, Options]:
    """The recipe with its nodes and devices fixed, and the CPUs and memory that its job should ask for."""
    if layout.accelerator == "gpu" and not recipe.parallel.devices:
        print(f"warning: parallel.devices is not set, so the job asks for {layout.devices} on a node", file=sys.stderr)
    frozen = recipe.model_copy(deep=True)
    frozen.parallel.nodes, frozen.parallel.devices = layout.nodes, layout.devices
    _require_stable(frozen)
    return frozen, booking(frozen, memory)


def _checked(recipe: Recipe, command: str, cache_may_be_missing: bool, by: str = "teacher") -> tuple[Recipe, Options]:
    recipe = for_teacher_alone(recipe, command, by)
    plan = checked_plan(recipe, command, elsewhere=True, cache_may_be_missing=cache_may_be_missing, by=by)
    for warning in [*plan.warnings, *server_warnings(plan, elsewhere=True)]:
        warn(warning, stderr=True)
    memory = MemoryCheck(plan)
    if problem := memory.tolerable_problem():
        assumed = "" if memory.is_known else " on GPUs of 80 GiB"
        print(f"warning: memory may not suffice{assumed}: {problem}", file=sys.stderr)
    return _frozen(recipe, plan.layout, host_memory(plan))


def _for_verify(recipe: Recipe) -> tuple[Recipe, Options]:
    """It needs neither weights nor data, and a short job starts sooner."""
    layout = place(LayoutConstraints({}, recipe, trains=False), elsewhere=True)
    if any(teacher.parallel for teacher in recipe.named_teachers.values()):
        layout = layout_of(case_of(recipe, Launcher(home() / "logs"), say=lambda text: None), elsewhere=True)
    frozen, options = _frozen(recipe, layout, bare_memory(layout))
    frozen.slurm.time = min(recipe.slurm.time, _VERIFY_TIME, key=seconds)
    return frozen, options | {"requeue": False}


def _with_options(recipe: Recipe, options: Options) -> Recipe:
    booked = recipe.model_copy(deep=True)
    given = {name: value for name, value in recipe.slurm.options.items() if value is not None}
    booked.slurm.options = {**options, **given}
    return booked


def for_cluster(recipe: Recipe, command: str = "run", cache_may_be_missing: bool = False) -> Recipe:
    """The recipe, checked, with all that its job asks for. What is `auto` is left to the compute node."""
    return _with_options(*_checked(recipe, command, cache_may_be_missing))


def _end_as(job: str, logs: Path) -> None:
    try:
        state, code = slurm.wait_for(job)
    except KeyboardInterrupt:
        print(f"Job {job} goes on; `scancel {job}` stops it.", file=sys.stderr)
        raise
    if code == Stopped.exit_code:
        raise Stopped(f"Job {job} stopped early ({state}). The same command goes on from what was saved.")
    if code:
        error = RunFailed(f"job {job} ended as {state}, with exit code {code}; see {logs}")
        error.exit_code = code
        raise error
    print(f"Job {job} is done.", file=sys.stderr)


def submit(
    recipe: Recipe, command: str, dry_run: bool, wait: bool, after: str | None, order: Generate | None = None
) -> None:
    """Prints the job's number, or with `dry_run` its script, and nothing else on stdout."""
    if order:
        require_order(recipe, order)
    by = order.by if order else "teacher"
    frozen, options = _for_verify(recipe) if command == "verify" else _checked(recipe, command, bool(after), by)
    text, logs = recipe_text(frozen), RunFolder.of(frozen).logs
    # Named for its content, so that no later submission can change what a queued job reads.
    recipe_file = logs / f"{command}-{digest(text, after, *(order.arguments if order else ()))[:10]}.yaml"
    script = sbatch.script(_with_options(frozen, options), command, recipe_file, after, order)
    if dry_run:
        print(script, end="")
        return
    slurm.require_sbatch()
    write_file(recipe_file, text)
    write_file(script_file := recipe_file.with_suffix(".sbatch"), script)
    job = slurm.submit_script(script_file)
    print(f"Submitted job {job}; its script, recipe and output are in {logs}", file=sys.stderr)
    print(job, flush=True)
    if wait:
        _end_as(job, logs)
