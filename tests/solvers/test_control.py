"""The controllers alone, against scripted errors."""

import math
from itertools import islice, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aca.solvers import control
from aca.solvers.control import (
    AdaptiveController,
    ControllerState,
    GridController,
    StepLimits,
    uniform_grid,
)


def attempts(controller, error_of, end):
    t = 0.0
    while t != end:
        t1 = controller.propose(t)
        is_accepted = controller.accept(error_of(abs(t1 - t)))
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


@given(
    errors=st.lists(
        st.one_of(st.floats(0, 1e4), st.sampled_from([math.nan, math.inf])), min_size=1, max_size=40
    ),
    min_step=st.sampled_from([0.0, 0.01]),
)
def test_floats_and_tensors_take_the_same_steps(errors, min_step):
    def run(number):
        limits, t, found = StepLimits(min_step=min_step, max_step=2.0), number(1.0), []
        state = ControllerState.starting_at(number(0.1), limits)
        for error in errors:
            proposal = control.propose(t, number(100.0), state, limits)
            *verdict, state = control.accept_or_reject(t, proposal, number(error), state, 5, limits)
            t = proposal.end if verdict[0] else t
            found += map(float, [*proposal, *verdict, *state])
        return found

    on_tensors = run(lambda x: torch.tensor([x], dtype=torch.float64))
    assert run(float) == pytest.approx(on_tensors, rel=1e-9, abs=1e-14)


def test_grid_of_a_few_roundings_moves_on():
    h = 2.3 * math.ulp(1e9)
    times = [1e9, *islice(uniform_grid(1e9, h, [2e9], 1e-16), 200)]
    assert all(a < b for a, b in pairwise(times))
    assert times[-1] - 1e9 == pytest.approx(200 * h, rel=0.01)
