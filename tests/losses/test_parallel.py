"""The vocabulary-parallel head on two ranks: gloo on CPUs, NCCL on GPUs."""

import datetime
import os
import socket

import pytest
import torch
import torch.distributed as dist

from nemo_distill.losses.teacher import teacher_targets
from tests.losses.cases import assert_same, expected, labelled, layers, on, ours, with_targets, without_teacher
from tests.losses.reference import DIVERGENCES

ROWS = 80  # on each rank
SIZES = (160, 101, 70)  # The second rank holds no padding, some, or nothing else.


def _head_cases():
    found = {}
    for size in SIZES:
        case = labelled(layers(rows=2 * ROWS), size) | {"vocab_size": size, "lm_weight": 0.5, "chunk_size": 5}
        warm = case | {"temperature": 2.0, "dft": True, "metrics": True}
        cases = {name: warm | {"divergence": name} for name in DIVERGENCES}
        cases |= {kind: with_targets(warm, kind, size=size) for kind in ("bucket", "sample", "cross_entropy")}
        cases |= {"top_k": case | {"top_k": 6}, "top_k_beyond_a_shard": case | {"top_k": 90, "renormalize": True}}
        cases |= {"plain": case, "labels_alone": without_teacher(case)}
        found |= {f"{name}-{size}": value for name, value in cases.items()}
    return found | {
        "no_tokens": layers(0, 2 * ROWS),
        "bf16": layers(rows=2 * ROWS, dtype=torch.bfloat16) | {"chunk_size": 5},
        "unreduced": layers(rows=2 * ROWS) | {"reduce_hidden_grad": False},
    }


HEAD_CASES = _head_cases()
TEACHER_CASES = {
    f"{mode}-{size}-{k}": {"k": k, "vocab_size": size, "labels": torch.arange(13) * 5, "uniform": uniform}
    for mode, uniform in (("top_k", None), ("sample", torch.linspace(0, 0.999, 13)))
    for size in SIZES
    for k in (5, 90)
}


def _teacher(options, rows=slice(None), device="cpu", group=None):
    case = {name: on(device, value) for name, value in layers(rows=2 * ROWS).items()}
    options = {name: on(device, value) for name, value in options.items()}
    found = teacher_targets(case["teacher_hidden"], case["teacher_weight"][rows], group=group, **options)
    return {name: value.cpu() for name, value in found.items()}


def _rank(rank, folder, device):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend, store = {"cpu": "gloo", "cuda": "nccl"}[device], dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
    rows, group, found = slice(rank * ROWS, (rank + 1) * ROWS), dist.group.WORLD, {}
    for name, case in HEAD_CASES.items():
        shards = {key: case[key][rows] for key in ("student_weight", "teacher_weight") if key in case}
        found[name] = ours(case | shards | {"group": group}, device)
    found |= {name: _teacher(options, rows, device, group) for name, options in TEACHER_CASES.items()}
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


_GPUS = pytest.param("cuda", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"))


@pytest.fixture(scope="module", params=["cpu", _GPUS])
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(_rank, (folder, request.param), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", HEAD_CASES)
def test_each_rank_has_the_whole_loss_and_its_part_of_the_gradient(ranks, name):
    parts = [rank[name] for rank in ranks]
    whole = {"student_weight": torch.cat([part["student_weight"] for part in parts])}
    if name == "unreduced":
        whole["student_hidden"] = sum(part["student_hidden"] for part in parts)
    for part in parts:
        assert_same(part | whole, expected(HEAD_CASES[name]))


@pytest.mark.parametrize("name", TEACHER_CASES)
def test_teacher_targets_equal_those_of_one_process(ranks, name):
    for rank in ranks:
        torch.testing.assert_close(rank[name], _teacher(TEACHER_CASES[name]))
