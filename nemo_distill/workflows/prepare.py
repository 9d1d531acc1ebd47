"""`prepare`: all the work that needs the network, and none that needs a GPU."""

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.models import ResolvedModels, resolve_models
from nemo_distill.plan.plan import row_maker
from nemo_distill.plan.template_date import with_template_date
from nemo_distill.recipe import Recipe
from nemo_distill.report.terminal import Display, console
from nemo_distill.storage import home
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext


def _make_models(recipe: Recipe, models: ResolvedModels, ctx: CommandContext) -> None:
    for model in (models.teacher, models.student):
        if model and model.weights:
            starting.checkpoint_of(model.weights, ctx)
    if not recipe.student.prune:  # What pruning keeps is measured on the run's own ranks.
        starting.student_start(recipe, models, None, ctx)


def prepare(recipe: Recipe) -> None:
    with Display(console()) as display:
        ctx = CommandContext(Launcher(home() / "logs"), display)
        models = resolve_models(recipe, ctx.launcher)
        recipe = with_template_date(recipe, row_maker(recipe, models))
        corpus = prepare_corpus(recipe.data, row_maker(recipe, models), display.tokenising)
        ctx.warn(corpus.warnings)
        ctx.mending(lambda: _make_models(recipe, models, ctx))
    console().print(f"The models and {corpus.train.statistics['tokens']:,} training tokens are ready in {home()}")
