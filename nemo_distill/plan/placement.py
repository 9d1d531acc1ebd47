"""Where a recipe runs: its accelerator, precision and number of ranks."""

import dataclasses

from nemo_distill.errors import BadInput
from nemo_distill.launch.hardware import cpu_is_fast_at_bf16, gpus
from nemo_distill.launch.tasks import Task
from nemo_distill.plan.constraints import LayoutConstraints
from nemo_distill.recipe import Recipe
from nemo_distill.specs.layout import Layout


def accelerator_for(recipe: Recipe, elsewhere: bool = False) -> str:
    """`elsewhere`: the work is planned here and done on a cluster, where `auto` means GPUs."""
    if recipe.train.accelerator != "auto":
        return recipe.train.accelerator
    return "gpu" if elsewhere or gpus().count else "cpu"


def precision_for(recipe: Recipe, accelerator: str) -> str:
    if recipe.train.precision != "auto":
        return recipe.train.precision
    return "bf16" if (gpus().fast_at_bf16 if accelerator == "gpu" else cpu_is_fast_at_bf16()) else "fp32"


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


def place(constraints: LayoutConstraints, task: Task | None = None, elsewhere: bool = False) -> Layout:
    """The recipe's layout, or an error with the nearest ones that work."""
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
    layout = layout if devices else constraints.with_least_devices(layout)
    constraints.require(layout, resize=not devices)
    return layout
