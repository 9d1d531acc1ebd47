"""A model's architecture, in `GPTConfig`'s own words but without importing it."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
)

from nemo_distill.errors import BadInput, suggestion
from nemo_distill.specs.gpt_fields import HARMLESS, ROUTER_TRAINING, UNSUPPORTED, is_unsupported, setter_of
from nemo_distill.specs.rope import LongRope, Yarn

TENSOR_SHAPING = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "groups", "head_size", "normalization"),
    *("gated_linear_unit", "add_bias_linear", "has_qkv_bias", "qk_layernorm", "share_embeddings_and_output_weights"),
    *("num_moe_experts", "expert_size", "learned_positions", "post_layernorm"),
)
BEYOND_GPT_CONFIG = ("rope_scaling", "rotary_base_local", "post_layernorm", "scale_embeddings")
ARCHITECTURE_FILE, ARCHITECTURE_FORMAT = "architecture.json", 1
"""In a `student/` that has any of those, which its NeMo context therefore cannot describe."""
PATTERNS = ("window_attn_skip_freq", "no_rope_freq")
# Fields that format 1 lacks. A dump leaves them out while they are off, so what is stored and keyed stays as it was.
_ADDED_LATER = (*BEYOND_GPT_CONFIG, *PATTERNS, "softmax_scale")
Pattern = Annotated[tuple[Literal[0, 1], ...], Field(min_length=1)]
"""A flag for each layer. One that is shorter than the model repeats."""


def _flag(pattern: Sequence[int], layer: int) -> int:
    return pattern[layer % len(pattern)]


class Architecture(BaseModel):
    """All that layers, planning and conversion know of a model. Fields have `GPTConfig`'s names, where it has them."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    family: str
    """Its entry in `families.FAMILIES`."""
    num_layers: PositiveInt
    hidden_size: PositiveInt
    ffn_hidden_size: PositiveInt
    num_attention_heads: PositiveInt
    num_query_groups: PositiveInt | None = None
    kv_channels: PositiveInt | None = None
    vocab_size: PositiveInt | None = None
    seq_length: PositiveInt = 2048
    share_embeddings_and_output_weights: bool = False

    normalization: Literal["RMSNorm", "LayerNorm"] = "RMSNorm"
    layernorm_epsilon: float = Field(default=1e-5, gt=0)
    layernorm_zero_centered_gamma: bool = False
    qk_layernorm: bool = False
    post_layernorm: bool = False
    """The outputs of attention and MLP are normed too, before they join the residual stream."""
    scale_embeddings: bool = False
    """By the square root of the hidden size."""
    activation_func: Literal["silu", "gelu", "gelu_tanh", "relu", "squared_relu"] = "silu"
    gated_linear_unit: bool = True
    add_bias_linear: bool = False
    add_qkv_bias: bool = False
    window_size: tuple[PositiveInt, Literal[0]] | None = None
    """How many earlier tokens a token sees, besides itself."""
    window_attn_skip_freq: Pattern | None = None
    """1 for the layers that have that window; None for all. A number n: all but each n-th."""
    softmax_scale: PositiveFloat | None = None

    position_embedding_type: Literal["rope", "learned_absolute"] = "rope"
    rotary_base: float = Field(default=10000, gt=0)
    rotary_percent: float = Field(default=1.0, gt=0, le=1)
    seq_len_interpolation_factor: float | None = None
    scale_factor: float | None = None
    """With the next three, Llama 3's RoPE scaling."""
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    old_context_len: int = 8192
    rope_scaling: Annotated[Yarn | LongRope, Field(discriminator="rope_type")] | None = None
    rotary_base_local: PositiveFloat | None = None
    """If set, the layers with a window have RoPE of this base, and without scaling."""
    no_rope_freq: Pattern | None = None
    """1 for the layers without RoPE. A number n: each n-th."""

    num_moe_experts: PositiveInt | None = None
    moe_ffn_hidden_size: PositiveInt | None = None
    moe_router_topk: PositiveInt = 2
    moe_router_pre_softmax: bool = False

    moe_aux_loss_coeff: float = Field(default=0.0, ge=0)
    hidden_dropout: float = Field(default=0.0, ge=0, lt=1)
    attention_dropout: float = Field(default=0.0, ge=0, lt=1)
    init_method_std: float = Field(default=0.02, gt=0)

    num_labels: PositiveInt | None = None
    """A classifier's outputs. Its head takes the place of the output layer."""
    other: dict[str, Any] = {}
    """Further `GPTConfig` fields, which leave the outputs of a model as they are unless it is training."""
    hf_settings: dict[str, Any] = {}
    """Token ids, label names and generation settings that an export carries over; `part_of` for a VLM's text model."""

    @field_validator(*PATTERNS, mode="before")
    @classmethod
    def _period_as_pattern(cls, given: object, info: ValidationInfo) -> object:
        if not isinstance(given, int) or given < 1:
            return given
        usual = int(info.field_name == "window_attn_skip_freq")
        return [usual] * (given - 1) + [1 - usual]

    @field_validator("rope_scaling", mode="before")
    @classmethod
    def _older_spelling(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if given.get("rope_type", given.get("type")) not in ("yarn", "longrope"):
            raise ValueError(
                "rope_type must be yarn or longrope (for linear scaling, set seq_len_interpolation_factor)"
            )
        return {"rope_type" if name == "type" else name: value for name, value in given.items()}

    @model_serializer(mode="wrap")
    def _without_unused_additions(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value or name not in _ADDED_LATER}

    def window_of(self, layer: int) -> int | None:
        """How many earlier tokens a token sees in this layer, counted from 0. None for all."""
        slides = _flag(self.window_attn_skip_freq or (1,), layer)
        return self.window_size[0] if self.window_size and slides else None

    def rope_of(self, layer: int) -> Literal["global", "local"] | None:
        if self.position_embedding_type != "rope" or _flag(self.no_rope_freq or (0,), layer):
            return None
        return "local" if self.rotary_base_local and self.window_of(layer) else "global"

    def patterns_of(self, layers: Sequence[int]) -> dict[str, tuple[int, ...] | None]:
        """The `PATTERNS` of a model that is made of these layers."""
        own = {name: getattr(self, name) for name in PATTERNS}
        return {name: pattern and tuple(_flag(pattern, layer) for layer in layers) for name, pattern in own.items()}

    @property
    def groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def has_qkv_bias(self) -> bool:
        return self.add_qkv_bias or self.add_bias_linear

    @property
    def expert_size(self) -> int | None:
        return (self.moe_ffn_hidden_size or self.ffn_hidden_size) if self.num_moe_experts else None

    @property
    def learned_positions(self) -> int:
        return self.seq_length if self.position_embedding_type == "learned_absolute" else 0

    @property
    def _scalings(self) -> tuple[object, ...]:
        return self.scale_factor, self.seq_len_interpolation_factor, self.rope_scaling

    @property
    def is_beyond_gpt_config(self) -> bool:
        return any(getattr(self.spelt_out(), name) for name in BEYOND_GPT_CONFIG)

    @property
    def rope_channels(self) -> int:
        return int(self.head_size * self.rotary_percent)

    @property
    def tied(self) -> bool:
        return self.share_embeddings_and_output_weights and not self.num_labels

    @property
    def embedding_parameters(self) -> int:
        return (self.vocab_size or 0) * self.hidden_size

    @property
    def layer_parameters(self) -> int:
        hidden, attended = self.hidden_size, self.num_attention_heads * self.head_size
        qkv = attended + 2 * self.groups * self.head_size
        inner = self.expert_size or self.ffn_hidden_size
        fc1 = inner * (1 + self.gated_linear_unit)
        mlp = (fc1 + inner) * hidden + (fc1 + hidden) * self.add_bias_linear
        gains = (4 if self.post_layernorm else 2) * hidden + (2 * self.head_size if self.qk_layernorm else 0)
        norms = 2 * gains if self.normalization == "LayerNorm" else gains
        attention = (qkv + attended) * hidden + qkv * self.has_qkv_bias + hidden * self.add_bias_linear
        return attention + norms + (self.num_moe_experts * (mlp + hidden) if self.num_moe_experts else mlp)

    @property
    def expert_parameters(self) -> int:
        """Of one expert."""
        return (2 + self.gated_linear_unit) * (self.expert_size or 0) * self.hidden_size

    @property
    def active_layer_parameters(self) -> int:
        """Those that one token meets."""
        return self.layer_parameters - ((self.num_moe_experts or 0) - self.moe_router_topk) * self.expert_parameters

    @property
    def parameters(self) -> int:
        head = self.num_labels * self.hidden_size if self.num_labels else self.embedding_parameters * (not self.tied)
        ends = (self.learned_positions + 1 + (self.normalization == "LayerNorm")) * self.hidden_size
        return self.num_layers * self.layer_parameters + self.embedding_parameters + head + ends

    def changed(self, **fields: Any) -> "Architecture":
        return Architecture(**self.model_dump() | fields)

    def spelt_out(self, tokens: float = math.inf) -> "Architecture":
        """In one spelling, so that two descriptions of a model that agree on up to `tokens` tokens are equal.

        The first release gave every layer the window of a mixed model, which was right if the window hid nothing.
        """
        patterns, is_scaled = self.patterns_of(range(self.num_layers)), any(self._scalings)
        slides = (patterns["window_attn_skip_freq"] or (1,)) if self.window_size else ()
        lacks_rope = patterns["no_rope_freq"] or ()
        local = self.rotary_base_local if is_scaled or self.rotary_base_local != self.rotary_base else None
        matters = self.window_size and (local or self.window_size[0] + 1 < tokens)
        return self.changed(
            num_query_groups=self.groups,
            kv_channels=self.head_size,
            moe_ffn_hidden_size=self.expert_size,
            window_size=self.window_size if any(slides) else None,
            window_attn_skip_freq=slides if matters and any(slides) and not all(slides) else None,
            softmax_scale=None if self.softmax_scale == self.head_size**-0.5 else self.softmax_scale,
            rotary_base_local=local if any(slides) else None,
            no_rope_freq=lacks_rope if any(lacks_rope) else None,
        )

    def overridden(
        self, config: dict[str, Any], key: str, gpt_config_fields: Callable[[], Collection[str]]
    ) -> "Architecture":
        """With a recipe's `config` applied. `gpt_config_fields` is slow, and is asked only about unknown names."""
        own = CONFIG_FIELDS & config.keys()
        for name in config.keys() - own:
            if setter := setter_of(name):
                raise BadInput(f"{key}.{name} is set by {setter}; remove it")
            if is_unsupported(name, config[name]):
                raise BadInput(f"{key}.{name} is not supported; remove it")
            if name not in UNSUPPORTED.keys() | HARMLESS | ROUTER_TRAINING:
                if name in (known := gpt_config_fields()):
                    raise BadInput(f"{key}.{name} is new in this Megatron, and is not supported; remove it")
                raise BadInput(
                    f"{key}.{name} is not a field of GPTConfig; {suggestion(name, {*known, *CONFIG_FIELDS})}"
                )
        other = self.other | {name: config[name] for name in config.keys() - own - UNSUPPORTED.keys()}
        try:
            result = self.changed(**{name: config[name] for name in own}, other=other)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(str(part) for part in problem["loc"][::2])  # without the kind of a RoPE scaling
            raise BadInput(f"{key}.{name}: {problem['msg']}, not {problem['input']!r}") from None
        if config.get("window_attn_skip_freq") and not result.window_size:
            raise BadInput(f"{key}.window_attn_skip_freq chooses the layers with a sliding window; set window_size too")
        for name in own.intersection(PATTERNS):
            if isinstance(config[name], list) and len(config[name]) > result.num_layers:
                raise BadInput(
                    f"{key}.{name} has {len(config[name])} entries for {result.num_layers} layers; shorten it"
                )
        if problem_text := result.problem():
            raise BadInput(f"{key}: {problem_text}")
        return result

    def problem(self) -> str | None:
        """Why no model can be built of it, and the remedy."""
        heads = self.num_attention_heads
        if heads % self.groups:
            return f"num_attention_heads={heads} is no multiple of num_query_groups={self.groups} (KV heads); set both"
        if not self.kv_channels and self.hidden_size % heads:
            return f"num_attention_heads={heads} does not divide hidden_size={self.hidden_size}; set kv_channels"
        if self.position_embedding_type == "rope" and self.rope_channels % 2:
            return f"the head size {self.head_size} gives an odd number of RoPE channels; set kv_channels"
        if self.scale_factor and (self.family != "llama" or self.position_embedding_type != "rope"):
            return "scale_factor (Llama 3 RoPE scaling) needs a Llama model with RoPE; set it to null"
        if self.rope_scaling and (any(self._scalings[:2]) or self.position_embedding_type != "rope"):
            return "rope_scaling needs RoPE, with scale_factor and seq_len_interpolation_factor null"
        scaling, pairs = self.rope_scaling, self.rope_channels // 2
        if isinstance(scaling, LongRope) and {len(scaling.short_factor), len(scaling.long_factor)} != {pairs}:
            return f"LongRoPE's short_factor and long_factor need {pairs} numbers each at this head size (kv_channels)"
        if self.num_moe_experts and self.post_layernorm:
            return "post_layernorm does not apply to a model with experts"
        if self.num_moe_experts and (self.add_bias_linear or self.moe_router_topk > self.num_moe_experts):
            return "experts take no bias, and moe_router_topk is at most num_moe_experts"
        balancing = self.other.get("moe_router_load_balancing_type")
        if self.num_moe_experts and balancing not in (None, "aux_loss", "seq_aux_loss", "none"):
            return f"moe_router_load_balancing_type={balancing} is not supported; use seq_aux_loss or none"
        for name in ("moe_z_loss_coeff", "moe_input_jitter_eps"):
            if not (isinstance(value := self.other.get(name) or 0, int | float) and value >= 0):
                return f"{name} must be a number, 0 or more, not {value!r}"
        return None


CONFIG_FIELDS = Architecture.model_fields.keys() - {"family", "num_labels", "other", "hf_settings"}
