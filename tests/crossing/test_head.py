"""The head across tokenizers, on random layers and real bucket tables: alone, and on three ranks."""

import datetime
import functools
import os
import random
import socket
import types

import pytest
import torch
import torch.distributed as dist

from nemo_distill.data.crossing.buckets import Buckets
from nemo_distill.losses import LogitAdjustment, distillation_loss
from nemo_distill.losses.buckets import BucketShard
from nemo_distill.losses.cross_tokenizer import cross_tokenizer_loss, teacher_cross_entropy
from nemo_distill.losses.head import Layer
from tests.crossing import tokenizers
from tests.crossing.definition import Definition, Target

KINDS = ("bytes", "other_bytes", "pieces", "other_pieces", "letters")
RANKS, ROWS, TOKENS = 3, 192, 11  # The last rank holds nothing but padding of the student's.
SEEDS = range(12)


@functools.cache
def _tables(kinds):
    definition = Definition(*map(tokenizers.tokenizer, kinds))
    return definition, [torch.from_numpy(table) for table in Buckets.of(*map(tokenizers.vocabulary, kinds)).tables]


def drawn(seed, spread=1.0):
    """Any pairing and settings. Targets mostly follow a token that masks something, and pair if they can."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    definition, tables = _tables((draw.choice(KINDS), draw.choice(KINDS)))
    sizes = (TOKENS, 8), (RANKS * ROWS, 8), (TOKENS, 6), (len(tables[1]) + 5, 6), (len(tables[1]) + 5,)
    *layers, bias = (torch.randn(size, generator=generator) * (spread if size[0] == TOKENS else 1) for size in sizes)
    labels = [draw.randrange(len(tables[0])) for _ in range(TOKENS)]
    given = {
        "labels": labels,
        "previous": [draw.choice([-1, *tables[3].nonzero()[:, 0].tolist()]) for _ in labels],
        "paired": [bool(tables[0][label] in tables[1]) and draw.random() < 0.8 for label in labels],
        "token_weights": [draw.random() for _ in labels],
    }
    loss = {"logits": {"weight": draw.random(), "temperature": draw.choice((1.0, 0.5, 2.0))}}
    loss["lm"] = {"weight": draw.choice((0, 3)), "dft": draw.random() < 0.5}
    adjustment = LogitAdjustment(bias, 0.5, 3.0) if seed % 3 == 2 else LogitAdjustment()
    return types.SimpleNamespace(**locals())


def ours(case, group=None, dtype=torch.float32, device="cpu", **options):
    rows = slice(group.rank() * ROWS, (group.rank() + 1) * ROWS) if group else slice(None)
    hidden, weight, teacher, teacher_weight = (layer.to(device, dtype, copy=True) for layer in case.layers)
    hidden, weight = hidden.requires_grad_(), weight[rows].clone().requires_grad_()
    buckets, (logits, lm), bias = BucketShard(case.tables, len(weight), group, device), case.loss.values(), case.bias
    adjustment = case.adjustment.soft_cap and LogitAdjustment(buckets.teacher_rows(bias.to(device)), 0.5, 3.0)
    given = {name: torch.tensor(values, device=device) for name, values in case.given.items()}
    settings = {"temperature": logits["temperature"], "logits_weight": logits["weight"], "lm_weight": lm["weight"]}
    layer = Layer(teacher, buckets.teacher_rows(teacher_weight), adjustment)
    options = {"chunk_size": 4, "dft": lm["dft"], "teacher_adjustment": adjustment} | options
    total = cross_tokenizer_loss(hidden, weight, *layer[:2], buckets, **given | settings | options).total
    total.backward()
    entropy = teacher_cross_entropy(layer, buckets, given["labels"] % len(case.tables[1]))
    return [value.detach().double().cpu() for value in (total, hidden.grad, weight.grad, entropy)]


def wanted(case, dtype=torch.float32):
    hidden, weight, teacher, teacher_weight = (layer.to(dtype).double().requires_grad_() for layer in case.layers)
    theirs, given = (teacher @ teacher_weight.T).detach(), case.given
    theirs = 3 * ((theirs + case.bias) / 6).tanh() if case.adjustment.soft_cap else theirs
    columns = zip(given["labels"], hidden @ weight.T, given["previous"], theirs, given["paired"], strict=True)
    targets = [Target(y, z, None if before < 0 else before, t if pairs else None) for y, z, before, t, pairs in columns]
    total = case.definition.losses(targets, case.loss) @ torch.tensor(given["token_weights"]).double()
    labels, words = torch.tensor(given["labels"]), len(case.tables[1])
    entropy = torch.nn.functional.cross_entropy(theirs[:, :words], labels % words, reduction="none")
    return [total.detach(), *torch.autograd.grad(total, [hidden, weight]), entropy]


def assert_close(found, expected, tolerance=1e-5):
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= tolerance * other.norm()


@pytest.mark.parametrize("seed", SEEDS)
def test_loss_and_gradients_equal_the_definition(accelerator, seed):
    assert_close(ours(drawn(seed), device={"gpu": "cuda"}.get(accelerator, "cpu")), wanted(drawn(seed)))


def test_buckets_hundreds_of_nats_below_the_likeliest_keep_their_gradient():
    assert_close(ours(drawn(0, spread=40.0)), wanted(drawn(0, spread=40.0)), 1e-4)


def test_bf16_logits_stay_near(monkeypatch):
    monkeypatch.setattr("nemo_distill.losses.products.cpu_multiplies", lambda dtype: True)
    assert_close(ours(drawn(1), dtype=torch.bfloat16), wanted(drawn(1), torch.bfloat16), 0.03)


def test_in_bf16_a_student_near_its_teacher_gets_the_ordinary_heads_small_gradients(monkeypatch):
    monkeypatch.setattr("nemo_distill.losses.products.cpu_multiplies", lambda dtype: True)
    tables, generator = _tables(("letters", "letters"))[1], torch.Generator().manual_seed(0)
    hidden, weight, noise = (torch.randn(rows, 8, generator=generator).bfloat16() for rows in (64, 259, 64))
    labels, teacher, found = (hidden @ weight.T).argmax(1), (hidden + 0.02 * noise, weight), []
    given = {"labels": labels, "previous": labels, "paired": labels >= 0}
    across = functools.partial(cross_tokenizer_loss, buckets=BucketShard(tables, 259), **given)
    for loss in (across, distillation_loss):
        loss(hidden, leaf := weight.clone().requires_grad_(), *teacher).total.backward()
        found.append(leaf.grad.double())
    assert_close(found[:1], found[1:], 1e-3)


def _rank(rank, folder, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    store, patience = dist.FileStore(str(folder / "store"), RANKS), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=patience)
    torch.save([ours(case, dist.group.WORLD) for case in cases], folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_buckets_that_span_the_ranks_shards_give_the_same(tmp_path):
    names = ("layers", "tables", "loss", "bias", "adjustment", "given")
    cases = [types.SimpleNamespace(**{name: getattr(drawn(seed), name) for name in names}) for seed in SEEDS]
    torch.multiprocessing.spawn(_rank, (tmp_path, cases), nprocs=RANKS)
    for seed, *parts in zip(SEEDS, *(torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS)), strict=True):
        for total, hidden, _, entropy in parts:
            assert_close([total, hidden, torch.cat([part[2] for part in parts]), entropy], wanted(drawn(seed)))
