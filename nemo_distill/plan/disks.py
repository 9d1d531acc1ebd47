"""What a command writes, where, and whether each disk has room for all that goes to it."""

import collections
import dataclasses
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from nemo_distill.arithmetic import ceil_div
from nemo_distill.errors import BadInput
from nemo_distill.hub import hub_cache
from nemo_distill.plan.host import checkpoint_size
from nemo_distill.plan.memory import weight_bytes
from nemo_distill.plan.plan import Plan
from nemo_distill.plan.preparation import Preparation
from nemo_distill.runs.folder import RunFolder
from nemo_distill.storage import home, in_units


@dataclasses.dataclass(frozen=True)
class Need:
    kind: str
    """`run`, `cache`, `home` or `hub`."""
    key: str
    """The setting that names the folder."""
    folder: Path
    size: int
    """Bytes, beyond what the folder holds of it already."""
    purpose: str
    remedy: str

    @property
    def nearest(self) -> Path:
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if not nearest.is_dir():
            raise BadInput(f"{self.key}: {nearest} is a file; give a folder")
        return nearest

    @property
    def free(self) -> int:
        return shutil.disk_usage(self.nearest).free


def run_size(plan: Plan) -> int:
    """The most that the run folder holds: the checkpoints, one being written, and the exports."""
    recipe, size, arch = plan.recipe, weight_bytes(plan.recipe), plan.models.student.arch
    exported = {None: size, "fp32": 4}.get(recipe.export.dtype, 2) * recipe.export.hf
    exports = arch.parameters * (size + exported * (3 if recipe.student.quantize else 1))
    saves, checkpoint = ceil_div(plan.steps or 10, recipe.train.save_every or 1), checkpoint_size(recipe, arch)
    kept = min(saves, recipe.train.keep_checkpoints) + bool(recipe.train.best)
    return kept * checkpoint + max(checkpoint if saves > kept else 0, exports)


def cache_size(plan: Plan, entries: int) -> int | None:
    """For one of several teachers this is a bound: it counts all rows."""
    targets = plan.survey.target_tokens
    return targets * 4 * entries if targets else None


def _held(folders: Iterable[Path]) -> int:
    return sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())


def preparation_needs(preparation: Preparation) -> Iterator[Need]:
    move = "set it to a folder on a larger disk"
    if size := sum(preparation.downloads.values()):
        yield Need("hub", "HF_HUB_CACHE", hub_cache(), size, "downloads", move)
    parts = {"tokenised data": preparation.tokens, "the student's start": preparation.start}
    if size := sum(parts.values()):
        yield Need("home", "NEMO_DISTILL_HOME", home(), size, " and ".join(n for n in parts if parts[n]), move)


def needs_of(plan: Plan) -> Iterator[Need]:
    """Answers of `generate` take a few bytes a token, and are left out."""
    run = RunFolder.of(plan.recipe)
    lasting = run.record().lasting_steps if plan.constraints.trains and run.is_started else []
    if lasting and (lasting[-1] == plan.steps or run.record().ended_early):
        return
    if plan.constraints.trains:
        size = run_size(plan) - _held(run.checkpoint(step) for step in run.checkpoint_steps() if step not in lasting)
        purpose = "checkpoints and exports"
        yield Need("run", "output_dir", run.path, max(size, 0), purpose, "lower train.keep_checkpoints")
    for cache in plan.teacher.caches:
        if not (plan.constraints.trains and cache.recorded()):
            size = max((cache_size(plan, int(cache.settings["k"])) or 0) - _held([cache.path]), 0)
            yield Need("cache", f"{cache.key}.cache.path", cache.path, size, "the cache", f"lower {cache.key}.cache.k")
    yield from preparation_needs(plan.preparation)


def require_space(needs: Iterable[Need]) -> None:
    """Folders on one disk share its room."""
    by_disk = collections.defaultdict(list)
    for need in needs:
        by_disk[need.nearest.stat().st_dev].append(need)
    for shared in by_disk.values():
        first, *others = sorted(shared, key=lambda need: -need.size)
        if sum(need.size for need in shared) > first.free:
            also = "".join(f", {need.key} {in_units(need.size)} on the same disk" for need in others if need.size)
            raise BadInput(
                f"{first.key}: {first.folder} needs {in_units(first.size)} more for {first.purpose}{also}, and "
                f"{in_units(first.free)} are free; make room, or {first.remedy}"
            )
