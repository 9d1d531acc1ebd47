"""Which parallel layouts a model and a batch allow."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

from nemo_distill.arithmetic import round_up
from nemo_distill.errors import BadInput, listing
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout


@dataclasses.dataclass(frozen=True)
class LayoutConstraints:
    """What a layout must suit."""

    models: dict[str, Architecture]
    """By the name that messages give them."""
    recipe: Recipe
    trains: bool = True

    def problem(self, layout: Layout) -> str | None:
        return next(self._problems(layout), None)

    def _problems(self, layout: Layout) -> Iterator[str]:
        for owner, arch in self.models.items():
            yield from _model_problems(layout, owner, arch)
        lora = self.recipe.student.lora
        if self.trains and lora and lora.rank % layout.tensor:
            yield f"parallel.tensor={layout.tensor} does not divide student.lora.rank={lora.rank}"
        if layout.expert > 1 and self.models and not any(arch.num_moe_experts for arch in self.models.values()):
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

    def nearest(self, layout: Layout, resize: bool, accept: Callable[[Layout], bool] = lambda _: True) -> list[Layout]:
        """Layouts that work, the most like this one first. With `resize`, each has the least ranks that it needs."""
        sizes = [size for size in range(1, layout.ranks + 1) if layout.ranks % size == 0 or resize]
        found = set()
        tensors = [size for size in sizes if size <= max(layout.devices, layout.tensor)]
        experts = [size for size in sizes if size <= layout.expert]
        choices = itertools.product(tensors, sizes, {1, layout.context}, experts, {None, layout.virtual_pipeline})
        for tensor, pipeline, context, expert, chunks in choices:
            sequence = tensor > 1 and (layout.sequence or layout.tensor == 1)
            near = Layout(
                layout.accelerator, layout.nodes, layout.devices, tensor, pipeline, chunks, context, expert, sequence
            )
            near = with_least_devices(near) if resize else near
            if not self.problem(near) and accept(near):
                found.add(near)

        def distance(near: Layout) -> tuple[float, ...]:
            names = ("tensor", "pipeline", "virtual_pipeline", "context", "expert")
            steps = [abs(math.log((getattr(near, name) or 1) / (getattr(layout, name) or 1))) for name in names]
            return sum(map(bool, steps)), sum(steps), near.pipeline, near.tensor

        return sorted(found, key=distance)

    def require(self, layout: Layout, resize: bool) -> None:
        if problem := self.problem(layout):
            # Only `resize` changes the devices, and then the recipe leaves them unset.
            near = [dataclasses.replace(item, devices=layout.devices) for item in self.nearest(layout, resize)]
            choices = [text for item in near if (text := item.overrides_from(layout))][:3]
            raise BadInput("\n  ".join([problem + (". The nearest layouts that work:" if choices else ""), *choices]))


def with_least_devices(layout: Layout) -> Layout:
    return dataclasses.replace(layout, devices=math.lcm(layout.least_ranks, layout.nodes) // layout.nodes)


def _divisors(number: int) -> str:
    return listing((size for size in range(1, number + 1) if number % size == 0), most=8)


def _model_problems(layout: Layout, owner: str, arch: Architecture) -> Iterator[str]:
    shared = {"KV heads": arch.groups, "MLP neurons": arch.expert_size or arch.ffn_hidden_size}
    for name, count in (shared | {"hidden channels": arch.hidden_size}).items():
        if count % layout.tensor:
            choices = _divisors(math.gcd(*shared.values(), arch.hidden_size))
            yield f"parallel.tensor={layout.tensor} does not divide the {owner}'s {count} {name}; use one of {choices}"
    if arch.num_layers < layout.stages:
        yield f"the {owner}'s {arch.num_layers} layers cannot fill {layout.stages} pipeline stages"
    if experts := arch.num_moe_experts:
        if experts % layout.expert:
            yield (
                f"parallel.expert={layout.expert} does not divide the {owner}'s {experts} experts; "
                f"use one of {_divisors(experts)}"
            )
        if layout.tensor > 1 and not layout.sequence:
            yield f"the {owner}'s experts need parallel.sequence: true under tensor parallelism"
