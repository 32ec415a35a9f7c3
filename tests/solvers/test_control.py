"""The controllers alone, against scripted errors."""

import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aca.solvers.control import AdaptiveController, GridController, StepLimits, uniform_grid


def attempts(controller, error_of, end):
    t = 0.0
    while t != end:
        t1 = controller.propose(t)
        is_accepted = controller.judge(t, t1, error_of(abs(t1 - t)))
        yield t, t1, is_accepted
        t = t1 if is_accepted else t


def test_grid_accepts_anything_and_merges_stops():
    controller = GridController(uniform_grid(0.0, 0.25, [0.3, 0.5 + 1e-17, 0.9], 1e-16))
    assert [t1 for _, t1, _ in attempts(controller, lambda h: math.nan, 0.9)] == [
        0.25,
        0.3,
        0.5,
        0.75,
        0.9,
    ]


@pytest.mark.parametrize("order", [2, 5])
def test_step_settles_where_the_error_model_says(order):
    controller = AdaptiveController(1e-3, order, [10.0], StepLimits())
    steps = [t1 - t for t, t1, _ in attempts(controller, lambda h: (h / 0.5) ** order, 10)]
    assert steps[:3] == pytest.approx([1e-3, 1e-2, 1e-1])
    assert steps[3:-1] == pytest.approx([0.9 * 0.5] * (len(steps) - 4))


def test_no_growth_straight_after_a_rejection():
    errors = iter([1e9, 0, 0, 0])
    controller = AdaptiveController(1.0, 5, [2.4], StepLimits())
    steps = [t1 - t for t, t1, _ in attempts(controller, lambda h: next(errors), 2.4)]
    assert steps == pytest.approx([1, 0.2, 0.2, 2])


@given(
    stops=st.lists(st.floats(0.01, 10), min_size=1, max_size=5, unique=True),
    longest=st.floats(0.05, 20),
    good=st.floats(0.05, 5),
    sign=st.sampled_from([1, -1]),
)
def test_accepted_steps_meet_the_tolerance_and_land_on_every_stop(stops, longest, good, sign):
    stops = [sign * stop for stop in sorted(stops)]
    controller = AdaptiveController(1.0, 3, stops, StepLimits(max_step=longest))
    tried = attempts(controller, lambda h: (h / good) ** 3, stops[-1])
    times = [0, *(t1 for _, t1, is_accepted in tried if is_accepted)]
    assert set(stops) <= set(times)
    assert all(0 < sign * (b - a) <= min(longest, good) + 1e-12 for a, b in pairwise(times))
