"""`check`: all that can be known before a GPU is booked, from configs and a sample of the data."""

import dataclasses
import os
from collections.abc import Iterator

from nemo_distill.data.survey import survey
from nemo_distill.errors import BadInput
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.disks import needs_of, require_space
from nemo_distill.plan.host import least_host_memory
from nemo_distill.plan.placement import is_for_elsewhere
from nemo_distill.plan.plan import Plan, make_plan
from nemo_distill.plan.record import record_of
from nemo_distill.plan.workload import Workload
from nemo_distill.recipe import Recipe
from nemo_distill.report.tables import print_facts, print_table
from nemo_distill.report.terminal import console, warn
from nemo_distill.runs.continuation import require_continuable
from nemo_distill.runs.folder import RunFolder
from nemo_distill.serving.connection import Away
from nemo_distill.storage import home, in_units
from nemo_distill.workflows import facts

_PATIENCE = 5  # seconds


def checked_plan(
    recipe: Recipe, command: str, elsewhere: bool, cache_may_be_missing: bool, by: str = "teacher"
) -> Plan:
    plan = make_plan(recipe, Launcher(home() / "logs"), survey, command, elsewhere, by)
    _require_files(plan, cache_may_be_missing)
    return plan


def _require_files(plan: Plan, cache_may_be_missing: bool) -> None:
    recipe, command = plan.workload.recipe, plan.command
    if plan.models.lacks:
        raise BadInput("\n".join(plan.models.lacks))
    require_space(need for need in needs_of(plan) if cache_may_be_missing or command == "cache" or need.kind != "cache")
    if command == "run":
        require_continuable(RunFolder.of(recipe), plan.recipe, record_of(plan, read_weights=False))
    for cache in plan.teacher.caches:
        must_be_whole = command == "run" and not cache_may_be_missing
        if must_be_whole and plan.survey.corpus:
            cache.require_whole()
        elif must_be_whole or cache.recorded():
            cache.require_current()


def server_warnings(plan: Plan, elsewhere: bool) -> Iterator[str]:
    """Asks each server that the command needs. One that is for a cluster may be out of reach here, or not yet up."""
    for teacher in (one for one in plan.constraints.apart if one.is_served):
        brief = teacher.section.model_copy(update={"timeout": str(min(teacher.section.timeout_seconds, _PATIENCE))})
        if elsewhere and brief.api_key_env and brief.api_key_env not in os.environ:
            yield f"{brief.api_key_env} is not set here, so {teacher.key}.url is checked only when the job starts."
            continue
        try:
            length = plan.server_use.checked(dataclasses.replace(teacher, section=brief)).server_length
        except Away as error:
            if not elsewhere:
                raise BadInput(f"{error}; start the server, or check the address") from None
            yield f"{error}. It is checked again when the job starts."
            continue
        if length and not plan.survey.corpus and length <= plan.recipe.data.seq_length + 1:
            yield f"{teacher.key}.url takes {length:,} tokens with its reply, and a longer row will be refused."


def _facts(plan: Plan) -> facts.Facts:
    yield from facts.of_models(plan)
    yield from facts.of_tokenizers(plan)
    yield "Layout", f"{plan.layout}, {plan.recipe.train.precision}"
    if plan.constraints.trains:
        yield from facts.of_batch(plan)
        yield from facts.of_length(plan)
    yield from facts.of_machine(plan.workload)
    yield from facts.of_time(plan.workload)
    yield from facts.of_memory(plan.workload)
    yield from facts.of_disks(plan, list(needs_of(plan)))


def _sources(plan: Plan) -> Iterator[tuple[str, ...]]:
    about = "" if plan.survey.exact else "about "
    for source, passes in zip(plan.survey.sources, plan.passes, strict=True):
        tokens = f"{about}{source.tokens:,}" if source.tokens else "unknown"
        yield source.name, tokens, f"{about}{float(f'{passes:.3g}'):,g}" if passes else "unknown"


def _host_warnings(work: Workload) -> Iterator[str]:
    """What a GPU's rank takes of the main memory is an allowance, so this machine is not refused for it."""
    there, least = work.machine.node_memory, least_host_memory(work)
    if work.layout.accelerator == "gpu" and there and least > there and not work.recipe.hardware.node_memory:
        yield f"This machine has {in_units(there)} of main memory, and the run is allowed {in_units(least)}."


def check(recipe: Recipe, command: str, gpu_gibibytes: float | None, by: str = "teacher") -> None:
    """The plan is printed before what is missing is refused, so that configs alone give it."""
    if gpu_gibibytes:
        recipe = recipe.model_copy(
            update={"hardware": recipe.hardware.model_copy(update={"gpu_memory": gpu_gibibytes})}
        )
    elsewhere = is_for_elsewhere(recipe)
    plan = make_plan(recipe, Launcher(home() / "logs"), survey, command, elsewhere, by, may_lack=True)
    print_facts(_facts(plan))
    print_table(("Source", "Tokens", "Passes"), _sources(plan))
    for warning in [*plan.warnings, *_host_warnings(plan.workload)]:
        warn(warning)
    assumed = "" if plan.workload.machine.knows_memory else "\nFor other GPUs than 80 GiB ones, set hardware.gpu"
    too_large = [problem + assumed] if (problem := plan.fitting.problem()) else []
    try:
        _require_files(plan, cache_may_be_missing=True)
    except BadInput as error:
        raise BadInput("\n".join([str(error), *too_large])) from None
    for warning in server_warnings(plan, elsewhere):
        warn(warning)
    if too_large:
        raise BadInput(too_large[0])
    console().print("All checks passed.")
