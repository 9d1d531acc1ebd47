"""The CPUs and memory that a job asks for. On Slurm's defaults, a rank would get one core."""

import math
import sys

from nemo_distill.launch import slurm
from nemo_distill.launch.sbatch import Options, given_options
from nemo_distill.recipe import Recipe
from nemo_distill.storage import in_units

_CPUS_A_RANK = 8  # for the training thread, NCCL's, the next step's batches, the checkpoint's writer and the compiler
_RESERVED = 0.05  # of a node's memory, which sites keep for the system


def booking(recipe: Recipe, memory: int) -> Options:
    """`sbatch` options for ranks that need `memory` bytes on a node, but no more than the partition's nodes have.

    Of a node with GPUs, a rank takes at most its GPU's share of the CPUs. What `slurm.options` sets is left to it.
    """
    given, devices, on_gpus = given_options(recipe), recipe.parallel.devices or 1, recipe.train.accelerator != "cpu"
    partition = given.get("partition") or recipe.slurm.partition
    kinds = slurm.nodes_of(str(partition) if partition else None)
    if on_gpus:
        kinds = {node for node in kinds if node.gpus >= devices} or kinds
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
