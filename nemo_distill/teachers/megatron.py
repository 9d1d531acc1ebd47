"""What the teachers that Megatron runs share."""

from collections.abc import Iterator

from megatron.core.models.gpt import GPTModel
from torch import Tensor

from nemo_distill.generation.batch import Request
from nemo_distill.generation.decoder import Decoder
from nemo_distill.generation.replica import Replica
from nemo_distill.generation.sampler import Sampler
from nemo_distill.models.checkpoint_files import PREFIX
from nemo_distill.models.weights import sharded_tensors
from nemo_distill.plan.memory import prefill_tokens
from nemo_distill.plan.specs import TeacherSpec
from nemo_distill.teachers.base import Dense, Progress


class OnMegatron(Dense):
    def hold(self, chunks: list[GPTModel]) -> None:
        """From `load`, while Megatron's process groups are those of the chunks."""
        self.replica = Replica(chunks, self.job.for_teacher.vocab_size, self.device)
        self._tensors = [(entry.key.removeprefix(PREFIX), entry.data) for entry in sharded_tensors(chunks).values()]

    def answers(self, requests: list[Request], sampler: Sampler, progress: Progress) -> list[list[int]]:
        job = self.job.for_teacher
        sizes = job.recipe.sampling.batch_size, prefill_tokens(job.recipe, job.layout)
        return Decoder(self.replica, job.asking.ends, *sizes).answers(requests, sampler, progress)

    def tensors(self) -> Iterator[tuple[TeacherSpec, str, Tensor]]:
        return ((self.spec, name, tensor) for name, tensor in self._tensors)
