"""`export`: any checkpoint of a run, as a plain NeMo student and a Hugging Face folder."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from nemo_distill.data.chat import end_of_turn_tokens
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput, listing
from nemo_distill.hf.config import is_exportable
from nemo_distill.hub import split_revision
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher
from nemo_distill.manifest import CARD, has_users_card, replace_files, require_undamaged, seal
from nemo_distill.plan.job import Export
from nemo_distill.plan.models import resolve_models
from nemo_distill.plan.specs import ModelCheckpoint
from nemo_distill.recipe import Recipe
from nemo_distill.report.card import model_card
from nemo_distill.report.tables import print_results
from nemo_distill.report.terminal import Display, console
from nemo_distill.runs.folder import EXPORTS, QUANTIZED, RunFolder, export_names
from nemo_distill.specs.quantization import Quantization
from nemo_distill.storage import home, scratch_for
from nemo_distill.workflows import starting
from nemo_distill.workflows.context import CommandContext

CAST = ("hf", *QUANTIZED)
"""The folders that have `export.dtype`, and a model card."""


def wanted_exports(recipe: Recipe) -> list[str]:
    kind = recipe.student.quantize and recipe.export.hf and recipe.student.quantize.format
    wanted = (True, recipe.export.hf, recipe.student.lora, kind, kind in ("int4", "int8"))
    return list(itertools.compress((*EXPORTS, *QUANTIZED), wanted))


def exported_dtype(recipe: Recipe) -> str:
    return recipe.export.dtype or recipe.train.precision


def quantization_of(folder: RunFolder) -> Quantization | None:
    record = folder.record()
    return Quantization.of(folder.last_recipe().student.quantize, record.student, record.input_amax)


def end_tokens(folder: RunFolder) -> list[int]:
    """A run of the first release recorded none. It is given the tokenizer's EOS, and those of its chat template."""
    if (recorded := folder.record().end_tokens) is not None:
        return recorded
    tokenizer = Tokenizer(folder.path / "tokenizer", folder.recipe().trust_remote_code)
    own = [] if folder.record().student.num_labels else [tokenizer.pretrained.eos_token_id]
    return [token for token in (*own, *end_of_turn_tokens(tokenizer)) if token is not None]


def _with_frozen_weights(export: Export, folder: RunFolder, to: Path, ctx: CommandContext) -> Export:
    """A LoRA run's checkpoints hold the adapters alone. The teacher is needed only if the student was cut from it."""
    recipe = export.recipe.model_copy(deep=True)
    if recipe.student.weights:
        recipe.teacher, recipe.teachers, recipe.loss.hidden = None, None, []
    recipe.tokenizer, recipe.data.chat_template = str(export.tokenizer), None
    models = resolve_models(recipe, ctx.launcher)
    models = models.with_student(export.arch)
    weights = models.student.weights
    assert weights
    if weights.fingerprint() != folder.record().inputs["student.weights"]:
        raise BadInput(f"{weights.key}: {weights.location} has changed since the adapters were trained; restore it")
    kept = starting.read_kept(folder.path / "pruning.json") if recipe.student.prune else None
    export = dataclasses.replace(export, frozen=starting.student_start(recipe, models.student, kept, ctx))
    if weights.is_nemo or export.arch != weights.arch or "part_of" in weights.arch.hf_settings:
        return dataclasses.replace(export, base=str(to / "adapter" / "base"), writes_base=is_exportable(export.arch))
    base, revision = split_revision(weights.location) if weights.is_on_hub else (weights.location, None)
    return dataclasses.replace(export, base=base, revision=revision)


def export_step(
    folder: RunFolder, step: int, to: Path, ctx: CommandContext, recipe: Recipe | None = None, names: Sequence[str] = ()
) -> None:
    """Write the folders `names`, by default all that the recipe wants. None is touched until all are written."""
    recipe, record = recipe or folder.recipe(), folder.record()
    names = names or wanted_exports(recipe)
    require_undamaged(folder.path / "tokenizer")
    tokenizer = folder.path / "tokenizer"
    carded = [name for name in names if name in CAST and not has_users_card(to / name)]
    for name in (name for name in names if name in CAST and name not in carded):
        ctx.display.say(f"{to / name / CARD} is yours, and stays as it is; it may describe an earlier model.")
    export = Export(
        *(recipe, record.student, folder.checkpoint(step), tokenizer, end_tokens(folder), list(names)),
        quantization=quantization_of(folder),
        cards={name: model_card(recipe, record, folder.metrics.rows(), step, name != "hf") for name in carded},
    )
    if recipe.student.lora:
        export = _with_frozen_weights(export, folder, to, ctx)
    older = record.exported_step if to == folder.path else None
    with scratch_for(to / "export") as draft:
        ctx.run_single_process(f"Exporting step {step}", Entrypoint.EXPORT, export, draft)
        for name in names:
            seal(draft / name, step)
        places = [
            replace_files(to / name, draft / name if name in names else None, to / "exports", older)
            for name in export_names(recipe)
            if name in names or older not in (None, step)
        ]
    for place in dict.fromkeys(filter(None, places)):
        ctx.display.say(f"What the export took the place of is now in {place}")


def _current_export(folder: RunFolder) -> int | None:
    """The exported step, which may be the best one, unless the run has gone further since."""
    record = folder.record()
    return record.exported_step if (record.step_at_export or 0) >= max(folder.checkpoint_steps(), default=0) else None


def export(run: Path, step: int | None, to: Path | None, dtype: str | None = None) -> None:
    folder = RunFolder.existing(run)
    recipe = folder.recipe(*([f"export.dtype={dtype}"] if dtype else []))
    if to is None and not folder.is_writable:
        raise BadInput(f"{folder.path} is read-only; give --to")
    if to and os.path.lexists(to) and not to.is_dir():
        raise BadInput(f"--to: {to} is not a folder; give one, or a new name")
    if to and (taken := [name for name in export_names(recipe) if os.path.lexists(to / name)]):
        raise BadInput(f"--to: {to} already holds {listing(taken)}; give another folder")
    if step is None and (current := _current_export(folder)) in folder.checkpoint_steps():
        step = current
    with folder.reading(step) as step, Display(console()) as display:
        ctx = CommandContext(Launcher(folder.writable_logs), display)
        place = (to or folder.path / "exports" / folder.checkpoint(step).name).absolute()
        ctx.mending(lambda: export_step(folder, step, place, ctx, recipe))
    print_results(to or place)


@contextlib.contextmanager
def student_of(
    folder: RunFolder, ctx: CommandContext, step: int | None = None
) -> Iterator[tuple[int, ModelCheckpoint]]:
    """A run's student and its step. By default that is the exported one, or the newest if the run has gone further."""
    record = folder.record()
    student = ModelCheckpoint(record.student, folder.path / "student", "the run's student", quantization_of(folder))
    step = _current_export(folder) if step is None else step
    if step and step == record.exported_step and (folder.path / "student").is_dir():
        yield step, student
        return
    (room := folder.path if folder.is_writable else home()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=room, prefix=".eval-") as scratch:
        with folder.reading(step) as step:
            export_step(folder, step, Path(scratch), ctx, names=["student"])
        yield step, dataclasses.replace(student, checkpoint=Path(scratch) / "student")
