import pytest

from nemo_distill.launch.entrypoints import Entrypoint
from nemo_distill.launch.launcher import Launcher
from tests import in_rank


@pytest.fixture
def around(monkeypatch):
    """`around(name)` has ranks call their entrypoint through that function of `in_ranks`; None ends that."""
    on_ranks = Launcher.on_ranks

    def use(name):
        def through(self, function, arguments, *rest, **options):
            if name and function in (Entrypoint.TRAIN, Entrypoint.GENERATE):
                function, arguments = in_rank.as_call(f"tests.generation.in_ranks:{name}", function, *arguments)
            return on_ranks(self, function, arguments, *rest, **options)

        monkeypatch.setattr(Launcher, "on_ranks", through)

    return use
