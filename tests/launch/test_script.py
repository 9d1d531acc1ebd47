"""The script that `submit --dry-run` prints. These tests need no Slurm."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nemo_distill
from nemo_distill import load_recipe
from nemo_distill.launch import container
from nemo_distill.storage import home
from nemo_distill.workflows.submit import for_cluster
from tests.launch.runs import recipe_of
from tests.trial import Trial

IMAGE = "nvcr.io#nvidia/nemo:25.11"


@pytest.fixture
def trial(pair, tmp_path):
    return Trial.of(tmp_path, recipe_of(pair, 1))


@pytest.fixture
def script(trial, capsys, monkeypatch):
    bash = shutil.which("bash")
    monkeypatch.setenv("PATH", "")  # Wherever this runs, no cluster says what nodes it has.

    def printed(*arguments):
        capsys.readouterr()
        assert trial.command("submit", "--dry-run", *arguments) == 0
        text = capsys.readouterr().out
        assert text.startswith("#!/bin/bash\n")
        subprocess.run([bash, "-n"], input=text, text=True, check=True)
        return text

    return printed


def options_of(text):
    lines = [shlex.split(line)[1] for line in text.splitlines() if line.startswith("#SBATCH")]
    return dict(line.removeprefix("--").partition("=")[::2] for line in lines)


def srun_of(text):
    return shlex.split(text[text.index("\nsrun ") : text.index(" || status=$?")].replace("\\\n", ""))


def test_the_layout_decides_what_is_booked_and_nothing_is_written(script, trial):
    options = options_of(script("train.accelerator=auto", "parallel={nodes: 2, devices: 4, tensor: 2}"))
    assert [options[name] for name in ("nodes", "ntasks-per-node", "gpus-per-node")] == ["2", "4", "4"]
    options = options_of(text := script("parallel.pipeline=2"))
    assert (options["ntasks-per-node"], options["open-mode"]) == ("2", "append")
    assert "gpus-per-node" not in options
    assert f"export NEMO_DISTILL_HOME={home()}\n" in text
    assert srun_of(text)[-5:-1] == [sys.executable, "-m", "nemo_distill", "run"]
    assert not trial.path.exists()


def test_cpus_and_memory_are_asked_for_unless_the_options_do(script):
    on_gpus = ("train.accelerator=gpu", "parallel.devices=8", "train.global_batch_size=8")
    options = options_of(text := script(*on_gpus))
    assert (options["cpus-per-task"], options["mem"]) == ("8", f"{80 * 1024}M")
    assert "--cpus-per-task=8" in srun_of(text)
    assert not {"cpus-per-task", "mem"} & set(
        options_of(script(*on_gpus, "slurm.options={exclusive: true, mem_per_gpu: 9G}"))
    )


def test_the_frozen_recipe_leaves_auto_to_the_compute_node(trial):
    given = load_recipe(trial.file, ["train.accelerator=auto", "train.precision=auto", "parallel.tensor=2"])
    frozen = for_cluster(given)
    assert (frozen.train.accelerator, frozen.train.precision, frozen.parallel.devices) == ("auto", "auto", 2)


@pytest.mark.parametrize(
    ("override", "time", "signal"),
    [
        ("slurm.time=4:00:00", "04:00:00", "USR1@300"),
        ("slurm.time=1-12", "36:00:00", "USR1@300"),
        ("slurm.time=590s", "00:10:00", "USR1@60"),
        ("slurm.options.time=20", "20", "USR1@120"),
    ],
)
def test_the_warning_suits_the_jobs_length(script, override, time, signal):
    options = options_of(script(override))
    assert (options["time"], options["signal"]) == (time, signal)


def test_options_add_replace_and_remove(script):
    given = "{gpus_per_node: false, gres: 'gpu:1', exclusive: true, --cpus-per-task: 1, qos: null, requeue: false}"
    options = options_of(text := script("train.accelerator=gpu", f"slurm.options={given}"))
    assert (options["gres"], options["exclusive"]) == ("gpu:1", "")
    assert not {"gpus-per-node", "qos", "requeue"} & set(options)
    assert "--cpus-per-task=1" in srun_of(text)
    assert "scontrol requeue" not in text


def test_a_run_may_wait_for_the_job_that_fills_its_cache(script, trial, tmp_path):
    cache = f"teacher.cache.path={tmp_path}/cache"
    assert srun_of(script(cache, "--command", "cache"))[-2] == "cache"
    assert trial.command("submit", "--dry-run", cache) == 2
    options = options_of(script(cache, "--after", "12", "slurm.options.dependency=singleton"))
    assert options["dependency"] == "afterok:12,singleton"


def test_a_container_sees_the_package_the_caches_and_every_path(script, trial, pair, tmp_path):
    for name in ("shards", "linked", "blobs"):
        (tmp_path / name).mkdir()
    shutil.copy(pair.data, tmp_path / "shards" / "a.jsonl")
    (tmp_path / "linked" / "b.jsonl").symlink_to(shutil.copy(pair.data, tmp_path / "blobs"))
    sources = f"data.train=['{tmp_path}/shards/*.jsonl', {tmp_path}/linked]"
    srun = srun_of(script(f"slurm.container='{IMAGE}'", "slurm.mounts=[/a, '/b:/c:ro']", sources))
    [mounts] = [word.partition("=")[2].split(",") for word in srun if word.startswith("--container-mounts=")]
    assert f"--container-image={IMAGE}" in srun
    assert {f"{Path(nemo_distill.__file__).parent}:{container.CODE}/nemo_distill", "/a:/a", "/b:/c:ro"} <= set(mounts)
    kept = [source for source, target, *_ in (mount.split(":") for mount in mounts) if source == target]
    inputs = (pair.teacher, pair.student, pair.data, *(tmp_path / name for name in ("shards", "linked", "blobs")))
    for path in (*inputs, trial.path, *container.caches().values()):
        assert any(path.is_relative_to(source) for source in kept), path


def test_a_folder_that_pyxis_cannot_mount_may_lie_in_one_that_it_can(script, trial, tmp_path, capsys):
    overrides = ("slurm.container=image", f"output_dir={tmp_path}/a,b")
    assert trial.command("submit", "--dry-run", *overrides) == 2
    assert "a,b', as it holds ','" in capsys.readouterr().err
    assert srun_of(script(*overrides, f"slurm.mounts=[{tmp_path}]"))[-1].startswith(f"{tmp_path}/a,b/logs/")


@pytest.mark.parametrize("name", ["a b", "it's", '"q"', "$(touch x)", "100%j", "#1", "a;b&c"])
def test_users_text_stays_text(script, tmp_path, name):
    quoted = name.replace("'", "''")
    text = script(f"name='{quoted}'", f"output_dir='{tmp_path}/{quoted}'")
    options = options_of(text)
    assert options["job-name"] == name
    assert options["output"] == f"{tmp_path}/{name.replace('%', '%%')}/logs/slurm-%j.log"
    assert Path(srun_of(text)[-1]).parent == tmp_path / name / "logs"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (['slurm.account="a\\n#SBATCH --nodes=9"'], "--account cannot hold a line break"),
        (['output_dir="a\\nb"'], "output_dir: Slurm cannot write its log"),
        (["output_dir=a\\b"], "output_dir: Slurm cannot write its log"),
        (["--after", "1; ls"], "is not a job's number"),
        (["slurm.container=image", "slurm.mounts=[relative]"], "is not a mount"),
        (["slurm.container=image", "slurm.mounts=['/a,/b']"], "cannot mount '/a,/b'"),
        (["parallel.tensor=3"], "parallel.tensor=3"),
    ],
)
def test_refusals(trial, capsys, arguments, message):
    assert trial.command("submit", "--dry-run", *arguments) == 2
    shown = capsys.readouterr()
    assert message in shown.err
    assert not shown.out


def test_a_folder_named_like_a_variable_is_refused(trial, tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "${HOME}").mkdir()
    monkeypatch.chdir(folder)
    assert trial.command("submit", "--dry-run", "output_dir=run") == 2
    assert "would take for a variable" in capsys.readouterr().err


def test_too_little_memory_is_refused_if_it_is_certain(trial, capsys):
    huge = ("data.seq_length=1000000", "train.global_batch_size=65536", "train.micro_batch_size=65536")
    assert trial.command("submit", "--dry-run", *huge) == 2
    assert "a rank needs about" in capsys.readouterr().err


def test_a_named_gpu_is_held_against_the_plan_unless_the_user_insists(script, trial, capsys):
    large = (
        "train.accelerator=gpu",
        "data.seq_length=1000000",
        "train.global_batch_size=64",
        "train.micro_batch_size=64",
    )
    script(*large)  # An unknown GPU may be large enough.
    for named in ("hardware.gpu=H100", "hardware.gpu_memory=80", "slurm.options={gres: 'gpu:a100:1'}"):
        assert trial.command("submit", "--dry-run", *large, named) == 2
        assert "give --force" in capsys.readouterr().err
    script(*large, "hardware.gpu=h100", "--force")
    assert for_cluster(load_recipe(trial.file, [*large, "hardware={gpu: h100, force: true}"])).hardware.force


def test_without_sbatch_nothing_is_written(trial, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert trial.command("submit") == 2
    assert "sbatch is not on PATH" in capsys.readouterr().err
    assert not trial.path.exists()
