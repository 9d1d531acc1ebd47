"""Has a rank run a function of these tests. There, `tests` would be the package of that name which NeMo installs."""

import pickle
import pkgutil
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def as_call(function, *arguments):
    """A launcher's function and arguments for `function`, which is `module:name`."""
    if str(_HERE) not in sys.path:
        sys.path.append(str(_HERE))
    return "in_rank:call", (function, pickle.dumps(arguments))


def call(function, arguments):
    sys.path.insert(0, str(_HERE.parent))
    return pkgutil.resolve_name(function)(*pickle.loads(arguments))


def run(folder, function, *arguments, ranks=1):
    """On CPU ranks, where the stack is imported already."""
    from nemo_distill.launch.launcher import Launcher
    from nemo_distill.specs.layout import Layout

    layout = Layout("cpu", devices=ranks)
    return Launcher(folder / "logs").on_ranks(*as_call(function, *arguments), layout, lambda event: None)
