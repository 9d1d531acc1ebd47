"""Layouts by name, as overrides."""

import math

import pytest

from nemo_distill.launch.hardware import gpus

LAYOUTS = {
    "one": {},
    "dp2": {"devices": 2, "bucket_size": 2000},
    "tp2": {"tensor": 2, "sequence": False},
    "tp2-sp": {"tensor": 2},
    "pp2": {"pipeline": 2},
    "pp3": {"pipeline": 3},
    "pp2-interleaved": {"pipeline": 2, "virtual_pipeline": 2},
    "cp2": {"context": 2},
    "ep2": {"expert": 2},
    "tp2-ep2": {"tensor": 2, "expert": 2},
    "tp2-pp2": {"tensor": 2, "pipeline": 2},
    "dp2-pp2-interleaved": {"devices": 4, "pipeline": 2, "virtual_pipeline": 2, "bucket_size": 2000},
    "tp2-pp2-cp2": {"tensor": 2, "pipeline": 2, "context": 2},
}


def parallel(name, accelerator="cpu"):
    """The recipe's `parallel` section. Skips a test whose layout needs more GPUs than there are."""
    layout = LAYOUTS[name]
    ranks = layout.get("devices") or math.prod(
        layout.get(key, 1) for key in ("tensor", "pipeline", "context", "expert")
    )
    if accelerator == "gpu" and ranks > gpus().count:
        pytest.skip(f"needs {ranks} GPUs")
    return layout | {"devices": ranks}
