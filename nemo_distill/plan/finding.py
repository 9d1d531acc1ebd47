"""What each teacher of a recipe is, and so which kind runs it. From configs alone: no server is asked."""

import dataclasses
from pathlib import Path

from nemo_distill.cache.folder import TeacherCache
from nemo_distill.errors import BadInput
from nemo_distill.hf.reading import NotMapped
from nemo_distill.hub import local_folder
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.architectures import architecture_with
from nemo_distill.plan.pretrained import find_pretrained, is_adapter
from nemo_distill.plan.specs import ModelSpec, TeacherSpec
from nemo_distill.plan.weights import find_weights
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture


def _with_weights(spec: TeacherSpec, recipe: Recipe, launcher: Launcher, may_lack: bool) -> TeacherSpec:
    section, key = spec.section, f"{spec.key}.weights"
    if not (location := section.weights):
        raise BadInput(f"{key} is required here; give it, or a {spec.key}.cache that `nemo-distill cache` has filled")
    may_fall_back = section.backend != "megatron" and recipe.task == "language_model"
    model, reason = None, f"{key}: {location} is a PEFT adapter"
    if not (may_fall_back and is_adapter(local_folder(location, key))):
        try:
            weights = find_weights(location, key, launcher, may_lack)
            model = ModelSpec(architecture_with(weights, weights.arch, section, spec.key, launcher), weights)
        except NotMapped as error:
            if not may_fall_back:
                raise
            reason = str(error).partition(";")[0]
    if model and section.backend != "transformers":
        is_apart = section.parallel or spec.name or recipe.loss.logits.cross_tokenizer
        return dataclasses.replace(spec, kind="regrouped" if is_apart else "colocated", model=model)
    if section.megatron_key:
        raise BadInput(
            f"{reason}. So transformers runs it, whole on each rank; remove {spec.key}.{section.megatron_key}"
        )
    pretrained = find_pretrained(location, key, recipe.trust_remote_code, launcher, may_lack)
    return dataclasses.replace(spec, kind="transformers", model=model, pretrained=pretrained)


def _find(spec: TeacherSpec, recipe: Recipe, launcher: Launcher, needs_weights: bool, may_lack: bool) -> TeacherSpec:
    if (section := spec.section).url:
        return dataclasses.replace(spec, kind="served")
    recorded = section.cache and TeacherCache(Path(section.cache.path), {}).recorded()
    try:
        return _with_weights(spec, recipe, launcher, may_lack and (needs_weights or not recorded))
    except BadInput as error:
        # Weights that have gone since they filled the cache are not missed.
        if needs_weights or not recorded:
            raise
        if section.weights not in (None, first := recorded["teacher"]["weights"]):
            remedy = f"The cache was filled from {first}; to use it without a teacher, set {spec.key}.weights=null."
            raise BadInput(f"{error}. {remedy}") from None
        arch = recorded["teacher"]["architecture"]
        return dataclasses.replace(
            spec, kind="cached", model=arch and ModelSpec(Architecture(**arch)), recorded=recorded
        )


def find_teachers(recipe: Recipe, launcher: Launcher, needs_weights: bool, may_lack: bool = False) -> list[TeacherSpec]:
    """Each as it runs live. Without `needs_weights`, a filled cache stands in for one that cannot."""
    specs = (TeacherSpec(name=name, section=section) for name, section in recipe.named_teachers.items())
    return [_find(spec, recipe, launcher, needs_weights, may_lack) for spec in specs]
