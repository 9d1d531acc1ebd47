"""Megatron's schedules, fed with a step's micro-batches and told the shape of each tensor between stages."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from nemo.lightning.megatron_parallel import MegatronStep

from nemo_distill.models.packed_batch import PackedBatch


def _arrivals(batches: list[PackedBatch], stages: int, chunks: int) -> Iterator[PackedBatch]:
    """The order in which a rank's chunks take micro-batches: each in turn takes as many as there are stages."""
    for start in range(0, len(batches), stages):
        yield from batches[start : start + stages] * chunks


class _Communicator(P2PCommunicator):
    """The schedules expect one length for all micro-batches, and the student's hidden size.

    Every stage has every micro-batch, and so knows each shape. Megatron would exchange them, and wait for the device.
    """

    def __init__(self, config: Any, batches: list[PackedBatch], width: int) -> None:
        super().__init__(group := parallel_state.get_pipeline_model_parallel_group(), copy.copy(config))
        self.config.variable_seq_lengths = True
        chunks, stages = config.virtual_pipeline_model_parallel_size or 1, group.size()
        self._width, self._parts = width, config.tensor_model_parallel_size if config.sequence_parallel else 1
        # The model's first chunk receives no states, and its last no gradients.
        self._states = _arrivals(batches, stages, chunks - (group.rank() == 0))
        self._gradients = _arrivals(batches, stages, chunks - (group.rank() == stages - 1))

    def _communicate_shapes(self, _next: Any, _previous: Any, states: bool, gradients: bool) -> list[Any]:
        return [
            (next(batches).tokens.shape[1] // self._parts, 1, self._width) if receives else None
            for batches, receives in ((self._states, states), (self._gradients, gradients))
        ]


@dataclasses.dataclass
class _Step(MegatronStep):
    width: int = 0

    def __call__(self) -> Any:
        batches, options = next(self.data)[0], {}
        if parallel_state.get_pipeline_model_parallel_world_size() > 1:
            options["p2p_communicator"] = _Communicator(self.pl_module.config, batches, self.width)
            groups = ["tp", "cp", "pp", "embd", "pos_embd", "dp_cp"]
            options["pg_collection"] = ProcessGroupCollection.use_mpu_process_groups(groups)
        outputs = self.forward_backward_func(
            forward_step_func=self.forward_step_func,
            data_iterator=[iter(batches) for _ in self.pipeline],
            model=list(self.pipeline),
            num_microbatches=len(batches),
            seq_length=sum(batches[0].documents.lengths),
            micro_batch_size=1,
            forward_only=self.forward_only,
            **options,
        )
        return outputs or [{}]  # Given none, NeMo would copy a zero to the device, and wait for that.


class PipelineSteps(pl.Callback):
    def __init__(self, width: int) -> None:
        self._width = width

    def on_megatron_step_start(self, step: MegatronStep) -> MegatronStep:
        fields = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
        return _Step(**fields, width=self._width)
