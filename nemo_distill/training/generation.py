"""Greedy continuations, through the same forward pass as training, so they work in every layout."""

from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state

from nemo_distill.data.rows import NO_TARGET
from nemo_distill.data.sequences import Segment
from nemo_distill.launch import rank_io
from nemo_distill.launch.messages import Progress
from nemo_distill.losses.shards import Shard
from nemo_distill.models.distiller import Outputs
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.training.runner import ModelRunner


def _next_tokens(runner: ModelRunner, texts: list[list[int]]) -> Any:
    """[2, texts]: the student's and the teacher's likeliest token after each text."""
    job, batcher = runner.job, runner.batcher()
    chosen = torch.zeros(2, len(texts), dtype=torch.long, device=runner.strategy.root_device)

    def choose(batch: PackedBatch, outputs: Outputs) -> None:
        for row, final in enumerate(filter(None, (outputs.student, outputs.teacher))):
            shard = Shard.of(len(final.weight_vh), job.vocab_size, parallel_state.get_tensor_model_parallel_group())
            chosen[row, batch.target_numbers] = shard.top(shard.logits(final.hidden_nh, final.weight_vh), 1)[1][:, 0]

    segments = [Segment(np.array(text), np.array([NO_TARGET] * (len(text) - 1) + [0])) for text in texts]
    spans = list(map(len, texts))
    batch = batcher.pack(segments, spans, batcher.padded_length(sum(spans)), {})
    runner.forward([batch] * (job.layout.pipeline if job.layout.virtual_pipeline else 1), choose)
    torch.distributed.all_reduce(chosen, torch.distributed.ReduceOp.MAX)
    return chosen.tolist()


def continuations(
    runner: ModelRunner, prompts: list[list[int]], length: int, ends: set[int]
) -> dict[str, list[list[int]]]:
    """The new tokens of each model after each prompt. Collective."""
    owners = ["student", "teacher"] if runner.job.teacher.checkpoint else ["student"]
    new: dict[str, list[list[int]]] = {owner: [[] for _ in prompts] for owner in owners}
    for count in range(length):
        going = {
            (row, number): (*prompts[number], *tokens)
            for row, owner in enumerate(owners)
            for number, tokens in enumerate(new[owner])
            if not ends.intersection(tokens[-1:]) and len(prompts[number]) + count <= runner.job.most_positions
        }
        if not going:
            break
        rank_io.report(Progress("Writing continuations", count, length))
        texts = list(dict.fromkeys(going.values()))
        chosen = _next_tokens(runner, [list(text) for text in texts])
        for (row, number), text in going.items():
            new[owners[row]][number].append(chosen[row][texts.index(text)])
    return new
