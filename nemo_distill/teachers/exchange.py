"""Moves a teacher's results from the ranks that made them to the ranks whose loss needs them."""

from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_distill.data.batches import MicroBatch
from nemo_distill.data.documents import Document, documents_of, joined, shared_out
from nemo_distill.data.rows import Array
from nemo_distill.plan.job import Job
from nemo_distill.portable.documents import moved, own_ranges
from nemo_distill.specs.layout import Layout

Item = TypeVar("Item")


def held_by_rank(places: Array, length: int, layout: Layout) -> list[Array]:
    """Which of some places in a micro-batch each of its tensor and context ranks has a loss for, in rank order."""
    masks = [
        np.any([(start <= places) & (places < end) for start, end in own_ranges(length, rank, layout.context)], 0)
        for rank in range(layout.context)
    ]
    return [mask for mask in masks for _ in range(layout.tensor)]


class Exchange:
    """One all-to-all. Every rank works out its sizes from the batch, so that none waits for the device."""

    def __init__(self, group: Any, made: list[Array], needed: list[Array], device: torch.device) -> None:
        """For each rank, the numbers of the rows that it makes, and in rising order those that it needs."""
        sent = [np.flatnonzero(np.isin(made[group.rank()], numbers)) for numbers in needed]
        arriving = [numbers[np.isin(numbers, needed[group.rank()])] for numbers in made]
        self._group, self._sizes = group, (list(map(len, arriving)), list(map(len, sent)))
        self._sent, self._order = moved(joined(sent), device), moved(np.argsort(joined(arriving)), device)
        self._has_work = any(map(len, needed))

    @classmethod
    def sharing(cls, batch: MicroBatch, job: Job, device: torch.device) -> tuple[list[Document], Self]:
        """This rank's documents, if a micro-batch's tensor and context ranks each work on some, and their exchange."""
        group = parallel_state.get_tensor_and_context_parallel_group()
        documents = documents_of(batch.sequences, job.recipe.data.isolate_documents)
        shares, edges = shared_out(documents, group.size()), np.cumsum([0, *(len(one.targets) for one in documents)])
        made = [joined(np.arange(*edges[number : number + 2]) for number in share) for share in shares]
        held = held_by_rank(joined(one.places for one in documents), len(batch.tokens), job.layout)
        own = [documents[number] for number in shares[group.rank()]]
        return own, cls(group, made, list(map(np.flatnonzero, held)), device)

    def __len__(self) -> int:
        """The rows that this rank gets."""
        return len(self._order)

    def __call__(self, rows: Tensor) -> Tensor:
        """Collective."""
        arrived = sent = rows.index_select(0, self._sent)
        if self._group.size() > 1 and self._has_work:
            arrived = rows.new_empty(len(self), *rows.shape[1:])
            dist.all_to_all_single(arrived, sent, *self._sizes, group=self._group)
        return arrived.index_select(0, self._order)


def of_all_ranks(own: Item) -> list[Item]:
    """Collective."""
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def in_order(own: dict[int, Item], count: int) -> list[Item]:
    """The items that all ranks have between them, by number. Collective."""
    found = {number: item for part in of_all_ranks(own) for number, item in part.items()}
    return [found[number] for number in range(count)]
