"""Sums of per-token metrics by channel and by teacher, kept on the device and exchanged once."""

from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor


class MetricSums:
    """Every rank lists the same names, channels and teachers, whichever of them it meets."""

    def __init__(self, names: list[str], channels: list[str], teachers: list[str], device: torch.device) -> None:
        self._names, self._channels, self._teachers = ["target_tokens", *names], channels, teachers
        columns = (len(teachers) or 1) * (len(channels) + 1)  # as `Batcher` numbers them
        self._table = torch.zeros(2, len(self._names), columns, dtype=torch.float64, device=device)

    def add(
        self, name: str, values: Tensor, channels: Tensor, counts: Tensor | float = 1.0, sharded: bool = False
    ) -> None:
        """Values that every tensor rank has are counted on the first; `sharded` ones differ between them."""
        if sharded or parallel_state.get_tensor_model_parallel_rank() == 0:
            values = values.detach().double()
            with_counts = torch.stack([values, torch.ones_like(values) * counts])
            self._table[:, self._names.index(name)].index_add_(1, channels, with_counts)

    def count_targets(self, channels: Tensor) -> None:
        self.add("target_tokens", torch.ones_like(channels), channels)

    def all_reduce(self, **others: Tensor | float) -> tuple[dict[str, Any], dict[str, float]]:
        """The means over all ranks, without names that none added to, and the sums of `others`. One collective."""
        scalars = [self._table.new_zeros(1) + value for value in others.values()]
        together = torch.cat([*scalars, self._table.flatten()])
        torch.distributed.all_reduce(together)
        sums, table = together.cpu().split([len(others), self._table.numel()])
        return self._means(table.view(self._table.shape)), dict(zip(others, sums.tolist(), strict=True))

    def _means(self, table: Tensor) -> dict[str, Any]:
        def row(part: Tensor) -> dict[str, Any]:
            totals = zip(self._names, *part.tolist(), strict=True)
            found = {name: total / count for name, total, count in totals if count}
            found.pop("target_tokens", None)
            return found | {"target_tokens": round(part[0, 0].item())}

        def rows(names: list[str], parts: Tensor) -> dict[str, Any]:
            return {name: row(parts[..., number]) for number, name in enumerate(names) if parts[0, 0, number]}

        grid = table.unflatten(-1, (-1, len(self._channels) + 1))
        channels = {"channels": rows(self._channels, grid.sum(-2)[..., 1:])} if self._channels else {}
        teachers = {"teachers": rows(self._teachers, grid.sum(-1))} if self._teachers else {}
        return row(table.sum(-1)) | channels | teachers
