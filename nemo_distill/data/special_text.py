"""A row's own text that spells a special token, such as `</s>`: found, and if asked kept text.

To keep it text, a second tokenizer takes special tokens for text, and knows each by an alias of the same length. The
row's text is given to the template with aliases; swapping the two in the result leaves them on the template's tokens.
"""

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from nemo_distill.data.rows import Array
from nemo_distill.data.tokenizer import Tokenizer, any_of
from nemo_distill.data.turns import THINK, THOUGHT

_PRIVATE_USE = 0x100000


class SpecialText:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.pretrained.added_tokens_decoder.items()
        self._tokens = {number: token for number, token in added if token.special and token.content.strip()}
        texts = [token.content for token in self._tokens.values()]
        self._aliases = {text: chr(_PRIVATE_USE + index) + text[1:] for index, text in enumerate(texts)}
        self._spelt = re.compile(any_of(set(texts) - {THINK, THOUGHT}))  # A row means these as the tokens.

    def found_in(self, texts: Iterable[str]) -> set[str]:
        return {found for text in texts for found in self._spelt.findall(text)}

    def hidden(self, value: Any) -> Any:
        """A nested value with aliases in its texts."""
        if isinstance(value, str):
            return self._spelt.sub(lambda match: self._aliases[match[0]], value)
        if isinstance(value, dict):
            return {self.hidden(key): self.hidden(item) for key, item in value.items()}
        return [self.hidden(item) for item in value] if isinstance(value, list) else value

    @functools.cached_property
    def _swaps(self) -> tuple[re.Pattern[str], dict[str, str]]:
        swaps = self._aliases | {alias: text for text, alias in self._aliases.items()}
        return re.compile(any_of(swaps)), swaps

    def swapped(self, text: str) -> str:
        pattern, swaps = self._swaps
        return pattern.sub(lambda match: swaps[match[0]], text)

    @functools.cached_property
    def _literal(self) -> tuple[Any, Array]:
        """The second tokenizer, and the run's id for each of its own."""
        import tokenizers

        backend = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
        backend.encode_special_tokens = True
        for token in self._tokens.values():
            habits = {name: getattr(token, name) for name in ("lstrip", "rstrip", "single_word", "normalized")}
            backend.add_tokens([tokenizers.AddedToken(self._aliases[token.content], **habits)])
        ids = np.arange(self._tokenizer.size + len(self._tokens))
        for number, token in self._tokens.items():
            ids[backend.token_to_id(self._aliases[token.content])] = number
        return backend, ids

    def encode(self, text: str, add_special_tokens: bool = False) -> tuple[list[int], Any]:
        """The ids of a text in which only aliases are special tokens, and its encoding."""
        backend, ids = self._literal
        encoding = backend.encode(text, add_special_tokens=add_special_tokens)
        return ids[encoding.ids].tolist(), encoding
