"""A recipe's teacher, student and tokenizer, and whether they suit each other."""

import dataclasses
from pathlib import Path

from nemo_distill.arithmetic import round_up
from nemo_distill.cache.folder import TeacherCache
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput, Damaged, listing
from nemo_distill.hub import local_folder
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher
from nemo_distill.manifest import Manifest
from nemo_distill.plan.weights import Weights, ask_nemo, find_weights
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.models import Model
from nemo_distill.recipe.module_names import layer_of
from nemo_distill.runs.continuation import has_progress
from nemo_distill.runs.folder import RunFolder
from nemo_distill.specs.architecture import TENSOR_SHAPING, Architecture
from nemo_distill.specs.selection import pruned_architecture

_SIZES = ("num_layers", "hidden_size", "num_attention_heads")


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    arch: Architecture
    weights: Weights | None = None
    """None for a student that starts at random, and for a teacher that is known by its cache alone."""
    source_arch: Architecture | None = None
    """A student's architecture before it is pruned or given a head."""


@dataclasses.dataclass(frozen=True)
class ModelCheckpoint:
    """A model for ranks to build, and the NeMo checkpoint to fill it from."""

    arch: Architecture
    checkpoint: Path | None
    key: str
    """The recipe key that messages about the checkpoint name."""


@dataclasses.dataclass(frozen=True)
class ResolvedModels:
    tokenizer: Tokenizer
    tokenizer_location: str
    teacher: ModelSpec | None
    student: ModelSpec

    @property
    def vocab_size(self) -> int:
        """The tokens that take part in a softmax. Further rows of either model are padding."""
        return min(
            self.tokenizer.size, *(model.arch.vocab_size or 0 for model in (self.teacher, self.student) if model)
        )

    def with_student(self, arch: Architecture) -> "ResolvedModels":
        return dataclasses.replace(self, student=dataclasses.replace(self.student, arch=arch))


def configured(arch: Architecture, section: Model, owner: str, launcher: Launcher) -> Architecture:
    return arch.overridden(section.config, f"{owner}.config", lambda: ask_nemo(launcher, Entrypoint.GPT_CONFIG_FIELDS))


def _with_stretched_length(arch: Architecture) -> Architecture:
    """NeMo's seq_length is that of its training, and not the length that RoPE scaling reaches."""
    return arch.changed(seq_length=max(arch.seq_length, int(arch.old_context_len * (arch.scale_factor or 0))))


def named_architecture(section: Model, owner: str, launcher: Launcher) -> Architecture:
    described = ask_nemo(launcher, Entrypoint.DESCRIBE_RECIPE, section.nemo_recipe, f"{owner}.nemo_recipe")
    return _with_stretched_length(Architecture(**described["architecture"]))


def _architecture_with(
    weights: Weights, base: Architecture, section: Model, owner: str, launcher: Launcher
) -> Architecture:
    """The architecture that a section gives to weights, which must still fit it."""
    stored = weights.arch
    if section.nemo_recipe:
        kept = ("vocab_size", "seq_length", "share_embeddings_and_output_weights", "num_labels", "hf_settings")
        base = named_architecture(section, owner, launcher).changed(**{name: getattr(stored, name) for name in kept})
    arch = configured(base, section, owner, launcher)
    names = [name for name in (*TENSOR_SHAPING, "vocab_size") if getattr(arch, name) != getattr(stored, name)]
    if changes := [f"{name} {getattr(arch, name)}, not {getattr(stored, name)}" for name in names]:
        remedy = "remove it, or prune the model with student.prune" if owner == "student" else "remove it"
        raise BadInput(
            f"{owner}.{'nemo_recipe' if section.nemo_recipe else 'config'} does not fit {weights.key}: it has "
            f"{listing(changes)}; {remedy}"
        )
    return arch


def find_teacher(recipe: Recipe, launcher: Launcher, needs_weights: bool) -> ModelSpec | None:
    section = recipe.teacher
    if section is None:
        return None
    recorded = section.cache and TeacherCache(Path(section.cache.path), {}).recorded()
    try:
        if not section.weights:
            raise BadInput(
                "teacher.weights is required here; give it, or a teacher.cache that `nemo-distill cache` has filled"
            )
        weights = find_weights(section.weights, "teacher.weights", launcher)
    except BadInput as error:
        # Weights that have gone since they filled the cache are not missed.
        if needs_weights or not recorded:
            raise
        if section.weights not in (None, first := recorded["teacher"]["weights"]):
            remedy = f"The cache was filled from {first}; to use it without a teacher, set teacher.weights=null."
            raise BadInput(f"{error}. {remedy}") from None
        return ModelSpec(Architecture(**recorded["teacher"]["architecture"]))
    return ModelSpec(_architecture_with(weights, weights.arch, section, "teacher", launcher), weights)


def _tokenizer(recipe: Recipe, teacher: ModelSpec | None, own: Weights | None) -> tuple[Tokenizer, str]:
    places = {"teacher": teacher and teacher.weights and teacher.weights.tokenizer, "student": own and own.tokenizer}
    given = recipe.tokenizer
    if teacher and not teacher.weights and recipe.teacher and recipe.teacher.cache:
        places["teacher"] = str(kept := Path(recipe.teacher.cache.path) / "tokenizer")
        if damage := (Manifest.of(kept) or Manifest({})).damage(kept):
            raise Damaged.of(damage.file, damage.fault, "restore it, or run `nemo-distill cache` with the teacher")
        # A run's recipe names the teacher's tokenizer, which has gone with the weights.
        is_gone = given and given.startswith("/") and not Path(given).exists()
        if is_gone and (run := RunFolder.of(recipe)).is_started and given == run.last_recipe().tokenizer:
            given = None
    location = given or places["teacher"] or places["student"]
    if not location:
        raise BadInput("tokenizer: neither model brings a Hugging Face tokenizer; give its folder or hf:// name")
    tokenizer = Tokenizer(local_folder(location, "tokenizer"), recipe.trust_remote_code, recipe.data.chat_template)
    for owner, place in places.items():
        if place and place != location:
            theirs = Tokenizer(local_folder(place, f"the {owner}'s tokenizer"), recipe.trust_remote_code)
            tokenizer.require_agreement(theirs, owner)
    return tokenizer, location


def _random_architecture(
    recipe: Recipe, teacher: ModelSpec | None, tokenizer: Tokenizer, launcher: Launcher
) -> Architecture:
    section = recipe.student
    if section.nemo_recipe:
        base = named_architecture(section, "student", launcher)
    elif teacher:
        base = _with_stretched_length(teacher.arch.changed(num_labels=None))
    elif all(isinstance(section.config.get(name), int) and section.config[name] > 0 for name in _SIZES):
        sizes = {name: section.config[name] for name in _SIZES}
        base = Architecture(family="llama", ffn_hidden_size=4 * sizes["hidden_size"], **sizes)
    else:
        raise BadInput(f"student needs weights, a nemo_recipe, or a config with {listing(_SIZES)}")
    if (base.vocab_size or 0) < tokenizer.text_size:
        base = base.changed(vocab_size=round_up(tokenizer.size, 128))
    base = base.changed(seq_length=max(base.seq_length, recipe.data.seq_length))
    return configured(base, section, "student", launcher)


def _with_head(arch: Architecture, recipe: Recipe, teacher: ModelSpec | None) -> Architecture:
    taught = teacher and teacher.arch.num_labels
    if recipe.task == "language_model":
        if owner := "teacher" if taught else "student" if arch.num_labels else None:
            raise BadInput(f"the {owner} is a classifier; set task to single_label, multi_label or regression")
        return arch
    if teacher and not taught:
        raise BadInput(
            f"task {recipe.task} needs a teacher that is a sequence classifier; train one without a teacher first"
        )
    count = recipe.num_labels or taught or arch.num_labels or (1 if recipe.task == "regression" else None)
    if not count or (count == 1 and recipe.task == "single_label"):
        raise BadInput(f"num_labels is required for task {recipe.task}" + (", and is 2 or more" if count else ""))
    if taught and count != taught:
        raise BadInput(f"num_labels={count}, but the teacher's head has {taught} outputs; remove num_labels")
    names = {key: value for key, value in (teacher.arch.hf_settings if teacher else {}).items() if "label" in key}
    return arch.changed(num_labels=count, hf_settings=arch.hf_settings | names)


def _require_fit(owner: str, arch: Architecture, recipe: Recipe, tokenizer: Tokenizer) -> None:
    if (arch.vocab_size or 0) < tokenizer.text_size:
        raise BadInput(
            f"the {owner} has {arch.vocab_size} rows in its embedding, and the tokenizer {tokenizer.size} tokens; "
            f"set `tokenizer` to the {owner}'s, or resize the embedding"
        )
    if 0 < arch.learned_positions < recipe.data.seq_length:
        raise BadInput(
            f"data.seq_length={recipe.data.seq_length} is more than the {owner}'s {arch.seq_length} positions; lower it"
        )
    for number, pair in enumerate(recipe.loss.hidden):
        name = getattr(pair, owner)
        if (layer_of(name) or 0) >= arch.num_layers:
            raise BadInput(
                f"loss.hidden.{number}.{owner}: {name} does not exist; "
                f"the {owner}'s layers are 0 to {arch.num_layers - 1}"
            )
        if arch.num_moe_experts and name.endswith("linear_fc2"):
            raise BadInput(f"loss.hidden.{number}.{owner}: a layer with experts has no linear_fc2; name its mlp")


def resolve_models(recipe: Recipe, launcher: Launcher, needs_teacher: bool = False) -> ResolvedModels:
    """With `needs_teacher`, a cache does not stand in for the teacher's weights."""
    section = recipe.student
    teacher = find_teacher(recipe, launcher, needs_teacher or bool(section.prune and not section.weights))
    weights = find_weights(section.weights, "student.weights", launcher) if section.weights else None
    tokenizer, location = _tokenizer(recipe, teacher, weights)
    if weights:
        source_arch = _architecture_with(weights, weights.arch, section, "student", launcher)
    elif section.prune and teacher and (weights := teacher.weights):
        source_arch = _architecture_with(weights, teacher.arch, section, "student", launcher)
    else:
        source_arch = _random_architecture(recipe, teacher, tokenizer, launcher)
    arch = pruned_architecture(source_arch, section.prune) if section.prune else source_arch
    arch = _with_head(arch, recipe, teacher)
    if section.prune and section.prune.num_layers and has_progress(run := RunFolder.of(recipe)):
        arch = arch.changed(**run.record().student.patterns_of(range(arch.num_layers)))  # of the layers that were kept
    _require_fit("student", arch, recipe, tokenizer)
    if teacher:
        _require_fit("teacher", teacher.arch, recipe, tokenizer)
    return ResolvedModels(tokenizer, location, teacher, ModelSpec(arch, weights, source_arch))
