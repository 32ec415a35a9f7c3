"""`aca.Signal`, against NumPy, SciPy and finite differences."""

import copy
import datetime
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import CubicHermiteSpline
from torch.utils._python_dispatch import TorchDispatchMode

import aca
from benchmarks.memory import measure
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
    assert not any(abs(t - 1.3) < 1e-9 for t in solution.stats.step_times)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("use", ["value", "derivative", "delayed", "batch"])
@pytest.mark.mostly_slow(11)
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
@pytest.mark.mostly_slow(3)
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
        (([0, 1], [None, "2"]), "numbers"),
        (([0, None], [1, 2]), "times must be finite"),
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


def test_signals_saved_in_format_1_still_open():
    path = Path(__file__).parents[1] / "saved" / "signals-format-1.pt"
    signals = torch.load(path)
    found = {name: u(1.5).tolist() for name, u in signals.items()}
    # The last had its gap filled before it was saved.
    assert found == {"plain": 2, "gaps": 3.9375, "batch": [2, 1], "stale": 2}
    assert [name for name, _ in signals["gaps"].named_parameters()] == ["values"]
    assert [name for name, _ in signals["batch"].named_buffers()] == ["times", "values"]


def test_times_stay_precise_in_a_model_of_half_precision():
    u = aca.Signal([1000, 1001, 1002], [0, 4, 0]).to(torch.bfloat16)
    assert u(torch.tensor(1000.5)).item() == 2
    assert u.values.dtype == torch.bfloat16


# Samples that change


def write_in_inference_mode(u, name, new):
    with torch.inference_mode():
        getattr(u, name).copy_(new)


CHANGES = {
    "load": lambda u, name, new: u.load_state_dict({name: new}, strict=False),
    "load and assign": lambda u, name, new: u.load_state_dict({name: new}, False, assign=True),
    "assign": setattr,
    "assign a list": lambda u, name, new: setattr(u, name, new.tolist()),
    "assign a parameter": lambda u, name, new: setattr(u, name, torch.nn.Parameter(new)),
    "write": lambda u, name, new: getattr(u, name).copy_(new),
    "write in inference mode": write_in_inference_mode,
    "write through NumPy": lambda u, name, new: np.copyto(getattr(u, name).numpy(), new.numpy()),
}
every_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
PATTERNS = [[0, math.nan, 0, 0], [0, 4, 0, 0], [0, math.nan, math.nan, 3], [0, 4, math.nan, 3]]


@every_change
@pytest.mark.parametrize("kind", KINDS)
def test_missing_values_change(change, kind):
    times = np.arange(4.0)
    u = aca.Signal(times, PATTERNS[-1], kind)
    for values in np.array(PATTERNS):
        change(u, "values", torch.tensor(values))
        for t in (1.0, 1.5, 2.5):
            expected, _ = reference(times, values, kind, t)
            assert u(torch.tensor([t])).item() == pytest.approx(expected)
            assert u(t).item() == pytest.approx(expected)


@every_change
def test_times_change(change):
    u = aca.Signal([[0, 0], [1, 1], [2, math.nan]], [[0, 0], [2, 2], [6, 6]])
    assert u(1.5).tolist() == [4, 2]
    change(u, "times", torch.tensor([[0, 0], [1, 1], [math.nan, 3]]))
    assert u(1.5).tolist() == [2, 3]


@every_change
def test_times_that_are_no_longer_sorted(change):
    u = aca.Signal([0, 1, 2], [0, 4, 0])
    change(u, "times", torch.tensor([0.0, 2, 1]))
    with pytest.raises(aca.OptionError, match="sorted"):
        aca.solve(lambda t, z: u(t), torch.zeros(()))


def test_assigned_integers_are_interpolated():
    u = aca.Signal([0, 1], [0, None])
    u.values = torch.tensor([0, 3])
    assert u(0.5).item() == 1.5


@pytest.mark.parametrize(("length", "change"), [(4, "load"), (40_000, "write through NumPy")])
@pytest.mark.parametrize("options", [{}, {"per_sample": True}, {"compile": True}])
@pytest.mark.filterwarnings("error:func runs eagerly")
@pytest.mark.mostly_slow(4)
def test_solve_follows_the_missing_values(length, change, options, graphs):
    u, k = aca.Signal(torch.arange(length), torch.zeros(length)), leaf(1.0)
    for first_values, area in zip(PATTERNS, (0, 4, 4.5, 9), strict=True):
        values = torch.cat([torch.tensor(first_values), torch.zeros(length - 4)])
        CHANGES[change](u, "values", values)
        field = lambda t, z: k * u(t).expand(1)  # noqa: E731
        z = aca.solve(field, torch.zeros(1), options, t1=3, method="heun_euler", rtol=1, atol=1).z
        assert [z.item(), gradients_of(z, [k])[0].item()] == pytest.approx([area, area])


def test_backward_pass_has_the_values_of_the_forward_pass():
    u, k = aca.Signal([0, 1, 2, 3], PATTERNS[2]), leaf(1.0)
    z = aca.solve(lambda t, z: k * u(t), torch.zeros(()), t1=3).z
    u.load_state_dict({"values": torch.tensor(PATTERNS[3])}, strict=False)
    assert u(1.0).item() == 4
    assert gradients_of(z, [k])[0].item() == pytest.approx(4.5)


@pytest.mark.parametrize("kind", KINDS)
def test_values_that_are_passed_in_have_their_own_gaps(kind):
    u, t = aca.Signal([0, 1, 2, 3], [1, 1, 1, 1], kind), torch.tensor(1.5)
    table = torch.tensor([*PATTERNS, [math.nan, math.nan, 2, math.nan]])
    expected = [reference(np.arange(4.0), values, kind, 1.5)[0] for values in table.numpy()]

    def read(values):
        return torch.func.functional_call(u, {"values": values}, t)

    assert [read(values).item() for values in table] == pytest.approx(expected)
    assert torch.func.vmap(read)(table).tolist() == pytest.approx(expected)
    values = [torch.func.grad_and_value(read)(values)[1].item() for values in table]
    assert values == pytest.approx(expected)


def test_compiled_signal_follows_the_values_that_are_written():
    u, t = aca.Signal([0, 1, 2, 3], PATTERNS[1]), torch.tensor(1.0)
    compiled = torch.compile(u, fullgraph=True, backend="eager")
    assert compiled(t).item() == 4
    u.values.copy_(torch.tensor(PATTERNS[2]))
    assert compiled(t).item() == 1


def test_exported_signal_follows_the_values_that_it_loads():
    u, t = aca.Signal([0, 1, 2, 3], PATTERNS[1]), torch.tensor(1.0)
    exported = torch.export.export(u, (t,)).module()
    exported.load_state_dict({"times": u.times, "values": torch.tensor(PATTERNS[2])})
    assert exported(t).item() == 1


# What users have their samples in


class NAType:
    """As pandas calls the type of its missing value."""


MASKED = np.ma.masked_equal([0.0, -9999, 4], -9999)


@pytest.mark.parametrize(
    "values",
    [
        MASKED,
        MASKED.astype(int),
        list(MASKED),
        list(MASKED[:, None]),
        [0, None, 4],
        [[0], [None], [4]],
        [[0], None, [4]],
        [torch.zeros(1), None, torch.tensor([4.0])],
        np.array([0, None, 4]),
        np.array([0, NAType(), 4]),
    ],
)
def test_ways_to_mark_a_missing_value(values):
    assert aca.Signal([0, 1, 2], values)(1.0).item() == 2


def test_masked_times_are_padding():
    times = np.ma.masked_equal([[0, 0], [1, 1], [2, 9999]], 9999)
    assert aca.Signal(times, [[0, 0], [2, 2], [6, 6]])(1.5).tolist() == [4, 2]


DAYS = np.array(["2024-02-28", "2024-03-01"], "datetime64[D]")


@pytest.mark.parametrize(
    "x",
    [
        DAYS,
        DAYS.astype("datetime64[ns]"),
        DAYS - DAYS[0],
        DAYS.tolist(),
        [datetime.datetime(2024, 2, 28), datetime.datetime(2024, 3, 1)],
        (DAYS - DAYS[0]).tolist(),
    ],
)
def test_dates_are_refused_with_a_conversion_that_works(x):
    with pytest.raises(aca.OptionError, match="times must be numbers") as caught:
        aca.Signal(x, [0, 1])
    conversion = str(caught.value).partition("pass ")[2].partition(" in place of x")[0]
    seconds = eval(conversion, {"x": x, "np": np})
    assert aca.Signal(seconds, [0, 1]).times.tolist() == [0, 2 * 86400]


# Long signals


@pytest.mark.parametrize("options", [{}, {"per_sample": True}])
@pytest.mark.parametrize("delay", [0, 0.001])
@pytest.mark.mostly_slow(3)
def test_too_many_samples_within_the_span_are_refused_at_once(options, delay):
    u = aca.Signal(torch.linspace(0, 1, 10**5), torch.randn(10**5))
    with pytest.raises(aca.StepLimitError, match=r"1e\+05 steps set by .* a Signal") as caught:
        aca.solve(lambda t, z: u(t - delay if delay else t) - z, torch.ones(1), options)
    assert caught.value.stats.accepted == 0


def test_rows_without_any_observation_cost_no_step():
    values = torch.full((1001,), math.nan)
    values[::500] = torch.tensor([0.0, 2, 0])
    u = aca.Signal(torch.linspace(0, 1, 1001), values)
    solution = aca.solve(lambda t, z: u(t), torch.zeros(()))
    assert solution.z.item() == pytest.approx(1)
    assert solution.stats.accepted < 100


@pytest.mark.parametrize("use", ["plain", "gaps", "backwards", "delayed", "per_sample", "batch"])
def test_solve_over_a_few_samples_of_a_long_signal_costs_what_they_do(use):
    length, first = 200_000, 1000
    times, values = torch.arange(length) / 8, torch.randn(length, dtype=torch.float32)
    if use == "gaps":
        values[1::3] = math.nan
    if use == "batch":
        times, values = (torch.stack([x, x + 0.01], 1) for x in (times, values))
    ends = [first / 8 + 0.01, first / 8 + 0.4][:: -1 if use == "backwards" else 1]
    k = torch.tensor(0.5, dtype=torch.float32, requires_grad=True)

    def train(u, results):
        field = lambda t, z: u(t - k / 8 if use == "delayed" else t) - k * z  # noqa: E731
        options = {"t0": ends[0], "t1": ends[1], "per_sample": use in ("per_sample", "batch")}
        solution = aca.solve(field, torch.ones(2, dtype=torch.float32), options, rtol=1e-2)
        results += [solution.z.detach(), *gradients_of(solution.z.sum(), [k])]

    near = slice(first - 10, first + 10)
    of_long, of_short = [], []
    long, short = aca.Signal(times, values), aca.Signal(times[near], values[near])
    peak = measure(lambda: train(long, of_long), torch.device("cpu")).peak
    train(short, of_short)
    assert peak < length / 2  # less than any tensor with an element for each sample
    assert_same(of_long, of_short)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_search_of_a_long_signal(dtype):
    times = np.random.default_rng(0).uniform(0.1, 1, 16**4).cumsum()
    u = aca.Signal(times, np.arange(16.0**4), "hold")
    t = torch.tensor([-1, *times[[0, 31, 32, 32767, 32768, -2, -1]], 777.7, 1e9], dtype=dtype)
    counts = np.searchsorted(times.astype(t.numpy().dtype), t.numpy(), "right")
    assert u(t).tolist() == np.maximum(counts - 1, 0).tolist()
