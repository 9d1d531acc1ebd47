"""Which parallel layouts a model and a batch allow."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

from nemo_distill.arithmetic import divisors, round_up
from nemo_distill.errors import listing
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.schema import Parallel
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout
from nemo_distill.specs.quantization import layout_problem


@dataclasses.dataclass(frozen=True)
class LayoutConstraints:
    """What a layout must suit."""

    models: dict[str, Architecture]
    """By the name that messages give them."""
    recipe: Recipe
    trains: bool = True
    apart: tuple[TeacherSpec, ...] = ()
    """The teachers that run outside the student's schedule."""

    @classmethod
    def of(
        cls, models: dict[str, Architecture], teachers: list[TeacherSpec], recipe: Recipe, trains: bool = True
    ) -> "LayoutConstraints":
        colocated = {teacher.title: teacher.arch for teacher in teachers if teacher.is_colocated}
        return cls(models | colocated, recipe, trains, tuple(one for one in teachers if not one.is_colocated))

    @property
    def _regrouped(self) -> list[TeacherSpec]:
        return [teacher for teacher in self.apart if teacher.runs_on_megatron]

    def least_ranks(self, layout: Layout) -> int:
        return math.lcm(layout.least_ranks, *(teacher.layout_on(layout).least_ranks for teacher in self._regrouped))

    def with_least_devices(self, layout: Layout) -> Layout:
        return dataclasses.replace(layout, devices=math.lcm(self.least_ranks(layout), layout.nodes) // layout.nodes)

    def problem(self, layout: Layout) -> str | None:
        return next(self._problems(layout), None)

    def _problems(self, layout: Layout) -> Iterator[str]:
        for owner, arch in self.models.items():
            yield from model_problems(layout, owner, arch)
        for teacher in self._regrouped:
            yield from _teacher_problems(layout, teacher)
        archs = [*self.models.values(), *(teacher.arch for teacher in self._regrouped)]
        lora = self.recipe.student.lora
        if self.trains and lora and lora.rank % layout.tensor:
            yield f"parallel.tensor={layout.tensor} does not divide student.lora.rank={lora.rank}"
        if (quantize := self.recipe.student.quantize) and (student := self.models.get("student")):
            yield from filter(None, [layout_problem(quantize, student, layout.tensor)])
        if layout.expert > 1 and archs and not any(arch.num_moe_experts for arch in archs):
            yield f"parallel.expert={layout.expert} needs a model with experts"
        if layout.virtual_pipeline and layout.pipeline == 1:
            yield "parallel.virtual_pipeline needs parallel.pipeline above 1"
        if layout.ranks % layout.least_ranks:
            yield (
                f"the layout needs a multiple of {layout.least_ranks} ranks, and there are {layout.ranks} "
                f"(parallel.nodes={layout.nodes} × parallel.devices={layout.devices})"
            )
        elif self.trains:
            train, rounds = self.recipe.train, layout.pipeline if layout.virtual_pipeline else 1
            if train.global_batch_size % (unit := train.micro_batch_size * layout.data * rounds):
                near = round_up(train.global_batch_size, unit)
                interleaved = f" × {rounds} interleaved stages" if rounds > 1 else ""
                yield (
                    f"train.global_batch_size={train.global_batch_size} is not a multiple of train.micro_batch_size="
                    f"{train.micro_batch_size} × {layout.data} data-parallel ranks{interleaved}; use {near}"
                )

    def nearest(self, layout: Layout, resize: bool) -> list[Layout]:
        """Layouts that work, the most like this one first. With `resize`, each has the least ranks that it needs."""
        sizes = [size for size in range(1, layout.ranks + 1) if layout.ranks % size == 0 or resize]
        archs, found = [*self.models.values(), *(teacher.arch for teacher in self._regrouped)], set()
        most = max(layout.devices if not resize else 0, layout.tensor, min(layout.devices, 8))
        tensors = [size for size in sizes if size <= most and all(arch.groups % size == 0 for arch in archs)]
        pipelines = [size for size in sizes if all(size <= arch.num_layers for arch in archs)]
        counts = [arch.num_moe_experts for arch in archs if arch.num_moe_experts] or [1]
        experts = [size for size in sizes if math.gcd(*counts) % size == 0]
        splitting = {True, self.recipe.parallel.sequence is not False}
        choices = itertools.product(
            tensors, pipelines, {1, layout.context}, experts, {None, layout.virtual_pipeline}, splitting
        )
        for tensor, pipeline, context, expert, chunks, is_split in choices:
            sequence = tensor > 1 and is_split
            near = Layout(
                layout.accelerator, layout.nodes, layout.devices, tensor, pipeline, chunks, context, expert, sequence
            )
            near = self.with_least_devices(near) if resize else near
            if not self.problem(near):
                found.add(near)

        def distance(near: Layout) -> tuple[float, ...]:
            names = ("tensor", "pipeline", "virtual_pipeline", "context", "expert")
            steps = [abs(math.log((getattr(near, name) or 1) / (getattr(layout, name) or 1))) for name in names]
            return (
                sum(map(bool, steps)),
                sum(steps),
                near.pipeline,
                near.tensor,
                near.expert,
                near.context,
                near.sequence,
            )

        return sorted(found, key=distance)

    def offers(self, layout: Layout, resize: bool, accept: Callable[[Layout], bool] = lambda _: True) -> str:
        """The end of a message about a layout that cannot work. Empty if none near it does."""
        near = filter(accept, self.nearest(layout, resize))
        found = (" ".join(layout_overrides(one, self.recipe.parallel)) for one in near)
        choices = list(itertools.islice(filter(None, found), 3))
        return "\n  ".join([". The nearest layouts that work:", *choices]) if choices else ""


def layout_overrides(layout: Layout, given: Parallel, with_size: bool = False) -> list[str]:
    """Those that give a recipe this layout. Without its size, the ranks are left to the recipe."""
    names = [
        *(("nodes", "devices") if with_size else ()),
        "tensor",
        "pipeline",
        "virtual_pipeline",
        "context",
        "expert",
    ]
    before = {name: getattr(given, name) or (0 if name == "devices" else 1) for name in names}
    found = [f"parallel.{n}={getattr(layout, n) or 'null'}" for n in names if (getattr(layout, n) or 1) != before[n]]
    return found + (["parallel.sequence=true"] if layout.sequence and given.sequence is False else [])


def _divisors(number: int) -> str:
    return listing(divisors(number), most=8)


def _teacher_problems(students: Layout, teacher: TeacherSpec) -> Iterator[str]:
    own, key = teacher.layout_on(students), f"{teacher.key}.parallel"
    if own.tensor % students.tensor:
        yield f"{key}.tensor={own.tensor} is not a multiple of parallel.tensor={students.tensor}"
    if own.expert > 1 and not teacher.arch.num_moe_experts:
        yield f"{key}.expert={own.expert} needs a teacher with experts"
    yield from model_problems(own, teacher.title, teacher.arch, key if teacher.section.parallel else "parallel")
    if students.ranks % own.least_ranks and not students.ranks % students.least_ranks:
        yield (
            f"{key} needs a multiple of {own.least_ranks} ranks, and there are {students.ranks} "
            f"(parallel.nodes={students.nodes} × parallel.devices={students.devices})"
        )


def model_problems(layout: Layout, owner: str, arch: Architecture, key: str = "parallel") -> Iterator[str]:
    shared = {"KV heads": arch.groups, "MLP neurons": arch.expert_size or arch.ffn_hidden_size}
    for name, count in (shared | {"hidden channels": arch.hidden_size}).items():
        if count % layout.tensor:
            choices = _divisors(math.gcd(*shared.values(), arch.hidden_size))
            yield f"{key}.tensor={layout.tensor} does not divide the {owner}'s {count} {name}; use one of {choices}"
    if arch.num_layers < layout.stages:
        yield f"the {owner}'s {arch.num_layers} layers cannot fill {layout.stages} pipeline stages"
    if experts := arch.num_moe_experts:
        if experts % layout.expert:
            yield (
                f"{key}.expert={layout.expert} does not divide the {owner}'s {experts} experts; "
                f"use one of {_divisors(experts)}"
            )
        if layout.tensor > 1 and not layout.sequence:
            yield f"the {owner}'s experts need parallel.sequence: true under tensor parallelism"
