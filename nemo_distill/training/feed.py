"""This rank's micro-batches."""

import functools
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listing
from concurrent.futures import ThreadPoolExecutor

import torch
from megatron.core import parallel_state

from nemo_distill.data.batches import Batcher, MicroBatch, PerTarget
from nemo_distill.data.sequences import Sequence
from nemo_distill.models.stream import Stream
from nemo_distill.plan.job import Job


class Feed:
    def __init__(self, job: Job, split: str, lookup: Callable[[Sequence], PerTarget] | None = None) -> None:
        self._job, self._train = job, job.recipe.train
        self.batch_size = self._train.global_batch_size
        self._lookup = functools.partial(job.cache.read, split) if job.cache else lookup
        self._split = split
        self.streams: list[Stream] = []
        self.tokens_in_step = 0
        """These two are of the step that `training_steps` gave last; the tokens are those of all ranks."""

    @functools.cached_property
    def batcher(self) -> Batcher:
        job, split = self._job, getattr(self._job.corpus, self._split)
        return Batcher(
            micro_batch_size=self._train.micro_batch_size,
            data_rank=parallel_state.get_data_parallel_rank(),
            data_ranks=job.layout.data,
            length_multiple=job.layout.length_multiple,
            isolate_documents=job.recipe.data.isolate_documents,
            channels=job.channels,
            average=job.recipe.loss.average if self._split == "train" and job.learns else "token",
            with_row_logprobs=job.targets_from == "rows"
            and split.rows_with("logprobs_indices") == split.rows_with("tokens"),
            ranks_in_step=job.layout.expert > 1,
        )

    def forward_batches(self, sequences: Listing[Sequence | None]) -> list[MicroBatch]:
        """As few micro-batches as hold the sequences and suit the schedule."""
        layout = self._job.layout
        multiple = layout.pipeline if layout.virtual_pipeline else 1
        count = -(-len(sequences) // (self._train.micro_batch_size * layout.data * multiple)) * multiple
        return self.batcher.micro_batches(list(sequences), count, self._lookup)

    def step_sequences(self, step: int) -> list[Sequence]:
        """The global batch of a step, counted from 1. A run of `epochs` ends with a short one."""
        corpus, end = self._job.corpus, step * self.batch_size - self._job.shortfall
        last = min(end, corpus.sequences_in(self._train.epochs)) if self._train.epochs else end
        return corpus.in_training_order(self._job.recipe.seed, end - self.batch_size, last)

    def _prepared(self, step: int, device: torch.device) -> tuple[int, list[Stream]]:
        if device.type == "cuda":  # A new thread would pin memory through the first GPU.
            torch.cuda.set_device(device)
        sequences, in_parts = self.step_sequences(step), self._job.layout.sequence
        tokens = sum(sequence.length for sequence in sequences)
        size = (tokens, sum(sequence.target_count for sequence in sequences)) if self._job.router_weights else None
        return tokens, [Stream.of(batch, in_parts, device, size) for batch in self.forward_batches(sequences)]

    def training_steps(self, steps: range, device: torch.device) -> Iterator[list[Stream]]:
        """Each step's micro-batches on the device. A thread prepares the next step's while one runs."""
        with ThreadPoolExecutor(1, "prefetch") as thread:
            for step in steps:
                if step == steps[0]:
                    ahead = thread.submit(self._prepared, step, device)
                self.tokens_in_step, self.streams = ahead.result()
                if step + 1 in steps:
                    ahead = thread.submit(self._prepared, step + 1, device)
                yield self.streams
