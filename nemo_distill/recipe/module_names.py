"""The names of the modules that a hidden-state term may compare."""

import re

# The modules whose output is one hidden-size vector a token.
_LAYER_PARTS = r"self_attention(\.linear_proj)?|mlp(\.linear_fc2)?|input_layernorm|pre_mlp_layernorm"
_TAP = re.compile(rf"embedding|decoder|decoder\.final_layernorm|decoder\.layers\.(0|[1-9]\d*)(\.({_LAYER_PARTS}))?")


def layer_of(module_name: str) -> int | None:
    """The global layer number in a module's name, if it has one."""
    match = re.match(r"decoder\.layers\.(\d+)", module_name)
    return int(match[1]) if match else None


def checked_module_name(name: object) -> str:
    if not _TAP.fullmatch(str(name)):
        raise ValueError(
            f"{name!r} is not a module that gives hidden states; use decoder.layers.N (or its self_attention or mlp), "
            "decoder.final_layernorm or embedding"
        )
    return str(name)
