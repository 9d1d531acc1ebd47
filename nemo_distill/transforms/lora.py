"""LoRA on NeMo's PEFT modules: adding adapters to a student, merging them, and writing them for `peft`."""

import math
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from nemo.collections.llm.peft.lora import LoRALinear
from nemo.collections.llm.peft.utils import ParallelLinearAdapter, get_adapter_attributes_from_linear
from torch import Tensor, nn

from nemo_distill.hf.adapter import LORA_IN, LORA_OUT, write_adapter
from nemo_distill.hf.config import exported_family
from nemo_distill.hf.files import write_hf, write_tokens
from nemo_distill.hf.lazy import LazyTensors, row_blocks
from nemo_distill.models.gpt import seeded
from nemo_distill.plan.job import Export
from nemo_distill.portable.norms import NormLinear
from nemo_distill.recipe.models import Lora as Settings
from nemo_distill.specs.architecture import Architecture
from nemo_distill.transforms.base import StudentTransform


def _adapter(linear: Any, name: str, lora: Settings, generator: torch.Generator) -> ParallelLinearAdapter:
    """NeMo stores the adapter of a `linear_fc1` as gate and up, so an ungated one goes without its name."""
    input_is_parallel, inputs, outputs, _, _ = get_adapter_attributes_from_linear(linear)
    # NeMo has just asked Transformer Engine's layer for its normed input gathered over the sequence, whose gradient
    # that layer drops. So it hands over this rank's tokens, and the adapter gathers them.
    linear.return_layernorm_output_gathered = False
    adapter = ParallelLinearAdapter(
        *(inputs, outputs, lora.rank, name),
        activation="identity",
        input_is_parallel=input_is_parallel,
        model_parallel_config=linear.config,
        alpha=lora.alpha,
        disable_sequence_parallel_comm=not linear.config.sequence_parallel,
    )
    whole = torch.empty(lora.rank, inputs).uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs), generator=generator)
    parts = whole.chunk(parallel_state.get_tensor_model_parallel_world_size(), dim=int(input_is_parallel))
    with torch.no_grad():
        adapter.linear_in.weight.copy_(parts[parallel_state.get_tensor_model_parallel_rank()])
        adapter.linear_out.weight.zero_()
    return adapter


class Lora(StudentTransform):
    def __init__(self, settings: Settings, arch: Architecture, seed: int) -> None:
        self._settings, self._arch, self._seed = settings, arch, seed
        self.penalties = {"l1_loss": settings.l1} if settings.l1 else {}

    def apply(self, chunk: GPTModel) -> None:
        """Freeze the model, but for a classifier's head, and adapt its linear layers. Experts stay as they are."""
        chunk.requires_grad_(False)
        if self._arch.num_labels and chunk.post_process:
            chunk.output_layer.requires_grad_(True)
        for layer in chunk.decoder.layers:
            places = [(layer.self_attention, "linear_qkv"), (layer.self_attention, "linear_proj")]
            places += [] if self._arch.num_moe_experts else [(layer.mlp, "linear_fc1"), (layer.mlp, "linear_fc2")]
            for parent, name in places:
                linear, generator = getattr(parent, name), seeded(self._seed, f"{layer.layer_number}.{name}")
                adapter = _adapter(linear, name if self._arch.gated_linear_unit else "", self._settings, generator)
                if isinstance(linear, NormLinear):
                    linear.return_layernorm_output = True
                setattr(parent, name, LoRALinear(linear, adapter))

    def owns(self, key: str) -> bool:
        return ".adapter." in key

    def finalize_grads(self, chunks: list[nn.Module]) -> dict[str, Tensor]:
        """The L1 term depends on no token, and its weights lie on every stage: so it joins the finished gradient."""
        if not self.penalties:
            return {}
        named = (pair for chunk in chunks for pair in chunk.named_parameters())
        adapters = [weight for name, weight in named if self.owns(name) and weight.requires_grad]
        for weight in adapters:
            weight.main_grad.add_(weight.sign(), alpha=self._settings.l1)  # type: ignore[attr-defined]
        if not adapters or parallel_state.get_data_parallel_rank(with_context_parallel=True):
            return {}
        return {"l1_loss": torch.stack([weight.abs().sum(dtype=torch.float32) for weight in adapters]).sum()}

    def export(self, tensors: LazyTensors, export: Export, to: Path) -> LazyTensors:
        plain = LazyTensors((name for name in tensors if not self.owns(name)), tensors.__getitem__, tensors.dtype)
        if "adapter" in export.names:
            (folder := to / "adapter").mkdir()
            arch = self._arch
            if export.writes_base:
                arch = arch.changed(family=exported_family(arch).model_type)
                write_hf(folder / "base", self._arch, plain, export.recipe.task, export.pretrained, export.end_tokens)
            write_tokens(folder, self._arch, export.pretrained, export.end_tokens)
            write_adapter(folder, tensors, arch, self._settings, export.base, export.revision)

        def merged(name: str, base: Tensor) -> Tensor:
            if (module := name.removesuffix(".weight")) + LORA_IN in tensors:
                first, second = (tensors[module + half].float() for half in (LORA_IN, LORA_OUT))
                scale = self._settings.alpha / self._settings.rank
                for rows in row_blocks(base):
                    base[rows] = base[rows].float() + second[rows] @ first * scale
            return base

        return plain.changed(merged)
