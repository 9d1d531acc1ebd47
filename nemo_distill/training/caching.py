"""Runs the teacher alone and writes the cache's missing shards. Each data-parallel rank makes whole shards."""

import itertools
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state

from nemo_distill.cache.folder import SPLITS, TeacherCache
from nemo_distill.data.batches import PerTarget
from nemo_distill.data.order import scrambled
from nemo_distill.data.sequences import Sequence
from nemo_distill.errors import Stopped
from nemo_distill.launch import rank_io
from nemo_distill.launch.clock import Clock
from nemo_distill.launch.messages import Progress
from nemo_distill.losses.teacher import teacher_targets
from nemo_distill.models.distiller import Outputs
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.plan.job import Job
from nemo_distill.training.runner import ModelRunner


def _uniform(sequence: Sequence) -> PerTarget:
    """A number in [0, 1) for each target, which depends on its place in the data alone."""
    return {"uniform": (scrambled(np.arange(sequence.target_count), sequence.number) >> np.uint64(11)) / 2.0**53}


class _Recorder:
    def __init__(self, job: Job, cache: TeacherCache, split: str) -> None:
        self._job, self._cache, self._is_training = job, cache, split == "train"
        self.parts: list[PerTarget] = []

    def __call__(self, batch: PackedBatch, outputs: Outputs) -> None:
        settings, given = self._cache.settings, batch.per_target
        found = teacher_targets(
            outputs.student.hidden_nh,
            outputs.student.weight_vh,
            k=settings["k"],
            vocab_size=self._job.vocab_size,
            temperature=settings["temperature"] if self._is_training else 1.0,
            uniform=given.get("uniform") if self._is_training and settings["mode"] == "sample" else None,
            labels=None if self._is_training else given["labels"],
            group=parallel_state.get_tensor_model_parallel_group(),
        )
        if parallel_state.get_tensor_model_parallel_rank():
            return
        own = self._cache.encoded({name: values.cpu().numpy() for name, values in found.items()}) if found else {}
        shares: list[Any] = [(batch.target_numbers, own)] * self._job.layout.context
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, shares[0], group=parallel_state.get_context_parallel_group())
        if filled := [arrays for _, arrays in shares if arrays]:
            order = np.argsort(np.concatenate([numbers for numbers, _ in shares]))
            self.parts.append({name: np.concatenate([arrays[name] for arrays in filled])[order] for name in filled[0]})


def _make_shards(runner: ModelRunner, cache: TeacherCache, split: str, shards: list[int]) -> None:
    """One shard for each data-parallel rank, or for the first few."""
    job, size = runner.job, cache.shard_size(split)
    recorder, batch_size = _Recorder(job, cache, split), job.recipe.train.global_batch_size
    stored = getattr(job.corpus, split)
    by_rank = [stored.between(shard * size, (shard + 1) * size, with_context=True) for shard in shards]
    micro = job.recipe.train.micro_batch_size
    order: list[Sequence | None] = []
    for start, dp_rank in itertools.product(range(0, size, micro), range(job.layout.data)):
        own = by_rank[dp_rank][start : start + micro] if dp_rank < len(shards) else []
        order += [*own, *[None] * (micro - len(own))]
    for start in range(0, len(order), batch_size):
        if any(sequences := order[start : start + batch_size]):
            batches = runner.micro_batches(sequences)
            for batch in batches:
                batch.attach(_uniform)
            runner.forward(batches, recorder)
    dp_rank = parallel_state.get_data_parallel_rank()
    writes = runner.strategy.chunks[-1].post_process and parallel_state.get_tensor_and_context_parallel_rank() == 0
    if writes and dp_rank < len(shards):
        cache.write(split, shards[dp_rank], [sequence.target_count for sequence in by_rank[dp_rank]], recorder.parts)


def fill_cache(job: Job, cache: TeacherCache, deadline: float) -> None:
    """`job.student` is the teacher. Collective. Raises `Stopped` at a signal or the deadline."""
    runner = ModelRunner.without_optimizer(job)
    # Rank 0 tidies the folder before the ranks meet, and nothing is written until all have looked.
    missing = {split: cache.missing(split) for split in SPLITS}
    torch.distributed.barrier()
    total = sum(map(cache.shard_count, SPLITS))
    done, clock = total - sum(map(len, missing.values())), Clock(deadline)
    for split, shards in missing.items():
        for start in range(0, len(shards), job.layout.data):
            rank_io.report(Progress("Running the teacher", done, total))
            with clock.timing("round"):
                _make_shards(runner, cache, split, now := shards[start : start + job.layout.data])
            done += len(now)
            if any(runner.any_rank(clock.must_stop())) and done < total:
                raise Stopped(f"Stopped with {done} of {total} shards written. The same command continues the cache.")
