"""Compiles the head's passes over a chunk of logits, and falls back to eager PyTorch where that cannot be done."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
log = logging.getLogger("nemo_distill")


class _Compiler:
    def __init__(self) -> None:
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._works = True

    def call(self, kernel: Callable[..., Any], *arguments: Any) -> Any:
        if not self._works:
            return kernel(*arguments)
        import torch._dynamo

        if kernel not in self._compiled:
            self._compiled[kernel] = torch.compile(kernel, dynamic=False, fullgraph=True)
        # The first dimension is always the tokens. Detaching hides a view's base, on whose size torch would guard too.
        traced = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
        for value in traced:
            if isinstance(value, torch.Tensor) and value.dim():
                torch._dynamo.maybe_mark_dynamic(value, 0)
        try:
            with torch._dynamo.config.patch(recompile_limit=128):  # one for each divergence, dtype and vocabulary
                return self._compiled[kernel](*traced)
        except torch._dynamo.exc.TorchDynamoException as error:
            self._works = False
            cause = str(error).strip().splitlines()[0][:120]
            log.warning("The loss runs uncompiled, which is slower; install a C++ compiler to speed it up (%s)", cause)
            return kernel(*arguments)


_COMPILER = _Compiler()


def tuned(kernel: Kernel, compile: bool) -> Kernel:
    return cast(Kernel, lambda *arguments: _COMPILER.call(kernel, *arguments)) if compile else kernel
