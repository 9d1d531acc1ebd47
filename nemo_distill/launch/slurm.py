"""Talking to Slurm: submitting a script, and waiting for its job."""

import dataclasses
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from nemo_distill.errors import BadInput, RunFailed

_ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)
_LONGEST_PAUSE = 30.0  # seconds between two questions to the controller
_PATIENCE = 1800.0  # seconds without an answer from it


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise BadInput("sbatch is not on PATH; submit from a login node of the cluster, or use --dry-run")


def submit_script(script: Path) -> str:
    """The job's number."""
    answer = subprocess.run(["sbatch", "--parsable", str(script)], capture_output=True, text=True)
    if answer.returncode or not answer.stdout.strip():
        raise BadInput(f"Slurm refused {script}; look at the recipe's `slurm` section:\n{answer.stderr.strip()}")
    return answer.stdout.split()[-1].partition(";")[0]  # A site's plugins may print lines of their own first.


def _answer(*command: str) -> str:
    """Empty if there is none."""
    # A user's defaults, such as SQUEUE_PARTITION, could hide the job.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    try:
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def cancel(job: str) -> None:
    _answer("scancel", job)


def _ask(*command: str) -> list[str]:
    """The words of the answer's first line."""
    return _answer(*command).partition("\n")[0].replace("|", " ").split()


@dataclasses.dataclass(frozen=True)
class Node:
    cpus: int
    memory: int
    """In MiB. It is 1 where the cluster does not count memory."""
    gpus: int
    gpu_type: str = ""


def nodes_of(partition: str | None) -> set[Node]:
    """The kinds of node in these partitions, or in the default one. Empty if Slurm does not say."""
    found = set()
    for line in _answer("sinfo", "--noheader", "--exact", "--format=%P|%c|%m|%G").splitlines():
        if match := re.fullmatch(r"([^|*]+)(\*?)\|(\d+)\|(\d+)\|(.*)", line.strip()):
            gpus = re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?=$|[,(])", match[5])
            types = re.findall(r"(?:^|,)gpu:([^:,(]+):\d", match[5])
            if match[1] in partition.split(",") if partition else match[2]:
                found.add(Node(int(match[3]), int(match[4]), sum(map(int, gpus)), "".join(types[:1])))
    return found


def _state(job: str) -> tuple[str, int] | None:
    """The job's state, and its script's exit code so far."""
    words = _ask("squeue", "--noheader", "--states=all", f"--jobs={job}", "--Format=state:40,exit_code:20")
    # The controller forgets a job minutes after its end.
    words = words or _ask("sacct", "--noheader", "-XP", f"--jobs={job}", "--format=state,exitcode")
    if not words:
        return None
    # Either `code:signal`, or the two packed as by wait(2).
    code, signal = map(int, words[-1].split(":")) if ":" in words[-1] else divmod(int(words[-1]), 256)
    return words[0], (128 + signal % 128 if signal else code)


def wait_for(job: str) -> tuple[str, int]:
    """Wait until the job has ended for good. A requeued job keeps its number, and is pending again.

    Gives its state, and its script's exit code as a shell gives it, which is 0 only if the job is COMPLETED.
    """
    started = answered = time.monotonic()
    while time.monotonic() - answered < _PATIENCE:
        if found := _state(job):
            (state, code), answered = found, time.monotonic()
            if state in _ENDED:
                return state, (0 if state == "COMPLETED" else code or 1)
        time.sleep(min(_LONGEST_PAUSE, 0.5 + (time.monotonic() - started) / 50))
    raise RunFailed(f"Slurm has said nothing of job {job} for {_PATIENCE / 60:.0f} minutes; it may still be running")
