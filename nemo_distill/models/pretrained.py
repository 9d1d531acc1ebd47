"""Any causal model of `transformers`, split where the fused head begins: at the input of its output layer."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers import AutoHfQuantizer

from nemo_distill.errors import BadInput, listing
from nemo_distill.models.taps import FINAL
from nemo_distill.specs.pretrained import Description


@contextlib.contextmanager
def loading(folder: Path, key: str) -> Iterator[None]:
    """`transformers` and the quantisers' packages raise errors of many kinds for a model that they cannot take."""
    try:
        yield
    except (BadInput, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{key}: the model in {folder} has code of its own; to run it, set trust_remote_code"
            ) from None
        said = str(error).strip().partition("\n")[0][:400]
        raise BadInput(
            f"{key}: transformers {transformers.__version__} cannot load {folder} as a causal language model "
            f"({type(error).__name__}: {said}); mend that, or serve the model and give its url"
        ) from None


def _bits(config: Any, key: str) -> int | None:
    if not (settings := getattr(config, "quantization_config", None)):
        return None
    if not AutoHfQuantizer.supports_quant_method(settings):  # It would take the weights as they are, without scales.
        raise BadInput(
            f"{key}: transformers has no quantiser {settings.get('quant_method')!r}; serve the model, and give its url"
        )
    found = re.search(r"(?:'(?:num_|w_)?bits': |load_in_(?=4bit': True)|fp(?=4'))(\d+)", str(settings))
    return int(found[1]) if found else 8


def describe(folder: Path, key: str, trust_remote_code: bool) -> dict[str, Any]:
    """A `Description`, from the config alone."""
    with loading(folder, key):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if any(re.search("For(Sequence|Token)Classification", name) for name in config.architectures or ()):
            raise BadInput(f"{key}: {folder} is a classifier, and only Megatron runs those; use a family that it has")
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    if not isinstance(head := model.get_output_embeddings(), nn.Linear):
        raise BadInput(f"{key}: this {config.model_type} model has no linear output layer; serve it, and give its url")
    text, modules = config.get_text_config(decoder=True), dict(model.named_modules())
    has_rope = any(hasattr(module, "inv_freq") for module in modules.values())
    positions = None if has_rope else getattr(text, "max_position_embeddings", getattr(text, "max_seq_len", None))
    widths = (max(w.shape[-2:]) for w in model.parameters() if w.dim() > 1 and head.out_features not in w.shape)
    description = Description(
        model_type=config.model_type,
        parameters=sum(weight.numel() for weight in model.parameters()),
        num_layers=getattr(text, "num_hidden_layers", 1),
        hidden_size=getattr(text, "hidden_size", head.in_features),
        vocab_size=head.out_features,
        widest_layer=max(widths, default=head.in_features),
        positions=positions if positions and positions > 0 else None,
        bits=_bits(config, key),
        modules=[name for name in modules if name and "experts." not in name],
    )
    return dataclasses.asdict(description)


def load(
    folder: Path, adapter: Path | None, key: str, dtype: torch.dtype, device: torch.device, trust_remote_code: bool
) -> Any:
    """Frozen, and straight onto the device."""
    transformers.logging.disable_progress_bar()
    with loading(folder, key):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, device_map={"": device}, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    if found["missing_keys"]:
        raise BadInput(f"{key}: {folder} lacks {listing(sorted(found['missing_keys']))}, which would be random")
    if adapter:
        with loading(adapter, key):
            model.load_adapter(str(adapter))
    return model.eval().requires_grad_(False)


def depends_on_length(model: Any) -> bool:
    """Whether padding after a document changes what the model makes of it: such RoPE follows the batch's length."""
    scaling = getattr(model.config.get_text_config(decoder=True), "rope_scaling", None)
    return bool(re.search("'(longrope|dynamic|su)'", str(scaling)))


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def whole_logits(model: Any, tokens: Tensor) -> Tensor:
    """[rows, tokens, vocabulary]. A causal model needs no mask for padding that follows a document."""
    # RecurrentGemma keeps its state in its layers, and only starts afresh if it is to use that as a cache.
    options = {"use_cache": hasattr(model.base_model, "_setup_cache")} if takes(model, "use_cache") else {}
    logits: Tensor = model(input_ids=tokens, **options).logits
    return logits


class _Reached(Exception):
    """Ends a forward pass before it forms the logits."""


def states_of(model: Any, tokens: Tensor, names: list[str]) -> dict[str, Tensor]:
    """The outputs of the named modules, and the `FINAL` states, for [rows, tokens]."""
    states: dict[str, Tensor] = {}

    def stop(_module: nn.Module, inputs: Any) -> None:
        states[FINAL] = inputs[0]
        raise _Reached

    with contextlib.ExitStack() as hooks:
        for name in names:

            def keep(_module: nn.Module, _inputs: Any, output: Any, name: str = name) -> None:
                states[name] = (output if isinstance(output, Tensor) else output[0]).clone()  # It may change in place.

            hooks.enter_context(model.get_submodule(name).register_forward_hook(keep))
        hooks.enter_context(model.get_output_embeddings().register_forward_pre_hook(stop))
        hooks.enter_context(contextlib.suppress(_Reached))
        whole_logits(model, tokens)
    return states
