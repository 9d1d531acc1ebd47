"""From one model's logits to those of this rank's buckets, and a gradient's way back.

Buckets of like size are summed as one padded block. That needs no atomic addition, and on a CPU it is vectorised.

Shapes: n tokens; on this rank, v columns of the model's logits, b buckets, and m slots of those that are summed.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_distill.losses.passes import EMPTY
from nemo_distill.losses.shards import Shard, read_columns, write_columns

Move = Callable[[Tensor], Tensor]
_LONG = 16  # From this size on, a bucket's members lie side by side; below it, a block's buckets do.
_NOTHING = -80  # Where an exponential underflows, a CPU takes many times as long.


def where(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


@dataclasses.dataclass(frozen=True)
class _Block:
    buckets: Tensor
    slots: Tensor
    """The members of those buckets, along `axis`."""
    padding: Tensor
    """-inf at a slot that holds none, and else 0."""
    axis: int


def _blocks(summed: Tensor, buckets: Tensor) -> Iterator[_Block]:
    """Of the `summed` buckets, from that of each member. Their sizes are 1 to 4, and powers of two."""
    sizes = torch.searchsorted(summed, buckets).bincount(minlength=len(summed))
    starts, members = sizes.cumsum(0) - sizes, torch.cat([buckets.argsort(stable=True), sizes.new_zeros(1)])
    rounded = torch.where(sizes <= 4, sizes.clamp(min=1), 2 ** sizes.double().log2().ceil()).long()
    for size in rounded.unique().tolist():
        own, numbers = where(rounded == size), torch.arange(size)
        is_real = numbers < sizes[own, None]
        slots, padding = members[torch.where(is_real, starts[own, None] + numbers, -1)], is_real.float().log()
        yield (
            _Block(summed[own], slots, padding, -1)
            if size >= _LONG
            else _Block(summed[own], slots.T, padding.T.contiguous(), -2)
        )


class Fold:
    def __init__(
        self, numbers: Tensor, holders: Tensor, columns: Tensor, is_summed: Tensor, buckets: Shard, move: Move
    ) -> None:
        """From each token's bucket or -1, its rank and its column there. A bucket that is not summed has one token."""
        ranks, rank = (buckets.group.size(), buckets.group.rank()) if buckets.group else (1, 0)
        owners, places = numbers // buckets.width, numbers - buckets.start
        is_member = (numbers >= 0) & is_summed[numbers]
        alone, arriving = (where((owners == rank) & mask) for mask in (~is_member, is_member))
        leaving = where(is_member & (holders == rank))
        leaving = leaving[owners[leaving].argsort(stable=True)]
        self._buckets, self._travel = buckets, bool((is_member & (owners != holders)).any())
        self._counts = [side.bincount(minlength=ranks).tolist() for side in (holders[arriving], owners[leaving])]
        self._leaving = move(columns[leaving])
        self._sources_b = move(torch.zeros(buckets.width, dtype=torch.long).index_put((places[alone],), columns[alone]))
        blocks = list(_blocks(where(is_summed[buckets.start :][: buckets.width]), places[arriving]))
        self._slot_counts = [block.slots.numel() for block in blocks]
        members = torch.cat([leaving[:0], *(block.slots.flatten() for block in blocks)])
        is_real = torch.cat([is_member[:0], *(block.padding.flatten() == 0 for block in blocks)])
        self._slot_of_member = move(where(is_real)[members[is_real].argsort()])
        # Members that stay on their rank are read from the logits themselves.
        found_at = (
            torch.arange(len(arriving) + 1) if self._travel else torch.cat([columns[leaving], numbers.new_zeros(1)])
        )
        self._slots = move(found_at[members])
        self._blocks = [
            dataclasses.replace(one, buckets=move(one.buckets), padding=move(one.padding)) for one in blocks
        ]

    def _exchanged(self, members: Tensor, back: bool = False) -> Tensor:
        arriving, leaving = self._counts[::-1] if back else self._counts
        arrived = members.new_empty(sum(arriving), len(members))
        dist.all_to_all_single(arrived, members.T.contiguous(), arriving, leaving, group=self._buckets.group)
        return arrived.T.contiguous()

    def _by_block(self, shares_nm: Tensor) -> list[Tensor]:
        parts = shares_nm.split(self._slot_counts, 1) if self._blocks else ()
        return [part.unflatten(1, block.slots.shape) for part, block in zip(parts, self._blocks, strict=True)]

    def forward(self, logits_nv: Tensor, buckets_nb: Tensor, own_n: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Write the buckets' logits. Collective.

        With each token's `own` bucket, give each member's share of its bucket, and in fp32 the own one's logit if it is
        summed here, or else 0. A bucket is shifted by its largest member, so that an unlikely one does not underflow.
        """
        tokens = len(logits_nv)
        read_columns(logits_nv, self._sources_b, out=buckets_nb)[:, self._buckets.real :] = -math.inf
        source = self._exchanged(read_columns(logits_nv, self._leaving)) if self._travel else logits_nv
        shares_nm, logit_n = read_columns(source, self._slots), logits_nv.new_zeros(tokens, dtype=torch.float32)
        for block, shares in zip(self._blocks, self._by_block(shares_nm), strict=True):
            values = shares.float().add_(block.padding)
            top = values.amax(block.axis, keepdim=True).clamp_(min=EMPTY)
            sums = values.sub_(top).clamp_(min=_NOTHING).exp_().sum(block.axis, keepdim=True)
            summed = top.add_(sums.log()).flatten(1)
            write_columns(buckets_nb, block.buckets, summed)
            if own_n is not None:
                torch.div(values, sums, out=shares)
                logit_n += torch.where(block.buckets == own_n[:, None] - self._buckets.start, summed, 0.0).sum(1)
        return shares_nm, logit_n

    def backward(self, gradient_nb: Tensor, shares_nm: Tensor, gradient_nv: Tensor) -> None:
        """Write the gradient at the logits of the summed buckets' members. Collective."""
        for block, shares in zip(self._blocks, self._by_block(shares_nm), strict=True):
            shares.mul_(read_columns(gradient_nb, block.buckets).unsqueeze(block.axis))
        members = read_columns(shares_nm, self._slot_of_member)
        members = self._exchanged(members, back=True) if self._travel else members
        write_columns(gradient_nv, self._leaving, members)
