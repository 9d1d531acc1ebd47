"""Where a step's targets come from. One file for each kind; `plan/finding.py` decides which kind a recipe has."""

from collections.abc import Callable

from nemo_distill.plan.job import Job
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.teachers.base import Teacher
from nemo_distill.teachers.cached import Cached
from nemo_distill.teachers.colocated import Colocated
from nemo_distill.teachers.pretrained import FromTransformers
from nemo_distill.teachers.regrouped import Regrouped
from nemo_distill.teachers.routed import Routed
from nemo_distill.teachers.rows import FromRows
from nemo_distill.teachers.served import Served

TEACHERS: dict[str, type[Teacher]] = {
    "none": Teacher,
    "colocated": Colocated,
    "regrouped": Regrouped,
    "transformers": FromTransformers,
    "served": Served,
    "cached": Cached,
    "rows": FromRows,
    "routed": Routed,
}


def build_teacher(job: Job, spec: TeacherSpec, is_out_of_time: Callable[[], bool]) -> Teacher:
    members = [build_teacher(job, member, is_out_of_time) for member in spec.members]
    return TEACHERS[spec.kind](job, spec, members, is_out_of_time)
