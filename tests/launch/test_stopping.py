"""Signals, time limits and failures, with the launcher in this process."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

from nemo_distill.errors import RankLost, Stopped
from nemo_distill.launch import watch
from nemo_distill.launch.stopping import stoppable
from tests.launch.processes import ranks_of, started_with, steps_done, until, while_training
from tests.launch.runs import ENDLESS, recipe_of
from tests.trial import Trial


@pytest.fixture
def endless(pair, tmp_path):
    return Trial.of(tmp_path, recipe_of(pair, ENDLESS, parallel={"devices": 2}))


def assert_stopped_with_all_saved(trial, capsys):
    step = steps_done(trial)
    assert [row["step"] for row in trial.rows()] == list(range(1, step + 1))
    assert trial.folder.checkpoint_steps()[-1] == step
    assert capsys.readouterr().err.count(f"Stopped after step {step} ") == 1
    assert not ranks_of(trial)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_to_a_rank_or_the_launcher_saves(endless, capsys, number):
    handler = signal.getsignal(number)
    for victim in (lambda: ranks_of(endless)[number % 2], os.getpid):
        with while_training(endless, lambda victim=victim: os.kill(victim(), number)):
            assert endless.command("run") == 75
        assert_stopped_with_all_saved(endless, capsys)
    assert signal.getsignal(number) is handler


def test_a_second_ctrl_c_does_not_wait(endless, capsys):
    def insist():
        os.kill(ranks_of(endless)[1], signal.SIGSTOP)  # The step will never end.
        os.kill(os.getpid(), signal.SIGINT)
        until(lambda: "Stopping after this step" in capsys.readouterr().out)
        os.kill(os.getpid(), signal.SIGINT)

    with while_training(endless, insist):
        assert endless.command("run") == 75
    assert not endless.folder.checkpoint_steps()
    assert not ranks_of(endless)


def test_a_frozen_rank_is_named_and_a_signal_or_the_timeout_ends_the_run(endless, capsys, monkeypatch):
    monkeypatch.setattr(watch, "FROZEN_SECONDS", 5)

    def freeze_and_signal():
        os.kill(ranks_of(endless)[1], signal.SIGSTOP)
        until(lambda: "No sign of life from rank 1" in capsys.readouterr().out)
        os.kill(os.getpid(), signal.SIGTERM)

    with while_training(endless, freeze_and_signal):
        assert endless.command("run") == 75
    assert not ranks_of(endless)
    endless.folder.metrics.path.unlink()
    with while_training(endless, lambda: os.kill(ranks_of(endless)[0], signal.SIGSTOP)):
        assert endless.command("run", "parallel.devices=1", "parallel.timeout=5s") == 1
    assert "more than parallel.timeout" in capsys.readouterr().err


def test_a_signal_while_the_command_line_is_imported_gives_75(endless):
    command = [sys.executable, "-X", "importtime", "-m", "nemo_distill", "run", endless.file]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        assert any("typer" in line or "pydantic" in line for line in launcher.stderr)
        launcher.terminate()
        assert "Stopped." in launcher.stderr.read()
    assert launcher.returncode == 75


def test_no_library_can_take_a_signal_for_an_error_of_its_own():
    with pytest.raises(Stopped), stoppable(), contextlib.suppress(Exception):
        signal.raise_signal(signal.SIGTERM)


def test_the_time_limit_and_the_end_of_the_allocation_save(endless, capsys, monkeypatch):
    assert endless.command("run", "train.time_limit=2s") == 75
    assert_stopped_with_all_saved(endless, capsys)
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 2))
    assert endless.command("run") == 75
    assert_stopped_with_all_saved(endless, capsys)


def test_two_runs_cannot_share_a_folder_and_a_killed_rank_stops_all(endless, capsys, monkeypatch):
    def intrude():
        code = endless.command("run")
        os.kill(ranks_of(endless)[1], signal.SIGKILL)
        return code

    monkeypatch.setenv(RankLost.CODE_VARIABLE, "76")  # as the script of `submit` does
    with while_training(endless, intrude) as codes:
        assert endless.command("run") == 76
    refusal, failure = capsys.readouterr().err.splitlines()
    assert codes == [2]
    assert "another run is using" in refusal
    assert "rank 1 was killed" in failure
    assert not ranks_of(endless)


def test_one_ranks_error_stops_all_and_shows_once(pair, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv(RankLost.CODE_VARIABLE, "76")  # Another start would meet the same error.
    trial = Trial.of(tmp_path, recipe_of(pair, 2, parallel={"devices": 2}))
    (blocked := trial.folder.logs / "train-rank1.log").mkdir(parents=True)
    assert trial.command("run") == 1
    shown = capsys.readouterr().err
    assert shown.count("error:") == shown.count("rank 1 failed: IsADirectoryError") == 1
    assert not ranks_of(trial)
    blocked.rmdir()
    trial.run()


def test_a_killed_launcher_leaves_no_process_and_no_lock(endless, tmp_path):
    command = [sys.executable, "-m", "nemo_distill", "run", endless.file]
    with subprocess.Popen(command, env=os.environ | {"NEMO_DISTILL_TEST": str(tmp_path)}) as launcher:
        try:
            until(lambda: steps_done(endless) or launcher.poll() is not None)
            assert len(started_with("NEMO_DISTILL_TEST", tmp_path)) >= 4  # launcher, server and two ranks
        finally:
            launcher.kill()
    until(lambda: not started_with("NEMO_DISTILL_TEST", tmp_path))
    assert endless.command("run", "train.time_limit=0.001s") == 75
