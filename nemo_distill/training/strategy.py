"""NeMo's Lightning module, strategy and trainer, set up for one rank."""

from collections.abc import Callable, Iterator
from typing import Any

import nemo.lightning as nl
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from megatron.core import ModelParallelConfig, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig
from nemo.collections import llm
from torch import Tensor

from nemo_distill.launch.rank import open_store
from nemo_distill.models.distiller import Distiller
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.portable.stack import collective_timeout, regroup
from nemo_distill.training.pipeline import PipelineSteps
from nemo_distill.training.provider import ModelProvider, report_runs_on


class Module(llm.GPTModel):
    """One pipeline chunk. NeMo makes the later ones by calling the constructor again."""

    def __init__(self, provider: ModelProvider) -> None:
        # The strategy writes its layout into this config. Ours get theirs in `rank_config`, each as suits its model.
        super().__init__(ModelParallelConfig())
        self.provider = provider

    def configure_model(self, vp_stage: int | None = None) -> None:
        if "module" not in self._modules:
            self.config, self.module = self.provider.student, self.provider.build(vp_stage)
            self.vp_stage = vp_stage or 0  # NeMo asks for it, and finds the model's only through its DDP wrapper.

    def log(self, *_: Any, **__: Any) -> None:
        """Lightning would wait for the device to read each value that NeMo logs."""

    def forward_step(self, batch: PackedBatch, with_teacher: bool) -> Any:
        return self.module(batch=batch, with_teacher=with_teacher)


class Strategy(nl.MegatronStrategy):
    grad_norm: float
    """Of the last update, before clipping."""
    train_step: Callable[[Any], Tensor]
    """Takes what the dataloader yields. Set once, by `ModelRunner.fit`."""

    def setup_distributed(self) -> None:
        is_first = not torch.distributed.is_initialized()
        with collective_timeout(timeout := self.lightning_module.provider.job.recipe.parallel.timeout_seconds):
            self.store = open_store(timeout) if is_first else None
            super().setup_distributed()
            if not is_first:  # `verify` trains several times in one process.
                regroup(self.model)
        tensor_parallel.model_parallel_cuda_manual_seed(1)  # NeMo seeds Megatron's generators only if it sees a GPU.

    def setup(self, trainer: nl.Trainer) -> None:
        super().setup(trainer)
        report_runs_on(self.lightning_module.provider.job)
        torch.cuda.synchronize()  # NeMo has moved the parameters into their buffers on a stream of its own.
        self.lightning_module.provider.load(self.chunks, self.root_device)

    def training_step(self, dataloader_iter: Iterator[Any]) -> Tensor:
        return self.train_step(next(dataloader_iter)[0])

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        """NeMo's would send the norm back to the device, to log it."""
        loss, self.grad_norm, _zeros = optimizer.step(closure)
        return loss

    def teardown(self) -> None:
        """Lightning would copy both models and the optimizer to main memory, in a process that is about to end."""

    @property
    def chunks(self) -> list[Distiller]:
        return [part for chunk in self.megatron_parallel for part in chunk.modules() if isinstance(part, Distiller)]


def build_trainer(provider: ModelProvider) -> nl.Trainer:
    job, layout, dtype = provider.job, provider.job.layout, provider.dtype
    overlap = layout.data * layout.context > 1
    strategy = Strategy(
        tensor_model_parallel_size=layout.tensor,
        sequence_parallel=layout.sequence,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=layout.virtual_pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        pipeline_dtype=dtype,
        process_group_backend="gloo" if layout.accelerator == "cpu" else "nccl",
        ddp=DistributedDataParallelConfig(
            use_distributed_optimizer=True,  # ZeRO-1
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
            bucket_size=job.recipe.parallel.bucket_size,
        ),
        setup_optimizers=job.learns,
        ckpt_async_save=False,
        use_gloo_process_groups=False,  # Nothing uses them, and they fail where a host's name means loopback.
    )
    strategy.log_train_loss = False
    precision = nl.MegatronMixedPrecision("bf16-mixed" if dtype == torch.bfloat16 else "32", params_dtype=dtype)
    trainer = nl.Trainer(
        accelerator=layout.accelerator,
        devices=layout.devices,
        num_nodes=layout.nodes,
        strategy=strategy,
        plugins=[precision, TorchElasticEnvironment()],
        max_epochs=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        inference_mode=False,
    )
    # Added afterwards, as the trainer copies its arguments.
    trainer.callbacks.append(PipelineSteps(sum(provider.slots.values())))
    return trainer
