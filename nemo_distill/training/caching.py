"""Runs the teacher alone and writes the cache's missing shards. Each data-parallel rank makes whole shards."""

import itertools
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from nemo_distill.cache.folder import SPLITS, TeacherCache
from nemo_distill.data.batches import PerTarget
from nemo_distill.data.order import scrambled
from nemo_distill.data.sequences import Sequence, TaughtBy
from nemo_distill.errors import Stopped
from nemo_distill.launch import rank_io
from nemo_distill.launch.clock import Clock
from nemo_distill.launch.messages import Progress
from nemo_distill.losses.teacher import teacher_targets
from nemo_distill.models.distiller import FinalStates, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.plan.job import Job
from nemo_distill.training.teacher_runner import TeacherRunner, continuable


def _uniform(sequence: Sequence) -> PerTarget:
    """A number in [0, 1) for each target, which depends on its place in the data alone."""
    return {"uniform": (scrambled(np.arange(sequence.target_count), sequence.number) >> np.uint64(11)) / 2.0**53}


class _Recorder:
    def __init__(self, job: Job, cache: TeacherCache, split: str) -> None:
        self._job, self._cache, self._is_training = job, cache, split == "train"
        self.parts: list[PerTarget] = []

    def _entries(self, given: dict[str, Tensor], targets: Targets) -> dict[str, Tensor]:
        if not isinstance(targets, FinalStates):  # A server has chosen them.
            names = (
                ["indices", "logprobs", "rest"] if self._is_training else ["indices", "logprobs", "rest", "teacher_ce"]
            )
            return {name: given[name] for name in names if len(given["labels"])}
        settings = self._cache.settings
        return teacher_targets(
            targets.hidden_nh,
            targets.weight_vh,
            k=settings["k"],
            vocab_size=self._job.vocab_size,
            adjustment=targets.adjustment,
            temperature=settings["temperature"] if self._is_training else 1.0,
            uniform=given.get("uniform") if self._is_training and settings["mode"] == "sample" else None,
            labels=None if self._is_training else given["labels"],
            group=parallel_state.get_tensor_model_parallel_group(),
        )

    def __call__(self, batch: PackedBatch, targets: Targets) -> None:
        found = self._entries(batch.per_target, targets)
        if parallel_state.get_tensor_model_parallel_rank():
            return
        own = self._cache.encoded({name: values.cpu().numpy() for name, values in found.items()}) if found else {}
        shares: list[Any] = [(batch.target_numbers, own)] * self._job.layout.context
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, shares[0], group=parallel_state.get_context_parallel_group())
        if filled := [arrays for _, arrays in shares if arrays]:
            order = np.argsort(np.concatenate([numbers for numbers, _ in shares]))
            self.parts.append({name: np.concatenate([arrays[name] for arrays in filled])[order] for name in filled[0]})


def _make_shards(runner: TeacherRunner, cache: TeacherCache, split: str, shards: list[int]) -> None:
    """One shard for each data-parallel rank, or for the first few."""
    job, size = runner.job, cache.shard_size(split)
    recorder, stored = _Recorder(job, cache, split), getattr(job.corpus, split)
    by_rank = [stored.between(shard * size, (shard + 1) * size, with_context=True) for shard in shards]
    if job.teacher.name:
        by_rank = [[TaughtBy(sequence, job.teacher.name) for sequence in own] for own in by_rank]
    micro = job.recipe.train.micro_batch_size
    order: list[Sequence | None] = []
    for start, dp_rank in itertools.product(range(0, size, micro), range(job.layout.data)):
        own = by_rank[dp_rank][start : start + micro] if dp_rank < len(shards) else []
        order += [*own, *[None] * (micro - len(own))]
    for batch in (batches := runner.micro_batches(order)):
        batch.attach(_uniform)
    runner.forward(batches, recorder)
    dp_rank = parallel_state.get_data_parallel_rank()
    writes = parallel_state.is_pipeline_last_stage() and parallel_state.get_tensor_and_context_parallel_rank() == 0
    if writes and dp_rank < len(shards):
        cache.write(split, shards[dp_rank], [sequence.target_count for sequence in by_rank[dp_rank]], recorder.parts)


def fill_cache(job: Job, cache: TeacherCache, deadline: float) -> None:
    """Collective. Raises `Stopped` at a signal or the deadline."""
    runner = TeacherRunner(job, clock := Clock(deadline))
    # Rank 0 tidies the folder before the ranks meet, and nothing is written until all have looked.
    missing = {split: cache.missing(split) for split in SPLITS}
    torch.distributed.barrier()
    total = sum(map(cache.shard_count, SPLITS))
    done = total - sum(map(len, missing.values()))
    for split, shards in missing.items():
        for start in range(0, len(shards), job.layout.data):
            rank_io.report(Progress("Running the teacher", done, total))
            with clock.timing("round"), continuable(f"with {done} of {total} shards written"):
                _make_shards(runner, cache, split, now := shards[start : start + job.layout.data])
            done += len(now)
            if any(runner.any_rank(clock.must_stop())) and done < total:
                raise Stopped(f"Stopped with {done} of {total} shards written. The same command continues the cache.")
