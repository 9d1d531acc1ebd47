"""The command line. Each command imports its workflow when it runs, so `--help` and recipe errors come at once."""

import contextlib
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from nemo_distill.errors import DistillError, RankLost, Stopped, printable
from nemo_distill.launch.stopping import STOP_SIGNALS, stoppable

_RESUMABLE = ("run", "cache", "generate", "prepare", "eval", "export", "verify")


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit code: 0 done, 1 failed, 2 bad input, 75 stopped early."""
    warnings.filterwarnings("ignore", category=FutureWarning)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    command = next(iter(sys.argv[1:] if arguments is None else arguments), None)
    try:
        with stoppable() if command in _RESUMABLE else contextlib.nullcontext():
            from nemo_distill.cli.commands import app  # only now, so that an early signal finds its handler

            app(arguments, prog_name="nemo-distill")
    except SystemExit as end:
        return int(end.code or 0)
    except (DistillError, OSError) as error:
        with contextlib.suppress(OSError):
            if str(error):
                print(printable(str(error) if isinstance(error, Stopped) else f"error: {error}"), file=sys.stderr)
        if isinstance(error, RankLost) and (code := os.environ.get(RankLost.CODE_VARIABLE, "")).isdecimal():
            return int(code)
        return error.exit_code if isinstance(error, DistillError) else 1
    return 0


def program() -> None:
    """`main`, in a process of its own."""
    from nemo_distill.transformers_import import keep_torch_out

    keep_torch_out()
    gc.set_threshold(100_000)  # The imports make millions of objects that stay, and each collection walks them.
    code = main()
    for number in STOP_SIGNALS:  # Slurm may send a second one, which would take the place of the exit code.
        signal.signal(number, signal.SIG_IGN)
    raise SystemExit(code)
