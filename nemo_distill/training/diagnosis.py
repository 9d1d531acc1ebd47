"""Why a loss is not finite."""

from typing import Any

import torch

from nemo_distill.models.weights import PREFIX, sharded_tensors
from nemo_distill.training.runner import ModelRunner


def _broken_tensor(chunks: list[Any]) -> str | None:
    """The name of one that holds NaN or infinity on any rank."""
    own = [entry.key for entry in sharded_tensors(chunks).values() if not entry.data.isfinite().all()]
    everyone: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, own[:1])
    return next((names[0].removeprefix(PREFIX) for names in everyone if names), None)


def cause_of_nan(runner: ModelRunner, updates: int) -> str:
    """The likeliest, with its remedy, for a metric of a student of so many updates. Collective."""
    job = runner.job
    if job.teacher.checkpoint and (name := _broken_tensor([chunk.teacher_model for chunk in runner.strategy.chunks])):
        return f"The teacher's {name} holds NaN or infinity; give teacher.weights a sound copy."
    if updates:
        return "Lower optim.lr, or look at the data."
    models = "student.weights and teacher.weights" if job.teacher.checkpoint else "student.weights"
    return f"No update had been made yet, so optim.lr is not the cause: look at {models}, and at the data."
