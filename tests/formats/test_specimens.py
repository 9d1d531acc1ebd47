"""Run folders, caches and prepared data of every format still open, and mean what they meant."""

import json
import tarfile

import pytest
import torch

from tests import reference
from tests.formats.specimen import HERE, PLACE
from tests.trial import Trial


@pytest.fixture(params=sorted(HERE.glob("*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in tmp_path.rglob("*.yaml"):
        file.write_text(file.read_text().replace(PLACE, str(tmp_path)))
    monkeypatch.setenv("NEMO_DISTILL_HOME", str(tmp_path / "home"))
    return tmp_path


@pytest.mark.parametrize("devices", [1, 2])
def test_a_stopped_run_goes_on_from_its_checkpoint_cache_and_data(stored, capsys, devices):
    prepared = set(stored.glob("home/data/*/packing.json"))
    stopped, finished = (
        Trial(stored / "stopped.yaml").run(f"parallel.devices={devices}"),
        Trial(stored / "finished.yaml"),
    )
    assert "resuming after step 1" in capsys.readouterr().out
    # A newer reader tokenises again. The tokens are the same, so the packings still serve.
    assert prepared and set(stored.glob("home/data/*/packing.json")) == prepared
    assert [row["loss"] for row in stopped.rows()] == pytest.approx([row["loss"] for row in finished.rows()], rel=1e-4)
    ours, theirs = (reference.load(trial.path / "hf").state_dict() for trial in (stopped, finished))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_a_finished_run_is_scored(stored, capsys):
    finished = Trial(stored / "finished.yaml").run()
    assert "is finished" in capsys.readouterr().out
    assert finished.command("eval", "--json", "--samples", 0) == 0
    wanted = finished.rows("validation")[-1]["student_ce"]
    assert json.loads(capsys.readouterr().out)["student_ce"] == pytest.approx(wanted, rel=1e-4)
