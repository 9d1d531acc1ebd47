"""Where a step's targets come from. One file for each kind; `plan/teacher.py` decides which kind a recipe has."""

from nemo_distill.plan.job import Job
from nemo_distill.teachers.base import Teacher
from nemo_distill.teachers.cached import Cached
from nemo_distill.teachers.colocated import Colocated
from nemo_distill.teachers.rows import FromRows

TEACHERS: dict[str, type[Teacher]] = {"none": Teacher, "colocated": Colocated, "cached": Cached, "rows": FromRows}


def build_teacher(job: Job, split: str) -> Teacher:
    return TEACHERS[job.teacher.kind](job, split)
