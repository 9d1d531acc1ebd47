"""Any checkpoint of a run, as a plain NeMo student and a Hugging Face folder. One CPU process, a tensor at a time."""

from pathlib import Path

from nemo_distill.conversion import nemo_files
from nemo_distill.hf.files import write_hf
from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.manifest import CARD
from nemo_distill.models import weights
from nemo_distill.models.checkpoint_reader import CheckpointReader
from nemo_distill.models.gpt import dtype_of, whole_gpt
from nemo_distill.plan.job import Export
from nemo_distill.storage import write_file
from nemo_distill.transforms import build_transforms, is_stored
from nemo_distill.transforms.base import StudentTransform


def _trained(export: Export, transforms: list[StudentTransform]) -> LazyTensors:
    """The transformed student: what the checkpoint holds, and the rest from the weights that it started with."""
    gpt = whole_gpt(export.arch, dtype := dtype_of(export.recipe.train.precision))
    for transform in transforms:
        transform.apply(gpt)
    entries = nemo_files.entries_of(gpt)
    own = {n: e for n, e in entries.items() if e.data.requires_grad or is_stored(e.key, export.recipe, transforms)}
    weights.content_metadata(export.checkpoint)
    saved = nemo_files.stored_tensors(own, CheckpointReader(export.checkpoint), dtype)
    if not export.frozen:
        return saved
    frozen = nemo_files.read_tensors(export.frozen, export.arch, "student.weights")
    return LazyTensors(entries, lambda name: saved[name] if name in saved else frozen[name].to(dtype), dtype)


def export_student(export: Export, to: Path) -> None:
    """Write the folders `export.names` under `to`."""
    recipe, arch = export.recipe, export.arch
    tensors = _trained(export, transforms := build_transforms(recipe, arch, export.quantization, True))
    for transform in reversed(transforms):
        tensors = transform.export(tensors, export, to)

    if "student" in export.names:
        nemo_files.write_weights(to / "student", arch, tensors, "student")
        nemo_files.write_context(to / "student", arch, tensors.dtype, export.pretrained)
    if "hf" in export.names:
        write_hf(to / "hf", arch, tensors, recipe.task, export.pretrained, export.end_tokens, recipe.export.dtype)
    for name, card in export.cards.items():
        write_file(to / name / CARD, card.encode(errors="replace"))
