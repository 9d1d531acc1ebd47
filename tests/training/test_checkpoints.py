"""Checkpoints are written in parts and in the background, and the next step's batches are made ahead."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from nemo_distill.launch.launcher import Launcher
from nemo_distill.portable.stack import without_unified_memory
from tests import in_rank
from tests.launch.runs import assert_identical
from tests.layouts import parallel
from tests.trial import Trial

EVERY_STEP = {"steps": 3, "save_every": 1, "eval_every": 3, "keep_checkpoints": 3}


def index_of(checkpoint):
    with without_unified_memory():
        return dcp.FileSystemReader(checkpoint / "weights").read_metadata()


@pytest.fixture
def train_with(monkeypatch):
    """Has the ranks call a function of `in_ranks.py` in place of `train`."""
    on_ranks = Launcher.on_ranks

    def use(name):
        def call(self, function, arguments, *rest, **options):
            if function.endswith(":train"):
                function, arguments = in_rank.as_call(f"tests.training.in_ranks:{name}", *arguments)
            return on_ranks(self, function, arguments, *rest, **options)

        monkeypatch.setattr(Launcher, "on_ranks", call)

    return use


def test_boxes_fill_any_flat_range_in_order(tmp_path):
    assert in_rank.run(tmp_path, "tests.training.in_ranks:check_boxes")


def test_each_rank_writes_its_share(pair, tmp_path):
    trial = Trial.of(tmp_path, pair.recipe(parallel={"devices": 4, "bucket_size": 2000})).run()
    index, counts = index_of(trial.folder.checkpoint(1)), {}
    for key, stored in index.state_dict_metadata.items():
        for chunk in stored.chunks:
            file = index.storage_data[dcp.metadata.MetadataIndex(key, chunk.offsets)].relative_path
            counts[file] = counts.get(file, 0) + chunk.sizes.numel()
    assert list(counts.values()) == pytest.approx([sum(counts.values()) / 4] * 4, rel=0.1)


def test_training_goes_on_while_a_checkpoint_is_written(pair, tmp_path, train_with):
    recipe = pair.recipe(train=EVERY_STEP, parallel=parallel("dp2"))
    plain = Trial.of(tmp_path, recipe, "plain").run("train.steps=3")
    train_with("train_with_a_slow_disk")
    slow = Trial.of(tmp_path, recipe, "slow").run()
    for step in (1, 2, 3):
        torch.testing.assert_close(slow.stored("", step), plain.stored("", step), rtol=0, atol=0)


def test_without_room_for_a_copy_a_save_blocks(pair, tmp_path, train_with, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    train_with("train_without_copies")
    assert Trial.of(tmp_path, pair.recipe(train=EVERY_STEP)).run().folder.checkpoint_steps() == [1, 2, 3]


def test_the_next_steps_batches_are_made_while_this_one_runs(pair, tmp_path, train_with):
    train_with("train_waiting_for_the_next_batches")
    assert len(Trial.of(tmp_path, pair.recipe(train=EVERY_STEP)).run().rows()) == 3


@pytest.mark.parametrize(("fault", "steps", "code"), [("signal", 3, 75), ("kill", 2, 1)])
def test_a_stop_during_validation_loses_no_step(pair, tmp_path, train_with, monkeypatch, fault, steps, code):
    recipe = pair.recipe(train={"steps": steps, "global_batch_size": 2, "eval_every": 2, "save_every": 100})
    whole, parted = Trial.of(tmp_path, recipe, "whole").run(), Trial.of(tmp_path, recipe, "parted")
    train_with(f"train_with_a_{fault}_in_validation")
    assert parted.command("run") == code
    assert parted.folder.checkpoint_steps() == [2]
    assert [row["step"] for row in parted.rows("validation")] == [0]
    monkeypatch.undo()
    assert_identical(parted.run(), whole)
