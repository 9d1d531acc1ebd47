"""The `config.json` under which a student is exported."""

import contextlib
from typing import Any

from nemo_distill.errors import BadInput, listing
from nemo_distill.families import HF_FAMILIES
from nemo_distill.families.base import Family
from nemo_distill.families.keys import TOKEN_IDS
from nemo_distill.families.rope import LLAMA3_ROPE
from nemo_distill.hf.reading import architecture_of
from nemo_distill.specs.architecture import CONFIG_FIELDS, TENSOR_SHAPING, Architecture
from nemo_distill.specs.labels import label_names

_PROBLEM_TYPES = {"single_label": "single_label_classification", "multi_label": "multi_label_classification"}


def _as_family(arch: Architecture, family: Family) -> dict[str, Any]:
    """Whatever the family has no key for is lost."""
    config = {"architectures": [family.hf_class_name(arch)], "model_type": family.model_type} | family.to_hf(arch)
    if arch.num_labels:
        names = label_names(arch) or [f"LABEL_{number}" for number in range(arch.num_labels)]
        config["id2label"] = {str(number): name for number, name in enumerate(names)}
        config["label2id"] = {name: number for number, name in enumerate(names)}
    return {name: value for name, value in config.items() if name in family.keys}


def _differences(first: Architecture, second: Architecture) -> list[str]:
    unimportant = {"num_query_groups", "kv_channels", "add_qkv_bias", "moe_ffn_hidden_size"}
    unimportant |= {"moe_aux_loss_coeff", "hidden_dropout", "attention_dropout"}
    unimportant |= {"ffn_hidden_size"} if first.num_moe_experts else {"moe_router_topk", "moe_router_pre_softmax"}
    unimportant |= set() if first.scale_factor else set(LLAMA3_ROPE) - {"scale_factor"}
    unimportant |= {"rotary_base", "rotary_percent"} if first.learned_positions else set()
    names = sorted((CONFIG_FIELDS | set(TENSOR_SHAPING)) - unimportant - {"learned_positions"})
    shown = first.model_dump() | {"rope_scaling": first.rope_scaling and first.rope_scaling.rope_type}
    differing = [name for name in names if getattr(first, name) != getattr(second, name)]
    return [f"{name}={shown.get(name, getattr(first, name))}" for name in differing]


def _exact_config(arch: Architecture) -> dict[str, Any]:
    arch, misses = arch.spelt_out(), []
    for family in sorted(HF_FAMILIES.values(), key=lambda family: family.model_type != arch.family):
        if family.broken_rule(arch):
            continue
        with contextlib.suppress(ValueError):
            if differences := _differences(arch, architecture_of(config := _as_family(arch, family)).spelt_out()):
                misses.append(differences)
                continue
            if family.substitute and family.refused_by_5(arch):
                other = _as_family(arch, HF_FAMILIES[family.substitute])
                return config if _differences(arch, architecture_of(other).spelt_out()) else other
            return config
    fewest = min(misses, key=len)
    problem = f"no family of transformers has its shape with {listing(fewest)}; change student.config"
    for family in HF_FAMILIES.values():  # A NeMo checkpoint may not name its family, which its fixed fields then show.
        is_alike = family.fixed and all(getattr(arch, name) == value for name, value in family.fixed.items())
        if is_alike or family.model_type == arch.family:
            problem = family.broken_rule(arch) or problem
    raise BadInput(
        f"the student cannot be exported: {problem}, or set export.hf: false to get the NeMo checkpoint alone"
    )


def hf_config(arch: Architecture, task: str = "language_model") -> dict[str, Any]:
    """The config of the first family, its own before others, that reads back as the same model and that 5 loads."""
    config = _exact_config(arch) | {key: arch.hf_settings[key] for key in TOKEN_IDS if key in arch.hf_settings}
    scaling = config.get("rope_scaling", {})
    original = scaling.get("original_max_position_embeddings", 0)
    if scaling.get("rope_type") in ("llama3", "yarn") and arch.seq_length <= original:  # Else transformers warns.
        config["max_position_embeddings"] = max(int(original * scaling["factor"]), arch.seq_length)
    return config | ({"problem_type": _PROBLEM_TYPES.get(task, task)} if arch.num_labels else {})


def exported_family(arch: Architecture) -> Family:
    return HF_FAMILIES[_exact_config(arch)["model_type"]]


def is_exportable(arch: Architecture) -> bool:
    with contextlib.suppress(BadInput):
        return bool(_exact_config(arch))
    return False


def export_warnings(arch: Architecture, task: str = "language_model") -> list[str]:
    """What a user should know before training about a student that `hf_config` accepts."""
    config, warnings = hf_config(arch, task), []
    if reason := HF_FAMILIES[config["model_type"]].refused_by_5(arch):
        warnings.append(f"hf/ will load in transformers 4.57 but not in 5, where {reason}")
    if config["model_type"] == "qwen2" != arch.family:
        warnings.append(
            "with add_qkv_bias the student is exported as a qwen2, whose text transformers 5 splits by Qwen's rules "
            "whatever its tokenizer; there, load hf/'s tokenizer with PreTrainedTokenizerFast, not AutoTokenizer"
        )
    return warnings
