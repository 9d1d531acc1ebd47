"""One rank's part of the vocabulary, and the per-token statistics that cross ranks.

Shapes: n tokens of a chunk, v columns of this rank's logits, k entries a token.
"""

import dataclasses

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from nemo_distill.arithmetic import round_up
from nemo_distill.losses import products


def _bits(values: Tensor) -> Tensor:
    """On CPU, `gather` and `scatter_` copy all of a 16-bit result to fp32 and back, unless it holds integers."""
    return values.view(torch.int16) if values.itemsize == 2 else values


def read_columns(values_nv: Tensor, columns: Tensor, out: Tensor | None = None) -> Tensor:
    """`columns` is [n, k], or [k] for all tokens."""
    columns_nk = columns.expand(len(values_nv), -1)
    out = values_nv.new_empty(columns_nk.shape) if out is None else out
    torch.gather(_bits(values_nv), 1, columns_nk, out=_bits(out))
    return out


def write_columns(out_nv: Tensor, columns: Tensor, values: Tensor) -> None:
    """The way back. `values` is broadcast."""
    columns_nk = columns.expand(len(out_nv), -1)
    _bits(out_nv).scatter_(1, columns_nk, _bits(values.to(out_nv.dtype)).expand_as(columns_nk))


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
        if vocab_size > (held := rows * (group.size() if group else 1)):
            raise ValueError(f"vocab_size is {vocab_size}, but an output layer has only {held} rows")
        start = rows * group.rank() if group else 0
        real = min(max(vocab_size - start, 0), rows)
        # Matrix products are slow at odd widths, so a little of the padding is computed and then masked.
        return cls(start, real, min(rows, round_up(max(real, 1), 64)), group)

    def buffer(self, hidden: Tensor, tokens: int) -> Tensor:
        return products.logits_buffer(hidden, tokens, self.width, products.logits_dtype(hidden))

    def logits(self, hidden: Tensor, weight: Tensor, buffer: Tensor | None = None) -> Tensor:
        """With -inf in the padding."""
        logits_nv = self.buffer(hidden, len(hidden)) if buffer is None else buffer[: len(hidden)]
        products.write_logits(logits_nv, hidden.detach(), weight.detach()[: self.width])
        if self.real < self.width:
            logits_nv[:, self.real :] = -torch.inf
        return logits_nv

    def gathered(self, values: Tensor) -> Tensor:
        """Every rank's `values`, stacked. Collective."""
        if self.group is None:
            return values[None]
        parts = [torch.empty_like(values) for _ in range(self.group.size())]
        dist.all_gather(parts, values.contiguous(), group=self.group)
        return torch.stack(parts)

    def summed(self, values: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(values, group=self.group)
        return values

    def columns(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Valid columns for `ids`, and which of the ids are really here. A negative id is nowhere."""
        local = ids.long() - self.start
        return local.clamp(0, self.width - 1), (local >= 0) & (local < self.real)

    def picked(self, logits_nv: Tensor, ids_nk: Tensor) -> Tensor:
        """The logits of `ids`, wherever they are, in fp32. Collective."""
        columns, here = self.columns(ids_nk)
        return self.summed(torch.where(here, logits_nv.gather(1, columns).float(), 0.0))

    def top(self, values_nv: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest values of the whole vocabulary in fp32, largest first, and their ids. Collective."""
        values, ids = values_nv.max(1, keepdim=True) if k == 1 else values_nv.topk(min(k, self.width))
        values, ids = values.float(), ids + self.start
        if (short := k - values.shape[1]) > 0:
            values, ids = pad(values, (0, short), value=-torch.inf), pad(ids, (0, short), value=-1)
        if self.group is None:
            return values, ids
        values, ids = (self.gathered(part).permute(1, 0, 2).flatten(1) for part in (values, ids))
        values, places = values.sort(dim=1, descending=True, stable=True)
        return values[:, :k], ids.gather(1, places[:, :k])

    def put(self, logits_nv: Tensor, ids_nk: Tensor, values_nk: Tensor) -> None:
        """Replace the logits of those `ids` that are here."""
        columns, here = self.columns(ids_nk)
        write_columns(logits_nv, columns, torch.where(here, values_nk, logits_nv.gather(1, columns)))

    def add(self, logits_nv: Tensor, ids_nk: Tensor, amounts_nk: Tensor | float) -> None:
        """Add to the logits of those `ids` that are here."""
        columns, here = self.columns(ids_nk)
        # On CPU, `scatter_add_` would make an fp32 copy of all bf16 logits.
        stride = logits_nv.stride(0)
        places = columns + torch.arange(len(columns), device=columns.device)[:, None] * stride
        amounts = torch.where(here, amounts_nk, 0.0).to(logits_nv.dtype)
        flat = logits_nv.as_strided(((len(columns) - 1) * stride + self.width,), (1,))
        flat.index_add_(0, places.flatten(), amounts.flatten())
