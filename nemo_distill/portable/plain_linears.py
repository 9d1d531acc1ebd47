"""Megatron's linear layers as plain products, for decode steps.

With a few tokens, its autograd functions and group look-ups take as long as the product. Shapes: n tokens, h features.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from nemo_distill.losses.products import few_token_product
from nemo_distill.portable.norms import NormLinear

_KNOWN = ColumnParallelLinear, RowParallelLinear, NormLinear


def _plain(megatrons: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, hidden_n1h: Tensor, *others: Any, **options: Any) -> Any:
        # A sharded layer must communicate, and another subclass, such as a quantised one, may change the product.
        if type(self) not in _KNOWN or self.tp_group.size() > 1 or others or options:
            return megatrons(self, hidden_n1h, *others, **options)
        output, bias = few_token_product(hidden_n1h, self.weight), self.bias
        return (output, bias) if bias is None or self.skip_bias_add else (output + bias, None)

    return forward


@contextlib.contextmanager
def plain_linears() -> Iterator[None]:
    """Only while no gradients are taken."""
    with contextlib.ExitStack() as stack:
        for kind in (ColumnParallelLinear, RowParallelLinear):
            stack.enter_context(mock.patch.object(kind, "forward", _plain(kind.forward)))
        yield
