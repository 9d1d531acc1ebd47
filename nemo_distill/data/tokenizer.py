"""A Hugging Face tokenizer, and what makes two of them the same."""

import filecmp
import functools
import json
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nemo_distill.errors import BadInput
from nemo_distill.recipe.yaml_file import read_text
from nemo_distill.storage import digest
from nemo_distill.transformers_import import transformers

_TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
_NAMED_TOKENS = {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


def any_of(texts: Iterable[str]) -> str:
    """A regular expression for the longest of some texts."""
    return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)"


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "tokenizer_config.json"))


def are_copies(first: Path, second: Path) -> bool:
    """Whether two folders have the same files of a tokenizer. That is far quicker to see than the same vocabulary."""
    there = [name for name in _VOCABULARY_FILES if (first / name).exists() or (second / name).exists()]
    return "tokenizer.json" in there and filecmp.cmpfiles(first, second, there, shallow=False)[0] == there


def _settings_of_version_5(folder: Path) -> dict[str, Any] | None:
    """The settings of a tokenizer that `transformers` 5 saved, as version 4 spells them. None for any other.

    Version 5 keeps all rules in tokenizer.json, such as whether BOS is added. Version 4's class for the model would
    replace them by its own defaults, so the plain class is named, which both versions know.
    """
    if not all((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")):
        return None
    settings: dict[str, Any] = json.loads((folder / "tokenizer_config.json").read_bytes())
    extra = settings.get("extra_special_tokens")
    is_new = "backend" in settings or settings.get("tokenizer_class") == "TokenizersBackend" or isinstance(extra, list)
    if not is_new or "auto_map" in settings:
        return None
    named = {key: text for key, text in settings.items() if key.endswith("_token") and isinstance(text, str)}
    named |= (settings.get("model_specific_special_tokens") or {}) | (extra if isinstance(extra, dict) else {})
    if isinstance(extra, list):
        settings["additional_special_tokens"] = extra + (settings.get("additional_special_tokens") or [])
    for key in ("backend", "is_local", "local_files_only", "model_specific_special_tokens", "tokenizer_file"):
        settings.pop(key, None)
    splitter = json.loads((folder / "tokenizer.json").read_bytes()).get("pre_tokenizer") or {}
    return settings | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "extra_special_tokens": {key: text for key, text in named.items() if key not in _NAMED_TOKENS},
        "add_prefix_space": splitter.get("add_prefix_space", settings.get("add_prefix_space")),
    }


def _load(folder: Path, trust_remote_code: bool) -> Any:
    if (settings := _settings_of_version_5(folder)) is None:
        return transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in ("tokenizer.json", *_TEMPLATE_FILES) if (folder / name).exists()):
            (Path(scratch) / name).symlink_to((folder / name).resolve())
        (Path(scratch) / "tokenizer_config.json").write_text(json.dumps(settings))
        pretrained = transformers().PreTrainedTokenizerFast.from_pretrained(scratch)
    pretrained.name_or_path = str(folder)
    return pretrained


def load_pretrained(folder: Path, trust_remote_code: bool) -> Any:
    if not has_tokenizer(folder):
        raise BadInput(f"{folder} holds no tokenizer; set `tokenizer` to a folder or hf:// name that does")
    try:
        return _load(folder, trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise BadInput(f"the tokenizer in {folder} has code of its own; to run it, set trust_remote_code") from None
        raise BadInput(f"cannot load the tokenizer in {folder}: {error}") from None


def chosen_template(setting: str | None) -> str | None:
    """The text of `data.chat_template`, if that gives a template."""
    if setting is None or setting == "none":
        return None
    return setting if "{%" in setting or "{{" in setting else read_text(Path(setting))


class Tokenizer:
    def __init__(self, folder: Path, trust_remote_code: bool = False, chat_template: str | None = None) -> None:
        self.folder = folder
        self.pretrained = load_pretrained(folder, trust_remote_code)
        if chat_template:
            self.pretrained.chat_template = chosen_template(chat_template)
        self.vocabulary: dict[str, int] = self.pretrained.get_vocab()
        self.size: int = max(self.vocabulary.values()) + 1

    @property
    def text_size(self) -> int:
        """Without a last token that stands for an image. A text model's embedding may have no row for it."""
        return self.size - 1 if getattr(self.pretrained, "image_token_id", None) == self.size - 1 else self.size

    @property
    def has_template(self) -> bool:
        return bool(self.pretrained.chat_template)

    @functools.cached_property
    def end_token(self) -> int:
        if self.pretrained.eos_token_id is None:
            raise BadInput(f"the tokenizer in {self.folder} has no eos_token to end a document with; give it one")
        return int(self.pretrained.eos_token_id)

    @functools.cached_property
    def start_tokens(self) -> list[int]:
        """What the tokenizer puts before a text: its BOS, or nothing."""
        bos = self.pretrained.bos_token_id
        return [bos] if self.pretrained("a").input_ids[:1] == [bos] else []

    @functools.cached_property
    def has_dummy_prefix(self) -> bool:
        """Whether it puts a space before a text, as SentencePiece does."""
        return "".join(self.pretrained.tokenize("a")).startswith(("▁", "Ġ"))

    @functools.cached_property
    def unknown_token(self) -> tuple[int, str]:
        """The id and text of the token that stands for what the vocabulary lacks. The text is empty without one."""
        number = self.pretrained.unk_token_id
        return (-1, "") if number is None else (number, str(self.pretrained.unk_token))

    @functools.cached_property
    def special_texts(self) -> list[str]:
        return [token.content for token in self.pretrained.added_tokens_decoder.values() if token.content.strip()]

    @functools.cached_property
    def backend(self) -> Any:
        """The Rust tokenizer, which encodes a batch on all cores."""
        if not self.pretrained.is_fast:
            raise BadInput(f"the tokenizer in {self.folder} has no tokenizer.json; convert it, or give input_ids rows")
        backend = self.pretrained.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        return backend

    @functools.cached_property
    def numbering(self) -> str:
        """Equal for tokenizers that give every token the same id."""
        return digest(self.vocabulary)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that turn every row into the same ids."""
        rules = json.loads(self.backend.to_str()) if self.pretrained.is_fast else self.vocabulary
        return digest(rules, self.pretrained.special_tokens_map, self.pretrained.chat_template)

    def require_agreement(self, other: "Tokenizer", owner: str, remedy: str) -> None:
        """Refuse a model whose own tokenizer numbers tokens differently from this one.

        Either may have further tokens, and an added token may be renamed: an instruct model and its base differ so.
        """
        if self.vocabulary == other.vocabulary:
            return
        renamable = set(self.special_texts) | set(other.special_texts)
        theirs = {number: token for token, number in other.vocabulary.items()}
        for token, number in sorted(self.vocabulary.items(), key=lambda item: item[1]):
            if other.vocabulary.get(token, number) != number:
                difference = f"{token!r} is {number} in the first and {other.vocabulary[token]} in the second"
            elif theirs.get(number, token) != token and not {token, theirs[number]} <= renamable:
                difference = f"id {number} is {token!r} in the first and {theirs[number]!r} in the second"
            else:
                continue
            raise BadInput(
                f"the run's tokenizer ({self.folder}) and the {owner}'s ({other.folder}) disagree: {difference}; "
                f"{remedy}"
            )
