"""`quantized/`, by ModelOpt's export functions, and `quantized-vllm/` for the formats of it that vLLM does not load.

`export_hf_checkpoint` needs the whole model in `transformers`, and runs it. Here each tensor goes on its own.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import modelopt
import torch
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.export.quant_utils import process_layer_quant_config, to_quantized_weight
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torch import Tensor

from nemo_distill.families.weights import HF_OUTPUT, WeightRule
from nemo_distill.hf import compressed_tensors
from nemo_distill.hf.config import exported_family
from nemo_distill.hf.files import DTYPES, Tensors, plain_parts, planned_parts, write_settings, write_weights
from nemo_distill.hf.lazy import LazyTensors
from nemo_distill.models.rounding import E2M1_MAX, E4M3_MAX, rounded_weight, rows_with_amax
from nemo_distill.plan.job import Export
from nemo_distill.specs.quantization import NVFP4_BLOCK, Quantization, place_of
from nemo_distill.storage import write_json

_MODELOPTS_NAMES = {"fp8": "fp8", "int8": "int8_sq", "int4": "int4_awq", "nvfp4": "nvfp4"}
_BOUNDS = {"fp8": E4M3_MAX, "int8": 127.0, "int4": 7.0, "nvfp4": E2M1_MAX * E4M3_MAX}
Packer = Callable[[Tensor, Tensor, Tensor | None, str], Tensors]
"""A module's tensors, from its fp32 weight, the scales of that and of its input, and the format."""


def _modelopts(weight: Tensor, scale: Tensor, input_scale: Tensor | None, kind: str) -> Tensors:
    inputs = {} if input_scale is None else {"input_scale": input_scale}
    if kind == "nvfp4":
        blocks, _ = NVFP4QTensor.get_weights_scaling_factor(weight, NVFP4_BLOCK, scale)
        packed = to_quantized_weight(weight, blocks, kind, scale, NVFP4_BLOCK)
        return {"weight": packed, "weight_scale": blocks, "weight_scale_2": scale} | inputs
    scale = scale.flatten() if kind == "int8" else scale
    return {"weight": to_quantized_weight(weight, scale, _MODELOPTS_NAMES[kind]), "weight_scale": scale} | inputs


def _packed(
    part: Tensor, whole: Tensor, input_scale: Tensor | None, quantization: Quantization, pack: Packer
) -> Tensors:
    """A module's tensors. Query, key and value share the scale of the `whole`, as do gate and up, for a server."""
    kind, blocks = quantization.format, []
    for rows, amax in rows_with_amax(part, quantization, whole):
        weight = part[rows].float().contiguous()
        # The export's own rounding divides where the quantiser multiplies, and may differ at a tie.
        if kind != "nvfp4":
            weight = rounded_weight(weight, amax, quantization)
        blocks.append(pack(weight, torch.where(amax > 0, amax / _BOUNDS[kind], 1.0), input_scale, kind))
    by_row = [key for key, tensor in blocks[0].items() if tensor.dim() and key not in ("input_scale", "weight_shape")]
    shape = {"weight_shape": torch.tensor(part.shape)} if "weight_shape" in blocks[0] else {}
    return blocks[0] | {key: torch.cat([block[key] for block in blocks]) for key in by_row} | shape


def _write_weights(folder: Path, tensors: LazyTensors, export: Export, dtype: torch.dtype, pack: Packer) -> None:
    quantization = export.quantization
    assert quantization
    measured, bound = quantization.input_amax, _BOUNDS[quantization.format]

    def named(name: str, own: Tensors) -> Tensors:
        return {name.removesuffix("weight") + key: tensor for key, tensor in own.items()}

    @functools.cache
    def of_size(rows: int, columns: int) -> Tensors:
        """Found by packing, once for all layers."""
        ones = torch.ones(()).expand(rows, columns)
        own = _packed(ones, ones[:1], torch.ones(()) if measured else None, quantization, pack)
        return {key: tensor.to("meta") for key, tensor in own.items()}

    def planned(rule: WeightRule) -> Tensors:
        if not place_of(rule.ours):
            return planned_parts(rule, dtype)
        return dict(item for name, size in rule.sizes.items() for item in named(name, of_size(*size)).items())

    def parts(rule: WeightRule) -> Tensors:
        if not (place := place_of(rule.ours)):
            return plain_parts(rule, tensors, dtype)
        input_scale = torch.tensor(measured[place[0]][place[1]]) / bound if measured else None
        whole, found = tensors[rule.ours], Tensors()
        for name, part in rule.parted(whole).items():
            found |= named(name, _packed(part, whole, input_scale, quantization, pack))
        return found

    write_weights(folder, export.arch, planned, parts)


def _linear_modules(export: Export) -> dict[str, bool]:
    """Each `nn.Linear` of the model in `transformers`, and whether it is quantised."""
    rules = exported_family(export.arch).weights(export.arch)
    linears = [rule for rule in rules if rule.columns and not rule.ours.startswith("embedding.")]
    found = {name: bool(place_of(rule.ours)) for rule in linears for name in rule.theirs}
    found |= {HF_OUTPUT: False} if export.arch.tied else {}
    return {name.removesuffix(".weight"): is_quantized for name, is_quantized in found.items()}


def _modelopts_config(modules: dict[str, bool], quantization: Quantization) -> dict[str, Any]:
    layers: dict[str, Any] = {}
    for name, is_quantized in modules.items():
        layers[f"{name}.quantization"] = _MODELOPTS_NAMES[quantization.format] if is_quantized else None
        layers[f"{name}.awq_block_size"] = quantization.block_size or 0
    settings = process_layer_quant_config(layers)
    settings |= {"pre_quant_scale": False} if "pre_quant_scale" in settings else {}  # AWQ's, of which there are none
    return {"producer": {"name": "modelopt", "version": modelopt.__version__}, "quantization": settings}


def write_quantized(tensors: LazyTensors, export: Export, to: Path) -> None:
    """Those of the two that are among `export.names`. `tensors` are not rounded yet."""
    quantization = export.quantization
    assert quantization

    def write(name: str, pack: Packer, config: dict[str, Any]) -> None:
        dtype = DTYPES.get(export.recipe.export.dtype or "", tensors.dtype)
        _write_weights(to / name, tensors, export, dtype, pack)
        about = export.recipe.task, export.pretrained, export.end_tokens
        write_settings(to / name, export.arch, dtype, *about, quantization_config=config)

    if "quantized" in export.names:
        config = _modelopts_config(_linear_modules(export), quantization)
        write_json(to / "quantized" / "hf_quant_config.json", config)
        write("quantized", _modelopts, convert_hf_quant_config_format(config))
    if "quantized-vllm" in export.names:
        plain = [name for name, is_quantized in _linear_modules(export).items() if not is_quantized]
        write("quantized-vllm", compressed_tensors.packed, compressed_tensors.config(quantization, plain))
