"""The order of the data, as a function of the position: nothing is replayed on a resume."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from nemo_distill.data.rows import Array


def scrambled(values: Array, key: int) -> Array:
    """A 64-bit hash of each value (SplitMix64's finaliser), the same on every platform and numpy."""
    mixed = values.astype(np.uint64) + np.uint64((key + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))


def shuffled(places: Array, size: int, key: int) -> Array:
    """What stands at `places` in a permutation of range(size), without the permutation being held.

    A Feistel network permutes the next power of four; what lands outside the range goes through it again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    result = places.astype(np.uint64)
    outside = np.ones(len(result), bool)
    while outside.any():
        left, right = result[outside] >> half, result[outside] & mask
        for turn in range(6):
            left, right = right, left ^ (scrambled(right, key * 6 + turn) & mask)
        result[outside] = (left << half) | right
        outside = result >= size
    return result.astype(np.int64)


class Blend:
    """Interleaves sources so that every stretch of the order holds each one's share, as nearly as can be."""

    def __init__(self, sizes: Sequence[int], shares: Sequence[Fraction], seed: int) -> None:
        self._sizes, self._seed = sizes, seed
        # Each source takes its part of the positions that the sources before it left.
        self._parts = [share / sum(shares[index:]) for index, share in enumerate(shares)]

    def _source_at(self, position: int) -> tuple[int, int]:
        """The source, and how many of its sequences came before."""
        for source, part in enumerate(self._parts):
            taken = position * part.numerator // part.denominator
            if (position + 1) * part.numerator // part.denominator > taken:
                return source, taken
            position -= taken
        raise AssertionError("the last source takes all that is left")

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        """(source, sequence) for each position. Each pass over a source is a new permutation of it."""
        sources, turns = np.array([self._source_at(at) for at in range(start, end)], np.int64).reshape(-1, 2).T
        passes, places = np.divmod(turns, np.array(self._sizes)[sources])
        for source, number in set(zip(sources.tolist(), passes.tolist(), strict=True)):
            chosen = (sources == source) & (passes == number)
            key = (number * len(self._sizes) + source) * 2**32 + self._seed
            places[chosen] = shuffled(places[chosen], self._sizes[source], key)
        return list(zip(sources.tolist(), places.tolist(), strict=True))
