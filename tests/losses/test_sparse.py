"""The fused head against sparse targets, and how a teacher's logits become such targets."""

import pytest
import torch

from nemo_distill.cache import entries
from nemo_distill.losses import SparseTargets, head
from nemo_distill.losses.teacher import teacher_targets
from tests.losses import reference
from tests.losses.cases import (
    assert_same,
    check,
    expected,
    labelled,
    layers,
    ours,
    teacher_logits,
    with_targets,
    without_teacher,
)
from tests.losses.reference import DIVERGENCES

KINDS = [(kind, name) for kind in ("bucket", "renormalized") for name in DIVERGENCES]
KINDS += [("sample", "forward_kl"), ("cross_entropy", "forward_kl")]
OPTIONS = [{}, {"lm_weight": 0.5, "metrics": True}, {"lm_weight": 2.0, "dft": True, "temperature": 1.7, "beta": 0.3}]


@pytest.mark.parametrize(("kind", "divergence"), KINDS)
@pytest.mark.parametrize("options", OPTIONS)
def test_given_targets(kind, divergence, options, device):
    case = labelled(layers(), 90) if options else layers()
    options = options | {"divergence": divergence, "vocab_size": 90, "chunk_size": 5}
    check(with_targets(case, kind, size=90) | options, device)


@pytest.mark.parametrize("kind", ["bucket", "renormalized", "sample", "cross_entropy"])
def test_given_targets_in_bf16(kind, device, bf16_products):
    check(with_targets(labelled(layers(dtype=torch.bfloat16)), kind) | {"lm_weight": 0.5, "chunk_size": 5}, device)


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize(("k", "renormalize"), [(1, False), (6, False), (6, True), (100, False)])
def test_top_k_of_a_live_teacher(divergence, k, renormalize, device):
    check(labelled(layers()) | OPTIONS[2] | {"divergence": divergence, "top_k": k, "renormalize": renormalize}, device)


def test_repeated_ids_add_up_and_a_token_may_have_none(device):
    ids = torch.tensor([[5, 0, 5, 0, 5], [-1] * 5, [7, -1, 100, 7, 3]], dtype=torch.int32)
    case = without_teacher(labelled(layers(3))) | {"lm_weight": 1.0}
    check(case | {"targets": SparseTargets(ids, -torch.arange(1.0, 16).view(3, 5) / 4)}, device)


def test_a_bucket_of_little_mass_keeps_its_digits(device):
    """Reverse KL needs the logarithm of the teacher's bucket, which 1 - Σ p would make that of 0."""
    case = layers(spread=20.0)
    assert reference.top_k(teacher_logits(case), 10)[2].median() < -20
    check(case | {"top_k": 10, "divergence": "reverse_kl"}, device)


def _targets(case, device="cpu", **options):
    tensors = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    tensors.setdefault("vocab_size", len(case["teacher_weight"]))
    found = teacher_targets(case["teacher_hidden"].to(device), case["teacher_weight"].to(device), **tensors)
    return {name: value.cpu() for name, value in found.items()}


def test_teacher_targets_are_the_top_k(device, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_BYTES", {"cpu": 1, "gpu": 1})
    case = labelled(layers(300), 90)
    found = _targets(case, device, k=5, vocab_size=90, temperature=2.0, labels=case["labels"])
    logits = teacher_logits(case)[:, :90]
    wanted = dict(zip(("indices", "logprobs", "rest"), reference.top_k(logits / 2, 5), strict=True))
    wanted["teacher_ce"] = torch.nn.functional.cross_entropy(logits, case["labels"], reduction="none")
    assert_same(found, wanted | {"indices": wanted["indices"].double()})
    assert _targets(layers(0), device, k=5) == {}


def _cached(case, kind, size, **options):
    """The case with targets that have been through the cache's format."""
    found = {name: value.numpy() for name, value in _targets(case, vocab_size=size, **options).items()}
    read = entries.decode(entries.encode(found["indices"], found["logprobs"], found["rest"], 262_144), 262_144)
    targets = SparseTargets(kind=kind, **{name: torch.from_numpy(value) for name, value in read.items()})
    return without_teacher(case) | {"targets": targets}


@pytest.mark.parametrize(("kind", "divergence"), [*KINDS[:5], ("sample", "forward_kl")])
@pytest.mark.parametrize("k", [90, 120])
def test_a_cache_of_the_whole_vocabulary_is_the_live_teacher(kind, divergence, k):
    case = layers() | {"divergence": divergence, "temperature": 1.5, "vocab_size": 90}
    uniform = torch.linspace(0, 0.99, 13) if kind == "sample" else None
    cached = _cached(case, kind, 90, k=k, temperature=1.5, uniform=uniform)
    assert cached["targets"].indices.shape == (13, k)
    assert_same(ours(cached), expected(case), tolerance=1e-3)


@pytest.mark.parametrize("spread", [0.1, 2.0, 30.0])
@pytest.mark.parametrize("k", [1, 2, 14])
def test_draws_are_distinct_and_their_mean_is_the_teacher(k, spread, device):
    draws, case = 2000, layers(1, spread=spread)
    wanted = (teacher_logits(case)[0, :90] / 1.5).softmax(0)
    case["teacher_hidden"] = case["teacher_hidden"].expand(draws, -1)
    found = _targets(case, device, k=k, vocab_size=90, temperature=1.5, uniform=torch.arange(draws) / draws)
    ids, weights = found["indices"], found["logprobs"].double().exp()
    assert torch.zeros(draws, 91).scatter_add(1, ids + 1, torch.ones(ids.shape))[:, 1:].max() == 1
    torch.testing.assert_close(weights.sum(1), torch.ones(draws).double(), rtol=0, atol=1e-5)
    mean = torch.zeros(91).double().index_add(0, ids.flatten() + 1, weights.flatten())[1:] / draws
    torch.testing.assert_close(mean, wanted, rtol=1e-5, atol=2 / draws / k)


def test_the_mean_gradient_of_samples_approaches_the_dense_one_and_that_of_top_k_does_not():
    case, generator = layers(4), torch.Generator().manual_seed(0)
    dense = expected(case)["student_weight"]

    def error(kind, repeats):
        many = case | {name: case[name].repeat(repeats, 1) for name in ("student_hidden", "teacher_hidden")}
        uniform = torch.rand(4 * repeats, generator=generator) if kind == "sample" else None
        mean = ours(_cached(many, kind, 101, k=4, uniform=uniform))["student_weight"] / repeats
        return float((mean - dense).norm() / dense.norm())

    few, many, biased = error("sample", 10), error("sample", 4000), error("bucket", 4000)
    assert many < few / 8 and many < 0.01
    assert biased > 10 * many and biased == pytest.approx(error("bucket", 10), rel=1e-3)
