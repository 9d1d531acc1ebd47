"""Compiles passes such as the head's over a chunk of logits, and falls back to eager PyTorch where that cannot be done.

A pass treats each token alone. Its tensors have the tokens as their first dimension, or are scalars.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Pass = TypeVar("Pass", bound=Callable[..., Any])
log = logging.getLogger("nemo_distill")

_OPTIONS: dict[str, Any] = {
    "cpp.vec_isa_ok": True,  # Trust the CPU's flags: a trial build for each instruction set takes longer than ours.
    "compile_threads": 1,  # A pool of workers takes longer to start than these few kernels take to build.
}
_TYPICAL_TOKENS = 512  # Loops are laid out for this many, whatever the first call brings.
_EAGER_LOGITS = {"cpu": 1 << 18, "cuda": 1 << 25}


def _per_token(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    """A few tokens at a time, as each operation makes an fp32 copy of its logits."""
    logits_nv = next(filter(_per_token, arguments))
    step = max(1, _EAGER_LOGITS["cpu" if logits_nv.is_cpu else "cuda"] // logits_nv[:1].numel())
    parts = [
        function(*(value[start : start + step] if _per_token(value) else value for value in arguments))
        for start in range(0, len(logits_nv), step)
    ]
    if len(parts) == 1 or parts[0] is None:
        return parts[0]
    return tuple(map(torch.cat, zip(*parts, strict=True))) if isinstance(parts[0], tuple) else torch.cat(parts)


class Compiler:
    def __init__(self) -> None:
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._works = True

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        logits_nv = next(filter(_per_token, arguments))
        if self._works and len(logits_nv) > 1:  # torch would compile again for a lone token.
            from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
            from torch._inductor import cpp_builder, exc

            try:
                if logits_nv.is_cpu:  # Left to find out by itself, torch logs a page of its own code first.
                    cpp_builder.get_cpp_compiler()
                return self._call_compiled(function, arguments)
            except (TorchDynamoException, FailOnRecompileLimitHit, exc.InvalidCxxCompiler) as error:
                self._works = False
                cause = str(error).strip().partition("\n")[0][:120]
                lacks = isinstance(getattr(error, "inner_exception", error), exc.InvalidCxxCompiler)
                problem = "needs a C++ compiler" if lacks else f"failed with {type(error).__name__}"
                log.warning("Kernels run uncompiled, which is slower; torch.compile %s (%s)", problem, cause)
        return _eagerly(function, *arguments)

    def _call_compiled(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        from torch import _dynamo

        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, dynamic=False, fullgraph=True, options=_OPTIONS)
        # Detaching hides a view's base, on whose size torch would guard too.
        traced = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
        for value in filter(_per_token, traced):
            _dynamo.mark_dynamic(value, 0, hint_override=_TYPICAL_TOKENS)
        with _dynamo.config.patch(recompile_limit=128):  # one for each divergence, dtype and vocabulary
            return self._compiled[function](*traced)


_COMPILER = Compiler()


def tuned(function: Pass, compile: bool) -> Pass:
    return cast(Pass, functools.partial(_COMPILER.call if compile else _eagerly, function))
