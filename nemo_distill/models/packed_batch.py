"""A micro-batch on this rank's device, and a GPT's trunk run over it.

Shapes: t tokens of the packed batch on this context rank, n targets among them.
"""

import dataclasses
import functools
from typing import Any, cast

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nemo_distill.data.batches import MicroBatch
from nemo_distill.data.rows import Array
from nemo_distill.portable.documents import Documents, moved, own_ranges
from nemo_distill.portable.kv_cache import Decoding
from nemo_distill.portable.router import Balancing


@dataclasses.dataclass
class PackedBatch:
    """Sequences end to end, as in Megatron's THD format."""

    tokens: Tensor  # [1, t]
    positions: Tensor  # [1, t]
    document_lengths: Tensor  # [t]: of each token's document
    documents: Documents
    target_indices: Tensor  # [n], in the t tokens
    per_target: dict[str, Tensor]  # [n, ...]
    target_numbers: Array  # [n], among the whole micro-batch's targets
    sharded: slice
    """Which of the n targets lie in this rank's part of a sequence-parallel tensor; otherwise, all."""
    sharded_indices: Tensor
    """Where they lie in it."""
    is_token: Tensor  # [t]: not padding
    for_teacher: Any = None
    """As the `MicroBatch`'s."""
    per_teacher_target: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    """Those that the n targets host, and as `hosts` which of the n that is."""

    @classmethod
    def of(
        cls, batch: MicroBatch, sequence_parallel: bool, device: torch.device, step_size: tuple[int, int] | None = None
    ) -> "PackedBatch":
        """This rank's part of `batch`.

        `step_size` is the global batch's count of tokens and of targets, for routers that have a loss.
        """
        on_device = functools.partial(moved, device=device)
        context, tensor = parallel_state.get_context_parallel_group(), parallel_state.get_tensor_model_parallel_group()
        ranges = own_ranges(len(batch.tokens), context.rank(), context.size())
        own = np.concatenate([np.arange(*pair) for pair in ranges])
        numbers = np.flatnonzero(np.isin(batch.target_indices, own))
        target_indices = np.searchsorted(own, batch.target_indices[numbers])
        size = len(own) // tensor.size() if sequence_parallel else len(own)
        first = size * tensor.rank() if sequence_parallel else 0
        sharded = slice(*np.searchsorted(target_indices, [first, first + size]).tolist())
        documents = Documents.of(batch.cu_seqlens, ranges, device)
        if step_size:
            lengths = [sequence.length for sequence in batch.sequences]
            sequence_t = np.searchsorted(np.cumsum(lengths), own[first : first + size], side="right")
            documents.balancing = Balancing(on_device(sequence_t), len(lengths), *step_size)
        return cls(
            tokens=on_device(batch.tokens[None, own]),
            positions=on_device(batch.positions[None, own]),
            document_lengths=on_device(np.repeat(documents.lengths, documents.lengths)[own]),
            documents=documents,
            target_indices=on_device(target_indices),
            per_target={name: on_device(values[numbers]) for name, values in batch.per_target.items()},
            target_numbers=numbers,
            sharded=sharded,
            sharded_indices=on_device(target_indices[sharded] - first),
            is_token=on_device(own < batch.token_count),
            for_teacher=batch.for_teacher,
            per_teacher_target={name: on_device(values) for name, values in _hosted(batch, numbers).items()},
        )


def _hosted(batch: MicroBatch, numbers: Array) -> dict[str, Array]:
    if not batch.per_teacher_target:
        return {}
    counts = batch.per_target["hosts"]
    is_own = np.isin(np.repeat(np.arange(len(counts)), counts), numbers)
    hosts = np.repeat(np.arange(len(numbers)), counts[numbers])
    return {name: values[is_own] for name, values in batch.per_teacher_target.items()} | {"hosts": hosts}


def run_trunk(
    gpt: GPTModel, tokens: Tensor, positions: Tensor, lengths: Tensor, documents: Documents | Decoding
) -> Tensor:
    """This stage's layers. On the last stage the result is the final hidden states, before the output layer.

    The arguments are as the first four fields of a `PackedBatch`.
    """
    hidden = gpt.embedding(input_ids=tokens, position_ids=positions) if gpt.pre_process else None
    tables = gpt.rope.tables(positions[0], lengths) if gpt.rope else {}
    result: Tensor = gpt.decoder(
        hidden_states=hidden, attention_mask=None, rotary_pos_emb=tables, packed_seq_params=documents
    )
    return result


def output_weight(gpt: GPTModel) -> Tensor:
    """This rank's rows of the output layer, on the last stage."""
    weight: Tensor | None = gpt.output_layer()
    return cast(Tensor, gpt.shared_embedding_or_output_weight()) if weight is None else weight
