"""Replacing a folder's files loses none that is not ours, wherever it is interrupted."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_distill import manifest
from nemo_distill.shared import built_once

NAMES = st.sets(st.sampled_from(["config.json", "model.safetensors", "weights/common.pt", "README.md", ".git/HEAD"]))


def write(folder, names, mark):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{mark} {name}")
    folder.mkdir(exist_ok=True)
    return folder


def contents(folder):
    return {file.read_text() for file in folder.rglob("*") if file.is_file() and file.name != manifest.NAME}


class Crash(Exception):
    pass


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(NAMES, NAMES, NAMES, st.sampled_from([3, 5]), st.booleans(), st.integers(0, 8))
def test_nothing_is_lost_but_our_own_unchanged_copy_of_the_same_model(
    tmp_path_factory, old, users, new, step, sealed, moves
):
    root = tmp_path_factory.mktemp("run")
    folder = write(root / "hf", old, "old")
    if sealed:
        manifest.seal(folder, 3)
    write(folder, users, "the user's")
    precious = {text for text in contents(folder) if "user" in text or step != 3 or not sealed}
    if "model.safetensors" in (old & new) - users:  # other weights for the same step
        precious = contents(folder)

    def replace():
        shutil.rmtree(root / "draft", ignore_errors=True)
        manifest.seal(write(root / "draft", new, "new"), step)
        manifest.replace_files(folder, root / "draft", root / "exports", assumed_step=3)

    def move(source, target, left=iter(range(moves)), move=shutil.move):  # noqa: B008
        if next(left, None) is None:
            raise Crash
        move(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "move", move)
        try:
            replace()
        except Crash:
            patch.undo()
            replace()
    assert precious <= contents(folder) | contents(root / "exports")
    assert {f"new {name}" for name in new} <= contents(folder)
    assert not manifest.Manifest.of(folder).damage(folder)
    if sealed:
        assert {f"the user's {name}" for name in (users - old - new) & {"README.md", ".git/HEAD"}} <= contents(folder)
        assert not any(text.startswith("old") for text in contents(folder)) or step == 3


def test_a_checkpoint_goes_without_the_users_files_or_a_links_target(tmp_path):
    for name in ("sealed", "released", "target"):
        write(tmp_path / name, ["weights/__0_0.distcp", "weights/.metadata"], name)
    manifest.seal(tmp_path / "sealed")
    (tmp_path / "link").symlink_to(tmp_path / "target")
    for name in ("sealed", "released"):
        write(tmp_path / name, ["weights/notes.txt"], name)
    for name in ("sealed", "released", "link"):
        manifest.remove_checkpoint(tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {"sealed.rest", "released.rest", "target"}
    assert contents(tmp_path / "sealed.rest") == {"sealed weights/notes.txt"}
    assert len(contents(tmp_path / "target")) == 2


@pytest.mark.parametrize("victim", ["tokens.bin", manifest.NAME])
@pytest.mark.parametrize("harm", ["zeroed", "cut", "purged"])
def test_a_shared_folder_is_built_once_and_again_after_damage(tmp_path, victim, harm):
    builds = []

    def ready():
        return built_once(tmp_path / "shared", lambda draft: builds.append(write(draft, ["tokens.bin"], "right")))

    file = ready() and ready() / victim
    assert len(builds) == 1
    if harm == "purged":
        file.unlink()
    else:
        file.write_bytes(bytes(file.stat().st_size) if harm == "zeroed" else file.read_bytes()[:5])
    assert contents(ready()) == {"right tokens.bin"} and len(builds) == 2
