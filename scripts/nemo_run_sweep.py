"""Sweep one setting of a recipe, as a NeMo-Run experiment with a task for each value.

    python scripts/nemo_run_sweep.py recipe.yaml train.steps=500 --vary optim.lr 1e-4 3e-4 1e-3 [--slurm]

Each run gets a folder inside the recipe's output_dir. On this machine they take turns; with --slurm, from a login
node, they are jobs that queue together. Run again, the sweep continues the runs that have not finished.
"""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nemo_run as run

from nemo_distill import BadInput, DistillError, Recipe, distill, load_recipe
from nemo_distill.launch import container, sbatch
from nemo_distill.storage import home


def plain(text: str) -> str:
    """NeMo-Run puts names into shell commands as they are."""
    return re.sub(r"[^A-Za-z0-9.-]+", "-", text).strip("-.")


def variants(file: Path, overrides: Sequence[str], key: str, values: Sequence[str]) -> dict[str, Recipe]:
    recipes = {}
    for value in values:
        recipe, name = load_recipe(file, [*overrides, f"{key}={value}"]), plain(f"{key}-{value}")
        if name in recipes:
            raise BadInput(f"--vary: two values would both run in the folder {name}; give each once")
        recipe.name, recipe.output_dir = f"{recipe.name}-{name}", os.path.join(recipe.output_dir, name)
        recipes[name] = recipe
    return recipes


def checked(recipe: Recipe, on_slurm: bool) -> Recipe:
    # Not at the top: NeMo-Run imports this file again in each task.
    from nemo_distill.workflows.check import checked_plan
    from nemo_distill.workflows.submit import for_cluster

    if on_slurm:
        return for_cluster(recipe)
    checked_plan(recipe, "run", elsewhere=False, cache_may_be_missing=False)
    return recipe


def slurm_executor(recipe: Recipe) -> Any:
    """It asks for what `nemo-distill submit` would."""
    options = {name.replace("-", "_"): value for name, value in sbatch.resources(recipe).items()}
    variables, mounts = {"NEMO_DISTILL_HOME": home()}, []
    if recipe.slurm.container:
        variables, mounts = container.caches() | {"PYTHONPATH": Path(container.CODE)}, container.mounts(recipe)
        for folder in container.written_folders(recipe):
            folder.mkdir(parents=True, exist_ok=True)
    return run.SlurmExecutor(
        account=options.pop("account", None),
        nodes=int(options.pop("nodes", 1)),
        ntasks_per_node=int(options.pop("ntasks_per_node", 1)),
        additional_parameters=options,
        job_name_prefix="distill.",
        setup_lines="\n".join(recipe.slurm.setup),
        env_vars={name: shlex.quote(str(path)) for name, path in variables.items()},
        container_image=recipe.slurm.container,
        container_mounts=mounts,
        container_env=list(variables) if recipe.slurm.container else None,
        tunnel=run.LocalTunnel(job_dir=""),
        packager=run.Packager(),
    )


def sweep(title: str, recipes: dict[str, Recipe], on_slurm: bool) -> list[str]:
    """The tasks that did not end well. NeMo-Run itself raises nothing for them."""
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # Tasks run `python`.
    with run.Experiment(title, enable_goodbye_message=False, skip_status_at_exit=True) as experiment:
        for name, recipe in recipes.items():
            executor = slurm_executor(recipe) if on_slurm else run.LocalExecutor()
            experiment.add(run.Partial(distill, recipe=recipe), executor=executor, name=name)
        experiment.run(sequential=not on_slurm)
    failed = [job for job in experiment.jobs if job.state.name != "SUCCEEDED"]
    return [f"{job.id} ended as {job.state.name}; its output is in {job.executor.job_dir}" for job in failed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--vary", nargs="+", required=True, metavar=("KEY", "VALUE"), help="a key, and its values")
    parser.add_argument("--slurm", action="store_true", help="submit, with the recipe's `slurm` section")
    given = parser.parse_args()
    key, *values = given.vary
    if not values:
        parser.error("--vary takes a key and at least one value")
    try:
        recipes = variants(given.recipe, given.overrides, key, values)
        recipes = {name: checked(recipe, given.slurm) for name, recipe in recipes.items()}
        failures = sweep(plain(f"sweep-{given.recipe.stem}"), recipes, given.slurm)
    except DistillError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    for failure in failures:
        print(f"error: {failure}", file=sys.stderr)
    if not failures:
        folders = [recipe.output_dir for recipe in recipes.values()]
        print(f"All runs are finished. Compare them with: nemo-distill report {shlex.join(folders)}")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
