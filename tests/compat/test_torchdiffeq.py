"""The same calls go to torchdiffeq and to its names here."""

import math
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torchdiffeq
from torch import nn

import aca
from tests.helpers import INV_E, Decay, Net, assert_same, gradients, leaf, quick

pytestmark = pytest.mark.usefixtures("float64")

FIXED = ["euler", "midpoint", "heun2", "heun3", "rk4"]
ADAPTIVE = ["dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun"]
both = pytest.mark.parametrize("odeint", [aca.odeint, aca.odeint_adjoint])


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.nfe = Net(), 0

    def forward(self, t, y):
        self.nfe += 1
        if isinstance(y, tuple):
            return self.net(t, y[0]), (y[0].sum(1) - y[1])[:, None]  # reshaped to fit, as there
        return self.net(t, y)


def call(odeint, seed, make_arguments):
    """Outputs, gradients and evaluations of the random call that `seed` stands for."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    func, x = Field(), torch.randn(2, 3, requires_grad=True)
    y0 = (x, x[:, 0].cos()) if rng.random() < 0.4 else x
    t = (0.1 + torch.rand(rng.randint(2, 5))).cumsum(0) * rng.choice([0.5, -0.5]) + rng.random()
    arguments = make_arguments(rng, t.clone())
    t.requires_grad_(rng.random() < 0.5)
    y = odeint(func, y0, t, **arguments)
    nfe, loss = func.nfe, sum(part.sin().sum() for part in (y if isinstance(y, tuple) else [y]))
    inputs = [x, *func.parameters(), *([t] if t.requires_grad else [])]
    return y, torch.autograd.grad(loss, inputs), nfe


def bent_grid(func, y0, t):
    return torch.cat([t[:1], t[0] + (t[-1] - t[0]) * (torch.arange(1, 7) / 7) ** 2, t[-1:]])


def fixed_arguments(rng, t):
    steps = rng.choice([{}, {"step_size": rng.uniform(0.05, 0.4)}, {"grid_constructor": bent_grid}])
    more = {"interp": rng.choice(["linear", "cubic"]), "perturb": rng.random() < 0.3}
    return {"method": rng.choice(FIXED), "options": steps | more}


def adaptive_arguments(rng, t):
    choices = {
        "first_step": 0.01,
        "safety": 0.8,
        "ifactor": 4.0,
        "dfactor": 0.4,
        "min_step": 1e-9,
        "max_step": 0.2,
        "max_num_steps": 10**5,
        "step_t": (t[:1] + 2 * t[1:2]) / 3,
        "jump_t": (t[:1] + t[1:2]) / 2,
        "dtype": torch.float64,
        "norm": lambda y: max(x.abs().max() for x in (y if isinstance(y, tuple) else [y])),
    }
    method = rng.choice(ADAPTIVE)
    tolerance = {"adaptive_heun": 1e-5, "bosh3": 1e-6}.get(method, 1e-7)
    options = {name: choices[name] for name in rng.sample(sorted(choices), 3)}
    return {"method": method, "rtol": tolerance, "atol": tolerance, "options": options}


def precisely(rng, t):
    adaptive_arguments(rng, t)  # draws what the other calls draw
    return {"rtol": 1e-11, "atol": 1e-11}


@both
@pytest.mark.parametrize("seed", range(50))
def test_fixed_steps_equal_torchdiffeq(odeint, seed):
    ours, theirs = (call(f, seed, fixed_arguments)[:2] for f in (odeint, torchdiffeq.odeint))
    assert_same(ours, theirs, 1e-10)


@pytest.mark.parametrize("seed", quick(range(25), *range(8)))
def test_adaptive_steps_agree_with_torchdiffeq(seed):
    ours = call(aca.odeint_adjoint if seed % 2 else aca.odeint, seed, adaptive_arguments)
    theirs = call(torchdiffeq.odeint, seed, precisely)
    assert_same(ours[0], theirs[0], 1e-4)
    assert_same(ours[1], theirs[1], 1e-2)


@pytest.mark.parametrize("count", quick([5, 25], 5))
def test_no_more_evaluations_at_equal_accuracy(count):
    orders, log_ratios = (
        {"dopri5": 5, "dopri8": 8, "bosh3": 3, "fehlberg2": 2, "adaptive_heun": 2},
        [],
    )
    for seed in range(count):
        method = ADAPTIVE[seed % 5]
        tolerance = 1e-4 if orders[method] == 2 else 1e-6
        arguments = {"method": method, "rtol": tolerance, "atol": tolerance}
        exact = call(torchdiffeq.odeint, seed, lambda *_: {"rtol": 1e-11, "atol": 1e-11})[0]
        costs = []
        for odeint in (aca.odeint, torchdiffeq.odeint):
            y, _, nfe = call(odeint, seed, lambda *_: arguments)  # noqa: B023
            error = max((a - b).abs().max().item() for a, b in zip(y, exact, strict=True))
            costs.append(nfe * error ** (1 / orders[method]))  # evaluations for an error of 1
        log_ratios.append(math.log(costs[0] / costs[1]))
    assert math.exp(sum(log_ratios) / len(log_ratios)) <= 1.15


@both
@pytest.mark.parametrize("method", ["dopri5", "rk4"])
def test_one_time(odeint, method):
    y0 = torch.randn(3, requires_grad=True)
    y = odeint(Net(), y0, torch.tensor([0.5]), method=method)
    y.sum().backward()
    assert_same((y, y0.grad), (y0[None], torch.ones(3)), 0)


@both
def test_double_times_with_a_single_state(odeint):
    func, y0, t = Net().float(), torch.randn(3).float(), leaf([0.0, 0.5, 1.0])
    ours, theirs = (f(func, y0, t, rtol=1e-6, atol=1e-6) for f in (odeint, torchdiffeq.odeint))
    assert_same(*((y, torch.autograd.grad(y.sum(), t)) for y in (ours, theirs)), 1e-3)


@both
@pytest.mark.parametrize("sign", [1, -1])
def test_perturb_keeps_to_each_side_of_a_step_time(odeint, sign):
    arguments = (
        lambda t, y: torch.where(t < 1, 1.0, 2.0) + 0 * y,
        leaf(0.0),
        torch.tensor([0.0, 1, 2][::sign]),
    )
    ours, theirs = (
        f(*arguments, method="rk4", options={"perturb": True}) for f in (odeint, torchdiffeq.odeint)
    )
    assert_same(ours, theirs)
    assert ours[-1].item() == pytest.approx(3 * sign)


@both
@pytest.mark.parametrize("reverse_time", [False, True])
@pytest.mark.parametrize(
    "method", [{}, {"method": "rk4", "options": {"step_size": 0.01, "interp": "cubic"}}]
)
def test_odeint_event(odeint, reverse_time, method):
    def run(library, interface):
        g, y0, t0 = leaf(9.8), (leaf([10.0]), leaf([1.0])), leaf(0.5)
        event_t, y = library.odeint_event(
            lambda t, y: (y[1], -g - 0.1 * y[1]),
            y0,
            t0,
            event_fn=lambda t, y: y[0],
            reverse_time=reverse_time,
            odeint_interface=interface,
            **method,
        )
        return event_t, y, torch.autograd.grad(event_t + y[1][-1].sum(), [g, *y0])

    assert_same(run(aca, odeint), run(torchdiffeq, torchdiffeq.odeint), 1e-5)


@pytest.mark.parametrize("field", [lambda t, y: -y, lambda t, y: torch.ones_like(y)])
def test_event_that_never_happens(field):
    with pytest.raises(aca.StepLimitError) as caught:
        aca.odeint_event(
            field,
            torch.ones(1),
            torch.tensor(0.0),
            event_fn=lambda t, y: y + 1,
            options={"neval_max": 2000},
        )
    assert isinstance(caught.value, AssertionError)


def test_output_on_a_grid_point_has_its_time_gradient():
    t = leaf([0.0, 0.5, 1.0])
    y = aca.odeint_adjoint(Decay(), torch.tensor(1.0), t, method="rk4", options={"step_size": 0.01})
    assert_same(torch.autograd.grad(y[1], t)[0], INV_E**0.5 * torch.tensor([1.0, -1, 0]), 0.01)


@pytest.mark.parametrize(
    ("field", "y0", "atol"),
    [
        (lambda t, y: -y, torch.ones(2), [1e-8, 1e-9]),
        (
            lambda t, y: (-part for part in y),
            (torch.ones(3), torch.ones(1)),
            torch.tensor([1e-8, math.inf]),
        ),
        (lambda t, y: -torch.stack(y), (torch.ones(2), torch.ones(2)), 1e-8),
        (lambda t, y: -y[None], torch.ones(2), 1e-8),
    ],
)
def test_loose_forms(field, y0, atol):
    y0, t = (
        (y0.double() if isinstance(y0, torch.Tensor) else tuple(x.double() for x in y0)),
        torch.tensor([0.0, 1]),
    )
    assert_same(*(f(field, y0, t, atol=atol) for f in (aca.odeint, torchdiffeq.odeint)), 1e-6)


def test_transposed_result_is_refused():
    with pytest.raises(aca.OptionError, match="shapes of z0"):
        aca.odeint(lambda t, y: y.T, torch.ones(2, 3), torch.tensor([0.0, 1.0]))


def test_odeint_dense():
    func, y0, ends = Net(), torch.randn(3), (torch.tensor(0.0), torch.tensor(2.0))
    ours, theirs = (library.odeint_dense(func, y0, *ends) for library in (aca, torchdiffeq))
    assert_same(ours(torch.tensor(0.7)), theirs(torch.tensor(0.7)), 1e-6)
    assert ours(torch.tensor([0.1, 2.0])).shape == (2, 3)


def test_adjoint_params_limit_the_gradients():
    listed, behind, omitted, unused = (leaf(1.0) for _ in range(4))
    derived = behind * 1
    y = aca.odeint_adjoint(
        lambda t, y: -listed * derived * omitted * y,
        torch.tensor(1.0),
        torch.tensor([0.0, 1.0]),
        adjoint_params=iter([listed, behind, unused, torch.ones(1)]),
    )
    y[-1].backward()
    assert gradients([listed, behind, unused]) == pytest.approx([-INV_E, -INV_E, 0])
    assert omitted.grad is None


@both
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.mostly_slow(3)
def test_callbacks(odeint, sign):
    def calls_by(solve, **arguments):
        func, calls = Decay(-sign * 30.0), []
        for name in ("step", "accept_step", "reject_step")[: 1 if arguments else 3]:
            setattr(func, f"callback_{name}", lambda *call, name=name: calls.append((name, *call)))
        options = arguments or {"options": {"first_step": 1.0}}
        solve(func, torch.tensor(1.0), sign * torch.tensor([0, 0.5, 1]), **options)
        return calls

    ours, theirs = (calls_by(solve)[:3] for solve in (odeint, torchdiffeq.odeint))
    assert (
        [call[0] for call in ours]
        == [call[0] for call in theirs]
        == ["step", "reject_step", "step"]
    )
    assert_same([call[1:] for call in ours], [call[1:] for call in theirs])
    assert_same(
        *([c[1:] for c in calls_by(f, method="euler")] for f in (odeint, torchdiffeq.odeint))
    )


def solve_decay(odeint=aca.odeint_adjoint, func=None, **arguments):
    return odeint(func or Decay(), torch.tensor(1.0), torch.tensor([0.0, 1.0]), **arguments)


def test_what_libraries_always_send_passes_in_silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        y = solve_decay(
            method="euler",
            rtol=1e-3,
            atol=[1e-3],
            options={"step_size": 0.5},
            adjoint_rtol=1,
            adjoint_atol=1,
            adjoint_method="scipy_solver",
            adjoint_options={"norm": "seminorm"},
        )
    assert y[-1] == 0.25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"step_size": 0.1}}, "'step_size' does not apply"),
        ({"method": "rk4", "options": {"jump_t": [0.5]}}, "'jump_t' does not apply"),
        ({"options": {"firststep": 0.1}}, "Did you mean 'first_step'"),
    ],
)
def test_warnings(arguments, message):
    with pytest.warns(UserWarning, match=message):
        assert solve_decay(**arguments)[-1].item() == pytest.approx(INV_E, abs=0.01)


def test_adjoint_callbacks_warn():
    func = Decay()
    func.callback_step_adjoint = print
    with pytest.warns(UserWarning, match="Use callback_step"):
        solve_decay(func=func)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "implicit_adams", "options": {"max_order": 13}}, "max_order must be at most"),
        ({"method": "gl4", "options": {"max_iters": 0}}, "max_iters must be"),
        ({"options": {"on_event": print}}, "needs aca.solve"),
        ({"method": "scipy_solver"}, "nearest is 'dopri5'"),
        ({"method": "rk4", "options": {"interp": "spline"}}, "interp must be"),
        (
            {"method": "rk4", "options": {"step_size": 1, "grid_constructor": bent_grid}},
            "step_size and grid_constructor",
        ),
        ({"method": "rk4", "event_fn": lambda t, y: y}, "needs the option step_size"),
        ({"method": "rk4", "options": {"step_size": 0}}, "step_size must be"),
        (
            {"options": {"gradient": "backprop"}, "adjoint_params": ()},
            "adjoint_params and gradient",
        ),
        ({"options": {"ifactor": 0.5}}, "ifactor"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(aca.OptionError, match=message):
        solve_decay(**arguments)


def test_max_num_steps_counts_between_outputs():
    options = {"max_num_steps": 4, "max_step": 0.1, "first_step": 0.1}
    assert (
        len(aca.odeint(Decay(), torch.tensor(1.0), torch.linspace(0, 1, 5), options=options)) == 5
    )
    with pytest.raises(AssertionError, match="max_num_steps") as caught:
        solve_decay(options=options)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, aca.StepLimitError) and isinstance(error, AssertionError)  # noqa: PT018


@both
@pytest.mark.parametrize(
    "options", [{"checkpoints": 2}, {"gradient": "stagewise"}, {"memory_budget": "1MB"}]
)
def test_our_options_pass_through(odeint, options):
    func = Field()
    y = odeint(func, torch.ones(3), torch.tensor([0.0, 2.0]), options=options)
    func.nfe = 0
    y.sum().backward()
    assert func.nfe > 0


def test_first_callback_of_a_fixed_step_adjoint_runs_without_grad_like_the_others():
    func, modes = Decay(), []
    func.callback_step = lambda t, y, dt: modes.append((torch.is_grad_enabled(), y.requires_grad))
    aca.odeint_adjoint(func, leaf(1.0), torch.tensor([0.0, 0.5, 1.0]), method="rk4")
    assert modes == [(False, False)] * 2


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("method", [{}, {"method": "rk4", "options": {"step_size": 0.3}}])
@pytest.mark.parametrize("end", [10, -10])
def test_event_time_is_one_at_which_the_function_is_zero(odeint, dtype, method, end):
    event_t, _ = aca.odeint_event(
        lambda t, y: -y / end,
        torch.ones(1, dtype=dtype),
        torch.zeros((), dtype=dtype),
        event_fn=lambda t, y: end - t,
        reverse_time=end < 0,
        odeint_interface=odeint,
        **method,
    )
    assert event_t.item() == end


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_samples_event_time_is_one_at_which_the_function_is_zero(dtype):
    def event_time(end, **options):
        y0, t0 = torch.ones_like(end), torch.zeros_like(end)
        arguments = {"event_fn": lambda t, y: end - t, "options": options}
        return aca.odeint_event(lambda t, y: -y / 10, y0, t0, **arguments)[0]

    ends = torch.linspace(0.1, 10, 30, dtype=dtype)
    assert torch.equal(torch.func.vmap(event_time)(ends), ends)
    found = event_time(ends.requires_grad_(), per_sample=True)
    assert torch.equal(found, ends)
    assert_same(torch.autograd.grad(found.sum(), ends)[0], torch.ones_like(ends), 1e-6)


@both
def test_member_that_the_loss_does_not_depend_on_gets_zeros(odeint):
    def gradient(odeint):
        y0 = (leaf([1.0, 2.0]), torch.ones(3))
        y = odeint(lambda t, y: (-y[0], -y[1]), y0, torch.tensor([0.0, 1.0]))
        y[1].sum().backward()
        return y0[0].grad.tolist()

    assert gradient(odeint) == [0, 0]
    assert gradient(torchdiffeq.odeint) == pytest.approx([0, 0], abs=1e-9)


def test_grid_constructor_gets_the_flattened_state():
    seen, y0 = [], (torch.ones(2, 2), torch.zeros(3))
    options = {"grid_constructor": lambda func, y, t: seen.append(y) or t}
    aca.odeint(lambda t, y: y, y0, torch.tensor([0.0, 1]), method="euler", options=options)
    assert seen[0].tolist() == [1] * 4 + [0] * 3


@pytest.mark.parametrize(
    "settings",
    [
        {"rtol": np.array([1e-8, 1e-8])},
        {"atol": [torch.full((4,), 1e-9), np.full(3, 1e-9)]},
        {"options": {"jump_t": torch.tensor([0.5, math.inf])}},
        {"options": {"step_t": [math.inf]}},
        {"options": {"first_step": 0}},
    ],
)
def test_forms_of_options_that_torchdiffeq_takes(settings):
    y0 = torch.ones(2, 2), torch.ones(3)
    y = aca.odeint(lambda t, y: (-y[0], -y[1]), y0, torch.tensor([0.0, 1]), **settings)
    assert y[1][1].tolist() == pytest.approx([math.exp(-1)] * 3, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fixed_step_callback_gets_times_in_the_dtype_of_t(dtype):
    def func(t, y):
        return -y

    seen = set()
    func.callback_step = lambda t, y, dt: seen.update({t.dtype, dt.dtype})
    aca.odeint(func, torch.ones(1), torch.tensor([0.0, 1], dtype=dtype), method="euler")
    assert seen == {dtype}


def test_implicit_adams_refuses_too_few_tolerances():
    y0 = (torch.ones(1), torch.ones(1))
    with pytest.raises(aca.OptionError, match="one for each member"):
        aca.odeint(
            lambda t, y: y, y0, torch.linspace(0, 1, 9), rtol=(1e-6,), method="implicit_adams"
        )
