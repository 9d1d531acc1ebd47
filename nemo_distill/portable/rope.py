"""A model's RoPE tables for a micro-batch, by each token's position id. The frequencies are `transformers`' own.

Shapes: t tokens on this rank, r channels of a head that RoPE turns.
"""

import types
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nemo_distill.families.rope import rope_keys
from nemo_distill.specs.architecture import Architecture
from nemo_distill.specs.rope import LongRope


def _frequencies(arch: Architecture, base: float, scaling: dict[str, Any], length: int = 0) -> tuple[Tensor, float]:
    """[r / 2] for a document of this length, and the factor on cosines and sines."""
    sizes = {"hidden_size": arch.head_size, "num_attention_heads": 1, "partial_rotary_factor": arch.rotary_percent}
    sizes["max_position_embeddings"] = scaling.get("original_max_position_embeddings", arch.seq_length)
    config = types.SimpleNamespace(rope_theta=base, rope_scaling=scaling, **sizes)
    frequencies, factor = ROPE_INIT_FUNCTIONS[scaling.get("rope_type", "default")](config, "cpu", length)
    return frequencies.to(torch.cuda.current_device()), factor


def rope_table(positions_t: Tensor, frequencies: Tensor, factor: float = 1.0) -> Tensor:
    """[2, t, 1, r]: cosines, and sines with the sign that each half of a head needs."""
    angles = (positions_t.float()[:, None] * frequencies)[:, None]
    cos, sin = angles.cos() * factor, angles.sin() * factor
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


class Rope:
    def __init__(self, arch: Architecture, dtype: torch.dtype) -> None:
        self._arch, self._dtype = arch, dtype
        # Linear scaling divides the positions, and may stand beside Llama 3's.
        scaling = rope_keys(arch.changed(seq_len_interpolation_factor=None)).get("rope_scaling", {})
        self._short, self._factor = _frequencies(arch, arch.rotary_base, scaling)
        if isinstance(arch.rope_scaling, LongRope):
            self._long, _ = _frequencies(arch, arch.rotary_base, scaling, length=1 << 62)
        if arch.rotary_base_local:
            self._local, _ = _frequencies(arch, arch.rotary_base_local, {})

    def tables(self, positions_t: Tensor, document_lengths_t: Tensor) -> dict[str, Tensor]:
        """By what `Architecture.rope_of` gives for a layer."""
        arch, frequencies = self._arch, self._short
        if isinstance(arch.rope_scaling, LongRope):
            is_long_t = document_lengths_t > arch.rope_scaling.original_max_position_embeddings
            frequencies = torch.where(is_long_t[:, None], self._long, self._short)
        found = {
            "global": rope_table(positions_t / (arch.seq_len_interpolation_factor or 1), frequencies, self._factor)
        }
        if arch.rotary_base_local:
            found["local"] = rope_table(positions_t, self._local)
        return {kind: table.to(self._dtype) for kind, table in found.items()}
