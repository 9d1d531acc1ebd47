"""The learning rate of each step."""

import math

from nemo_distill.recipe.schema import Optim


def learning_rate(optim: Optim, step: int, steps: int) -> float:
    """The rate of update `step`, counted from 1: `lr` at the end of the warm-up, and `min_lr` at the last step."""
    warmup, lowest = optim.warmup_steps or 0, optim.min_lr or 0.0
    if step <= warmup:
        return optim.lr * step / warmup
    peak = max(warmup, 1)
    done = (step - peak) / max(steps - peak, 1)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[optim.schedule]
    return lowest + (optim.lr - lowest) * left
