"""Knowledge distillation on NeMo, Megatron-Core and ModelOpt.

Importing this package imports neither torch nor NeMo, and patches nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nemo_distill.errors import BadInput, DistillError, RunFailed, Stopped

if TYPE_CHECKING:
    from nemo_distill.recipe import Recipe, load_recipe
    from nemo_distill.workflows import distill

__version__ = "0.1.0"
__all__ = ["BadInput", "DistillError", "Recipe", "RunFailed", "Stopped", "distill", "load_recipe"]

# Imported at their first use, so that the command line is ready for a signal within milliseconds.
_MODULES = {"Recipe": "recipe", "load_recipe": "recipe", "distill": "workflows"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
