"""Where `NEMO_DISTILL_HOME` keeps what is made from a model's weights, by all that it depends on."""

import dataclasses
from pathlib import Path

from nemo_distill.data.corpus import Corpus
from nemo_distill.hub import has_weights
from nemo_distill.plan.specs import ModelSpec
from nemo_distill.plan.weights import Weights
from nemo_distill.recipe import Recipe
from nemo_distill.shared import is_whole
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.labels import head_order
from nemo_distill.specs.selection import KeptIndices
from nemo_distill.storage import digest, home

FORMAT = 1


def shared_folder(kind: str, *identity: object) -> Path:
    described = [part.model_dump(mode="json") if isinstance(part, Architecture) else part for part in identity]
    return home() / "models" / f"{kind}-{digest(FORMAT, described)}"


def converted_folder(weights: Weights) -> Path:
    return shared_folder("converted", weights.fingerprint(), weights.arch)


def converted_copy(weights: Weights) -> Path | None:
    """The one that an earlier release made of a hub model, if that model's own files are no longer at hand."""
    if not weights.is_on_hub or has_weights(weights.location, weights.key):
        return None
    folder = converted_folder(weights)
    return folder if is_whole(folder, trusts_unsealed=True) else None


def pruning_folder(recipe: Recipe, student: ModelSpec, corpus: Corpus) -> Path:
    """Of what measuring chooses to keep. The recipe's precision is resolved."""
    prune = recipe.student.prune
    assert prune and student.weights
    asked: object = prune.model_dump(exclude={"parameters"})
    if student.candidates:
        asked = [(one.prune.model_dump(), one.arch.parameters) for one in student.candidates], recipe.task
    data = corpus.train.key, corpus.shares, recipe.data.isolate_documents, recipe.train.precision
    return shared_folder("pruning", student.weights.fingerprint(), student.source_arch, asked, data)


def has_own_start(recipe: Recipe, student: ModelSpec) -> bool:
    """Whether the student starts from other weights than those that the recipe names."""
    if recipe.student.prune or not (student.weights and (source := student.source_arch)):
        return True
    return student.arch.num_labels != source.num_labels or bool(head_order(source, student.arch))


def start_folder(student: ModelSpec, seed: int, kept: KeptIndices | None) -> Path:
    """For a student that `has_own_start`."""
    arch, source = student.arch, student.source_arch
    if not (student.weights and source):
        return shared_folder("random", arch, seed)
    head = head_order(source, arch) or (arch.num_labels != source.num_labels and seed)
    return shared_folder("derived", student.weights.fingerprint(), arch, kept and dataclasses.asdict(kept), head)
