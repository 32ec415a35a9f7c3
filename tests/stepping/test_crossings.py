"""Every crossing of an event function is found, and none is found twice."""

import math
import re

import pytest
import torch

import aca
from tests.helpers import leaf

pytestmark = pytest.mark.usefixtures("float64")

G = 9.8
every_loop = pytest.mark.parametrize("per_sample", [False, True])
every_dtype = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)


def fall(t, z):
    return torch.stack([z[..., 1], torch.full_like(z[..., 1], -G)], -1)


def rise(t, z):
    return torch.ones_like(z)


def swing(t, z):
    return torch.stack([z[..., 1], -z[..., 0]], -1)


def unchanged(t, z, fired):
    return z


def thrown(speed):
    return torch.stack([torch.zeros(()), speed])[None]


def bounce(heights, restitution, floor=0.0, dtype=torch.float64, **options):
    def on_event(t, z, fired):
        return torch.stack([z[:, 0], torch.where(fired, -restitution * z[:, 1], z[:, 1])], -1)

    z0 = torch.tensor([[floor + height, 0] for height in heights], dtype=dtype)
    return aca.solve(fall, z0, event=lambda t, z: z[:, 0] - floor, on_event=on_event, **options)


def bounce_times(height, restitution, count):
    flights = 2 * restitution ** torch.arange(count)
    return (math.sqrt(2 * height / G) * (flights.cumsum(0) - 1)).tolist()


# Events that end the solve


@every_loop
def test_ball_launched_from_the_floor(per_sample):
    speed, options = leaf(7.0), {"event": lambda t, z: z[:, 0], "per_sample": per_sample, "t1": 3}
    assert aca.solve(fall, thrown(speed), options).event_t == 0
    event_t = aca.solve(fall, thrown(speed), options, event_direction=-1).event_t
    event_t.backward()
    assert (event_t.item(), speed.grad.item()) == pytest.approx((1.428571, 0.2040816))


@every_loop
@pytest.mark.parametrize("steps", [{}, {"method": "rk4", "h": 3}, {"method": "rodas5p"}], ids=str)
def test_two_crossings_within_a_step(per_sample, steps):
    speed, options = leaf(12.0), steps | {"per_sample": per_sample, "t1": 3}
    solution = aca.solve(fall, thrown(speed), options, event=lambda t, z: z[:, 0] - 7)
    solution.event_t.backward()
    assert (solution.event_t.item(), speed.grad.item()) == pytest.approx((0.9583999, -0.3675296))
    assert solution.event_times.flatten().tolist() == [solution.event_t.item()]


@every_loop
@pytest.mark.parametrize("depth", [1e-2, 1e-8, -1e-8])
def test_ball_that_just_reaches_a_height_or_just_misses_it(per_sample, depth):
    options = {"event": lambda t, z: z[:, 0] - (72 / G - depth), "per_sample": per_sample}
    times = aca.solve(fall, thrown(leaf(12.0)), options, method="rk4", h=3, t1=3).event_times
    expected = [12 / G - math.sqrt(2 * depth / G)] if depth > 0 else []
    assert times.flatten().tolist() == pytest.approx(expected, abs=1e-9)


@every_loop
@pytest.mark.parametrize(("direction", "level"), [(0, 0.2), ([-1, 0], 0.6), ([1, -1], 0.2)])
def test_direction_of_each_component(per_sample, direction, level):
    options = {"event": lambda t, z: z - torch.tensor([0.2, 0.6]), "event_direction": direction}
    event_t = aca.solve(rise, torch.zeros(1, 1), options, per_sample=per_sample).event_t
    assert event_t.item() == pytest.approx(level)


@every_loop
def test_near_miss_does_not_hide_a_later_dip(per_sample):
    def event(t, z):
        return torch.cat([(z - 0.3) ** 2 + (z - 0.3) ** 3 + 1e-12, (z - 0.55) ** 2 - 1e-4], -1)

    options = {"method": "euler", "h": 1, "per_sample": per_sample}
    times = aca.solve(rise, torch.zeros(1, 1), options, event=event).event_times
    assert times.flatten().tolist() == pytest.approx([0.54])


# Events with a reset


@every_dtype
@pytest.mark.parametrize(("floor", "direction"), [(0, 0), (0.3, -1), (-100, 0)])
@pytest.mark.parametrize(("restitution", "count"), [(1, 3), (0.5, 3), (0.1, 2)])
def test_ball_needs_no_nudge(dtype, floor, restitution, count, direction):
    *expected, following = bounce_times(3, restitution, count + 1)
    t1 = (expected[-1] + following) / 2
    solution = bounce([3], restitution, floor, dtype, t1=t1, event_direction=direction)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    assert solution.event_times.tolist() == pytest.approx(expected, rel=tolerance)
    assert solution.z[0, 0] > floor


@every_dtype
@pytest.mark.parametrize(("floor", "direction"), [(0, -1), (0.3, 0)])
@pytest.mark.parametrize("restitution", [0.1, pytest.param(0.8, marks=pytest.mark.slow)])
def test_bounces_that_pile_up(dtype, floor, direction, restitution):
    with pytest.raises(aca.SolveError, match="pile up") as caught:
        bounce([3], restitution, floor, dtype, t1=8, event_direction=direction)
    assert caught.value.t == pytest.approx(bounce_times(3, restitution, 200)[-1], rel=1e-2)


def test_error_gives_the_time_at_which_the_bounces_pile_up():
    with pytest.raises(aca.SolveError, match=r"pile up near t=7\.04214") as caught:
        bounce([3], 0.8, t1=8)
    assert caught.value.stats.accepted < 200


def test_pile_up_fails_only_its_own_sample():
    solution = bounce([0.1, 3], 0.1, t1=0.9, per_sample=True, on_failure="stop")
    assert solution.failed.tolist() == [True, False]
    assert solution.event_times[:2, 1].tolist() == pytest.approx(
        [bounce_times(3, 0.1, 1)[0], math.nan], nan_ok=True
    )


def test_two_identical_balls_fire_together_once():
    solution = bounce([3, 3], 0.8, t1=2.5)
    assert solution.event_times.tolist() == pytest.approx(bounce_times(3, 0.8, 2))
    assert torch.equal(solution.z[0], solution.z[1])
    assert solution.z[0, 0] > 0


@every_dtype
def test_many_balls_in_one_state(dtype):
    heights = [1, 1.001, 1.3, 2, 2.5, 3]
    times = bounce(heights, 0.8, 0.3, dtype, t1=2).event_times
    expected = sorted(t for height in heights for t in bounce_times(height, 0.8, 9) if t < 2)
    assert times.tolist() == pytest.approx(expected, rel=1e-5)


@every_dtype
@every_loop
@pytest.mark.parametrize(("direction", "thirds"), [(0, [1, 5, 7]), (-1, [1, 7]), (1, [5])])
def test_reset_that_leaves_the_state_alone(dtype, per_sample, direction, thirds):
    options = {"event": lambda t, z: z[:, 0] - 0.5, "on_event": unchanged, "per_sample": per_sample}
    z0 = torch.tensor([[1, 0]], dtype=dtype)
    times = aca.solve(swing, z0, options, t1=8, rtol=1e-5, event_direction=direction).event_times
    assert times.flatten().tolist() == pytest.approx([n * math.pi / 3 for n in thirds], rel=1e-4)


@every_dtype
@pytest.mark.parametrize(
    "steps", [{"step_t": [0.25, 0.5]}, {"method": "euler", "h": 0.25}], ids=str
)
def test_events_on_step_times_fire_once(dtype, steps):
    alarms, seen = torch.tensor([0.5, 0, 0.25, 0.5], dtype=dtype), []

    def on_event(t, z, fired):
        seen.append(fired.nonzero().flatten().tolist())
        return z + 10 * fired.sum()

    options = steps | {"event": lambda t, z: t - alarms, "on_event": on_event}
    solution = aca.solve(rise, torch.zeros((), dtype=dtype), options)
    assert solution.event_times.tolist() == pytest.approx([0, 0.25, 0.5])
    assert seen == [[1], [2], [0, 3]]
    assert solution.z.item() == pytest.approx(41)


@pytest.mark.parametrize("steps", [{}, {"method": "euler", "h": 0.25}], ids=str)
def test_event_and_jump_at_one_time_are_both_applied(steps):
    options = steps | {"jump_t": [0.5], "on_jump": lambda t, z, index: z + 10}
    options |= {"event": lambda t, z: t - 0.5, "on_event": lambda t, z, fired: z + 100}
    assert aca.solve(rise, torch.zeros(()), options).z.item() == pytest.approx(111)


def test_jump_across_zero_is_not_a_crossing():
    options = {"jump_t": [0.25], "on_jump": lambda t, z, index: z + 1, "event": lambda t, z: z - 1}
    assert aca.solve(rise, torch.zeros(()), options).event_t is None


@pytest.mark.parametrize("steps", [{"max_step": 0.5}, {"method": "euler", "h": 0.7}], ids=str)
def test_periodic_event_in_time(steps):
    options = steps | {"event": lambda t, z: torch.sin(10 * t), "on_event": unchanged}
    times = aca.solve(rise, torch.zeros(()), options, t1=3).event_times
    assert times.tolist() == pytest.approx([n * math.pi / 10 for n in range(10)])


@every_dtype
@pytest.mark.parametrize(("floor", "restitution"), [(0, 0), (0.3, 0)])
def test_ball_that_stops_dead_does_not_sink_through_the_floor(dtype, floor, restitution):
    with pytest.raises(aca.SolveError, match="pile up"):
        bounce([3], restitution, floor, dtype, t1=2)


@pytest.mark.parametrize("direction", [0, -1])
def test_ball_that_is_held_at_rest_and_launched_again(direction):
    """The last element switches gravity off."""
    solution = aca.solve(
        lambda t, z: torch.stack([z[1], -G * z[2], 0 * z[2]]),
        torch.tensor([3.3, 0, 1]),
        t1=5,
        event=lambda t, z: z[0] - 0.3,
        event_direction=direction,
        on_event=lambda t, z, fired: z * torch.tensor([1, 0, 0]),
        jump_t=[2],
        on_jump=lambda t, z, index: z + torch.tensor([0, G / 2, 1]),
    )
    assert solution.event_times.tolist() == pytest.approx([math.sqrt(6 / G), 3])


@every_dtype
def test_thermostat_whose_reset_switches_the_event(dtype):
    solution = aca.solve(
        lambda t, z: torch.stack([z[1], 0 * z[1]]),
        torch.tensor([20.5, 1], dtype=dtype),
        t1=4,
        event=lambda t, z: torch.where(z[1] > 0, z[0] - 21, z[0] - 20),
        on_event=lambda t, z, fired: torch.stack([z[0], -z[1]]),
    )
    assert solution.event_times.tolist() == pytest.approx([0.5, 1.5, 2.5, 3.5], rel=1e-4)


def test_three_crossings_between_two_nodes_of_a_step():
    options = {"event": lambda t, z: (z - 0.26) * (z - 0.3) * (z - 0.36), "on_event": unchanged}
    times = aca.solve(rise, torch.zeros(()), options, method="euler", h=1).event_times
    assert times.tolist() == pytest.approx([0.26, 0.3, 0.36])


@pytest.mark.parametrize(("dtype", "restitution"), [(torch.float64, 0), (torch.float32, 1e-7)])
def test_short_step_after_a_dead_bounce_does_not_let_the_ball_through(dtype, restitution):
    just_after = math.sqrt(6 / G) + (1e-9 if dtype == torch.float64 else 1e-4)
    with pytest.raises(aca.SolveError, match="pile up"):
        bounce([3], restitution, 0.3, dtype, method="rk4", grid=[0, just_after, 2])


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-4])
def test_short_step_after_a_slow_crossing_does_not_repeat_it(gap):
    options = {"method": "euler", "event": lambda t, z: z - 100, "on_event": unchanged}
    z0, func = torch.tensor(99.99).float(), lambda t, z: torch.full_like(z, 0.01)
    (first,) = aca.solve(func, z0, options, grid=[0, 1.1, 2]).event_times.tolist()
    times = aca.solve(func, z0, options, grid=[0, first + gap, 2]).event_times
    assert times.tolist() == pytest.approx([1], abs=2e-3)


@pytest.mark.parametrize("options", [{}, {"method": "rk4", "h": 7.0}])
def test_event_that_oscillates_faster_than_the_state_fires_each_time(options):
    solution = aca.solve(
        lambda t, z: -0.01 * z,
        torch.ones(()),
        options,
        t0=0.1,
        t1=20.5,
        event=lambda t, z: torch.sin(2 * math.pi * t),
        event_direction=1,
        on_event=lambda t, z, fired: z + 1,
    )
    assert solution.event_times.tolist() == pytest.approx(list(range(1, 21)))
    assert solution.z.item() == pytest.approx(18.942, 1e-4)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("t1", [100, math.inf])
def test_first_of_many_ripples_that_reaches_zero_ends_the_solve(t1, per_sample):
    solution = aca.solve(
        lambda t, z: 0.01 + 0 * z,
        torch.zeros(1),
        t1=t1,
        per_sample=per_sample,
        event=lambda t, z: z + torch.sin(2 * math.pi * t) - 1.05,
    )
    assert solution.event_t.item() == pytest.approx(5.239, 1e-4)


SAWTEETH = {
    "time": lambda t, z: t % 0.4,
    "falling": lambda t, z: 0.4 - t % 0.4,
    "floor": lambda t, z: t / 0.4 - (t / 0.4).floor(),
    "state": lambda t, z: z[:, 0] % 0.3,
    "beside another": lambda t, z: torch.stack([t % 0.4 + 1e-3, t % 0.4], -1),
    "shifted": lambda t, z: (t + 100) % 0.4,
}


@every_dtype
@pytest.mark.parametrize("reset", [{}, {"on_event": unchanged}, {"per_sample": True}], ids=list)
@pytest.mark.parametrize("event", SAWTEETH.values(), ids=SAWTEETH)
def test_event_that_meets_zero_only_at_a_jump_fires_or_is_refused(event, reset, dtype):
    z0 = torch.full((1, 1), 0.1, dtype=dtype)
    try:
        solution = aca.solve(lambda t, z: z, z0, reset, t0=0.1, t1=5, event=event)
    except aca.OptionError as error:
        assert re.search("keeps its sign.*jump_t", str(error))  # noqa: PT017
    else:  # a node has fallen on the zero itself
        assert "on_event" not in reset
        first = 0.1 + math.log(3) if event is SAWTEETH["state"] else 0.4
        assert solution.event_t.item() == pytest.approx(first, 1e-4)


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (lambda t, z: t % 0.4 + 0.01, None),
        (lambda t, z: torch.where(t < 1, 1.0, 1.01 - t), 1.01),
        (lambda t, z: torch.stack([t - 0.39, t % 0.4]), 0.39),
    ],
    ids=["stays clear", "armed late", "ended before"],
)
def test_other_jumps_of_an_event_are_taken(event, expected):
    solution = aca.solve(rise, torch.zeros(()), t0=0.1, t1=2, event=event)
    assert solution.event_t == (expected and pytest.approx(expected))


@every_loop
def test_event_far_from_zero_is_not_rough_for_its_rounding(per_sample):
    z0 = torch.full((1,), 101325, dtype=torch.float32)
    solution = aca.solve(rise, z0, t1=3, event=lambda t, z: z - 101326, per_sample=per_sample)
    assert solution.event_t.item() == pytest.approx(1, abs=0.03)  # four roundings of z
    assert solution.stats.accepted < 10


def test_event_may_change_its_shape_but_not_its_size():
    def solve(later):
        def event(t, y):
            return (y - 0.5).reshape(1) if t == 0 else (y - 0.5).expand(later)

        return aca.odeint_event(lambda t, y: -y, torch.ones(()), torch.zeros(()), event_fn=event)

    assert solve(())[0].item() == pytest.approx(math.log(2))
    with pytest.raises(aca.OptionError, match=r"shape \[1\], and later \[2\]"):
        solve((2,))


@pytest.mark.parametrize("level", [0.05, 0.001])
def test_crossing_just_after_a_leap_is_found(level):
    options = {"event": lambda t, z: t % 0.4 - level, "on_event": unchanged, "event_direction": 1}
    times = aca.solve(lambda t, z: -z, torch.ones(()), options, t0=0.1, t1=5).event_times
    assert times.tolist() == pytest.approx([0.4 * n + level for n in range(1, 13)])


@every_loop
@pytest.mark.parametrize("until", [0, 1e-6])
def test_guard_against_firing_at_the_start(until, per_sample):
    def event(t, z):
        return torch.where(t > until, z[:, 0], 1.0)

    solution = aca.solve(fall, thrown(torch.tensor(G)), t1=5, event=event, per_sample=per_sample)
    assert solution.event_t.item() == pytest.approx(2)
