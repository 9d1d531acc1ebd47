"""After `prepare`, neither the command nor its ranks try the network."""

import socket
import sys
from pathlib import Path

import pytest

from tests.network import outside_connections
from tests.trial import Trial

PROGRAM = """
import pathlib, sys
from nemo_distill.cli import main
from tests import in_rank

recipe, run, port = sys.argv[1:]
assert main(["run", recipe]) == main(["eval", run, "--new-tokens", "2"]) == main(["export", run]) == 0
in_rank.run(pathlib.Path(run), "tests.network:knock", int(port))
"""


def test_a_run_its_ranks_eval_and_export_need_no_network(tmp_path):
    """At the end a rank connects to a server of this test, which shows that the ranks are watched."""
    recipe = {
        "tokenizer": "hf://HuggingFaceTB/SmolLM2-135M-Instruct",
        "student": {"config": {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}},
        "data": {"train": "builtin://pydoc", "seq_length": 16, "validation_tokens": 32},
        "loss": {"lm": {"weight": 1}},
        "train": {"steps": 1, "global_batch_size": 2, "accelerator": "cpu"},
        "parallel": {"devices": 2},
    }
    trial = Trial.of(tmp_path, recipe)
    assert trial.command("prepare") == 0
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        command = [sys.executable, "-c", PROGRAM, trial.file, trial.path, str(port)]
        assert outside_connections(command, tmp_path / "trace", cwd=Path(__file__).parents[2]) == {("127.0.0.1", port)}
    assert trial.rows()[0]["lm_loss"] == pytest.approx(10.8, abs=0.2)
