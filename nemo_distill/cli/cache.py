from nemo_distill.cli.arguments import Overrides, RecipeFile
from nemo_distill.recipe import load_recipe


def cache(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Run the teacher once, and fill teacher.cache.path."""
    loaded = load_recipe(recipe, overrides or ())
    from nemo_distill.workflows.cache import fill_cache

    fill_cache(loaded)
