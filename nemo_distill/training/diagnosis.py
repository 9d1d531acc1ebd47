"""Why a loss is not finite."""

from nemo_distill.teachers.exchange import of_all_ranks
from nemo_distill.training.runner import ModelRunner


def cause_of_nan(runner: ModelRunner, updates: int) -> str:
    """The likeliest, with its remedy, for a metric of a student of so many updates. Collective."""
    broken = (
        f"The teacher's {name} holds NaN or infinity; give {spec.key}.weights a sound copy."
        for spec, name, tensor in runner.teacher.tensors()
        if not tensor.isfinite().all()
    )
    if cause := next(filter(None, of_all_ranks(next(broken, None))), None):
        return cause
    if updates:
        return "Lower optim.lr, or look at the data."
    models = " and ".join(["student.weights", *(f"{one.key}.weights" for one in runner.job.teacher.live if one.stored)])
    return f"No update had been made yet, so optim.lr is not the cause: look at {models}, and at the data."
