"""Published weights against float64. They are 900 MB to download, so this runs only with REAL_WEIGHTS=1."""

import functools
import itertools
import os
import pydoc_data.topics

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests import reference, tiny
from tests.layouts import parallel
from tests.trial import Trial

pytestmark = pytest.mark.skipif(not os.environ.get("REAL_WEIGHTS"), reason="needs REAL_WEIGHTS=1")
TEACHER, STUDENT = "openai-community/gpt2", "distilbert/distilgpt2"


@functools.cache
def step(rows, dtype):
    """The loss and the gradients of plain `transformers`."""
    student, teacher = reference.load(STUDENT).to(dtype), reference.load(TEACHER).to(dtype).requires_grad_(False)
    ours, theirs = (
        torch.cat([model(torch.tensor([row])).logits[0, :-1] for row in rows]).log_softmax(1)
        for model in (student, teacher)
    )
    loss = F.kl_div(ours, theirs, log_target=True, reduction="batchmean")
    return loss.item(), reference.gradients(loss, student.named_parameters())


@pytest.mark.parametrize("layout", ["one", "tp2-sp", "pp2", "cp2"])
def test_gpt2_into_distilgpt2(tmp_path, layout):
    ids = transformers.AutoTokenizer.from_pretrained(TEACHER)(pydoc_data.topics.topics["assignment"][:2000]).input_ids
    rows = tuple(tuple(ids[start:end]) for start, end in itertools.pairwise((0, 150, 200, 310, 320)))
    data = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"input_ids": row} for row in rows]))
    recipe = {"teacher": {"weights": f"hf://{TEACHER}"}, "student": {"weights": f"hf://{STUDENT}"}}
    recipe |= {"data": {"train": data, "validation": data, "seq_length": 160}, "optim": {"lr": 0, "clip_grad": 0}}
    recipe |= {"train": {"epochs": 1, "global_batch_size": 4, "precision": "fp32", "accelerator": "cpu"}}
    trial = Trial.of(tmp_path, recipe | {"parallel": parallel(layout)}).run()

    (loss, wanted), (_, in_fp32) = (step(rows, dtype) for dtype in (torch.float64, torch.float32))
    ours, theirs = (
        max(float((found[name] - wanted[name]).norm() / wanted[name].norm()) for name in wanted)
        for found in (trial.gradients(), in_fp32)
    )
    miss = abs(trial.rows()[0]["loss"] / loss - 1)
    print(f"{layout}: loss off by {miss:.0e}, gradients by {ours:.1e}; those of transformers in fp32 by {theirs:.1e}")
    assert miss < 1e-4 and ours < max(1e-4, 2 * theirs)
    exported, student = reference.load(trial.path / "hf"), reference.load(STUDENT)
    assert all(torch.equal(*pair) for pair in zip(exported.parameters(), student.parameters(), strict=True))
