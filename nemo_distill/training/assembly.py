"""NeMo's trainer, strategy and Lightning module, put together for one rank."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import nemo.lightning as nl
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.trainer.states import TrainerFn
from megatron.core import ModelParallelConfig, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig
from nemo.collections import llm
from nemo.lightning.megatron_parallel import MegatronLossReduction
from torch import Tensor

from nemo_distill.data.batches import MicroBatch
from nemo_distill.launch import channel
from nemo_distill.launch.messages import RunsOn
from nemo_distill.launch.rank import open_store
from nemo_distill.models.distiller import STUDENT, TEACHER, Distiller, Outputs, Slot
from nemo_distill.models.gpt import build_gpt, rank_config
from nemo_distill.models.lora import add_adapters
from nemo_distill.models.stream import Stream
from nemo_distill.models.weights import load_weights
from nemo_distill.plan.job import Job
from nemo_distill.portable.engine import has_transformer_engine
from nemo_distill.portable.layers import attention_kernel
from nemo_distill.portable.stack import collective_timeout, regroup
from nemo_distill.recipe.module_names import layer_of
from nemo_distill.training.pipeline import PipelineSteps
from nemo_distill.versions import loaded_versions

Head = Callable[[Stream, Outputs], Tensor | None]
"""What becomes of the last stage's outputs. It gives the summed loss, if there is one."""


class Blueprint:
    """All that each pipeline chunk is built from. No dataclass: NeMo would copy one for each chunk."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.dtype = torch.bfloat16 if job.recipe.train.precision == "bf16" else torch.float32
        # The teacher gets the student's number of rows, so that both cut the vocabulary at the same ids.
        rows = job.layout.padded_vocabulary(job.student.shape.vocab_size or job.vocab_size)
        recomputes = job.recipe.train.recompute == "full"
        self.student = rank_config(job.student.shape, self.dtype, job.layout, rows, recomputes=recomputes)
        self.teacher = job.teacher and rank_config(job.teacher.shape, self.dtype, job.layout, rows)
        self.pairs = job.recipe.loss.hidden if job.learns else []
        self.slots: dict[Slot, int] = {}
        for owner, config in ((STUDENT, self.student), (TEACHER, self.teacher)):
            if config:
                last_stage_starts = config.num_layers - job.layout.layers_by_stage(config.num_layers)[-1]
                names = [getattr(pair, owner) for pair in self.pairs]
                early = [n for n in names if n == "embedding" or layer_of(n) in range(last_stage_starts)]
                self.slots |= {(owner, name): config.hidden_size for name in ("", *early)}
        self.head: Head = lambda stream, outputs: None
        self.with_teacher = True

    def runs_on(self) -> RunsOn:
        kernels = dict.fromkeys(attention_kernel(config) for config in (self.student, self.teacher) if config)
        layers = "transformer_engine" if has_transformer_engine() else "portable"
        lines = {"Layers": layers, "Attention": "; the teacher's: ".join(kernels), "Versions": loaded_versions()}
        return RunsOn("\n".join(f"{name}: {text}" for name, text in lines.items()), layers)

    def build(self, vp_stage: int | None) -> Distiller:
        job = self.job
        student = build_gpt(self.student, job.student.shape.num_labels, vp_stage)
        teacher = job.teacher and build_gpt(self.teacher, job.teacher.shape.num_labels, vp_stage)
        if job.learns and job.recipe.student.lora:
            add_adapters(student, job.student.shape, job.recipe.student.lora, job.recipe.seed)
        for layer in student.decoder.layers:
            layer.recompute = job.recipe.train.recompute == "full"
            layer.self_attention.recompute = job.recipe.train.recompute == "selective"
            if job.student.shape.num_moe_experts:
                layer.mlp.router.weights = job.router_weights
        return Distiller.of(
            student, teacher, self.pairs, self.slots, bool(job.student.shape.num_labels), job.recipe.seed
        )


class _Reduction(MegatronLossReduction):
    """Hands Megatron a sum and a count. It divides the gradients by the global count, which makes the mean exact."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self._blueprint = blueprint

    def forward(self, batch: Stream, outputs: Outputs) -> tuple[Tensor, Tensor, dict[str, Any]]:
        total = self._blueprint.head(batch, outputs)
        count = batch.places.new_full((), len(batch.places), dtype=torch.int)
        return count.float() if total is None else total, count, {}

    def reduce(self, _: Any) -> Tensor:
        return torch.zeros(())


class Module(llm.GPTModel):
    """One pipeline chunk. NeMo makes the later ones by calling the constructor again."""

    def __init__(self, blueprint: Blueprint) -> None:
        # The strategy writes its layout into this config. Ours get theirs in `rank_config`, each as suits its model.
        super().__init__(ModelParallelConfig())
        self.blueprint = blueprint
        self._training_loss_reduction = self._validation_loss_reduction = _Reduction(blueprint)

    def configure_model(self, vp_stage: int | None = None) -> None:
        if "module" not in self._modules:
            self.config, self.module = self.blueprint.student, self.blueprint.build(vp_stage)
            self.vp_stage = vp_stage or 0  # NeMo asks for it, and finds the model's only through its DDP wrapper.

    def log(self, *_: Any, **__: Any) -> None:
        """Lightning would wait for the device to read each value that NeMo logs."""

    def data_step(self, streams: Iterator[Stream]) -> Stream:
        return next(streams)

    def forward_step(self, stream: Stream) -> Any:
        return self.module(stream=stream, with_teacher=self.blueprint.with_teacher)


class Strategy(nl.MegatronStrategy):
    grad_norm: float
    """Of the last update, before clipping."""

    def setup_distributed(self) -> None:
        is_first = not torch.distributed.is_initialized()
        with collective_timeout(timeout := self.lightning_module.blueprint.job.recipe.parallel.timeout_seconds):
            self.store = open_store(timeout) if is_first else None
            super().setup_distributed()
            if not is_first:  # `verify` trains several times in one process.
                regroup(self.model)
        tensor_parallel.model_parallel_cuda_manual_seed(1)  # NeMo seeds Megatron's generators only if it sees a GPU.

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        job = self.lightning_module.blueprint.job
        channel.report(runs_on := self.lightning_module.blueprint.runs_on())
        print(runs_on.text)  # to the rank's log
        torch.cuda.synchronize()  # NeMo has moved the parameters into their buffers on a stream of its own.
        for model, chunks in (
            (job.teacher, [chunk.teacher_model for chunk in self.chunks]),
            (job.student, self.chunks),
        ):
            if model and model.checkpoint:
                load_weights(chunks, model.checkpoint, model.key, job.vocab_size)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *_: Any, **__: Any) -> Any:
        """NeMo's would send the norm back to the device, to log it."""
        loss, self.grad_norm, _zeros = optimizer.step(closure)
        return loss

    def teardown(self) -> None:
        """Lightning would copy both models and the optimizer to main memory, in a process that is about to end."""

    @property
    def chunks(self) -> list[Distiller]:
        return [
            next(part for part in module.modules() if isinstance(part, Distiller)) for module in self.megatron_parallel
        ]


@dataclasses.dataclass
class Rank:
    """A rank's trainer and models."""

    job: Job

    @functools.cached_property
    def module(self) -> Module:
        return Module(Blueprint(self.job))

    @functools.cached_property
    def strategy(self) -> Strategy:
        layout = self.job.layout
        overlap = layout.data * layout.context > 1
        strategy = Strategy(
            tensor_model_parallel_size=layout.tensor,
            sequence_parallel=layout.sequence,
            pipeline_model_parallel_size=layout.pipeline,
            virtual_pipeline_model_parallel_size=layout.virtual_pipeline,
            context_parallel_size=layout.context,
            expert_model_parallel_size=layout.expert,
            pipeline_dtype=self.module.blueprint.dtype,
            process_group_backend="gloo" if layout.accelerator == "cpu" else "nccl",
            ddp=DistributedDataParallelConfig(
                use_distributed_optimizer=True,
                grad_reduce_in_fp32=True,
                overlap_grad_reduce=overlap,
                overlap_param_gather=overlap,
                bucket_size=self.job.recipe.parallel.bucket_size,
            ),
            setup_optimizers=self.job.learns,
            ckpt_async_save=False,
            use_gloo_process_groups=False,  # Nothing uses them, and they fail where a host's name means loopback.
        )
        strategy.log_train_loss = False
        return strategy

    @functools.cached_property
    def trainer(self) -> Any:
        layout, dtype = self.job.layout, self.module.blueprint.dtype
        precision = nl.MegatronMixedPrecision("bf16-mixed" if dtype == torch.bfloat16 else "32", params_dtype=dtype)
        trainer = nl.Trainer(
            accelerator=layout.accelerator,
            devices=layout.devices,
            num_nodes=layout.nodes,
            strategy=self.strategy,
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
        trainer.callbacks.append(PipelineSteps(sum(self.module.blueprint.slots.values())))
        return trainer

    def start_without_optimizer(self) -> "Rank":
        """Build and load the models, for a job that only runs them forward."""
        self.trainer.state.fn = TrainerFn.TESTING
        self.module.trainer = self.trainer
        self.strategy.connect(self.module)
        self.strategy.setup_environment()
        self.module.configure_model()
        self.strategy.setup(self.trainer)
        return self

    def any_wishes(self, *wishes: bool) -> list[bool]:
        """For each wish, whether this rank or any other has it."""
        votes = torch.stack([torch.full((), float(wish), device=self.strategy.root_device) for wish in wishes])
        torch.distributed.all_reduce(votes)
        return list(map(bool, votes.tolist()))

    def use(self, head: Head, with_teacher: bool) -> None:
        self.module.blueprint.head, self.module.blueprint.with_teacher = head, with_teacher

    @torch.no_grad()
    def forward(self, batches: list[MicroBatch], head: Head) -> None:
        """Run micro-batches through Megatron's schedule in evaluation mode, and give each one's outputs to `head`."""
        self.use(head, with_teacher=True)
        streams = [Stream.of(batch, self.job.layout.sequence, self.strategy.root_device) for batch in batches]
        self.strategy.megatron_parallel.eval()
        self.strategy.megatron_parallel.validation_step(iter([(streams,)]))
        self.strategy.megatron_parallel.train()
