"""The gradients of a head's hidden states and output layer, which its chunks fill during the forward pass.

Shapes: n tokens of a chunk, v columns of this rank's logits.
"""

from typing import Any

import torch
from torch import Tensor

from nemo_distill.losses import arguments, products
from nemo_distill.losses.shards import Shard


class _KnownGradients(torch.autograd.Function):
    """Attaches gradients that are already computed to a scalar."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, total: Tensor, gradients: list[Tensor | None]) -> Tensor:
        ctx.gradients = gradients
        return total.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("distillation_loss keeps its gradients for one backward pass; call it again for another")
        gradients, ctx.gradients = ctx.gradients, None
        if gradients[1] is not None and gradients[1].is_sparse:
            arguments.check_unscaled(upstream)
            return *gradients, None, None
        return *(None if gradient is None else gradient.mul_(upstream) for gradient in gradients), None, None


class Gradients:
    """Made and attached where the caller's gradients are on, and filled where they are off."""

    def __init__(self, hidden: Tensor, weight: Tensor, shard: Shard, most: int, main_grad: Tensor | None) -> None:
        """A chunk has `most` tokens at most."""
        self._hidden, self._weight, self._shard = hidden, weight, shard
        is_on = torch.is_grad_enabled()
        self._hidden_grad = hidden.new_empty(hidden.shape) if is_on and hidden.requires_grad else None
        self._weight_grad = main_grad if is_on and weight.requires_grad else None
        self._accumulates = self._weight_grad is not None
        if is_on and weight.requires_grad and not self._accumulates:
            # Chunks are summed in fp32. A lone chunk needs no sum, and its product accumulates in fp32 by itself.
            dtype = torch.promote_types(products.logits_dtype(hidden), weight.dtype)
            dtype = dtype if len(hidden) <= most else torch.promote_types(dtype, torch.float32)
            self._weight_grad = weight.new_empty(weight.shape, dtype=dtype)
            self._weight_grad[shard.width if len(hidden) else 0 :] = 0

    @property
    def are_wanted(self) -> bool:
        return self._hidden_grad is not None or self._weight_grad is not None

    def add(self, part: slice, gradient_nv: Tensor) -> None:
        """From the gradient at a chunk's logits."""
        width = self._shard.width
        if self._hidden_grad is not None:
            self._hidden_grad[part] = products.hidden_gradient(gradient_nv, self._weight[:width])
        if self._weight_grad is not None:
            first = part.start == 0 and not self._accumulates
            products.add_weight_gradient(self._weight_grad[:width], gradient_nv, self._hidden[part], first)

    def attached(self, total: Tensor, reduce_hidden_grad: bool) -> Tensor:
        """Collective, if the hidden states' gradient is to be summed over the vocabulary's ranks."""
        weight, gradients = self._weight, [self._hidden_grad, self._weight_grad]
        if self._hidden_grad is not None and reduce_hidden_grad:
            self._shard.summed(self._hidden_grad)
        if self._accumulates:
            gradients[1] = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device, layout=torch.sparse_coo)
        result: Tensor = _KnownGradients.apply(self._hidden, weight, total, gradients)
        return result
