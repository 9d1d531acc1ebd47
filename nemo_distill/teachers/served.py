"""A teacher behind a server: its top k at temperature 1, and one bucket for the rest.

Each document is asked for by one rank of the last pipeline stage, from threads, while the step before trains.
"""

import concurrent.futures
import functools
import logging
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from nemo_distill.data.batches import MicroBatch
from nemo_distill.data.documents import Document
from nemo_distill.data.rows import Array
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.generation.batch import Request
from nemo_distill.generation.sampler import Sampler
from nemo_distill.models.distiller import Distiller, Outputs, Targets
from nemo_distill.models.packed_batch import PackedBatch
from nemo_distill.portable.documents import moved
from nemo_distill.serving.connection import Away, Connection, Refused, ServerError
from nemo_distill.serving.protocols import Drawing, protocol_for
from nemo_distill.storage import digest_content
from nemo_distill.teachers.base import Progress, Teacher, annotated_targets
from nemo_distill.teachers.exchange import Exchange, in_order, of_all_ranks

log = logging.getLogger("nemo_distill")
_VOTE_SECONDS = 2
_GRACE_SECONDS = 5  # that it waits for a reply although the run must stop
_SEEDS = 2**31  # llama.cpp's have 32 bits


class Served(Teacher):
    source = "top_k"

    def load(self, device: torch.device, student: list[Distiller]) -> None:
        super().load(device, student)
        section, self._failures = self.spec.section, list[ServerError]()
        self._protocol = protocol_for(connection := Connection(section, self.spec.key, lambda: bool(self._failures)))
        connection.on_retry = lambda problem: log.warning("Trying %s again (%s)", connection.root, problem)
        self._threads = ThreadPoolExecutor(section.requests_at_once, "teacher")
        self._entries = min(section.server_entries, self.job.vocab_size)
        self._asks = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
        self._known: dict[str, Future[Array]] = {}

    def _submit(self, ask: Callable[..., Any], *arguments: object) -> Future[Any]:
        """After one failure no further request is made."""

        def guarded() -> Any:
            if self._failures:
                raise self._failures[0]
            try:
                return ask(*arguments)
            except ServerError as error:
                self._failures.append(error)
                raise

        return self._threads.submit(guarded)

    def _table(self, document: Document) -> Array:
        """[targets, 2 k + 2]: ids, their log-probabilities, the bucket's, and the cross-entropy. All fit fp32."""
        try:
            found = self._protocol.targets(document, self._entries, self.job.vocab_size)
        except Refused as error:
            raise Refused(f"{document.origin}: {error}") from None
        return np.column_stack([found[name] for name in ("indices", "logprobs", "rest", "teacher_ce")]).astype("f4")

    def _asked(self, document: Document) -> Future[Array]:
        """Validation's rows come again, unless they hold the student's answers."""
        if self.is_training or self.job.recipe.train.on_policy or not self.job.learns:
            return self._submit(self._table, document)
        key = digest_content(b"/".join(part.tobytes() for part in (document.tokens, document.targets, document.labels)))
        if key not in self._known:
            self._known[key] = self._submit(self._table, document)
        return self._known[key]

    def annotate(self, batches: list[MicroBatch]) -> None:
        for batch in batches if self._asks else ():
            documents, exchange = Exchange.sharing(batch, self.job, self.device)
            batch.for_teacher = list(map(self._asked, documents)), exchange

    def _await(self, replies: list[Future[Any]], progress: Progress = lambda done: None) -> None:
        """The ranks vote every few seconds, so that none waits in a collective for as long as a server may take."""
        started, waiting, is_any_waiting = time.monotonic(), set(replies), True
        while is_any_waiting:
            done, waiting = concurrent.futures.wait(waiting, _VOTE_SECONDS, concurrent.futures.FIRST_EXCEPTION)
            progress(len(replies) - len(waiting))
            error = None
            for failed in filter(None, (reply.exception() for reply in done)):
                if not isinstance(failed, ServerError):
                    raise failed
                error = self._failures[0]
            if waiting and time.monotonic() - started > _GRACE_SECONDS and self.is_out_of_time():
                error = error or Away(f"{self.spec.key}.url had not yet answered when it was time to stop")
            votes = moved(np.array([bool(error), bool(waiting)], np.float32), self.device)
            dist.all_reduce(votes)
            has_failed, is_any_waiting = votes.tolist()
            if has_failed:
                raise min(filter(None, of_all_ranks(error)), key=lambda error: error.exit_code)

    def confirm(self, batches: list[PackedBatch]) -> None:
        self._await([reply for batch in batches if self._asks for reply in batch.for_teacher[0]])

    def run(self, batches: list[PackedBatch]) -> None:
        k = self._entries
        for batch in batches if self._asks else ():
            replies, exchange = batch.for_teacher
            own = np.concatenate([np.zeros((0, 2 * k + 2), np.float32), *(reply.result() for reply in replies)])
            indices, logprobs, rest, entropy = exchange(moved(own, self.device)).split([k, k, 1, 1], 1)
            batch.per_target |= {"indices": indices.long(), "logprobs": logprobs.contiguous(), "rest": rest[:, 0]}
            batch.per_target["teacher_ce"] = entropy[:, 0]

    def targets(self, batch: PackedBatch, outputs: Outputs | None) -> Targets:
        return annotated_targets(batch, "bucket")

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.backend.encode(text, add_special_tokens=False).ids)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.job.asking.tokenizer, self.job.recipe.trust_remote_code)

    def _answer(self, request: Request, sampler: Sampler) -> list[int]:
        room = (self.spec.server_length or sys.maxsize) - self._protocol.reserve + 1 - len(request.prompt)
        if (limit := min(request.limit, room)) <= 0:
            return []
        drawing = Drawing(
            sampler.temperature, sampler.top_p, request.key % _SEEDS, limit, self.job.asking.ends, self._encode
        )
        return self._protocol.answer(list(request.prompt), drawing)

    def answers(self, requests: list[Request], sampler: Sampler, progress: Progress) -> list[list[int]]:
        ranks = dist.get_world_size()
        own = {
            n: self._submit(self._answer, requests[n], sampler) for n in range(dist.get_rank(), len(requests), ranks)
        }
        self._await(list(own.values()), lambda done: progress(min(done * ranks, len(requests))))
        return in_order({number: reply.result() for number, reply in own.items()}, len(requests))
