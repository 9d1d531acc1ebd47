"""`prepare`: all the work that needs the network, and none that needs a GPU."""

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.survey import survey
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.disks import preparation_needs, require_space
from nemo_distill.plan.generation import for_generate
from nemo_distill.plan.models import ResolvedModels, resolve_models
from nemo_distill.plan.plan import row_maker
from nemo_distill.plan.preparation import Preparation
from nemo_distill.plan.questions import choose_questions
from nemo_distill.plan.specs import ModelSpec, TeacherSpec
from nemo_distill.plan.template_date import with_template_date
from nemo_distill.recipe import Recipe
from nemo_distill.report.terminal import Display, console
from nemo_distill.specs.selection import select
from nemo_distill.storage import home
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext


def _loaded(models: ResolvedModels, command: str | None, by: str) -> tuple[list[TeacherSpec], ModelSpec | None]:
    if command == "generate":
        return ([], models.student) if by == "student" else (models.teachers, None)
    teachers = [one for one in models.teachers if not command or bool(one.section.cache) == (command == "cache")]
    return teachers, None if command == "cache" else models.student


def _make_models(recipe: Recipe, teachers: list[TeacherSpec], student: ModelSpec | None, ctx: CommandContext) -> None:
    for teacher in teachers:
        if teacher.pretrained:
            ctx.display.doing(f"Fetching {teacher.pretrained.location}")
            teacher.pretrained.folders()
    for model in (*(teacher.model for teacher in teachers if teacher.runs_on_megatron), student):
        if model and model.weights:
            starting.for_ranks(model.weights, ctx)
    for stored in filter(None, (*(teacher.stored for teacher in teachers), student.weights if student else None)):
        if not stored.is_on_hub:
            ctx.display.doing(f"Taking the digest of {stored.location}")
            stored.fingerprint()
    prune = recipe.student.prune
    if student and not (prune and prune.measures):  # Measuring is done on the run's own ranks.
        kept = select(student.source_arch, prune, None) if prune and student.source_arch else None
        starting.student_start(recipe, student, kept, ctx)


def prepare(recipe: Recipe, command: str | None = None, by: str = "teacher") -> None:
    """For one command, or by default for `run`, `cache` and `eval`."""
    recipe = for_generate(recipe, by) if command == "generate" else recipe
    with Display(console()) as display:
        ctx = CommandContext(Launcher(home() / "logs"), display)
        models = resolve_models(recipe, ctx.launcher)
        recipe = with_template_date(recipe, row_maker(recipe, models))
        maker, loaded = row_maker(recipe, models, command or "run"), _loaded(models, command, by)
        left = Preparation.of(recipe, *loaded, survey(recipe.data, maker, in_haste=True))
        if left.start_needs_ranks:
            left.start = 0
        require_space(preparation_needs(left))
        ctx.warn((corpus := prepare_corpus(recipe.data, maker, display.tokenising)).warnings)
        if command in (None, "run"):
            choose_questions(recipe, corpus, maker, recipe.shown_samples)
        ctx.mending(lambda: _make_models(recipe, *loaded, ctx))
    console().print(f"The models and {corpus.train.statistics['tokens']:,} training tokens are ready in {home()}")
