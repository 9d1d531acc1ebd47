"""Runs among the tasks of `torchrun` and `srun`."""

import dataclasses
import os
import signal
import subprocess
import sys
import types

import pytest

from nemo_distill import BadInput, RunFailed, Stopped
from nemo_distill.launch import follower
from nemo_distill.launch.follower import follow
from nemo_distill.launch.tasks import this_task
from tests.launch.processes import meanwhile, ranks_of, steps_done, while_training
from tests.launch.runs import ENDLESS, STEPS, assert_equal_but_for_rounding, assert_identical, recipe_of
from tests.trial import Trial


def test_torchrun_with_two_ranks_equals_one_process(pair, one_process, two_ranks, tmp_path):
    trial = Trial.of(tmp_path, recipe_of(pair, STEPS))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ended = subprocess.run(
        [*torchrun, "--nproc-per-node=2", "-m", "nemo_distill", "run", trial.file], capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("Starting 2 CPU ranks") == 1
    assert_identical(trial, two_ranks)
    assert_equal_but_for_rounding(trial, one_process)


@pytest.fixture
def second_task(monkeypatch, tmp_path):
    """Makes this process the first task on two nodes, and gives the second, for a thread to play."""
    variables = {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
    for name, value in (variables | {"TORCHELASTIC_RUN_ID": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    return dataclasses.replace(this_task(), number=1)


def test_a_signal_to_a_later_task_alone_saves(pair, tmp_path, second_task, capsys):
    trial = Trial.of(tmp_path, recipe_of(pair, ENDLESS))
    with (
        meanwhile(lambda: trial.command("run")) as codes,
        while_training(trial, lambda: os.kill(os.getpid(), signal.SIGTERM)),
        pytest.raises(Stopped, match=r"^$"),
    ):
        follow(second_task, 600)
    assert codes == [75]
    assert trial.folder.checkpoint_steps() == [steps_done(trial)]


def test_a_rank_killed_on_another_node_stops_all_and_shows_once(pair, tmp_path, second_task, capsys):
    trial = Trial.of(tmp_path, recipe_of(pair, ENDLESS))
    with (
        meanwhile(lambda: trial.command("run")) as codes,
        while_training(trial, lambda: os.kill(ranks_of(trial)[1], signal.SIGKILL)),
        pytest.raises(RunFailed, match=r"^$"),
    ):
        follow(second_task, 600)
    assert codes == [1]
    [message] = capsys.readouterr().err.splitlines()
    assert "rank 1 was killed" in message
    assert not ranks_of(trial)


def test_weights_that_another_node_lacks_get_a_copy_in_the_shared_home(
    pair, two_ranks, tmp_path, second_task, monkeypatch
):
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / "home"))
    sees = types.SimpleNamespace(exists=lambda file: file.parent != pair.teacher)
    monkeypatch.setattr(follower, "os", types.SimpleNamespace(path=sees))
    trial = Trial.of(tmp_path, recipe_of(pair, 1))
    with meanwhile(lambda: trial.command("run")) as codes:
        follow(second_task, 600)
    assert codes == [0] and len(list(tmp_path.glob("home/models/converted-*"))) == 1
    assert trial.rows()[0]["loss"] == two_ranks.rows()[0]["loss"]


def test_tasks_that_contradict_the_recipe_are_refused(pair, tmp_path, second_task, capsys):
    trial = Trial.of(tmp_path, recipe_of(pair, 1, parallel={"nodes": 3}))
    with meanwhile(lambda: trial.command("run")) as codes, pytest.raises(BadInput):
        follow(second_task, 600)
    assert codes == [2]
    assert "parallel.nodes=3" in capsys.readouterr().err


def test_srun_must_place_its_tasks_in_blocks(slurm):
    program = "from nemo_distill.launch.tasks import this_task; this_task()"
    command = ["srun", "--nodes=2", "--ntasks=4", "--distribution=cyclic", sys.executable, "-c", program]
    assert "give it --ntasks-per-node" in subprocess.run(command, capture_output=True, text=True).stderr
