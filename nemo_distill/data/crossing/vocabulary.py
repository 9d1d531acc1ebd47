"""The bytes that a tokenizer's tokens stand for."""

import dataclasses
import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from nemo_distill.data.rows import Array
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.errors import BadInput

_SPACE = "▁"  # SentencePiece's
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")
_LOSSY = {
    **dict.fromkeys(("Lowercase", "StripAccents", "BertNormalizer"), "changes the case or the accents of a text"),
    **dict.fromkeys(("Whitespace", "WhitespaceSplit", "BertPreTokenizer"), "drops the spaces between words"),
}


def _steps(part: Any) -> Iterator[dict[str, Any]]:
    """Of a tokenizer's normaliser, pre-tokenizer or decoder, which may be sequences of them."""
    if isinstance(part, dict):
        yield part
    for inner in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from _steps(inner)


def _marks_spaces(step: dict[str, Any]) -> bool:
    return step.get("type") == "Metaspace" or _SPACE in (step.get("content"), step.get("String"))


def _problem(model: dict[str, Any], steps: list[dict[str, Any]]) -> str | None:
    if model["type"] not in ("BPE", "Unigram"):
        return f"is a {model['type']} tokenizer"
    if model.get("end_of_word_suffix") or model.get("continuing_subword_prefix"):
        return "marks the ends of words in place of their spaces"
    spared = {"WhitespaceSplit"} if any(map(_marks_spaces, steps)) else set()
    return next((_LOSSY[kind] for step in steps if (kind := step.get("type")) in _LOSSY.keys() - spared), None)


@functools.cache
def _byte_level_table() -> dict[int, int]:
    """Byte-level BPE writes a printable byte as itself, and the others in order from U+0100."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + number: byte for number, byte in enumerate(unprintable)}


def _spelling(name: str, is_byte_level: bool, is_added: bool) -> bytes:
    if is_byte_level and not is_added:
        plain = name.translate(_byte_level_table())
        return plain.encode("latin-1") if max(plain, default="") <= "\xff" else name.encode()
    if is_byte_level:
        return name.encode()
    return bytes.fromhex(found[1]) if (found := _ONE_BYTE.fullmatch(name)) else name.replace(_SPACE, " ").encode()


def _without_dummy_prefix(rules: dict[str, Any]) -> str:
    for step in list(_steps([rules["normalizer"], rules["pre_tokenizer"]])):
        if step.get("type") == "Prepend":
            step.clear()
            step.update(type="Sequence", normalizers=[])
        elif step.get("type") == "Metaspace":
            step.pop("add_prefix_space", None)
            step["prepend_scheme"] = "never"
        elif step.get("type") == "ByteLevel" and "add_prefix_space" in step:
            step["add_prefix_space"] = False
    return json.dumps(rules)


@dataclasses.dataclass(eq=False)
class Vocabulary:
    names: list[str | None]
    """By id. None where no token has that id."""
    spellings: list[bytes]
    ends: frozenset[int]
    special: frozenset[int]
    """With the `ends`. They stand for no text, and spell their names."""
    rules: str
    """As in `tokenizer.json`, but that no space is put before a text."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int, ends: Collection[int], owner: str) -> "Vocabulary":
        """Of the first `size` ids, which the model has rows for."""
        rules = json.loads(tokenizer.backend.to_str()) if tokenizer.pretrained.is_fast else None
        steps = list(_steps([rules["normalizer"], rules["pre_tokenizer"]])) if rules else []
        problem = _problem(rules["model"], steps) if rules else "has no tokenizer.json"
        if problem or not rules:
            raise BadInput(
                f"loss.logits.cross_tokenizer needs each token's bytes, and the {owner}'s tokenizer "
                f"({tokenizer.folder}) {problem}; use a model with byte-level BPE or SentencePiece"
            )
        is_byte_level = any(step.get("type") == "ByteLevel" for step in [*steps, *_steps(rules["decoder"])])
        added, by_id = tokenizer.pretrained.added_tokens_decoder, {n: name for name, n in tokenizer.vocabulary.items()}
        special = {number for number, token in added.items() if token.special} | set(ends)
        names = [by_id.get(number) for number in range(size)]
        spellings = [
            (name or "").encode() if number in special else _spelling(name or "", is_byte_level, number in added)
            for number, name in enumerate(names)
        ]
        return cls(names, spellings, frozenset(ends), frozenset(special), _without_dummy_prefix(rules))

    def __len__(self) -> int:
        return len(self.names)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def ordinary(self) -> dict[bytes, int]:
        """The id of each text that is a token."""
        return {text: number for number, text in enumerate(self.spellings) if text and number not in self.special}

    @functools.cached_property
    def text_lengths(self) -> Array:
        """The bytes of text in each token."""
        return np.array([len(text) * (number not in self.special) for number, text in enumerate(self.spellings)])

    @functools.cached_property
    def _backend(self) -> Any:
        import tokenizers

        return tokenizers.Tokenizer.from_str(self.rules)

    def spelt(self, ids: Iterable[int]) -> list[bytes]:
        return [self.spellings[number] if number < len(self) else b"" for number in ids]

    def encode(self, text: bytes, special: bool = False) -> list[int]:
        """Tokens that spell just this, and `special` ones if allowed. It may hold bytes that are no character."""
        ids: list[int] = []
        self._backend.encode_special_tokens = not special
        for number, part in enumerate(re.split("([\udc80-\udcff])", text.decode(errors="surrogateescape"))):
            if number % 2 and (byte := part.encode(errors="surrogateescape")) in self.ordinary:
                ids.append(self.ordinary[byte])
            elif part:
                ids += self._backend.encode("\ufffd" if number % 2 else part, add_special_tokens=False).ids
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))
