import os
import tempfile

import pytest

from tests.launch.cluster import Cluster, obstacle
from tests.launch.runs import STEPS, recipe_of
from tests.trial import Trial


@pytest.fixture(scope="package", autouse=True)
def _one_thread():
    """Sums keep their order, and so their bits, however many cores a rank is given."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="package")
def _cluster():
    if reason := obstacle():
        (pytest.fail if os.environ.get("NEMO_DISTILL_REQUIRE_SLURM") == "1" else pytest.skip)(reason)
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        cluster = Cluster(folder)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def slurm(_cluster, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SRUN_", "SQUEUE_"))]:
        monkeypatch.delenv(name)
    for name, value in _cluster.environment.items():
        monkeypatch.setenv(name, value)
    yield _cluster
    _cluster.cancel_all()


@pytest.fixture(scope="package")
def one_process(pair, tmp_path_factory, _one_thread):
    return Trial.of(tmp_path_factory.mktemp("one"), recipe_of(pair, STEPS)).run()


@pytest.fixture(scope="package")
def two_ranks(pair, tmp_path_factory, _one_thread):
    return Trial.of(tmp_path_factory.mktemp("two"), recipe_of(pair, STEPS)).run("parallel.devices=2")
