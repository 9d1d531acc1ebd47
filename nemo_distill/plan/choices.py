"""The ways to run a recipe on some ranks that fit, ranked by time. Each comes with overrides that `check` accepts."""

import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence

from nemo_distill.arithmetic import divisors
from nemo_distill.launch.hardware import gpus
from nemo_distill.plan.constraints import LayoutConstraints, layout_overrides, model_problems
from nemo_distill.plan.duration import hours_of
from nemo_distill.plan.host import least_host_memory
from nemo_distill.plan.memory import Stage, weight_bytes
from nemo_distill.plan.placement import is_for_elsewhere
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.plan.speed import StepTime
from nemo_distill.plan.workload import Workload, peak_of
from nemo_distill.recipe import Recipe
from nemo_distill.recipe.teacher import Cache, TeacherParallel
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout

GPUS_A_NODE = 8
_CHUNKS = (None, 2, 4)
_MICRO_BATCHES = (1, 2, 4, 8, 16, 32)
_RECOMPUTE = ("none", "selective", "full")
_MOST_CONTEXT, _SHORTEST_PIECE = 16, 512  # ranks, and tokens of a sequence on each
_WORTH_A_LARGER_BATCH = 1.005  # times as fast
_FILLED = 0.95  # of the usable memory. A choice beyond it is offered only if there is no other.


@dataclasses.dataclass(frozen=True)
class Choice:
    work: Workload
    overrides: list[str]
    hours: float | None
    """With the filling of a cache."""
    cost: float
    """The hours, or where those are unknown, the seconds of a step."""

    @property
    def peak(self) -> int:
        return max(one.peak for one in (self.work, self.work.filling) if one)


def fits_node(work: Workload) -> bool:
    """A node's size is only held against a plan if the recipe gives it: what a GPU's rank needs there is a guess."""
    given = work.recipe.hardware.node_memory
    return not given or work.layout.accelerator == "cpu" or least_host_memory(work) <= given * 2**30


def _layouts(work: Workload, size: Layout, experts: int) -> Iterator[Layout]:
    most_context = min(_MOST_CONTEXT, max(work.recipe.data.seq_length // _SHORTEST_PIECE, 1))
    for tensor in divisors(size.devices):
        for pipeline in divisors(size.ranks // tensor):
            rest = size.ranks // (tensor * pipeline)
            chunks = _CHUNKS if pipeline > 1 and work.constraints.trains else (None,)
            contexts = [context for context in divisors(rest) if context <= most_context]
            shared = chunks, contexts, divisors(math.gcd(rest, experts))
            for virtual, context, expert in itertools.product(*shared):
                splits = tensor, pipeline, virtual, context, expert, tensor > 1
                yield Layout(size.accelerator, size.nodes, size.devices, *splits)


def _with_parallel(teacher: TeacherSpec, parallel: TeacherParallel | None) -> TeacherSpec:
    kind = "regrouped" if parallel or teacher.name else "colocated"
    return dataclasses.replace(teacher, kind=kind, section=teacher.section.model_copy(update={"parallel": parallel}))


def _as_text(value: object) -> str:
    """For an override, which is read as YAML."""
    return str(value) if re.fullmatch(r"[\w/.-]+", str(value)) else json.dumps(value, ensure_ascii=False)


@dataclasses.dataclass
class Chooser:
    work: Workload
    teachers: Sequence[TeacherSpec]
    """Those that the command needs, cached or not, each as it runs live."""
    efficiency: float
    filled: float = _FILLED

    def _student(self, layout: Layout) -> dict[str, Architecture]:
        """Of a budget's shapes, the largest that suits the layout."""
        suiting = (arch for arch in self.work.shapes if not next(model_problems(layout, "student", arch), None))
        student = next(suiting, self.work.constraints.models.get("student"))
        return {"student": student} if student else {}

    @functools.cached_property
    def _recipes(self) -> list[list[Recipe]]:
        """For each size of a micro-batch, from no recomputation to the most."""
        recipe, trains = self.work.recipe, self.work.constraints.trains

        def changed(size: int, recompute: str) -> Recipe:
            train = recipe.train.model_copy(update={"micro_batch_size": size, "recompute": recompute})
            return recipe.model_copy(update={"train": train})

        sizes = sorted({*(_MICRO_BATCHES if trains else [1]), recipe.train.micro_batch_size})
        return [
            [changed(size, kind) for kind in (_RECOMPUTE if trains else [recipe.train.recompute])] for size in sizes
        ]

    def _teachers_layouts(self, layout: Layout) -> Iterator[list[TeacherSpec]]:
        """In the student's layout, and then spread ever wider."""
        movable = [one for one in self.teachers if one.runs_on_megatron and self._runs(one)]
        experts = math.gcd(*(one.arch.num_moe_experts or 1 for one in movable)) or 1
        wider = [size for size in divisors(layout.devices) if size % layout.tensor == 0]
        yield [_with_parallel(one, None) if one in movable else one for one in self.teachers]
        is_for_teacher = layout.expert > 1 and not any(arch.num_moe_experts for arch in self._student(layout).values())
        for tensor in wider if movable and not is_for_teacher else ():  # One with its own layout has its own experts.
            for expert in divisors(math.gcd(experts, layout.ranks // (tensor * layout.pipeline))):
                if (tensor, expert) != (layout.tensor, layout.expert if experts > 1 else 1):
                    own = TeacherParallel.model_construct(tensor=tensor, expert=expert if experts > 1 else None)
                    yield [_with_parallel(one, own) if one in movable else one for one in self.teachers]

    def _is_read(self, teacher: TeacherSpec) -> bool:
        """From its cache."""
        return self.work.constraints.trains and bool(teacher.section.cache)

    def _runs(self, teacher: TeacherSpec) -> bool:
        return not self._is_read(teacher) or teacher.name in [one.name for one in self.work.to_cache]

    def _workload(self, layout: Layout, teachers: list[TeacherSpec], recipe: Recipe) -> Workload:
        live = [one for one in teachers if not self._is_read(one)]
        constraints = LayoutConstraints.of(self._student(layout), live, recipe, self.work.constraints.trains)
        to_cache = tuple(one for one in teachers if self._is_read(one) and self._runs(one))
        return dataclasses.replace(self.work, constraints=constraints, layout=layout, to_cache=to_cache)

    def _timed(self, work: Workload) -> tuple[float | None, float]:
        hours = [hours_of(one, self.efficiency) for one in (work, work.filling) if one]
        if hours[0] is None:
            return None, StepTime(work, self.efficiency).seconds().total
        total = sum(filter(None, hours))
        return (total if None not in hours else None), total

    def _suits_student(self, layout: Layout) -> bool:
        alone = LayoutConstraints(self._student(layout), self._recipes[0][0], self.work.constraints.trains)
        return not alone.problem(dataclasses.replace(layout, expert=1))

    def _holds_weights(self, layout: Layout, teachers: list[TeacherSpec]) -> bool:
        """A quick way to drop most layouts of a large teacher."""
        own = [(one.arch, one.layout_on(layout)) for one in teachers if one.runs_on_megatron and self._runs(one)]
        size = weight_bytes(self.work.recipe)
        return all(size * Stage(*pair, 0, size).parameters < self.work.machine.capacity(layout) for pair in own)

    def _best(self, layout: Layout, teachers: list[TeacherSpec]) -> Choice | None:
        """Of the sizes of a micro-batch and the kinds of recomputation. Each is raised only while that may help."""
        best = None
        for recipes in self._recipes:
            works = (self._workload(layout, teachers, recipe) for recipe in recipes)
            first = next(works)
            if any(one and one.constraints.problem(layout) for one in (first, first.filling)):
                if first.recipe.train.micro_batch_size == 1:
                    break
                continue
            room = self.filled * first.capacity
            fitting = (one for one in itertools.chain([first], works) if peak_of(one.own_phases) <= room)
            if not (work := next(fitting, None)) or (work.filling and not work.filling.fits):
                break
            hours, cost = self._timed(work)
            if best and cost * _WORTH_A_LARGER_BATCH > best.cost:
                break
            best = Choice(work, self._overrides(work, teachers), hours, cost)
        return best

    def _overrides(self, work: Workload, teachers: list[TeacherSpec]) -> list[str]:
        given, layout = self.work.recipe, work.layout
        found = layout_overrides(layout, given.parallel, with_size=True)
        for teacher in teachers:
            own, before = teacher.section, given.named_teachers[teacher.name]
            for name in ("tensor", "expert") if own.parallel else ():
                if (size := getattr(own.parallel, name)) != getattr(before.parallel, name, None):
                    found.append(f"{teacher.key}.parallel.{name}={size or 'null'}")
            found += [f"{teacher.key}.parallel=null"] if before.parallel and not own.parallel else []
            if own.cache != before.cache:
                found.append(f"{teacher.key}.cache" + (f".path={_as_text(own.cache.path)}" if own.cache else "=null"))
        for name in ("micro_batch_size", "recompute"):
            if (value := getattr(work.recipe.train, name)) != getattr(given.train, name):
                found.append(f"train.{name}={value}")
        parallel = given.parallel.model_copy(update={"nodes": layout.nodes})
        lacks_gpus = layout.accelerator == "gpu" and layout.devices > gpus().count
        lacks_gpus = lacks_gpus and not is_for_elsewhere(given.model_copy(update={"parallel": parallel}))
        return found + (["train.accelerator=gpu"] if lacks_gpus else [])

    def ranked(self, size: Layout) -> Iterator[Choice]:
        """On the nodes and devices of `size`: the best choice for each division of the ranks, the fastest first."""
        archs = [*self.work.constraints.models.values(), *(one.arch for one in self.teachers if one.runs_on_megatron)]
        layouts = _layouts(self.work, size, math.gcd(*(arch.num_moe_experts or 0 for arch in archs)) or 1)
        divisions = [
            (layout, teachers)
            for layout in layouts
            if self._suits_student(layout)
            for teachers in self._teachers_layouts(layout)
            if self._holds_weights(layout, teachers)
        ]
        seen = set()
        for choice in by_cost(list(filter(None, itertools.starmap(self._best, divisions)))):
            own = choice.work
            splits = dataclasses.replace(own.layout, virtual_pipeline=None), bool(own.constraints.apart)
            if splits in seen:
                continue
            if own.measuring and not own.measuring.fits and own.recipe.train.micro_batch_size == 1:
                return  # It has tried every layout.
            if own.fits and fits_node(own):
                seen.add(splits)
                yield choice
        if not seen and self.filled < 1:
            yield from dataclasses.replace(self, filled=1).ranked(size)

    def with_cache(self, cache: Cache | None) -> "Chooser":
        """For a recipe's only teacher."""
        teacher = dataclasses.replace(
            self.teachers[0], section=self.teachers[0].section.model_copy(update={"cache": cache})
        )
        return Chooser(dataclasses.replace(self.work, to_cache=(teacher,) if cache else ()), [teacher], self.efficiency)

    def smallest_fit(self, size: Layout, most_ranks: int = 1024) -> Choice | None:
        """The best choice on these ranks, or else on the fewest GPUs that doubling them gives."""
        while not (best := next(self.ranked(size), None)) and size.accelerator == "gpu" and size.ranks < most_ranks:
            is_full = size.devices >= GPUS_A_NODE or (size.nodes > 1 and self.work.recipe.parallel.devices)
            doubled = 1 << (size.nodes if is_full else size.devices).bit_length()  # A batch suits powers of two.
            grown = {"nodes" if is_full else "devices": doubled}
            size = dataclasses.replace(size, **grown)  # type: ignore[arg-type]
        return best


def by_cost(choices: Sequence[Choice]) -> list[Choice]:
    """Of equally fast ones, that with the fewest overrides is first."""
    return sorted(choices, key=lambda one: (one.cost, len(one.overrides)))
