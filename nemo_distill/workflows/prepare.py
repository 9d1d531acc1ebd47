"""`prepare`: all the work that needs the network, and none that needs a GPU."""

from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.models import ResolvedModels
from nemo_distill.plan.plan import row_maker
from nemo_distill.plan.questions import choose_questions
from nemo_distill.recipe import Recipe
from nemo_distill.report.terminal import Display, console
from nemo_distill.storage import home
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext


def _make_models(recipe: Recipe, models: ResolvedModels, ctx: CommandContext) -> None:
    for teacher in models.teachers:
        if teacher.pretrained:
            ctx.display.doing(f"Fetching {teacher.pretrained.location}")
            teacher.pretrained.folders()
    for model in (*(teacher.model for teacher in models.teachers if teacher.runs_on_megatron), models.student):
        if model and model.weights:
            starting.checkpoint_of(model.weights, ctx)
    if not recipe.student.prune:  # What pruning keeps is measured on the run's own ranks.
        starting.student_start(recipe, models, None, ctx)


def prepare(recipe: Recipe) -> None:
    with Display(console()) as display:
        ctx = CommandContext(Launcher(home() / "logs"), display)
        recipe, models, corpus = ctx.prepare_data(recipe)
        ctx.warn(corpus.warnings)
        choose_questions(recipe, corpus, row_maker(recipe, models), recipe.shown_samples)
        ctx.mending(lambda: _make_models(recipe, models, ctx))
    console().print(f"The models and {corpus.train.statistics['tokens']:,} training tokens are ready in {home()}")
