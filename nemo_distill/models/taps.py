"""Outputs of named modules, for hidden-state terms."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from nemo_distill.recipe.module_names import layer_of

FINAL = ""
"""As a module's name: the final hidden states, which are the input of the output layer."""


def _local_module(gpt: Any, name: str) -> nn.Module | None:
    """The module with this global name, if it is on this stage."""
    if (number := layer_of(name)) is None:
        return gpt.get_submodule(name) if (gpt.pre_process if name == "embedding" else gpt.post_process) else None
    layer = next((layer for layer in gpt.decoder.layers if layer.layer_number - 1 == number), None)
    return None if layer is None else layer.get_submodule(".".join(name.split(".")[3:]))


@contextlib.contextmanager
def tapped(gpt: Any, names: list[str]) -> Iterator[dict[str, Tensor]]:
    """Filled, as the block runs, with the outputs of those modules that are on this stage."""
    outputs: dict[str, Tensor] = {}
    with contextlib.ExitStack() as hooks:
        for name in names:

            def keep(_module: nn.Module, _inputs: Any, output: Any, name: str = name) -> None:
                if isinstance(output, tuple):  # Attention and MLP hand their bias over apart; a layer gives None.
                    output = output[0] if output[1] is None else output[0] + output[1]
                # Where there is no gradient, Megatron adds the residual to a block's output in place.
                outputs[name] = output if output.requires_grad else output.clone()

            if (module := _local_module(gpt, name)) is not None:
                hooks.enter_context(module.register_forward_hook(keep))
        yield outputs
