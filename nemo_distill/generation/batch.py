"""The rows that a replica decodes together: their prefill, the decode step, and the dropping of finished rows.

Shapes: n slots in use, t tokens of a prefill pass.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from nemo_distill.data.rows import Array
from nemo_distill.generation.replica import Replica
from nemo_distill.generation.sampler import Sampler
from nemo_distill.portable.documents import Documents, moved
from nemo_distill.portable.kv_cache import Decoding, Prefill
from nemo_distill.portable.plain_linears import plain_linears


def steps_between_looks(device: torch.device) -> int:
    """On a GPU the host must wait to learn which rows have finished. On a CPU that is free."""
    return 1 if device.type == "cpu" else 16


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    limit: int
    """The most new tokens."""
    key: int = 0
    """With the position, it decides each draw. Below 2**63."""
    teacher: str = ""
    """Which of several would answer it."""


def draw_key(*parts: int) -> int:
    """A request's key, from the numbers on which its draws are to depend."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


FILLER = Request((0,), 0)


def prefill_passes(requests: list[Request], most_tokens: int) -> Iterator[list[tuple[int, ...]]]:
    """Each distinct prompt once, without its last token, which the first decode step reads."""
    prompts: list[tuple[int, ...]] = []
    size = 0
    for prompt in dict.fromkeys(request.prompt[:-1] for request in requests if len(request.prompt) > 1):
        if prompts and size + len(prompt) > most_tokens:
            yield prompts
            prompts, size = [], 0
        prompts.append(prompt)
        size += len(prompt)
    if prompts:
        yield prompts


class DecodeBatch:
    """Its methods are collective over a replica's ranks, and over all replicas if those are `in_step`."""

    def __init__(self, replica: Replica, requests: list[Request], steps: int, sampler: Sampler, ends: Tensor) -> None:
        self._replica, self._requests, self._sampler, self._ends = replica, requests, sampler, ends
        lengths, limits, keys = np.array([(len(row.prompt), row.limit, row.key) for row in requests], np.int64).T
        first = int(lengths.max()) - 1
        self._columns = range(first, first + steps)
        self._starts, self._rows = first + 1 - lengths, list(range(len(requests)))
        """Each request's first column, and the request in each slot."""
        self._cache = replica.empty_cache(len(requests), self._columns.stop)
        tokens = [request.prompt[-1] for request in requests]
        state = [limits == 0, tokens, lengths - 1, lengths - 2 + limits, lengths, self._starts, keys, self._rows]
        self._state = moved(np.array(state, np.int64), replica.device)  # [8, n], as `step` names them
        self._step = torch.zeros(1, dtype=torch.long, device=replica.device)
        self._written = self._step.new_zeros(len(requests), steps)

    def prefill(self, prompts: list[tuple[int, ...]], size: int) -> None:
        """One pass of `size` tokens, which padding fills."""
        device, lengths = self._replica.device, list(map(len, prompts))
        edges = [0, *itertools.accumulate(lengths)]
        tokens_t, positions_t, lengths_t = table = np.zeros((3, size), np.int64)
        for prompt, start, end in zip(prompts, edges, edges[1:], strict=False):
            tokens_t[start:end], positions_t[start:end] = prompt, np.arange(len(prompt))
            lengths_t[start:end] = len(prompt) + 1
        offsets, places = dict(zip(prompts, edges, strict=False)), list[Array]([np.zeros((3, 0), np.int64)])
        for slot, request in enumerate(self._requests):
            if (offset := offsets.get(request.prompt[:-1])) is not None:
                own = np.arange(len(request.prompt) - 1)
                places.append(np.stack([offset + own, np.full_like(own, slot), self._starts[slot] + own]))
        documents = Documents.of(list(dict.fromkeys([*edges, size])), [(0, size)], device)
        documents.prefill = Prefill(self._cache, *moved(np.concatenate(places, 1), device))
        tokens, positions, whole_lengths = moved(table, device)
        self._replica.forward(tokens, positions, whole_lengths, documents)

    def step(self, decoding: Decoding) -> None:
        """One token for each slot. It reads no value on the host, and changes its state in place."""
        finished_n, tokens_n, positions_n, last_n, lengths_n, starts_n, keys_n, rows_n = self._state
        decoding.begin(self._step + self._columns.start, starts_n)
        hidden = self._replica.forward(tokens_n, positions_n, lengths_n, decoding)
        tokens_n.copy_(self._replica.draw(hidden, self._sampler, keys_n, positions_n))
        self._written.index_put_((rows_n, self._step), tokens_n)
        finished_n |= (tokens_n[:, None] == self._ends).any(1) | (positions_n >= last_n)
        positions_n += 1 - finished_n  # A finished row keeps its slot until the next look, at a position that exists.
        self._step += 1

    def _drop_finished(self, column: int) -> None:
        """Live rows move into the first slots. Finished ones stay only as the padding that the layout needs."""
        finished = self._state[0]
        live = (1 - finished).sum(0, keepdim=True)
        if self._replica.in_step:
            dist.all_reduce(live, dist.ReduceOp.MAX, group=self._replica.peers)
        *is_finished, most = torch.cat([finished, live]).tolist()
        if any(is_finished) and (width := self._replica.padded(most)) < len(is_finished):
            order = list(range(width))
            holes = (slot for slot in range(width) if is_finished[slot])
            for slot in (slot for slot in range(width, len(is_finished)) if not is_finished[slot]):
                order[hole := next(holes)] = slot
                self._cache.move(slot, hole, slice(int(self._starts[self._rows[slot]]), column))
            self._rows = [self._rows[slot] for slot in order]
            self._state = self._state[:, moved(np.array(order, np.int64), self._replica.device)]

    @plain_linears()
    def decode(self) -> Tensor:
        """[requests, steps]. What follows a row's end token or its limit means nothing."""
        between = steps_between_looks(self._replica.device)
        for done in range(0, len(self._columns), between):
            columns = self._columns[done : done + between]
            if done:
                self._drop_finished(columns.start)
            if not self._rows:
                break
            decoding = Decoding(self._cache, len(self._rows), int(self._starts[self._rows].min()), columns)
            for _ in columns:
                self.step(decoding)
        return self._written
