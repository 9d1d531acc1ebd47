"""`data`: prepare a recipe's data, and show it."""

from nemo_distill.launch.launcher import Launcher
from nemo_distill.recipe import Recipe
from nemo_distill.report.rows import show_data
from nemo_distill.report.terminal import Display, console
from nemo_distill.storage import home
from nemo_distill.workflows.context import CommandContext


def inspect_data(recipe: Recipe, show: int, as_json: bool) -> None:
    with Display(console(stderr=True)) as display:
        _, models, corpus = CommandContext(Launcher(home() / "logs"), display).prepare_data(recipe)
    show_data(corpus, models.tokenizer, show, as_json)
