"""Draws the next token from a vocabulary that is sharded over tensor ranks. No rank sees another's logits.

A draw is a race (the Gumbel-max trick): first between blocks of ids, then within the block that won. Its noise is a
hash of the row's key, the position and the id. So it is the same in every layout and batch, and rounding changes it
only at a near tie, whereas it would move every boundary of a cumulative distribution.
Shapes: n rows, v columns of this rank's logits, b blocks of them.
"""

import dataclasses

import torch
from torch import Tensor

from nemo_distill.losses.shards import Shard

BLOCK = 64  # ids; every rank's part of the vocabulary is a multiple of it
_DIGIT = 10  # bits; three digits hold the bits of an fp32 number from 0 to 1
_UNIT = 2.0**40  # Probabilities are summed as integers, whose sum does not depend on the order.


def _scrambled(values: Tensor) -> Tensor:
    """SplitMix64's finaliser, on signed integers."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1 << 64 | 1)):
        values = (values ^ ((values >> shift) & ((1 << 64 - shift) - 1))) * (factor - (1 << 64))
    return values


def _waits(streams_n: Tensor, numbers: Tensor) -> Tensor:
    """[n, numbers] of exponential noise, all above 0."""
    bits = _scrambled(streams_n[:, None] + numbers * (0x9E3779B97F4A7C15 - (1 << 64))) & ((1 << 52) - 1)
    return -((bits.double() + 0.5) / 2.0**52).log()


def _in_nucleus(chances_nv: Tensor, top_p: float, shard: Shard) -> Tensor:
    """Whether the likelier tokens together have less than `top_p`. Tokens of equal probability stay together.

    The least probability that stays is found digit by digit (a radix select), so ranks exchange only histograms.
    """
    bits_nv, mass_nv = chances_nv.view(torch.int32).long(), (chances_nv * _UNIT).long()
    needed_n1 = (shard.summed(mass_nv.sum(1, keepdim=True)).double() * top_p).ceil().long()
    least_n1 = torch.zeros_like(needed_n1)
    for shift in (2 * _DIGIT, _DIGIT, 0):
        digits_nv = (bits_nv >> shift) & ((1 << _DIGIT) - 1)
        histogram = shard.summed(mass_nv.new_zeros(len(mass_nv), 1 << _DIGIT).scatter_add_(1, digits_nv, mass_nv))
        above = histogram.sum(1, keepdim=True) - histogram.cumsum(1)
        digit_n1 = (above >= needed_n1).sum(1, keepdim=True).clamp(max=(1 << _DIGIT) - 1)
        needed_n1, least_n1 = needed_n1 - above.gather(1, digit_n1), least_n1 + (digit_n1 << shift)
        mass_nv = mass_nv * (digits_nv == digit_n1)
    return bits_nv >= least_n1


@dataclasses.dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0
    top_p: float = 1.0

    def __call__(self, logits_nv: Tensor, shard: Shard, keys_n: Tensor, positions_n: Tensor) -> Tensor:
        """[n] ids, the same on all of the shard's ranks. Collective."""
        if not self.temperature:
            return shard.top(logits_nv, 1)[1][:, 0]
        logits_nv = logits_nv.float()
        most_n1 = shard.gathered(logits_nv.amax(1, keepdim=True)).amax(0)
        # A model that has diverged still draws valid ids, and the step then names its loss.
        chances_nv = (logits_nv - most_n1).div_(max(self.temperature, 1e-30)).exp_().nan_to_num_(0.0)
        if self.top_p < 1:
            chances_nv *= _in_nucleus(chances_nv, self.top_p, shard)
        blocks = chances_nv.unflatten(1, (-1, BLOCK))
        streams_n, first = _scrambled(_scrambled(keys_n) + positions_n), shard.start // BLOCK
        numbers = torch.arange(first, first + blocks.shape[1], device=blocks.device)
        speed_n, block_n = (blocks.sum(2) / _waits(streams_n, BLOCK + numbers)).max(1)
        inside = blocks.gather(1, block_n[:, None, None].expand(-1, 1, BLOCK))[:, 0]
        place_n = (inside / _waits(streams_n, torch.arange(BLOCK, device=blocks.device))).argmax(1)
        entrants = shard.gathered(torch.stack([speed_n, ((first + block_n) * BLOCK + place_n).double()]))
        return entrants[:, 1].gather(0, entrants[:, 0].argmax(0, keepdim=True))[0].long()
