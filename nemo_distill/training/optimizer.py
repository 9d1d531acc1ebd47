"""Megatron's distributed AdamW (ZeRO-1), and the division of the gradients by the count of targets."""

from typing import Any

import nemo.lightning as nl
import torch
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig
from torch import Tensor, nn

from nemo_distill.recipe.schema import Optim
from nemo_distill.transforms.base import StudentTransform


def parts_of(optimizer: Any) -> list[Any]:
    """Megatron's optimizers behind NeMo's: one for the dense parameters, and one for experts."""
    inner = optimizer.mcore_optimizer
    return [part for part in getattr(inner, "chained_optimizers", [inner]) if not part.is_stub_optimizer]


class Optimizer(nl.MegatronOptimizerModule):
    def __init__(self, optim: Optim, transforms: list[StudentTransform]) -> None:
        config = OptimizerConfig(
            lr=optim.lr,
            weight_decay=optim.weight_decay,
            adam_beta1=optim.betas[0],
            adam_beta2=optim.betas[1],
            clip_grad=optim.clip_grad,
            use_distributed_optimizer=True,
        )
        super().__init__(config, no_weight_decay_cond=self._never_decays)
        self._decay_embeddings = optim.decay_embeddings
        self._transforms = transforms
        self.penalty_weights = {name: weight for own in transforms for name, weight in own.penalties.items()}
        self.penalties: dict[str, Tensor | float] = dict.fromkeys(self.penalty_weights, 0.0)
        """This rank's part of each, before the last update."""

    def io_init(self, **_: Any) -> None:
        """NeMo would record the arguments, and for a second optimizer in a process takes the base class's for ours."""

    def _never_decays(self, name: str, parameter: nn.Parameter) -> bool:
        # Under pipeline parallelism the last stage's copy of a tied embedding is called `output_layer.weight`.
        is_embedding = ".embedding." in f".{name}" or getattr(parameter, "shared_embedding", False)
        return parameter.dim() == 1 or (is_embedding and not self._decay_embeddings)

    def optimizers(self, model: Any) -> list[Any]:
        made: list[Any] = super().optimizers(model)
        for part in parts_of(made[0]):
            if isinstance(part.optimizer, torch.optim.AdamW):
                for group in part.optimizer.param_groups:
                    group["fused"] = True
        return made

    def on_train_batch_start(self, *_: Any) -> None:
        """NeMo's would log the rate through Lightning."""

    def set_lr(self, rate: float) -> None:
        self.lr = rate
        for part in parts_of(self._optimizers[0]):
            for group in part.optimizer.param_groups:
                group["lr"] = rate

    @torch.no_grad()
    def finalize_model_grads(self, chunks: list[Any], targets: Tensor, **options: Any) -> None:
        """Sum the gradients over the ranks, and divide by the global count of targets. Collective."""
        super().finalize_model_grads(chunks, None, **options)  # Given the count, it would wait to see if that is 0.
        pipeline = parallel_state.get_pipeline_model_parallel_group()
        torch.distributed.broadcast(targets, group=pipeline, group_src=pipeline.size() - 1)
        torch.distributed.all_reduce(targets, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
        for chunk in chunks:
            chunk.scale_gradients(1.0 / targets.clamp(min=1))
        for transform in self._transforms:
            self.penalties |= transform.finalize_grads(chunks)
