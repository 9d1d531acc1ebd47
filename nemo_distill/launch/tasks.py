"""What `torchrun` and `srun` say about this process and its time."""

import dataclasses
import math
import os
import socket
import subprocess
import time

from nemo_distill.errors import BadInput
from nemo_distill.recipe.values import seconds


@dataclasses.dataclass(frozen=True)
class Task:
    """This process, as one of several that were started with the same command."""

    number: int
    count: int
    nodes: int
    starter: str
    launch: tuple[str | None, ...]
    """The same for all tasks of one launch."""

    @property
    def per_node(self) -> int:
        return self.count // self.nodes

    @property
    def is_one_rank(self) -> bool:
        """Otherwise it stands for a whole node, and starts that node's ranks."""
        return self.starter == "torchrun" or self.per_node > 1


def this_task() -> Task | None:
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env and "RANK" in env:
        count = int(env["WORLD_SIZE"])
        nodes = count // int(env["LOCAL_WORLD_SIZE"])
        names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
        launch = (*map(env.get, names), socket.gethostname() if nodes == 1 else None)
        return Task(int(env["RANK"]), count, nodes, "torchrun", launch)
    # The batch script's own shell has SLURM_PROCID too, but only tasks have a step.
    if (count := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and "SLURM_STEP_ID" in env:
        launch = tuple(map(env.get, ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")))
        task = Task(int(env["SLURM_PROCID"]), count, int(env["SLURM_STEP_NUM_NODES"]), "srun", launch)
        if divmod(task.number, task.per_node) != (int(env["SLURM_NODEID"]), int(env["SLURM_LOCALID"])):
            raise BadInput("srun must place as many tasks on each node, in blocks; give it --ntasks-per-node")
        return task
    return None


def _allocation_end() -> float:
    if end := os.environ.get("SLURM_JOB_END_TIME"):
        return float(end)
    if job := os.environ.get("SLURM_JOB_ID"):  # Slurm before 23.02 must be asked.
        try:
            asked = subprocess.run(["squeue", "-h", "-j", job, "-o", "%L"], capture_output=True, text=True, timeout=10)
            return time.time() + seconds(asked.stdout.strip())
        except (OSError, ValueError, subprocess.TimeoutExpired):
            pass  # no limit, or no squeue in the container
    return math.inf


def deadline(time_limit: str | None) -> float:
    """When work that starts now must have ended."""
    return min(time.time() + seconds(time_limit) if time_limit else math.inf, _allocation_end())
