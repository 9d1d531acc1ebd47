import contextlib
import shutil
import subprocess

import pytest

from tests.launch.processes import meanwhile, ranks_of
from tests.launch.runs import STEPS, assert_identical, recipe_of
from tests.trial import Trial


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_is_named_and_the_same_command_goes_on(pair, two_ranks, small_disk, capsys):
    trial = Trial.of(small_disk, recipe_of(pair, STEPS, parallel={"devices": 2}))
    command, filler = ("run", "train.save_every=6"), small_disk / "filler"

    def fill():
        with contextlib.suppress(OSError):
            filler.write_bytes(bytes(16 << 20))

    with meanwhile(fill, when=trial.folder.checkpoint_steps):
        assert trial.command(*command) == 1
    shown = capsys.readouterr().err
    assert shown.count("error:") == 1
    assert "No space left on device" in shown
    assert not ranks_of(trial)
    assert trial.command(*command) == 2
    assert "make room" in capsys.readouterr().err

    filler.unlink()
    assert trial.command(*command) == 0
    assert "resuming after step" in capsys.readouterr().out
    assert_identical(trial, two_ranks)
