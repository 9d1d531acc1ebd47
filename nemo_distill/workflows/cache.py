"""`cache`: run the teacher alone, and store what the student will need of it."""

from nemo_distill.cache.folder import SPLITS, TeacherCache
from nemo_distill.data.tokenizer import has_tokenizer
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher, run_as_leader
from nemo_distill.launch.server import server_for
from nemo_distill.launch.tasks import deadline
from nemo_distill.manifest import write_folder
from nemo_distill.plan.placement import accelerator_for
from nemo_distill.plan.plan import Plan
from nemo_distill.recipe import Recipe
from nemo_distill.report.terminal import Display, console
from nemo_distill.shared import is_whole
from nemo_distill.storage import home, in_units, locked
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext


def fill(plan: Plan, ctx: CommandContext, until: float) -> None:
    cache = plan.cache_of_weights()
    with locked(cache.path / ".lock", f"another process is filling {cache.path}; wait for it"):
        ctx.mending(lambda: _fill(plan, cache, ctx, until))


def _fill(plan: Plan, cache: TeacherCache, ctx: CommandContext, until: float) -> None:
    teacher = plan.models.teacher
    assert teacher and teacher.weights
    described = {"weights": teacher.weights.location, "architecture": teacher.arch.model_dump(mode="json")}
    cache.start({"teacher": described, "template_date": plan.recipe.data.template_date})
    if not is_whole(cache.path / "tokenizer", trusts_unsealed=has_tokenizer(cache.path / "tokenizer")):
        write_folder(cache.path / "tokenizer", plan.models.tokenizer.pretrained.save_pretrained, cache.path)
    if any(map(cache.missing, SPLITS)):
        job = plan.job_for(starting.loaded(teacher, ctx))
        ctx.launcher.logs = cache.path / "logs"
        ctx.on_ranks(Entrypoint.FILL_CACHE, job, cache, until, can_stop=True)
    size = cache.size
    targets = sum(getattr(plan.corpus, split).statistics["target_tokens"] for split in SPLITS)
    ctx.display.say(
        f"The cache in {cache.path} is whole: {targets:,} target tokens in {in_units(size)}, "
        f"{size / targets:.1f} bytes each"
    )


def fill_cache(recipe: Recipe) -> None:
    until = deadline(recipe.train.time_limit)
    server_for(accelerator_for(recipe))

    def work(launcher: Launcher) -> None:
        with Display(console()) as display:
            ctx = CommandContext(launcher, display)
            plan = ctx.plan(recipe, "cache")
            ctx.require_resources(plan)
            ctx.warn(plan.warnings)
            fill(plan, ctx, until)

    run_as_leader(work, home() / "logs", recipe.parallel.timeout_seconds)
