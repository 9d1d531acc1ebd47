"""What the ranks do: all trainings in one life, since on a GPU each start imports the stack again."""

import dataclasses
import math

from nemo_distill.launch import rank_io
from nemo_distill.launch.messages import Progress
from nemo_distill.plan.job import Job
from nemo_distill.training.train import train
from nemo_distill.verify.twins import TRAINING


def train_each(jobs: list[Job]) -> None:
    """A job's last step is made by a new trainer, from the checkpoint of the one before."""
    for number, job in enumerate(jobs):
        rank_io.report(Progress(TRAINING, number, len(jobs)))
        steps = job.recipe.train.steps or 1
        train(job, 0, max(steps - 1, 1), math.inf)
        if steps > 1:
            start = job.student.checkpoint if job.recipe.student.lora else None
            resumed = dataclasses.replace(job, student=dataclasses.replace(job.student, checkpoint=start))
            train(resumed, steps - 1, steps, math.inf)
