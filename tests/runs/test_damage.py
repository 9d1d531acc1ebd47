"""What is stored is checked as it is read. What can be made again is, and the rest is named."""

import os
import shutil

import pytest

from nemo_distill import manifest
from nemo_distill.cli import main
from nemo_distill.errors import Damaged
from nemo_distill.launch.rank import open_store
from tests import in_rank
from tests.launch.runs import assert_identical
from tests.trial import Trial

TRAIN = {"steps": 3, "global_batch_size": 4, "save_every": 1, "eval_every": 3, "keep_checkpoints": 3}


def zero(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 3 : len(content) * 2 // 3] = bytes(len(content) * 2 // 3 - len(content) // 3)
    file.write_bytes(content)


def flip_a_bit_of_the_largest_tensor(file):
    content = bytearray(file.read_bytes())
    starts = [at for at in range(len(content)) if content.startswith(b"PK\x03\x04", at)]
    start, end = max(zip(starts, starts[1:], strict=False), key=lambda pair: pair[1] - pair[0])  # noqa: RUF007
    content[(start + end) // 2] ^= 1
    file.write_bytes(content)


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def purge(file):
    file.unlink()


@pytest.fixture(scope="module")
def whole(pair, tmp_path_factory):
    return Trial.of(tmp_path_factory.mktemp("whole"), pair.recipe(train=TRAIN, parallel={"devices": 2})).run()


def stopped_after(step, whole, folder):
    """A copy of the run, as a kill before its export would leave it."""
    trial = Trial(folder / "copy.yaml")
    later = [whole.folder.checkpoint(number).name for number in range(step + 1, 4)]
    shutil.copytree(whole.path, trial.path, ignore=shutil.ignore_patterns("hf", "student", *later))
    record = trial.folder.record()
    record.exported_step = None
    trial.folder.write_record(record)
    trial.file.write_text(whole.file.read_text().replace(str(whole.path), str(trial.path)))
    return trial


@pytest.mark.parametrize(
    ("harm", "name", "step", "has_manifest"),
    [
        (flip_a_bit_of_the_largest_tensor, "__1_0.distcp", 2, True),
        (zero, "__0_0.distcp", 3, False),
        (cut, "__1_0.distcp", 2, False),
        (purge, "__0_0.distcp", 2, False),
        (zero, ".metadata", 2, False),
        (cut, "common.pt", 2, True),
    ],
)
def test_a_run_goes_back_to_the_checkpoint_before_a_damaged_one(
    whole, tmp_path, capsys, harm, name, step, has_manifest
):
    trial = stopped_after(step, whole, tmp_path)
    harm(trial.folder.checkpoint(step) / "weights" / name)
    if not has_manifest:
        (trial.folder.checkpoint(step) / manifest.NAME).unlink()
    assert_identical(trial.run(), whole)
    shown = capsys.readouterr().out
    assert f"{name} is damaged" in shown and f"goes back to step {step - 1}" in shown
    assert (trial.path / "checkpoints" / f"step-{step:07d}.damaged").is_dir()


def what_each_rank_names(checkpoint):
    import torch

    from nemo_distill.models.weights import read_into

    torch.distributed.init_process_group("gloo", store=open_store(), rank=int(os.environ["RANK"]), world_size=2)
    with pytest.raises(Damaged) as caught:
        read_into([], checkpoint)
    named = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(named, caught.value.file)
    return named


def test_all_ranks_name_the_same_damaged_file(whole, tmp_path):
    checkpoint = shutil.copytree(whole.folder.checkpoint(2), tmp_path / "checkpoint")
    cut(file := checkpoint / "weights" / "common.pt")
    assert in_rank.run(tmp_path, "tests.runs.test_damage:what_each_rank_names", checkpoint, ranks=2) == [file, file]


def test_what_cannot_be_made_again_is_named_with_a_remedy(whole, pair, tmp_path, capsys):
    trial = stopped_after(2, whole, tmp_path)
    zero(file := trial.folder.checkpoint(2) / "weights" / "__0_0.distcp")
    assert trial.command("export") == 2
    assert f"{file} is damaged" in (message := capsys.readouterr().err) and "export --step` with 1" in message
    shutil.rmtree(trial.folder.checkpoint(1))
    assert trial.command("run") == 2
    assert f"{file} is damaged" in (message := capsys.readouterr().err) and "no older checkpoint" in message
    assert file.exists()

    teacher = shutil.copytree(whole.path / "student", tmp_path / "teacher")
    flip_a_bit_of_the_largest_tensor(file := teacher / "weights" / "__0_0.distcp")
    assert Trial.of(tmp_path, pair.recipe(teacher={"weights": str(teacher)})).command("run") == 2
    assert f"{file} is damaged" in capsys.readouterr().err


def test_a_finished_run_mends_its_results_and_names_changed_weights(whole, pair, tmp_path, capsys):
    trial = Trial(tmp_path / "copy.yaml")
    shutil.copytree(whole.path, trial.path)
    names = ("hf/model.safetensors", "student/weights/__0_0.distcp", "tokenizer/tokenizer.json")
    for harm, name in zip((purge, cut, zero), names, strict=True):
        harm(trial.path / name)
    assert main(["run", str(trial.path)]) == 0
    assert all((trial.path / name).read_bytes() == (whole.path / name).read_bytes() for name in names)
    assert [path.name for path in (trial.path / "exports").iterdir()] == ["replaced"]

    zero(trial.path / names[0])
    other = Trial.of(tmp_path, pair.recipe(student={"weights": str(trial.path / "hf")}))
    assert main(["run", str(trial.path)]) == other.command("run") == 0
    assert capsys.readouterr().out.count("model.safetensors is not as it was exported") == 2


def test_a_link_to_a_missing_disk_is_named(whole, tmp_path, capsys):
    trial = stopped_after(2, whole, tmp_path)
    assert trial.command("export", "--to", trial.file) == 2
    shutil.rmtree(trial.path / "checkpoints")
    (trial.path / "checkpoints").symlink_to(tmp_path / "scratch")
    assert trial.command("run") == 2
    assert f"links to {tmp_path / 'scratch'}, which is missing" in capsys.readouterr().err
    assert trial.rows() == whole.rows()


@pytest.mark.parametrize("harm", [zero, purge])
def test_all_that_lies_in_the_home_folder_is_made_again(pair, tmp_path, monkeypatch, harm):
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(home := tmp_path / "home"))
    recipe = pair.recipe(student={"prune": {"num_layers": 2}})
    first = Trial.of(tmp_path, recipe, "first").run()
    for file in [path for path in home.rglob("*") if path.is_file()]:
        if file.name != manifest.NAME or harm is purge:
            harm(file)
    assert_identical(Trial.of(tmp_path, recipe, "second").run(), first)
