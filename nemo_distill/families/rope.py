"""RoPE in a `config.json`: under 4.57's `rope_scaling`, or 5's `rope_parameters`."""

import math
from typing import Any

from nemo_distill.families.keys import FULL, ROPE, SLIDING, Unsupported
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.rope import LongRope, Yarn

Config = dict[str, Any]
_ORIGINAL = "original_max_position_embeddings"
LLAMA3_ROPE = {
    "scale_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "old_context_len": "original_max_position_embeddings",
}


def longrope_attention_factor(stretch: float, original: int) -> float:
    return math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 else 1.0


def _scaling(kind: str, inner: Config, outer: Config, longest: int, is_of_5: bool) -> Config:
    """A `Yarn` or `LongRope`. 4.57 looks for YaRN's original length inside the settings, and LongRoPE's beside them."""
    original = (inner | outer if is_of_5 else inner if kind == "yarn" else outer).get(_ORIGINAL) or longest
    given = {name: inner[name] for name in (Yarn if kind == "yarn" else LongRope).model_fields if name in inner}
    given |= {"rope_type": kind, _ORIGINAL: original}
    is_implied = inner.get("factor") is None or (kind == "longrope" and not is_of_5 and _ORIGINAL in outer)
    stretch = longest / original if is_implied else inner["factor"]
    if kind == "yarn":
        return given | {"factor": stretch}
    return given | {"attention_factor": inner.get("attention_factor") or longrope_attention_factor(stretch, original)}


def _fields_by(key: str, written: Config, config: Config, kinds: tuple[str, ...]) -> Config:
    inner = written.get(key) or {}
    if inner.keys() & {FULL, SLIDING}:
        used = config.get("layer_types") or [SLIDING if config.get("sliding_window") else FULL]
        inner, *others = (inner.get(kind) for kind in used)
        if not inner or any(other != inner for other in others):
            raise Unsupported(f"layers that differ in their RoPE ({key})")
    outer = {name: written[name] for name in ROPE if written.get(name) is not None}
    if _ORIGINAL in config:  # The family has a default for it.
        outer.setdefault(_ORIGINAL, config[_ORIGINAL])
    rope = {_ORIGINAL: config["max_position_embeddings"]}
    rope |= {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if name in config}
    # Where a setting is given twice, the version that has this key decides.
    beside = ["rope_theta", "partial_rotary_factor"] if key == "rope_scaling" else [_ORIGINAL]
    rope |= outer | inner | {name: outer[name] for name in beside if name in outer}

    first, second = ("type", "rope_type") if key == "rope_scaling" else ("rope_type", "type")
    kind, part = rope.get(first, rope.get(second, "default")), rope.get("partial_rotary_factor") or 1
    fields = {"rotary_base": rope["rope_theta"]}
    if "partial_rotary_factor" in config:
        fields["rotary_percent"] = part
    elif part != 1 and (key, kind) != ("rope_parameters", "default"):  # There, 5 rotates whole heads all the same.
        raise Unsupported(f"partial_rotary_factor {part}")
    if kind not in ("default", *kinds):
        raise Unsupported(f"{key} of type {kind!r}")
    if kind in ("yarn", "longrope"):
        longest = config["max_position_embeddings"]
        return fields | {"rope_scaling": _scaling(kind, inner, outer, longest, is_of_5=key == "rope_parameters")}
    if kind == "llama3":
        return fields | {"family": "llama"} | {ours: rope[theirs] for ours, theirs in LLAMA3_ROPE.items()}
    return fields | ({"seq_len_interpolation_factor": rope["factor"]} if kind == "linear" else {})


def rope_fields(written: Config, config: Config, kinds: tuple[str, ...]) -> Config:
    """Architecture fields from the file as `written`. `config` has the family's defaults, and `kinds` its scalings."""
    keys = [key for key in ("rope_scaling", "rope_parameters") if written.get(key)] or ["rope_scaling"]
    first, *others = (_fields_by(key, written, config, kinds) for key in keys)
    if others and others != [first]:
        raise Unsupported("one RoPE in rope_scaling and another in rope_parameters", "keep one in config.json")
    return first


def rope_keys(arch: Architecture) -> Config:
    keys: Config = {"rope_theta": arch.rotary_base}
    if arch.scale_factor:
        scaling = {theirs: getattr(arch, ours) for ours, theirs in LLAMA3_ROPE.items()}
        keys["rope_scaling"] = {"rope_type": "llama3"} | scaling
    elif arch.seq_len_interpolation_factor:
        keys["rope_scaling"] = {"rope_type": "linear", "factor": arch.seq_len_interpolation_factor}
    elif own := arch.rope_scaling:
        keys["rope_scaling"] = own.model_dump(mode="json", exclude_none=True)
        if isinstance(own, LongRope):
            keys[_ORIGINAL] = own.original_max_position_embeddings
            keys["rope_scaling"]["factor"] = max(1.0, arch.seq_length / keys[_ORIGINAL])
    return keys
