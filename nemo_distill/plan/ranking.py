"""The best ways to run a recipe on a number of ranks, with a teacher cache among them where that pays."""

import dataclasses
import itertools

from nemo_distill.cache.entries import MAX_VOCABULARY
from nemo_distill.errors import BadInput
from nemo_distill.launch.hardware import gpus
from nemo_distill.plan.choices import GPUS_A_NODE, Choice, Chooser, by_cost
from nemo_distill.plan.duration import in_words
from nemo_distill.plan.plan import Plan
from nemo_distill.plan.speed import StepTime
from nemo_distill.recipe.contradictions import contradictions
from nemo_distill.recipe.teacher import Cache
from nemo_distill.runs.continuation import has_progress
from nemo_distill.runs.folder import RunFolder
from nemo_distill.specs.layout import Layout

_SHOWN = 10
_WORTH_A_CACHE = 0.9  # of the time with a live teacher. A cache changes the loss, so it must clearly gain.


def size_for(plan: Plan, ranks: int | None) -> Layout:
    """The nodes and devices to plan for. A recipe for several nodes tells how many GPUs each has."""
    given, layout = plan.workload.recipe.parallel, plan.layout
    if not ranks:
        usual = (gpus().count or GPUS_A_NODE) if layout.accelerator == "gpu" else layout.devices
        return Layout(layout.accelerator, given.nodes, given.devices or usual)
    each = (given.nodes > 1 and given.devices) or GPUS_A_NODE
    if ranks > each and ranks % each:
        raise BadInput(f"--gpus {ranks} does not fill nodes of {each}; give a multiple of that")
    return Layout(layout.accelerator, max(ranks // each, 1), min(ranks, each))


def _other_way(plan: Plan, chooser: Chooser) -> Chooser | None:
    """With a cache if the recipe has a live teacher, and the other way round, where the run allows either."""
    recipe, teacher = plan.workload.recipe, plan.models.teachers[0] if plan.recipe.teacher else None
    has_context = plan.survey.columns["teacher_tokens"] + plan.survey.validation_columns["teacher_tokens"]
    if not (teacher and teacher.stored) or has_context or has_progress(RunFolder.of(recipe)):
        return None
    cache = None if teacher.section.cache else Cache.model_construct(path=f"{recipe.output_dir}-cache")
    changed = recipe.model_copy(update={"teacher": teacher.section.model_copy(update={"cache": cache})})
    is_possible = plan.models.vocab_size <= MAX_VOCABULARY and not next(contradictions(changed), None)
    return chooser.with_cache(cache) if is_possible else None


def _cache_verdict(plan: Plan, live: Choice, cached: Choice, efficiency: float) -> tuple[bool, str]:
    """Whether a cache pays, and why, from the best choice of each kind."""
    if live.hours and cached.hours:
        pays = cached.hours < _WORTH_A_CACHE * live.hours
        passes = (plan.steps or 0) * plan.recipe.train.global_batch_size / (plan.survey.sequences or 1)
        when = f" at {passes:.3g} passes over the data" if plan.survey.sequences else ""
        both = f"{in_words(cached.hours)}{' with its filling' if cached.work.filling else ''}"
        return pays, f"{'pays' if pays else 'does not pay'}{when}: {both}, against {in_words(live.hours)}"
    works = (live.work, cached.work, cached.work.filling)
    together, alone, filling = (StepTime(one, efficiency).seconds().total if one else 0.0 for one in works)
    if (saved := _WORTH_A_CACHE * together - alone) <= 0:
        return False, "does not pay at any number of passes over the data"
    if not filling:
        return True, "pays, as it is filled"
    return False, f"would pay from {filling / saved:.2g} passes over the data, whose size is unknown"


def ranking(plan: Plan, size: Layout) -> tuple[list[Choice], str]:
    """The best choices, and what there is to say of a cache. Raises `BadInput` if none fits."""
    chooser, verdict, has_cache = plan.fitting.chooser, "", bool(plan.teacher.caches)
    found = list(itertools.islice(chooser.ranked(size), _SHOWN))
    other = _other_way(plan, chooser)
    others = list(itertools.islice(other.ranked(size), _SHOWN)) if other else []
    live, cached = (others, found) if has_cache else (found, others)
    if live and cached:
        pays, verdict = _cache_verdict(plan, live[0], cached[0], chooser.efficiency)
        found += others if (pays or has_cache) and live[0].hours and cached[0].hours else []
    elif other:
        found, verdict = live + cached, "is needed, as the teacher does not fit beside the student" if cached else ""
    if not found:
        remedy = dataclasses.replace(plan.fitting, work=dataclasses.replace(plan.workload, layout=size)).remedy()
        raise BadInput(f"no layout of {size.where} both fits and suits the models and the batch; {remedy}")
    return by_cost(found)[:_SHOWN], verdict
