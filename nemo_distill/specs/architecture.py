"""A model's architecture, in `GPTConfig`'s own words but without importing it."""

from collections.abc import Callable, Collection
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from nemo_distill.errors import BadInput, suggestion
from nemo_distill.specs.gpt_fields import HARMLESS, ROUTER_TRAINING, UNSUPPORTED, is_unsupported, setter_of

TENSOR_SHAPING = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "groups", "head_size", "normalization"),
    *("gated_linear_unit", "add_bias_linear", "has_qkv_bias", "qk_layernorm", "share_embeddings_and_output_weights"),
    *("num_moe_experts", "expert_size", "learned_positions"),
)


class Architecture(BaseModel):
    """Apart from `family`, `num_labels`, `other` and `hf_settings`, each field is the `GPTConfig` field of its name."""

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
    activation_func: Literal["silu", "gelu", "relu", "squared_relu"] = "silu"
    gated_linear_unit: bool = True
    add_bias_linear: bool = False
    add_qkv_bias: bool = False
    window_size: tuple[PositiveInt, Literal[0]] | None = None
    """How many earlier tokens a token sees, besides itself."""

    position_embedding_type: Literal["rope", "learned_absolute"] = "rope"
    rotary_base: float = Field(default=10000, gt=0)
    rotary_percent: float = Field(default=1.0, gt=0, le=1)
    seq_len_interpolation_factor: float | None = None
    scale_factor: float | None = None
    """With the next three, Llama 3's RoPE scaling."""
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    old_context_len: int = 8192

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
    """Token ids, label names and generation settings that an export carries over."""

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
        norms = (2 * hidden + 2 * self.head_size * self.qk_layernorm) * (1 + (self.normalization == "LayerNorm"))
        attention = (qkv + attended) * hidden + qkv * self.has_qkv_bias + hidden * self.add_bias_linear
        return attention + norms + (self.num_moe_experts * (mlp + hidden) if self.num_moe_experts else mlp)

    @property
    def parameters(self) -> int:
        head = self.num_labels * self.hidden_size if self.num_labels else self.embedding_parameters * (not self.tied)
        ends = (self.learned_positions + 1 + (self.normalization == "LayerNorm")) * self.hidden_size
        return self.num_layers * self.layer_parameters + self.embedding_parameters + head + ends

    def changed(self, **fields: Any) -> "Architecture":
        return Architecture(**self.model_dump() | fields)

    def spelt_out(self) -> "Architecture":
        """With the sizes that follow from others filled in, so that two descriptions of one model are equal."""
        return self.changed(
            num_query_groups=self.groups, kv_channels=self.head_size, moe_ffn_hidden_size=self.expert_size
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
                raise BadInput(f"{key}.{name} is not a field of GPTConfig; {suggestion(name, known)}")
        other = self.other | {name: config[name] for name in config.keys() - own - UNSUPPORTED.keys()}
        try:
            result = self.changed(**{name: config[name] for name in own}, other=other)
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadInput(f"{key}.{problem['loc'][0]}: {problem['msg']}, not {problem['input']!r}") from None
        if problem_text := result._problem():
            raise BadInput(f"{key}: {problem_text}")
        return result

    def _problem(self) -> str | None:
        heads = self.num_attention_heads
        if heads % self.groups:
            return f"num_attention_heads={heads} is no multiple of num_query_groups={self.groups} (KV heads); set both"
        if not self.kv_channels and self.hidden_size % heads:
            return f"num_attention_heads={heads} does not divide hidden_size={self.hidden_size}; set kv_channels"
        if self.position_embedding_type == "rope" and int(self.head_size * self.rotary_percent) % 2:
            return f"the head size {self.head_size} gives an odd number of RoPE channels; set kv_channels"
        if self.scale_factor and (self.family != "llama" or self.position_embedding_type != "rope"):
            return "scale_factor (Llama 3 RoPE scaling) needs a Llama model with RoPE; set it to null"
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
