"""What the steps of a command share: the launcher of its ranks, and the display of their progress."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from nemo_distill.data.corpus import prepare_corpus
from nemo_distill.data.forms import RowMaker
from nemo_distill.data.survey import Survey, survey_of
from nemo_distill.errors import Damaged
from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher, Listener
from nemo_distill.plan.disks import needs_of, require_space
from nemo_distill.plan.fitting import Fitting
from nemo_distill.plan.job import Job
from nemo_distill.plan.plan import Plan, make_plan
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.data import Data
from nemo_distill.report.terminal import Display
from nemo_distill.runs.folder import RunFolder
from nemo_distill.storage import home, remove_folder

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class CommandContext:
    launcher: Launcher
    display: Display

    def plan(self, recipe: Recipe, command: str = "run", by: str = "teacher") -> Plan:
        """With the data prepared."""
        self.display.doing("Checking the recipe")

        def prepared(data: Data, maker: RowMaker) -> Survey:
            return survey_of(prepare_corpus(data, maker, self.display.tokenising))

        return make_plan(recipe, self.launcher, prepared, command, by=by)

    def require_resources(self, plan: Plan) -> None:
        require_space(needs_of(plan))
        self.require_memory(plan.fitting)

    def require_memory(self, fitting: Fitting) -> None:
        if problem := fitting.tolerable_problem():
            self.display.say(f"Memory may not suffice: {problem}")

    def warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            self.display.warn(warning)

    def mending(self, work: Callable[[], Result], run: RunFolder | None = None) -> Result:
        """Do `work`, and again after damage: without a shared model that it met, or that checkpoint of the `run`."""
        removed: set[Path] = set()
        while True:
            try:
                return work()
            except Damaged as damage:
                found = f"{damage.file} is damaged ({damage.fault})"
                model = next((path for path in damage.file.parents if path.parent == home() / "models"), None)
                if model and model not in removed:
                    removed.add(model)
                    remove_folder(model)
                    self.display.warn(f"{found}, and is made again.")
                elif not (run and (step := run.step_of(damage.file))):
                    raise
                elif step < run.checkpoint_steps()[-1]:  # Only the export of a best step reads an earlier one.
                    aside = run.set_aside(step)
                    self.display.warn(f"{found}. The best of the other checkpoints is taken; you may delete {aside}.")
                elif older := [other for other in run.checkpoint_steps() if other < step]:
                    aside = run.set_aside(step)
                    self.display.warn(f"{found}. The run goes back to step {older[-1]}; you may delete {aside}.")
                else:
                    remedy = f"restore it, or remove {run.checkpoint(step)} to start anew"
                    raise Damaged.of(damage.file, damage.fault, f"there is no older checkpoint, so {remedy}") from None

    def run_single_process(self, label: str, function: Entrypoint, *arguments: object) -> Any:
        self.display.doing(label)
        return self.launcher.run_single_process(function, *arguments, listener=self.display)

    def on_ranks(
        self, function: Entrypoint, job: Job, *values: object, listener: Listener | None = None, can_stop: bool = False
    ) -> Any:
        """Run `function(job, *values)` on each of the job's ranks, and give the first rank's result."""
        self.display.doing(f"Starting {job.layout}")
        settings = {"can_stop": can_stop, "layers": job.layers, "precision": job.recipe.train.precision}
        return self.launcher.on_ranks(function, (job, *values), job.layout, listener or self.display, **settings)
