import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Five:
    """The functions of `questions`, run under `transformers` 5. What they raise comes back as RuntimeError."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        def ask(*arguments, **options):
            print(json.dumps([name, arguments, options], default=str), file=self._process.stdin, flush=True)
            answer = json.loads(self._process.stdout.readline())
            if "error" in answer:
                raise RuntimeError(answer["error"])
            return answer["result"]

        return ask


@pytest.fixture(scope="session")
def five():
    if not (installed := ROOT / ".venv" / "transformers5").is_dir():
        pytest.skip("needs `make .venv/transformers5`")
    with subprocess.Popen(
        [sys.executable, "-m", "tests.models.questions"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(installed), "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        asked = Five(process)
        assert asked.version().startswith("5.")
        yield asked
