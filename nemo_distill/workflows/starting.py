"""The weights that a run starts from. Ranks read given ones where they lie; others are made once, and shared."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from nemo_distill.hf.folder import HfWeights, is_read_in_parts, weight_files
from nemo_distill.hf.tensors import require_whole
from nemo_distill.hub import has_weights, local_folder
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.messages import Notice
from nemo_distill.manifest import changed_weights
from nemo_distill.plan import shared_models
from nemo_distill.plan.plan import Plan
from nemo_distill.plan.servers import ServerUse
from nemo_distill.plan.shared_models import FORMAT
from nemo_distill.plan.specs import ModelCheckpoint, ModelSpec, TeacherSpec
from nemo_distill.plan.weights import Weights
from nemo_distill.recipe import Recipe
from nemo_distill.runs.metrics import as_json_text
from nemo_distill.shared import built_once
from nemo_distill.specs.selection import KeptIndices, select
from nemo_distill.storage import read_versioned, write_file
from nemo_distill.workflows.context import CommandContext

_shared = functools.partial(built_once, trusts_unsealed=True)


def at_hand(weights: Weights, ctx: CommandContext) -> Path | HfWeights:
    """Fetched and checked. A path is that of a NeMo checkpoint."""
    ctx.warn(changed_weights(weights.folder))
    if checkpoint := weights.folder if weights.is_nemo else shared_models.converted_copy(weights):
        return checkpoint
    if weights.is_on_hub and not has_weights(weights.location, weights.key):
        ctx.display.doing(f"Fetching {weights.location}")
    stored = HfWeights(local_folder(weights.location, weights.key, weights=True), weights.arch, weights.key)
    if not require_whole(stored.folder, stored.arch, stored.key):
        label, note = f"Checking {weights.location}", ("checked", weights.fingerprint(), weights.arch)
        check = functools.partial(ctx.run_single_process, label, Entrypoint.CHECK_WEIGHTS, stored)
        _shared(shared_models.shared_folder(*note), lambda _draft: check())
    return stored


def for_ranks(weights: Weights, ctx: CommandContext) -> Path | HfWeights:
    """`at_hand`, or a copy in the home folder of what a node lacks, or of what cannot be read in parts."""
    if isinstance(stored := at_hand(weights, ctx), Path):
        return stored
    files = weight_files(stored.folder, stored.key)
    if all(map(is_read_in_parts, files)) and ctx.launcher.all_nodes_have(files):
        return stored
    label = f"Converting {weights.location}, as not all ranks can read their slices of it"
    return _shared(
        shared_models.converted_folder(weights),
        functools.partial(ctx.run_single_process, label, Entrypoint.CONVERT, stored),
    )


def loaded(model: ModelSpec, ctx: CommandContext) -> ModelCheckpoint:
    assert model.weights
    return ModelCheckpoint(model.source_arch or model.arch, for_ranks(model.weights, ctx), model.weights.key)


def ready(teacher: TeacherSpec, use: ServerUse, ctx: CommandContext) -> TeacherSpec:
    """With all that ranks need of it and of its members: weights fetched, and servers checked."""
    if teacher.runs_on_megatron and teacher.model:
        return dataclasses.replace(teacher, checkpoint=loaded(teacher.model, ctx))
    if teacher.runs_on_transformers and teacher.pretrained:
        ctx.display.doing(f"Fetching {teacher.pretrained.location}")
        return dataclasses.replace(teacher, folders=teacher.pretrained.folders())
    if teacher.is_served:
        ctx.display.doing(f"Asking {teacher.section.url}")
        waits = f"Waiting up to {teacher.section.timeout_seconds:.0f} s for {teacher.section.url}"
        return use.checked(teacher, lambda problem: ctx.display(Notice(f"{waits} ({problem})")))
    return dataclasses.replace(teacher, members=tuple(ready(member, use, ctx) for member in teacher.members))


def read_kept(file: Path) -> KeptIndices:
    return KeptIndices(**read_versioned(file, FORMAT)["kept"])


def write_pruning(file: Path, kept: KeptIndices, search: dict[str, Any]) -> None:
    write_file(file, as_json_text({"format": FORMAT, **search, "kept": dataclasses.asdict(kept)}, indent=1) + "\n")


def select_kept(plan: Plan, ctx: CommandContext) -> tuple[KeptIndices | None, dict[str, Any]]:
    """What pruning keeps, and the figures of a budget's search."""
    student, prune = plan.models.student, plan.recipe.student.prune
    if not (prune and student.source_arch and student.weights):
        return None, {}
    source_arch, rows = student.source_arch, prune.calibration_rows
    if not prune.measures:
        return select(source_arch, prune, None), {}

    def measure(draft: Path) -> None:
        work = dataclasses.replace(plan.workload, uncut=source_arch).measuring
        job = plan.job_for(loaded(student, ctx), work.layout if work else None)
        if student.candidates:
            kept, search = ctx.on_ranks(Entrypoint.SEARCH_SHAPE, job, student.candidates, rows)
        else:
            kept, search = select(source_arch, prune, ctx.on_ranks(Entrypoint.MEASURE_IMPORTANCE, job, rows)), {}
        write_pruning(draft / "pruning.json", kept, search)

    file = _shared(shared_models.pruning_folder(plan.recipe, student, plan.corpus), measure)
    stored = read_versioned(file / "pruning.json", FORMAT)
    search = {name: value for name, value in stored.items() if name not in ("format", "kept")}
    return KeptIndices(**stored["kept"]), search and {"budget": prune.parameters} | search


def student_start(
    recipe: Recipe, student: ModelSpec, kept: KeptIndices | None, ctx: CommandContext
) -> Path | HfWeights:
    seed, weights = recipe.seed, student.weights
    if weights and not shared_models.has_own_start(recipe, student):
        return for_ranks(weights, ctx)

    def make(draft: Path) -> None:
        if weights:
            source = at_hand(weights, ctx), student.source_arch, weights.key
            ctx.run_single_process("Making the student", Entrypoint.DERIVE, *source, student.arch, kept, seed, draft)
        else:
            ctx.run_single_process("Drawing the student", Entrypoint.INITIALISE, student.arch, seed, draft)

    return _shared(shared_models.start_folder(student, seed, kept), make)
