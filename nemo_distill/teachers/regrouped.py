"""A Megatron teacher in a layout of its own, on the student's ranks and stages.

The data-parallel ranks that together hold one copy of it pool their documents into one packed batch. Each of them
knows the whole global batch, so no token travels. Afterwards each takes back the hidden states of its own targets.
"""

import dataclasses
import itertools
import math

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_distill.arithmetic import round_up
from nemo_distill.data.batches import MicroBatch
from nemo_distill.data.documents import Document, documents_of, joined
from nemo_distill.models.distiller import Distiller, FinalStates, Outputs, Targets, tap_key
from nemo_distill.models.gpt import build_gpt, rank_config
from nemo_distill.models.packed_batch import PackedBatch, output_weight
from nemo_distill.models.taps import FINAL, tapped
from nemo_distill.models.weights import load_weights
from nemo_distill.portable.documents import Documents, moved, own_ranges
from nemo_distill.portable.groups import groups_of
from nemo_distill.recipe.module_names import layer_of
from nemo_distill.teachers.exchange import Exchange, held_by_rank
from nemo_distill.teachers.megatron import OnMegatron

_LENGTH_STEP = 64


@dataclasses.dataclass
class _Pooled:
    table: Tensor
    """[3, t]: this context rank's tokens, their positions, and the lengths of their documents."""
    documents: Documents
    exchange: Exchange


class Regrouped(OnMegatron):
    def load(self, device: torch.device, student: list[Distiller]) -> None:
        super().load(device, student)
        job, stored = self.job.for_teacher, self.spec.checkpoint
        assert stored
        self._layout = layout = self.spec.layout_on(job.layout)
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        with groups_of(layout, job.recipe.parallel.timeout_seconds):
            config = rank_config(stored.arch, self.dtype, layout, layout.padded_vocabulary(job.vocab_rows))
            self._gpt = build_gpt(config).to(device, self.dtype).requires_grad_(False).eval()
            if stored.checkpoint:
                load_weights([self._gpt], stored.checkpoint, stored.key, job.vocab_size)
            self.hold([self._gpt])
            self._group = parallel_state.get_tensor_and_context_parallel_group()
            if self._gpt.post_process:
                self._weight = self._output_rows()

    def _output_rows(self) -> Tensor:
        """Its `own_rows`. Collective over the teacher's tensor ranks."""
        own, group = output_weight(self._gpt).detach(), parallel_state.get_tensor_model_parallel_group()
        is_cut_alike = self._layout.tensor == self.job.layout.tensor and not self.buckets
        if is_cut_alike or group.size() == 1 or self.spec.arch.num_labels:
            return own
        dist.all_gather_into_tensor(whole := own.new_empty(len(own) * group.size(), own.shape[1]), own, group=group)
        rows = self.own_rows(whole[: self.job.for_teacher.vocab_rows])
        return rows.clone() if self.job.layout.tensor > 1 else rows

    def annotate(self, batches: list[MicroBatch]) -> None:
        for batch in batches:
            batch.for_teacher = self._pooled(batch)

    def _pooled(self, batch: MicroBatch) -> _Pooled | None:
        """None if there is nothing to run, as where several teachers share the rows."""
        layout, isolate, rank = self._layout, self.job.recipe.data.isolate_documents, self._group.rank()
        size = self.job.layout.data // layout.data
        pools = [batch.peers[start : start + size] for start in range(0, len(batch.peers), size)]
        own = pools[parallel_state.get_data_parallel_rank() // size]
        by_member = [documents_of(sequences, isolate) for sequences, _ in own]
        documents = list(itertools.chain(*by_member))
        tokens = _tokens_in(documents)
        if layout.expert > 1:  # Copies that share experts make the same passes, with equally many tokens.
            tokens = max(sum(_tokens_in(documents_of(sequences, isolate)) for sequences, _ in pool) for pool in pools)
        if not tokens:
            return None
        length = round_up(tokens, math.lcm(_LENGTH_STEP, layout.length_multiple))
        edges = [0, *itertools.accumulate(len(document.tokens) for document in documents)]
        table = np.zeros((3, length), np.int64)
        for document, start, end in zip(documents, edges, edges[1:], strict=False):
            table[0, start:end], table[1, start:end], table[2, start:end] = (
                document.tokens,
                range(end - start),
                end - start,
            )

        needed, starts = [], iter(edges)
        for member, (_, its_length) in zip(by_member, own, strict=True):
            places, pooled = joined(one.places for one in member), joined(next(starts) + one.targets for one in member)
            needed += [pooled[held] for held in held_by_rank(places, its_length, self.job.layout)]
        ranges = [own_ranges(length, number, layout.context) for number in range(layout.context)]
        by_context = [joined(np.arange(*pair) for pair in pairs) for pairs in ranges]
        made = [shard for places in by_context for shard in np.split(places, layout.tensor)]
        return _Pooled(
            moved(table[:, by_context[rank // layout.tensor]], self.device),
            Documents.of(list(dict.fromkeys([*edges, length])), ranges[rank // layout.tensor], self.device),
            Exchange(self._group, made, needed, self.device),
        )

    @torch.no_grad()
    def run(self, batches: list[PackedBatch]) -> None:
        for batch in batches:
            states: dict[str, Tensor] = {}
            if pooled := batch.for_teacher:
                with tapped(self._gpt, self.taps) as states:
                    tokens, positions, lengths = pooled.table
                    final = self.replica.forward(tokens, positions, lengths, pooled.documents)
                states |= {FINAL: final} if self._gpt.post_process else {}
            for name in (*self.taps, FINAL):
                if name in states:
                    batch.per_target[tap_key(name)] = pooled.exchange(states[name].squeeze(1))
                elif self._gpt.post_process:
                    size = len(batch.target_indices) * (not self.buckets), self.spec.hidden_size
                    batch.per_target[tap_key(name)] = torch.empty(size, dtype=self.dtype, device=self.device)
        for batch, name in itertools.product(batches, self.taps):  # only now, so that no stage has waited for the last
            self._send_to_last_stage(batch, name)

    def _send_to_last_stage(self, batch: PackedBatch, name: str) -> None:
        last, layer = self._layout.pipeline - 1, layer_of(name)
        ends = np.cumsum(self._layout.layers_by_stage(self.spec.arch.num_layers))
        stage = (0 if name == "embedding" else last) if layer is None else int(np.searchsorted(ends, layer, "right"))
        if stage == last or not len(batch.target_indices):
            return
        if self._pipeline.rank() == stage:
            dist.send(batch.per_target.pop(tap_key(name)), dist.get_global_rank(self._pipeline, last), self._pipeline)
        elif self._pipeline.rank() == last:
            dist.recv(batch.per_target[tap_key(name)], dist.get_global_rank(self._pipeline, stage), self._pipeline)

    def targets(self, batch: PackedBatch, outputs: Outputs | None) -> Targets:
        return FinalStates(self.take_final(batch), self._weight, buckets=self.buckets)


def _tokens_in(documents: list[Document]) -> int:
    return sum(len(document.tokens) for document in documents)
