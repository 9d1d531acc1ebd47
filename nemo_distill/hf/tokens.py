"""An export's tokenizer, and the special ids and generation settings that agree with it and with training."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nemo_distill.families.keys import TOKEN_IDS
from nemo_distill.specs.architecture import Architecture
from nemo_distill.storage import write_json
from nemo_distill.transformers_import import transformers

# Other settings are valid only by these.
_SWITCHES = ("do_sample", "num_beams", "use_cache", "return_dict_in_generate")
_NOT_CARRIED = {
    *(*TOKEN_IDS, "decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id", "transformers_version"),
    # These choose how to compute, and the two versions of transformers take different values.
    *("cache_implementation", "cache_config", "max_cache_len", "compile_config", "continuous_batching_config"),
}


def _as_list(ids: object) -> list[int]:
    return [number for number in (ids if isinstance(ids, list) else [ids]) if isinstance(number, int)]


def _special_ids(tokenizer: Any) -> list[int]:
    return [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]


def _former(arch: Architecture, name: str, tokenizer: Any) -> list[int]:
    """The ids that the student came with, if they are special tokens in this tokenizer too."""
    ids = _as_list(arch.hf_settings.get(name)) + _as_list(arch.hf_settings.get("generation", {}).get(name))
    special = _special_ids(tokenizer)
    return [number for number in ids if number in special]


def _padding(tokenizer: Any, arch: Architecture, end_tokens: Sequence[int]) -> int | None:
    """A classifier reads the last token that is not padding, so no row may end with this one."""
    if tokenizer.pad_token_id is not None and tokenizer.pad_token_id not in end_tokens:
        return int(tokenizer.pad_token_id)
    choices = [n for n in _former(arch, "pad_token_id", tokenizer) + _special_ids(tokenizer) if n not in end_tokens]

    def is_in_use(number: int) -> tuple[bool, bool]:
        return number == tokenizer.eos_token_id, tokenizer.convert_ids_to_tokens(number) in str(tokenizer.chat_template)

    return min(choices, key=is_in_use, default=None)


def _ending(tokenizer: Any, end_tokens: Sequence[int]) -> int | None:
    """Some servers stop at the tokenizer's EOS alone. It stays if training used it, or if prompts would change."""
    own: int | None = tokenizer.eos_token_id
    is_written = "eos_token" in str(tokenizer.chat_template) or getattr(tokenizer, "add_eos_token", False)
    is_taught = bool(end_tokens) and end_tokens[0] in _special_ids(tokenizer)
    return end_tokens[0] if is_taught and own not in end_tokens and not is_written else own


def exported_tokenizer(tokenizer: Any, arch: Architecture, end_tokens: Sequence[int]) -> Any:
    name = "pad_token" if arch.num_labels else "eos_token"
    number = _padding(tokenizer, arch, end_tokens) if arch.num_labels else _ending(tokenizer, end_tokens)
    if number == getattr(tokenizer, f"{name}_id"):
        return tokenizer
    changed = copy.deepcopy(tokenizer)
    setattr(changed, name, None if number is None else tokenizer.added_tokens_decoder[number])
    changed.init_kwargs[name] = getattr(changed, name)
    return changed


def token_ids(arch: Architecture, original: Any, exported: Any, end_tokens: Sequence[int]) -> dict[str, Any]:
    """Null where the tokenizer has none: a key that is left out would get its family's default."""
    ids = {name: getattr(exported, name) for name in TOKEN_IDS}
    if arch.num_labels:
        return ids
    stops = [*map(int, end_tokens), *_as_list(ids["eos_token_id"]), *_as_list(original.eos_token_id)]
    stops = list(dict.fromkeys(stops + _former(arch, "eos_token_id", exported)))
    return ids | {"eos_token_id": stops if len(stops) > 1 else next(iter(stops), None)}


def stop_tokens(arch: Architecture, tokenizer: Any, end_tokens: Sequence[int]) -> list[int]:
    """The ids at which an export of this language model stops."""
    exported = exported_tokenizer(tokenizer, arch, end_tokens)
    return _as_list(token_ids(arch, tokenizer, exported, end_tokens)["eos_token_id"])


def _is_valid(settings: dict[str, Any]) -> bool:
    config = transformers().GenerationConfig()
    vars(config).update(settings)  # The constructor would log what it finds.
    try:
        if watermark := settings.get("watermarking_config"):
            config.watermarking_config = transformers().WatermarkingConfig(**watermark)
        config.validate(strict=True)
    except (ValueError, TypeError, AttributeError):
        return False
    return settings.get("do_sample") or "top_h" not in settings  # which 5 added


def generation_config(arch: Architecture, ids: dict[str, Any], tokens: int) -> dict[str, Any]:
    """The student's own settings, but for those that `transformers` would refuse, or ignore with a warning.

    Training leaves the embedding's rows beyond the tokenizer's `tokens` out of every softmax, and so does this.
    """
    carried, settings, rows = arch.hf_settings.get("generation", {}), dict[str, Any](), arch.vocab_size or 0
    for name in sorted(carried, key=lambda name: name not in _SWITCHES):
        is_portable = carried[name] is not None and name not in _NOT_CARRIED and not name.startswith("_")
        if is_portable and _is_valid(settings | {name: carried[name]}):
            settings[name] = carried[name]
    suppressed, last = set(_as_list(settings.pop("suppress_tokens", None))), rows - 1
    while last in suppressed:  # An earlier export's padding, of which this tokenizer may use some.
        last -= 1
    suppressed = {number for number in suppressed if number < last} | set(range(tokens, rows))
    if suppressed := suppressed - set(_as_list(ids["eos_token_id"])):
        settings["suppress_tokens"] = sorted(suppressed)
    return {name: value for name, value in ids.items() if value is not None} | settings


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Under the class that takes `tokenizer.json` as it is. In `transformers` 5, the others bring their own rules."""
    tokenizer.save_pretrained(folder)
    settings = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    if tokenizer.is_fast and "auto_map" not in settings:
        of_class = {name: getattr(tokenizer, name) for name in ("padding_side", "truncation_side")}
        inputs = [name for name in tokenizer.model_input_names if name != "token_type_ids"]  # `generate` refuses them.
        plain = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
        write_json(file, settings | of_class | plain)
