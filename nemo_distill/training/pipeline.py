"""Megatron's schedules, fed with a step's micro-batches and told how wide the tensor between stages is."""

import dataclasses
from typing import Any

import lightning.pytorch as pl
from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from nemo.lightning.megatron_parallel import MegatronStep

from nemo_distill.models.stream import Stream


class _WideCommunicator(P2PCommunicator):
    """The schedules expect the student's hidden size. NeMo's adjustment skips validation and interleaving."""

    def __init__(self, config: Any, width: int) -> None:
        super().__init__(parallel_state.get_pipeline_model_parallel_group(), config)
        self._width = width

    def _communicate(self, *, tensor_shape: Any, **options: Any) -> Any:
        return super()._communicate(tensor_shape=tensor_shape and (*tensor_shape[:-1], self._width), **options)


@dataclasses.dataclass
class _Step(MegatronStep):
    width: int = 0
    sequence_parallel: bool = False

    def __call__(self) -> Any:
        batches = next(self.data)[0]
        streams = [Stream.of(batch, self.sequence_parallel, self.trainer.strategy.root_device) for batch in batches]
        options = {}
        if parallel_state.get_pipeline_model_parallel_world_size() > 1:
            options["p2p_communicator"] = _WideCommunicator(self.pl_module.config, self.width)
            options["pg_collection"] = ProcessGroupCollection.use_mpu_process_groups(
                ["tp", "cp", "pp", "embd", "pos_embd", "dp_cp"]
            )
        return self.forward_backward_func(
            forward_step_func=self.forward_step_func,
            data_iterator=[iter(streams) for _ in self.pipeline],
            model=list(self.pipeline),
            num_microbatches=len(streams),
            seq_length=len(batches[0].tokens),
            micro_batch_size=1,
            forward_only=self.forward_only,
            **options,
        )


class PipelineSteps(pl.Callback):
    def __init__(self, width: int, sequence_parallel: bool) -> None:
        self._width, self._sequence_parallel = width, sequence_parallel

    def on_megatron_step_start(self, step: MegatronStep) -> MegatronStep:
        fields = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
        return _Step(**fields, width=self._width, sequence_parallel=self._sequence_parallel)
