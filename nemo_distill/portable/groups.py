"""A second set of Megatron's process groups on the same ranks. Megatron keeps one set, in a module's globals."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from megatron.core import parallel_state

from nemo_distill.specs.layout import Layout

_STATE = [name for name in vars(parallel_state) if re.fullmatch("_[A-Z_]+", name)]


def make_groups(layout: Layout, timeout: float) -> None:
    """Collective. `timeout` is in seconds."""
    parallel_state.initialize_model_parallel(
        layout.tensor,
        layout.pipeline,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        distributed_timeout_minutes=timeout / 60,
        create_gloo_process_groups=False,
    )


def _with_state(state: dict[str, Any]) -> Any:
    return mock.patch.multiple(parallel_state, **state)


@functools.lru_cache(maxsize=8)
def _state_of(layout: Layout, timeout: float, _beside: object) -> dict[str, Any]:
    """`_beside` is a group of the first set, with which `regroup` destroys all others."""
    with _with_state(dict.fromkeys(_STATE)):
        make_groups(layout, timeout)
        return {name: getattr(parallel_state, name) for name in _STATE}


@contextlib.contextmanager
def groups_of(layout: Layout, timeout: float) -> Iterator[None]:
    """Modules that are built in the block keep the groups of `layout`, and need it no more to run. Collective.

    No other thread may read `parallel_state` meanwhile. Models in one layout share their groups.
    """
    with _with_state(_state_of(layout, timeout, parallel_state.get_model_parallel_group())):
        yield
