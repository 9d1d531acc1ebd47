"""A Hugging Face `config.json`: reading one, and the one under which a student is exported."""

import contextlib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nemo_distill.errors import BadInput, listing
from nemo_distill.hf.folder import read_object
from nemo_distill.hf.keys import CLASS_NAMES, HONOURED, TOKEN_IDS, Unsupported
from nemo_distill.hf.reading import ACTIVATIONS, EXPERT_COUNT, LLAMA3_ROPE, SAME, architecture_of
from nemo_distill.specs.architecture import CONFIG_FIELDS, TENSOR_SHAPING, Architecture
from nemo_distill.specs.labels import label_names

FAMILIES = [family for family in CLASS_NAMES if family != "ministral"]  # That is a mistral with `layer_types`.
_PROBLEM_TYPES = {"single_label": "single_label_classification", "multi_label": "multi_label_classification"}


def _in_words(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        return f"{SAME.get(name, name)}: {problem['msg']}, not {problem['input']!r}"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def read_architecture(folder: Path, key: str, tokens: int = 0, only_teaches: bool = False) -> Architecture:
    """The last two arguments are `architecture_of`'s."""
    written = read_object(file := folder / "config.json", key)
    if str(family := written.get("model_type")) not in CLASS_NAMES:
        raise BadInput(
            f"{key}: the family {family!r} would not come out exact, and is refused; use {listing(FAMILIES, 9)}"
        )
    try:
        architecture = architecture_of(written, tokens, only_teaches)
    except Unsupported as error:
        raise BadInput(f"{key}: this {family} model has {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise BadInput(
            f"{key}: {file} describes no {family} model ({_in_words(error)}); mend it, or copy the model again"
        ) from None
    if (generation := folder / "generation_config.json").exists():
        return architecture.changed(hf_settings=architecture.hf_settings | {"generation": read_object(generation, key)})
    return architecture


def _window_keys(arch: Architecture, family: str) -> dict[str, Any]:
    window = arch.window_size[0] + 1 if arch.window_size else None
    if "use_sliding_window" not in HONOURED[family]:
        return {"sliding_window": window}
    return {"sliding_window": window, "use_sliding_window": True, "max_window_layers": 0} if window else {}


def _as_family(arch: Architecture, family: str) -> dict[str, Any]:
    """In the keys of 4.57, which 5 reads too. Whatever the family has no key for is lost."""
    kind = "SequenceClassification" if arch.num_labels else "CausalLM"
    config: dict[str, Any] = {"architectures": [f"{CLASS_NAMES[family]}For{kind}"], "model_type": family}
    config |= {theirs: getattr(arch, ours) for ours, theirs in SAME.items()}
    config |= {"num_key_value_heads": arch.groups, "head_dim": arch.head_size, "rope_theta": arch.rotary_base}
    config["hidden_act"] = next(theirs for theirs, ours in ACTIVATIONS.items() if ours == arch.activation_func)
    config |= dict.fromkeys(("norm_eps", "rms_norm_eps"), arch.layernorm_epsilon) | _window_keys(arch, family)
    if arch.scale_factor:
        config["rope_scaling"] = {"rope_type": "llama3"} | {
            theirs: getattr(arch, ours) for ours, theirs in LLAMA3_ROPE.items()
        }
    elif arch.seq_len_interpolation_factor:
        config["rope_scaling"] = {"rope_type": "linear", "factor": arch.seq_len_interpolation_factor}
    if family in ("llama", "nemotron"):
        config |= {"attention_bias": arch.add_bias_linear, "mlp_bias": arch.add_bias_linear}
    if family == "nemotron":
        config["partial_rotary_factor"] = arch.rotary_percent
    if family in EXPERT_COUNT:
        config[EXPERT_COUNT[family]] = arch.num_moe_experts
        config["intermediate_size" if family == "mixtral" else "moe_intermediate_size"] = arch.expert_size or 1
        config |= {"num_experts_per_tok": arch.moe_router_topk, "norm_topk_prob": not arch.moe_router_pre_softmax}
    if arch.num_labels:
        names = label_names(arch) or [f"LABEL_{number}" for number in range(arch.num_labels)]
        config["id2label"] = {str(number): name for number, name in enumerate(names)}
        config["label2id"] = {name: number for number, name in enumerate(names)}
    return {name: value for name, value in config.items() if name in HONOURED[family]}


def _differences(first: Architecture, second: Architecture) -> list[str]:
    unimportant = {
        "num_query_groups",
        "kv_channels",
        "add_qkv_bias",
        "moe_ffn_hidden_size",
        "moe_aux_loss_coeff",
        "hidden_dropout",
    }
    unimportant |= {"ffn_hidden_size"} if first.num_moe_experts else {"moe_router_topk", "moe_router_pre_softmax"}
    unimportant |= set() if first.scale_factor else set(LLAMA3_ROPE) - {"scale_factor"}
    names = sorted((CONFIG_FIELDS | set(TENSOR_SHAPING)) - unimportant - {"learned_positions"})
    return [f"{name}={getattr(first, name)}" for name in names if getattr(first, name) != getattr(second, name)]


def _refused_by_5(config: dict[str, Any]) -> str | None:
    """Why `transformers` 5 would not load a config that 4.57 loads, and the remedy."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if config["model_type"] != "llama":
        return None
    if hidden % heads:
        return f"a llama's hidden_size={hidden} must be a multiple of its num_attention_heads={heads}; change either"
    return "a llama's init_method_std must be 1 at most; lower it" if config["initializer_range"] > 1 else None


def _exact_config(arch: Architecture) -> dict[str, Any]:
    misses, exact = [], []
    for family in sorted(FAMILIES, key=lambda family: family != arch.family):
        config = _as_family(arch, family)
        try:
            misses.append(_differences(arch, architecture_of(config)))
        except ValueError:
            continue
        if not misses[-1]:
            if not _refused_by_5(config):
                return config
            exact.append(config)
    if exact:
        return exact[0]
    fewest = min(misses, key=len)
    raise BadInput(
        f"the student cannot be exported: no family of transformers has its shape with {listing(fewest)}; "
        "change student.config, or set export.hf: false to get the NeMo checkpoint alone"
    )


def hf_config(arch: Architecture, task: str = "language_model") -> dict[str, Any]:
    """The config of the first family, its own before others, that reads back as the same model and that 5 loads."""
    config = _exact_config(arch) | {key: arch.hf_settings[key] for key in TOKEN_IDS if key in arch.hf_settings}
    if arch.scale_factor and arch.seq_length <= arch.old_context_len:  # Else transformers warns.
        config["max_position_embeddings"] = max(int(arch.old_context_len * arch.scale_factor), arch.seq_length)
    return config | ({"problem_type": _PROBLEM_TYPES.get(task, task)} if arch.num_labels else {})


def is_exportable(arch: Architecture) -> bool:
    with contextlib.suppress(BadInput):
        return bool(_exact_config(arch))
    return False


def export_warnings(arch: Architecture, task: str = "language_model") -> list[str]:
    """What a user should know before training about a student that `hf_config` accepts."""
    config, warnings = hf_config(arch, task), []
    if reason := _refused_by_5(config):
        warnings.append(f"hf/ will load in transformers 4.57 but not in 5, where {reason}")
    if config["model_type"] == "qwen2" != arch.family:
        warnings.append(
            "with add_qkv_bias the student is exported as a qwen2, whose text transformers 5 splits by Qwen's rules "
            "whatever its tokenizer; there, load hf/'s tokenizer with PreTrainedTokenizerFast, not AutoTokenizer"
        )
    return warnings
