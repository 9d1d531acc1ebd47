"""Imports `transformers` for its configs and tokenizers. Without torch that takes a quarter of the time."""

import importlib
import os
import sys
from typing import Any

_torch_is_unwanted = False


def keep_torch_out() -> None:
    """For the command line's own process alone: `transformers` then cannot build models in it."""
    global _torch_is_unwanted
    _torch_is_unwanted = True


def transformers() -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if not _torch_is_unwanted or "transformers" in sys.modules or "USE_TORCH" in os.environ:
        return importlib.import_module("transformers")
    os.environ["USE_TORCH"] = "0"
    try:
        return importlib.import_module("transformers")
    finally:
        del os.environ["USE_TORCH"]  # Ranks inherit the environment.
