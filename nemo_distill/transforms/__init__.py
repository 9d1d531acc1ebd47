"""Changes to the student's modules that last for the run. One file for each kind."""

from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture
from nemo_distill.transforms.base import StudentTransform
from nemo_distill.transforms.lora import Lora


def build_transforms(recipe: Recipe, arch: Architecture) -> list[StudentTransform]:
    """In the order in which they are applied."""
    return [Lora(recipe.student.lora, arch, recipe.seed)] if recipe.student.lora else []
