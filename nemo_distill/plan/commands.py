"""The `Workload` of `run`, `cache` and `generate`: which models each one runs, and on how much."""

import dataclasses

from nemo_distill.data.survey import Survey
from nemo_distill.errors import BadInput
from nemo_distill.hf.config import hf_config
from nemo_distill.launch.tasks import Task
from nemo_distill.plan.constraints import LayoutConstraints
from nemo_distill.plan.machine import Machine
from nemo_distill.plan.memory import Decoded
from nemo_distill.plan.models import ResolvedModels
from nemo_distill.plan.placement import wanted_layout
from nemo_distill.plan.preparation import Preparation
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.plan.teacher import is_yet_to_cache, live_teachers
from nemo_distill.plan.workload import Amount, Workload
from nemo_distill.recipe import Recipe
from nemo_distill.runs.continuation import has_progress
from nemo_distill.runs.folder import RunFolder


def _constraints(recipe: Recipe, models: ResolvedModels, command: str, by: str) -> LayoutConstraints:
    if command == "generate" and by == "student":
        return LayoutConstraints({by: models.student.arch}, recipe, trains=False)
    if command == "generate":
        return LayoutConstraints.of({}, models.teachers, recipe, trains=False)
    if command == "cache":
        if not (cached := [teacher for teacher in models.teachers if teacher.section.cache]):
            key = models.teachers[0].key if models.teachers else "teacher"
            raise BadInput(f"{key}.cache.path is required by `cache`; set it to a new folder")
        return LayoutConstraints.of({}, cached, recipe, trains=False)
    if recipe.export.hf:
        hf_config(models.student.arch, recipe.task)
    return LayoutConstraints.of({"student": models.student.arch}, live_teachers(models), recipe)


def teachers_of(models: ResolvedModels, constraints: LayoutConstraints) -> list[TeacherSpec]:
    """Those that the command runs, or reads the caches of."""
    names = {teacher.name for teacher in constraints.apart} | ({""} if "teacher" in constraints.models else set())
    return [teacher for teacher in models.teachers if constraints.trains or teacher.name in names]


def _decoded(recipe: Recipe, survey: Survey, command: str, by: str) -> dict[str, Decoded]:
    judged = recipe.eval.rows if recipe.eval.score else recipe.shown_samples
    own = max(recipe.train.global_batch_size, recipe.eval.rows) if recipe.train.on_policy else 0
    counts = {"student": max(own, judged), "teacher": judged} if command == "run" else {}
    counts |= {by: (survey.sequences or 2**31) * recipe.sampling.samples} if command == "generate" else {}
    longest = (survey.corpus and survey.corpus.longest_prompt) or recipe.data.seq_length
    longest = longest if survey.columns["teacher_prompt"] else min(longest, recipe.data.seq_length)
    return {owner: Decoded(count, longest + recipe.sampling.max_new_tokens) for owner, count in counts.items() if count}


def bare_workload(
    recipe: Recipe, models: ResolvedModels, command: str, by: str, task: Task | None, elsewhere: bool
) -> tuple[Workload, bool]:
    """As far as it is known before the data is looked at, and whether its devices are just the least that it needs."""
    constraints = _constraints(recipe, models, command, by)
    layout, resize = wanted_layout(constraints, task, elsewhere)
    prune, trains = recipe.student.prune, constraints.trains
    measures = trains and prune and prune.measures and not has_progress(RunFolder.of(recipe))
    return Workload(
        *(constraints, layout, Machine.of(recipe, layout.accelerator, elsewhere), command),
        decoded=_decoded(recipe, Survey.unknown(), command, by),
        uncut=models.student.source_arch if measures else None,
        amount=Amount(recipe.train.steps),
        shapes=tuple(
            sorted((one.arch for one in models.student.candidates if trains), key=lambda arch: -arch.parameters)
        ),
        to_cache=tuple(one for one in models.teachers if trains and one.is_live and is_yet_to_cache(one)),
    ), resize


def _preparation(recipe: Recipe, models: ResolvedModels, work: Workload, survey: Survey) -> Preparation:
    """Once there is a checkpoint, only LoRA loads the student's weights again."""
    trains, teachers = work.constraints.trains, teachers_of(models, work.constraints)
    loaded = [one for one in teachers if not (trains and one.section.cache) or is_yet_to_cache(one)]
    starts = "student" in work.constraints.models and (recipe.student.lora or not has_progress(RunFolder.of(recipe)))
    return Preparation.of(recipe, loaded, models.student if starts else None, survey)


def _amount(recipe: Recipe, survey: Survey, steps: int | None) -> Amount:
    tokens = survey.sequence_tokens
    tokens = tokens and min(tokens + recipe.train.on_policy * recipe.sampling.max_new_tokens, recipe.data.seq_length)
    return Amount(steps, survey.sequences, tokens, survey.validation_sequences)


def with_data(
    work: Workload, models: ResolvedModels, survey: Survey, steps: int | None, by: str
) -> tuple[Workload, Preparation]:
    """A `bare_workload` once the data has been looked at, and what is left to prepare for it."""
    recipe = work.recipe
    preparation = _preparation(recipe, models, work, survey)
    uncut = work.uncut if preparation.start_needs_ranks else None
    decoded, amount = _decoded(recipe, survey, work.command, by), _amount(recipe, survey, steps)
    return dataclasses.replace(work, uncut=uncut, decoded=decoded, amount=amount), preparation
