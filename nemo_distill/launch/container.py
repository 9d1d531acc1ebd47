"""What a pyxis container must see of the host."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from nemo_distill.errors import BadInput
from nemo_distill.hf.folder import read_object
from nemo_distill.hub import hub_cache
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.generation import Generate
from nemo_distill.storage import home

CODE = "/opt/nemo-distill"
"""The folder in the container that holds the package."""

# pyxis splits its list at commas and colons, and enroot reads each mount as a line of fstab, through a shell.
_UNMOUNTABLE = re.compile(r"""[\s,:"'`$\\#]""")


def caches() -> dict[str, Path]:
    """The folders that `prepare` fills, by the variables that name them."""
    from huggingface_hub import constants

    return {"NEMO_DISTILL_HOME": home(), "HF_HOME": Path(constants.HF_HOME).absolute(), "HF_HUB_CACHE": hub_cache()}


def written_folders(recipe: Recipe, order: Generate | None = None) -> list[Path]:
    """Those that the job writes to. They must exist before they can be mounted."""
    cache = map(Path, recipe.teacher_caches.values())
    return [Path(recipe.output_dir), *cache, *([order.to.parent] if order else []), *caches().values()]


def _holder(location: str) -> Path:
    """The file or folder that holds all that a location stands for."""
    path = Path(location)
    if path.exists():
        return path.parent if path.suffix in (".bin", ".idx") else path
    return next(parent for parent in path.parents if parent.exists())  # a glob, or the prefix of a .bin/.idx pair


def _base_of_adapter(location: str) -> str | None:
    file = Path(location) / "adapter_config.json"
    base = read_object(file, "teacher.weights").get("base_model_name_or_path") if file.exists() else None
    if base and os.path.isdir(base) and not os.path.isabs(base):
        raise BadInput(f"{file}: a container starts in another folder; make base_model_name_or_path absolute")
    return str(base) if base and os.path.isdir(base) else None


def _read_paths(recipe: Recipe, command: str) -> Iterator[Path]:
    sources = [
        path for one in (*recipe.data.train, *(recipe.data.validation or ())) for path in (one.path, one.context)
    ]
    score = recipe.eval.score_file and os.path.dirname(recipe.eval.score_file)  # with the modules beside it
    teachers = [teacher.weights for teacher in recipe.named_teachers.values() if teacher.weights]
    models = (*teachers, *map(_base_of_adapter, teachers), recipe.student.weights, recipe.tokenizer)
    own = (recipe.teacher.tokenizer, recipe.teacher.chat_template) if recipe.teacher else ()
    locations = [*sources, *models, *own, recipe.data.chat_template, score]
    if command == "verify":  # It reads the configs of the models that are there, and nothing else.
        locations = [model for model in models if model and os.path.exists(model)]
    for location in locations:
        if location and location.startswith("/") and "{%" not in location and "{{" not in location:
            yield _holder(location)
            # A snapshot from the hub, for one, holds only links to files that lie elsewhere.
            path = Path(location)
            inside = path.rglob("*") if path.is_dir() else map(Path, glob.glob(location, recursive=True))
            yield from (entry.resolve().parent for entry in inside if entry.is_symlink() and entry.exists())


def _given(mount: str) -> tuple[str, ...]:
    """An entry of `slurm.mounts` as source, target and, perhaps, flags."""
    source, *rest = mount.split(":")
    source = os.path.expanduser(os.path.expandvars(source))
    parts = (source, *(rest or [source]))
    if len(parts) > 3 or not all(part.startswith("/") for part in parts[:2]):
        raise BadInput(f"slurm.mounts: {mount!r} is not a mount; write /path, /source:/target or /source:/target:ro")
    return parts


def mounts(recipe: Recipe, command: str = "run", order: Generate | None = None) -> list[str]:
    """As `source:target`. Each path of the recipe keeps its name, so that the recipe means the same inside."""
    given = [_given(mount) for mount in recipe.slurm.mounts]
    covered = [Path(target) for _, target, *_ in given]
    paths = (*written_folders(recipe, order), *_read_paths(recipe, command))
    needed = {form for path in paths for form in (path, path.resolve())}
    own = []
    for path in sorted(needed):
        if path == Path("/"):
            raise BadInput("slurm.container: a path of the recipe would need / mounted; move its files into a folder")
        if not any(path.is_relative_to(other) for other in covered):
            covered.append(path)
            own.append((str(path), str(path)))
    every = [(str(Path(__file__).parents[1]), f"{CODE}/nemo_distill"), *own, *given]
    for part in (part for mount in every for part in mount):
        if found := _UNMOUNTABLE.search(part):
            raise BadInput(
                f"slurm.container: pyxis cannot mount {part!r}, as it holds {found[0]!r}; rename it, or put a folder "
                "above it in slurm.mounts"
            )
    return [":".join(mount) for mount in sorted(every, key=lambda mount: Path(mount[1]))]  # outer ones first
