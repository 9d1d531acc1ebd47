"""The CPUs and memory that a job asks for. On Slurm's defaults, a rank would get one core."""

import math
import os
import re
import sys

from nemo_distill.launch import slurm
from nemo_distill.launch.sbatch import Options, given_options
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.hardware import known_gpu
from nemo_distill.storage import in_units

_CPUS_A_RANK = 8  # for the training thread, NCCL's, the next step's batches, the checkpoint's writer and the compiler
_OF_NODES = re.compile(
    "gres|gpu|tres|cpus|mem|ntasks|nodes|nodelist|nodefile|constraint|exclusive|switches|segment|array|job-name"
)
_RESERVED = 0.05  # of a node's memory, which sites keep for the system


def _nodes(recipe: Recipe) -> set[slurm.Node]:
    """The kinds that the job may get."""
    given = given_options(recipe)
    if "clusters" in given or "SBATCH_CLUSTERS" in os.environ:  # `sinfo` would tell of this one.
        return set()
    partition = os.environ.get("SBATCH_PARTITION") or given.get("partition") or recipe.slurm.partition
    kinds = slurm.nodes_of(str(partition) if partition else None)
    if recipe.train.accelerator == "cpu":
        return kinds
    return {node for node in kinds if node.gpus >= (recipe.parallel.devices or 1)} or kinds


def booked_gpu(recipe: Recipe) -> str | None:
    """The entry of `GPUS` that the job's options ask for, or else the one that all nodes of its partition have."""
    asked = (
        known_gpu(str(value)) for name, value in given_options(recipe).items() if name.startswith(("gres", "gpus"))
    )
    offered = {known_gpu(node.gpu_type) for node in _nodes(recipe) if node.gpus}
    return next(filter(None, asked), None) or (offered.pop() if len(offered) == 1 else None)


def preparing(recipe: Recipe) -> Recipe:
    """The recipe as that of one task without GPUs. It drops the `slurm.options` that book or select nodes."""
    own = recipe.model_copy(deep=True)
    own.name, own.train.accelerator, own.parallel.nodes, own.parallel.devices = f"{recipe.name}-prepare", "cpu", 1, 1
    kept = {name: value for name, value in given_options(recipe).items() if not _OF_NODES.match(name)}
    own.slurm.options = {**kept, **recipe.slurm.prepare_options}
    return own


def booking(recipe: Recipe, memory: int) -> Options:
    """`sbatch` options for ranks that need `memory` bytes on a node, but no more than the partition's nodes have.

    Of a node with GPUs, a rank takes at most its GPU's share of the CPUs. What `slurm.options` sets is left to it.
    """
    given, devices, on_gpus = given_options(recipe), recipe.parallel.devices or 1, recipe.train.accelerator != "cpu"
    kinds = _nodes(recipe)
    cpus = min([_CPUS_A_RANK, *(node.cpus // (max(devices, node.gpus) if on_gpus else devices) for node in kinds)])
    options: Options = {}
    if not given.keys() & {"cpus-per-task", "cpus-per-gpu"} and not given.get("exclusive"):
        tasks = str(given.get("ntasks-per-node"))  # A single task starts all its node's ranks.
        options["cpus-per-task"] = str(max(cpus, 1) * (devices if tasks == "1" else 1))
    most = max((node.memory for node in kinds), default=sys.maxsize)
    if most > 1 and not given.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"}:
        needed, usable = 1024 * math.ceil(memory / 2**30), int(most * (1 - _RESERVED))
        if memory >> 20 > most:
            shortage = f"a node needs about {in_units(memory)} of main memory, and has {in_units(most << 20)}"
            print(f"warning: {shortage}", file=sys.stderr)
        options["mem"] = f"{min(needed, usable)}M"
    return options
