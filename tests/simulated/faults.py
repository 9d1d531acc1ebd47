"""Faults to plant in a rank, each of a kind that CPU ranks cannot show."""

import torch

from nemo_distill.generation.sampler import Sampler
from nemo_distill.models import distiller
from nemo_distill.objectives import Objective
from nemo_distill.portable import attention, layers
from nemo_distill.training import train


def _before(owner, name, spoil):
    function = getattr(owner, name)

    def spoilt(*arguments, **options):
        spoil(*arguments, **options)
        return function(*arguments, **options)

    setattr(owner, name, spoilt)


def _in_the_loss(spoil):
    _before(Objective, "loss", lambda _self, batch, *_: spoil(batch.per_target["weights"]))


def tensor_left_on_the_host():
    _in_the_loss(lambda weights: weights * torch.ones(len(weights)))


def collective_on_the_host():
    _in_the_loss(lambda _: torch.distributed.all_reduce(torch.zeros(())))


def value_read_in_a_micro_batch():
    _in_the_loss(lambda weights: weights.sum().item())


def blocking_copy_in_a_micro_batch():
    _in_the_loss(lambda weights: torch.tensor([1.0, 2.0], device=weights.device))


def mask_selects_in_a_micro_batch():
    _before(distiller, "run_trunk", lambda _gpt, tokens, *_: tokens[tokens > 0])


def value_read_for_a_token():
    _before(Sampler, "__call__", lambda _self, logits, *_: logits.sum().item())


def three_more_syncs_in_a_step():
    _before(train.TrainLoop, "on_train_batch_end", lambda *_: [torch.cuda.synchronize() for _ in range(3)])


def recomputation_by_keyword():
    layers.recomputed = lambda function, *arguments, **options: layers.checkpoint(
        function, *arguments, use_reentrant=False, **options
    )


def mask_not_aligned():
    attend = attention.DocumentAttention._attend

    def with_a_slice(self, query, key, value, mask):
        shifted = mask if mask is None else torch.nn.functional.pad(mask, (1, 0))[:, 1:]
        return attend(self, query, key, value, shifted)

    attention.DocumentAttention._attend = with_a_slice
