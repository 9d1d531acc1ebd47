"""The tokens with which answers and documents end, at which a model that learnt them should stop."""

import functools
from collections.abc import Collection

import numpy as np

from nemo_distill.data.chat import usable_template
from nemo_distill.data.rows import NO_TARGET, Array
from nemo_distill.data.tokenizer import Tokenizer
from nemo_distill.data.turns import THINK, THOUGHT
from nemo_distill.recipe.data import Data

_LEAST_SHARE = 0.1
_MOST_SPACE = 2  # tokens of white space that other trainers' masks take in after the end token


class Endings:
    def __init__(self, tokenizer: Tokenizer, data: Data) -> None:
        pretrained = tokenizer.pretrained
        tokens, template = pretrained.added_tokens_decoder, usable_template(tokenizer, data)
        self.added = {number for number, token in tokens.items() if token.content.strip()}
        ends = template.end_tokens if template else []
        others = template.inner_tokens | template.opening_tokens if template else {THINK, THOUGHT}
        others |= {pretrained.bos_token}
        self._of_turns = sorted(number for number in self.added if tokens[number].content in ends)
        special = {number for number in self.added if tokens[number].special}
        self._ends = {number for number in special if tokens[number].content not in others}
        if "unk" in str(pretrained.unk_token).lower():  # Some tokenizers name their end of text as unknown too.
            self._ends.discard(pretrained.unk_token_id)
        self._known = {*self._of_turns, pretrained.eos_token_id} - {None}
        self._ends |= self._known
        self._is_space = functools.cache(lambda token: pretrained.decode([token]).isspace())

    def of(self, labels: Array) -> list[int]:
        """The end token of each stretch of targets that has one, and those of turns within a stretch."""
        is_target = labels != NO_TARGET
        lasts = (is_target[:-1] > is_target[1:]).nonzero()[0].tolist()
        lasts += [len(labels) - 1] if len(labels) and is_target[-1] else []
        found = (self._ending(labels[max(last - _MOST_SPACE, 0) : last + 1].tolist()) for last in lasts)
        ends = [token for token in found if token is not None]
        return ends + [token for token in self._of_turns if token not in ends and token in labels]

    def without_last(self, labels: Array) -> Array:
        """The labels of a row whose last answer was cut short: the end token that it was given is no target."""
        for place in np.flatnonzero(labels != NO_TARGET)[: -_MOST_SPACE - 2 : -1]:
            if labels[place] in self._ends:
                return np.where(np.arange(len(labels)) < place, labels, NO_TARGET)
            if not self._is_space(int(labels[place])):
                break
        return labels

    def is_taught(self, token: int, share: float) -> bool:
        """Whether a token that ends this `share` of rows is an end: ids may be cut after any special token."""
        return token in self._known or share >= _LEAST_SHARE

    def _ending(self, tokens: list[int]) -> int | None:
        for token in reversed(tokens):
            if token in self._ends:
                return token
            if token == NO_TARGET or not self._is_space(token):
                break
        return None


def up_to_end(tokens: list[int], ends: Collection[int]) -> list[int]:
    """With its first end token, if it has one."""
    return tokens[: next((place + 1 for place, token in enumerate(tokens) if token in ends), None)]
