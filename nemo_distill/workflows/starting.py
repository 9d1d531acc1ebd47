"""The checkpoints that a run starts from. Each is made once, and shared between runs."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from nemo_distill.hub import local_folder
from nemo_distill.manifest import changed_weights
from nemo_distill.models.architecture import Architecture
from nemo_distill.models.hf_tensors import require_whole
from nemo_distill.models.labels import head_order
from nemo_distill.models.selection import Kept, select
from nemo_distill.plan.cast import Cast, Member
from nemo_distill.plan.job import Loaded
from nemo_distill.plan.plan import Plan
from nemo_distill.plan.weights import Weights
from nemo_distill.recipe import Recipe
from nemo_distill.shared import built_once
from nemo_distill.storage import digest, home, read_versioned, write_json
from nemo_distill.workflows.workshop import Workshop

FORMAT = 1
_MAKERS = "models.starting_points"


def _shared(kind: str, build: Callable[[Path], object], *identity: object) -> Path:
    described = [part.model_dump(mode="json") if isinstance(part, Architecture) else part for part in identity]
    return built_once(home() / "models" / f"{kind}-{digest(FORMAT, described)}", build, trusts_unsealed=True)


def checkpoint_of(weights: Weights, shop: Workshop) -> Path:
    """The weights as a NeMo checkpoint."""

    def convert(draft: Path) -> None:
        if weights.is_on_hub:
            shop.display.doing(f"Fetching {weights.location}")
        folder = local_folder(weights.location, weights.key, weights=True)
        require_whole(folder, weights.shape, weights.key)
        shop.alone(f"Converting {weights.location}", f"{_MAKERS}:convert", folder, weights.shape, weights.key, draft)

    shop.warn(changed_weights(weights.folder))
    return weights.folder if weights.is_nemo else _shared("converted", convert, weights.fingerprint(), weights.shape)


def loaded(member: Member, shop: Workshop) -> Loaded:
    assert member.weights
    return Loaded(member.origin or member.shape, checkpoint_of(member.weights, shop), member.weights.key)


def read_kept(file: Path) -> Kept:
    return Kept(**read_versioned(file, FORMAT)["kept"])


def write_kept(file: Path, kept: Kept) -> None:
    write_json(file, {"format": FORMAT, "kept": dataclasses.asdict(kept)})


def choose_what_stays(plan: Plan, shop: Workshop) -> Kept | None:
    student, recipe, prune = plan.cast.student, plan.recipe, plan.recipe.student.prune
    if not (prune and student.origin and student.weights):
        return None
    origin = student.origin
    if not prune.sizes:
        return select(origin, prune, None)

    def measure(draft: Path) -> None:
        job = plan.job_for(loaded(student, shop))
        importance = shop.on_ranks("training.importance:measure_importance", job, prune.calibration_rows)
        write_kept(draft / "pruning.json", select(origin, prune, importance))

    data = (plan.corpus.train.key, plan.corpus.shares, recipe.data.isolate_documents, recipe.train.precision)
    return read_kept(
        _shared("pruning", measure, student.weights.fingerprint(), origin, prune.model_dump(), data) / "pruning.json"
    )


def student_start(recipe: Recipe, cast: Cast, kept: Kept | None, shop: Workshop) -> Path:
    student, seed = cast.student, recipe.seed
    shape, origin, weights = student.shape, student.origin, student.weights
    if not (weights and origin):
        return _shared(
            "random",
            lambda draft: shop.alone("Drawing the student", f"{_MAKERS}:initialise", shape, seed, draft),
            shape,
            seed,
        )
    has_new_head, order = shape.num_labels != origin.num_labels, head_order(origin, shape)
    if not (kept or has_new_head or order):
        return checkpoint_of(weights, shop)

    def derive(draft: Path) -> None:
        source = checkpoint_of(weights, shop)
        shop.alone("Making the student", f"{_MAKERS}:derive", source, origin, weights.key, shape, kept, seed, draft)

    head = order or (has_new_head and seed)
    return _shared("derived", derive, weights.fingerprint(), shape, kept and dataclasses.asdict(kept), head)
