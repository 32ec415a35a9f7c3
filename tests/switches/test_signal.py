"""`aca.Signal`, against NumPy, SciPy and finite differences."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import CubicHermiteSpline
from torch.utils._python_dispatch import TorchDispatchMode

import aca
from tests.helpers import assert_same, gradients_of, leaf

pytestmark = pytest.mark.usefixtures("float64")

KINDS = ["hold", "linear", "cubic"]


def reference(times, values, kind, t):
    """The value and the derivative of one channel."""
    times, values = (x[~np.isnan(values + times)] for x in (times, values))
    row, is_inside = np.searchsorted(times, t, "right") - 1, times[0] <= t < times[-1]
    if kind == "hold" or not is_inside:
        return values[max(row, 0)], 0.0
    if kind == "linear":
        return np.interp(t, times, values), np.diff(values)[row] / np.diff(times)[row]
    spline = CubicHermiteSpline(times, values, np.gradient(values, times))
    return float(spline(t)), float(spline(t, 1))


@settings(max_examples=60)
@given(
    st.integers(0, 10**6), st.sampled_from(KINDS), st.integers(1, 6), st.booleans(), st.booleans()
)
def test_interpolation(seed, kind, count, has_gaps, is_batch):
    rng = np.random.default_rng(seed)
    times, values = rng.uniform(0.1, 1, (count, 2)).cumsum(0), rng.normal(size=(count, 2, 3))
    if has_gaps:
        values[1:][rng.random(values[1:].shape) < 0.4] = np.nan
    if is_batch:
        times[count // 2 + 1 :, 1] = np.nan
    else:
        times[:, 1] = times[:, 0]
    signal = aca.Signal(times if is_batch else times[:, 0], values, kind)
    for t in [*rng.uniform(0, count, 3).tolist(), float(times[-1, 0]), float(times[0, 1])]:
        rows = [
            [reference(times[:, b], values[:, b, c], kind, t) for c in range(3)] for b in (0, 1)
        ]
        for time in (t, torch.tensor(t), leaf(t)):
            found = torch.stack([signal(time), signal.derivative(time)], -1)
            assert_same(found, torch.tensor(rows), 1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"per_sample": True}, {"method": "rodas5p"}, {"compile": True}]
)
@pytest.mark.filterwarnings("error:func runs eagerly")
def test_pulse_moves_a_system_at_rest(options, graphs):
    u = aca.Signal(torch.linspace(0, 10, 101), torch.eye(101)[30])
    z0 = torch.zeros(1), torch.zeros(1)
    solution = aca.solve(lambda t, z: (z[1], u(t) - z[1] - z[0]), z0, options, t1=5, rtol=1e-6)
    assert solution.z[0].item() == pytest.approx(0.04192, 1e-3)
    assert sum(abs(t - 3) < 1e-9 for t in solution.stats.step_times) == 1
    assert not any(abs(t - 4.3) < 1e-9 for t in solution.stats.step_times)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("use", ["value", "derivative", "delayed", "batch"])
@pytest.mark.mostly_slow(2)
@pytest.mark.mostly_slow(2)
def test_gradients_match_finite_differences(kind, use):
    shape = (4, 2) if use == "batch" else (4,)
    times = torch.tensor([0.2, 0.7, 1.1, 1.9]).reshape(4, *[1] * (len(shape) - 1)).expand(shape)
    inputs = [x.clone().requires_grad_() for x in (times, torch.randn(shape), torch.tensor(0.1))]

    def loss(times, values, delay):
        u = aca.Signal(times, values, kind)
        read = {"derivative": u.derivative, "delayed": lambda t: u(t - delay)}.get(use, u)
        z0 = torch.ones(shape[1:])
        return aca.solve(lambda t, z: read(t) - z, z0, t1=2.2, rtol=1e-7).z.square().sum()

    ways = [torch.randn_like(x) for x in inputs]
    found = sum(
        (x * way).sum() for x, way in zip(gradients_of(loss(*inputs), inputs), ways, strict=True)
    )
    with torch.no_grad():
        ahead, behind = (
            loss(*(x + s * way for x, way in zip(inputs, ways, strict=True))) for s in (1e-4, -1e-4)
        )
    assert found.item() == pytest.approx((ahead - behind).item() / 2e-4, rel=2e-3, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("ends", [(0, 3), (2.1, 0)])
def test_held_values_are_integrated_exactly(dtype, ends):
    values = torch.tensor([1.0, -2, 4], dtype=dtype, requires_grad=True)
    u = aca.Signal([0.1, 0.7, 2.1], values, "hold")
    solution = aca.solve(lambda t, z: u(t), torch.zeros((), dtype=dtype), t0=ends[0], t1=ends[1])
    expected = [0.7, 1.4, 0.9] if ends[1] else [-0.7, -1.4, 0]
    assert gradients_of(solution.z, [values])[0].tolist() == pytest.approx(expected, abs=1e-5)
    assert solution.stats.rejected == 0


def test_held_set_point_moves_a_sliding_thermostat():
    levels = leaf([1.0, 1.05, 0.5])
    goal = aca.Signal([0, 2, 3], levels, "hold")
    z = aca.solve(
        lambda t, z: torch.where(z < goal(t), 1.0, -1.0),
        torch.zeros(()),
        t_eval=[2.02, 2.5, 3.2, 4],
    ).z
    assert z.tolist() == pytest.approx([1.02, 1.05, 0.85, 0.5])
    found = torch.stack([gradients_of(x, [levels])[0] for x in z])
    assert_same(found, torch.eye(3)[[0, 1, 1, 2]], 1e-6)


def test_knots_are_no_doses_and_fixed_steps_keep_their_grid():
    u, calls = aca.Signal([0, 0.3, 0.6], [1, 2, 3], "hold"), []
    dose = {"jump_t": [0.5], "on_jump": lambda t, z, index: calls.append(index) or z + 10}
    assert aca.solve(lambda t, z: u(t), torch.zeros(()), dose).z == pytest.approx(12.1)
    assert calls == [0]
    stats = aca.solve(lambda t, z: u(t), torch.zeros(()), method="rk4", h=0.5).stats
    assert stats.step_times == [0, 0.5, 1]


class CountingElements(TorchDispatchMode):
    """Counts the operations that make a tensor as large as the signal."""

    def __init__(self, size):
        super().__init__()
        self.size, self.count = size, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        is_new = (
            isinstance(result, torch.Tensor)
            and not op.is_view
            and not op.__name__.startswith("add_")
        )
        self.count += is_new and result.layout == torch.strided and result.numel() >= self.size
        return result


@pytest.mark.parametrize("options", [{"method": "rk4", "h": 0.02}, {}, {"gradient": "stagewise"}])
def test_gradient_of_a_long_signal_costs_the_same_per_step(options):
    values = torch.randn(40_000, requires_grad=True)
    u = aca.Signal(torch.arange(40_000) / 10, values)

    def solve(t1, **more):
        return aca.solve(lambda t, z: u(t) - z, torch.ones(()), options | more, t1=t1).z

    counts = []
    for t1 in (0.2, 1.0):
        z = solve(t1)
        with CountingElements(len(values)) as counting:
            (found,) = torch.autograd.grad(z, values)
        counts.append(counting.count)
    assert counts[0] == counts[1] < 10
    assert_same(found, gradients_of(solve(1.0, gradient="backprop"), [values])[0], 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 2, 1], [1, 2, 3]), "sorted.*index 1"),
        (([0, 1, 1], [1, 2, 3]), "must not repeat"),
        (([0, 1], [1, 2, 3]), r"times has shape \[2\] and values \[3\]"),
        (([], []), "at least one sample"),
        (([0, math.nan], [1, 2]), "finite"),
        (([0, 1], [1, math.inf]), "finite"),
        (([0, 1], [math.nan, math.nan]), "no sample"),
        (([[0, 0], [1, math.nan], [2, 2]], torch.ones(3, 2)), "padded"),
        ((["a"], [1]), "numbers"),
        (([0], [1], "cubik"), "Did you mean 'cubic'"),
    ],
)
def test_bad_signal(arguments, message):
    with pytest.raises(aca.OptionError, match=message):
        aca.Signal(*arguments)


def test_is_a_module_that_can_be_stored():
    u = aca.Signal([0, 1, 2], torch.nn.Parameter(torch.tensor([0.0, math.nan, 4])))
    assert list(dict(u.named_parameters())) == ["values"]
    assert b"aca._" not in pickle.dumps(u)
    for other in (pickle.loads(pickle.dumps(u)), copy.deepcopy(u).float()):
        assert other(0.5).item() == 1
