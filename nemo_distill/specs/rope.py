"""RoPE scalings that `GPTConfig` has no fields for. The names are those of `transformers`' `rope_scaling`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt


class _Scaling(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    original_max_position_embeddings: PositiveInt


class Yarn(_Scaling):
    rope_type: Literal["yarn"]
    factor: PositiveFloat
    attention_factor: PositiveFloat | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None


class LongRope(_Scaling):
    rope_type: Literal["longrope"]
    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]
    """For all tokens of a document that is longer than `original_max_position_embeddings`."""
    attention_factor: PositiveFloat
