"""All that a rank is told."""

import dataclasses
from pathlib import Path
from typing import Any

from nemo_distill.cache.folder import TeacherCache
from nemo_distill.data.corpus import Corpus
from nemo_distill.models.architecture import Architecture
from nemo_distill.plan.layout import Layout
from nemo_distill.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A model to build, and the NeMo checkpoint to fill it from."""

    shape: Architecture
    checkpoint: Path | None
    key: str
    """The recipe key that messages about the checkpoint name."""


@dataclasses.dataclass(frozen=True)
class Export:
    """All that the process which exports a checkpoint is told."""

    recipe: Recipe
    shape: Architecture
    checkpoint: Path
    tokenizer: Path
    end_tokens: list[int]
    frozen: Path | None = None
    """For LoRA, as all that follows: the checkpoint of the weights that did not train."""
    base: str = ""
    revision: str | None = None
    """What the adapter names as its base model."""
    writes_base: bool = False
    """The student started from nothing that `transformers` could load, so that goes into `adapter/base`."""


@dataclasses.dataclass(frozen=True)
class Job:
    recipe: Recipe
    layout: Layout
    corpus: Corpus
    vocab_size: int
    """The tokenizer's. Further rows of either model are padding."""
    student: Loaded
    """In a job with one model, that model, even if it is the teacher."""
    teacher: Loaded | None = None
    cache: TeacherCache | None = None
    targets_from: str = "labels"
    """`teacher`, `top_k` or `sample` (a cache), `rows`, or `labels` alone."""
    learns: bool = True
    saves_in_background: bool = True
    """Off where main memory has no room for a copy of the training state."""
    shortfall: int = 0
    """Sequences by which earlier steps were short of a global batch, as the last of a run that was then extended is."""
    validates_first: bool = False
    """The checkpoint to resume from was saved before a validation that is due at its step."""
    head_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For `distillation_loss`. With them `verify` makes a toy's head take the path of a large one."""

    @property
    def channels(self) -> list[str]:
        return self.corpus.channels

    @property
    def router_weights(self) -> dict[str, float]:
        """The weights of those terms of the student's routers that are on."""
        shape = self.student.shape
        balances = shape.other.get("moe_router_load_balancing_type") != "none"
        weights = {"load_balancing_loss": shape.moe_aux_loss_coeff * balances}
        weights["z_loss"] = shape.other.get("moe_z_loss_coeff") or 0.0
        return {name: weight for name, weight in weights.items() if weight and shape.num_moe_experts}

    def without_learning(self) -> "Job":
        """For passes that only go forward. Their batches are rounded up to what the layout needs."""
        recipe = self.recipe.model_copy(deep=True)
        unit = recipe.train.micro_batch_size * self.layout.data
        recipe.train.global_batch_size = -(-recipe.train.global_batch_size // unit) * unit
        return dataclasses.replace(self, recipe=recipe, learns=False)
