"""Submitted jobs, on a real Slurm."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
from pathlib import Path

import yaml

from nemo_distill.data import survey
from tests import marks, tiny
from tests.launch.processes import meanwhile, ranks_of, started_with, steps_done, until
from tests.launch.runs import ENDLESS, STEPS, assert_equal_but_for_rounding, assert_identical, recipe_of
from tests.trial import Trial

AWKWARD = """it's "100%j" $(touch made) `touch made` $HOME #1, é"""
WRAPPER = Path(__file__).parents[2] / "scripts" / "distill.sbatch"


def submit(trial, capsys, *arguments):
    capsys.readouterr()
    assert trial.command("submit", *arguments) == 0
    return capsys.readouterr().out.strip()


def log_of(trial, job):
    return (trial.folder.logs / f"slurm-{job}.log").read_text()


def state_after_running(slurm, job):
    until(lambda: slurm.show(job, "state") not in ("RUNNING", "COMPLETING"))
    return slurm.show(job, "state")


def await_step(slurm, trial, job):
    ticks = itertools.count()  # Slurm is asked only now and then.
    until(lambda: steps_done(trial) or (next(ticks) % 50 == 0 and job not in slurm.active_jobs()))
    assert steps_done(trial), log_of(trial, job)


def test_a_signalled_job_on_two_nodes_requeues_and_equals_local_runs(
    slurm, pair, one_process, two_ranks, tmp_path, monkeypatch
):
    (folder := tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(tmp_path)
    data = {"train": str(shutil.copy(pair.data, folder))}
    section = {"time": "90m", "setup": ["echo 'set  up'"], "options": {"comment": AWKWARD + "\\"}}
    trial = Trial.of(folder, recipe_of(pair, STEPS, name=f"{AWKWARD}\nexit 9", data=data, slurm=section))

    def interrupt():
        [job] = slurm.active_jobs()
        trial.file.write_text("The job runs its own copy.")
        await_step(slurm, trial, job)
        slurm.ask("scancel", "--signal=USR1", job)
        assert state_after_running(slurm, job) == "PENDING", log_of(trial, job)
        saved = trial.folder.checkpoint_steps()
        # It would wait for two minutes. Nodes refuse a job in the second in which they ended it.
        slurm.ask("scontrol", "update", f"jobid={job}", "StartTime=now+3")
        return job, saved

    with meanwhile(interrupt, when=slurm.active_jobs) as results:
        code = trial.command("submit", "parallel.nodes=2", "--wait")
    [(job, [stopped_at])] = results
    log = log_of(trial, job)
    assert code == 0, log
    assert (slurm.show(job, "numnodes"), slurm.show(job, "restartcnt")) == ("2", "1")
    assert (slurm.show(job, "name"), slurm.show(job, "comment")) == (f"{AWKWARD} exit 9", AWKWARD + "\\")
    assert log.count("set  up") == 2
    assert log.count(f"Stopped after step {stopped_at} ") == log.count(f"resuming after step {stopped_at};") == 1
    assert not list(tmp_path.rglob("made"))
    assert_identical(trial, two_ranks)
    assert_equal_but_for_rounding(trial, one_process)


def test_scancel_saves_and_does_not_requeue(slurm, pair, tmp_path):
    trial = Trial.of(tmp_path, recipe_of(pair, ENDLESS))

    def cancel():
        [job] = slurm.active_jobs()
        await_step(slurm, trial, job)
        slurm.ask("scancel", job)
        return job

    with meanwhile(cancel, when=slurm.active_jobs) as results:
        code = trial.command("submit", "--wait")
    [job] = results
    assert code == 75, log_of(trial, job)
    assert (slurm.show(job, "state"), slurm.show(job, "restartcnt")) == ("CANCELLED", "0")
    assert trial.folder.checkpoint_steps() == [steps_done(trial)]
    assert not ranks_of(trial)


def test_a_failed_job_is_not_requeued_and_takes_its_dependants_with_it(slurm, pair, tmp_path, capsys):
    trial = Trial.of(tmp_path, recipe_of(pair, 1, parallel={"devices": 1}))
    first = submit(trial, capsys, "slurm.options={hold: true}")
    [first_copy] = trial.folder.logs.glob("run-*.yaml")
    second = submit(trial, capsys, "--after", first, "optim.lr=0.5", "train.accelerator=gpu")
    copies = [yaml.safe_load(file.read_text()) for file in trial.folder.logs.glob("run-*.yaml")]
    assert sorted(copy["optim"]["lr"] for copy in copies) == [3e-4, 0.5]
    assert "gpu:1" in slurm.show(second, "tres-per-node")

    first_copy.unlink()
    slurm.ask("scontrol", "release", first)
    until(lambda: not slurm.active_jobs())
    assert [slurm.show(job, "state") for job in (first, second)] == ["FAILED", "CANCELLED"]
    assert f"cannot read {first_copy}" in log_of(trial, first)


def test_wait_exits_as_the_job_does(slurm, pair, tmp_path, capsys):
    trial = Trial.of(tmp_path, recipe_of(pair, 1))
    assert trial.command("submit", "--wait", "slurm.setup=['(exit 7)']") == 7
    assert "FAILED, with exit code 7" in capsys.readouterr().err
    with meanwhile(slurm.cancel_all, when=slurm.active_jobs):
        assert trial.command("submit", "--wait", "slurm.options={hold: true}") == 1
    assert "CANCELLED" in capsys.readouterr().err


def test_a_job_that_loses_a_node_or_a_task_starts_again_a_bounded_number_of_times(slurm, pair, tmp_path, capsys):
    sections = {"parallel": {"nodes": 2, "devices": 1}, "slurm": {"retries": 2, "setup": [f"export MARK={tmp_path}"]}}
    trial = Trial.of(tmp_path, recipe_of(pair, ENDLESS, **sections))
    job, log = submit(trial, capsys), lambda: "".join(log.read_text() for log in trial.folder.logs.glob("slurm-*"))

    def lose_a_node():
        assert slurm.steps_on("n2")
        slurm.ask("scontrol", "update", "nodename=n2", "state=down", "reason=test")
        state_after_running(slurm, job)
        # A node that returns with the old step is told to kill the job's steps, and would kill the next one too.
        until(lambda: not slurm.steps_on("n2"))
        slurm.ask("scontrol", "update", "nodename=n2", "state=resume")

    def kill_the_tasks():
        for process in set(started_with("MARK", tmp_path)) & set(started_with("SLURM_STEP_NUM_TASKS", 2)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    for start, (harm, state) in enumerate(
        ((lose_a_node, "PENDING"), (kill_the_tasks, "PENDING"), (kill_the_tasks, "FAILED"))
    ):
        until(lambda start=start: log().count("Checking") > start or job not in slurm.active_jobs())
        harm()
        assert state_after_running(slurm, job) == state, log()
        slurm.ask("scontrol", "update", f"jobid={job}", "StartTime=now+2", check=False)
    assert "slurm.retries=2 allows no further start" in log()


def test_preparation_gets_a_job_without_gpus_or_a_warning(slurm, pair, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(survey, "SMALL_BYTES", 0)
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / "home"))
    section = {"options": {"hold": True, "gres": "gpu:1", "gpus_per_node": False}, "prepare_options": {"hold": False}}
    trial = Trial.of(tmp_path, recipe_of(pair, 1, slurm=section) | {"train": {"steps": 1, "accelerator": "gpu"}})
    for arguments in (["--no-prepare"], ["slurm.prepare_options.partition=absent"]):
        assert trial.command("submit", *arguments) == 0
        assert "ranks will wait through tokenising" in capsys.readouterr().err
        assert len(slurm.active_jobs()) == 1
        slurm.cancel_all()

    job = submit(trial, capsys)
    first = str(int(job) - 1)
    assert slurm.show(job, "dependency").startswith(f"afterok:{first}")
    assert ["gpu" in slurm.show(number, "tres-per-node") for number in (first, job)] == [False, True]
    until(lambda: first not in slurm.active_jobs())
    assert slurm.show(first, "state") == "COMPLETED", log_of(trial, first)
    assert int(submit(trial, capsys)) == int(job) + 1  # Nothing is left to prepare.


def test_slurms_refusal_is_shown(slurm, pair, tmp_path, capsys):
    assert Trial.of(tmp_path, recipe_of(pair, 1)).command("submit", "slurm.partition=absent") == 2
    assert "invalid partition" in capsys.readouterr().err.lower()


def test_a_job_whose_time_ends_before_it_saves_is_not_requeued(slurm, pair, tmp_path):
    trial = Trial.of(tmp_path, recipe_of(pair, 1, slurm={"time": "2m", "options": {"signal": False}}))

    def warn():
        [job] = slurm.active_jobs()
        until(lambda: any("Checking" in log.read_text() for log in trial.folder.logs.glob("slurm-*")))
        slurm.ask("scancel", "--signal=USR1", job)
        return job

    with meanwhile(warn, when=slurm.active_jobs) as results:
        assert trial.command("submit", "--wait") == 1
    assert "raise slurm.time" in log_of(trial, results[0])


def test_a_job_whose_teacher_stays_away_is_not_requeued_for_ever(slurm, pair, tmp_path):
    with socket.socket() as closed:  # It holds the port, and does not listen.
        closed.bind(("127.0.0.1", 0))
        teacher = {"url": f"http://127.0.0.1:{closed.getsockname()[1]}/v1", "timeout": 0.1}
        trial = Trial.of(tmp_path, recipe_of(pair, STEPS) | {"teacher": teacher})
        assert trial.command("submit", "--wait") == 75
    assert "is not requeued" in next(trial.folder.logs.glob("slurm-*.log")).read_text()


def test_the_plain_wrapper_requeues_on_75_alone(slurm, pair, tmp_path):
    trial, log = Trial.of(tmp_path, recipe_of(pair, ENDLESS)), tmp_path / "log"
    sbatch = ("sbatch", "--parsable", "--ntasks-per-node=1", "--gpus-per-node=1", f"--output={log}", WRAPPER)
    job = slurm.ask(*sbatch, trial.file, "optim.lr=not a number")
    until(lambda: not slurm.active_jobs())
    assert slurm.show(job, "state") == "FAILED"
    assert "'optim.lr=not a number'" in log.read_text()

    for options, state in ((["--signal=USR1"], "PENDING"), ([], "CANCELLED")):
        log.write_text("")
        job = slurm.ask(*sbatch, trial.file)
        until(lambda: "Checking" in log.read_text())
        slurm.ask("scancel", *options, job)
        assert state_after_running(slurm, job) == state


def test_verify_runs_on_two_nodes_with_the_cpus_and_memory_that_it_books(slurm, pair, tmp_path, capsys):
    sections = {"data": {"train": "absent.jsonl"}, "parallel": {"nodes": 2, "devices": 1, "pipeline": 2}}
    trial = Trial.of(tmp_path, recipe_of(pair, ENDLESS, **sections))
    job = submit(trial, capsys, "--command", "verify", "--wait")
    assert "All 12 checks passed." in log_of(trial, job)
    assert [slurm.show(job, field) for field in ("numcpus", "minmemory", "timelimit")] == ["16", "4G", "20:00"]


def test_a_job_asks_for_no_more_than_the_nodes_have(slurm, pair, tmp_path, capsys):
    trial = Trial.of(tmp_path, recipe_of(pair, 1, slurm={"options": {"hold": True}}))
    for devices, cpus, memory in ((1, "4", "13G"), (2, "8", "15200M")):  # A GPU's share is 4 CPUs.
        job = submit(trial, capsys, "train.accelerator=gpu", f"parallel.devices={devices}")
        assert [slurm.show(job, field) for field in ("numcpus", "minmemory")] == [cpus, memory]


def test_the_partitions_gpus_are_held_against_the_plan(slurm, pair, tmp_path, capsys):
    large = ("train.accelerator=gpu", "data.seq_length=4000000", "train.micro_batch_size=4")
    trial = Trial.of(tmp_path, recipe_of(pair, 1))
    assert trial.command("submit", *large) == 2
    assert "and has 20.2 GiB" in capsys.readouterr().err
    assert not slurm.active_jobs()


@marks.thorough
def test_generate_on_two_nodes_writes_what_one_process_does(slurm, pair, tmp_path, capsys):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "p" * count} for count in range(1, 6)])
    sections = {"data": {"train": str(rows)}, "sampling": {"max_new_tokens": 5, "samples": 2, "batch_size": 2}}
    trial, here, there = (
        Trial.of(tmp_path, recipe_of(pair, 1, **sections)),
        tmp_path / "a.jsonl",
        tmp_path / "b c.jsonl",
    )
    assert trial.command("generate", "--to", here, "parallel.devices=1") == 0
    job = submit(trial, capsys, "--command", "generate", "--to", there, "--wait", "parallel={nodes: 2, devices: 1}")
    assert "wrote 10 answers to 5 prompts" in log_of(trial, job) and there.read_text() == here.read_text()
