"""`prepare`: all the work that needs the network, and none that needs a GPU."""

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.cast import Cast, find_cast
from nemo_distill.plan.plan import row_maker
from nemo_distill.plan.template_date import with_template_date
from nemo_distill.recipe import Recipe
from nemo_distill.report.terminal import Display, console
from nemo_distill.storage import home
from nemo_distill.workflows import starting
from nemo_distill.workflows.workshop import Workshop


def _make_models(recipe: Recipe, cast: Cast, shop: Workshop) -> None:
    for member in (cast.teacher, cast.student):
        if member and member.weights:
            starting.checkpoint_of(member.weights, shop)
    if not recipe.student.prune:  # What pruning keeps is measured on the run's own ranks.
        starting.student_start(recipe, cast, None, shop)


def prepare(recipe: Recipe) -> None:
    with Display(console()) as display:
        shop = Workshop(Launcher(home() / "logs"), display)
        cast = find_cast(recipe, shop.launcher)
        recipe = with_template_date(recipe, row_maker(recipe, cast))
        corpus = prepare_corpus(recipe.data, row_maker(recipe, cast), display.tokenising)
        shop.warn(corpus.warnings)
        shop.mending(lambda: _make_models(recipe, cast, shop))
    console().print(f"The models and {corpus.train.statistics['tokens']:,} training tokens are ready in {home()}")
