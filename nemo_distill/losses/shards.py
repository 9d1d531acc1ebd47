"""One rank's part of the vocabulary, and the per-token statistics that cross ranks.

Shapes: n tokens of a chunk, v columns of this rank's logits, k entries a token.
"""

import dataclasses

import torch
import torch.distributed as dist
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Shard:
    start: int
    """The id in this rank's first column."""
    real: int
    """How many of its columns are tokens; the rest are padding."""
    width: int
    """How many columns are computed."""
    group: dist.ProcessGroup | None

    @classmethod
    def of(cls, rows: int, vocab_size: int, group: dist.ProcessGroup | None) -> "Shard":
        """For an output layer of which each rank of `group` holds `rows` consecutive rows."""
        group = group if group is not None and group.size() > 1 else None
        start = rows * group.rank() if group else 0
        real = min(max(vocab_size - start, 0), rows)
        # Matrix products are slow at odd widths, so a little of the padding is computed and then masked.
        return cls(start, real, min(rows, -(-max(real, 1) // 64) * 64), group)

    def logits(self, hidden: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        logits_nv = torch.mm(hidden, weight[: self.width].T, out=out)
        logits_nv[:, self.real :] = -torch.inf
        return logits_nv

    def gathered(self, values: Tensor) -> Tensor:
        """Every rank's `values`, stacked."""
        if self.group is None:
            return values[None]
        parts = [torch.empty_like(values) for _ in range(self.group.size())]
        dist.all_gather(parts, values.contiguous(), group=self.group)
        return torch.stack(parts)

    def summed(self, values: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(values, group=self.group)
        return values

    def log_summed(self, values: Tensor) -> Tensor:
        return values if self.group is None else self.gathered(values).logsumexp(0)

    def columns(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Valid columns for `ids`, and which of the ids are really here. A negative id is nowhere."""
        local = ids - self.start
        return local.clamp(0, self.width - 1), (local >= 0) & (local < self.real)

    def picked(self, logits_nv: Tensor, ids_nk: Tensor) -> Tensor:
        """The logits of `ids`, wherever they are, in fp32."""
        columns, here = self.columns(ids_nk)
        return self.summed(torch.where(here, logits_nv.gather(1, columns).float(), 0.0))

    def top(self, values_nv: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest values of the whole vocabulary in fp32, largest first, and their ids."""
        values, ids = values_nv.max(1, keepdim=True) if k == 1 else values_nv.topk(min(k, self.width))
        values, ids = values.float(), ids + self.start
        if self.group is None:
            return values, ids
        if (short := k - values.shape[1]) > 0:
            values, ids = torch.nn.functional.pad(values, (0, short), value=-torch.inf), torch.nn.functional.pad(ids, (0, short))
        values, ids = (self.gathered(part).permute(1, 0, 2).flatten(1) for part in (values, ids))
        values, places = values.sort(dim=1, descending=True, stable=True)
        return values[:, :k], ids.gather(1, places[:, :k])

    def without(self, logits_nv: Tensor, ids_nk: Tensor) -> None:
        """Set the logits of `ids` to -inf."""
        columns, here = self.columns(ids_nk)
        logits_nv.scatter_add_(1, columns, torch.where(here, -torch.inf, 0.0).to(logits_nv.dtype))
