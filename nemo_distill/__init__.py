"""Knowledge distillation on NeMo, Megatron-Core and ModelOpt.

Importing this package imports neither torch nor NeMo, and patches nothing.
"""

from nemo_distill.errors import BadInput, DistillError, RunFailed, Stopped
from nemo_distill.recipe import Recipe, load_recipe
from nemo_distill.workflows import distill

__version__ = "0.1.0"
__all__ = ["BadInput", "DistillError", "Recipe", "RunFailed", "Stopped", "distill", "load_recipe"]
