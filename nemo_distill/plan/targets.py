"""Where the teacher's term gets its targets, and whether the data and the loss suit that."""

import collections
from pathlib import Path
from typing import Any

from nemo_distill.cache.entries import MAX_VOCABULARY
from nemo_distill.cache.folder import SPLITS, TeacherCache
from nemo_distill.data.corpus import Corpus
from nemo_distill.errors import BadInput
from nemo_distill.plan.cast import Cast
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.loss import Logits

Columns = collections.Counter[str]


def _without_teacher(recipe: Recipe, columns: Columns) -> str:
    logits, given = recipe.loss.logits, columns["logprobs_indices"]
    if not logits.weight:
        return "labels"
    if not given:
        if recipe.loss.lm.weight and logits == Logits() and recipe.loss.balance == "fixed":
            return "labels"
        raise BadInput(
            "loss.logits needs a teacher; give teacher.weights or rows with logprobs_indices, or for plain fine-tuning "
            "set loss.lm.weight: 1 and leave loss.logits out"
        )
    if given < columns["tokens"]:
        raise BadInput(
            f"{columns['tokens'] - given} rows have no logprobs_indices, and there is no teacher; give them to all"
        )
    if logits.temperature != 1 or logits.divergence != "forward_kl":
        raise BadInput("log-probabilities in rows give forward_kl at temperature 1 alone; remove that from loss.logits")
    return "rows"


def targets_from(recipe: Recipe, train: Columns, validation: Columns) -> str:
    cache = recipe.teacher and recipe.teacher.cache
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
        return _without_teacher(recipe, train)
    if train["logprobs_indices"]:
        raise BadInput("rows bring logprobs_indices, and the recipe has a teacher too; remove one of the two")
    return cache.mode if cache else "teacher"


def teacher_cache(recipe: Recipe, cast: Cast, corpus: Corpus | None, read_weights: bool) -> TeacherCache:
    """The recipe's cache, with all that its entries depend on. What is not known here is left out."""
    assert recipe.teacher and recipe.teacher.cache and cast.teacher
    section, weights, size = recipe.teacher.cache, cast.teacher.weights, cast.tokenizer.size
    if size > MAX_VOCABULARY:
        raise BadInput(f"teacher.cache holds vocabularies of up to {MAX_VOCABULARY} ids, not {size}; remove it")
    teacher: dict[str, Any] = {
        "architecture": cast.teacher.shape.model_dump(mode="json", exclude={"hf_settings", "other"})
    }
    teacher["weights"] = weights.fingerprint() if weights and (read_weights or weights.is_on_hub) else None
    data: dict[str, Any] = recipe.data.model_dump(include={"seq_length", "pack", "isolate_documents", "mask_eod"})
    for name in SPLITS if corpus else ():
        split = getattr(corpus, name)
        data[name] = {"sequences": len(split), "rows": split.statistics["rows"], "content": split.key}
    settings = {"mode": section.mode, "k": min(section.entries, size), "temperature": recipe.loss.logits.temperature}
    settings |= {"teacher": teacher, "tokenizer": {"size": size, "numbering": cast.tokenizer.numbering}, "data": data}
    return TeacherCache(Path(section.path), settings)
