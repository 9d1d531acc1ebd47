"""The `loss` section."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from nemo_distill.recipe.kd_config import read_kd_config
from nemo_distill.recipe.module_names import checked_module_name
from nemo_distill.recipe.values import InputPath, Section, about_key, input_path


class Logits(Section):
    weight: float = Field(default=1.0, ge=0)
    """Weight of the teacher's term. At 0 the teacher is used in validation alone."""
    divergence: Literal["forward_kl", "reverse_kl", "jsd", "skew_kl", "skew_reverse_kl"] = "forward_kl"
    """How the two distributions are compared. On-policy, the default is `reverse_kl`, unless `cross_tokenizer`."""
    temperature: float = Field(default=1.0, gt=0)
    """Both models' logits are divided by it."""
    scale_by_temperature: bool = True
    """Multiply the term by the temperature squared."""
    beta: float | None = Field(default=None, gt=0, lt=1)
    """The teacher's share in `jsd`'s mixture. Default: 0.5."""
    skew: float | None = Field(default=None, gt=0, lt=1)
    """The first argument's share in the mixture of `skew_kl` and `skew_reverse_kl`. Default: 0.1."""
    top_k: int | None = Field(default=None, ge=1)
    """Compare only a live teacher's k likeliest tokens, and one bucket for the rest."""
    renormalize: bool = False
    """With `top_k`: drop the bucket, and renormalise both models over the k tokens, as ModelOpt does."""
    cross_tokenizer: bool = False
    """The teacher has another tokenizer. The run's is then the student's, and each model reads under its own."""

    @model_validator(mode="after")
    def _only_what_applies(self) -> "Logits":
        if self.beta is not None and self.divergence != "jsd":
            raise about_key("beta", "applies to divergence jsd alone; set that, or remove the key")
        if self.skew is not None and not self.divergence.startswith("skew"):
            raise about_key("skew", "applies to skew_kl and skew_reverse_kl alone; set one, or remove the key")
        if self.renormalize and not self.top_k:
            raise about_key("renormalize", "needs top_k")
        return self


class LanguageModel(Section):
    weight: float = Field(default=0.0, ge=0)
    """Weight of the student's loss on the data's own labels."""
    dft: bool = False
    """Multiply each token's cross-entropy by the detached probability of its label."""


class Hidden(Section):
    student: str
    """A module of the student, such as `decoder.layers.3`. Layer numbers are global and start at 0."""
    teacher: str
    """A module of the teacher. One that `transformers` runs has its names, such as `model.layers.3`."""
    kind: Literal["cosine", "mse", "mse_mean"] = "cosine"
    """1 − cosine, or squared error summed (`mse`) or averaged (`mse_mean`) over the hidden size."""
    weight: float = Field(default=1.0, gt=0)
    """Weight of this pair."""

    @field_validator("student", "teacher")
    @classmethod
    def _gives_hidden_states(cls, name: str, info: ValidationInfo) -> str:
        is_megatrons = info.field_name == "student" or name.partition(".")[0] in ("decoder", "embedding")
        return checked_module_name(name) if is_megatrons else name  # Planning knows the teacher's backend.


class Loss(Section):
    logits: Logits = Field(default_factory=Logits)
    lm: LanguageModel = Field(default_factory=LanguageModel)
    hidden: list[Hidden] = Field(default_factory=list)
    """Pairs of modules whose outputs are compared."""
    balance: Literal["fixed", "nemo"] = "fixed"
    """`fixed` adds the terms by their weights; `nemo` rescales them to one another in each micro-batch."""
    average: Literal["token", "sequence", "context"] = "token"
    """What weighs the same in a global batch: each target token, each row, or each `context_id`."""
    kd_config: InputPath | None = None
    """A NeMo or ModelOpt distillation file, in place of `logits`, `lm`, `hidden` and `balance`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_kd_config(cls, given: Any, info: ValidationInfo) -> Any:
        """The file becomes ordinary keys, so a resolved recipe no longer depends on it."""
        if not isinstance(given, dict) or not isinstance(given.get("kd_config"), str | Path):
            return given
        for key in ("logits", "lm", "hidden", "balance"):
            if given.get(key) is not None:
                raise about_key(key, "cannot stand beside loss.kd_config, which sets it; remove one of the two")
        try:
            return given | read_kd_config(Path(input_path(given["kd_config"], info))) | {"kd_config": None}
        except ValueError as error:
            raise about_key("kd_config", str(error)) from None

    @model_validator(mode="after")
    def _something_to_learn(self) -> "Loss":
        if not (self.logits.weight or self.lm.weight or self.hidden):
            raise ValueError("every term has weight 0; set loss.lm.weight: 1 for plain fine-tuning (SFT)")
        if self.lm.dft and not self.lm.weight:
            raise about_key("lm", "dft changes the lm term, whose weight is 0; set loss.lm.weight")
        if self.balance == "nemo" and not self.logits.weight:
            raise about_key("balance", "nemo rescales to the logits term, whose weight is 0; use fixed")
        return self
