"""The gradient is that of the ODE, even where the steps are good enough only for the state."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aca
from benchmarks import hidden as hard
from benchmarks import workloads
from benchmarks.memory import measure
from tests.helpers import LOOSE, Net, assert_same, leaf, least_budget, quick

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error::UserWarning")]

METHODS = ["dopri5", "tsit5", "dopri8", "bosh3", "heun_euler"]
QUICK = hard.CASES | {"steady": partial(hard.steady, 60), "heat": partial(hard.heat, 29)}
every_case = pytest.mark.parametrize("make", QUICK.values(), ids=QUICK)


def solve(case, **options):
    return aca.solve(case.func, case.z0, {"t1": case.t1}, **options)


@pytest.mark.parametrize("method", quick(METHODS, "dopri5", "heun_euler"))
@every_case
def test_default_gradient_is_right(make, method):
    case = make()
    solution = solve(case, method=method, **(LOOSE if method == "heun_euler" else {}))
    assert case.error(solution.z) < 0.02
    assert solution.stats.refined <= solution.stats.accepted


@pytest.mark.parametrize("t1", quick([200, 1000], 200))
def test_long_stay_at_a_steady_state(t1):
    case = hard.steady(t1)
    assert case.error(solve(case).z) < 0.02


@pytest.mark.parametrize("method", quick(METHODS, "tsit5"))
@pytest.mark.parametrize("name", quick(hard.CASES, "forcing"))
def test_full_size_with_every_method(name, method):
    case = hard.CASES[name]()
    assert case.error(solve(case, method=method).z) < 0.02
    # Each substep may add gradient_rtol, and a method of order 2 takes some hundreds of them.
    each = 1e-7 if method == "heun_euler" and name in ("decay", "forcing") else 1e-6
    tight = solve(case, method=method, rtol=1e-7, atol=1e-10, gradient_rtol=each)
    assert case.error(tight.z) < 1e-4


@pytest.mark.parametrize("name", ["decay", "pendulum", "ring"])
def test_infinite_gradient_rtol_keeps_the_wrong_gradient_of_backprop(name):
    case = QUICK[name]()
    ours, plain = (solve(case, gradient_rtol=math.inf, gradient=g) for g in ("aca", "backprop"))
    assert case.error(ours.z) == pytest.approx(case.error(plain.z))
    assert case.error(solve(case, gradient_rtol=math.inf).z) > 1
    assert ours.stats.refined == 0


@every_case
def test_tight_tolerances(make):
    case = make()
    assert case.error(solve(case, rtol=1e-7, atol=1e-10, gradient_rtol=1e-6).z) < 1e-4


def test_error_falls_with_gradient_rtol():
    """The state moves, and the forcing that it does not feel is too fast for its steps."""
    w, errors = leaf(1e-12), []
    truth = (math.cos(60) + 20 * math.sin(60) - math.exp(-3)) / 401
    for tolerance in (math.inf, 1e-3, 1e-6, 1e-9):
        field = lambda t, z: w * torch.cos(20 * t) - z  # noqa: E731
        z = aca.solve(field, torch.tensor(1.0), LOOSE, t1=3, gradient_rtol=tolerance).z
        errors.append(abs(torch.autograd.grad(z, w)[0] / truth - 1))
    assert errors[0] > 1
    assert all(error < bound for error, bound in zip(errors[1:], [1e-2, 1e-4, 1e-7], strict=True))


@pytest.mark.parametrize("amplitude", [0.0, 1e-8, 1e-5, 1e-4, 1e-3])
@pytest.mark.parametrize("frequency", [3.7, 5, 9.3, 20])
def test_forcing_that_is_zero_or_faint(amplitude, frequency):
    case = hard.forcing(amplitude, frequency)
    assert case.error(solve(case).z) < 0.02


def test_piecewise_constant_control_that_starts_at_zero():
    u = torch.zeros(4, requires_grad=True)
    aca.solve(
        lambda t, z: u[min(int(t), 3)] - z, torch.tensor(0.0), t1=4, jump_t=[1, 2, 3]
    ).z.backward()
    assert u.grad.tolist() == pytest.approx(
        [math.exp(k - 3) - math.exp(k - 4) for k in range(4)], rel=0.02
    )


def by_outputs(case, **options):
    return solve(case, t1=1.3 * case.t1, t_eval=[0.01, 0.6 * case.t1, case.t1], **options).z[-1]


def by_event(case, **options):
    return solve(case, t1=math.inf, event=lambda t, z: t - case.t1, **options).z


def by_dense_output(case, **options):
    return solve(case, t1=1.3 * case.t1, dense_output=True, **options).evaluate(case.t1)


def by_nested_complex_state(case):
    def func(t, z):
        return {"x": (case.func(t, z["x"][0].real) + 0j,), "idle": torch.zeros(2)}

    return aca.solve(func, {"x": (case.z0 + 0j,), "idle": torch.ones(2)}, t1=case.t1).z["x"][0]


def backwards_in_time(case):
    return aca.solve(lambda t, z: -case.func(-t, z), case.z0, t1=-case.t1).z


FEATURES = {
    "outputs": by_outputs,
    "event": by_event,
    "dense": by_dense_output,
    "nested complex": by_nested_complex_state,
    "backwards": backwards_in_time,
    "jumps": lambda case: solve(case, jump_t=[0.3 * case.t1], step_t=[0.7 * case.t1]).z,
    "checkpoints": partial(by_outputs, checkpoints=3),
    "stagewise": partial(by_dense_output, gradient="stagewise", t0=leaf(0.0).double()),
    "budget": partial(by_event, memory_budget="1MB"),
    "odeint_adjoint": lambda case: aca.odeint_adjoint(
        case.func, case.z0, torch.tensor([0.0, case.t1])
    )[-1],
}


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    "name", [*list(QUICK)[:3], *(pytest.param(x, marks=pytest.mark.slow) for x in list(QUICK)[3:])]
)
@pytest.mark.mostly_slow(2)
def test_with_other_features(name, feature):
    case = QUICK[name]()
    assert case.error(FEATURES[feature](case)) < 0.02


@every_case
def test_float32(make):
    torch.set_default_dtype(torch.float32)
    try:
        case = make()
        assert case.error(solve(case).z) < 0.02
    finally:
        torch.set_default_dtype(torch.float64)


@pytest.mark.parametrize("method", ["dopri5", "dopri8"])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("times_need_grad", [False, True])
def test_many_outputs_and_times_beside_a_mode_at_rest(method, dense, times_need_grad):
    """x decays slowly and sets the steps. y rests, and turns so fast that they cannot follow."""
    matrix = torch.tensor([[-0.2, 0, 0], [0, -0.1, 6], [0, -6, -0.1]])
    z0, t0, t1 = leaf([1.0, 0, 0]), torch.tensor(0.5), torch.tensor(9.0)
    times, weights = torch.linspace(0.5, 9, 12), torch.randn(12, 3)
    inputs = [z0, *(x.requires_grad_() for x in (t0, t1, times) if times_need_grad)]
    reading = {"dense_output": True} if dense else {"t_eval": times}
    solution = aca.solve(
        lambda t, z: matrix @ z, z0, method=method, t0=t0, t1=t1, rtol=1e-6, **reading
    )
    z = solution.evaluate(times.flip(0)).flip(0) if dense else solution.z
    exact = torch.matrix_exp((times - t0)[:, None, None] * matrix) @ z0
    found, expected = (
        torch.autograd.grad((x * weights).sum(), inputs, materialize_grads=True) for x in (z, exact)
    )
    assert solution.stats.refined
    assert_same(found, expected, 1e-3)


def test_refined_steps_beside_unrefined_ones_share_the_cotangent_of_a_stage():
    """Outputs in a healthy step hand a cotangent to its refined successor, and the reverse."""
    z0, times = leaf([1.0, 0.0]), torch.linspace(0, 9, 40)

    def func(t, z):
        return -z * torch.stack([t * 0 + 0.3, 0.3 + 8 * torch.exp(-((t - 4.5) ** 2))])

    ours, fine = (
        aca.solve(func, z0, t_eval=times, **x)
        for x in ({"rtol": 1e-7}, {"method": "rk4", "h": 0.01})
    )
    found, expected = (
        torch.autograd.grad(s.z[:, 0].sum() + s.z[:, 1] @ times.exp(), z0)[0] for s in (ours, fine)
    )
    assert 0 < ours.stats.refined < ours.stats.accepted
    assert found[0] == pytest.approx(expected[0].item(), rel=1e-6)
    assert found[1] == pytest.approx(expected[1].item(), rel=5e-3)


def test_second_backward_pass_and_a_pass_for_the_times_alone():
    case, time = hard.pendulum(), leaf(10.0)
    solution = solve(case, t1=12, dense_output=True)
    angle = solution.evaluate(time)[0]
    torch.autograd.grad(angle, time, retain_graph=True)
    for _ in range(2):
        assert torch.autograd.grad(angle, case.wrt, retain_graph=True)[0] == pytest.approx(
            0.2366351, rel=0.01
        )
        assert solution.stats.refined <= 3


SPECTRA = {
    "decaying": lambda: torch.diag(-0.2 - 2 * torch.rand(4)),
    "growing": lambda: torch.diag(torch.rand(4)),
    "stiff": lambda: torch.diag(-torch.tensor([0.1, 1, 10, 50]) * (0.5 + torch.rand(4))),
    "oscillating": lambda: (lambda x: 1.5 * (x - x.t()) - 0.1 * torch.eye(4))(torch.randn(4, 4)),
}


@settings(max_examples=20)
@given(
    spectrum=st.sampled_from(list(SPECTRA)),
    start=st.sampled_from(["rest", "equilibrium", "moving"]),
    method=st.sampled_from(METHODS[:4]),
    t1=st.floats(0.5, 5),
    seed=st.integers(0, 10**6),
)
def test_linear_systems_match_the_matrix_exponential(spectrum, start, method, t1, seed):
    torch.manual_seed(seed)
    basis = torch.linalg.qr(torch.randn(4, 4))[0]
    a, z0 = basis @ SPECTRA[spectrum]() @ basis.t(), torch.randn(4) * (start != "rest")
    b, weights = torch.randn(4) if start == "moving" else -a @ z0, torch.randn(4)
    inputs = [x.requires_grad_() for x in (z0, a, b)]
    z = aca.solve(lambda t, z: a @ z + b, z0, method=method, t1=t1).z
    augmented = torch.cat([torch.cat([a, b[:, None]], 1), torch.zeros(1, 5)])
    exact = (torch.matrix_exp(t1 * augmented) @ torch.cat([z0, torch.ones(1)]))[:4]
    found, expected = (
        torch.cat([g.flatten() for g in torch.autograd.grad(x @ weights, inputs)])
        for x in (z, exact)
    )
    assert (found - expected).norm() < 0.05 * expected.norm()


def assert_healthy(func, z0, **options):
    """Not refined, and bit for bit the unchecked gradient."""
    ours, unchecked = (aca.solve(func, z0, options, gradient_rtol=x) for x in (None, math.inf))
    found = [
        torch.autograd.grad(workloads.loss(s.z), list(func.parameters())) for s in (ours, unchecked)
    ]
    assert ours.stats.refined == 0
    assert_same(*found, 0)
    return ours.stats, unchecked.stats


@pytest.mark.parametrize("name", ["tiny", "series", "flow", "conv", "series relu", "conv relu"])
@pytest.mark.parametrize("tighter", [1, 0.1])
@pytest.mark.mostly_slow(3)
def test_workloads_are_healthy(name, tighter):
    w = workloads.make(name.split()[0])
    z0 = (
        tuple(x.float() for x in w.z0)
        if name == "flow"
        else w.z0[: 2 if "conv" in name else 64].float()
    )
    for i, layer in enumerate(w.func.net):
        if "relu" in name and isinstance(layer, nn.Tanh | nn.SiLU):
            w.func.net[i] = nn.ReLU()
    options = {"t_eval": w.times, "rtol": tighter * w.rtol, "atol": tighter * w.atol}
    ours, unchecked = assert_healthy(w.func.float(), z0, **options)
    assert ours.nfe_backward <= 1.05 * unchecked.nfe_backward


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.mostly_slow(7)
def test_small_networks_are_healthy(method, activation):
    options = {"method": method} | (LOOSE if method == "heun_euler" else {})
    for size, batch, t1 in [(1, 1, 1), (2, 16, 1), (2, 1, 3), (3, 4, 2), (8, 16, 5)]:
        func = workloads.Autonomous(
            nn.Sequential(nn.Linear(size, 32), activation(), nn.Linear(32, size))
        )
        z0 = torch.randn(batch, size, requires_grad=True)
        assert_healthy(func, z0, **options, t1=t1)
    assert_healthy(Net(activation()), torch.randn(4, 3), **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("options", [{}, {"rtol": 1e-7, "atol": 1e-9}])
def test_network_whose_last_layer_starts_at_zero_is_healthy(method, options):
    net = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 3)).float()
    for parameter in net[2].parameters():
        nn.init.zeros_(parameter)
    assert_healthy(workloads.Autonomous(net), torch.randn(8, 3).float(), method=method, **options)


def test_checks_take_no_evaluation():
    ours, unchecked = assert_healthy(Net(), torch.randn(4, 3), max_step=0.005)
    assert ours.nfe_backward == unchecked.nfe_backward


@pytest.mark.parametrize(("name", "most"), [("predators", 1), ("dosing", 1.2)])
@pytest.mark.mostly_slow(2)
def test_outputs_inside_the_steps_cost_few_calls(name, most):
    def calls(gradient_rtol):
        w = workloads.make(name)
        options = {**w.options, "rtol": w.rtol, "atol": w.atol, "gradient_rtol": gradient_rtol}
        sol = aca.solve(w.func, w.z0, options, t_eval=w.times)
        workloads.loss(sol.z).backward()
        return sol.stats.nfe_forward + sol.stats.nfe_probes + sol.stats.nfe_backward

    assert calls(None) <= most * calls(math.inf)


@pytest.mark.parametrize("per_sample", [False, True])
def test_outputs_whose_cotangents_cancel_do_not_hide_a_forcing(per_sample):
    """Both outputs lie in one step, whose recheck must not sum their cotangents to zero."""
    k = leaf(0.0)
    times = torch.tensor([0, 5.01, 5.09, 10])

    def func(t, z):
        return k * torch.cos(200 * t) + 0 * z

    z = aca.solve(func, torch.ones(1), t_eval=times, per_sample=per_sample).z
    (z[2] - z[1]).backward()
    expected = (math.sin(200 * 5.09) - math.sin(200 * 5.01)) / 200
    assert k.grad.item() == pytest.approx(expected, rel=1e-2)


class SineThatIsPulledOnce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slopes = [x.detach().cos()]
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slopes.pop()


def test_recheck_does_not_run_a_custom_backward_twice():
    def gradient(sine):
        p = leaf(4.0)
        times = torch.linspace(0, 3, 61)
        z0 = torch.tensor([1.0, 0])
        z = aca.solve(lambda t, z: torch.stack([z[1], -p * sine(z[0])]), z0, t_eval=times).z
        return torch.autograd.grad((z[:, 0] * (7 * times).cos()).sum(), p)[0].item()

    assert gradient(SineThatIsPulledOnce.apply) == pytest.approx(gradient(torch.sin), rel=1e-4)


def test_polynomial_motion():
    speed = leaf(3.0)
    z = aca.odesolve(
        lambda t, z: torch.stack([z[1], z[1] * 0 - 9.8]), speed * torch.eye(2)[1], t1=9
    )
    assert torch.autograd.grad(z[0], speed)[0] == pytest.approx(9)


def differentiate(case, solver=lambda case: solve(case).z, **how):
    return torch.autograd.grad(solver(case)[case.element], case.wrt, **how)[0]


def span(case):
    return torch.tensor([0.0, case.t1])


def with_noise(case):
    return solve(case._replace(func=lambda t, z: case.func(t, z) + 0 * torch.rand(()))).z


def keeping_a_penalty(case):
    kept = []

    def func(t, z):
        kept.append(z.square().sum())
        return case.func(t, z)

    return aca.odeint(func, case.z0, span(case))[-1] + 0 * kept[-1]


SOLVERS = {
    "odeint": lambda case: aca.odeint(case.func, case.z0, span(case))[-1],
    "odesolve": lambda case: aca.odesolve(case.func, case.z0, t1=case.t1),
    "odeint_dense": lambda case: aca.odeint_dense(case.func, case.z0, 0, case.t1 + 1)(case.t1),
    "odeint_event": lambda case: aca.odeint_event(
        case.func, case.z0, torch.tensor(0.0), event_fn=lambda t, z: t - case.t1
    )[1][-1],
    "random": with_noise,
    "kept values": keeping_a_penalty,
    "per_sample": lambda case: aca.solve(
        lambda t, z: case.func(t[0], z[0])[None], case.z0[None], t1=case.t1, per_sample=True
    ).z[0],
    "dense": by_dense_output,
    "event": by_event,
    "outputs": by_outputs,
}
PASSES = {
    "plain": {},
    "create_graph": {"create_graph": True},
    "batched": {"grad_outputs": torch.ones(1), "is_grads_batched": True},
}


@pytest.mark.parametrize("how", PASSES)
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("name", quick(["decay", "pendulum", "forcing"], "pendulum"))
def test_every_path_is_checked(name, solver, how):
    if (solver, how) == ("random", "batched"):
        pytest.skip("torch refuses random numbers under batched cotangents")
    case = QUICK[name]()
    found = differentiate(case, SOLVERS[solver], **PASSES[how])
    assert (found - case.truth).norm() < 0.01 * case.truth.norm()


def test_second_derivative_through_refined_steps():
    log_rate, z0 = leaf(0.7), leaf(0.0)
    rate = log_rate.exp()
    z = aca.solve(lambda t, z: -rate * z, z0, t1=5).z
    (slope,) = torch.autograd.grad(z, z0, create_graph=True)
    (found,) = torch.autograd.grad(slope, log_rate)
    assert found.item() == pytest.approx((-5 * rate * torch.exp(-5 * rate)).item(), rel=0.01)


@pytest.mark.parametrize("gradient", ["aca", "reversible"])
@pytest.mark.parametrize("name", ["decay", "pendulum", "forcing"])
def test_leapfrog_at_rest(name, gradient):
    case = QUICK[name]()
    assert case.error(solve(case, method="alf", gradient=gradient).z) < 0.01


def test_explicit_backprop_is_left_alone():
    case = hard.pendulum()
    assert case.error(solve(case, gradient="backprop").z) > 1
    assert case.error(solve(case, gradient="backprop", max_step=0.2).z) < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"method": "rk4", "h": 0.1},
        {"grid": [0, 1]},
        {"gradient": "backprop"},
    ],
)
def test_finite_gradient_rtol_needs_steps_that_can_be_refined(options):
    with pytest.raises(aca.OptionError, match=r"gradient_rtol and .* cannot be combined"):
        aca.Options(gradient_rtol=1e-3, **options)
    assert aca.Options(gradient_rtol=math.inf, **options).gradient_rtol == math.inf


@pytest.mark.parametrize("value", [0, -1, math.nan, "1e-3", True])
def test_bad_gradient_rtol(value):
    with pytest.raises(aca.OptionError, match="gradient_rtol must be"):
        aca.Options(gradient_rtol=value)


def test_gradient_rtol_makes_odeint_use_the_adjoint():
    case = hard.pendulum()
    z = aca.odeint(case.func, case.z0, torch.tensor([0.0, 10]), options={"gradient_rtol": 1e-6})
    assert case.error(z[-1]) < 1e-4


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("source", ["loss", "field"])
def test_non_finite_cotangents_flow_through(bad, source):
    case = hard.pendulum()

    def func(t, z):
        slope = case.func(t, z)
        if slope.requires_grad and source == "field":
            slope.register_hook(lambda gradient: gradient * bad)
        return slope

    solution = aca.solve(func, case.z0, t1=10)
    if source == "loss":  # as under a GradScaler, which needs no warning
        (bad * solution.z.sum()).backward()
    else:
        with pytest.warns(UserWarning, match="derivative of func is, near t=10"):
            solution.z.sum().backward()
    assert not case.wrt.grad.isfinite()
    assert solution.stats.refined == 0


def test_steps_whose_pullback_overflows_are_refined():
    z0, rate = torch.zeros(2, requires_grad=True, dtype=torch.float32), leaf(0.0).float()
    (found,) = torch.autograd.grad(
        aca.solve(lambda t, z: rate - 30 * z, z0, t1=1e6, rtol=0.01).z[0], rate
    )
    assert found == pytest.approx(1 / 30, rel=0.02)


def test_refinement_has_an_allowance_of_its_own():
    case = hard.pendulum()
    solution = solve(case, neval_max=60)
    with pytest.raises(aca.StepLimitError, match=r"backward pass.*neval_max=60") as caught:
        solution.z[0].backward()
    assert 0 < caught.value.t <= 10
    solution = solve(case, neval_max=280)
    assert case.error(solution.z) < 0.02
    assert solution.stats.nfe_forward + solution.stats.nfe_backward > 280


def test_extra_evaluations_are_counted_and_leave_buffers_and_hooks_alone():
    case, norm, calls, hooked = hard.pendulum(), nn.BatchNorm1d(2), [], []
    case.wrt.register_hook(hooked.append)

    def func(t, z):
        calls.append(1)
        return case.func(t, z) + 0 * norm(torch.stack([z, z + t])).sum()

    solution = aca.solve(func, case.z0, t1=10)
    before = {name: x.clone() for name, x in norm.state_dict().items()}, torch.get_rng_state()
    assert case.error(solution.z) < 0.02
    assert_same((norm.state_dict(), torch.get_rng_state()), before, 0)
    assert (len(calls), len(hooked)) == (
        solution.stats.nfe_forward + solution.stats.nfe_backward,
        1,
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "dopri8", "t_eval": [1, 2, 4.9]},
        {"method": "bosh3", "event": lambda t, z: t - 4},
    ],
)
@pytest.mark.parametrize("width", quick([1, 512], 1))
def test_budget_is_kept_while_refining(options, width):
    net = nn.Sequential(nn.Linear(32, width, False), nn.Tanh(), nn.Linear(width, 32, False))
    func, z0 = lambda t, z: net(z) - 2 * z, torch.zeros(64, 32, requires_grad=True)
    options = options | {"t1": 5}
    least, kept = least_budget(func, z0, options), []

    def train(budget):
        kept.append(aca.solve(func, z0, options, memory_budget=budget))
        torch.autograd.grad(kept[-1].z.sum(), [z0, *net.parameters()])

    for budget in (least, 3 * least):
        assert measure(partial(train, budget), z0.device).peak - kept[-1].z.nbytes <= budget
        assert kept[-1].stats.refined


def test_closed_forms_of_the_cases():
    truths = [hard.CASES[name]().truth.item() for name in ("pendulum", "forcing", "heat")]
    assert truths == pytest.approx([0.2366351, 0.1300576, -2.720489], rel=1e-6)
    case = hard.ring()
    assert case.error(solve(case, method="rk4", h=0.005).z) < 1e-6


@pytest.mark.parametrize("feature", ["outputs", "event", "dense", "checkpoints"])
@pytest.mark.parametrize("name", ["decay", "forcing"])
def test_on_the_device(name, feature, device):
    with device:
        case = QUICK[name]()
    assert case.error(FEATURES[feature](case)) < 0.02


@pytest.mark.parametrize("method", METHODS[:4])
def test_zero_forcing_beside_something_that_moves(method):
    w = leaf([0.0, 0.1])
    z = aca.solve(lambda t, z: w * torch.cos(5 * t) * z, torch.ones(2), t1=3, method=method).z
    assert torch.autograd.grad(z[0], w)[0][0] == pytest.approx(0.1300576, rel=0.02)


@pytest.mark.parametrize(("method", "frequency", "t1"), [("tsit5", 6, 1), ("dopri8", 5, 5)])
def test_batch_of_oscillators_with_one_at_rest(method, frequency, t1):
    u, stiffness = leaf([0.0, 0.0]), torch.tensor([0.3, frequency**2])
    field = lambda t, z: torch.stack([z[1], u - stiffness * z[0] - 0.5 * z[1]])  # noqa: E731
    z = aca.solve(field, torch.tensor([[1.0, 0], [0, 0]]), t1=t1, method=method).z
    truth = torch.matrix_exp(t1 * torch.tensor([[0, 1, 0], [-(frequency**2), -0.5, 1], [0, 0, 0]]))
    assert torch.autograd.grad(z[0, 1], u)[0][1] == pytest.approx(truth[0, 2].item(), rel=0.02)


def test_estimate_that_vanishes_by_chance():
    z0 = leaf(0.0)  # bosh3's is exactly 0 at h = 1, on which the steps land
    aca.solve(lambda t, z: -z, z0, t1=2, method="bosh3").z.backward()
    assert z0.grad == pytest.approx(math.exp(-2), rel=0.01)
    for method in METHODS[:3]:
        case = hard.forcing(frequency=50)
        assert case.error(solve(case, method=method).z) < 0.02


def test_dense_output_read_inside_another_solve_is_right_or_raises():
    def gradient(**options):
        rate = leaf(0.0)
        inner = aca.solve(
            lambda t, z: rate - 2 * z, torch.zeros(()), options, t1=5, dense_output=True
        )
        z = aca.solve(lambda t, z: inner.evaluate(t), torch.zeros(()), t1=5).z
        return torch.autograd.grad(z, rate)[0]

    with pytest.raises(aca.SolveError, match=r"inside another solve.*max_step"):
        gradient()
    assert gradient(max_step=0.1) == pytest.approx(2.25, rel=0.01)


def test_function_that_can_be_differentiated_only_once_and_a_sparse_weight():
    class Negate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = -2
            return -2 * x

        @staticmethod
        def backward(ctx, gradient):
            return vars(ctx).pop("factor") * gradient

    z0, weight = leaf([[0.0]]), torch.ones(1, 1).to_sparse().requires_grad_()
    aca.solve(lambda t, z: torch.sparse.mm(weight, Negate.apply(z)), z0, t1=5).z.backward()
    assert z0.grad.item() == pytest.approx(math.exp(-10), rel=0.02)


CACHING_SOLVES = {
    "eager": {},
    "stagewise": {"gradient": "stagewise"},
    "per_sample": {"per_sample": True},
    "outputs": {"t_eval": [0.01, 2.0]},
    "compiled": {"compile": True, "checkpoints": 2},
    "compiled rkc": {"compile": True, "checkpoints": 2, "method": "rkc"},
    "compiled per_sample": {"compile": True, "checkpoints": 2, "per_sample": True},
}


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("options", CACHING_SOLVES.values(), ids=CACHING_SOLVES)
@pytest.mark.parametrize("source", ["z", "t", "z in a buffer"])
@pytest.mark.mostly_slow(4)
def test_substeps_keep_the_value_that_the_first_call_cached(source, options):
    if source == "z in a buffer" and "compile" in options:
        pytest.skip("a field that writes into a buffer is not compiled")
    z0, kept, buffer = leaf([1.5]), {}, torch.zeros(1)

    def field(t, z):
        if not kept:
            value = 1.5 + t.detach() if source == "t" else z.detach().clone()
            kept["rate"] = buffer.copy_(value) if "buffer" in source else value
        return -2 * kept["rate"] * (z - 1)

    solution = aca.solve(field, z0, options, t1=2, gradient_rtol=1e-5)
    solution.z[-1].sum().backward()
    assert solution.stats.refined
    assert z0.grad.item() == pytest.approx(math.exp(-6), rel=3e-3)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("options", CACHING_SOLVES.values(), ids=CACHING_SOLVES)
def test_backward_pass_under_inference_mode(options):
    z0, drift = leaf([0.0]), leaf(0.0)
    loss = 3 * aca.solve(lambda t, z: drift - 2 * z, z0, options, t1=2).z[-1].sum()
    with torch.inference_mode():
        loss.backward()
    assert z0.grad.item() == pytest.approx(3 * math.exp(-4), rel=0.02)
    assert drift.grad.item() == pytest.approx(1.5 * (1 - math.exp(-4)), rel=0.02)
