import pytest

first_is_quick = pytest.mark.mostly_slow(1000)
"""Only a test's first case runs by default, so that should be its cheapest."""
