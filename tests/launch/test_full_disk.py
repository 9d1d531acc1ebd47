import contextlib
import json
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


def test_an_export_to_a_full_disk_says_so_and_can_be_repeated(two_ranks, small_disk, capsys):
    filler, free = small_disk / "filler", shutil.disk_usage(small_disk).free
    size = sum(file.stat().st_size for file in (two_ranks.path / "student").rglob("*"))
    for room in (size // 2, size * 3 // 2):  # in the first folder, and in the second
        filler.write_bytes(bytes(free - room))
        assert two_ranks.command("export", "--to", small_disk / "model") == 1
        assert "No space left on device" in capsys.readouterr().err
        filler.unlink()
    assert two_ranks.command("export", "--to", small_disk / "model") == 0
    assert (small_disk / "model" / "hf" / "config.json").exists()


def test_a_read_only_run_is_scored_and_exported(two_ranks, small_disk, tmp_path_factory, capsys):
    trial = Trial(small_disk / "run.yaml")
    shutil.copytree(two_ranks.path, trial.path, ignore=shutil.ignore_patterns("student"))
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    assert trial.command("eval", "--json", "--samples", 0) == 0
    assert json.loads(capsys.readouterr().out)["kl"] == pytest.approx(trial.rows("validation")[-1]["kl"], rel=1e-4)
    assert trial.command("export") == 2
    assert "give --to" in capsys.readouterr().err
    assert trial.command("export", "--to", to := tmp_path_factory.mktemp("exported")) == 0
    assert (to / "hf" / "model.safetensors").read_bytes() == (trial.path / "hf" / "model.safetensors").read_bytes()
