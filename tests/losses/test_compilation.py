"""The compiled passes: the same answers, from one compilation, or from none where there is no compiler."""

import logging

import pytest
import torch
from torch._dynamo.utils import counters

from nemo_distill.losses import compilation, passes, products
from nemo_distill.portable import fused
from nemo_distill.portable.rope import rope_table
from tests.losses.cases import check, labelled, layers, with_targets
from tests.losses.reference import DIVERGENCES

ROWS = 1031  # A prime, so that every vectorised loop has a tail.


@pytest.fixture(autouse=True)
def compiler(monkeypatch):
    monkeypatch.setattr(compilation, "_COMPILER", compilation.Compiler())
    monkeypatch.setattr(products, "cpu_multiplies", lambda dtype: True)


def _case(name, tokens, temperature):
    if name in DIVERGENCES[1:]:
        return layers(tokens, ROWS) | {"divergence": name, "beta": temperature / 4, "skew": temperature / 4}
    case = labelled(layers(tokens, ROWS, dtype=torch.bfloat16), ROWS - 4) | {"vocab_size": ROWS - 4}
    case |= {"temperature": temperature, "lm_weight": temperature / 2}
    return case if name == "forward_kl" else with_targets(case, name, size=ROWS - 4)


@pytest.mark.parametrize("name", [*DIVERGENCES, "bucket"])
def test_equals_the_reference_and_compiles_once(name, device, caplog):
    before = counters["stats"]["unique_graphs"]
    check(_case(name, 3, 1.5) | {"compile": True}, device)
    compiled = counters["stats"]["unique_graphs"]
    for tokens, chunk_size in ((0, None), (1, None), (2, None), (37, 8), (ROWS, None)):
        check(_case(name, tokens, 2.5) | {"compile": True, "chunk_size": chunk_size}, device)
    assert before < compiled == counters["stats"]["unique_graphs"]
    assert "uncompiled" not in caplog.text


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_a_gpus_passes_for_forward_kl_are_right_on_any_device(temperature, device, monkeypatch):
    monkeypatch.setattr(passes, "rows_stay_in_cache", lambda _: False)
    check(_case("forward_kl", 37, temperature) | {"compile": temperature == 2, "chunk_size": 8}, device)


def test_compiled_rope_swiglu_and_rms_norm_equal_their_formulas(device, monkeypatch):
    monkeypatch.setattr(fused, "_FEWEST_ON_CPU", (0, 0))
    gain = torch.randn(10, device=device, requires_grad=True)
    heads, both = (
        torch.randn(9, 3, 12, device=device, requires_grad=True),
        torch.randn(9, 1, 10, device=device, requires_grad=True),
    )
    frequencies, positions = torch.rand(4, device=device), torch.arange(9, device=device)
    turned = torch.complex(heads[..., :4].double(), heads[..., 4:8].double())
    turned = turned * torch.polar(*torch.broadcast_tensors(frequencies**0, positions[:, None, None] * frequencies))
    for given, found, wanted in (
        (
            heads,
            fused.apply_rope(heads, rope_table(positions, frequencies)),
            torch.cat([turned.real, turned.imag, heads[..., 8:]], -1),
        ),
        (both, fused.swiglu(both, None), both[..., :5].double() * both[..., :5].sigmoid() * both[..., 5:]),
        (
            (both, gain),
            fused.rms_norm(both, gain, 0.1),
            gain * both / (both.double().square().mean(-1, True) + 0.1).sqrt(),
        ),
    ):
        upstream = torch.randn_like(found)
        torch.testing.assert_close(found, wanted.float())
        torch.testing.assert_close(*(torch.autograd.grad((value * upstream).sum(), given) for value in (found, wanted)))


def test_without_a_compiler_it_says_so_once_and_goes_on(tmp_path, caplog):
    missing = {"cpp.cxx": (None, str(tmp_path / "no-compiler")), "fx_graph_cache": False}
    with torch._inductor.config.patch(missing), caplog.at_level(logging.WARNING, "nemo_distill"):
        for divergence in ("forward_kl", "jsd"):
            check(layers(rows=77) | {"compile": True, "divergence": divergence, "chunk_size": 4})
    (notice,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert "uncompiled" in notice and "needs a C++ compiler" in notice and "\n" not in notice


def test_another_failure_to_compile_is_not_blamed_on_the_compiler(caplog):
    def branching(logits):
        return logits + 1 if logits.sum() > 0 else logits

    assert compilation.tuned(branching, compile=True)(torch.ones(2, 3)).sum() == 12
    assert "torch.compile failed with" in caplog.text and "C++" not in caplog.text


def test_a_toy_is_not_compiled(monkeypatch):
    monkeypatch.setattr(compilation, "_COMPILER", None)
    check(layers())


@pytest.mark.parametrize("divergence", ["forward_kl", "jsd"])
def test_eager_passes_take_a_few_tokens_at_a_time(divergence, device, monkeypatch):
    monkeypatch.setattr(compilation, "_EAGER_LOGITS", {device: 300})
    check(labelled(layers()) | {"divergence": divergence, "lm_weight": 1.0, "temperature": 2.0}, device)
