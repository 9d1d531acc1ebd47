"""Answers prompts on all ranks: each replica of the model takes a share, and every rank gets all the answers."""

import dataclasses
import itertools
from collections.abc import Callable, Collection

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_distill.arithmetic import ceil_div
from nemo_distill.data.endings import up_to_end
from nemo_distill.generation.batch import FILLER, DecodeBatch, Request, prefill_passes
from nemo_distill.generation.replica import Replica
from nemo_distill.generation.sampler import Sampler
from nemo_distill.portable.documents import moved
from nemo_distill.specs.rope import LongRope


@dataclasses.dataclass(frozen=True)
class Decoder:
    replica: Replica
    ends: Collection[int]
    """The tokens that end an answer."""
    batch_size: int
    """The most rows that a replica decodes at once."""
    prefill_tokens: int
    """The most tokens in a prefill pass of several prompts."""

    @torch.no_grad()
    def answers(
        self, requests: list[Request], sampler: Sampler, progress: Callable[[int], None] = lambda done: None
    ) -> list[list[int]]:
        """Each request's new tokens, with the end token if it came to one. Collective, with equal arguments."""
        scaling = self.replica.config.arch.rope_scaling
        if not isinstance(scaling, LongRope):
            return self._answers(requests, sampler, progress)
        # LongRoPE turns all tokens otherwise once a text is long. A row that gets there is prefilled again.
        rooms = [scaling.original_max_position_embeddings + 1 - len(request.prompt) for request in requests]
        short = [
            dataclasses.replace(request, limit=min(request.limit, max(room, 0)))
            for request, room in zip(requests, rooms, strict=True)
        ]
        starts = self._answers(short, sampler, progress)
        long = [
            Request(
                (*request.prompt, *start), 0 if self.has_stopped(start) else request.limit - len(start), request.key
            )
            for request, start in zip(requests, starts, strict=True)
        ]
        return [start + rest for start, rest in zip(starts, self._answers(long, sampler, progress), strict=True)]

    def has_stopped(self, answer: list[int]) -> bool:
        return bool(answer) and answer[-1] in self.ends

    def _answers(self, requests: list[Request], sampler: Sampler, progress: Callable[[int], None]) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in requests]
        # Neighbours in this order need little padding, and equal prompts meet in one batch.
        order = [number for number, request in enumerate(requests) if request.limit > 0]
        order.sort(key=lambda number: (-len(requests[number].prompt), requests[number].prompt))
        rounds = ceil_div(len(order), self.batch_size * self.replica.peers.size())
        for count in range(rounds):
            progress(start := count * len(order) // rounds)
            numbers = order[start : (count + 1) * len(order) // rounds]
            written = self._round([requests[number] for number in numbers], sampler).tolist()
            for number, tokens in zip(numbers, written, strict=True):
                found[number] = up_to_end(tokens[: requests[number].limit], self.ends)
        return found

    def _round(self, requests: list[Request], sampler: Sampler) -> Tensor:
        """One batch on each replica."""
        replica, peers = self.replica, self.replica.peers
        size, steps = ceil_div(len(requests), peers.size()), max(request.limit for request in requests)
        shares = [requests[number * size : (number + 1) * size] for number in range(peers.size())]
        own, first = shares[peers.rank()], peers.rank() * size
        written = torch.zeros(len(requests), steps, dtype=torch.long, device=replica.device)
        if own or replica.in_step:
            rows = own + [FILLER] * (replica.padded(size if replica.in_step else len(own)) - len(own))
            batch = DecodeBatch(replica, rows, steps, sampler, moved(np.array([*self.ends], np.int64), replica.device))
            passes = [prefill_passes(share, self.prefill_tokens) for share in [own, *shares * replica.in_step]]
            for together in itertools.zip_longest(*passes, fillvalue=list[tuple[int, ...]]()):
                batch.prefill(together[0], replica.padded(max(sum(map(len, prompts)) for prompts in together)))
            written[first : first + len(own)] = batch.decode()[: len(own)]
        if peers.size() > 1:
            dist.all_reduce(written, group=peers)
        return written
