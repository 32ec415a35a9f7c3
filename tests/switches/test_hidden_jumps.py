"""A jump that was not located is found from the steps. Nothing else is taken for one."""

import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import softplus

import aca
from tests.helpers import leaf

pytestmark = pytest.mark.usefixtures("float64")

CANNOT_BE_LOCATED = "in a way that cannot be located"


def mask_without_grad(z):
    with torch.no_grad():
        return z > 1


def sign_without_grad(z):
    with torch.no_grad():
        sign = torch.sign(z - 1)
    return (sign + 1) / 2


scripted = torch.jit.CompilationUnit("def above(z):\n    return z > 1\n").above


# Each says whether z is above 1.
HIDDEN = {
    "item": lambda z: z.item() > 1,
    "float": lambda z: math.floor(float(z.sum())) > 0,
    "tolist": lambda z: z.tolist()[0] > 1,
    "no_grad": mask_without_grad,
    "sign under no_grad": sign_without_grad,
    "torchscript": scripted,
    "equality": lambda z: torch.relu(z - 1) != 0,
    "quotient": lambda z: (1 + (z - 1) / (z - 1).abs()) / 2,
    "argsort": lambda z: torch.cat([z, torch.ones(1)]).argsort()[:1],
    "nonzero": lambda z: len(torch.relu(z - 1).nonzero()),
}


def two_speeds(is_above, p):
    return lambda t, z: p + (3 - p) * is_above(z) + 0 * z


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("rtol", [None, 1e-4])
@pytest.mark.parametrize("spelling", HIDDEN)
def test_hidden_jump_raises_with_its_time(spelling, rtol):
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED) as raised:
        aca.solve(two_speeds(HIDDEN[spelling], leaf(1.0)), torch.zeros(1), t1=2, rtol=rtol)
    time = float(re.search(r"t=([\d.]+)", str(raised.value))[1])
    assert time == pytest.approx(1, abs=0.02)


def beside_a_fast_oscillator(is_above, p):
    def func(t, z):
        slow = p + 0.2 * is_above(z[:1]) + 0 * z[:1]
        return torch.cat([slow, z[2:], -2500 * z[1:2].sin()])

    return func, torch.tensor([0, 1, 0.0])


def with_a_large_offset(is_above, p):
    return lambda t, z: p + 0.2 * is_above(z - 1e4) - 0.3 * (z - 1e4), torch.tensor([1e4])


@torch.library.custom_op("aca_tests::above", mutates_args=())
def above_by_extension(z: torch.Tensor) -> torch.Tensor:
    return (z > 1).to(z.dtype)


above_by_extension.register_autograd(lambda ctx, gradient: 0 * gradient)


def unwatched(is_above):
    """As a function in C++ is, whose operations reach only the dispatcher."""

    def call(z):
        with torch._C.DisableTorchFunction():
            return is_above(z)

    return call


def nearest_pixel(z):
    grid = torch.stack([z - 1, 0 * z], -1).view(1, 1, 1, 2)
    image = torch.tensor([0, 1.0]).view(1, 1, 1, 2)
    return nn.functional.grid_sample(image, grid, "nearest", "border", False).view(1)


WEAK = HIDDEN | {
    "an extension's operator": above_by_extension,
    "an unwatched mask": unwatched(lambda z: z > 1),
    "an unwatched sign": unwatched(lambda z: (z - 1).sign() / 2),
    "an exported sign": lambda z: torch.ops.aten.sign.default(z - 1) / 2,
    "nearest pixel": nearest_pixel,
    "slogdet": lambda z: torch.linalg.slogdet((z - 1).view(1, 1)).sign / 2,
    "angle": lambda z: torch.atan2(z - 1, -torch.ones(1)) / 6,
    "arctan": lambda z: (1 / (z - 1)).atan() / 3,
    "guarded quotient": lambda z: (z - 1) / (z - 1).abs().clamp(min=1e-30) / 2,
    "reciprocal": lambda z: (z - 1) * (1 / (z - 1).abs()) / 2,
    "root of a square": lambda z: (z - 1) * (z - 1).square().rsqrt() / 2,
    "normalize": lambda z: torch.nn.functional.normalize(z - 1, dim=0) / 2,
    "quotient by a norm": lambda z: (z - 1) / (z - 1).norm() / 2,
    "gradient of a norm": lambda z: torch.func.grad(lambda x: (x - 1).norm(1))(z) / 2,
    "complex log": lambda z: (1j * (z - 1) - 1e9).log().imag / 6,
    "complex root": lambda z: ((1j * (z - 1) / 1e9 - 1) ** 0.5).imag / 2,
    "torch.func": lambda z: torch.func.grad(lambda x: (x - 1).relu().sum())(z),
    "item in a script": torch.jit.CompilationUnit(
        "def above(z):\n    return float(z.sum().item() > 1)\n"
    ).above,
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("model", [beside_a_fast_oscillator, with_a_large_offset])
@pytest.mark.parametrize("spelling", WEAK)
@pytest.mark.mostly_slow(3)
def test_jump_that_hardly_disturbs_the_error_control_raises(spelling, model):
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(*model(WEAK[spelling], leaf(1.0)), t1=2)


@pytest.mark.parametrize("options", [{"per_sample": True}, {"compile": "native"}])
def test_weak_jump_raises_in_the_other_loops(options):
    func, z0 = with_a_large_offset(HIDDEN["quotient"], leaf(1.0))
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(func, z0, options, t1=2)


@pytest.mark.compiles
def test_weak_jump_in_compiled_code_raises():
    is_above = torch.compile(HIDDEN["equality"], backend="eager")
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(*with_a_large_offset(is_above, leaf(1.0)), t1=2)


def from_then_on(is_later, is_above):
    func, z0 = beside_a_fast_oscillator(is_above, leaf(1.0))
    plain, _ = beside_a_fast_oscillator(torch.zeros_like, leaf(1.0))
    return lambda t, z: (func if is_later(t) else plain)(t, z), z0


@pytest.mark.parametrize("is_later", [lambda t: t > 0.3, lambda t: t.item() > 0.3])
@pytest.mark.parametrize("options", [{}, {"event": lambda t, z: z[0] - 9, "on_event": print}])
@pytest.mark.mostly_slow(3)
def test_weak_jump_in_a_later_branch_raises(is_later, options):
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(*from_then_on(is_later, HIDDEN["quotient"]), options, t1=2)


def test_weak_jump_in_a_branch_that_a_reset_turns_on_raises():
    flags = {"is_on": False}

    def turn_on(t, z, index):
        flags["is_on"] = True
        return z

    model = from_then_on(lambda t: flags["is_on"], HIDDEN["quotient"])
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(*model, t1=2, jump_t=[0.3], on_jump=turn_on)


def among_many_oscillators(is_above, p):
    def func(t, z):
        return torch.cat([p + 0.2 * is_above(z[:1]), z[101:], -25 * z[1:101].sin()])

    return func, torch.cat([torch.zeros(1), torch.ones(200)])


TRANSITIONS = {
    "sigmoid": lambda x, k: (k * x).sigmoid(),
    "learned width": lambda x, k: (1 + (x / leaf(1 / k)).tanh()) / 2,
    "ramp": lambda x, k: (k * x + 0.5).clamp(0, 1),
    "two ReLUs": lambda x, k: (k * x + 0.5).relu() - (k * x - 0.5).relu(),
    "ramp that is scaled afterwards": lambda x, k: k * x.clamp(-0.5 / k, 0.5 / k) + 0.5,
    "ReLUs, then scaled": lambda x, k: k * ((x + 0.5 / k).relu() - (x - 0.5 / k).relu()),
    "softplus": lambda x, k: k * (softplus(x + 0.5 / k, 10 * k) - softplus(x - 0.5 / k, 10 * k)),
    "exponential": lambda x, k: 1 / (1 + (-k * x).clamp(max=50).exp()),
    "a layer": lambda x, k: nn.functional.linear(x, torch.tensor([[k]])).sigmoid(),
    "softmax": lambda x, k: (k * torch.cat([x, 0 * x])).softmax(0)[:1],
}


@pytest.mark.parametrize("name", TRANSITIONS)
@pytest.mark.parametrize("steepness", [1e3, 3e3])
@pytest.mark.parametrize("model", [among_many_oscillators, beside_a_fast_oscillator])
@pytest.mark.parametrize("speed", [0.9, 1.03])
@pytest.mark.mostly_slow(60)
def test_weak_steep_transition_has_its_gradient(name, steepness, model, speed):
    p = leaf(speed)
    aca.solve(*model(lambda z: TRANSITIONS[name](z - 1, steepness), p), t1=2).z[0].backward()
    assert p.grad.item() == pytest.approx(2 + 0.2 / speed**2, rel=5e-3)


@pytest.mark.parametrize("options", [{}, {"per_sample": True}, {"compile": "native"}])
@pytest.mark.parametrize("steepness", [1e2, 1e3])
@pytest.mark.mostly_slow(2)
def test_steep_transition_at_a_large_offset_has_its_gradient(steepness, options):
    p = leaf(1.03)

    def func(t, z):
        return p + 0.2 * (steepness * (z - 1e4 - 1)).sigmoid()

    aca.solve(func, torch.tensor([1e4]), options, t1=2).z.backward()
    assert p.grad.item() == pytest.approx(2 + 0.2 / 1.03**2, rel=5e-3)


@pytest.mark.parametrize("rtol", [1e-6, 1e-7])
@pytest.mark.mostly_slow(2)
def test_steep_transition_has_its_gradient_at_a_tight_tolerance_that_is_given(rtol):
    p = leaf(1.03)
    model = among_many_oscillators(lambda z: (1e4 * (z - 1)).sigmoid(), p)
    aca.solve(*model, t1=2, rtol=rtol).z[0].backward()
    assert p.grad.item() == pytest.approx(2 + 0.2 / 1.03**2, rel=5e-3)


def test_prepared_sigmoid_that_has_become_steep_has_its_gradient():
    def func(t, z, p, steepness):
        return p + 0.2 * (steepness * (z - 1e4 - 1)).sigmoid()

    p = leaf(1.03)
    z0 = torch.tensor([1e4])
    prepared = aca.prepare(func, z0, t1=2, args=(p, torch.tensor(1.0)), compile="native")
    prepared(z0, p, torch.tensor(1e3)).z.backward()
    assert p.grad.item() == pytest.approx(2 + 0.2 / 1.03**2, rel=5e-3)


def guarded(z):
    assert z.isfinite().all()
    return z


SMOOTH = {
    "a guard": guarded,
    "a norm": lambda z: z / z.square().mean().add(1e-6).sqrt(),
    "saturation": lambda z: z**2 / (1 + z**2),
    "gravity": lambda z: z / (z[0] ** 2 + z[1] ** 2).sqrt() ** 3,
    "a direction": lambda z: torch.nn.functional.normalize(z, dim=0) + z / z.norm(),
    "a complex square": lambda z: ((1j * z) ** 2).real,
    "a root": lambda z: z.square().add(1).sqrt() / 2,
    "a gentle sigmoid": lambda z: (3 * z).tanh(),
    "a network in other units": lambda z: (100 * z @ torch.eye(2) / 100).tanh(),
    "a reaction's rate": lambda z: (30 - 9000 / (300 + z / 10)).exp(),
    "a phase": lambda z: (20j * z / 20).exp().real,
    "unsigned factors": lambda z: z * torch.ones(2, dtype=torch.uint16),
    "a large rate": lambda z: 100 * z.tanh() / 100,
    "a table from NumPy": lambda z: z * torch.from_numpy(np.ones(2)),
    "unused indices": lambda z: z.sort().values,
    "a script": torch.jit.CompilationUnit("def wave(z):\n    return z.sin()\n").wave,
}


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_steps_are_not_examined(name):
    p = leaf(1.0)
    smooth = SMOOTH[name]
    stats = aca.solve(lambda t, z: p * smooth(z), torch.tensor([1, 2.0]), t1=3, rtol=2e-5).stats
    assert stats.nfe_probes <= 1 < stats.accepted


def by_odeint(func, z0):
    return aca.odeint(func, z0, torch.tensor([0, 2.0]))


WAYS = {
    "float32": lambda func, z0: aca.solve(func, z0.float(), t1=2),
    "odeint": by_odeint,
    "stagewise": lambda func, z0: aca.solve(func, z0, t1=2, gradient="stagewise"),
    "per_sample": lambda func, z0: aca.solve(
        func, torch.tensor([0, 3, -9.0]), t1=2, per_sample=True
    ),
    "batch": lambda func, z0: aca.solve(func, torch.linspace(0, 50, 50), t1=2),
    "rodas5p": lambda func, z0: aca.solve(func, z0, t1=2, method="rodas5p"),
    "bosh3": lambda func, z0: aca.solve(func, z0, t1=2, method="bosh3"),
    "dopri8": lambda func, z0: aca.solve(func, z0, t1=2, method="dopri8"),
    "backwards": lambda func, z0: aca.solve(func, (z0 + 3).requires_grad_(), t1=-2),
    "reset": lambda func, z0: aca.solve(func, z0, t1=2, jump_t=[0.5], on_jump=lambda t, z, i: z),
    "beside a switch": lambda func, z0: aca.solve(lambda t, z: func(t, z) + (z > 0.3), z0, t1=2),
    "inductor": lambda func, z0: aca.solve(func, z0, t1=2, compile="inductor"),
    "native": lambda func, z0: aca.solve(func, z0, t1=2, compile="native"),
    "native batch": lambda func, z0: aca.solve(
        func, torch.tensor([3, 0, -9.0]), t1=2, compile="native", per_sample=True
    ),
    "jvp": lambda func, z0: torch.func.jvp(lambda z: aca.solve(func, z, t1=2).z, (z0,), (z0 + 1,)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.mostly_slow(5)
def test_every_way_of_solving_finds_it(way, request):
    if way == "inductor":
        request.getfixturevalue("graphs")
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        WAYS[way](two_speeds(HIDDEN["quotient"], leaf(1.0)), torch.zeros(1))


def wrapped_angle(p):
    return lambda t, z: torch.stack([z[1], -p * torch.atan2(z[0].sin(), z[0].cos()) - 0.1 * z[1]])


def force_of_a_relu(p):
    def func(t, z):
        with torch.enable_grad():
            x = z[0].clone().requires_grad_()
            (force,) = torch.autograd.grad(p * torch.relu(x) + x**2 / 2, x, create_graph=True)
        return torch.stack([z[1], -force])

    return func


def constant_pull(p):
    return lambda t, z: torch.stack([z[1], -p * z[0] / z[0].abs()])


@pytest.mark.parametrize(
    ("model", "z0"),
    [(wrapped_angle, [0, 5.0]), (force_of_a_relu, [1.0, 0]), (constant_pull, [1.0, 0])],
)
def test_jump_in_a_force(model, z0):
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(model(leaf(1.0)), torch.tensor(z0), t1=5)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, t, state):
        with torch.enable_grad():
            x = state[0].requires_grad_()
            velocity = 3 * self.net(x)
            (divergence,) = torch.autograd.grad(velocity.sum(), x, create_graph=True)
        return velocity, -divergence


def test_flow_of_a_relu_network_raises_unless_the_tolerance_is_loose():
    flow = Flow()
    x = torch.linspace(-2, 2, 32)[:, None]
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(flow, (x, 0 * x))
    aca.solve(flow, (x, 0 * x), rtol=1e-3).z[1].sum().backward()
    assert flow.net[0].weight.grad.abs().sum() > 0


def test_learned_time_of_a_hidden_jump():
    start = leaf(1.0)
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(lambda t, z: (t - start) / (t - start).abs() - z, torch.ones(1), t1=2)


@settings(max_examples=10)
@given(start=st.floats(0.2, 1.8), is_in_state=st.booleans())
def test_jump_at_a_fixed_time_costs_no_term(start, is_in_state):
    p = leaf(2.0)

    def func(t, z):
        time = z[1].item() if is_in_state else t.item()
        return torch.stack([p * (time > start) - z[0], torch.ones(())])

    aca.solve(func, torch.tensor([1.0, 0.0]), t1=2).z[0].backward()
    assert p.grad.item() == pytest.approx(1 - math.exp(start - 2), rel=1e-2)


@pytest.mark.parametrize(
    "options", [{"switches": False}, {"gradient": "backprop"}, {"gradient_rtol": math.inf}]
)
def test_user_may_ask_for_the_gradient_without_the_term(options):
    p = leaf(1.0)
    aca.solve(two_speeds(HIDDEN["item"], p), torch.zeros(1), t1=2, **options).z.backward()
    assert p.grad.item() == pytest.approx(1, abs=1e-3)


def test_value_alone_needs_no_term():
    z = aca.solve(two_speeds(HIDDEN["item"], torch.tensor(1.0)), torch.zeros(1), t1=2).z
    assert z.item() == pytest.approx(4, rel=1e-4)


def test_jump_that_an_event_comes_before_is_not_reached():
    p = leaf(1.0)
    func = two_speeds(HIDDEN["item"], p)
    aca.solve(func, torch.zeros(1), t1=2, event=lambda t, z: z - 0.9).event_t.backward()
    assert p.grad.item() == pytest.approx(-0.9, rel=1e-3)


@pytest.mark.parametrize("convert", [lambda z: z.to(torch.long), lambda z: z.type(torch.int32)])
def test_index_by_conversion_is_located(convert):
    speeds = leaf([1.0, 3.0, 3.0, 3.0, 3.0])
    aca.solve(lambda t, z: speeds[convert(z)], torch.zeros(1), t1=2).z.backward()
    assert speeds.grad[0].item() == pytest.approx(3, rel=1e-3)


@pytest.mark.parametrize("channel", [3, 10])
@pytest.mark.mostly_slow(2)
def test_one_channel_that_jumps_among_kinks_is_located(channel):
    p = leaf(1.0)
    step = 2 * torch.eye(16)[channel]
    z0 = torch.linspace(0.5, 0.9, 16).index_fill(0, torch.tensor(channel), 0)

    def func(t, z):
        return torch.where(z > 1, p + step + 0.1 * (z - 1) * (step == 0), p + 0 * z)

    aca.solve(func, z0, t1=2).z[channel].backward()
    assert p.grad.item() == pytest.approx(4, rel=1e-3)  # z = 1 + (p + 2)·(2 - 1/p)


class Relay:
    def __init__(self, read):
        self.on = True
        self.read = read

    def __call__(self, t, z):
        if self.read(z) > 1:
            self.on = False
        elif self.read(z) < 0.5:
            self.on = True
        return 2 * self.on - z


@pytest.mark.parametrize("read", [lambda z: z, lambda z: z.item()])
def test_relay_with_a_flag_is_refused_even_without_a_gradient(read):
    with pytest.raises(aca.OptionError, match="on_event"):
        aca.solve(Relay(read), torch.zeros(1), t1=5)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return 0.1 * gradient


def rounded_without_grad(z):
    with torch.no_grad():
        correction = z.round() - z
    return z + correction


def rounded_in_place(z):
    rounded = z.clone()
    with torch.no_grad():
        rounded.round_()
    return rounded


class RoundedByNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy().round())

    @staticmethod
    def backward(ctx, gradient):
        return gradient


THEIRS = {
    "in place": rounded_in_place,
    "NumPy": RoundedByNumpy.apply,
    "quantisation": lambda z: torch.fake_quantize_per_tensor_affine(z.float(), 0.25, 0, -128, 127),
    "a detached mask": lambda z: z.detach() > 1,
    "detach": lambda z: z + (z.round() - z).detach(),
    "hard and soft": lambda z: (z > 1).double() - z.sigmoid().detach() + z.sigmoid(),
    "no_grad": rounded_without_grad,
    "Function": lambda z: Spike.apply(z - 1),
}


@pytest.mark.parametrize("name", THEIRS)
@pytest.mark.mostly_slow(3)
def test_straight_through_estimator_stays_the_users(name):
    def gradient(**options):
        p = leaf(1.0)
        aca.solve(lambda t, z: p + THEIRS[name](z), torch.zeros(1), t1=1.5, **options).z.backward()
        return p.grad

    assert gradient() == gradient(switches=False)


class Smooth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def test_another_function_does_not_excuse_a_jump():
    func = two_speeds(HIDDEN["item"], leaf(1.0))
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(lambda t, z: func(t, z) + 0.01 * Smooth.apply(z), torch.zeros(1), t1=2)


def test_another_detach_does_not_excuse_a_jump():
    func = two_speeds(HIDDEN["item"], leaf(1.0))
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(lambda t, z: func(t, z) + 0.01 * z.detach(), torch.zeros(1), t1=2)


REGULARISED_SIGNS = {
    "root": lambda x: x / (x * x + 1e-12).sqrt(),
    "softsign": lambda x: x / (x.abs() + 1e-8),
    "clamp": lambda x: (1e6 * x).clamp(-1, 1),
    "tanh": lambda x: (1e5 * x).tanh(),
}


def by_solve(func, z0, t):
    return aca.solve(func, z0, t_eval=t).z


def pulled_by(sign, p, solve=by_solve):
    def func(t, z):
        return torch.stack([z[1], -p * sign(z[0])])

    return solve(func, torch.tensor([1, 0], dtype=p.dtype), torch.tensor([0, 5.0]))[-1, 0]


@pytest.mark.parametrize("name", REGULARISED_SIGNS)
@pytest.mark.parametrize("solve", [by_solve, aca.odeint, aca.odeint_adjoint])
@pytest.mark.mostly_slow(5)
def test_regularised_sign_has_the_gradient_of_the_sign(name, solve):
    p = leaf(1.0)
    pulled_by(REGULARISED_SIGNS[name], p, solve).backward()
    # In its last quarter period, x = 1 - (5·√p - 4·√2)² / 2.
    assert p.grad.item() == pytest.approx(2.5 * (4 * math.sqrt(2) - 5), rel=2e-2)


def test_sign_that_is_too_steep_for_float32_raises():
    p = torch.ones((), dtype=torch.float32, requires_grad=True)
    with pytest.raises(aca.OptionError, match="or solve in float64"):
        pulled_by(lambda x: (1e6 * x).tanh(), p)


def steep(steepness, level, p):
    return two_speeds(lambda z: (1 + torch.tanh(steepness * (z - level))) / 2, p)


@pytest.mark.parametrize("steepness", [1e3, 3e3, 1e4, 1e5, 1e6, 1e7])
@pytest.mark.parametrize("level", [1, 1.013])
@pytest.mark.parametrize("options", [{}, {"per_sample": True}, {"compile": "native"}])
@pytest.mark.mostly_slow(11)
def test_steep_tanh_is_no_jump_and_has_its_gradient(steepness, level, options):
    p = leaf(1.0)
    func = steep(torch.tensor(steepness), torch.tensor(level), p)
    aca.solve(func, torch.zeros(1), options, t1=2).z.backward()
    assert p.grad.item() == pytest.approx(3 * level, rel=1e-2)


@pytest.mark.parametrize("steepness", [1e2, 1e3, 1e4])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, None), (torch.float64, 1e-4)])
def test_steep_tanh_is_no_jump_at_a_coarser_tolerance(steepness, dtype, rtol):
    p = torch.ones((), dtype=dtype, requires_grad=True)
    z = aca.solve(steep(steepness, 1, p), torch.zeros(1, dtype=dtype), t1=2, rtol=rtol).z
    assert z.item() == pytest.approx(4, rel=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 273.15])
def test_rounding_is_no_jump(dtype, offset):
    rate = torch.tensor(40.0, dtype=dtype, requires_grad=True)
    shift = offset if dtype == torch.float32 else 0

    def func(t, z):
        return rate * ((1.3 + shift) - (z + shift))

    sol = aca.solve(func, torch.linspace(0, 2, 5).to(dtype), t1=5)
    torch.testing.assert_close(sol.z, torch.full_like(sol.z, 1.3), rtol=0.02, atol=0)


@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_relu_network_is_no_jump(dropout, dtype):
    net = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 2)).to(dtype)
    z0 = torch.randn(2, 2, dtype=dtype)
    rtol = 5e-4 if dropout else None
    stats = aca.solve(lambda t, z: 10 * net(z) - z, z0, t1=0.3 if dropout else 3, rtol=rtol).stats
    assert stats.nfe_probes < 0.2 * stats.nfe_forward


def logged(func):
    """Reading the state into Python has every step examined."""
    return lambda t, z: func(t, z) if z.abs().max().item() < 1e9 else None


NEAR_ZERO = {
    "sigmoid": (lambda t, z: 2 - 4 * z.sigmoid(), [1, -0.5], [0, 0]),
    "exp": (lambda t, z: (-z).exp() - 1, [1], [0]),
    "log": (lambda t, z: torch.stack([-z[0], (1 + z[0]).log()]), [1, 0], [0, math.pi**2 / 12]),
    "an identity": (
        lambda t, z: torch.stack([-z[0], z[0].sin() ** 2 + z[0].cos() ** 2 - 1]),
        [1, 0],
        [0, 0],
    ),
}


@pytest.mark.parametrize("name", NEAR_ZERO)
@pytest.mark.parametrize("is_logged", [False, True])
@pytest.mark.mostly_slow(3)
def test_rounding_of_a_term_that_is_larger_than_the_state_is_no_jump(name, is_logged):
    func, start, expected = NEAR_ZERO[name]
    z0 = torch.tensor(start, dtype=torch.float32, requires_grad=True)
    func = logged(func) if is_logged else func
    sol = aca.solve(func, z0, t1=25)
    assert sol.z.tolist() == pytest.approx(expected, abs=1e-5)
    assert sol.stats.nfe_forward <= aca.solve(func, z0, t1=25, switches=False).stats.nfe_forward


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (64 * x).round() / 64

    @staticmethod
    def backward(ctx, gradient):
        return gradient


QUANTISERS = {
    "Function": Rounded.apply,
    "quantisation": lambda z: torch.fake_quantize_per_tensor_affine(z, 0.03, 0, -128, 127),
    "script": torch.jit.CompilationUnit(
        "def rounded(z):\n    return z + ((32 * z).round() / 32 - z).detach()\n"
    ).rounded,
}


@pytest.mark.parametrize("name", QUANTISERS)
@pytest.mark.parametrize("rtol", [1e-4, None])
@pytest.mark.mostly_slow(5)
def test_network_on_a_quantised_state_stays_the_users(name, rtol):
    net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)).float()
    z0 = torch.randn(4, 4, dtype=torch.float32, requires_grad=True)
    quantise = QUANTISERS[name]

    def gradient(**options):
        z = aca.solve(logged(lambda t, z: net(quantise(z))), z0, options, rtol=rtol).z
        return torch.autograd.grad(z.sum(), z0)[0]

    assert torch.equal(gradient(), gradient(switches=False))


def test_complex_state_is_examined():
    z0 = torch.tensor([1 + 1j, 2j], requires_grad=True)
    z = aca.solve(logged(lambda t, z: 1j * z), z0).z
    torch.testing.assert_close(z, z0 * complex(math.cos(1), math.sin(1)), rtol=1e-5, atol=0)
    with pytest.raises(aca.OptionError, match=CANNOT_BE_LOCATED):
        aca.solve(lambda t, z: 1j + 0.2j * (z[0].imag.item() > 1.5) + 0 * z, z0)


@pytest.mark.filterwarnings("ignore:.*keeps every step")
def test_saturated_tanh_has_no_kink_in_float32():
    def end(k):
        z0 = torch.ones((), dtype=k.dtype)
        return aca.solve(lambda t, z: -(k * z).tanh(), z0).z

    def closed_form(k):
        return (k.sinh() * (-k).exp()).asinh() / k

    k = torch.tensor(20.0)
    expected = torch.func.hessian(closed_form)(k)
    assert torch.func.hessian(end)(k.float()).item() == pytest.approx(expected.item(), rel=1e-2)
