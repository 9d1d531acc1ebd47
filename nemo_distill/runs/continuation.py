"""Whether a recipe may use a run folder."""

from nemo_distill.errors import BadInput, listing
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.comparison import forbidden_changes
from nemo_distill.runs.folder import RunFolder

_RESULTS = ("recipe.yaml", "metrics.jsonl", "checkpoints", "student", "hf", "adapter", "tokenizer", "report.html")


def has_progress(folder: RunFolder) -> bool:
    return folder.is_started and bool(folder.checkpoint_steps() or folder.record().exported_step)


def require_continuable(folder: RunFolder, recipe: Recipe, inputs: dict[str, str]) -> None:
    """`inputs` are the digests that are known so far. A run that never saved has nothing to lose, and starts anew."""
    if not folder.is_started:
        if taken := [name for name in _RESULTS if (folder.path / name).exists()]:
            raise BadInput(
                f"output_dir: {folder.path} is not a run, and a run would replace its {listing(taken)}; set another"
            )
        return
    if not has_progress(folder):
        return
    changes = forbidden_changes(folder.recipe(), recipe)
    if not changes:
        stored = folder.record().inputs
        changes = [
            f"  {name}: its content has changed" for name in inputs if stored.get(name, inputs[name]) != inputs[name]
        ]
    if changes:
        remedy = "Undo the change to continue it, or set another name or output_dir to start a new run."
        raise BadInput(
            "\n".join([f"{folder.path} holds a run of another recipe (that run -> this recipe):", *changes, remedy])
        )
