"""The sbatch script of a recipe whose `parallel.nodes` and `parallel.devices` are set."""

import math
import re
import shlex
import sys
from pathlib import Path

from nemo_distill.errors import BadInput, Stopped
from nemo_distill.launch import container
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.generation import Generate
from nemo_distill.recipe.values import seconds
from nemo_distill.storage import home

Options = dict[str, str | bool]
"""By long name. `True` is a flag."""

_LONGEST_WARNING = 300  # seconds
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


def _srun(recipe: Recipe, options: Options, command: str, recipe_file: Path, order: Generate | None) -> str:
    # The tasks end together by themselves. Were srun to kill them, their exit code would be lost.
    lines = [["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=60"]]
    if cpus := options.get("cpus-per-task"):  # From Slurm 22.05 on, srun does not inherit it.
        lines[0].append(f"--cpus-per-task={cpus}")
    if image := recipe.slurm.container:
        lines += [
            [f"--container-image={image}"],
            [f"--container-mounts={','.join(container.mounts(recipe, command, order))}"],
            [f"--container-workdir={container.CODE}", f"--container-env={','.join(container.caches())}"],
        ]
    lines.append(["python" if image else sys.executable, "-m", "nemo_distill", command, str(recipe_file)])
    lines += [order.arguments] if order else []
    return " \\\n    ".join(map(shlex.join, lines)) + " || status=$?"


def script(
    recipe: Recipe, command: str, recipe_file: Path, after: str | None = None, order: Generate | None = None
) -> str:
    """It runs `command` on `recipe_file`, and writes its log beside that file."""
    options = _options(recipe, recipe_file.parent, after)
    caches = list(recipe.teacher_caches.values()) if command == "cache" else []
    results = [str(order.folder)] if order else caches or [f"{recipe.output_dir}/checkpoints"]
    # A job that is stopped after this many seconds has had all its time.
    whole = max(0, _minutes(recipe) * 60 - _warning(recipe) - 2 * _SIGNAL_SLACK)
    is_served = any(one.url and (command != "run" or not one.cache) for one in recipe.named_teachers.values())
    endings = [_WITHOUT_SERVER, _REQUEUE] if is_served else [_REQUEUE]
    paragraphs = [
        ["#!/bin/bash", *(_directive(name, value) for name, value in options.items())],
        ["set -e", *_exports(recipe, order)],
        recipe.slurm.setup,
        [
            "# scancel sends TERM to this shell too. The tasks then save, and the job is not requeued.",
            "cancelled= status=0",
            "trap 'cancelled=yes' TERM",
            "trap : USR1",
            f"saved() {{ ls {shlex.join(results)} 2> /dev/null || true; }}",
            "saved_before=$(saved)",
        ],
        [_srun(recipe, options, command, recipe_file, order)],
        [ending.format(stopped=Stopped.exit_code, whole=whole) for ending in endings] if "requeue" in options else [],
        ['exit "$status"'],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"
