"""`make test` must stay under 20 minutes on two cores, so slow variants of what it runs are left to `make test-all`."""

import pytest

thorough = pytest.mark.thorough


def slow(*values):
    """One case of a parametrized test."""
    return pytest.param(*values, marks=thorough)


def cases(names, *slow_ones):
    assert set(slow_ones) <= set(names)
    return [slow(name) if name in slow_ones else name for name in names]
