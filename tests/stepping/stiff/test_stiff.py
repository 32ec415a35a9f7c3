"""rodas5p, mass and rkc, against closed forms, SciPy's Radau and finite differences."""

import math
import warnings

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from torch import nn

import aca
from benchmarks import hidden, workloads
from benchmarks.memory import measure
from tests.helpers import (
    LOOSE,
    TIGHT,
    Net,
    assert_matches_backprop,
    assert_same,
    gradients_of,
    leaf,
    least_budget,
    quick,
    rounding_on,
)

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error::UserWarning")]

ORDERS = {"rodas5p": 5, "rkc": 2}
both = pytest.mark.parametrize("method", ORDERS)
RODAS = {"method": "rodas5p", "rtol": 1e-6, "atol": 1e-10}


def robertson(t, z, rates, constrained=False, stack=torch.stack):
    a, b, c = z
    first, second, third = rates[0] * a, rates[1] * b * b, rates[2] * b * c
    return stack([third - first, first - second - third, a + b + c - 1 if constrained else second])


def log_rates():
    return torch.tensor([0.05, 2e7, 8e3]).log().requires_grad_()


@pytest.mark.parametrize("mass", [None, [1, 1, 0], torch.diag(torch.tensor([1.0, 1, 0]))])
@pytest.mark.mostly_slow(3)
def test_robertson(mass):
    k, z0 = log_rates(), torch.tensor([1.0, 0, 0])
    solution = aca.solve(robertson, z0, RODAS, t1=200, mass=mass, args=(k.exp(), mass is not None))
    solution.z[0].backward()
    assert solution.z.tolist() == pytest.approx([0.4798459, 5.614243e-6, 0.5201484], rel=1e-5)
    assert k.grad.tolist() == pytest.approx([-0.2362581, -0.1101796, 0.2203616], rel=1e-5)
    assert solution.stats.jacobians == solution.stats.accepted < 120 > solution.stats.rejected > 0


def test_default_checks_leave_robertson_the_gradient_of_backprop():
    def scenario(solve):
        k = log_rates()
        z = solve(robertson, torch.tensor([1.0, 0, 0]), t_eval=[1, 200], args=(k.exp(),))
        return torch.autograd.grad(z.square().sum(), k)

    assert_matches_backprop(scenario, {"method": "rodas5p"} | LOOSE)


@pytest.mark.parametrize("mass", [None, [1, 1, 0]])
def test_gradient_rtol_does_not_resolve_the_stiff_mode(mass):
    k, options = (
        log_rates(),
        {"method": "rodas5p", "gradient_rtol": 1e-4, "neval_max": 3000, "mass": mass, "t1": 200},
    )
    z0 = torch.tensor([1.0, 0, 0])
    solution = aca.solve(robertson, z0, options | LOOSE, args=(k.exp(), bool(mass)))
    solution.z[0].backward()
    assert k.grad.tolist() == pytest.approx([-0.2362581, -0.1101796, 0.2203616], rel=1e-3)
    assert solution.stats.nfe_backward < 2000


def test_outputs_agree_with_radau():
    rates, times = log_rates().detach().exp(), np.logspace(-4, 5, 19)
    ours = aca.solve(robertson, torch.tensor([1.0, 0, 0]), RODAS, t_eval=times, args=(rates,)).z
    theirs = solve_ivp(
        robertson,
        (0, 1e5),
        [1, 0, 0],
        "Radau",
        times,
        args=(rates.numpy(), False, np.stack),
        rtol=1e-9,
        atol=1e-14,
    )
    torch.testing.assert_close(ours, torch.tensor(theirs.y.T), rtol=1e-4, atol=1e-10)


def test_van_der_pol():
    def func(t, z):
        return torch.stack([z[1], 1000 * (1 - z[0] ** 2) * z[1] - z[0]])

    z = aca.solve(func, torch.tensor([2.0, 0]), LOOSE, method="rodas5p", t1=2000).z
    assert z.tolist() == pytest.approx([1.706167732, -8.928097e-4], rel=1e-3)


@pytest.mark.parametrize(
    "read",
    [
        lambda t: t,
        float,
        lambda t: (t * 1).numpy().item(),
        lambda t: torch.full((), t),
        torch.detach,
    ],
)
@pytest.mark.mostly_slow(7)
def test_stiff_mode_follows_its_forcing_between_the_steps_too(read):
    w, times = leaf(3.0), torch.linspace(0.05, 2, 40)
    func = lambda t, z: -1e6 * (z - torch.cos(w * read(t)))  # noqa: E731
    z = aca.solve(func, torch.tensor(0.0), method="rodas5p", t_eval=times).z
    assert (z - torch.cos(3 * times)).abs().max() < 5e-3
    assert (z[-1].item(), torch.autograd.grad(z[-1], w)[0].item()) == pytest.approx(
        (0.9601694, 0.5588365), rel=1e-5
    )


@pytest.mark.parametrize("points", quick([199, 1999], 199))
def test_heat_equation_on_many_points(points):
    case = hidden.heat(points)
    solution = aca.solve(case.func, case.z0, LOOSE, method="rkc")
    assert solution.z[points // 2].item() == pytest.approx(0.27606, rel=0.01)
    assert case.error(solution.z) < 0.01
    assert solution.stats.nfe_forward < 10_000


def test_steady_state_by_an_event():
    a = leaf(2.0)
    event = lambda t, z: (a - z * z).abs() - 1e-8  # noqa: E731
    z = aca.solve(
        lambda t, z: a - z * z, torch.tensor(0.5), method="rodas5p", t1=math.inf, event=event
    ).z
    assert (z.item(), torch.autograd.grad(z, a)[0].item()) == pytest.approx((2**0.5, 8**-0.5))


@both
@pytest.mark.parametrize("name", quick(hidden.CASES, "decay", "pendulum", "forcing"))
@pytest.mark.mostly_slow(2)
def test_gradients_that_error_control_cannot_see(method, name):
    case = hidden.CASES[name]()
    assert case.error(aca.solve(case.func, case.z0, method=method, t1=case.t1).z) < 0.02


@both
def test_order_of_the_method_and_of_its_interpolant(method):
    """z' = -2·t·z² has the solution 1 / (1 + t²)."""

    def errors(steps):
        grid, times = torch.linspace(0.2, 1.2, steps + 1), torch.linspace(0.2, 1.2, 301)
        z = aca.solve(
            lambda t, z: -2 * t * z * z,
            torch.tensor(1 / 1.04),
            method=method,
            grid=grid,
            t_eval=times,
        ).z
        error = (z - 1 / (1 + times**2)).abs()
        return torch.stack([error[-1], error.max()])

    assert torch.log2(errors(16) / errors(32)).tolist() == pytest.approx(
        [ORDERS[method]] * 2, abs=0.4
    )


@both
def test_one_step_damps_every_decaying_mode(method):
    rates = -torch.logspace(-2, 4 if method == "rkc" else 9, 60)
    z = aca.solve(lambda t, z: rates * z, torch.ones(60), method=method, grid=[0, 1]).z
    assert z.abs().max() < 1
    assert method == "rkc" or z[-1].abs() < 1e-6  # rodas5p is L-stable


def test_rodas5p_is_stable_on_the_imaginary_axis():
    rates = 1j * torch.logspace(-2, 6, 40)
    z = aca.solve(lambda t, z: rates * z, torch.ones(40) + 0j, method="rodas5p", grid=[0, 1]).z
    assert z.abs().max() <= 1 + 1e-12


class Stiffened(Net):
    def forward(self, t, z):
        return super().forward(t, z) - torch.tensor([0.1, 3, 40], device=z.device) * z


MODES = {
    "aca": {},
    "stagewise": {"gradient": "stagewise"},
    "checkpoints": {"checkpoints": 2},
    "budget": {"memory_budget": "4MB"},
}
FEATURES = {
    "outputs": lambda: {"t_eval": [0, 0.3, 0.31, 1], "jump_t": [0.5]},
    "times": lambda: {"t0": leaf(0.1), "t_eval": leaf([0.4, 0.9]), "jump_t": leaf([0.6])},
    "grid": lambda: {
        "grid": leaf([0, 0.2, 0.7, 1]),
        "t_eval": [0.5, 1],
        "rtol": None,
        "atol": None,
    },
    "event": lambda: {"event": lambda t, z: t + 0.1 * z.mean() - 0.7},
}


@both
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.mostly_slow(3)
def test_gradient_is_backprops(method, mode, feature):
    def scenario(solve):
        func, z0 = Stiffened(nn.BatchNorm1d(8)), torch.randn(3, 3, requires_grad=True)
        more = FEATURES[feature]()
        inputs = [
            z0,
            *(x for x in more.values() if isinstance(x, torch.Tensor)),
            *func.parameters(),
        ]
        return torch.autograd.grad(solve(func, z0, **more).sin().sum(), inputs), func.state_dict()

    assert_matches_backprop(
        scenario,
        {"method": method, "rtol": 0.03, "atol": 0.03, "gradient_rtol": math.inf} | MODES[mode],
        1e-9,
    )


@both
def test_on_the_device(method, device):
    def scenario(solve):
        func, z0 = Stiffened().to(device), torch.randn(2, 3).to(device)
        return torch.autograd.grad(solve(func, z0, t_eval=[0.4, 1]).sum(), list(func.parameters()))

    options = {"method": method, "rtol": 0.03, "atol": 0.03, "gradient_rtol": math.inf}
    assert_matches_backprop(scenario, options, rounding_on(device, 1e-9))


@both
@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_finite_differences(method, check):
    def solve(z0, w, grid, times, mass):
        func = lambda t, z: torch.tanh(z @ w) * torch.cos(t) - 9 * z  # noqa: E731
        mass = mass + torch.eye(2) if method == "rodas5p" else None
        return aca.solve(func, z0, method=method, grid=grid, dense_output=True, mass=mass).evaluate(
            times
        )

    inputs = [torch.randn(2), torch.randn(2, 2), [0.0, 0.4, 1], [0.3, 0.9], 0.2 * torch.rand(2, 2)]
    assert check(
        solve, [torch.as_tensor(x).requires_grad_() for x in inputs], atol=1e-7, fast_mode=True
    )


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nested_and_complex_state_backwards_in_time(method, dtype):
    k = torch.tensor(2.0, dtype=dtype, requires_grad=True)
    z0 = {
        "x": torch.ones(2, 1, dtype=torch.float32),
        "w": (torch.tensor([1 + 1j]).to(dtype.to_complex()),),
    }

    def func(t, z):  # conj makes it no holomorphic function
        return {"x": k * z["x"], "w": (50 * z["w"][0] - 49 * z["w"][0].conj(),)}

    z = aca.solve(func, z0, method=method, t1=-1, rtol=1e-4).z
    assert (z["x"].dtype, z["x"].shape) == (torch.float32, (2, 1))
    assert z["w"][0].item() == pytest.approx(math.exp(-1), abs=2e-3)
    assert torch.autograd.grad(z["x"][0], k)[0].item() == pytest.approx(-math.exp(-2), rel=0.01)


@pytest.mark.parametrize("kind", ["diagonal", "list", "complex matrix"])
def test_mass_and_its_gradient_match_the_matrix_exponential(kind):
    m, z0 = leaf([2.0, 0.5]), torch.tensor([1.0, 2.0])
    a, matrix = torch.tensor([[-1.0, 2], [0, -3]]), m.diag()
    mass = {"diagonal": m * 1, "list": list(m)}.get(kind)
    if mass is None:
        mass = matrix = matrix + torch.tensor([[0.5j, 0.2], [0, 0.1j]])
        a, z0 = a + 0j, z0 + 1j
    z = aca.solve(lambda t, z: a @ z, z0, RODAS, mass=mass).z
    exact = torch.matrix_exp(torch.linalg.solve(matrix, a)) @ z0
    found, expected = (
        (x, torch.autograd.grad(x.real.sum(), m, retain_graph=True)) for x in (z, exact)
    )
    assert_same(found, expected, 1e-5)


@both
def test_torchdiffeqs_names(method):
    func, t = Stiffened(), torch.tensor([0.0, 0.5, 1])
    expected = aca.odeint(func, torch.ones(3), t)
    for odeint in (aca.odeint, aca.odeint_adjoint):
        assert_same(
            odeint(func, torch.ones(3), t, method=method, rtol=1e-4, atol=1e-5), expected, 2e-3
        )
    y = aca.odeint(lambda t, y: -y, torch.ones(1), t, method="rodas5p", options={"mass": [2]})
    assert y[-1].item() == pytest.approx(math.exp(-0.5))


@both
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_without_gradients(method, context):
    start = torch.get_rng_state()
    with context():
        solution = aca.solve(lambda t, z: 1e3 * (t - z), torch.ones(2), LOOSE, method=method)
    assert solution.z.tolist() == pytest.approx([0.999] * 2, rel=1e-3)
    assert solution.stats.accepted < 100
    assert not solution.z.requires_grad
    assert torch.equal(start, torch.get_rng_state())


def diffusion(size):
    z0 = 0.1 + 0.05 * torch.randn(size, size)
    return workloads.AllenCahn(100.0), z0


def test_rkc_holds_a_state_per_step_and_per_stage_and_one_graph():
    (func, z0), calls, stages, kept = diffusion(32), [], [], []
    func.register_forward_hook(lambda *_: calls.append(1))

    def train():
        kept.append(
            aca.solve(
                func, z0, LOOSE, method="rkc", t1=5, callback=lambda *_: stages.append(len(calls))
            )
        )
        kept[0].z.sum().backward()

    peak, longest = measure(train).peak, np.diff(stages).max()
    assert longest > 25
    assert peak <= (kept[0].stats.accepted + longest + 16) * z0.nbytes


@both
def test_budget_is_kept(method):
    (func, z0), options = (
        diffusion(32 if method == "rkc" else 8),
        {"method": method, "t1": 0.5} | LOOSE,
    )
    budget, kept = least_budget(func, z0, options), []

    def train():
        kept.append(aca.solve(func, z0, options, memory_budget=budget).z)
        kept[0].sum().backward()

    assert measure(train).peak - z0.nbytes <= budget


def test_least_budget_of_rkc_is_that_of_its_longest_step():
    func, z0 = diffusion(16)
    short, long = ({"method": "rkc", "grid": [0, end]} for end in (0.01, 10))
    with pytest.raises(aca.OptionError, match="at least"):
        aca.solve(func, z0, long, memory_budget=least_budget(func, z0, short))
    aca.solve(func, z0, long, memory_budget=least_budget(func, z0, long))


class Once(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return -x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize("gradient", ["aca", "backprop"])
@pytest.mark.parametrize("func", [lambda t, z: Once.apply(z) - z, lambda t, z: Once.apply(z)])
def test_field_that_cannot_be_differentiated_twice(func, gradient):
    with pytest.raises(aca.OptionError, match=r"differentiated twice.*'rkc'"):
        aca.solve(func, leaf([[1.0]]), method="rodas5p", gradient=gradient)
    assert aca.solve(func, torch.ones(1, 1), method="rodas5p", gradient=gradient).z < 0.4


@both
@pytest.mark.parametrize("solve", [aca.odesolve, aca.odesolve_adjoint])
def test_field_that_draws_random_numbers(method, solve):
    func = Net(nn.Dropout(0.1))
    with pytest.raises(aca.OptionError, match=r"random numbers.*eval mode"):
        solve(func, torch.ones(3), method=method)
    assert solve(func.eval(), torch.ones(3), method=method).isfinite().all()


@pytest.mark.parametrize(
    ("z0", "options", "message"),
    [
        (torch.ones(5000), {}, "at most 4096 .* 'rkc'"),
        (torch.ones(2049) + 0j, {}, "it has 4098"),
        (torch.ones(2), {"mass": [1, 1, 1]}, r"mass must be .*\[2, 2\]"),
        (torch.ones(2), {"mass": [1, math.nan]}, "mass must be a finite"),
        (torch.ones(2), {"mass": "identity"}, "mass must be"),
        (torch.ones(2), {"mass": [1j, 1]}, "mass must be real"),
        (torch.ones(2), {"mass": [1, 1], "method": "dopri5"}, "mass and method='dopri5'"),
        (torch.ones(2), {"gradient": "reversible"}, "inverts each step"),
    ],
)
def test_bad_problems(z0, options, message):
    with pytest.raises(aca.OptionError, match=message):
        aca.solve(lambda t, z: -z, z0, {"method": "rodas5p"} | options)


@pytest.mark.parametrize(
    ("func", "options", "message"),
    [
        (lambda t, z: torch.stack([z[1], -1e8 * z[0]]), {}, "oscillates at 1e.04.*'dopri5'"),
        (lambda t, z: torch.stack([z[1], -100 * z[0]]), {"grid": [0, 1]}, "oscillates at 10"),
        (lambda t, z: -1e12 * z, {"grid": [0, 1]}, "10,000 stages.*'rodas5p'"),
    ],
)
def test_spectrum_that_rkc_cannot_handle(func, options, message):
    with pytest.raises(aca.SolveError, match=message):
        aca.solve(func, torch.ones(2), options, method="rkc")


def test_singular_matrix_is_a_rejected_step():
    solution = aca.solve(lambda t, z: z, torch.ones(1), RODAS, h=1 / 0.21193756319429014, t1=5)
    assert solution.stats.rejected
    assert solution.z.item() == pytest.approx(math.exp(5), rel=1e-5)


@pytest.mark.parametrize("options", [{"neval_max": 300}, {"min_step": 1e-3}])
def test_explicit_method_names_the_stiff_ones(options):
    with pytest.raises(aca.SolveError, match=r"stiff.*'rodas5p'.*'rkc'"):
        aca.solve(lambda t, z: -1e6 * z, torch.ones(1), options)


def test_rkc_on_a_grid_follows_a_spectral_radius_that_grows():
    func = lambda t, z: -2 * (1 + 1000 * t) * (z - t.cos())  # noqa: E731
    z = aca.solve(func, torch.ones(1), method="rkc", grid=torch.linspace(0, 1, 21)).z
    assert z.item() == pytest.approx(0.54072, rel=0.01)


def test_constraint_that_jumps():
    func = lambda t, z: torch.stack([z[1] - z[0], 2.0 * (t >= 0.5) - z[1]])  # noqa: E731
    z = aca.solve(func, torch.zeros(2), RODAS, mass=[1, 0], jump_t=[0.5]).z
    assert z.tolist() == pytest.approx([2 - 2 * math.exp(-0.5), 2], rel=1e-5)


def test_derivatives_that_are_infinite_at_the_start_or_zero_throughout():
    k = leaf(1.0)
    assert aca.solve(lambda t, z: t.sqrt() + 0 * z, torch.zeros(()), RODAS).z == pytest.approx(
        2 / 3, rel=1e-4
    )
    assert aca.solve(lambda t, z: k * z.sign(), torch.ones(()), RODAS).z.item() == pytest.approx(2)


@pytest.mark.parametrize("options", [{}, {"jump_t": [0.1], "on_jump": lambda t, z, index: z}])
@pytest.mark.parametrize("method", ["rkc", "rodas5p"])
@pytest.mark.mostly_slow(3)
def test_steady_state_forgets_its_start(method, options):
    z0 = leaf([1.5])
    aca.solve(lambda t, z: 3 * (1 - z), z0, options, t1=4, method=method).z.backward()
    assert z0.grad.item() == pytest.approx(math.exp(-12), rel=0.5)  # unrefined: 40 times that


def test_rodas5p_on_a_field_that_logs_its_inputs():
    rate, log = leaf(1.0), []

    def field(t, z):
        log.append((t, z))
        return -rate * t * z

    aca.solve(field, torch.ones(1), method="rodas5p").z.backward()
    assert rate.grad.item() == pytest.approx(-0.5 * math.exp(-0.5), rel=1e-3)


def hill(power, half):
    return lambda t, z: torch.stack([torch.ones(()), (z[0] / half) ** power])


@pytest.mark.parametrize("solve", [aca.odesolve_adjoint, aca.odesolve])
@pytest.mark.parametrize(
    "more", [{}, {"gradient": "stagewise"}, {"gradient": "backprop"}, {"compile": "inductor"}]
)
@pytest.mark.mostly_slow(3)
def test_field_whose_second_derivative_is_infinite_at_the_start(more, solve, graphs):
    half = leaf(2.0)
    z = solve(hill(1.5, half), torch.zeros(2), more, method="rodas5p", rtol=1e-5)
    assert gradients_of(z[1], [half])[0].item() == pytest.approx(-0.106066, 1e-3)


@pytest.mark.parametrize("solve", [aca.odesolve_adjoint, aca.odesolve])
def test_field_that_waits_for_a_dose_where_its_second_derivative_is_infinite(solve):
    half = leaf(2.0)
    z = solve(
        lambda t, z: torch.stack([-z[0], (z[0] / half) ** 1.5]),
        torch.zeros(2),
        {"method": "rodas5p", "rtol": 1e-5, "t1": 2, "jump_t": [1]},
        on_jump=lambda t, z, index: z + torch.tensor([1.0, 0]),
    )
    expected = -(2**-2.5) * (1 - math.exp(-1.5))
    assert gradients_of(z[1], [half])[0].item() == pytest.approx(expected, 1e-3)


def test_quadratic_drag_from_rest():
    drag = leaf(1.0)
    gravity = torch.tensor([0.6, 0.8])
    z = aca.solve(
        lambda t, v: gravity - drag * v.norm() * v, torch.zeros(2), method="rodas5p", rtol=1e-5
    ).z
    expected = (1 / math.cosh(1) ** 2 - math.tanh(1)) / 2  # of the speed tanh(√c·t) / √c
    assert gradients_of(z @ gravity, [drag])[0].item() == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("solve", [aca.solve, aca.odesolve])
@pytest.mark.parametrize("speed", [1.0, 0.0], ids=["at the start", "throughout"])
def test_derivative_that_torch_makes_nan_is_told_at_once(speed, solve):
    half, calls = leaf(2.0), []

    def func(t, z):
        calls.append(0)
        return hill(0.8, half)(t, z) * torch.tensor([speed, 1])

    found = solve(func, torch.zeros(2))
    with pytest.warns(UserWarning, match=r"NaN or inf.*near t=[01]\..*clamp"):
        getattr(found, "z", found)[1].backward()
    assert half.grad.isnan()
    assert len(calls) < 600


def test_infinite_derivative_that_reaches_no_gradient_is_not_told():
    k = leaf(1.0)
    z = aca.solve(lambda t, z: 1 - k * z.sqrt(), torch.zeros(())).z
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        z.backward()
    ends = (
        solve_ivp(lambda t, z, k=k: 1 - k * z**0.5, (0, 1), [0.0], **TIGHT) for k in (1.01, 0.99)
    )
    above, below = (end.y[0, -1] for end in ends)
    assert k.grad.item() == pytest.approx((above - below) / 0.02, 1e-3)


def test_second_derivative_of_a_system_whose_jacobian_is_formed_in_one_pass():
    k = leaf(1.0)
    z = aca.solve(lambda t, z: -k * z, torch.ones(9), method="rodas5p", rtol=1e-5).z
    (first,) = torch.autograd.grad(z[0], k, create_graph=True)
    assert gradients_of(first, [k])[0].item() == pytest.approx(math.exp(-1), 1e-4)


def test_infinite_second_derivative_under_torch_func():
    def end(half):
        options = {"method": "rodas5p", "rtol": 1e-5, "gradient": "backprop"}
        return aca.solve(hill(1.5, half), torch.zeros(2), options).z[1]

    assert torch.func.grad(end)(torch.tensor(2.0)).item() == pytest.approx(-0.106066, 1e-3)


@pytest.mark.parametrize("mass", [None, [1, 0]])
def test_field_whose_tensors_were_made_in_inference_mode(mass):
    with torch.inference_mode():
        rates = torch.tensor([[-1.0, 0], [1000, -1000]])
        z = aca.solve(lambda t, z: rates @ z, torch.ones(2), RODAS, mass=mass).z
    assert z[0].item() == pytest.approx(math.exp(-1), 1e-5)
