from nemo_distill.cli.arguments import Overrides, RecipeFile
from nemo_distill.workflows import distill


def run(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Prepare, train, validate and export. Run again, it resumes."""
    distill(recipe, overrides or ())
