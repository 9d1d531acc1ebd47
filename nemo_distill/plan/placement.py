"""Where a recipe runs: its accelerator, precision and number of ranks."""

import dataclasses

from nemo_distill.errors import BadInput
from nemo_distill.launch.hardware import cpu_is_fast_at_bf16, gpus
from nemo_distill.launch.tasks import Task
from nemo_distill.plan.constraints import LayoutConstraints
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.schema import Slurm
from nemo_distill.runs.continuation import has_progress
from nemo_distill.runs.folder import RunFolder
from nemo_distill.specs.layout import Layout


def is_for_elsewhere(recipe: Recipe) -> bool:
    """Whether the recipe says that it is for GPUs, or for a cluster, whatever this machine has."""
    for_cluster = recipe.parallel.nodes > 1 or recipe.slurm != Slurm()
    return for_cluster or recipe.train.accelerator == "gpu" or recipe.hardware.names_gpu


def accelerator_for(recipe: Recipe, elsewhere: bool = False) -> str:
    """`elsewhere`: the work is planned here and done on a cluster, where `auto` means GPUs."""
    if recipe.train.accelerator != "auto":
        return recipe.train.accelerator
    return "gpu" if elsewhere or gpus().count else "cpu"


def precision_for(recipe: Recipe, accelerator: str) -> str:
    if recipe.train.precision != "auto":
        return recipe.train.precision
    return "bf16" if (gpus().fast_at_bf16 if accelerator == "gpu" else cpu_is_fast_at_bf16()) else "fp32"


def with_precision(recipe: Recipe, accelerator: str) -> Recipe:
    """A run keeps the one that it started with, on another machine too."""
    is_kept = recipe.train.precision == "auto" and has_progress(folder := RunFolder.of(recipe))
    precision = precision_for(folder.last_recipe() if is_kept else recipe, accelerator)
    return recipe.model_copy(update={"train": recipe.train.model_copy(update={"precision": precision})})


def _joined(recipe: Recipe, task: Task) -> tuple[int, int | None]:
    """Nodes and devices of a run whose tasks are already started."""
    parallel = recipe.parallel
    devices = task.per_node if task.is_one_rank else parallel.devices
    if parallel.nodes not in (1, task.nodes) or parallel.devices not in (None, devices):
        raise BadInput(
            f"{task.starter} started {task.per_node} tasks on each of {task.nodes} nodes, but the recipe has "
            f"parallel.nodes={parallel.nodes} and parallel.devices={parallel.devices or 'null'}; make them agree"
        )
    return task.nodes, devices


def wanted_layout(constraints: LayoutConstraints, task: Task | None, elsewhere: bool) -> tuple[Layout, bool]:
    """The recipe's layout, which may not work, and whether its devices are just the least that it needs."""
    recipe, parallel = constraints.recipe, constraints.recipe.parallel
    accelerator = accelerator_for(recipe, elsewhere)
    if accelerator == "cpu" and recipe.train.layers == "transformer_engine":
        raise BadInput("train.layers=transformer_engine needs GPUs; to run on CPU ranks, set train.layers=auto")
    nodes, devices = _joined(recipe, task) if task else (parallel.nodes, parallel.devices)
    if not elsewhere and not task and nodes > 1:
        raise BadInput(
            f"parallel.nodes={nodes} needs `nemo-distill submit`, srun or torchrun; to rehearse on this machine, set "
            "parallel.nodes=1"
        )
    if accelerator == "gpu" and not elsewhere:
        if gpus().count < (devices or 1):
            raise BadInput(
                f"the run needs {devices or 1} GPUs on this machine, and torch can use {gpus().count}; lower "
                "parallel.devices, or set train.accelerator=cpu"
            )
        devices = devices or gpus().count
    chunks = parallel.virtual_pipeline if parallel.virtual_pipeline != 1 else None
    layout = Layout(
        accelerator, nodes, devices or 1, parallel.tensor, parallel.pipeline, chunks, parallel.context, parallel.expert
    )
    layout = dataclasses.replace(layout, sequence=parallel.tensor > 1 and parallel.sequence is not False)
    return (layout, False) if devices else (constraints.with_least_devices(layout), True)


def place(constraints: LayoutConstraints, task: Task | None = None, elsewhere: bool = False) -> Layout:
    """For models whose memory does not matter: the recipe's layout, or an error with the nearest ones that work."""
    layout, resize = wanted_layout(constraints, task, elsewhere)
    if problem := constraints.problem(layout):
        raise BadInput(problem + constraints.offers(layout, resize))
    return layout
