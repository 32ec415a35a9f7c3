"""With no option set, values and gradients are the ODE's own."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aca
from benchmarks.models import KINKS, SMOOTH, WEIGHTS, Model
from tests.helpers import leaf, quick

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("error::UserWarning", "ignore:Under torch.func"),
]

MODELS = SMOOTH | KINKS


def by_solve(**options):
    return lambda func, z0, times: aca.solve(func, z0, options, t_eval=times).z


def per_sample(func, z0, times):
    return aca.solve(func, z0.expand(2, -1), t_eval=times, per_sample=True).z[:, 0]


def by_odeint(func, z0, times):
    return aca.odeint(func, z0, torch.cat([times[:1] * 0, times]))[1:]


def gradient(model, solver=None, dtype=torch.float64, create_graph=False, transform=None):
    z0, p, times, weights = (
        torch.tensor(x, dtype=dtype) for x in (model.z0, model.p, model.times, WEIGHTS)
    )

    def loss(p):
        return (solver or by_solve())(lambda t, z: model.func(t, z, p), z0, times)[:, 0] @ weights

    if transform:
        return transform(loss)(p).numpy()
    (found,) = torch.autograd.grad(loss(p.requires_grad_()), p, create_graph=create_graph)
    return found.detach().numpy()


PATHS = {
    "solve": {},
    "float32": {"dtype": torch.float32},
    "odeint": {"solver": by_odeint},
    "odeint float32": {"solver": by_odeint, "dtype": torch.float32},
    "tsit5": {"solver": by_solve(method="tsit5")},
    "per_sample": {"solver": per_sample},
    "checkpoints": {"solver": by_solve(checkpoints=4)},
    "native": {"solver": by_solve(compile="native")},
    "native rodas5p": {"solver": by_solve(compile="native", method="rodas5p")},
    "create_graph": {"create_graph": True},
    "dopri8": {"solver": by_solve(method="dopri8")},
    "rodas5p": {"solver": by_solve(method="rodas5p")},
    "jacfwd": {"transform": torch.func.jacfwd},
}
ONLY_SMOOTH = ("dopri8", "rodas5p", "native rodas5p", "jacfwd")
HARDEST = ("saturation",)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        pytest.param(
            name, path, marks=[] if path == "solve" or name in HARDEST else pytest.mark.slow
        )
        for name in MODELS
        for path in PATHS
        if name in SMOOTH or path not in ONLY_SMOOTH
    ],
)
@pytest.mark.mostly_slow(11)
def test_textbook_model(name, path):
    assert MODELS[name].error(gradient(MODELS[name], **PATHS[path])) < 0.01


@settings(max_examples=4)
@given(
    seed=st.integers(0, 10**6),
    amplitude=st.sampled_from([0, 1e-8, 1e-3, 1]),
    frequency=st.floats(0.5, 25),
    size=st.sampled_from([0, 0.1, 2]),
    method=st.sampled_from(["dopri5", "tsit5", "dopri8"]),
)
def test_nonlinear_forced_systems_match_scipy(seed, amplitude, frequency, size, method):
    rng = np.random.default_rng(seed)
    coupling = (2 * rng.standard_normal((3, 3))).tolist()

    def field(xp, t, z, p):
        drives = [sum(a * xp.sin(x) for a, x in zip(row, z, strict=True)) for row in coupling]
        slopes = [p[0] * drive - p[1] * x - 0.1 * x**3 for drive, x in zip(drives, z, strict=True)]
        return [slopes[0] + p[2] * xp.cos(frequency * t), *slopes[1:]]

    model = Model(field, size * rng.standard_normal(3), [1, rng.uniform(0.5, 6), amplitude], 3)
    assert model.error(gradient(model, by_solve(method=method))) < 0.01


def assert_right(found, expected, tolerance=0.01):
    assert [x.item() for x in found] == pytest.approx(expected, rel=tolerance, abs=0)


def slope(func, z0, wrt, element=(), **options):
    return torch.autograd.grad(aca.solve(func, z0, options).z[element], wrt)


def test_weak_seasonal_forcing():
    w = leaf(0.01)
    func = lambda t, z: (0.3 + w * torch.sin(2 * math.pi * t)) * z  # noqa: E731
    assert_right(slope(func, torch.tensor(1.0), w, t1=5.5), [1.663])


def fed_ring(source, solver=aca.odesolve_adjoint):
    def func(t, u):
        return 10 * (u.roll(1) + u.roll(-1) - 2 * u) - 0.5 * u + source * (torch.arange(32) == 3)

    return solver(func, torch.ones(32), t1=2)[3]


@pytest.mark.parametrize(
    "derivative",
    [
        lambda s: torch.autograd.grad(fed_ring(s.requires_grad_(), aca.odesolve), s)[0],
        lambda s: torch.autograd.functional.jacobian(fed_ring, s, create_graph=True),
        lambda s: torch.autograd.functional.jacobian(fed_ring, s, vectorize=True),
        torch.func.jacfwd(fed_ring),
        torch.func.grad(fed_ring),
    ],
)
@pytest.mark.mostly_slow(3)
def test_uniform_ring(derivative):
    assert_right([derivative(torch.tensor(0.0))], [0.18698])


def test_one_stiff_spring_among_thousands():
    k = torch.tensor([30.0] + [0.1] * 4095, requires_grad=True)
    x, _ = aca.solve(lambda t, z: (z[1], -k * z[0]), (torch.ones(4096), torch.zeros(4096)), t1=10).z
    assert_right([x[0], torch.autograd.grad(x[0], k)[0][0]], [-0.20417, 0.89364])


@pytest.mark.parametrize("options", [{}, {"per_sample": True}, {"method": "rodas5p"}])
def test_tiny_units(options):
    k = leaf(1.0)
    z = aca.solve(lambda t, z: -k * z, torch.tensor([1e-9]), options, t1=5).z
    assert_right([z, *torch.autograd.grad(z, k)], [6.738e-12, -3.369e-11])


@pytest.mark.parametrize("options", [{}, {"per_sample": True}, {"method": "dopri8"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_solve_at_rest_does_not_step_over_its_input(options, dtype):
    func = lambda t, z: torch.exp(-(((t - 6) / 0.3) ** 2)) - 0.3 * z  # noqa: E731
    assert_right(aca.solve(func, torch.zeros(1, dtype=dtype), options, t1=10).z, [0.16048])


def test_saturated_decay_stops_at_zero():
    assert abs(aca.solve(lambda t, z: -z / (0.01 + z), torch.tensor(2.0), t1=5).z) < 1e-6


def test_weak_error_estimates():
    z = aca.solve(lambda t, z: -z, torch.tensor(1.0), t1=5, method="fehlberg2").z
    assert_right([z], [math.exp(-5)])
    z0 = leaf(0.0)
    found = slope(lambda t, z: -z, z0, z0, t1=5, method="bosh3", gradient_rtol=1e-5)
    assert_right(found, [math.exp(-5)], 1e-3)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("method", quick(["rkc", "rodas5p"], "rkc"))
def test_stiff_methods_resolve_the_modes_that_a_uniform_state_lacks(method, compiles):
    def func(t, u):
        return 20 * (u.roll(1) + u.roll(-1) - 2 * u) + u * (1 - u)

    u0 = torch.full((64,), 0.4, requires_grad=True)
    assert_right([slope(func, u0, u0, 0, method=method, compile=compiles)[0][0]], [0.060417])


@pytest.mark.parametrize(
    ("t1", "expected"), quick([(400, 0.0003628), (1200, -0.001079)], (400, 0.0003628))
)
def test_relaxation_oscillator(t1, expected):
    mu = leaf(1000.0)
    func = lambda t, z: torch.stack([z[1], mu * (1 - z[0] ** 2) * z[1] - z[0]])  # noqa: E731
    found = slope(func, torch.tensor([2.0, 0]), mu, 0, t1=t1, method="rodas5p")
    assert_right(found, [expected], 0.02)


@pytest.mark.parametrize("count", quick([10, 300], 10))
def test_many_resets(count):
    k = leaf(1.0)
    resets = {"event": lambda t, z: z - 0.5, "on_event": lambda t, z, _: 2 * z, "max_events": count}
    solution = aca.solve(lambda t, z: -k * z, torch.tensor(1.0), resets, t1=math.inf)
    assert_right(
        torch.autograd.grad(solution.event_times.mean(), k), [-math.log(2) * (count + 1) / 2]
    )


def test_stiff_transients_of_the_cotangent_are_not_resolved():
    log_k = torch.tensor([1e-8, 1e4, 10]).log().requires_grad_()

    def func(t, z):
        flows = log_k.exp() * z
        return flows.roll(1) - flows

    options = {"method": "rodas5p", "rtol": 1e-6, "atol": 1e-8, "t0": 0}
    solution = aca.solve(
        func, torch.tensor([100.0, 0, 0]), options, t_eval=np.linspace(10, 200, 12)
    )
    assert_right(
        torch.autograd.grad(solution.z[:, 1:].sum(), log_k)[0], [1.2012e-6, -1.2e-9, -1.2e-6]
    )
    assert solution.stats.nfe_backward < 10 * solution.stats.nfe_forward


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)).float()


def test_overflow_in_half_precision_reaches_the_scaler_at_once():
    net = network()
    with torch.autocast("cpu", torch.float16):
        solution = aca.solve(lambda t, z: net(z), torch.randn(16, 8).float())
    (65536 * (solution.z - 20).square().sum()).backward()
    assert not all(x.grad.isfinite().all() for x in net.parameters())
    assert solution.stats.nfe_backward < 3 * solution.stats.nfe_forward


def test_odeint_under_bfloat16_autocast():
    net, z0, calls, found = network(), torch.randn(16, 8).float(), [], []
    net.register_forward_hook(lambda *_: calls.append(1))
    for is_on in (False, True):
        calls.clear()
        with torch.autocast("cpu", torch.bfloat16, is_on):
            z = aca.odeint(lambda t, z: net(z), z0, torch.tensor([0.0, 1]))[1]
        parts = torch.autograd.grad((z - 20).square().sum(), list(net.parameters()))
        found.append(torch.cat([x.flatten() for x in parts]))
    assert (found[1] - found[0]).norm() < 0.02 * found[0].norm()
    assert len(calls) < 200


@pytest.mark.parametrize("solver", [aca.odesolve_adjoint, aca.odesolve])
def test_many_couplings_that_start_at_zero(solver):
    speeds, start = torch.linspace(1, 20, 6), torch.arange(6.0)
    k = torch.zeros(6, 6, requires_grad=True)
    z = solver(lambda t, z: speeds + (k * (z - z[:, None]).sin()).sum(1), start, t1=3)
    phase, rate = start - start[:, None], speeds - speeds[:, None]
    truth = ((phase.cos() - (phase + 3 * rate).cos()) / rate).nan_to_num()
    assert (torch.autograd.grad(z.sum(), k)[0] - truth).norm() < 0.01 * truth.norm()


def test_piecewise_linear_control_with_many_knots():
    knots = torch.linspace(0, 2, 41)
    values = knots.sin().requires_grad_()
    hats = lambda t: (1 - (t - knots).abs() / knots[1]).relu()  # noqa: E731
    (found,) = slope(lambda t, z: hats(t) @ values - z, torch.tensor(1.0), values, t1=2)
    t = torch.linspace(0, 2, 4001)[:, None]
    truth = torch.trapezoid(hats(t) * torch.exp(t - 2), t, dim=0)
    assert (found - truth).norm() < 0.01 * truth.norm()


def test_tiny_start_of_a_field_that_rounds_coarsely():
    z = aca.solve(lambda t, z: 1 - t.cos() - z, torch.tensor(1e-30).float(), t1=0.5).z
    assert_right([z], [1 - (math.cos(0.5) + math.sin(0.5) + math.exp(-0.5)) / 2])


def second_derivative(value, p):
    (first,) = torch.autograd.grad(value, p, create_graph=True)
    return torch.autograd.grad(first, p)[0].item()


@pytest.mark.parametrize("options", [{"method": "rkc"}, {"gradient": "stagewise"}], ids=str)
@pytest.mark.parametrize("resets", [{}, {"jump_t": [1], "on_jump": lambda t, z, i: z}], ids=list)
def test_second_derivative_through_split_steps_of_many_stages(options, resets):
    p = leaf(2.0)
    solution = aca.solve(lambda t, z: p - 2 - p * z, torch.zeros(()), options | resets, t1=2)
    assert second_derivative(solution.z, p) == pytest.approx(-0.4542, 1e-3)


def test_second_derivative_of_a_stiff_model_stage_by_stage():
    p, options = leaf(1.25), {"method": "rodas5p", "gradient": "stagewise", "rtol": 1e-5}
    z = aca.solve(
        lambda t, z: torch.stack([-p * z[1], 300 * (z[0] - z[1])]), torch.tensor([1.0, 0]), options
    ).z
    assert second_derivative(z[0], p) == pytest.approx(0.2872, 1e-3)


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_many_coefficients_of_a_forcing_are_as_accurate_as_few(start):
    coefficients = torch.zeros(3000, dtype=torch.float64, requires_grad=True)
    rates = torch.linspace(0.1, 100, 3000, dtype=torch.float64)
    z0 = torch.tensor(start, dtype=torch.float64)
    aca.solve(lambda t, z: coefficients @ (rates * t).cos() - z, z0).z.backward()
    expected = (rates.cos() + rates * rates.sin() - math.exp(-1)) / (1 + rates**2)
    assert (coefficients.grad - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("entry", ["solve", "odeint"])
def test_dense_output_as_an_input_is_not_refined(entry):
    p = torch.tensor(1.3, dtype=torch.float64, requires_grad=True)
    z0 = torch.tensor([1.0, 0.0], dtype=torch.float64)
    x = aca.solve(lambda t, z: torch.stack([z[1], -p * z[0]]), z0, t1=5, dense_output=True)
    calls = np.zeros(1)

    def func(t, y):
        calls[:] += 1
        return x.evaluate(t)[0]

    if entry == "solve":
        y = aca.solve(func, z0[1], t1=5).z
    else:
        y = aca.odeint(func, z0[1], torch.tensor([0.0, 5.0]))[-1]
    forward_calls = calls.item()
    (expected,) = torch.autograd.grad((5 * p.sqrt()).sin() / p.sqrt(), p)
    assert torch.autograd.grad(y, p)[0].item() == pytest.approx(expected.item(), rel=1e-4)
    assert calls.item() <= 2 * forward_calls
