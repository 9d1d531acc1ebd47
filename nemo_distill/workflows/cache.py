"""`cache`: run the teacher alone, and store what the student will need of it."""

import dataclasses
import functools
from pathlib import Path

from nemo_distill.cache.folder import SPLITS
from nemo_distill.data.tokenizer import has_tokenizer
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher, run_as_leader
from nemo_distill.launch.server import server_for
from nemo_distill.launch.tasks import deadline
from nemo_distill.manifest import write_folder
from nemo_distill.plan.placement import accelerator_for
from nemo_distill.plan.plan import Plan
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.plan.teacher import for_teacher_alone
from nemo_distill.recipe import Recipe
from nemo_distill.report.terminal import Display, console
from nemo_distill.shared import is_whole
from nemo_distill.storage import home, in_units, locked
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext


def fill(plan: Plan, ctx: CommandContext, until: float) -> None:
    """The cache of each teacher that has one, in turn."""
    for teacher in plan.models.teachers:
        if teacher.section.cache:
            path = Path(teacher.section.cache.path)
            with locked(path / ".lock", f"another process is filling {path}; wait for it"):
                ctx.mending(functools.partial(_fill, plan, teacher, ctx, until))


def _fill(plan: Plan, teacher: TeacherSpec, ctx: CommandContext, until: float) -> None:
    cache = plan.cache_of_weights(teacher)
    if teacher.is_served:
        teacher = dataclasses.replace(
            teacher, section=teacher.section.model_copy(update={"top_k": cache.settings["k"]})
        )
        if not cache.recorded() or cache.damaged() or any(map(cache.missing, SPLITS)):
            teacher = starting.ready(teacher, plan.server_use, ctx)
            cache = plan.cache_of_weights(teacher)  # now with the name of the server's model
    described = {"weights": teacher.stored and teacher.stored.location, "vocab_size": teacher.vocab_size}
    arch = teacher.model and teacher.arch.model_dump(mode="json")
    cache.start({"teacher": described | {"architecture": arch}, "template_date": plan.recipe.data.template_date})
    if not is_whole(cache.path / "tokenizer", trusts_unsealed=has_tokenizer(cache.path / "tokenizer")):
        write_folder(cache.path / "tokenizer", plan.models.tokenizer.pretrained.save_pretrained, cache.path)
    if any(map(cache.missing, SPLITS)):
        job = plan.job_of_teachers(
            [teacher if teacher.is_served else starting.ready(teacher, plan.server_use, ctx)], routed=False
        )
        ctx.launcher.logs = cache.path / "logs"
        ctx.on_ranks(Entrypoint.FILL_CACHE, job, cache, until, can_stop=True)
    size, targets = cache.size, cache.targets
    ctx.display.say(
        f"The cache in {cache.path} is whole: {targets:,} target tokens in {in_units(size)}, "
        f"{size / max(targets, 1):.1f} bytes each"
    )


def fill_cache(recipe: Recipe) -> None:
    until, recipe = deadline(recipe.train.time_limit), for_teacher_alone(recipe, "cache")
    server_for(accelerator_for(recipe))

    def work(launcher: Launcher) -> None:
        with Display(console()) as display:
            ctx = CommandContext(launcher, display)
            plan = ctx.plan(recipe, "cache")
            ctx.require_resources(plan)
            ctx.warn(plan.warnings)
            fill(plan, ctx, until)

    run_as_leader(work, home() / "logs", recipe.parallel.timeout_seconds)
