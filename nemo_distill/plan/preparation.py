"""What `prepare` has yet to do for a recipe, found without doing any of it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from nemo_distill.data.survey import Survey
from nemo_distill.hf.folder import stored_size, weight_files
from nemo_distill.hub import HUB, has_weights, local_folder
from nemo_distill.plan import shared_models
from nemo_distill.plan.specs import ModelSpec, TeacherSpec
from nemo_distill.plan.weights import Weights
from nemo_distill.recipe import Recipe
from nemo_distill.runs.continuation import has_progress
from nemo_distill.runs.folder import RunFolder
from nemo_distill.shared import is_whole
from nemo_distill.specs.selection import select
from nemo_distill.storage import in_units, undigested

_QUICK = 1 << 30  # bytes that are read or written within seconds


@dataclasses.dataclass
class Preparation:
    """Sizes are in bytes."""

    downloads: dict[str, int] = dataclasses.field(default_factory=dict)
    """By `hf://` name."""
    unread: dict[Path, int] = dataclasses.field(default_factory=dict)
    """Files of weights that are to be read for their digest."""
    start: int = 0
    """The random or cut model that the student starts from."""
    start_needs_ranks: bool = False
    """What it keeps must be measured first, so `prepare` cannot make it."""
    is_tokenised: bool = True
    tokens: int = 0
    """What tokenising will write, as far as that is known."""

    @classmethod
    def of(
        cls, recipe: Recipe, teachers: list[TeacherSpec], student: ModelSpec | None, survey: Survey | None = None
    ) -> "Preparation":
        """For the models that will be loaded."""
        found = cls(is_tokenised=survey.exact, tokens=survey.bytes_to_store) if survey else cls()
        for teacher in teachers:
            if teacher.pretrained:
                found._add(teacher.pretrained.model, teacher.key, teacher.pretrained.description.parameters)
            elif teacher.model and teacher.model.weights:
                found._add_weights(teacher.model.weights)
        if student and shared_models.has_own_start(recipe, student):
            if found._has_start(recipe, student, survey):
                return found
            is_bf16 = student.weights and student.weights.bytes_a_weight == 2
            found.start = student.arch.parameters * (2 if is_bf16 else 4)
            found.start_needs_ranks = bool(recipe.student.prune and recipe.student.prune.measures)
        if student and student.weights:
            found._add_weights(student.weights)
        return found

    def _add(self, location: str, key: str, parameters: int) -> None:
        if not location.startswith(HUB):
            self.unread |= undigested(weight_files(Path(location), key))
        elif not has_weights(location, key):
            folder = local_folder(location, key)
            there = sum(file.stat().st_size for file in weight_files(folder, key) if file.exists())
            self.downloads[location] = max(stored_size(folder, key, parameters) - there, 0)

    def _add_weights(self, weights: Weights) -> None:
        if weights.is_nemo:
            self.unread |= undigested(weights.files)
        elif not shared_models.converted_copy(weights):
            self._add(weights.location, weights.key, weights.arch.parameters)

    @staticmethod
    def _has_start(recipe: Recipe, student: ModelSpec, survey: Survey | None) -> bool:
        """Nothing has been made of weights that were never read. A measurement stands for the cut that follows it."""
        weights, prune, corpus = student.weights, recipe.student.prune, survey and survey.corpus
        if weights and not weights.is_on_hub and (weights.lack or undigested(weights.files)):
            return False
        if prune and prune.measures:
            is_measured = corpus and shared_models.pruning_folder(recipe, student, corpus).exists()
            return bool(is_measured) or has_progress(RunFolder.of(recipe))
        kept = select(student.source_arch, prune, None) if prune and student.source_arch else None
        return is_whole(shared_models.start_folder(student, recipe.seed, kept), trusts_unsealed=True)

    def slow_tasks(self) -> Iterator[str]:
        """In words, those of `prepare` for which GPUs should not wait."""
        yield from (f"fetching {name} ({in_units(size)})" for name, size in self.downloads.items() if size)
        if (unread := sum(self.unread.values())) > _QUICK:
            yield f"reading {in_units(unread)} of weights for their digest"
        if self.start > _QUICK and not self.start_needs_ranks:
            yield f"making the student ({in_units(self.start)})"
        if not self.is_tokenised:
            yield "tokenising"
