from nemo_distill.cli.arguments import Overrides, RecipeFile
from nemo_distill.recipe import load_recipe


def prepare(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Download, convert and tokenise, so that `run` needs no network."""
    loaded = load_recipe(recipe, overrides or ())
    from nemo_distill.workflows import prepare

    prepare.prepare(loaded)
