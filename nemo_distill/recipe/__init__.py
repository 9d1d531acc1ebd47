"""The recipe: its schema, and how files and overrides become one. Needs no torch."""

from nemo_distill.recipe.loading import load_recipe
from nemo_distill.recipe.schema import Recipe

__all__ = ["Recipe", "load_recipe"]
