"""A recipe's teacher, student and tokenizer, and whether they suit each other."""

import dataclasses
from pathlib import Path

from nemo_distill.arithmetic import round_up
from nemo_distill.data.tokenizer import Tokenizer, are_copies
from nemo_distill.errors import BadInput, Damaged, listing, suggestion
from nemo_distill.hf.config import exported_family
from nemo_distill.hub import local_folder
from nemo_distill.launch.launcher import Launcher
from nemo_distill.manifest import Manifest
from nemo_distill.plan.architectures import architecture_with, configured, named_architecture, with_stretched_length
from nemo_distill.plan.constraints import model_problems
from nemo_distill.plan.crossing import OtherTokenizer, other_tokenizer
from nemo_distill.plan.finding import find_teachers
from nemo_distill.plan.freezing import require_matches
from nemo_distill.plan.specs import ModelSpec, TeacherSpec
from nemo_distill.plan.weights import Weights, find_weights
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.models import Prune
from nemo_distill.recipe.module_names import checked_module_name, layer_of
from nemo_distill.runs.continuation import has_progress
from nemo_distill.runs.folder import RunFolder
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.budget import Candidate, candidates
from nemo_distill.specs.labels import label_names
from nemo_distill.specs.layout import Layout
from nemo_distill.specs.quantization import layout_problem, require_quantizable
from nemo_distill.specs.selection import SHAPE, pruned_architecture

_SIZES = ("num_layers", "hidden_size", "num_attention_heads")
ACROSS = "take a student of the teacher's family, or set loss.logits.cross_tokenizer: true"


@dataclasses.dataclass(frozen=True)
class ResolvedModels:
    tokenizer: Tokenizer
    tokenizer_location: str
    teachers: list[TeacherSpec]
    student: ModelSpec
    other: OtherTokenizer | None = None
    """The teacher's, under `loss.logits.cross_tokenizer`."""

    @property
    def teacher(self) -> ModelSpec | None:
        """A recipe's `teacher`, if Megatron has such a model."""
        return _sole(self.teachers)

    @property
    def vocab_size(self) -> int:
        """The tokens that take part in a softmax. Further rows of either model are padding."""
        sharing = [] if self.other else [one.vocab_size for one in self.teachers]
        return min(filter(None, (self.tokenizer.size, self.student.arch.vocab_size, *sharing)))

    @property
    def lacks(self) -> list[str]:
        """A message for each model that is known by its config alone."""
        stored = (*(one.stored for one in self.teachers), self.student.weights)
        return list(dict.fromkeys(one.lack for one in stored if one and one.lack))

    def with_student(self, arch: Architecture) -> "ResolvedModels":
        return dataclasses.replace(self, student=dataclasses.replace(self.student, arch=arch))

    def under_one_tokenizer(self, by: str) -> "ResolvedModels":
        """For a command in which the teacher or the student reads alone."""
        if not (self.other and by == "teacher"):
            return dataclasses.replace(self, other=None)
        unused = ModelSpec(self.student.arch.changed(vocab_size=len(self.other.crossing.teacher), hf_settings={}))
        return ResolvedModels(self.other.tokenizer, self.other.location, self.teachers, unused)


def _sole(teachers: list[TeacherSpec]) -> ModelSpec | None:
    return teachers[0].model if teachers and not teachers[0].name else None


def _tokenizer(recipe: Recipe, teachers: list[TeacherSpec], own: Weights | None) -> tuple[Tokenizer, str]:
    is_own = recipe.loss.logits.cross_tokenizer and not recipe.student.is_from_teacher
    places = {one.title: one.section.tokenizer or (one.stored and one.stored.tokenizer) for one in teachers}
    places, given = {} if is_own else places, recipe.tokenizer
    for teacher in teachers:
        if not (teacher.recorded and teacher.section.cache):
            continue
        places[teacher.title] = str(kept := Path(teacher.section.cache.path) / "tokenizer")
        if damage := (Manifest.of(kept) or Manifest({})).damage(kept):
            raise Damaged.of(damage.file, damage.fault, "restore it, or run `nemo-distill cache` with the teacher")
        # A run's recipe names the teacher's tokenizer, which has gone with the weights.
        is_gone = given and given.startswith("/") and not Path(given).exists()
        if is_gone and (run := RunFolder.of(recipe)).is_started and given == run.last_recipe().tokenizer:
            given = None
    places["student"] = own and own.tokenizer
    location = given or next(filter(None, places.values()), None)
    if not location:
        lack = "the student brings no" if is_own else "neither model brings a"
        raise BadInput(f"tokenizer: {lack} Hugging Face tokenizer; give its folder or hf:// name")
    tokenizer = Tokenizer(local_folder(location, "tokenizer"), recipe.trust_remote_code, recipe.data.chat_template)
    for owner, place in places.items():
        folder = local_folder(place, f"the {owner}'s tokenizer") if place and place != location else None
        if folder and not are_copies(tokenizer.folder, folder):
            is_students = recipe.loss.logits.cross_tokenizer or not teachers or (given and owner == "student")
            remedy = "`tokenizer` must be the student's" if is_students else ACROSS
            tokenizer.require_agreement(Tokenizer(folder, recipe.trust_remote_code), owner, remedy)
    return tokenizer, location


def _random_architecture(
    recipe: Recipe, teacher: ModelSpec | None, tokenizer: Tokenizer, launcher: Launcher
) -> Architecture:
    section = recipe.student
    if section.nemo_recipe:
        base = named_architecture(section, "student", launcher)
    elif teacher:
        base = with_stretched_length(teacher.arch.changed(num_labels=None))
    elif all(isinstance(section.config.get(name), int) and section.config[name] > 0 for name in _SIZES):
        sizes = {name: section.config[name] for name in _SIZES}
        base = Architecture(family="llama", ffn_hidden_size=4 * sizes["hidden_size"], **sizes)
    else:
        raise BadInput(f"student needs weights, a nemo_recipe, or a config with {listing(_SIZES)}")
    if recipe.loss.logits.cross_tokenizer and not section.nemo_recipe:  # The teacher's ids mean nothing to it.
        base = base.changed(vocab_size=None, hf_settings={})
    if (base.vocab_size or 0) < tokenizer.text_size:
        base = base.changed(vocab_size=round_up(tokenizer.size, 128))
    base = base.changed(seq_length=max(base.seq_length, recipe.data.seq_length))
    return configured(base, section, "student", launcher)


def _with_head(arch: Architecture, recipe: Recipe, teachers: list[TeacherSpec]) -> Architecture:
    mapped = [one for one in teachers if one.model]
    for other in mapped[1:]:
        if any(f(other.arch) != f(mapped[0].arch) for f in (lambda one: one.num_labels, label_names)):
            raise BadInput(
                f"{mapped[0].key} and {other.key} have different heads; all need the same labels, in one order"
            )
    teacher = mapped[0].model if mapped else None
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


def require_room(owner: str, rows: int | None, positions: float, recipe: Recipe, tokenizer: Tokenizer) -> None:
    key = "teacher.tokenizer" if owner == "teacher" and recipe.loss.logits.cross_tokenizer else "tokenizer"
    if rows is not None and rows < tokenizer.text_size:
        raise BadInput(
            f"the {owner} has {rows} rows in its embedding, and the tokenizer {tokenizer.size} tokens; "
            f"set `{key}` to the {owner}'s, or resize the embedding"
        )
    if 0 < positions < recipe.data.seq_length:
        raise BadInput(
            f"data.seq_length={recipe.data.seq_length} is more than the {owner}'s {positions} positions; lower it"
        )


def _require_teachers_modules(teacher: TeacherSpec, recipe: Recipe) -> None:
    for number, pair in enumerate(recipe.loss.hidden):
        key = f"loss.hidden.{number}.teacher"
        if not teacher.pretrained:
            try:
                checked_module_name(pair.teacher)
            except ValueError as error:
                raise BadInput(f"{key}: {error}") from None
        elif pair.teacher not in (known := teacher.pretrained.description.modules):
            raise BadInput(
                f"{key}: transformers runs the teacher, and has no module {pair.teacher!r} in it; "
                + suggestion(pair.teacher, known)
            )
    if teacher.model and not teacher.pretrained:
        _require_layers("teacher", teacher.arch, recipe)


def _require_layers(owner: str, arch: Architecture, recipe: Recipe) -> None:
    for number, pair in enumerate(recipe.loss.hidden):
        name = getattr(pair, owner)
        if (layer_of(name) or 0) >= arch.num_layers:
            raise BadInput(
                f"loss.hidden.{number}.{owner}: {name} does not exist; "
                f"the {owner}'s layers are 0 to {arch.num_layers - 1}"
            )
        if arch.num_moe_experts and name.endswith("linear_fc2"):
            raise BadInput(f"loss.hidden.{number}.{owner}: a layer with experts has no linear_fc2; name its mlp")


def _require_usable(arch: Architecture, recipe: Recipe) -> None:
    _require_layers("student", arch, recipe)
    require_matches(recipe.student, arch)
    if quantize := recipe.student.quantize:
        require_quantizable(quantize, arch)
        if recipe.export.hf and exported_family(arch).model_type == "gpt2":
            raise BadInput("student.quantize cannot export a GPT-2, whose layers no quantised format has; remove it")


def _candidates(source: Architecture, prune: Prune, recipe: Recipe, teachers: list[TeacherSpec]) -> list[Candidate]:
    """Of a budget's shapes, those that suit the layout and the rest of the recipe, and load in `transformers` 5."""
    own = recipe.parallel
    layout = Layout("cpu", 1, 1, own.tensor, own.pipeline, own.virtual_pipeline, sequence=True)

    def problem(arch: Architecture) -> str | None:
        try:
            _require_usable(arch, recipe)
            unloadable = exported_family(arch).refused_by_5(arch) if recipe.export.hf else None
        except BadInput as error:
            return str(error)
        unsplit = recipe.student.quantize and layout_problem(recipe.student.quantize, arch, layout.tensor)
        unloadable = unloadable and f"hf/ would not load in transformers 5, where {unloadable}"
        return next(model_problems(layout, "student", arch), None) or unsplit or unloadable

    return candidates(source, prune, lambda arch: _with_head(arch, recipe, teachers), problem)


def _student(source: Architecture, weights: Weights | None, recipe: Recipe, teachers: list[TeacherSpec]) -> ModelSpec:
    prune, run = recipe.student.prune, RunFolder.of(recipe)
    arch = _with_head(pruned_architecture(source, prune) if prune else source, recipe, teachers)
    if prune and (prune.num_layers or prune.parameters) and has_progress(run):  # Measuring has made its choice.
        chosen = run.record().student
        arch = arch.changed(**{name: getattr(chosen, name) for name in SHAPE if prune.parameters})
        arch = arch.changed(**chosen.patterns_of(range(arch.num_layers)))
    elif prune and prune.parameters:
        found = _candidates(source, prune, recipe, teachers)
        return ModelSpec(max((one.arch for one in found), key=lambda one: one.parameters), weights, source, (*found,))
    return ModelSpec(arch, weights, source)


def resolve_models(
    recipe: Recipe, launcher: Launcher, needs_teacher: bool = False, may_lack: bool = False
) -> ResolvedModels:
    """With `needs_teacher`, a cache does not stand in for the teacher's weights. With `may_lack`, configs suffice."""
    section = recipe.student
    teacher = _sole(teachers := find_teachers(recipe, launcher, needs_teacher or section.is_from_teacher, may_lack))
    if section.is_from_teacher and not teacher:
        lack = "prune cannot cut from" if section.prune else "quantize cannot copy"
        raise BadInput(f"student.{lack} a teacher that transformers alone can run; give student.weights")
    weights = find_weights(section.weights, "student.weights", launcher, may_lack) if section.weights else None
    tokenizer, location = _tokenizer(recipe, teachers, weights)
    if weights:
        source_arch = architecture_with(weights, weights.arch, section, "student", launcher)
    elif section.is_from_teacher and teacher and (weights := teacher.weights):
        source_arch = architecture_with(weights, teacher.arch, section, "student", launcher)
    else:
        source_arch = _random_architecture(recipe, teacher, tokenizer, launcher)
    arch = (student := _student(source_arch, weights, recipe, teachers)).arch
    require_room("student", arch.vocab_size or 0, arch.learned_positions, recipe, tokenizer)
    _require_usable(arch, recipe)
    other = other_tokenizer(recipe, teachers, tokenizer, arch)
    for one in teachers:
        positions, theirs = (0, other.tokenizer) if other else (one.positions, tokenizer)
        require_room(one.title, one.vocab_size, positions, recipe, theirs)
        _require_teachers_modules(one, recipe)
    return ResolvedModels(tokenizer, location, teachers, student, other)
