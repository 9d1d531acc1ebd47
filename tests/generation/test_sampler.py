"""Draws follow the model's distribution, and depend on their key and position alone."""

import pytest
import torch
from scipy import stats
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from nemo_distill.generation.sampler import Sampler
from nemo_distill.losses.shards import Shard

VOCABULARY, ROWS = 150, 192


def draw(logits, sampler, keys, positions):
    shard = Shard.of(ROWS, VOCABULARY, None)
    padded = torch.nn.functional.pad(logits, (0, ROWS - VOCABULARY), value=-torch.inf)
    return sampler(padded.expand(len(keys), -1).clone(), shard, keys, positions)


def chances(logits, temperature, top_p):
    warped = TemperatureLogitsWarper(temperature)(None, logits.double())
    return TopPLogitsWarper(top_p)(None, warped).softmax(1)[0]


def assert_follow(tokens, wanted):
    counts, expected = torch.bincount(torch.as_tensor(tokens), minlength=len(wanted)).double(), wanted * len(tokens)
    assert not counts[wanted == 0].any()
    common = expected >= 5
    found, due = (torch.cat([side[common], side[~common].sum()[None]]) for side in (counts, expected))
    assert stats.chisquare(found[due > 0], due[due > 0]).pvalue > 1e-3


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.0, 0.8), (1.7, 0.5)])
@pytest.mark.parametrize("varied", ["keys", "positions"])
def test_draws_follow_the_distribution(temperature, top_p, varied):
    logits = 1.5 * torch.randn(1, VOCABULARY, generator=torch.Generator().manual_seed(0))
    numbers = torch.arange(8000)
    keys, positions = (numbers, numbers * 0) if varied == "keys" else (numbers * 0 + 7, numbers)
    assert_follow(draw(logits, Sampler(temperature, top_p), keys, positions), chances(logits, temperature, top_p))


@pytest.mark.parametrize("seed", range(20))
def test_the_nucleus_is_that_of_transformers(seed):
    """A high temperature and a flat nucleus would hide its edge, so each token of it must be drawn, and no other."""
    generator = torch.Generator().manual_seed(seed)
    logits, top_p = (
        torch.randn(1, VOCABULARY, generator=generator),
        0.01 + 0.5 * torch.rand((), generator=generator).item(),
    )
    drawn = draw(logits, Sampler(1.0, top_p), numbers := torch.arange(1500), numbers)
    assert set(drawn.tolist()) == set(chances(logits, 1.0, top_p).nonzero()[:, 0].tolist())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1.0, 0.9)])
def test_a_diverged_model_still_draws_ids(value, sampler):
    drawn = draw(torch.full((1, VOCABULARY), value), sampler, numbers := torch.arange(4), numbers)
    assert ((drawn >= 0) & (drawn < VOCABULARY)).all()
