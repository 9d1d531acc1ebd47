"""The sbatch script of a recipe whose `parallel.nodes` and `parallel.devices` are set."""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from nemo_distill.errors import BadInput, RankLost, Stopped
from nemo_distill.launch import container
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.generation import Generate
from nemo_distill.recipe.values import seconds
from nemo_distill.storage import home

Options = dict[str, str | bool]
"""By long name. `True` is a flag."""

_LONGEST_WARNING = 300  # seconds
_LOST = 76  # The tasks exit with it, and the job never does.
_START = 300  # seconds that a job is taken to need for importing and loading
_SIGNAL_SLACK = 60  # Slurm may send its signal this much earlier than it was asked to.

_REQUEUE = """\
# {stopped} means "stopped early, and saved".
if [ "$status" = {stopped} ] && [ -z "$cancelled" ]; then
    if [ "$SECONDS" -ge {whole} ] && [ "$(saved)" = "$saved_before" ]; then
        echo "error: the job's time ended before it saved anything; raise slurm.time, or run prepare first" >&2
        exit 1
    fi
    scontrol requeue "$SLURM_JOB_ID"
fi"""

# Slurm itself requeues a job whose node fails, and this script then may not get to its end. So a file tells of that.
_FAILURES = """\
running={notes}-$SLURM_JOB_ID.running failures={notes}-$SLURM_JOB_ID.failures
count_failure() {{
    rm -f "$running"
    saved | cksum >> "$failures"
    if [ "$(grep -cxF "$(saved | cksum)" "$failures")" -gt {retries} ]; then
        echo "error: a node or a rank was lost again, and slurm.retries={retries} allows no further start" >&2
        exit 1
    fi
}}
if [ -e "$running" ]; then count_failure; fi
touch "$running\""""

_RETRY = """\
# {lost} means "a node or a rank was lost", and a code above 128 that a task was killed.
if [ -z "$cancelled" ] && {{ [ "$status" = {lost} ] || [ "$status" -gt 128 ]; }}; then
    count_failure
    echo "A node or a rank was lost. The job is requeued, and goes on from what was saved." >&2
    scontrol requeue "$SLURM_JOB_ID"
    exit 1
fi
if [ "$status" = {lost} ]; then exit 1; fi
# Slurm sends TERM for a failed node too.
if [ -z "$cancelled" ] || [ -z "$(sinfo -h -n "$SLURM_JOB_NODELIST" -t down -o %N)" ]; then rm -f "$running"; fi"""

_WITHOUT_SERVER = """\
# Without its teacher's server, the job would be requeued for ever, and hold its nodes each time.
if [ "$status" = {stopped} ] && [ "$SECONDS" -lt {whole} ] && [ "$(saved)" = "$saved_before" ]; then
    echo "The job has saved nothing, and is not requeued. Submit it again once the teacher's server answers." >&2
    exit {stopped}
fi"""


def given_options(recipe: Recipe) -> Options:
    given = recipe.slurm.options.items()
    return {name.removeprefix("--").replace("_", "-"): value for name, value in given if value is not None}


def _minutes(recipe: Recipe) -> int:
    """The job's length. Slurm counts in whole minutes."""
    try:
        return math.ceil(seconds(str(given_options(recipe).get("time"))) / 60)
    except ValueError:
        return math.ceil(seconds(recipe.slurm.time) / 60)


def _warning(recipe: Recipe) -> int:
    """How many seconds before its end the job is told to save."""
    if chosen := re.search(r"@(\d+)$", str(given_options(recipe).get("signal"))):
        return int(chosen[1])
    return min(_LONGEST_WARNING, _minutes(recipe) * 60 // 10)


def working_seconds(recipe: Recipe) -> float:
    """Of one job of a chain, between its start and the signal to save."""
    whole = _minutes(recipe) * 60
    return max(whole - _warning(recipe) - _START, whole / 2)


def _overridden(ours: Options, recipe: Recipe) -> Options:
    options: Options = {name: value for name, value in (ours | given_options(recipe)).items() if value is not False}
    for name, value in options.items():
        if re.search(r"[\n\r\0]", str(value)):
            raise BadInput(f"slurm: sbatch's --{name} cannot hold a line break or a zero byte; change {value!r}")
    return options


def resources(recipe: Recipe) -> Options:
    """What the job asks for: a task for each rank, with `slurm.options` applied."""
    slurm, parallel, (hours, minutes) = recipe.slurm, recipe.parallel, divmod(_minutes(recipe), 60)
    ours: Options = {
        "account": slurm.account or False,
        "partition": slurm.partition or False,
        "time": f"{hours:02d}:{minutes:02d}:00",
        "nodes": str(parallel.nodes),
        "ntasks-per-node": str(parallel.devices),
        "gpus-per-node": recipe.train.accelerator != "cpu" and str(parallel.devices),
        "signal": f"USR1@{_warning(recipe)}",
    }
    return _overridden(ours, recipe)


def _options(recipe: Recipe, logs: Path, after: str | None) -> Options:
    given = given_options(recipe)
    if "output" not in given and (found := re.search(r"[\\\n\r]", str(logs))):
        raise BadInput(f"output_dir: Slurm cannot write its log to a path that holds {found[0]!r}; choose another")
    ours: Options = {
        "job-name": " ".join(recipe.name.splitlines()),
        **resources(recipe),
        "requeue": not given.get("no-requeue"),
        "output": f"{str(logs).replace('%', '%%')}/slurm-%j.log",
        "open-mode": "append",
        "kill-on-invalid-dep": "yes" if after else False,
    }
    options = _overridden(ours, recipe)
    if after:
        if not re.fullmatch(r"\d+(_\d+)?", after):
            raise BadInput(f"--after {after!r} is not a job's number; give the one that `submit` printed")
        options["dependency"] = f"afterok:{after}" + (f",{also}" if (also := options.get("dependency")) else "")
    return options


def _directive(name: str, value: str | bool) -> str:
    if isinstance(value, bool):
        return f"#SBATCH --{name}"
    if not re.fullmatch(r"[\w@%+=:,./-]+", value):  # sbatch has its own quoting, and expands nothing.
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"


def _exports(recipe: Recipe, order: Generate | None) -> list[str]:
    folders = container.caches() if recipe.slurm.container else {"NEMO_DISTILL_HOME": home()}
    lines = [f"export {name}={shlex.quote(str(path))}" for name, path in folders.items()]
    if recipe.slurm.container:
        lines.append(shlex.join(["mkdir", "-p", *map(str, container.written_folders(recipe, order))]))
    return lines


def _srun(recipe: Recipe, options: Options, call: list[str], order: Generate | None) -> str:
    # The tasks end together by themselves. Were srun to kill them, their exit code would be lost.
    lines = [["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=60"]]
    if cpus := options.get("cpus-per-task"):  # From Slurm 22.05 on, srun does not inherit it.
        lines[0].append(f"--cpus-per-task={cpus}")
    if image := recipe.slurm.container:
        lines += [
            [f"--container-image={image}"],
            [f"--container-mounts={','.join(container.mounts(recipe, call[0], order))}"],
            [f"--container-workdir={container.CODE}", f"--container-env={','.join(container.caches())}"],
        ]
    lines.append(["python" if image else sys.executable, "-m", "nemo_distill", *call])
    lines += [order.arguments] if order else []
    return " \\\n    ".join(map(shlex.join, lines)) + " || status=$?"


def _results(recipe: Recipe, command: str, order: Generate | None) -> list[str]:
    """The folders whose entries show whether a job got any further."""
    if command == "prepare":
        return [str(home() / name) for name in ("data", "digests", "hub", "models")]
    caches = list(recipe.teacher_caches.values()) if command == "cache" else []
    return [str(order.folder)] if order else caches or [f"{recipe.output_dir}/checkpoints"]


def script(
    recipe: Recipe,
    command: str,
    recipe_file: Path,
    after: str | None = None,
    order: Generate | None = None,
    arguments: Sequence[str] = (),
) -> str:
    """It runs `command` on `recipe_file`, with further `arguments`, and writes its log beside that file."""
    options = _options(recipe, logs := recipe_file.parent, after)
    # A job that is stopped after this many seconds has had all its time.
    whole = max(0, _minutes(recipe) * 60 - _warning(recipe) - 2 * _SIGNAL_SLACK)
    asked = [one for one in recipe.named_teachers.values() if command != "run" or not one.cache]
    is_served = command != "prepare" and any(one.url for one in asked)
    values = {"stopped": Stopped.exit_code, "lost": _LOST, "whole": whole, "retries": recipe.slurm.retries}
    failures, *endings = (
        part.format(notes=shlex.quote(f"{logs}/.slurm"), **values) if "requeue" in options else ""
        for part in (_FAILURES, _RETRY, _WITHOUT_SERVER if is_served else "", _REQUEUE)
    )
    paragraphs = [
        ["#!/bin/bash", *(_directive(name, value) for name, value in options.items())],
        ["set -e", *_exports(recipe, order), *([f"export {RankLost.CODE_VARIABLE}={_LOST}"] if failures else [])],
        # A line that is written for the job with GPUs, such as nvidia-smi, may fail in one without.
        ["set +e", *recipe.slurm.setup, "set -e"]
        if command == "prepare" and recipe.slurm.setup
        else recipe.slurm.setup,
        [
            "# scancel sends TERM to this shell too. The tasks then save, and the job is not requeued.",
            "cancelled= status=0",
            "trap 'cancelled=yes' TERM",
            "trap : USR1",
            f"saved() {{ ls {shlex.join(_results(recipe, command, order))} 2> /dev/null || true; }}",
            "saved_before=$(saved)",
        ],
        [failures],
        [_srun(recipe, options, [command, str(recipe_file), *arguments], order)],
        *([ending] for ending in endings),
        ['exit "$status"'],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if any(lines)) + "\n"
