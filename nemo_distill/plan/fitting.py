"""Refuses a layout that cannot work or does not fit, and offers others that do both."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence

from nemo_distill.errors import BadInput
from nemo_distill.launch.hardware import gpus
from nemo_distill.plan.choices import GPUS_A_NODE, Chooser, fits_node
from nemo_distill.plan.duration import efficiency_of
from nemo_distill.plan.host import least_host_memory
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.plan.speed import bubble_share, micro_batches
from nemo_distill.plan.workload import Workload
from nemo_distill.specs.layout import Layout
from nemo_distill.storage import in_units

_FAR_BEYOND = 1.35  # times the memory: more than an error of the estimate could explain
_LARGE_BUBBLE = 0.25


@dataclasses.dataclass(frozen=True)
class Fitting:
    work: Workload
    teachers: Sequence[TeacherSpec]
    """As a `Chooser`'s."""

    @property
    def chooser(self) -> Chooser:
        return Chooser(self.work, self.teachers, efficiency_of(self.work).share)

    def remedy(self) -> str:
        size = self.work.layout
        if size.accelerator == "gpu" and not self.work.recipe.parallel.devices:  # It has the least that it needs.
            size = dataclasses.replace(size, devices=min(size.devices, max(gpus().count, GPUS_A_NODE)))
        if choice := self.chooser.smallest_fit(size):
            return f"this fits: {shlex.join(choice.overrides)}"
        remedy = "use a larger machine, teacher.cache, student.lora or a shorter data.seq_length"
        return remedy + (". To plan for GPUs, set hardware.gpu" if size.accelerator == "cpu" else "")

    def require_layout(self, resize: bool) -> None:
        """With `resize` the recipe leaves the devices unset, so that each layout gets the least that it needs."""
        constraints = self.work.constraints

        def fits(layout: Layout) -> bool:
            return (other := dataclasses.replace(self.work, layout=layout)).fits and fits_node(other)

        if problem := constraints.problem(self.work.layout):
            if offers := constraints.offers(self.work.layout, resize, fits):
                raise BadInput(problem + offers)
            remedy = self.remedy()
            raise BadInput(f"{problem}. No layout near it fits; {remedy}")

    def _shortfalls(self) -> Iterator[tuple[float, bool, str]]:
        """How many times the memory is needed, whether its size is known, and that in words."""
        work = self.work
        if not work.fits:
            phase = work.fullest_phase
            need = f"a rank needs about {in_units(work.peak)} for {phase}, and has {in_units(max(work.capacity, 0))}"
            yield work.peak / max(work.capacity, 1), work.machine.knows_memory, need
        if not fits_node(work):
            least, there = least_host_memory(work), (work.recipe.hardware.node_memory or 0) * 2**30
            yield least / there, True, f"a node needs about {in_units(least)} of main memory, and has {in_units(there)}"

    def problem(self) -> str | None:
        needs = [need for _, _, need in self._shortfalls()]
        return f"{'; '.join(needs)}; {self.remedy()}" if needs else None

    def tolerable_problem(self, insist: str = "hardware.force=true") -> str | None:
        """A shortfall to warn of. One that is certain is refused, unless the recipe insists."""
        is_certain = any(is_known and times > _FAR_BEYOND for times, is_known, _ in self._shortfalls())
        if is_certain and not self.work.recipe.hardware.force:
            raise BadInput(f"{self.problem()}\nTo try it all the same, give {insist}")
        return self.problem()

    def warnings(self) -> Iterator[str]:
        work, filling = self.work, self.work.filling
        if work.constraints.trains and (share := bubble_share(work)) > _LARGE_BUBBLE:
            yield (
                f"The pipeline's bubble leaves each rank idle for {share:.0%} of a step: {work.layout.pipeline} stages "
                f"share {micro_batches(work)} micro-batches. Use fewer stages, a smaller train.micro_batch_size or a "
                "larger train.global_batch_size; `nemo-distill plan` ranks the layouts."
            )
        if filling and (filling.constraints.problem(filling.layout) or not filling.fits):
            yield "The teacher does not fit this layout, so `cache` needs another; `check --command cache` finds one."
