"""From an Architecture to NeMo's `GPTConfig`, and to this rank's part of a Megatron GPT."""

import contextlib
import dataclasses
import functools
import pkgutil
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from megatron.core import parallel_state
from megatron.core.activations import squared_relu
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import make_sharded_tensor_for_checkpoint, make_tp_sharded_tensor_for_checkpoint
from nemo.collections import llm
from nemo.collections.llm.fn import activation
from nemo.collections.llm.gpt.model import llama
from torch import Tensor, nn

from nemo_distill.families import FAMILIES
from nemo_distill.launch.rank import open_store
from nemo_distill.portable.engine import has_transformer_engine
from nemo_distill.portable.layers import block_spec
from nemo_distill.portable.rope import Rope
from nemo_distill.specs.architecture import CONFIG_FIELDS, Architecture
from nemo_distill.specs.layout import Layout

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu, "squared_relu": squared_relu}
ACTIVATIONS["gelu_tanh"] = activation.openai_gelu
CLASSIFIER_KEY = "score.weight"
# Off in every config that we save, since NeMo cannot even open one that has them on without Transformer Engine.
NEEDS_TRANSFORMER_ENGINE = dict.fromkeys(
    ("apply_rope_fusion", "persist_layer_norm", "moe_permute_fusion", "moe_grouped_gemm"), False
)


def dtype_of(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" else torch.float32


def nemo_class(name: str) -> Any:
    """One of a family's `nemo_classes`."""
    return pkgutil.resolve_name(f"nemo.collections.llm.gpt.model.{name}")


def gpt_config(arch: Architecture, dtype: torch.dtype, class_name: str, **settings: Any) -> llm.GPTConfig:
    """A config of one of NeMo's classes for this model, with further `settings`."""
    config_class = llama.Llama31Config if arch.scale_factor else nemo_class(class_name)
    known = {field.name for field in dataclasses.fields(config_class)}
    fields = {name: getattr(arch, name) for name in CONFIG_FIELDS & known} | arch.other | NEEDS_TRANSFORMER_ENGINE
    fields |= {name: flags and list(flags) for name, flags in arch.patterns_of(range(arch.num_layers)).items()}
    fields |= {
        "activation_func": ACTIVATIONS[arch.activation_func],
        "num_query_groups": arch.groups,
        "kv_channels": arch.head_size,
    }
    fields |= {"params_dtype": dtype, "bf16": dtype == torch.bfloat16}
    fields["bias_activation_fusion"] = arch.activation_func == "silu" and arch.gated_linear_unit
    fields["share_embeddings_and_output_weights"] |= bool(arch.num_labels)  # To NeMo a classifier has no output layer.
    return config_class(**fields | settings)


def seeded(seed: int, name: str) -> torch.Generator:
    """A generator for one named tensor, which is then the same whichever rank draws it."""
    return torch.Generator().manual_seed(xxhash.xxh3_64_intdigest(name.encode(), seed) >> 1)


def _leave_empty(weight: Tensor) -> None:
    """Weights are always loaded. But Megatron marks them as sharded only while it initialises them."""


def rank_config(
    arch: Architecture, dtype: torch.dtype, layout: Layout, vocab_rows: int, initialise: bool = False
) -> llm.GPTConfig:
    """The config of a model in `layout`, with `vocab_rows` rows in its embedding. Layers read its `arch`."""
    fused, experts = has_transformer_engine(), bool(arch.num_moe_experts)
    settings: dict[str, Any] = {
        "transformer_layer_spec": block_spec,
        "vocab_size": vocab_rows,
        "share_embeddings_and_output_weights": arch.tied,
        "use_cpu_initialization": layout.accelerator == "cpu",
        "calculate_per_token_loss": True,
        "tensor_model_parallel_size": layout.tensor,
        "sequence_parallel": layout.sequence,
        "context_parallel_size": layout.context,
        "expert_model_parallel_size": layout.expert if experts else 1,
        "pipeline_model_parallel_size": layout.pipeline,
        "virtual_pipeline_model_parallel_size": layout.virtual_pipeline,
        "pipeline_dtype": dtype,
        "batch_p2p_comm": not layout.virtual_pipeline,  # Batched, the two directions between two stages get mixed up.
        "batch_p2p_sync": False,  # It makes the host wait after each transfer, for a fault of torch 1.
        "overlap_p2p_comm": bool(layout.virtual_pipeline) and layout.accelerator == "gpu",
        "deallocate_pipeline_outputs": not layout.virtual_pipeline,  # It would free a tensor that is still being sent.
        "moe_token_dispatcher_type": "alltoall" if fused else "allgather",
        "moe_grouped_gemm": fused and experts and dtype == torch.bfloat16,
        "moe_router_load_balancing_type": "none",  # Our router has these two terms in its own form.
        "moe_z_loss_coeff": None,
        "gradient_accumulation_fusion": True,
        "apply_query_key_layer_scaling": False,  # for fp16 alone; Transformer Engine refuses it otherwise
    }
    # Compiled, dropout draws other masks, and may keep other tensors when a layer is recomputed.
    if arch.hidden_dropout or not fused:
        settings["bias_dropout_fusion"] = False
    if arch.activation_func == "squared_relu" and layout.accelerator == "cpu":
        settings["activation_func"] = activation.squared_relu  # Megatron's compiles at any size, or fails.
    if arch.activation_func == "gelu_tanh":
        settings["activation_func"] = functools.partial(F.gelu, approximate="tanh")  # one kernel, and one saved tensor
    if experts and not fused:
        settings["bias_activation_fusion"] = False
    if layout.pipeline > 1:
        stages = [["decoder"] * count for count in layout.layers_by_stage(arch.num_layers)]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        settings["pipeline_model_parallel_layout"] = stages
    if not initialise:
        settings |= dict.fromkeys(("init_method", "output_layer_init_method", "embedding_init_method"), _leave_empty)
        settings["perform_initialization"] = layout.tensor > 1
    config = gpt_config(arch, dtype, FAMILIES[arch.family].nemo_classes[0], **settings)
    config.arch = arch
    return config


class OutputWeight(nn.Module):
    """Stands in for the output layer, whose product the fused head forms. Calling it gives the weight.

    It must be called: with overlapped gathering of parameters, that is when Megatron waits for the weight.
    """

    def __init__(self, weight: nn.Parameter | None, is_classifier: bool) -> None:
        super().__init__()
        self.weight, self._is_classifier = weight, is_classifier

    def forward(self) -> Tensor | None:
        return self.weight

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        name = f"{prefix}weight"
        if self._is_classifier:  # whole on every tensor rank
            key = prefix.removesuffix("output_layer.") + CLASSIFIER_KEY
            return {name: make_sharded_tensor_for_checkpoint(self.weight, key)}
        return {} if self.weight is None else {name: make_tp_sharded_tensor_for_checkpoint(self.weight, name)}


def build_gpt(config: llm.GPTConfig, vp_stage: int | None = None, on_meta: bool = False) -> GPTModel:
    """This rank's part of one pipeline chunk, from a `rank_config`."""
    with torch.device("meta") if on_meta else contextlib.nullcontext():
        gpt, arch = config.configure_model(None, vp_stage=vp_stage), config.arch
    gpt.rope = Rope(arch, config.params_dtype) if arch.position_embedding_type == "rope" else None
    if arch.scale_embeddings and gpt.pre_process:
        scale = torch.tensor(arch.hidden_size**0.5, dtype=config.params_dtype).item()  # rounded, as in transformers
        gpt.embedding.register_forward_hook(lambda _module, _inputs, embedded: embedded * scale)
    if gpt.post_process:
        weight = gpt.output_layer.weight
        if arch.num_labels:
            weight = nn.Parameter(weight.new_zeros(arch.num_labels, config.hidden_size))
        gpt.output_layer = OutputWeight(weight, bool(arch.num_labels))
    return gpt


def whole_gpt(arch: Architecture, dtype: torch.dtype, initialise: bool = False) -> GPTModel:
    """All of a model in this one process, without values. It tells the names and shapes of its tensors."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=open_store(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
    assert arch.vocab_size
    gpt = build_gpt(rank_config(arch, dtype, Layout("cpu"), arch.vocab_size, initialise), on_meta=True)
    return gpt.to(dtype)  # Megatron leaves learned positions in fp32.
