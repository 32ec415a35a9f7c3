"""The steps, counts and gradients of the pinned solves do not drift."""

import json
from pathlib import Path

import pytest

from tests.baseline import CASES

PINNED = json.loads((Path(__file__).parent / "saved" / "baseline.json").read_text())


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", PINNED)
@pytest.mark.mostly_slow(3)
def test_solve_is_as_pinned(name):
    found, pinned = CASES[name](), PINNED[name]
    assert found["counts"] == pinned["counts"]
    for key in ("step_times", "values"):
        assert found[key] == pytest.approx(pinned[key], rel=1e-8, abs=1e-10)
