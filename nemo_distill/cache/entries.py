"""A token's sparse target as k words of four bytes.

A word holds an id in its high bits and a code in the rest: 14 bits up to 262,144 ids, more for a smaller vocabulary.
Entries are sorted by falling probability. The k entries and the bucket sum to 1, so k numbers say all: each entry's
code is its log-ratio to the first entry, and the first entry's code is the bucket's. Codes are evenly spaced in the
square root of the log-ratio, which is finest where the mass is. The highest code means a probability of 0.

Up to 262,144 ids, a log-probability comes back within 0.01, and a token's distribution within 0.001 in total variation.
Both halve with each halving of the vocabulary, down to fp32's own precision, and double with each doubling.
"""

import numpy as np

from nemo_distill.data.rows import Array
from nemo_distill.errors import RunFailed

MAX_VOCABULARY = 1 << 20
_SMALLEST = 8.0  # √64: an entry below exp(-64) of the first is stored as that much
_LARGEST_BUCKET = -4.0  # the bucket is at most a vocabulary, exp(16), times the first entry


def _code_bits(vocab_size: int) -> int:
    if vocab_size > MAX_VOCABULARY:
        raise ValueError(f"a cache holds vocabularies of up to {MAX_VOCABULARY} ids, not {vocab_size}")
    return 32 - max(vocab_size - 1, 255).bit_length()


def _scale(k: int, vocab_size: int) -> tuple[Array, Array, int]:
    """For each slot, the value of code 0 and the distance between codes; and the code of probability 0."""
    none = (1 << _code_bits(vocab_size)) - 1
    lowest = np.where(np.arange(k) == 0, _LARGEST_BUCKET, 0.0)
    return lowest, (_SMALLEST - lowest) / (none - 1), none


def encode(indices: Array, logprobs: Array, rest: Array, vocab_size: int) -> Array:
    """[N, k] words from ids and log-probabilities [N, k], where an id of -1 is unused, and the bucket's [N]."""
    logprobs = np.where(indices >= 0, logprobs, -np.inf).astype(np.float64)
    order = np.argsort(-logprobs, axis=1, kind="stable")
    indices, logprobs = np.take_along_axis(indices, order, 1), np.take_along_axis(logprobs, order, 1)
    if not (np.isfinite(logprobs[:, 0]).all() and (logprobs < np.inf).all() and (rest < np.inf).all()):
        raise RunFailed("The teacher's logits hold NaN or infinity, which cannot be cached; check its weights.")
    if indices.max(initial=0) >= vocab_size:
        raise ValueError(f"id {indices.max()} is beyond a vocabulary of {vocab_size}")
    drop = logprobs[:, :1] - np.concatenate([rest[:, None], logprobs[:, 1:]], 1)
    lowest, step, none = _scale(indices.shape[1], vocab_size)
    codes = np.clip(np.rint((np.sign(drop) * np.sqrt(np.abs(drop)) - lowest) / step), 0, none - 1)
    codes = np.where(drop > 1e3, none, codes).astype(np.uint32)
    words: Array = (np.maximum(indices, 0).astype(np.uint32) << np.uint32(_code_bits(vocab_size))) | codes
    return words


def decode(words: Array, vocab_size: int) -> dict[str, Array]:
    """`indices`, `logprobs` and `rest`, as `encode` took them, but by falling probability."""
    lowest, step, none = _scale(words.shape[1], vocab_size)
    codes = words & np.uint32(none)
    root = codes * step + lowest
    ratios = np.where(codes == none, -np.inf, -root * np.abs(root))
    first = -np.log1p(np.exp(ratios).sum(1, keepdims=True))
    rest, logs = (first + ratios[:, :1])[:, 0], np.concatenate([first, first + ratios[:, 1:]], 1)
    indices = np.where(np.isfinite(logs), (words >> np.uint32(_code_bits(vocab_size))).astype(np.int64), -1)
    return {"indices": indices, "logprobs": logs.astype(np.float32), "rest": rest.astype(np.float32)}
