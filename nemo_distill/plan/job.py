"""All that a rank is told."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

from nemo_distill.arithmetic import round_up
from nemo_distill.data.corpus import Corpus
from nemo_distill.data.questions import Question
from nemo_distill.data.sequences import Sequence
from nemo_distill.data.tokenizer import load_pretrained
from nemo_distill.errors import BadInput
from nemo_distill.hf.folder import HfWeights
from nemo_distill.plan.schedule import Valley
from nemo_distill.plan.specs import ModelCheckpoint, TeacherSpec
from nemo_distill.recipe import Recipe
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.layout import Layout
from nemo_distill.specs.quantization import Quantization


@dataclasses.dataclass(frozen=True)
class Export:
    """All that the process which exports a checkpoint is told."""

    recipe: Recipe
    arch: Architecture
    checkpoint: Path
    tokenizer: Path
    end_tokens: list[int]
    names: list[str]
    """The folders to write, of `EXPORTS`."""
    quantization: Quantization | None = None
    cards: dict[str, str] = dataclasses.field(default_factory=dict)
    """The `README.md` of those that get one."""
    frozen: Path | HfWeights | None = None
    """For LoRA, as all that follows: the weights that did not train."""
    base: str = ""
    revision: str | None = None
    """What the adapter names as its base model."""
    writes_base: bool = False
    """The student started from nothing that `transformers` could load, so that goes into `adapter/base`."""

    @functools.cached_property
    def pretrained(self) -> Any:
        return load_pretrained(self.tokenizer, self.recipe.trust_remote_code)


@dataclasses.dataclass(frozen=True)
class Asking:
    """What ranks need to write answers, and to read them."""

    ends: list[int] = dataclasses.field(default_factory=list)
    """The tokens that end an answer."""
    questions: list[Question] = dataclasses.field(default_factory=list)
    """Those that are scored, and of which a few are shown."""
    tokenizer: Path = Path()


@dataclasses.dataclass(frozen=True)
class Job:
    recipe: Recipe
    layout: Layout
    corpus: Corpus
    vocab_size: int
    """As `ResolvedModels.vocab_size`."""
    student: ModelCheckpoint
    """In a job that measures importance, the model before it is cut."""
    teacher: TeacherSpec = dataclasses.field(default_factory=TeacherSpec)
    with_student: bool = True
    """Off in the jobs that run the teacher alone."""
    learns: bool = True
    saves_in_background: bool = True
    """Off where main memory has no room for a copy of the training state."""
    shortfall: int = 0
    """Sequences by which earlier steps were short of a global batch, as the last of a run that was then extended is."""
    valleys: list[Valley] = dataclasses.field(default_factory=list)
    validates_first: bool = False
    """The checkpoint to resume from was saved before a validation that is due at its step."""
    asking: Asking = dataclasses.field(default_factory=Asking)
    head_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For `distillation_loss`. With them `verify` makes a toy's head take the path of a large one."""

    @property
    def router_weights(self) -> dict[str, float]:
        """The weights of those terms of the student's routers that are on."""
        arch = self.student.arch
        balances = arch.other.get("moe_router_load_balancing_type") != "none"
        weights = {"load_balancing_loss": arch.moe_aux_loss_coeff * balances}
        weights["z_loss"] = arch.other.get("moe_z_loss_coeff") or 0.0
        return {name: weight for name, weight in weights.items() if weight and arch.num_moe_experts}

    @property
    def layers(self) -> str:
        """As `train.layers`. Transformer Engine's layers keep their normed input from a quantiser."""
        return "portable" if self.with_student and self.student.quantization else self.recipe.train.layers

    @property
    def most_positions(self) -> float:
        """The longest document that all the models can read. Under two tokenizers, the student alone."""
        own = (self.with_student and self.student.arch.learned_positions) or math.inf
        if crossing := self.corpus.crossing:
            return own if self.with_student else crossing.window
        return min([own, *(teacher.positions for teacher in self.teacher.live)])

    @property
    def for_teacher(self) -> "Job":
        """With the vocabulary, the positions and the end tokens of a teacher that has its own tokenizer."""
        if not (crossing := self.corpus.crossing):
            return self
        asking = dataclasses.replace(self.asking, ends=sorted(crossing.teacher.ends))
        return dataclasses.replace(self, vocab_size=len(crossing.teacher), with_student=False, asking=asking)

    @property
    def vocab_rows(self) -> int:
        """Of every output layer that the head reads, so that tensor ranks cut them all at the same ids."""
        return self.layout.padded_vocabulary((self.with_student and self.student.arch.vocab_size) or self.vocab_size)

    def answer_limit(self, prompt: int, context: int = 0) -> int:
        """The most new tokens after a prompt of this length, beside which a teacher may read a `context`."""
        room = min(self.recipe.data.seq_length, self.most_positions + 1 - context) - prompt
        return int(max(min(self.recipe.sampling.max_new_tokens, room), 0))

    def require_readable(self, sequence: Sequence) -> None:
        """Refuse a row that an embedding has no entry for, of the kinds that planning cannot see."""
        most, whole = self.most_positions, sequence.length
        for segment in sequence.segments:
            length = len(segment.tokens) if self.recipe.data.isolate_documents else whole
            if length > most:
                remedy = "shorten the row's context" if sequence.with_context else "lower data.seq_length"
                problem = f"{length} tokens are more than the model's {most} positions; {remedy}"
            elif segment.tokens.max() >= self.vocab_size:
                problem = "a text model lacks its image token; remove that, or set data.special_tokens: text"
            else:
                continue
            raise BadInput(f"{sequence.source.rows.origin(segment.row[1])}: {problem}")

    def without_learning(self) -> "Job":
        """For passes that only go forward. Their batches are rounded up to what the layout needs."""
        recipe = self.recipe.model_copy(deep=True)
        unit = recipe.train.micro_batch_size * self.layout.data
        recipe.train.global_batch_size = round_up(recipe.train.global_batch_size, unit)
        return dataclasses.replace(self, recipe=recipe, learns=False)
