"""The keys and values that decoding keeps, and attention over them.

Each row has a slot. Prompts end in the same column, so a step writes one column, and a mask hides what lies before a
row's start. Shapes: n slots in use, a query heads, g key-value heads, c columns, d the head size.
"""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_distill.arithmetic import round_up

_ALIGNMENT = 16  # columns; CUDA's attention needs a mask's rows aligned


class KVCache:
    """For the layers of this rank."""

    def __init__(self, config: Any, layers: list[int], slots: int, columns: int, device: torch.device) -> None:
        groups = config.num_query_groups // config.tensor_model_parallel_size
        size = (len(layers), 2, slots, groups, round_up(columns, _ALIGNMENT), config.kv_channels)
        self.whole = torch.zeros(size, dtype=config.params_dtype, device=device)
        self.by_layer = dict(zip(layers, self.whole, strict=True))
        self.windows: dict[int, int | None] = {layer: config.arch.window_of(layer) for layer in layers}
        self.scale: float | None = config.softmax_scale

    def move(self, source: int, target: int, columns: slice) -> None:
        self.whole[:, :, target, :, columns] = self.whole[:, :, source, :, columns]


@dataclasses.dataclass
class Prefill:
    """Where a packed batch's keys and values go. A prompt that several rows share goes to each one's slot."""

    cache: KVCache
    tokens: Tensor
    slots: Tensor
    columns: Tensor

    def keep(self, layer: int, key: Tensor, value: Tensor) -> None:
        for kept, new in zip(self.cache.by_layer[layer], (key, value), strict=True):
            kept[self.slots, :, self.columns] = new[self.tokens]


class Decoding:
    """Takes the place of `Documents` in steps of one token a row. Its steps all have the same shapes and addresses."""

    def __init__(self, cache: KVCache, slots: int, start: int, steps: range) -> None:
        """`start` is the first column that any row uses, and `steps` are the columns that will be written."""
        self._cache, self._layers, self._columns = cache, {}, dict[int | None, Tensor]()
        for layer, window in cache.windows.items():
            first = start if window is None else max(start, steps.start - window)
            seen = slice(first - first % _ALIGNMENT, round_up(steps.stop, _ALIGNMENT))
            both = cache.by_layer[layer][:, :slots]
            self._layers[layer] = both, *both[:, :, :, seen]
            if window not in self._columns:
                self._columns[window] = torch.arange(seen.start, seen.stop, device=both.device)

    def begin(self, column: Tensor, starts_n: Tensor) -> None:
        """Before each step, with the column [1] that it writes."""
        self._column, self._masks = column, {}
        for window, columns_c in self._columns.items():
            first_n = starts_n if window is None else torch.maximum(starts_n, column - window)
            hidden_nc = (columns_c < first_n[:, None]) | (columns_c > column)
            mask_nc = self._cache.whole.new_zeros(hidden_nc.shape).masked_fill_(hidden_nc, -torch.inf)
            self._masks[window] = mask_nc[:, None, None]

    def attend(self, layer: int, query_nad: Tensor, key_ngd: Tensor, value_ngd: Tensor) -> Tensor:
        both, keys_ngcd, values_ngcd = self._layers[layer]
        both.index_copy_(3, self._column, torch.stack([key_ngd, value_ngd])[:, :, :, None])
        # A group's heads stand in for a sequence of queries, so that its keys are read once and never repeated.
        queries = query_nad.unflatten(1, (key_ngd.shape[1], -1))
        mask = self._masks[self._cache.windows[layer]]
        return F.scaled_dot_product_attention(queries, keys_ngcd, values_ngcd, mask, scale=self._cache.scale)
