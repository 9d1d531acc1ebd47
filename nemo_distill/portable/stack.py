"""Imports NeMo and Megatron into a process that will be a rank, and mends what every rank needs mended."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import math
import os
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

from nemo_distill.errors import BadInput


@contextlib.contextmanager
def without_unified_memory() -> Iterator[None]:
    """Megatron would compile that allocator at each import: slowly, and with an error if there is no GPU."""
    import torch.utils.cpp_extension as extensions

    load_inline = extensions.load_inline

    def load(name: str, *arguments: Any, **options: Any) -> Any:
        if name == "managed_alloc_runtime":
            raise RuntimeError("unified memory is not used")
        return load_inline(name, *arguments, **options)

    with mock.patch.object(extensions, "load_inline", load):
        yield


def _import_transformer_engine(layers: str) -> None:
    """Before Megatron does, which takes some of the errors of a broken one for its absence."""
    if layers == "portable":  # Megatron takes these wherever they are installed.
        half_imported = [name for name in sys.modules if name.startswith("transformer_engine.")]
        hidden = ("transformer_engine", *half_imported, "apex", "fused_weight_gradient_mlp_cuda")
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    elif layers == "transformer_engine" or importlib.util.find_spec("transformer_engine"):
        try:
            importlib.import_module("transformer_engine.pytorch")
        except Exception as error:
            problem = f"Transformer Engine cannot be imported ({type(error).__name__}: {str(error).strip()[:300]})"
            if layers == "transformer_engine":
                raise BadInput(f"{problem}; install it for this torch, or set train.layers=portable") from None
            logging.getLogger("nemo_distill").warning("%s, so the layers are portable ones", problem)
            _import_transformer_engine("portable")


def _require_cuda() -> None:
    import torch

    if not torch.cuda.is_available():
        raise BadInput(
            f"torch {torch.__version__}, built for CUDA {torch.version.cuda}, cannot use this machine's GPUs; update "
            "the driver, install a torch for its CUDA version, or set train.accelerator=cpu"
        )


def import_stack(cpu: bool, layers: str = "auto") -> None:
    """`layers` is a recipe's `train.layers`. On CPU they are always portable."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # no pool of compilers to outlive a killed rank
    if cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors get huge pages, and far fewer faults.
        # oneDNN keeps a bf16 kernel of about 1 MiB for each of 1,024 shapes, and rows of any length bring that many.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "128")
    else:
        _require_cuda()
    _import_transformer_engine("portable" if cpu else layers)
    import numpy
    import torch

    if not hasattr(numpy, "product"):  # Megatron uses it, and numpy 2 has dropped it.
        numpy.product = numpy.prod  # type: ignore[attr-defined]
    with without_unified_memory():
        importlib.import_module("nemo.collections.llm")
    from megatron.core.models.common.language_module.language_module import LanguageModule

    from nemo_distill.portable.engine import has_transformer_engine

    # Megatron would refuse NVTE_FUSED_ATTN=0 and its like, with which users steer Transformer Engine.
    LanguageModule._set_attention_backend = lambda _: None
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length, while the GPU idles.
    _accumulate_without_apex()
    if not has_transformer_engine():
        _replace_fallback_kernels()
        # NeMo's LoRA takes Megatron's placeholders for Transformer Engine's classes.
        vars(importlib.import_module("nemo.collections.llm.peft.utils"))["HAVE_TE"] = False
    if cpu:
        from nemo_distill.portable.cpu import redirect_cuda_to_cpu

        redirect_cuda_to_cpu()


@contextlib.contextmanager
def collective_timeout(seconds: float) -> Iterator[None]:
    """For the process groups that NeMo makes in the block. It has no argument for that."""
    from megatron.core import parallel_state

    initialise = functools.partial(parallel_state.initialize_model_parallel, distributed_timeout_minutes=seconds / 60)
    os.environ["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"] = str(math.ceil(seconds))  # NeMo's source for the world group's
    with mock.patch.object(parallel_state, "initialize_model_parallel", initialise):
        yield


def regroup(model: Any) -> None:
    """Make the process groups of another layout. NeMo would keep the old ones, and Megatron their NCCL buffers."""
    import torch
    from nemo.lightning import _strategy_lib
    from torch.distributed.distributed_c10d import _world

    torch.cuda.synchronize()
    torch.distributed.barrier()
    for group in list(_world.pg_map):
        if group is not torch.distributed.group.WORLD:
            torch.distributed.destroy_process_group(group)
    _strategy_lib.init_model_parallel(model)


def _accumulate_without_apex() -> None:
    """Megatron's linear layers then add their weight's gradient straight into `main_grad`, as they do with Apex."""
    from megatron.core.tensor_parallel import layers

    from nemo_distill.losses.products import add_weight_gradient

    def accumulate(inputs: Any, gradient: Any, main_grad: Any) -> None:
        add_weight_gradient(main_grad, gradient, inputs, first=False)

    if not layers._grad_accum_fusion_available:
        layers._grad_accum_fusion_available = True
        layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)


def _replace_fallback_kernels() -> None:
    """Megatron's own fallbacks synchronise once a tensor, and lose digits on a large tensor on CPU."""
    import torch
    from megatron.core.optimizer import clip_grads
    from megatron.core.transformer import mlp
    from megatron.core.transformer.moe import moe_utils

    from nemo_distill.portable.fused import swiglu

    def l2_norm(_chunk: int, _flag: Any, lists: list[list[torch.Tensor]], *_: Any) -> tuple[torch.Tensor, None]:
        parts = [part for whole in lists[0] for part in (whole.view(-1).split(1 << 16) if whole.is_cpu else [whole])]
        return torch.stack(torch._foreach_norm(parts)).double().norm().float()[None], None

    def scale(_chunk: int, _flag: Any, lists: list[list[torch.Tensor]], factor: float) -> None:
        torch._foreach_mul_(lists[0], factor)

    if getattr(clip_grads.multi_tensor_applier, "__name__", "Apex's") == "local_multi_tensor_applier":
        clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = l2_norm, scale
    moe_utils.te_general_gemm = None
    mlp.bias_swiglu_impl = swiglu
