"""Imports NeMo and Megatron into a process that will be a rank, and mends what every rank needs mended."""

import contextlib
import importlib
import importlib.util
import multiprocessing.dummy
import os
import sys
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock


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


def import_stack(cpu: bool) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # no pool of compilers to outlive a killed rank
    if cpu:  # Megatron takes these for its optimizer wherever they are installed, and they need a GPU.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Large tensors get huge pages, and far fewer faults.
        sys.modules.update(dict.fromkeys(("transformer_engine", "apex", "fused_weight_gradient_mlp_cuda")))  # type: ignore[arg-type]
    import numpy

    if not hasattr(numpy, "product"):  # Megatron uses it, and numpy 2 has dropped it.
        numpy.product = numpy.prod  # type: ignore[attr-defined]
    with without_unified_memory():
        importlib.import_module("nemo.collections.llm")
    _write_checkpoints_from_threads()
    if not has_transformer_engine():
        _replace_fallback_kernels()
        # NeMo's LoRA takes Megatron's placeholders for Transformer Engine's classes.
        vars(importlib.import_module("nemo.collections.llm.peft.utils"))["HAVE_TE"] = False
    if cpu:
        from nemo_distill.portable.cpu import redirect_cuda_to_cpu

        redirect_cuda_to_cpu()


def has_transformer_engine() -> bool:
    return sys.modules.get("transformer_engine.pytorch") is not None


def _write_checkpoints_from_threads() -> None:
    """Megatron starts processes to write, which import the stack again and survive a killed rank."""
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async.mp = types.SimpleNamespace(get_context=lambda _: multiprocessing.dummy)


def _replace_fallback_kernels() -> None:
    """Megatron's own fallbacks synchronise once a tensor, and lose digits on a large tensor on CPU."""
    import torch
    from megatron.core.optimizer import clip_grads
    from megatron.core.transformer.moe import moe_utils

    def l2_norm(_chunk: int, _flag: Any, lists: list[list[torch.Tensor]], *_: Any) -> tuple[torch.Tensor, None]:
        parts = [
            part for tensor in lists[0] for part in (tensor.view(-1).split(1 << 16) if tensor.is_cpu else [tensor])
        ]
        return torch.stack(torch._foreach_norm(parts)).double().norm().float()[None], None

    def scale(_chunk: int, _flag: Any, lists: list[list[torch.Tensor]], factor: float) -> None:
        torch._foreach_mul_(lists[0], factor)

    if clip_grads.multi_tensor_applier.__name__ == "local_multi_tensor_applier":
        clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = l2_norm, scale
    moe_utils.te_general_gemm = None
