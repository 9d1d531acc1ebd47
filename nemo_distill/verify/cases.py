"""What to verify: a recipe with its models' architectures, or without one, each layout that the devices allow."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nemo_distill.errors import BadInput
from nemo_distill.hf.config import hf_config
from nemo_distill.hf.reading import NotMapped, read_architecture
from nemo_distill.hub import local_folder
from nemo_distill.launch.hardware import gpus
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.architectures import configured, named_architecture
from nemo_distill.plan.pretrained import is_adapter
from nemo_distill.plan.weights import find_weights
from nemo_distill.recipe import Recipe, load_recipe
from nemo_distill.recipe.models import Model
from nemo_distill.recipe.teacher import Teacher, teacher_key
from nemo_distill.specs.architecture import Architecture
from nemo_distill.storage import write_json

LLAMA = Architecture(
    family="llama", num_layers=4, hidden_size=256, ffn_hidden_size=512, num_attention_heads=4, num_query_groups=2
)
_FOR_TRANSFORMERS = "transformers alone can run it, and checks its logits when a run loads it"
_PAIRS = [
    {"student": "decoder.layers.0", "teacher": "decoder.layers.1"},
    {"student": "decoder.final_layernorm", "teacher": "decoder.final_layernorm", "kind": "mse_mean"},
]
_TIED = {"share_embeddings_and_output_weights": True}
_QWEN2 = {"family": "qwen2", "add_qkv_bias": True}
_LORA = {"student": {"weights": "student", "lora": {"rank": 4}}, "train": {"steps": 1, "recompute": "full"}}
# Each layout brings other features. On one device, those with a name run all the same.
_LAYOUTS: list[tuple[dict[str, Any], str, dict[str, Any], dict[str, Any]]] = [
    ({}, "", _TIED, {"loss": {"lm": {"weight": 0.5}}}),
    ({"tensor": 2}, "LoRA, recompute", {"family": "qwen3", "qk_layernorm": True, "hidden_dropout": 0.1}, _LORA),
    ({"tensor": 2, "sequence": False}, "", _QWEN2, {"loss": {"logits": {"top_k": 8}}}),
    ({"pipeline": 2}, "hidden pairs", _TIED, {"loss": {"hidden": _PAIRS}}),
    ({"pipeline": 2, "virtual_pipeline": 2}, "", {}, {"loss": {"logits": {"divergence": "jsd", "temperature": 2}}}),
    ({"context": 2}, "sliding window", {"family": "mistral", "window_size": (7, 0)}, {}),
    ({"expert": 2}, "experts", {"family": "mixtral", "num_moe_experts": 4}, {}),
    ({}, "", {}, {"teacher": {"weights": "teacher", "parallel": {"tensor": 2}}}),
    ({"tensor": 2, "pipeline": 2}, "", _TIED, {}),
    ({"tensor": 2, "pipeline": 2, "context": 2}, "", {}, {}),
]


@dataclasses.dataclass(frozen=True)
class Case:
    recipe: Recipe
    """Its paths are not read."""
    student: Architecture
    teachers: dict[str, Architecture]
    """By name, as `Recipe.named_teachers`."""
    features: str = ""
    compiles: bool = True
    """Whether the head is compiled, as a real model's is. That takes seconds for each new loss."""


def _is_for_transformers(folder: Path, key: str) -> bool:
    try:
        if (folder / "config.json").exists():
            read_architecture(folder, key)
    except NotMapped:
        return True
    return is_adapter(folder)


def _stored(section: Model, owner: str, launcher: Launcher) -> Architecture | str:
    """From a config alone; or why that is not at hand."""
    if section.nemo_recipe:
        return named_architecture(section, owner, launcher)
    if not section.weights:
        return "it is served" if getattr(section, "url", None) else "it has no weights"
    try:
        folder = local_folder(section.weights, key := f"{owner}.weights")
    except BadInput as error:
        return str(error).partition(";")[0]
    if owner != "student" and _is_for_transformers(folder, key):
        return _FOR_TRANSFORMERS
    if (folder / "config.json").exists():
        return read_architecture(folder, key)
    return find_weights(section.weights, key, launcher).arch


def case_of(recipe: Recipe, launcher: Launcher, say: Callable[[str], None]) -> Case:
    """A Llama stands in for a model whose config cannot be had, or for which `transformers` has no family."""
    recipe = recipe.model_copy(deep=True)

    def architecture(section: Model, owner: str, default: Architecture | None) -> Architecture:
        found = _stored(section, owner, launcher) if section.weights or section.nemo_recipe or not default else default
        if isinstance(found, str):
            own = section.parallel if isinstance(section, Teacher) else None
            if isinstance(section, Teacher) and found == _FOR_TRANSFORMERS:
                section.backend = "transformers"
                say(f"A Llama stands in for the {owner}: {found}")
            elif isinstance(section, Teacher) and section.url:
                say(f"A Llama's top-k cache stands in for the {owner}, which is served")
            else:
                say(f"A Llama stands in for the {owner}, whose config is not at hand ({found})")
            has_experts = recipe.parallel.expert > 1 or (own and (own.expert or 1) > 1)
            found = LLAMA.changed(family="mixtral", num_moe_experts=4) if has_experts else LLAMA
            found = found.changed(num_layers=1000)  # so that any hidden pair's layer exists
        arch = configured(found, section, owner, launcher)
        try:
            hf_config(arch)
        except BadInput:
            say(f"A Llama stands in for the {owner}, as transformers has no model of its shape")
            arch = LLAMA.changed(num_layers=arch.num_layers)
        outputs = recipe.num_labels or arch.num_labels or (1 if recipe.task == "regression" else 3)
        return arch.changed(num_labels=None if recipe.task == "language_model" else outputs)

    teachers = {name: architecture(one, teacher_key(name), None) for name, one in recipe.named_teachers.items()}
    student = architecture(recipe.student, "student", teachers.get("", LLAMA))
    labels = next((teacher.num_labels for teacher in teachers.values()), student.num_labels)
    return Case(recipe, student.changed(num_labels=labels), teachers)


def _recipe(folder: Path, sections: dict[str, Any], overrides: Sequence[str]) -> Recipe:
    models = {"teacher": {"weights": "teacher"}, "student": {"weights": "student"}}
    write_json(file := folder / "verify.yaml", models | {"data": {"train": "rows"}, "train": {"steps": 1}} | sections)
    return load_recipe(file, overrides)


def default_recipe(folder: Path, overrides: Sequence[str]) -> Recipe:
    for override in overrides:
        if override.startswith(("teacher", "student", "task", "num_labels")):
            raise BadInput(f"override {override!r}: without a recipe, verify chooses the models; give a recipe")
    return _recipe(folder, {}, overrides)


def machine_cases(folder: Path, overrides: Sequence[str], launcher: Launcher, accelerator: str) -> Iterator[Case]:
    """The ranks that a layout leaves are data-parallel. Overrides that split the model leave that layout alone."""
    given, task = default_recipe(folder, overrides).parallel, launcher.task
    devices = given.devices or (gpus().count if accelerator == "gpu" else 2)
    ranks = task.count if task and task.is_one_rank else devices * (task.nodes if task else 1)
    if not devices:
        raise BadInput("torch can use no GPU on this machine; to verify CPU ranks, set train.accelerator=cpu")
    is_chosen = given.tensor * given.pipeline * given.context * given.expert > 1
    for number, (parallel, features, fields, sections) in enumerate(_LAYOUTS):
        least = math.prod(parallel.get(key, 1) for key in ("tensor", "pipeline", "context", "expert"))
        least *= sections.get("teacher", {}).get("parallel", {}).get("tensor", 1)
        usable = ranks // least * least
        if is_chosen or not usable or (task and usable != ranks):
            if number and not features:
                continue
            parallel, usable = {}, ranks
        arch = LLAMA.changed(**fields)
        if given.expert > 1 and not arch.num_moe_experts:
            continue
        recipe = _recipe(folder, sections | {"parallel": parallel}, overrides)
        if not (is_chosen or (task and task.is_one_rank)):
            recipe.parallel.devices = devices if task else usable
        yield Case(recipe, arch, {"": arch}, features, compiles=number == 0)
