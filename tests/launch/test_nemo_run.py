"""The NeMo-Run experiment in scripts/."""

import os
import subprocess
import sys
from pathlib import Path

from nemo_distill.runs.folder import RunFolder
from tests import marks
from tests.launch.runs import STEPS, assert_identical, recipe_of
from tests.trial import Trial

SCRIPT = Path(__file__).parents[2] / "scripts" / "nemo_run_sweep.py"


def sweep(trial, *arguments):
    """Paths are relative, as NeMo-Run starts its tasks in another folder."""
    command = [sys.executable, SCRIPT, trial.file.name, "output_dir=my sweep", "--vary", "optim.lr", *arguments]
    environment = os.environ | {"NEMORUN_HOME": str(trial.file.parent / "nemo-run")}
    return subprocess.run(command, cwd=trial.file.parent, env=environment, capture_output=True, text=True)


def test_on_slurm_a_task_finishes_and_a_failed_one_fails_the_script(slurm, pair, one_process, tmp_path):
    trial = Trial.of(tmp_path, recipe_of(pair, STEPS))
    with RunFolder(tmp_path / "my sweep" / "optim.lr-0.5").lock():
        ended = sweep(trial, "3e-4", "0.5", "--slurm")
    [failure] = [line for line in ended.stderr.splitlines() if line.startswith("error:")]
    assert ended.returncode == 1
    assert "optim.lr-0.5 ended as FAILED" in failure
    assert_identical(Trial(tmp_path / "my sweep" / "optim.lr-3e-4.yaml"), one_process)


@marks.thorough
def test_on_this_machine_the_experiment_finishes(pair, tmp_path):
    ended = sweep(Trial.of(tmp_path, recipe_of(pair, 1)), "0.5")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert RunFolder(tmp_path / "my sweep" / "optim.lr-0.5").record().exported_step == 1
