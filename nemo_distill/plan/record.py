"""What a run folder records of a plan, and so what a later start is compared with."""

import dataclasses

from nemo_distill.plan.plan import Plan
from nemo_distill.runs.continuation import has_progress, moved_inputs
from nemo_distill.runs.folder import Record, RunFolder
from nemo_distill.storage import digest


def _inputs(plan: Plan, folder: RunFolder, read_weights: bool) -> dict[str, str]:
    inputs, models = {"tokenizer": plan.models.tokenizer.numbering}, plan.models
    if corpus := plan.survey.corpus:
        inputs |= {"data.train": corpus.train.key, "data.validation": corpus.validation.key}
    if (cache := plan.teacher.cache) and (recorded := cache.recorded()):
        inputs["teacher.cache"] = digest(recorded["settings"])
    moved = moved_inputs(folder, plan.recipe)
    # Once there is a checkpoint, only LoRA loads the student's weights again.
    for key, model, is_loaded in (
        ("teacher.weights", plan.teacher.resident, True),
        ("student.weights", models.student, plan.recipe.student.lora or not has_progress(folder)),
    ):
        if model and model.weights and (key in moved or (is_loaded and read_weights)):
            inputs[key] = model.weights.fingerprint()
    return inputs


def record_of(plan: Plan, read_weights: bool = True) -> Record:
    """Without `read_weights`, only weights whose path has changed are read for their digest."""
    folder, models = RunFolder.of(plan.recipe), plan.models
    student, teacher, steps = models.student.arch, models.teacher.arch if models.teacher else None, plan.steps or 0
    stored = folder.record() if has_progress(folder) else Record(student, teacher, steps, {})
    record = dataclasses.replace(stored, student=student, teacher=teacher, steps=steps, short_steps=plan.short_steps)
    record.inputs = stored.inputs | _inputs(plan, folder, read_weights)
    record.end_tokens = plan.survey.corpus.end_tokens if plan.survey.corpus else None
    return record


def replaced_student(plan: Plan, record: Record) -> list[str]:
    """A warning if the weights that the run began with are now others. The run is right, as it no longer reads them."""
    weights, first = plan.models.student.weights, record.inputs.get("student.weights")
    if not (weights and first and first != weights.fingerprint()):
        return []
    return [
        f"{weights.key}: {weights.location} has changed since this run began, and the run keeps the earlier weights. "
        "To start from the new ones, set another output_dir."
    ]
