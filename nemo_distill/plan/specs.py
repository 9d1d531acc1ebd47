"""What the launcher knows of a model and of a teacher. Ranks get the same."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_distill.cache.folder import TeacherCache
from nemo_distill.hf.folder import HfWeights
from nemo_distill.plan.pretrained import Pretrained
from nemo_distill.plan.weights import Weights
from nemo_distill.recipe.teacher import Teacher, TeacherParallel, teacher_key
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.budget import Candidate
from nemo_distill.specs.layout import Layout
from nemo_distill.specs.quantization import Quantization


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    arch: Architecture
    weights: Weights | None = None
    """None for a student that starts at random, and for a teacher that is known by its cache alone."""
    source_arch: Architecture | None = None
    """A student's architecture before it is pruned or given a head."""
    candidates: tuple[Candidate, ...] = ()
    """The shapes that a budget allows, until one is chosen. `arch` is then the largest of them."""


@dataclasses.dataclass(frozen=True)
class ModelCheckpoint:
    """A model for ranks to build, and the NeMo checkpoint or Hugging Face folder to fill it from."""

    arch: Architecture
    checkpoint: Path | HfWeights | None
    key: str
    """The recipe key that messages about the checkpoint name."""
    quantization: Quantization | None = None


@dataclasses.dataclass(frozen=True)
class TeacherSpec:
    """Other code asks what it holds, and never for its kind."""

    kind: str = "none"
    """Its entry in `teachers.TEACHERS`."""
    name: str = ""
    """Its entry in the recipe's `teachers`."""
    section: Teacher = dataclasses.field(default_factory=Teacher.model_construct)
    model: ModelSpec | None = None
    """What it is to Megatron, if Megatron has such a model. Then a student can be cut from it."""
    pretrained: Pretrained | None = None
    cache: TeacherCache | None = None
    recorded: dict[str, Any] | None = None
    """What `cache.json` says of a teacher that is known by its cache alone."""
    members: tuple["TeacherSpec", ...] = ()
    """Several teachers; or beside a cache, the live one that answers prompts."""
    checkpoint: ModelCheckpoint | None = None
    folders: tuple[Path, Path | None] | None = None
    server_length: int | None = None
    """These three are there once the weights are fetched, or the server was asked."""

    @property
    def key(self) -> str:
        return teacher_key(self.name)

    @property
    def title(self) -> str:
        """For a sentence."""
        return f"teacher {self.name}".strip()

    @property
    def has_logits(self) -> bool:
        return self.kind != "none"

    @property
    def is_colocated(self) -> bool:
        """In the student's layout, and inside its schedule."""
        return self.kind == "colocated"

    @property
    def runs_on_megatron(self) -> bool:
        return self.kind in ("colocated", "regrouped")

    @property
    def runs_on_transformers(self) -> bool:
        return self.kind == "transformers"

    @property
    def is_served(self) -> bool:
        return self.kind == "served"

    @property
    def is_live(self) -> bool:
        return self.runs_on_megatron or self.runs_on_transformers or self.is_served

    @property
    def can_answer(self) -> bool:
        return self.is_live or (bool(self.members) and all(member.can_answer for member in self.members))

    def walk(self) -> Iterator["TeacherSpec"]:
        yield self
        for member in self.members:
            yield from member.walk()

    @property
    def live(self) -> list["TeacherSpec"]:
        """Those that run, of itself and its members."""
        return [spec for spec in self.walk() if spec.is_live]

    @property
    def caches(self) -> list[TeacherCache]:
        return [spec.cache for spec in self.walk() if spec.cache]

    @property
    def stored(self) -> Weights | Pretrained | None:
        """Its weights. For a model that Megatron has they are the same under both backends, and so is its cache."""
        return (self.model and self.model.weights) or self.pretrained

    @property
    def vocab_size(self) -> int | None:
        """The rows of its output layer. A server does not tell."""
        if self.model or self.pretrained:
            return self.pretrained.description.vocab_size if self.pretrained else self.arch.vocab_size
        return self.recorded["teacher"].get("vocab_size") if self.recorded else None

    @property
    def arch(self) -> Architecture:
        model = self.checkpoint or self.model
        assert model
        return model.arch

    @property
    def hidden_size(self) -> int:
        return self.pretrained.description.hidden_size if self.pretrained else self.arch.hidden_size

    @property
    def parameters(self) -> int | None:
        described = self.pretrained.description if self.pretrained else None
        return self.arch.parameters if self.model else described.parameters if described else None

    @property
    def positions(self) -> float:
        """The longest document that it can read."""
        if self.pretrained:
            return self.pretrained.description.positions or math.inf
        return (self.arch.learned_positions if self.checkpoint or self.model else 0) or math.inf

    def apart(self) -> "TeacherSpec":
        """As it runs without the student's schedule."""
        return dataclasses.replace(self, kind="regrouped") if self.is_colocated else self

    def layout_on(self, students: Layout) -> Layout:
        own = self.section.parallel or TeacherParallel()
        expert = own.expert or (students.expert if self.arch.num_moe_experts else 1)
        return students.regrouped(own.tensor or students.tensor, expert)


def as_one(teachers: list[TeacherSpec]) -> TeacherSpec:
    """A recipe's teachers as the one that a job has."""
    if not teachers or not teachers[0].name:
        return teachers[0] if teachers else TeacherSpec()
    return TeacherSpec("routed", members=tuple(teachers))
