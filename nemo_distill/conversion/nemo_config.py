"""From a NeMo recipe or a NeMo 2 checkpoint to an Architecture, for the models that come out exact."""

import dataclasses
import importlib
import pkgutil
from pathlib import Path
from typing import Any

import fiddle
from nemo.collections import llm
from nemo.collections.llm import recipes
from nemo.collections.llm.gpt.model import llama
from nemo.lightning import io

from nemo_distill.errors import BadInput, listing, suggestion
from nemo_distill.families import FAMILIES
from nemo_distill.families.weights import EMBEDDING
from nemo_distill.hub import HUB
from nemo_distill.models.checkpoint_files import PREFIX
from nemo_distill.models.checkpoint_reader import CheckpointReader
from nemo_distill.models.gpt import ACTIVATIONS, CLASSIFIER_KEY, nemo_class
from nemo_distill.portable.layers import block_spec
from nemo_distill.specs.architecture import CONFIG_FIELDS, Architecture
from nemo_distill.specs.gpt_fields import is_unsupported

_STOCK_SPECS = [f"{kind}_layer_spec" for kind in ("default", "local", "transformer_engine", "transformer_engine_full")]


def gpt_config_fields() -> list[str]:
    return [field.name for field in dataclasses.fields(llm.GPTConfig)]


def _name_of(function: Any) -> str:
    function = fiddle.get_callable(function) if isinstance(function, fiddle.Buildable) else function
    return str(getattr(function, "__name__", function))


def _architecture(model: Any, key: str) -> Architecture:
    """From an unbuilt model, whose config is never constructed: that would fail on Transformer Engine's settings."""
    model_class, config = fiddle.get_callable(model), getattr(model, "config", None)
    config_class: Any = fiddle.get_callable(config) if isinstance(config, fiddle.Buildable) else type(config)
    refusal = f"{key}: {model_class.__name__} is not supported"
    plain_builders = (llm.GPTConfig.configure_model, llama.Llama31Config.configure_model)
    classes = {name: [*map(nemo_class, family.nemo_classes)] for name, family in FAMILIES.items()}
    is_plain = model_class in {pair[1] for pair in classes.values()} and issubclass(config_class, llm.GPTConfig)
    if not is_plain or config_class.configure_model not in plain_builders:
        raise BadInput(f"{refusal}; use one of {listing(sorted({pair[1].__name__ for pair in classes.values()}), 20)}")
    if getattr(model, "model_transform", None):
        raise BadInput(f"{key}: this checkpoint holds adapters; merge them into their base model first")
    values: dict[str, Any] = {}
    for field in dataclasses.fields(config_class):
        values[field.name] = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    values |= config.__arguments__ if isinstance(config, fiddle.Buildable) else vars(config)

    activation = _name_of(values["activation_func"]).replace("openai_gelu", "gelu_tanh")
    odd = [name for name, value in values.items() if is_unsupported(name, value)]
    if _name_of(values["transformer_layer_spec"]) not in (*_STOCK_SPECS, block_spec.__name__):
        odd.append("a layer spec of its own")
    if activation not in ACTIVATIONS:
        odd.append(f"the activation {activation}")
    if odd:
        raise BadInput(f"{refusal}: it has {listing(odd)}")
    fields = {name: values[name] for name in CONFIG_FIELDS & values.keys() if values[name] is not None}
    fields["activation_func"] = activation
    fields.setdefault("ffn_hidden_size", 4 * values["hidden_size"])
    family = next(name for base in config_class.__mro__ for name, pair in classes.items() if pair[0] is base)
    try:
        return Architecture(family=family, **fields)
    except ValueError as error:
        raise BadInput(f"{refusal}: {error}") from None


def describe_recipe(name: str, key: str) -> dict[str, Any]:
    names = [module.name for module in pkgutil.iter_modules(recipes.__path__)]
    factory = getattr(importlib.import_module(f"{recipes.__name__}.{name}"), "model", None) if name in names else None
    if factory is None:
        raise BadInput(f"{key}: NeMo has no recipe {name!r}; {suggestion(name, set(names) - {name})}")
    return {"architecture": _architecture(factory(), key).model_dump(mode="json")}


def describe_checkpoint(folder: Path, key: str) -> dict[str, Any]:
    """The architecture, and the tokenizer's place in the folder or on the hub if it is a Hugging Face one."""
    if (folder / "weights" / "modelopt_state").exists():
        raise BadInput(f"{key}: {folder} was quantised or changed by ModelOpt; give the plain checkpoint")
    try:
        model = io.load_context(folder / "context", subpath="model", build=False)
    except Exception as error:
        raise BadInput(f"{key}: NeMo cannot read {folder / 'context'} ({error})") from None
    arch, stored = _architecture(model, key), CheckpointReader(folder).tensors
    if (embedding := stored.get(PREFIX + EMBEDDING)) is None:
        raise BadInput(f"{key}: {folder} lacks the tensor {EMBEDDING}; give a whole checkpoint")
    head = stored.get(PREFIX + CLASSIFIER_KEY)
    arch = arch.changed(vocab_size=embedding.size[0], num_labels=head and head.size[0])
    return {"architecture": arch.model_dump(mode="json"), "tokenizer": _tokenizer_of(model, folder)}


def _tokenizer_of(model: Any, folder: Path) -> str | None:
    name = getattr(getattr(model, "tokenizer", None), "pretrained_model_name", None)
    if name is None:
        return None
    if Path(name).is_relative_to(folder):
        return str(Path(name).relative_to(folder))
    return None if Path(name).is_absolute() else f"{HUB}{name}"  # An absolute path is of the machine that saved it.
