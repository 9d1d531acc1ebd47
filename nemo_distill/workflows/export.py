"""`export`: any checkpoint of a run, as a plain NeMo student and a Hugging Face folder."""

from pathlib import Path

from nemo_distill.errors import BadInput, listing
from nemo_distill.hub import split_revision
from nemo_distill.launch.launcher import Launcher
from nemo_distill.plan.cast import find_cast
from nemo_distill.report.tables import print_results
from nemo_distill.report.terminal import Display, console
from nemo_distill.runs.folder import RunFolder
from nemo_distill.workflows import starting
from nemo_distill.workflows.workshop import Workshop


def export_step(folder: RunFolder, step: int, to: Path, shop: Workshop) -> None:
    recipe, start, base = folder.recipe(), None, None
    if recipe.student.lora:  # Its checkpoints hold the adapters alone.
        cast, pruning = find_cast(recipe, shop.launcher), folder.path / "pruning.json"
        student, kept = cast.student, starting.read_kept(pruning) if recipe.student.prune else None
        assert student.weights
        if student.weights.fingerprint() != folder.record().inputs["student.weights"]:
            raise BadInput(
                f"{student.weights.key}: {student.weights.location} has changed "
                "since the adapters were trained; restore it"
            )
        start = starting.student_start(recipe, cast, kept, shop)
        if not student.weights.is_nemo and student.shape == student.weights.shape:
            base = (
                split_revision(student.weights.location)[0] if student.weights.is_on_hub else student.weights.location
            )
    arguments = (recipe, folder.record().student, folder.checkpoint(step), start, base, folder.path / "tokenizer", to)
    shop.alone(f"Exporting step {step}", "models.exporting:export_student", *arguments)


def chosen_step(folder: RunFolder, step: int | None) -> int:
    steps = folder.checkpoint_steps()
    if not steps:
        raise BadInput(f"{folder.path} has no checkpoint yet; wait for the run's first save")
    if step is not None and step not in steps:
        raise BadInput(f"{folder.path} has no checkpoint of step {step}; it has {listing(steps, 20)}")
    return step or steps[-1]


def export(run: Path, step: int | None, to: Path | None) -> None:
    folder = RunFolder.existing(run)
    step = chosen_step(folder, step)
    if to is None:
        to = folder.path / "exports" / folder.checkpoint(step).name
    elif taken := [name for name in ("student", "hf", "adapter") if (to / name).exists()]:
        raise BadInput(f"--to: {to} already holds {listing(taken)}; give another folder")
    with Display(console()) as display:
        export_step(folder, step, to.absolute(), Workshop(Launcher(folder.logs), display))
    print_results(to)
