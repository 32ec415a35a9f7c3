"""The loop alone, driven by a stepper that follows a script."""

import math
from dataclasses import replace

import pytest
import torch

import aca
from aca._errors import Interrupted
from aca._problem.build import build_problem
from aca._stats import Stats
from aca._stepping.scalar import Observer, ScalarLoop
from aca.solvers.stepper import Carry, Step, Stepping


class Scripted(Stepping, Observer):
    """Adds h to the state, reports the errors that it was given, and logs every call."""

    def __init__(self, errors, hands_on=True):
        self.errors, self.hands_on, self.calls = list(errors), hands_on, []

    def start(self, field, t, z):
        self.calls.append("start")
        return Carry(linearization="started")

    def step(self, field, interval, z, carry, choices=None):
        self.calls.append((interval.start, interval.h, carry.linearization))
        return Step(interval, z, [z[0] + interval.h], [])

    def error_size(self, field, step, tolerance):
        return self.errors.pop(0)

    def next_carry(self, step):
        return Carry(linearization="handed on") if self.hands_on else None


def run(stepper, observers=(), limits=None, **options):
    problem = build_problem(
        pytest.fail, torch.zeros((), dtype=torch.float64), aca.Options(**options)
    )
    problem = replace(problem, limits=replace(problem.limits, **(limits or {})))
    stats = Stats(step_times=[problem.timeline.start])
    loop = ScalarLoop(problem, problem.field, stepper, Carry(linearization="first"), observers)
    return list(loop.steps(stats)), stats


def test_fixed_steps_ask_for_no_error_and_chain_the_states():
    stepper = Scripted([])
    attempts, stats = run(stepper, method="euler", h=0.375)
    assert stepper.calls == [
        (0, 0.375, "first"),
        (0.375, 0.375, "handed on"),
        (0.75, 0.25, "handed on"),
    ]
    assert [attempt.step.z1[0].item() for attempt in attempts] == stats.step_times[1:]


def test_rejected_attempt_is_retried_from_the_same_state_and_carry():
    stepper = Scripted([math.inf, 1, 0, 0])
    attempts, stats = run(stepper, h=5, t1=5, safety=1)
    assert stepper.calls[:3] == [(0, 5, "first"), (0, 1, "first"), (1, 1, "handed on")]
    assert (stats.accepted, stats.rejected, stats.step_times) == (3, 1, [0, 1, 2, 5])
    assert attempts[-1].step.z1[0] == 5


@pytest.mark.parametrize(("hands_on", "starts"), [(True, 1), (False, 3)])
def test_stepper_starts_again_after_a_jump_or_if_it_hands_nothing_on(hands_on, starts):
    stepper = Scripted([], hands_on)
    run(stepper, method="euler", h=0.25, jump_t=[0.5])
    assert stepper.calls.count("start") == starts
    assert (0.5, 0.25, "started") in stepper.calls


def test_observers_see_every_attempt_in_order():
    seen = []

    class Watching(Observer):
        def before_attempt(self, t, h, z):
            seen.append((t, h))

        def after_attempt(self, attempt):
            seen.append(attempt.is_accepted)

    run(Scripted([math.inf, 0, 0, 0]), [Watching()], h=5, t1=-5)
    assert seen == [(0, -5), False, (0, -1), True, (-1, -1), True, (-2, -3), True]


@pytest.mark.parametrize(
    ("error", "options", "kind"),
    [
        (math.nan, {}, aca.NonFiniteError),
        (2, {"min_step": 0.1}, aca.StepSizeError),
        (1e9, {"t0": 1, "t1": 2}, aca.StepSizeError),
    ],
)
def test_hopeless_steps_end_the_loop(error, options, kind):
    with pytest.raises(Interrupted) as caught:
        run(Scripted([error] * 100), h=1, **options)
    assert caught.value.kind is kind
