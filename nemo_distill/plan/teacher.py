"""Which of its teachers a job runs, which it reads from caches, and whether the data and the loss suit them."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemo_distill.cache.entries import MAX_VOCABULARY
from nemo_distill.cache.folder import SPLITS, TeacherCache
from nemo_distill.data.corpus import Corpus
from nemo_distill.data.survey import Survey
from nemo_distill.errors import BadInput
from nemo_distill.plan.models import ResolvedModels
from nemo_distill.plan.specs import TeacherSpec, as_one
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.loss import Logits
from nemo_distill.recipe.schema import Parallel


def live_teachers(models: ResolvedModels) -> list[TeacherSpec]:
    """Those that a run needs beside the student, which the layout must suit before any data is read."""
    return [teacher for teacher in models.teachers if not teacher.section.cache]


def is_yet_to_cache(teacher: TeacherSpec) -> bool:
    """Whether it has a cache that `cache` has not begun."""
    return bool(teacher.section.cache and not TeacherCache(Path(teacher.section.cache.path), {}).recorded())


def for_teacher_alone(recipe: Recipe, command: str, by: str = "teacher") -> Recipe:
    """The recipe on one CPU rank, if the command's only work is to ask servers."""
    asked = [one for one in recipe.named_teachers.values() if one.cache or command == "generate"]
    if command not in ("cache", "generate") or by != "teacher" or not (asked and all(one.url for one in asked)):
        return recipe
    train = recipe.train.model_copy(update={"accelerator": "cpu", "layers": "auto"})
    return recipe.model_copy(update={"train": train, "parallel": Parallel(timeout=recipe.parallel.timeout)})


def _without_model(recipe: Recipe, columns: collections.Counter[str]) -> TeacherSpec:
    logits, given = recipe.loss.logits, columns["logprobs_indices"]
    is_sft = recipe.loss.lm.weight and logits == Logits() and recipe.loss.balance == "fixed"
    if not logits.weight or (is_sft and not given) or not columns:  # `plan` may have read no row.
        return TeacherSpec()
    if not given:
        raise BadInput(
            "loss.logits needs a teacher; give teacher.weights or rows with logprobs_indices, or for plain fine-tuning "
            "(SFT) set loss.lm.weight: 1 and leave loss.logits out"
        )
    if given < columns["tokens"]:
        raise BadInput(
            f"{columns['tokens'] - given} rows have no logprobs_indices, and there is no teacher; give them to all"
        )
    if logits.temperature != 1 or logits.divergence != "forward_kl":
        raise BadInput("log-probabilities in rows give forward_kl at temperature 1 alone; remove that from loss.logits")
    return TeacherSpec("rows")


def choose_teacher(recipe: Recipe, models: ResolvedModels, survey: Survey) -> TeacherSpec:
    """For training. Reads no weights, and raises `BadInput` if the rows do not suit the teacher."""
    train, validation = survey.columns, survey.validation_columns
    if recipe.loss.lm.weight and train["unlabelled"]:
        raise BadInput(
            f"{train['unlabelled']} rows have no `label`, which loss.lm needs; label them, or set its weight to 0"
        )
    if train["teacher_tokens"] + validation["teacher_tokens"]:
        if lacking := [one.key for one in live_teachers(models)] if models.teachers else ["teacher"]:
            raise BadInput(
                f"rows have a `context`, which reaches the teacher through a cache; set {lacking[0]}.cache.path"
            )
        if not recipe.data.isolate_documents:
            raise BadInput("a row's `context` would be seen by its neighbours; set data.isolate_documents: true")
    if not models.teachers:
        return _without_model(recipe, train)
    if train["logprobs_indices"]:
        raise BadInput("rows bring logprobs_indices, and the recipe has a teacher too; remove one of the two")
    return as_one(
        [_cached(one, recipe, models, survey.corpus, False) if one.section.cache else one for one in models.teachers]
    )


def _cached(
    live: TeacherSpec, recipe: Recipe, models: ResolvedModels, corpus: Corpus | None, read_weights: bool
) -> TeacherSpec:
    return dataclasses.replace(live, kind="cached", cache=teacher_cache(live, recipe, models, corpus, read_weights))


def choose_for_eval(
    recipe: Recipe, models: ResolvedModels, corpus: Corpus, with_train: Callable[[], Corpus]
) -> TeacherSpec:
    """Weights are preferred to their cache, except where that was shown a context. A cache is preferred to a server."""

    def cached(live: TeacherSpec) -> TeacherSpec:
        spec = _cached(live, recipe, models, with_train(), read_weights=True)
        spec.caches[0].require_whole()
        # A cache holds no answers to score.
        return dataclasses.replace(spec, members=(live.apart(),)) if recipe.eval.score and live.is_live else spec

    def chosen(live: TeacherSpec) -> TeacherSpec:
        if live.section.cache and (corpus.validation.rows_with("teacher_tokens") or not live.is_live):
            return cached(live)
        if live.section.cache and live.is_served:
            with contextlib.suppress(BadInput):  # It was filled for other data.
                return cached(live)
        return live

    if not models.teachers:
        return TeacherSpec("rows" if corpus.validation.rows_with("logprobs_indices") else "none")
    return as_one(list(map(chosen, models.teachers)))


def _identity(teacher: TeacherSpec, read_weights: bool) -> dict[str, Any]:
    arch = teacher.model and teacher.arch.model_dump(mode="json", exclude={"hf_settings", "other"})
    if (weights := teacher.stored) and (read_weights or weights.is_on_hub):
        return {"architecture": arch, "weights": weights.fingerprint()}
    name = teacher.section.url and teacher.section.model
    return {"architecture": arch, "weights": name and f"{name}, served"}


def teacher_cache(
    teacher: TeacherSpec, recipe: Recipe, models: ResolvedModels, corpus: Corpus | None, read_weights: bool
) -> TeacherCache:
    """A teacher's cache, with all that its entries depend on. What is not known here is left out."""
    section, size, entries = teacher.section.cache, models.vocab_size, teacher.section.cache_entries
    assert section
    if size > MAX_VOCABULARY:
        raise BadInput(f"{teacher.key}.cache holds vocabularies of up to {MAX_VOCABULARY} ids, not {size}; remove it")
    if teacher.recorded and not (section.k or teacher.recorded["teacher"]["weights"]):  # Its server chose the default.
        entries = teacher.recorded["settings"]["k"]
    data: dict[str, Any] = recipe.data.model_dump(include={"seq_length", "pack", "isolate_documents", "mask_eod"})
    for name in SPLITS if corpus else ():
        split = getattr(corpus, name)
        data[name] = {"sequences": len(split), "rows": split.statistics["rows"], "content": split.key}
        if teacher.name:  # It holds the targets of its own rows alone.
            data[name]["teacher"] = [teacher.name, *(source.teacher == teacher.name for source in split.sources)]
    settings: dict[str, Any] = {"mode": section.mode, "k": min(entries, size)}
    settings |= {"temperature": recipe.loss.logits.temperature, "teacher": _identity(teacher, read_weights)}
    settings |= {"tokenizer": {"size": size, "numbering": models.tokenizer.numbering}, "data": data}
    return TeacherCache(Path(section.path), settings, teacher.key)
