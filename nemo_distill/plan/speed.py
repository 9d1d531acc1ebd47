"""How long a step takes, from its FLOPs, its communication and the pipeline's bubble. docs/plan.md gives the method."""

import dataclasses
from typing import NamedTuple

from nemo_distill.arithmetic import ceil_div
from nemo_distill.plan.memory import Stage, end_stages, weight_bytes
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.plan.workload import Workload
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout

ASSUMED_EFFICIENCY = 0.5
_LINK_SHARE = 0.7  # of a link's nominal rate
_LATENCY = 20e-6  # seconds for any exchange
_LAUNCH = 500e-6  # seconds in which the host queues one layer's forward pass; a GPU that is faster waits


class Seconds(NamedTuple):
    """Of the slowest rank."""

    computing: float = 0.0
    communicating: float = 0.0
    bubble: float = 0.0

    @property
    def total(self) -> float:
        return self.computing + self.communicating + self.bubble

    def plus(self, other: "Seconds", times: float = 1.0) -> "Seconds":
        return Seconds(*(own + times * theirs for own, theirs in zip(self, other, strict=True)))


def micro_batches(work: Workload) -> int:
    """Of one rank, in a step."""
    train = work.recipe.train
    return ceil_div(train.global_batch_size, train.micro_batch_size * work.layout.data)


def _idle(layout: Layout) -> float:
    """The micro-batches for whose time a stage waits, in a step."""
    return (layout.pipeline - 1) / (layout.virtual_pipeline or 1)


def bubble_share(work: Workload) -> float:
    """Of the pipeline's schedule, in which a stage waits for the others."""
    idle = _idle(work.layout)
    return idle / (micro_batches(work) + idle)


@dataclasses.dataclass
class StepTime:
    work: Workload
    efficiency: float

    def __post_init__(self) -> None:
        recipe = self.work.recipe
        self._chip, self._size = self.work.machine.chip, weight_bytes(recipe)
        self._flops = self.work.machine.flops(recipe.train.precision) * self.efficiency
        self._length = self.work.amount.sequence_tokens or recipe.data.seq_length
        self._tokens = recipe.train.micro_batch_size * self._length

    def _rate(self, stride: int, ranks: int, is_ring: bool = True) -> float:
        """Bytes a second among ranks that lie `stride` apart. A ring uses the links of all its ranks in a node."""
        layout, chip = self.work.layout, self._chip
        if layout.nodes == 1 or layout.devices % (stride * ranks) == 0:
            return 1e9 * _LINK_SHARE * chip.link_rate
        links = max(min(layout.devices // stride, ranks - 1), 1) if is_ring else 1
        return 1e9 * _LINK_SHARE * min(chip.link_rate, chip.network_rate * links)

    def _gather(self, size: float, stride: int, ranks: int, is_ring: bool = True) -> float:
        """An all-gather or a reduce-scatter of `size` bytes in all. An all-reduce is two."""
        return _LATENCY + size * (ranks - 1) / ranks / self._rate(stride, ranks, is_ring) if ranks > 1 else 0.0

    def _attention_flops(self, arch: Architecture) -> float:
        """For a token, in a document that fills its sequence."""
        is_local = arch.window_size and not arch.window_attn_skip_freq
        seen = min(self._length / 2, arch.window_size[0]) if arch.window_size and is_local else self._length / 2
        return 4 * seen * arch.num_attention_heads * arch.head_size

    def _layer(self, arch: Architecture, layout: Layout, tokens: float) -> Seconds:
        """One forward pass over a micro-batch."""
        flops = (
            tokens * (2 * arch.active_layer_parameters + self._attention_flops(arch)) / layout.tensor / layout.context
        )
        own = tokens / layout.context * arch.hidden_size * self._size
        keys = tokens * 2 * arch.groups * arch.head_size / layout.tensor * self._size
        exchanges = 4 * self._gather(own, 1, layout.tensor) + self._gather(keys, layout.tensor, layout.context)
        if arch.num_moe_experts:
            exchanges += 2 * self._gather(own * arch.moe_router_topk, layout.tensor, layout.expert, is_ring=False)
        return Seconds(max(flops / self._flops, _LAUNCH), exchanges)

    def _passes(self, arch: Architecture) -> Seconds:
        """What training multiplies a layer's forward pass by. LoRA forms no gradients of the weights."""
        recipe, attention = self.work.recipe, self._attention_flops(arch)
        selective = attention / (attention + 2 * arch.active_layer_parameters)
        again = {"none": 0, "selective": selective, "full": 1}[recipe.train.recompute]
        return Seconds((2 if recipe.student.lora else 3) + again, 2 + again)

    def _stage(self, stage: Stage, tokens: float, trains: bool) -> Seconds:
        """One model's part of a micro-batch."""
        arch, layout = stage.arch, stage.layout
        layer, passes = self._layer(arch, layout, tokens), self._passes(arch) if trains else Seconds(1, 1)
        has_head = stage.is_last and not arch.num_labels
        head = has_head * 2 * tokens * arch.embedding_parameters / layout.tensor / layout.context / self._flops
        sent = tokens * arch.hidden_size * self._size / layout.context / (layout.tensor if layout.sequence else 1)
        stride, sends = layout.ranks // layout.pipeline, (1 + trains) * (layout.virtual_pipeline or 1)
        between = (layout.pipeline > 1) * sends * (_LATENCY + sent / self._rate(stride, layout.pipeline, is_ring=False))
        return Seconds(
            stage.layers * layer.computing * passes.computing + head * min(passes.computing, 3),
            stage.layers * layer.communicating * passes.communicating + between,
        )

    def _pipeline(self, layout: Layout, models: list[tuple[Architecture, bool]], tokens: float) -> Seconds:
        """A step's micro-batches through models that share stages. Each comes with whether it trains."""
        by_stage = []
        for number in end_stages(layout):
            by_stage.append(Seconds())
            for arch, trains in models:
                by_stage[-1] = by_stage[-1].plus(self._stage(Stage(arch, layout, number, self._size), tokens, trains))
        slowest = max(by_stage, key=lambda one: one.total)
        return Seconds(bubble=_idle(layout) * slowest.total).plus(slowest, micro_batches(self.work))

    def _apart(self, teacher: TeacherSpec) -> Seconds:
        """A server is taken to keep up."""
        layout = self.work.layout
        if teacher.runs_on_megatron:
            own = teacher.layout_on(layout)
            return self._pipeline(own, [(teacher.arch, False)], self._tokens * layout.data / own.data)
        sharing = min(layout.tensor * layout.context, self.work.recipe.train.micro_batch_size)
        flops = 2 * (teacher.parameters or 0) * self._tokens * micro_batches(self.work) / sharing
        return Seconds(flops / self._flops)

    def _update(self, arch: Architecture, hidden_by: float) -> Seconds:
        """The optimizer, and that part of its exchanges which one micro-batch's work does not hide."""
        layout, lora = self.work.layout, self.work.recipe.student.lora
        trained, replicas = Stage(arch, layout, 0, self._size).trained(lora), layout.data * layout.context
        moved = trained * (12 + 36 / replicas) / (1e9 * self._chip.memory_rate)
        return Seconds(moved, max(self._gather(trained * (4 + self._size), layout.tensor, replicas) - hidden_by, 0))

    def _decoding(self, arch: Architecture) -> Seconds:
        """On-policy answers of full length. A token waits for each layer's weights, or for the host."""
        recipe, layout = self.work.recipe, self.work.layout
        answers = ceil_div(round(recipe.train.on_policy * recipe.train.global_batch_size), layout.data * layout.context)
        tokens = ceil_div(answers, recipe.sampling.batch_size) * recipe.sampling.max_new_tokens
        weights = arch.layer_parameters * self._size / layout.tensor / (1e9 * self._chip.memory_rate)
        layer = Seconds(max(weights, _LAUNCH), 2 * self._gather(0, 1, layout.tensor))
        return Seconds().plus(layer, tokens * arch.num_layers)

    def seconds(self) -> Seconds:
        """Of a global batch. Each row has one of several teachers, so their mean counts."""
        own = self.work.constraints
        models = [(arch, own.trains and owner == "student") for owner, arch in own.models.items()]
        step = schedule = self._pipeline(self.work.layout, models, self._tokens)
        for teacher in own.apart:
            step = step.plus(self._apart(teacher), 1 / max(len(self.work.recipe.named_teachers), 1))
        if own.trains:
            step = step.plus(self._update(own.models["student"], schedule.computing / micro_batches(self.work)))
            step = step.plus(self._decoding(own.models["student"]))
        return step
