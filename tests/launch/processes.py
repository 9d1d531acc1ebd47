"""Finding the processes of a run, and acting on them while it trains."""

import contextlib
import threading
import time
from pathlib import Path

_PATIENCE = 600  # seconds; only a test that hangs comes near it


def until(condition):
    """The condition's first true value."""
    end = time.monotonic() + _PATIENCE
    while not (value := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.02)
    return value


def _each(read):
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found[int(entry.name)] = read(entry)
    return found


def ranks_of(trial):
    """Process ids by rank. A rank is known by the log that it writes to."""
    logs = _each(lambda entry: (entry / "fd" / "1").readlink())
    ours = [(pid, log) for pid, log in logs.items() if log.parent == trial.folder.logs and log.match("train-rank*")]
    # Of a rank and the helpers that it forks, the rank is the oldest.
    return {int(log.stem.removeprefix("train-rank")): pid for pid, log in sorted(ours, reverse=True)}


def started_with(name, value):
    """The living processes that inherited this variable."""
    environments = _each(lambda entry: (entry / "environ").read_bytes().split(b"\0"))
    return [pid for pid, variables in environments.items() if f"{name}={value}".encode() in variables]


def steps_done(trial):
    return max((row["step"] for row in trial.folder.metrics.rows("train")), default=0)


@contextlib.contextmanager
def meanwhile(action, when=lambda: True):
    """Call `action` in a thread, once `when` holds. Gives a list, which holds the result after the block."""
    over, results, errors = threading.Event(), [], []

    def act():
        try:
            until(lambda: over.is_set() or when())
            assert not over.is_set(), "the moment never came"
            results.append(action())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=act, daemon=True)
    thread.start()
    try:
        yield results
    finally:
        over.set()
    thread.join(_PATIENCE)
    if errors:
        raise errors[0]
    assert results, "the thread hangs"


def while_training(trial, action):
    """Call `action` once the next run of the trial has made a step of its own."""
    before = steps_done(trial)
    return meanwhile(action, when=lambda: steps_done(trial) > before)
