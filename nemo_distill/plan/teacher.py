"""Which kind of teacher a recipe has, and whether the data and the loss suit it. Only this file chooses the kind."""

import collections
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemo_distill.cache.entries import MAX_VOCABULARY
from nemo_distill.cache.folder import SPLITS, TeacherCache
from nemo_distill.data.corpus import Corpus
from nemo_distill.data.survey import Survey
from nemo_distill.errors import BadInput
from nemo_distill.plan.models import ModelCheckpoint, ModelSpec, ResolvedModels
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.loss import Logits


@dataclasses.dataclass(frozen=True)
class TeacherSpec:
    """What the launcher knows of a teacher. Other code asks what it holds, and never for its kind."""

    kind: str = "none"
    """Its entry in `teachers.TEACHERS`."""
    resident: ModelSpec | None = None
    """The model that the ranks hold in memory, in the student's layout."""
    checkpoint: ModelCheckpoint | None = None
    """That model's weights, once they are converted."""
    cache: TeacherCache | None = None

    @property
    def has_logits(self) -> bool:
        return self.kind != "none"


def resident_teacher(recipe: Recipe, models: ResolvedModels) -> ModelSpec | None:
    """A run's `TeacherSpec.resident`, which the layout must suit before any data is read."""
    return None if recipe.teacher and recipe.teacher.cache else models.teacher


def _without_model(recipe: Recipe, columns: collections.Counter[str]) -> TeacherSpec:
    logits, given = recipe.loss.logits, columns["logprobs_indices"]
    is_sft = recipe.loss.lm.weight and logits == Logits() and recipe.loss.balance == "fixed"
    if not logits.weight or (is_sft and not given):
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
    cache, train, validation = recipe.teacher and recipe.teacher.cache, survey.columns, survey.validation_columns
    if recipe.loss.lm.weight and train["unlabelled"]:
        raise BadInput(
            f"{train['unlabelled']} rows have no `label`, which loss.lm needs; label them, or set its weight to 0"
        )
    if train["teacher_tokens"] + validation["teacher_tokens"]:
        if not cache:
            raise BadInput("rows have a `context`, which reaches the teacher through a cache; set teacher.cache.path")
        if not recipe.data.isolate_documents:
            raise BadInput("a row's `context` would be seen by its neighbours; set data.isolate_documents: true")
    if not recipe.teacher:
        return _without_model(recipe, train)
    if train["logprobs_indices"]:
        raise BadInput("rows bring logprobs_indices, and the recipe has a teacher too; remove one of the two")
    if cache:
        return TeacherSpec("cached", cache=teacher_cache(recipe, models, survey.corpus, read_weights=False))
    return TeacherSpec("colocated", models.teacher)


def choose_for_eval(
    recipe: Recipe, models: ResolvedModels, corpus: Corpus, with_train: Callable[[], Corpus]
) -> TeacherSpec:
    """The live teacher is preferred to its cache, except where it was shown a context."""
    if not (recipe.teacher and models.teacher):
        return TeacherSpec("rows" if corpus.validation.rows_with("logprobs_indices") else "none")
    if recipe.teacher.cache and (corpus.validation.rows_with("teacher_tokens") or not models.teacher.weights):
        (cache := teacher_cache(recipe, models, with_train(), read_weights=True)).require_whole()
        answers = recipe.eval.score and models.teacher.weights  # A cache holds no answers to score.
        return TeacherSpec("cached", models.teacher if answers else None, cache=cache)
    return TeacherSpec("colocated", models.teacher)


def teacher_cache(recipe: Recipe, models: ResolvedModels, corpus: Corpus | None, read_weights: bool) -> TeacherCache:
    """The recipe's cache, with all that its entries depend on. What is not known here is left out."""
    assert recipe.teacher and recipe.teacher.cache and models.teacher
    section, weights, size = recipe.teacher.cache, models.teacher.weights, models.vocab_size
    if size > MAX_VOCABULARY:
        raise BadInput(f"teacher.cache holds vocabularies of up to {MAX_VOCABULARY} ids, not {size}; remove it")
    teacher: dict[str, Any] = {
        "architecture": models.teacher.arch.model_dump(mode="json", exclude={"hf_settings", "other"})
    }
    teacher["weights"] = weights.fingerprint() if weights and (read_weights or weights.is_on_hub) else None
    data: dict[str, Any] = recipe.data.model_dump(include={"seq_length", "pack", "isolate_documents", "mask_eod"})
    for name in SPLITS if corpus else ():
        split = getattr(corpus, name)
        data[name] = {"sequences": len(split), "rows": split.statistics["rows"], "content": split.key}
    settings: dict[str, Any] = {"mode": section.mode, "k": min(section.entries, size)}
    settings["temperature"] = recipe.loss.logits.temperature
    settings |= {"teacher": teacher, "tokenizer": {"size": size, "numbering": models.tokenizer.numbering}, "data": data}
    return TeacherCache(Path(section.path), settings)
