"""The `student` section, and what it shares with a teacher's."""

from typing import Any

from pydantic import Field, NonNegativeInt, model_validator

from nemo_distill.recipe.values import InputPath, Section, about_key


class Model(Section):
    weights: InputPath | None = None
    """`hf://org/model`, a Hugging Face folder, a NeMo 2 checkpoint, or a finished run's folder."""
    nemo_recipe: str | None = None
    """Take the architecture from this module of `nemo.collections.llm.recipes`, not from the weights."""
    config: dict[str, Any] = {}
    """`GPTConfig` fields to override. `activation_func` is a name: silu, gelu, gelu_tanh, relu or squared_relu."""


class Prune(Section):
    num_layers: int | None = Field(default=None, ge=1)
    """Layers to keep, ranked by 1 − cosine similarity of their input and output."""
    drop_layers: list[NonNegativeInt] = []
    """Drop these layers, counted from 0."""
    hidden_size: int | None = Field(default=None, ge=1)
    """Keep this many channels of the residual stream."""
    ffn_hidden_size: int | None = Field(default=None, ge=1)
    """Keep this many neurons in each MLP."""
    num_attention_heads: int | None = Field(default=None, ge=1)
    """Keep this many attention heads. The head size stays."""
    num_query_groups: int | None = Field(default=None, ge=1)
    """Keep this many KV heads."""
    calibration_rows: int = Field(default=64, ge=1)
    """Importance is measured on this many sequences of the training data."""

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that are chosen by importance, as `GPTConfig` names them."""
        return self.model_dump(exclude={"drop_layers", "calibration_rows"}, exclude_none=True)

    @model_validator(mode="after")
    def _cuts_something(self) -> "Prune":
        if not (self.sizes or self.drop_layers):
            raise ValueError("names nothing to cut; give num_layers, drop_layers or a width")
        if self.num_layers and self.drop_layers:
            raise about_key("drop_layers", "cannot stand beside num_layers; give one of the two")
        if len(set(self.drop_layers)) < len(self.drop_layers):
            raise about_key("drop_layers", "names a layer twice")
        return self


class Lora(Section):
    rank: int = Field(default=16, ge=1)
    """Rank of each adapter."""
    alpha: float = Field(default=32, gt=0)
    """An adapter's output is multiplied by alpha / rank."""
    l1: float = Field(default=0.0, ge=0)
    """Weight of the sum of the absolute values of all adapter weights."""


class Student(Model):
    prune: Prune | None = None
    """Prune the student from `student.weights`, or else from the teacher."""
    lora: Lora | None = None
    """Train low-rank adapters, and freeze the rest."""

    @model_validator(mode="after")
    def _adapts_something(self) -> "Student":
        if self.lora and not (self.weights or self.prune):
            raise about_key("lora", "would adapt frozen random weights; give student.weights or student.prune")
        if self.prune and self.nemo_recipe and not self.weights:
            raise about_key("nemo_recipe", "a student cut from the teacher has the teacher's architecture; remove it")
        return self
