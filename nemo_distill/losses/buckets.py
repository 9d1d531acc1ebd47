"""One rank's part of the buckets that two vocabularies share, and the way from tokens' logits to buckets' and back.

A bucket of one student token lies on that token's rank. The others are dealt out for equal work: their student logits
travel there, and their gradients back. A rank holds the teacher's rows of its own buckets, so those never travel.

Shapes: n tokens; on this rank, v columns of a model's logits, b buckets, s of them summed from m members.
"""

import dataclasses
import heapq
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nemo_distill.arithmetic import round_up
from nemo_distill.losses import passes
from nemo_distill.losses.compilation import tuned
from nemo_distill.losses.shards import Shard

_ALIGNMENT = 64  # columns
Move = Callable[[Tensor], Tensor]


def _where(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def _dealt(owners: Tensor, movable: Tensor, sizes: Tensor, ranks: int) -> Tensor:
    """The `movable` buckets, the largest first, each to the rank that has the least."""
    fixed = torch.ones_like(owners, dtype=torch.bool).index_fill(0, movable, False)
    loads = torch.zeros(ranks, dtype=torch.long).index_add(0, owners[fixed], sizes[fixed])
    heap, chosen = sorted(zip(loads.tolist(), range(ranks), strict=True)), []
    movable = movable[sizes[movable].argsort(descending=True, stable=True)]
    for size in sizes[movable].tolist():
        load, rank = heap[0]
        heapq.heapreplace(heap, (load + size, rank))
        chosen.append(rank)
    return owners.index_put((movable,), torch.tensor(chosen, dtype=torch.long))


def _sharded(owners: Tensor, group: dist.ProcessGroup | None, spare: int) -> tuple[Tensor, Shard]:
    """New ids under which each rank's items are consecutive, and this rank's part of those."""
    ranks, rank = (group.size(), group.rank()) if group else (1, 0)
    counts, order = owners.bincount(minlength=ranks), owners.argsort(stable=True)
    width = round_up(int(counts.max()) + spare, _ALIGNMENT)
    shifts = torch.arange(ranks) * width - (counts.cumsum(0) - counts)
    ids = torch.empty_like(owners).index_put((order,), torch.arange(len(owners)) + shifts[owners[order]])
    return ids, Shard(rank * width, int(counts[rank]), width, group)


@dataclasses.dataclass(frozen=True)
class Fold:
    """How one model's columns become this rank's buckets."""

    sources_b: Tensor
    """A bucket's only column. It does not matter for those that are summed."""
    summed_s: Tensor
    members: Tensor
    """The columns here that belong to summed buckets, by the ranks that have those."""
    segments_m: Tensor
    """For each member that this rank sums, its place in `summed_s`."""
    buckets: Shard
    counts: tuple[list[int], list[int]] | None
    """How many members come from each rank, and go to each, if any travel."""

    @classmethod
    def of(
        cls, numbers: Tensor, holders: Tensor, columns: Tensor, is_summed: Tensor, buckets: Shard, move: Move
    ) -> "Fold":
        """From each token's bucket, rank and column there, the tokens of each rank in the order of their columns."""
        ranks, rank = (buckets.group.size(), buckets.group.rank()) if buckets.group else (1, 0)
        owners, places = numbers // buckets.width, numbers - buckets.start
        is_member = (numbers >= 0) & is_summed[numbers]
        alone, arriving = (_where((owners == rank) & mask) for mask in (~is_member, is_member))
        leaving = _where(is_member & (holders == rank))
        summed_s = _where(is_summed[buckets.start :][: buckets.width])
        counts = [side.bincount(minlength=ranks).tolist() for side in (holders[arriving], owners[leaving])]
        return cls(
            sources_b=move(torch.zeros(buckets.width, dtype=torch.long).index_put((places[alone],), columns[alone])),
            summed_s=move(summed_s),
            members=move(columns[leaving[owners[leaving].argsort(stable=True)]]),
            segments_m=move(torch.searchsorted(summed_s, places[arriving])),
            buckets=buckets,
            counts=(counts[0], counts[1]) if (is_member & (owners != holders)).any() else None,
        )

    def _exchanged(self, columns_nm: Tensor, back: bool = False) -> Tensor:
        if not self.counts:
            return columns_nm
        arriving, leaving = self.counts[::-1] if back else self.counts
        arrived_mn = columns_nm.new_empty(sum(arriving), len(columns_nm))
        dist.all_to_all_single(arrived_mn, columns_nm.T.contiguous(), arriving, leaving, group=self.buckets.group)
        return arrived_mn.T.contiguous()

    def forward(self, logits_nv: Tensor, buckets_nb: Tensor, keep_shares: bool) -> Tensor:
        """Write the buckets' logits. With `keep_shares`, give each member's share of its bucket. Collective."""
        tokens = len(logits_nv)
        torch.gather(logits_nv, 1, self.sources_b.expand(tokens, -1), out=buckets_nb)
        buckets_nb[:, self.buckets.real :] = -torch.inf
        members_nm = self._exchanged(logits_nv.gather(1, self.members.expand(tokens, -1)))
        if len(self.summed_s):
            segments_nm, summed_ns = (index.expand(tokens, -1) for index in (self.segments_m, self.summed_s))
            tuned(passes.sum_members, compile=False)(buckets_nb, members_nm, segments_nm, summed_ns, keep_shares)
        return members_nm

    def backward(self, gradient_nb: Tensor, shares_nm: Tensor, gradient_nv: Tensor) -> None:
        """Write the gradient at the members' logits. Collective."""
        tokens = len(gradient_nb)
        shares_nm.mul_(gradient_nb.gather(1, self.summed_s[self.segments_m].expand(tokens, -1)))
        gradient_nv.scatter_(1, self.members.expand(tokens, -1), self._exchanged(shares_nm, back=True))


class BucketShard:
    """Tensor ranks make it together, without a collective. Their last column of buckets is always padding."""

    def __init__(
        self,
        tables: Iterable[Tensor],
        rows: int,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        """From the `tables` of `data.crossing.buckets`, on the CPU. A rank has `rows` of the student's output layer."""
        student, teacher, merged, merged_counts = tables

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device)

        self.student_shard = own = Shard.of(rows, len(student), group)
        group, count, ids = own.group, int(student.max()) + 1, torch.arange(len(student))
        ranks, rank = (group.size(), group.rank()) if group else (1, 0)
        own_sizes, other_sizes = (side[side >= 0].bincount(minlength=count) for side in (student, teacher))
        owners = torch.zeros(count, dtype=torch.long).index_put((student[student >= 0],), ids[student >= 0] // rows)
        is_movable = (own_sizes > 1) | ((other_sizes > 1) & (ranks > 1))
        if group:
            owners = _dealt(owners, _where(is_movable), own_sizes + other_sizes, ranks)
        numbers, self.shard = _sharded(owners, group, spare=1)
        ours, theirs = (torch.where(side >= 0, numbers[side], -1) for side in (student, teacher))
        self.of_student = move(ours)
        """Each student id's bucket, as `shard` numbers them."""

        def by_number(mask: Tensor) -> Tensor:
            return torch.zeros(ranks * self.shard.width, dtype=torch.bool).index_put((numbers,), mask)

        self.student = Fold.of(ours, ids // rows, ids % rows, by_number(is_movable), self.shard, move)
        places = torch.full((own.width,), -1).index_put((ids[: own.real],), ours[own.start :][: own.real])
        self._places_v = move(self._column(places))

        holders = torch.where(teacher >= 0, owners[teacher], torch.arange(len(teacher)) % ranks)
        renumbered, self._teacher_shard = _sharded(holders, group, spare=0)
        columns = renumbered % self._teacher_shard.width
        self.teacher = Fold.of(theirs, holders, columns, by_number(other_sizes != 1), self.shard, move)
        self.teacher_ids, self._teacher_rows = move(renumbered), _where(holders == rank)
        """Each teacher id's place in the ranks' `teacher_rows`."""

        is_here = numbers[merged] // self.shard.width == rank
        counts = ids.repeat_interleave(merged_counts)[is_here].bincount(minlength=len(student) + 1)
        self._most_merged = int(counts.max())
        self._merged = move(F.pad(numbers[merged[is_here]] - self.shard.start, (0, self._most_merged)))
        self._merged_spans = move(torch.stack([counts.cumsum(0) - counts, counts], 1))

    def _column(self, numbers: Tensor) -> Tensor:
        """That of the padding, for a bucket that is elsewhere."""
        columns, is_here = self.shard.columns(numbers)
        return torch.where(is_here, columns, self.shard.width - 1)

    def teacher_rows(self, whole: Tensor) -> Tensor:
        """This rank's part of the teacher's output layer, or of its bias. One rank needs no copy."""
        if not self.shard.group:
            return whole
        padded = F.pad(self._teacher_rows, (0, self._teacher_shard.width - len(self._teacher_rows)))
        return whole.index_select(0, padded.to(whole.device))

    def teacher_shard(self, weight: Tensor) -> Shard:
        return dataclasses.replace(self._teacher_shard, width=min(self._teacher_shard.width, len(weight)))

    def mask(self, teacher_nb: Tensor, previous_n: Tensor, own_n: Tensor) -> None:
        """Take out the buckets that would merge with each `previous` student token, but for the target's `own`."""
        if not self._most_merged:
            return
        start_n, count_n = self._merged_spans[previous_n].unbind(1)  # -1 has the last span, which is empty.
        columns = self._merged.unfold(0, self._most_merged, 1)[start_n]
        is_kept = torch.arange(self._most_merged, device=columns.device) >= count_n[:, None]
        is_kept |= columns == (own_n - self.shard.start)[:, None]
        teacher_nb.scatter_(1, columns.masked_fill_(is_kept, self.shard.width - 1), -torch.inf)

    def spread(self, gradient_nb: Tensor, shares_nm: Tensor, gradient_nv: Tensor) -> None:
        """Write the gradient at the student's tokens, from that at its buckets. Collective."""
        gradient_nb[:, -1] = 0
        torch.gather(gradient_nb, 1, self._places_v.expand(len(gradient_nb), -1), out=gradient_nv)
        self.student.backward(gradient_nb, shares_nm, gradient_nv)
