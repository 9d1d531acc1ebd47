"""Results that are built once under `NEMO_DISTILL_HOME`, shared between runs, and built again if they are damaged."""

from collections.abc import Callable
from pathlib import Path

from nemo_distill.manifest import Manifest, seal
from nemo_distill.storage import flush, locked, remove_folder, scratch_for


def is_whole(folder: Path, trusts_unsealed: bool = False) -> bool:
    """`trusts_unsealed`: a folder without a manifest counts, as it is dear to build and is checked as it is read."""
    manifest = Manifest.of(folder)
    return not manifest.damage(folder) if manifest else trusts_unsealed and folder.exists()


def built_once(folder: Path, build: Callable[[Path], object], trusts_unsealed: bool = False) -> Path:
    """`folder`, filled by `build` unless it is whole. Of several processes one builds and the others wait."""
    if not is_whole(folder, trusts_unsealed):
        with locked(folder.with_name(f".{folder.name}.lock")):
            if not is_whole(folder, trusts_unsealed):
                remove_folder(folder)
                with scratch_for(folder) as draft:
                    build(draft)
                    seal(draft)
                    draft.rename(folder)
                    flush(folder.parent)
    return folder
