"""Progress in a log, against a clock that the test sets."""

import types

import pytest

from nemo_distill.launch.messages import Progress
from nemo_distill.report import terminal


@pytest.fixture
def lines_of(monkeypatch, capsys):
    """The lines for some events, by the second at which each comes."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(terminal, "time", clock)

    def lines(events):
        with terminal.Display(terminal.console()) as display, display.training(10, 100):
            for second, event in events.items():
                clock.now = second
                display(event)
        return capsys.readouterr().out.splitlines()

    return lines


def test_a_resumed_cache_tells_the_time_left_from_its_own_pace(lines_of):
    events = {600 + 20 * shard: Progress("Running the teacher", 50 + shard, 60) for shard in range(5)}
    assert lines_of(events) == [
        "Running the teacher 50/60",
        "Running the teacher 52/60  0:02:40 left",
        "Running the teacher 54/60  0:02:00 left",
    ]


def test_steps_come_at_a_steady_interval_with_the_first_and_the_last(lines_of):
    row = {"split": "train", "loss": 1.5, "tokens_per_second": 1234}
    assert lines_of({600 + step: row | {"step": step} for step in range(11, 101)}) == [
        "step 11/100  loss 1.5000  1,234 tokens/s",
        "step 41/100  loss 1.5000  1,234 tokens/s  0:00:59 left",
        "step 71/100  loss 1.5000  1,234 tokens/s  0:00:29 left",
        "step 100/100  loss 1.5000  1,234 tokens/s  0:00:00 left",
    ]
