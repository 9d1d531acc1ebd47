"""A teacher that `transformers` runs, whole on each rank of the last pipeline stage.

Each document is a row of its own, so none sees another whatever the model's layers are. The tensor and context ranks
of a micro-batch share its documents between them.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_distill.data.batches import MicroBatch
from nemo_distill.data.documents import Document, joined
from nemo_distill.errors import BadInput
from nemo_distill.generation.batch import Request
from nemo_distill.generation.pretrained import batches_for, generated
from nemo_distill.generation.sampler import Sampler
from nemo_distill.losses import LogitAdjustment
from nemo_distill.models import pretrained
from nemo_distill.models.distiller import Distiller, FinalStates, Outputs, Targets, tap_key
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.models.pretrained_head import head_of
from nemo_distill.models.taps import FINAL
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.portable.documents import moved
from nemo_distill.teachers.base import Dense, Progress
from nemo_distill.teachers.exchange import Exchange, in_order

_LEAST_FILLED = 0.75  # of a pass's longest document, by each other


class FromTransformers(Dense):
    def load(self, device: torch.device, student: list[Distiller]) -> None:
        super().load(device, student)
        self._is_here = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
        if not self._is_here:
            return
        assert self.spec.folders
        job, key = self.job.for_teacher, f"{self.spec.key}.weights"
        self._model = pretrained.load(*self.spec.folders, key, self.dtype, device, job.recipe.trust_remote_code)
        with pretrained.loading(self.spec.folders[0], key):
            weight, whole = head_of(self._model, key, job.vocab_size)
        self._weight = self.own_rows(weight).to(self.dtype)
        bias = None if whole.bias is None else self.own_rows(whole.bias)
        self._adjustment = LogitAdjustment(bias, whole.scale, whole.soft_cap)
        self._least_filled = 1.0 if pretrained.depends_on_length(self._model) else _LEAST_FILLED
        self._require_taps()

    @torch.no_grad()
    def _require_taps(self) -> None:
        size = 2, 3, self.spec.hidden_size
        states = pretrained.states_of(
            self._model, torch.ones(size[:2], dtype=torch.long, device=self.device), self.taps
        )
        for name in self.taps:
            if name not in states or states[name].shape != size:
                raise BadInput(
                    f"loss.hidden: the teacher's {name} does not give {size[2]} numbers a token; name a layer"
                )

    def _passes(self, documents: list[Document]) -> Iterator[tuple[Tensor, Tensor]]:
        """Tokens [rows, length], and the targets' places in them flattened. The longest documents come first."""
        while documents:
            length = len(documents[0].tokens)
            count = sum(len(document.tokens) >= self._least_filled * length for document in documents)
            rows, documents = documents[:count], documents[count:]
            tokens = np.stack([np.pad(row.tokens, (0, length - len(row.tokens)), "edge") for row in rows])
            places = joined(number * length + row.targets for number, row in enumerate(rows))
            yield moved(tokens, self.device), moved(places, self.device)

    def annotate(self, batches: list[MicroBatch]) -> None:
        for batch in batches if self._is_here else ():
            documents, exchange = Exchange.sharing(batch, self.job, self.device)
            batch.for_teacher = list(self._passes(documents)), exchange

    @torch.no_grad()
    def run(self, batches: list[PackedBatch]) -> None:
        widths = dict.fromkeys(self.taps, self.spec.hidden_size)
        for batch in batches if self._is_here else ():
            passes, exchange = batch.for_teacher
            parts = {
                name: [self._weight.new_empty(0, width)]
                for name, width in (widths | {FINAL: self._weight.shape[1]}).items()
            }
            for tokens, places in passes:
                for name, states in pretrained.states_of(self._model, tokens, self.taps).items():
                    parts[name].append(states.flatten(0, 1).index_select(0, places).to(self.dtype))
            batch.per_target |= {tap_key(name): exchange(torch.cat(own)) for name, own in parts.items()}

    def targets(self, batch: PackedBatch, outputs: Outputs | None) -> Targets:
        return FinalStates(self.take_final(batch), self._weight, self._adjustment, self.buckets)

    def answers(self, requests: list[Request], sampler: Sampler, progress: Progress) -> list[list[int]]:
        job, found = self.job.for_teacher, dict[int, list[int]]()
        ranks = job.layout.ranks // job.layout.pipeline
        if self._is_here:
            own = dict(list(enumerate(requests))[dist.get_rank() % ranks :: ranks])
            for batch in batches_for(self._model, own, job.recipe.sampling.batch_size):
                progress(len(found) * ranks)
                written = generated(self._model, list(batch.values()), sampler, job.asking.ends, job.vocab_size)
                found |= dict(zip(batch, written, strict=True))
        return in_order(found, len(requests))

    def tensors(self) -> Iterator[tuple[TeacherSpec, str, Tensor]]:
        named = self._model.named_parameters() if self._is_here else ()
        return ((self.spec, name, weight) for name, weight in named if weight.dtype == self.dtype)
