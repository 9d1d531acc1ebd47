"""`submit`: check a recipe here, and have Slurm run a frozen copy of it."""

import dataclasses
import sys
from pathlib import Path

from pydantic import ValidationError

from nemo_distill.errors import BadInput, RunFailed, Stopped, listing
from nemo_distill.launch import sbatch, slurm
from nemo_distill.launch.booking import booked_gpu, booking, preparing
from nemo_distill.launch.launcher import Launcher
from nemo_distill.launch.sbatch import Options
from nemo_distill.plan.constraints import LayoutConstraints
from nemo_distill.plan.duration import efficiency_of, hours_of
from nemo_distill.plan.host import bare_memory, host_memory, streaming_memory
from nemo_distill.plan.placement import place
from nemo_distill.plan.plan import Plan
from nemo_distill.plan.teacher import for_teacher_alone
from nemo_distill.plan.workload import Workload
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
from nemo_distill.workflows.facts import duration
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


def _checked(
    recipe: Recipe, command: str, cache_may_be_missing: bool, by: str = "teacher"
) -> tuple[Recipe, Options, Plan]:
    recipe = for_teacher_alone(recipe, command, by)
    if recipe.train.accelerator != "cpu" and not recipe.hardware.names_gpu and (gpu := booked_gpu(recipe)):
        recipe = recipe.model_copy(update={"hardware": recipe.hardware.model_copy(update={"gpu": gpu})})
    plan = checked_plan(recipe, command, elsewhere=True, cache_may_be_missing=cache_may_be_missing, by=by)
    for warning in [*plan.warnings, *server_warnings(plan, elsewhere=True)]:
        warn(warning, stderr=True)
    if problem := plan.fitting.tolerable_problem(insist="--force"):
        assumed = "" if plan.workload.machine.knows_memory else " on GPUs of 80 GiB (name yours in hardware.gpu)"
        warn(f"memory may not suffice{assumed}: {problem}", stderr=True)
    return *_frozen(recipe, plan.layout, sum(host_memory(plan.workload).values())), plan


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
    frozen, options, plan = _checked(recipe, command, cache_may_be_missing)
    _warn_of_preparation(plan)
    return _with_options(frozen, options)


def _warn_of_preparation(plan: Plan) -> None:
    if tasks := list(plan.preparation.slow_tasks()):
        warn(
            f"The job's ranks will wait through {listing(tasks)}; `nemo-distill prepare` does that first.", stderr=True
        )


@dataclasses.dataclass(frozen=True)
class _Job:
    recipe: Recipe
    """As the job reads it."""
    booked: Recipe
    """As `sbatch` is told of it."""
    command: str
    after: str | None
    order: Generate | None = None
    arguments: tuple[str, ...] = ()

    @property
    def file(self) -> Path:
        """Named for its content, so that no later submission can change what a queued job reads."""
        called = self.order.arguments if self.order else self.arguments
        name = digest(recipe_text(self.recipe), self.after, *called)[:10]
        return RunFolder.of(self.recipe).logs / f"{self.command}-{name}.yaml"

    @property
    def script(self) -> str:
        return sbatch.script(self.booked, self.command, self.file, self.after, self.order, self.arguments)

    def submit(self) -> str:
        write_file(self.file, recipe_text(self.recipe))
        write_file(script_file := self.file.with_suffix(".sbatch"), self.script)
        return slurm.submit_script(script_file)


def _submit_preparation(job: _Job, plan: Plan) -> str | None:
    """The number of the job that prepares, unless the cluster takes none without GPUs."""
    alone = preparing(job.recipe)
    booked = _with_options(
        alone, booking(alone, streaming_memory(plan.models.student.source_arch or plan.models.student.arch))
    )
    arguments = ("--command", job.command, *(("--by", job.order.by) if job.order else ()))
    try:
        number = _Job(job.recipe, booked, "prepare", job.after, arguments=arguments).submit()
    except BadInput as error:
        warn(f"{error}\nslurm.prepare_options sets that job's options.", stderr=True)
        return None
    tasks = listing(plan.preparation.slow_tasks())
    print(
        f"Submitted job {number}, without GPUs, for {tasks}. Where no such job starts, give --no-prepare.",
        file=sys.stderr,
    )
    return number


def _print_duration(work: Workload) -> None:
    if hours := hours_of(work, (efficiency := efficiency_of(work)).share):
        assumed = ", at an assumed efficiency" if efficiency.is_assumed else ""
        print(f"It should take {duration(hours, work)}{assumed}.", file=sys.stderr)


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
    recipe: Recipe,
    command: str,
    dry_run: bool,
    wait: bool,
    after: str | None,
    order: Generate | None = None,
    prepares: bool = True,
) -> None:
    """Prints the job's number, or with `dry_run` its script, and nothing else on stdout."""
    if order:
        require_order(recipe, order)
    by = order.by if order else "teacher"
    frozen, options, plan = (
        (*_for_verify(recipe), None) if command == "verify" else _checked(recipe, command, bool(after), by)
    )
    job, logs = _Job(frozen, _with_options(frozen, options), command, after, order), RunFolder.of(frozen).logs
    script = job.script  # What it refuses is refused before any job is submitted.
    if not dry_run:
        slurm.require_sbatch()
    is_due = prepares and not dry_run and plan and any(plan.preparation.slow_tasks())
    first = _submit_preparation(job, plan) if plan and is_due else None
    if plan and not first:
        _warn_of_preparation(plan)
    if dry_run:
        print(script, end="")
        return
    try:
        number = dataclasses.replace(job, after=first or after).submit()
    except BadInput:
        if first:
            slurm.cancel(first)
        raise
    if plan and command != "generate":
        _print_duration(plan.workload)
    print(f"Submitted job {number}; its script, recipe and output are in {logs}", file=sys.stderr)
    print(number, flush=True)
    for waited in filter(None, (first, number)) if wait else ():
        _end_as(waited, logs)
