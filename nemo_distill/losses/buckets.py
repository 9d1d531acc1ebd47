"""One rank's part of the buckets that two vocabularies share.

A bucket of one student token lies on that token's rank. The others are dealt out for equal work: their student logits
travel there, and their gradients back. A rank holds the teacher's rows of its own buckets, so those never travel.

Shapes: n tokens; on this rank, v columns of a model's logits, b buckets, m slots of those that are summed.
"""

import dataclasses
import heapq
from collections.abc import Iterable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from nemo_distill.arithmetic import round_up
from nemo_distill.losses.fold import Fold, where
from nemo_distill.losses.shards import Shard, read_columns, write_columns

_ALIGNMENT = 64  # columns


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
            owners = _dealt(owners, where(is_movable), own_sizes + other_sizes, ranks)
        numbers, self.shard = _sharded(owners, group, spare=1)
        ours, theirs = (torch.where(side >= 0, numbers[side], -1) for side in (student, teacher))
        self.of_student, self.has_company = move(ours), move(own_sizes[student] > 1)
        """Each student id's bucket as `shard` numbers them, and whether other ids lie in it."""

        def by_number(mask: Tensor) -> Tensor:
            return torch.zeros(ranks * self.shard.width, dtype=torch.bool).index_put((numbers,), mask)

        self.student = Fold(ours, ids // rows, ids % rows, by_number(is_movable), self.shard, move)
        places = F.pad(ours[own.start :][: own.real], (0, own.width - own.real), value=-1)
        self._places_v = move(self._column(places))

        holders = torch.where(teacher >= 0, owners[teacher], torch.arange(len(teacher)) % ranks)
        renumbered, self._teacher_shard = _sharded(holders, group, spare=0)
        columns = renumbered % self._teacher_shard.width
        self.teacher = Fold(theirs, holders, columns, by_number(other_sizes != 1), self.shard, move)
        self.teacher_ids, self._teacher_rows = move(renumbered), where(holders == rank)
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
        write_columns(
            teacher_nb, columns.masked_fill_(is_kept, self.shard.width - 1), teacher_nb.new_full((), -torch.inf)
        )

    def spread(self, gradient_nb: Tensor, shares_nm: Tensor, gradient_nv: Tensor) -> None:
        """Write the gradient at the student's tokens, from that at its buckets. Collective."""
        gradient_nb[:, -1] = 0
        read_columns(gradient_nb, self._places_v, out=gradient_nv)
        self.student.backward(gradient_nb, shares_nm, gradient_nv)
