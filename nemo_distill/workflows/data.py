"""`data`: prepare a recipe's data, and show it."""

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.models import resolve_models
from nemo_distill.plan.plan import row_maker
from nemo_distill.plan.template_date import with_template_date
from nemo_distill.recipe import Recipe
from nemo_distill.report.rows import show_data
from nemo_distill.report.terminal import Display, console
from nemo_distill.storage import home


def inspect_data(recipe: Recipe, show: int, as_json: bool) -> None:
    with Display(console(stderr=True)) as display:
        models = resolve_models(recipe, Launcher(home() / "logs"), may_lack=True)
        recipe = with_template_date(recipe, row_maker(recipe, models))
        corpus = prepare_corpus(recipe.data, row_maker(recipe, models), display.tokenising)
    show_data(corpus, models.tokenizer, show, as_json)
