"""The Architecture that a Hugging Face `config.json` describes, as `transformers` 4.57 or 5 writes it."""

import copy
import re
from pathlib import Path

from pydantic import ValidationError

from nemo_distill.errors import BadInput, listing
from nemo_distill.families import HF_FAMILIES, READERS
from nemo_distill.families.keys import REFUSED, ROPE, TOKEN_IDS, Unsupported
from nemo_distill.families.rope import Config
from nemo_distill.hf.folder import read_object
from nemo_distill.specs.architecture import Architecture
from nemo_distill.transformers_import import transformers

_USUAL_FILES = ("model.safetensors", "model.safetensors.index.json")


class NotMapped(BadInput):
    """A sound model that Megatron would not compute exactly. As a teacher, `transformers` may still run it."""


def _require_supported(written: Config) -> None:
    for name, feature in REFUSED.items():
        if written.get(name) and written[name] not in _USUAL_FILES:
            raise Unsupported(f"{feature} ({name})")
    if not written.get("is_causal", True):
        raise Unsupported("attention to later tokens (is_causal)")
    # `auto_map` is often left over from before a family was in `transformers`; then it names no other class.
    own_code = {str(place).rpartition(".")[2] for place in (written.get("auto_map") or {}).values()}
    classes = "|".join(family.hf_class for family in HF_FAMILIES.values())
    stock = re.compile(f"({classes})(Model|ForCausalLM|ForSequenceClassification)", re.I)
    for name in written.get("architectures") or ():
        if re.search(r"For(?!CausalLM|SequenceClassification)[A-Z]", name):
            raise Unsupported(f"the head of a {name} (architectures)", "use a language model or a sequence classifier")
        if name in own_code and not stock.fullmatch(name):
            raise Unsupported(
                f"code of its own for {name} (auto_map)",
                "if that computes what transformers' class does, remove auto_map from config.json",
            )


def architecture_of(written: Config) -> Architecture:
    """Raises Unsupported for what would not come out exact."""
    outer_type = written["model_type"]
    written = READERS[outer_type].normalised(written)
    family = HF_FAMILIES[written["model_type"]]
    _require_supported(written)
    given = {name: copy.deepcopy(value) for name, value in written.items() if name in family.keys - ROPE}
    config = transformers().AutoConfig.for_model(**given)
    fields = family.from_hf(written, config.to_dict())
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    settings = {key: written[key] for key in (*TOKEN_IDS, "id2label", "label2id") if written.get(key) is not None}
    settings |= {"part_of": outer_type} if outer_type in family.wrappers else {}
    arch = Architecture(**fields, num_labels=config.num_labels if is_classifier else None, hf_settings=settings)
    if arch.rope_scaling and (problem := arch.problem()):
        raise ValueError(problem)
    return arch


def _in_words(error: Exception, family: str) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"][::2]))
        return f"{READERS[family].renamed.get(name, name)}: {problem['msg']}, not {problem['input']!r}"
    return f"it lacks {error}" if isinstance(error, KeyError) else str(error)


def read_architecture(folder: Path, key: str) -> Architecture:
    """Raises `BadInput`, which names the recipe's `key`."""
    written = read_object(file := folder / "config.json", key)
    if (family := str(written.get("model_type"))) not in READERS:
        raise NotMapped(f"{key}: model_type {family!r} is not supported; use one of {listing(READERS, 20)}")
    try:
        architecture = architecture_of(written)
    except Unsupported as error:
        raise NotMapped(f"{key}: this {family} model has {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise BadInput(
            f"{key}: {file} describes no {family} model ({_in_words(error, family)}); mend it, or copy the model again"
        ) from None
    if (generation := folder / "generation_config.json").exists():
        return architecture.changed(hf_settings=architecture.hf_settings | {"generation": read_object(generation, key)})
    return architecture
