"""A solve under `torch.func` and forward-mode AD, against closed forms and loops over elements."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import aca
from benchmarks.memory import measure
from tests.helpers import INV_E, TIGHT, Decay, Net, assert_same, leaf

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:Under torch.func transforms, reverse mode"),
]

CLOSE = {"rtol": 1e-7, "atol": 1e-9}
THEIRS = {"rtol": 1e-2, "atol": 1e-4, "options": {"gradient_rtol": 1e9}}
# The derivatives' error is measured, but shortens no step. So all transforms agree to rounding.
LOOSE = {"rtol": 1e-2, "atol": 1e-4, "gradient_rtol": 1e9}
RK4 = {"method": "rk4", "h": 0.25}
slow = pytest.mark.slow


def by_dual(function):
    def derivative(x):
        with forward_ad.dual_level():
            result = function(forward_ad.make_dual(x, torch.ones_like(x)))
            return forward_ad.unpack_dual(result).tangent

    return derivative


def by_jvp(function):
    return lambda x: jvp(function, (x,), (torch.ones_like(x),))[1]


def by_vjp(function):
    return lambda x: vjp(function, x)[1](torch.ones_like(x))[0]


def in_a_loop(function):
    return lambda xs: torch.stack([function(x) for x in xs])


def by_autograd(function):
    return lambda x: torch.autograd.functional.jacobian(function, x)


def by_block(a):
    return functional_call(aca.ODEBlock(Decay(), CLOSE), {"func.a": a}, torch.tensor(1.0))


def by_odeint_adjoint(a):
    return aca.odeint_adjoint(lambda t, z: a * z, torch.tensor(1.0), torch.tensor([0, 1.0]))[1]


# Each is exp(a).
ENTRIES = {
    "solve": lambda a: aca.solve(lambda t, z: a * z, torch.tensor(1.0), CLOSE).z,
    "odesolve_adjoint": lambda a: aca.odesolve_adjoint(lambda t, z: a * z, torch.ones(()), CLOSE),
    "odeint_adjoint": by_odeint_adjoint,
    "block": by_block,
}
FIRST = {
    "grad": grad,
    "vjp": by_vjp,
    "jacrev": jacrev,
    "jvp": by_jvp,
    "jacfwd": jacfwd,
    "dual": by_dual,
}
SECOND = {
    "hessian": hessian,
    "grad-grad": lambda f: grad(grad(f)),
    "jacrev-jacfwd": lambda f: jacrev(jacfwd(f)),
    "jacfwd-jacfwd": lambda f: jacfwd(jacfwd(f)),
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("transform", [*FIRST, "hessian"])
@pytest.mark.mostly_slow(3)
def test_derivative_with_default_options(transform, entry):
    derivative = (FIRST | SECOND)[transform](ENTRIES[entry])
    assert derivative(torch.tensor(-1.0)).item() == pytest.approx(INV_E, rel=1e-5)


@pytest.mark.parametrize("transform", SECOND)
@pytest.mark.mostly_slow(3)
def test_second_derivative(transform):
    def solve(a):  # 1 / (1 + a)
        return aca.solve(lambda t, z: -a * z * z, torch.tensor(1.0), CLOSE).z

    assert SECOND[transform](solve)(torch.tensor(0.5)).item() == pytest.approx(2 / 1.5**3, rel=1e-5)


@pytest.mark.parametrize("transform", ["grad", "jacfwd", "dual"])
@pytest.mark.parametrize("steps", [TIGHT, {"method": "rk4", "h": 0.013}], ids=["adaptive", "fixed"])
@pytest.mark.parametrize("variable", ["rate", "start", "time"])
def test_derivative_by(variable, steps, transform):
    def solve(x):
        given = {"rate": -1, "start": torch.tensor(1.0), "time": 1.0, variable: x}
        times = [0.3, given["time"]]
        return aca.solve(lambda t, z: given["rate"] * z, given["start"], steps, t_eval=times).z[-1]

    derivative = FIRST[transform](solve)(torch.tensor(-1.0 if variable == "rate" else 1.0))
    assert derivative.item() == pytest.approx(-INV_E if variable == "time" else INV_E)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("transform", [lambda f: f, grad], ids=["value", "grad"])
def test_vmap_with_default_options(transform, entry):
    rates = torch.tensor([-1.0, 0.5])
    assert_same(vmap(transform(ENTRIES[entry]))(rates), rates.exp(), 1e-5)


COMPOSITIONS = {
    "vmap-jacfwd": lambda f: vmap(jacfwd(f)),
    "vmap-hessian": lambda f: vmap(hessian(f)),
    "vmap-vmap": lambda f: lambda x: vmap(vmap(f))(x.reshape(2, 2)).flatten(),
    "grad-vmap": lambda f: grad(lambda x: vmap(f)(x).sum()),
    "jvp-vmap": lambda f: by_jvp(vmap(f)),
    "backward-vmap": lambda f: by_autograd(lambda x: vmap(f)(x).sum()),
    "chunks": lambda f: vmap(f, chunk_size=3),
}


@pytest.mark.parametrize("composition", COMPOSITIONS)
def test_compositions_with_vmap(composition):
    rates = torch.tensor([-1.0, 0.5, 0.2, -0.3])
    assert_same(COMPOSITIONS[composition](ENTRIES["solve"])(rates), rates.exp(), 1e-5)


def shrink(t, z):
    return -z * z


def loosely(func=shrink, scale=1, **options):
    return aca.solve(func, scale * torch.tensor([1.0, 2.0]), LOOSE, **options)


def with_fixed_steps(func=shrink, **options):
    return aca.solve(func, torch.tensor([1.0, 2.0]), RK4, **options)


def nested(x):
    def func(t, z):
        return {"a": -z["b"][0] * z["a"], "b": (x * z["a"].sum(),)}

    return aca.solve(func, {"a": torch.ones(2), "b": (torch.tensor(1.0),)}, LOOSE).z["a"]


def constrained(x):
    def func(t, z):
        return torch.stack([-z[1] * z[0], z[1] - 2 * z[0]])

    mass = x * torch.tensor([1.0, 0.0])  # the adjoint would refine these steps; transforms do not
    return loosely(func, method="rodas5p", mass=mass, gradient="backprop", gradient_rtol=None).z


def odeint_event(x):
    y0, t0 = torch.tensor(1.0), torch.tensor(0.0)
    return aca.odeint_event(shrink, y0, t0, event_fn=lambda t, z: z - x / 2, **THEIRS)[0]


# Each takes a number between 0.5 and 1.5 to one place in a solve.
USES = {
    "start": lambda x: loosely(scale=x).z,
    "args": lambda x: loosely(lambda t, z, a: -a * z, args=(x,)).z,
    "nested": nested,
    "complex": lambda x: loosely(lambda t, z: 1j * x * z, scale=1 + 0j).z.real,
    "t0": lambda x: loosely(t0=x - 0.4, t1=1).z,  # one runs backwards
    "t1": lambda x: loosely(t1=x).z,
    "t_eval": lambda x: loosely(t_eval=x * torch.tensor([0.3, 1.0])).z,
    "h": lambda x: with_fixed_steps(h=x / 4).z,
    "fixed": lambda x: with_fixed_steps(lambda t, z: -x * z, t_eval=[0.33, 1]).z,
    "leapfrog": lambda x: with_fixed_steps(lambda t, z: -x * z, method="alf_fixed").z,
    "per_sample": lambda x: loosely(t1=x * torch.tensor([1.0, 2.0]), per_sample=True).z,
    "event": lambda x: loosely(t1=9, event=lambda t, z: z[0] - x / 2).event_t,
    "fixed-event": lambda x: with_fixed_steps(t1=9, event=lambda t, z: z[0] - 0.9 + x / 4).z,
    "on_event": lambda x: (
        loosely(event=lambda t, z: z[0] - 0.6, on_event=lambda t, z, fired: z + x).z
    ),
    "on_jump": lambda x: loosely(jump_t=[0.5], on_jump=lambda t, z, i: z + x).z,
    "jump_t": lambda x: loosely(jump_t=x[None] / 2, on_jump=lambda t, z, i: z + 1).z,
    "rodas5p": lambda x: loosely(lambda t, z: -x * z * z * (1 + t), method="rodas5p").z,
    "mass": constrained,
    "dense": lambda x: loosely(scale=x, dense_output=True).evaluate(x / 2),
    "odeint": lambda x: aca.odeint(shrink, torch.ones(2), x * torch.tensor([0, 1.0]), **THEIRS),
    "odeint_event": odeint_event,
}
QUICK_IN_FORWARD_MODE = ("t_eval", "per_sample", "on_jump", "dense")


@pytest.mark.parametrize("use", USES)
@pytest.mark.mostly_slow(5)
def test_vmap_equals_a_loop(use):
    """To rounding at a loose tolerance, so each call has taken its own steps."""
    xs, function = torch.tensor([0.5, 1.5]), USES[use]
    assert_same(vmap(function)(xs), in_a_loop(function)(xs))
    assert_same(vmap(jacrev(function))(xs), in_a_loop(jacrev(function))(xs))


@pytest.mark.parametrize(
    "use", [x if x in QUICK_IN_FORWARD_MODE else pytest.param(x, marks=slow) for x in USES]
)
def test_forward_mode_equals_autograd(use):
    xs, function = torch.tensor([0.5, 1.5]), USES[use]
    expected = in_a_loop(by_autograd(function))(xs)
    assert_same(jacfwd(function)(xs[0]), expected[0])
    assert_same(vmap(jacfwd(function))(xs), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: loosely(rtol=x / 100).z,
        lambda x: loosely(atol=x / 100 * torch.ones(2)).z,
        lambda x: loosely(norm=lambda error: x * error.abs().max()).z,
        lambda x: loosely(h=x / 10).z,
    ],
    ids=["rtol", "atol", "norm", "h"],
)
def test_vmap_over_step_control(function):
    xs = torch.tensor([0.01, 3.0])
    found = vmap(function)(xs)
    assert_same(found, in_a_loop(function)(xs))
    assert (found[0] - found[1]).abs().max() > 1e-6


def test_rkc_in_forward_mode():
    def solve(x):
        return loosely(scale=x, method="rkc").z

    assert_same(jacfwd(solve)(torch.tensor(1.0)), by_autograd(solve)(torch.tensor(1.0)))


def test_gradients_per_example_of_a_block_with_a_learned_end():
    block = aca.ODEBlock(Net(), LOOSE, t1=nn.Parameter(torch.tensor(0.9)))
    xs, parameters = torch.randn(3, 3), dict(block.named_parameters())

    def loss(parameters, x):
        return functional_call(block, parameters, x).square().sum()

    found = vmap(grad(loss), (None, 0))({k: v.detach() for k, v in parameters.items()}, xs)
    for i, x in enumerate(xs):
        expected = torch.autograd.grad(block(x).square().sum(), list(parameters.values()))
        assert_same([found[name][i] for name in parameters], list(expected))


def test_ensemble():
    blocks = [aca.ODEBlock(Net(), LOOSE, t1=nn.Parameter(torch.tensor(t))) for t in (0.5, 2.0)]
    x, (parameters, _) = torch.randn(4, 3), torch.func.stack_module_state(blocks)
    found = vmap(lambda own: functional_call(blocks[0], own, x))(parameters)
    assert_same(found, torch.stack([block(x) for block in blocks]))


def test_vmap_pads_as_per_sample_does():
    rate, nan = leaf(1.0), math.nan

    def solve(times, level):
        sol = aca.solve(
            lambda t, z: -rate * z,
            torch.ones(()),
            CLOSE,
            t_eval=times,
            event=lambda t, z: z - level,
        )
        return sol.z, sol.reached, sol.event_t

    times = torch.tensor([[0.2, 0.5, 1.0], [0.3, nan, nan]])
    z, reached, event_t = vmap(solve)(times, torch.tensor([0.5, 0.1]))
    assert reached.tolist() == [[True, True, False], [True, False, False]]
    assert_same(z, torch.tensor([[-0.2, -0.5, -0.5], [-0.3, -0.3, -0.3]]).exp(), 1e-6)
    assert event_t.tolist() == pytest.approx([math.log(2), nan], nan_ok=True)
    (found,) = torch.autograd.grad(z.sum() + event_t[0], rate)
    expected = -sum(t * math.exp(-t) for t in (0.2, 0.5, 0.3)) - math.log(2)
    assert found.item() == pytest.approx(expected, rel=1e-5)


def test_nan_in_one_calls_attempts_does_not_reach_a_shared_gradient():
    rate, starts = leaf(1.0), torch.tensor([0.5, 1.5])

    def emptied(z0):  # long steps overshoot to where the root is NaN
        options = {"t1": 5, "event": lambda t, z: z - 0.01, "h": 4}
        return aca.solve(lambda t, z: -rate * z.sqrt(), z0, CLOSE, **options).event_t

    (found,) = torch.autograd.grad(vmap(emptied)(starts).sum(), rate)
    assert_same(found, -2 * (starts.sqrt() - 0.1).sum(), 1e-5)


def test_failure_of_one_call():
    def solve(z0, **options):
        return aca.solve(lambda t, z: rate * z * z, z0, rtol=1e-6, **options).z

    rate, starts = leaf(1.0), torch.tensor([[0.5], [2.0]])
    with pytest.raises(aca.SolveError, match=r"stopped at t=0\.(49|50)"):
        vmap(solve)(starts, min_step=1e-3)
    z = vmap(solve)(starts, min_step=1e-3, per_sample=True, on_failure="stop")
    assert z.flatten().tolist() == pytest.approx([1, 2], rel=1e-4)
    assert torch.autograd.grad(z.sum(), rate)[0].item() == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: loosely(scale=x, method="rkc").z, "vmap and method='rkc'"),
        (lambda x: loosely(scale=x, method="alf").z, "vmap and method='alf'"),
        (lambda x: loosely(scale=x, compile=True).z, "compile cannot be combined"),
        (lambda x: loosely(t_eval=torch.stack([x, 2 - x])).z, "t_eval must be increasing"),
        (lambda x: loosely(rtol=x - 1).z, "rtol must be"),
    ],
)
def test_refusals_under_vmap(function, message):
    with pytest.raises(aca.OptionError, match=message):
        vmap(function)(torch.tensor([0.5, 1.5]))


MEMORY = {
    "jvp": by_jvp,
    "dual": by_dual,
    "jacfwd": jacfwd,
    "vmap-jvp": lambda f: lambda x: vmap(by_jvp(f))(torch.stack([x, 2 * x])),
}


def peaks(transform, counts=(20, 60)):
    func, z0 = Net(size=32, width=32).requires_grad_(False), torch.randn(32, 32)

    def peak(steps):
        options = {"method": "heun_euler", "atol": 1, "h": 1 / steps, "max_step": 1 / steps}
        options["gradient_rtol"] = 1e9
        derivative = transform(lambda x: aca.solve(func, x * z0, options).z.sum())
        return measure(lambda: derivative(torch.tensor(1.0))).peak

    return list(map(peak, counts))


@pytest.mark.parametrize("transform", MEMORY)
@pytest.mark.mostly_slow(3)
def test_forward_modes_memory_is_flat_in_the_steps(transform):
    few, many = peaks(MEMORY[transform])
    assert many <= few  # long steps are sampled, which takes a little more


def test_the_same_measure_sees_reverse_mode_grow():
    few, many = peaks(grad)
    assert many - few > 40 * 32 * 32 * 8  # a state for each further step


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(torch.tensor(1.0))
    return [str(x.message) for x in caught if x.category is UserWarning]


@pytest.mark.parametrize("options", [{}, {"per_sample": True}])
def test_only_reverse_mode_warns_of_memory(options):
    def solve(x, **more):
        return loosely(scale=x, **options, **more).z.sum()

    (message,) = warnings_of(grad(solve))
    assert "keeps every step's graph" in message
    assert warnings_of(grad(lambda x: solve(x, gradient="backprop", gradient_rtol=None))) == []
    assert warnings_of(by_jvp(solve)) == []
    assert warnings_of(lambda x: vmap(solve)(x[None])) == []


def test_memory_warning_is_shown_once_for_a_loop():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            grad(lambda x: loosely(scale=x).z.sum())(torch.tensor(1.0))
    assert [x.filename for x in caught] == [__file__]


@pytest.mark.parametrize(("name", "value"), [("checkpoints", 2), ("memory_budget", "1MB")])
def test_only_reverse_mode_refuses_a_memory_limit(name, value):
    def solve(x):
        return aca.solve(lambda t, z: -z, x, CLOSE, **{name: value}).z

    x = torch.tensor(1.0)
    for reverse in (grad(solve), hessian(solve), lambda x: vmap(solve)(leaf([1.0, 2.0]))):
        with pytest.raises(aca.OptionError, match=f"{name} cannot be combined with reverse mode"):
            reverse(x)
    assert by_jvp(solve)(x).item() == pytest.approx(INV_E)


def in_turns(transform):
    return lambda f: lambda x: vmap(transform(f))(torch.stack([x, x]))[0]


@pytest.mark.parametrize("transform", [grad, jacfwd, in_turns(grad), in_turns(jacfwd)])
@pytest.mark.parametrize(
    "method", ["dopri5", *(pytest.param(x, marks=slow) for x in ("dopri8", "rodas5p"))]
)
@pytest.mark.mostly_slow(3)
def test_derivative_of_a_state_at_rest(transform, method):
    def pendulum(torque):
        def func(t, z):
            return z[1], torque - 4 * z[0].sin() - 0.5 * z[1]

        return aca.solve(func, (torch.tensor(0.0), torch.tensor(0.0)), t1=10, method=method).z[0]

    assert transform(pendulum)(torch.tensor(0.0)) == pytest.approx(0.23664, rel=0.01)


def test_vmap_over_the_times_of_dense_output():
    solution, times = aca.solve(lambda t, z: -z, torch.ones(()), dense_output=True), torch.rand(5)
    assert_same(vmap(solution.evaluate)(times), (-times).exp(), 1e-5)
    with pytest.raises(aca.OptionError, match="finite"):
        vmap(solution.evaluate)(times * math.nan)
