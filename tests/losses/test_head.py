"""The fused head against a dense teacher."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nemo_distill.losses import SparseTargets, distillation_loss, head, products
from nemo_distill.losses.teacher import teacher_targets
from tests.losses import cases
from tests.losses.cases import check, labelled, layers, ours, with_targets, without_teacher
from tests.losses.reference import DIVERGENCES

each_divergence = pytest.mark.parametrize("divergence", DIVERGENCES)
OPTIONS = {
    "defaults": {},
    "warm": {"temperature": 2.5, "beta": 0.2, "skew": 0.7, "metrics": True},
    "cold_unscaled": {"temperature": 0.6, "scale_by_temperature": False, "lm_weight": 0.3},
    "lm": {"lm_weight": 0.7, "logits_weight": 0.4, "metrics": True},
    "dft": {"lm_weight": torch.tensor(0.7), "logits_weight": torch.tensor(1.5), "dft": True, "temperature": 2.0},
}


@each_divergence
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_equals_the_reference(divergence, options, device):
    check(labelled(layers()) | options | {"divergence": divergence, "chunk_size": 5}, device)


@pytest.mark.parametrize("dft", [False, True])
def test_labels_alone_give_cross_entropy_whatever_the_temperature(dft, device):
    check(without_teacher(labelled(layers())) | {"lm_weight": 1.0, "dft": dft, "temperature": 3.0}, device)


@pytest.mark.parametrize(("tokens", "chunk_size"), [(0, None), (1, None), (2, 1), (7, 2), (67, 64), (67, 67)])
@pytest.mark.parametrize("teacher", ["dense", "sparse", "none"])
def test_any_number_of_tokens(tokens, chunk_size, teacher, device):
    case = labelled(layers(tokens)) | {"lm_weight": 0.5, "chunk_size": chunk_size, "metrics": True}
    check({"dense": case, "sparse": with_targets(case, "bucket"), "none": without_teacher(case)}[teacher], device)


@settings(derandomize=True, deadline=None, database=None)
@given(tokens=st.integers(0, 5000), most=st.sampled_from([1, 7, 64, 100, 256, 640]))
def test_chunks_cover_each_token_once(tokens, most):
    parts = [range(tokens)[part] for part in head.chunks(tokens, most)]
    assert [token for part in parts for token in part] == list(range(tokens))
    assert all(0 < len(part) <= most for part in parts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_weights_gradient_is_added_to_main_grad(dtype, device):
    case = labelled(layers(dtype=dtype), 90) | {"lm_weight": 0.5, "chunk_size": 4, "vocab_size": 90}
    given = {name: cases.on(device, value) for name, value in case.items()}
    hidden, weight = given["student_hidden"].requires_grad_(), given["student_weight"].requires_grad_()
    main_grad = torch.ones(weight.shape, device=device)
    distillation_loss(**given, main_grad=main_grad).total.backward()
    assert weight.grad.is_sparse and not weight.grad._nnz()
    wanted = cases.expected(case)
    found = {"student_hidden": hidden.grad, "student_weight": (main_grad - 1).to(dtype)}
    cases.assert_same(
        {name: value.cpu() * cases.UPSTREAM for name, value in found.items()}, {name: wanted[name] for name in found}
    )


def test_with_main_grad_a_factor_on_the_total_is_refused():
    case = layers()
    weight = case["student_weight"].requires_grad_()
    with pytest.raises(ValueError, match=r"must be 1, not 0\.5"):
        (distillation_loss(**case, main_grad=torch.zeros_like(weight)).total / 2).backward()
    with pytest.raises(ValueError, match="main_grad must be fp32"):
        distillation_loss(**case, main_grad=torch.zeros_like(weight).bfloat16())


def test_tokens_that_are_no_targets_add_nothing(device):
    found = check(layers() | {"labels": torch.full((13,), -100), "lm_weight": 1.0}, device)
    assert not any(found[name].any() for name in ("total", "student_hidden", "student_weight"))


@each_divergence
@pytest.mark.parametrize(
    ("rows", "teacher_rows", "size"), [(200, 256, 70), (130, 101, None), (101, 130, 99), (3, 3, 1)]
)
def test_padding_takes_no_part(divergence, rows, teacher_rows, size, device):
    real = size or min(rows, teacher_rows)
    case = labelled(layers(rows=rows, teacher_rows=teacher_rows), real)
    case["student_weight"][real:], case["teacher_weight"][real:] = 50.0, 50.0
    found = check(case | {"divergence": divergence, "vocab_size": size, "lm_weight": 1.0, "metrics": True}, device)
    assert not found["student_weight"][real:].any()


def _masked(case, owner, rows):
    """The owner's logits of `rows` overflow to -inf."""
    case[f"{owner}_hidden"][:, 0], case[f"{owner}_weight"][:, 0] = 1e20, 0.0
    case[f"{owner}_weight"][rows, 0] = -1e20
    return case


@each_divergence
@pytest.mark.parametrize("top_k", [None, 5, 101])
@pytest.mark.parametrize("owners", [("teacher",), ("student",), ("teacher", "student")], ids="+".join)
def test_logits_of_minus_infinity(divergence, owners, top_k, device):
    case = layers() | {"divergence": divergence, "top_k": top_k}
    for owner in owners:
        _masked(case, owner, slice(3, None, 2))
    found = ours(case, device)
    assert all(value.isfinite().all() for value in found.values())
    if (divergence, owners) in (("forward_kl", ("student",)), ("reverse_kl", ("teacher",))):
        return  # These are infinite.
    # The reference gets logits whose exponential is 0 in float64, without the huge first column.
    for owner in owners:
        case[f"{owner}_hidden"][:, 0], case[f"{owner}_weight"][3::2, 0] = 1.0, -1e3
    wanted = check(case, device)
    torch.testing.assert_close(found["logits"], wanted["logits"])
    for name in ("student_hidden", "student_weight"):
        torch.testing.assert_close(found[name][:, 1:], wanted[name][:, 1:])


@each_divergence
def test_logits_far_below_zero_at_a_low_temperature(divergence, device):
    case = layers(spread=0.05) | {"divergence": divergence, "temperature": 1 / 64, "scale_by_temperature": False}
    wanted = ours(case, device)["logits"]
    for owner in ("student", "teacher"):
        hidden, weight = case[f"{owner}_hidden"], case[f"{owner}_weight"]
        case[f"{owner}_hidden"] = torch.cat([hidden, torch.ones(len(hidden), 1)], 1)
        case[f"{owner}_weight"] = torch.cat([weight, torch.full((len(weight), 1), -200.0)], 1)
    torch.testing.assert_close(ours(case, device)["logits"], wanted, rtol=5e-3, atol=5e-3)


@each_divergence
@pytest.mark.parametrize("top_k", [None, 5])
@pytest.mark.parametrize("owner", ["student", "teacher"])
def test_nan_is_not_hidden(divergence, top_k, owner, device):
    case = layers() | {"divergence": divergence, "top_k": top_k}
    case[f"{owner}_weight"][4, 0] = torch.nan
    found = ours(case, device)
    assert found["total"].isnan() and found["student_hidden"].isnan().any()


@each_divergence
@pytest.mark.parametrize("chunk_size", [None, 5])
def test_bf16_has_an_fp32_softmax(divergence, chunk_size, device, bf16_products):
    case = labelled(layers(dtype=torch.bfloat16)) | {"divergence": divergence, "chunk_size": chunk_size}
    check(case | {"lm_weight": 0.5, "temperature": 1.5}, device)


@pytest.mark.parametrize(("bf16", "amx"), [(False, False), (True, False), (False, True)])
def test_avx512_alone_does_not_multiply_bf16(bf16, amx, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert products.cpu_multiplies.__wrapped__(torch.bfloat16) == (bf16 or amx)


def test_bf16_chunks_are_summed_in_fp32(device, bf16_products):
    """Summed in bf16, 300 equal chunks would stop counting at 256."""
    case = layers(1, dtype=torch.bfloat16) | {"chunk_size": 1}
    check(case | {name: case[name].expand(300, -1) for name in ("student_hidden", "teacher_hidden")}, device)


@each_divergence
@pytest.mark.parametrize("distance", [0.0, 1e-3])
def test_a_bf16_teacher_close_to_the_student(divergence, distance, device, bf16_products):
    generator = torch.Generator().manual_seed(0)
    hidden, weight, noise = (torch.randn(size, 16, generator=generator) for size in (64, 500, 500))
    tensors = (hidden, weight, hidden, weight + distance * noise)
    case = {name: value.bfloat16() for name, value in zip(layers(), tensors, strict=True)}
    found = ours(case | {"divergence": divergence}, device)
    assert found["logits"].min() >= 0 and found["logits"].max() < (1e-2 if distance else 2e-6)
    assert all(found[name].abs().max() < (1 if distance else 1e-4) for name in ("student_hidden", "student_weight"))


@pytest.mark.parametrize("chunk_size", [None, 23])
def test_no_product_reads_memory_that_was_never_written(chunk_size, bf16_products):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(size, 16, generator=generator).bfloat16() for size in (64, 500, 64, 500)]
    torch.use_deterministic_algorithms(True)  # It fills new memory with NaN.
    try:
        found = ours(dict(zip(layers(), tensors, strict=True)) | {"chunk_size": chunk_size}, "cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    assert found["student_hidden"].isfinite().all() and found["student_weight"].isfinite().all()


def test_autocast_and_inference_mode_change_nothing(device):
    case = with_targets(layers(), "bucket")
    with torch.autocast(device, torch.bfloat16):
        wanted = ours(case, device)
    torch.testing.assert_close(wanted, check(case, device))
    with torch.inference_mode():
        torch.testing.assert_close(ours(case, device, frozen=tuple(case))["total"], wanted["total"])


class Watch(TorchDispatchMode):
    """Records the operations that run, and the size of the largest tensor that they make."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.names.append(operation.overloadpacket.__name__)
        self.largest = max([self.largest, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        return result


@pytest.mark.parametrize("frozen", [(), ("student_weight",), ("student_hidden",), ("student_weight", "student_hidden")])
def test_what_is_frozen_costs_no_product(frozen, device):
    check(layers(), device, frozen)
    with Watch() as watch:
        ours(layers(), device, frozen)
    assert sum("mm" in name for name in watch.names) == 4 - len(frozen)


@pytest.mark.parametrize("options", [{}, {"divergence": "jsd", "metrics": True, "lm_weight": 1.0}, {"top_k": 4}])
def test_no_tensor_of_tokens_by_vocabulary(options, device, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_BYTES", {"cpu": 1, "gpu": 1})
    case = labelled(layers(2000, 300)) | options
    hidden, weight, uniform = (value.to(device) for value in (*list(case.values())[2:4], torch.full((2000,), 0.5)))
    with Watch() as watch:
        ours(case, device)
        teacher_targets(hidden, weight, k=4, vocab_size=300, uniform=uniform)
    assert watch.largest < 2000 * 300 / 6


def test_the_chunk_loop_never_waits_for_the_device():
    case = labelled(layers()) | {"lm_weight": 1.0, "metrics": True, "chunk_size": 4}
    for options in (case, case | {"divergence": "jsd"}, case | {"top_k": 3}, with_targets(case, "cross_entropy")):
        with Watch() as watch:
            ours(options)
        assert watch.names.count("_local_scalar_dense") <= 2  # The checks of ids, which only a CPU reads.
        assert not {"nonzero", "masked_select"} & set(watch.names)


def test_the_teacher_gets_no_gradient_and_the_student_only_one():
    case = {name: value.requires_grad_() for name, value in layers().items()}
    total = distillation_loss(**case).total
    total.backward(retain_graph=True)
    assert case["teacher_hidden"].grad is None and case["teacher_weight"].grad is None
    with pytest.raises(RuntimeError, match="one backward pass"):
        total.backward()


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    sizes=st.tuples(st.integers(0, 20), st.integers(1, 150), st.integers(0, 70), st.integers(0, 70)),
    seed=st.integers(0, 1000),
    spread=st.sampled_from([0.1, 2.0, 8.0]),
    options=st.fixed_dictionaries(
        {"divergence": st.sampled_from(DIVERGENCES), "chunk_size": st.integers(1, 25)},
        optional={
            "temperature": st.floats(0.5, 5),
            "beta": st.floats(0.01, 0.99),
            "skew": st.floats(0.01, 0.99),
            "top_k": st.integers(1, 160),
            "lm_weight": st.floats(0, 2),
            **dict.fromkeys(["renormalize", "dft", "scale_by_temperature"], st.booleans()),
        },
    ),
)
def test_any_sizes_and_settings_equal_the_reference(sizes, seed, spread, options):
    tokens, size, padding, teacher_padding = sizes
    case = layers(tokens, size + padding, size + teacher_padding, seed=seed, spread=spread)
    found = check(labelled(case, size) | options | {"vocab_size": size}, tolerance=1e-4)
    assert (found["logits"] >= 0).all()


_IDS, _NO_TEACHER = torch.zeros(13, 2, dtype=torch.long), {"teacher_hidden": None, "teacher_weight": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"divergence": "kl"}, "one of forward_kl"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"chunk_size": -1}, "chunk_size must be above 0"),
        ({"beta": 1.0}, "beta must lie between"),
        ({"vocab_size": 102}, "only 101 rows"),
        ({"teacher_weight": None}, "teacher_hidden with teacher_weight"),
        ({"teacher_hidden": torch.zeros(12, 20)}, r"teacher_hidden must be \[tokens, 20\]"),
        ({"student_hidden": torch.zeros(13, 1, 12)}, r"student_hidden must be \[tokens, 12\]"),
        ({"lm_weight": 1.0}, "labels are needed"),
        ({"labels": torch.full((13,), 101)}, "labels must be below .* 101"),
        ({"token_weights": torch.ones(13, 1)}, r"token_weights must be \[13\]"),
        (_NO_TEACHER | {"targets": SparseTargets(_IDS + 101, _IDS.float())}, "indices must be below"),
        (_NO_TEACHER | {"targets": SparseTargets(_IDS[1:], _IDS[1:].float())}, r"must both be \[13, k\]"),
        (_NO_TEACHER | {"targets": SparseTargets(_IDS, _IDS.float(), "bucket")}, "need `rest`"),
        (_NO_TEACHER | {"targets": SparseTargets(_IDS, _IDS.float(), "top_k")}, "kind must be one of"),
        (_NO_TEACHER | {"targets": SparseTargets(_IDS, _IDS.float()), "divergence": "jsd"}, "forward_kl alone"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        distillation_loss(**layers() | change)


def test_importing_needs_torch_alone():
    code = """
import sys, torch, nemo_distill.arithmetic, nemo_distill.head_sizes
before = set(sys.modules)
from nemo_distill.losses import classifier, hidden, teacher
added = [name for name in set(sys.modules) - before if not name.startswith("nemo_distill.losses")]
assert not added, added
"""
    subprocess.run([sys.executable, "-c", code], check=True)
