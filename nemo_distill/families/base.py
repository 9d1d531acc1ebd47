"""The interface of a model family, with what most families share."""

from typing import Any

from nemo_distill.errors import listing
from nemo_distill.families.keys import FULL, HONOURED, ROPE, SLIDING, Unsupported
from nemo_distill.families.rope import Config, rope_fields, rope_keys
from nemo_distill.families.weights import ModuleNames, WeightRule, weight_rules
from nemo_distill.specs.architecture import Architecture

ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "relu": "relu", "relu2": "squared_relu"}
ACTIVATIONS |= {"swish": "silu", "gelu_python": "gelu"}
ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh"), "gelu_tanh")


class Family:
    """A subclass says where it differs from this. The class itself is NeMo's plain GPT, which `transformers` lacks."""

    model_type = "gpt"
    hf_class = ""
    """What the names of `transformers`' classes start with."""
    wrappers: tuple[str, ...] = ()
    """The `model_type`s of larger models whose text model is of this family. `normalised` takes that out."""
    substitute = ""
    """A family with the same mathematics, for the exports that are `refused_by_5`."""
    nemo_classes = ("base.GPTConfig", "base.GPTModel")
    """Under `nemo.collections.llm.gpt.model`. Names, so that planning needs no NeMo."""
    modules = ModuleNames()
    unused_tensors = r"rotary_emb\.inv_freq$"
    """Matches what a file may hold beside the weights."""
    renamed = {
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "ffn_hidden_size": "intermediate_size",
        "num_attention_heads": "num_attention_heads",
        "num_query_groups": "num_key_value_heads",
        "vocab_size": "vocab_size",
        "seq_length": "max_position_embeddings",
        "share_embeddings_and_output_weights": "tie_word_embeddings",
        "attention_dropout": "attention_dropout",
        "init_method_std": "initializer_range",
        "layernorm_epsilon": "rms_norm_eps",
        "activation_func": "hidden_act",
    }
    """The key of `config.json` for each Architecture field that has one."""
    own_keys = {"head_dim", *ROPE}
    """The other keys that it honours."""
    fixed: dict[str, Any] = {}
    """Architecture fields that no key changes."""
    rope_scalings: tuple[str, ...] = ("linear", "yarn", "longrope")

    @property
    def keys(self) -> set[str]:
        return HONOURED | self.own_keys | set(self.renamed.values())

    def normalised(self, written: Config) -> Config:
        """The file as `transformers` takes it, which may be as another `model_type`."""
        return written

    def from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        """Architecture fields. `config` has the honoured keys with their defaults, but for RoPE the defaults alone."""
        fields = {ours: config[theirs] for ours, theirs in self.renamed.items()} | {"family": self.model_type}
        if (activation := fields["activation_func"]) not in ACTIVATIONS:
            raise Unsupported(f"the activation {activation!r} ({self.renamed['activation_func']})")
        fields["activation_func"] = ACTIVATIONS[activation]
        if (head_size := config.get("head_dim")) and head_size * fields["num_attention_heads"] != fields["hidden_size"]:
            fields["kv_channels"] = head_size
        if "attention_bias" in self.keys:
            if bool(config["attention_bias"]) != bool(config.get("mlp_bias")):
                raise Unsupported("biases in only one of attention and MLP (attention_bias, mlp_bias)")
            fields["add_bias_linear"] = bool(config["attention_bias"])
        kinds = config.get("layer_types") or [SLIDING]
        if unknown := set(kinds) - {FULL, SLIDING}:
            raise Unsupported(f"layers of {listing(sorted(unknown))} (layer_types)")
        if (window := config.get("sliding_window")) and SLIDING in kinds:
            fields["window_size"] = window - 1, 0
            fields["window_attn_skip_freq"] = [int(kind == SLIDING) for kind in kinds] if FULL in kinds else None
        return fields | self.fixed | self.rope_from_hf(written, config)

    def rope_from_hf(self, written: Config, config: Config) -> dict[str, Any]:
        return rope_fields(written, config, self.rope_scalings)

    def to_hf(self, arch: Architecture) -> Config:
        """In the keys of 4.57, which 5 reads too. Those that are not among `keys` are dropped by the caller."""
        config = {theirs: getattr(arch, ours) for ours, theirs in self.renamed.items()} | rope_keys(arch)
        if config.get("rope_scaling", {}).get("rope_type") not in self.rope_scalings:
            config.pop("rope_scaling", None)
        config[self.renamed["activation_func"]] = next(k for k, v in ACTIVATIONS.items() if v == arch.activation_func)
        config |= {"num_key_value_heads": arch.groups, "head_dim": arch.head_size}
        config |= dict.fromkeys(("attention_bias", "mlp_bias"), arch.add_bias_linear)
        config |= {"layer_types": layer_types(arch)} if arch.window_attn_skip_freq else {}
        return config | {"sliding_window": arch.window_size[0] + 1 if arch.window_size else None}

    def hf_class_name(self, arch: Architecture) -> str:
        return f"{self.hf_class}ForSequenceClassification" if arch.num_labels else f"{self.hf_class}ForCausalLM"

    def broken_rule(self, arch: Architecture) -> str | None:
        """The rule of this family that a model's sizes break, with the remedy."""
        return None

    def refused_by_5(self, arch: Architecture) -> str | None:
        """Why `transformers` 5 would not load a config that 4.57 loads, and the remedy."""
        return None

    def stock_nemo(self, arch: Architecture) -> tuple[tuple[str, str], dict[str, Any]] | None:
        """The classes under which stock NeMo runs the model, and config fields to replace. None if it has none."""
        return None if arch.is_beyond_gpt_config else (self.nemo_classes, {})

    def weights(self, arch: Architecture) -> list[WeightRule]:
        return list(weight_rules(arch, self.modules))

    def stored_names(self, name: str) -> list[str]:
        """What a file may call a tensor. 5 has two names for a block of experts, and a bare trunk has no prefix."""
        names = [name, name.replace(".block_sparse_moe.", ".mlp."), name.replace(".mlp.", ".block_sparse_moe.")]
        return names + [other.removeprefix(f"{self.modules.trunk}.") for other in names]


def layer_types(arch: Architecture) -> list[str]:
    return [SLIDING if arch.window_of(layer) else FULL for layer in range(arch.num_layers)]


def expert_fields(config: Config, count: str) -> dict[str, Any]:
    fields = {"num_moe_experts": config[count], "moe_router_topk": config["num_experts_per_tok"]}
    return fields | {"moe_aux_loss_coeff": config["router_aux_loss_coef"] if config["output_router_logits"] else 0}
