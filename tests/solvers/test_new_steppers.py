"""Methods that are no Runge-Kutta stepper work in every mode, through the protocol alone."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import aca
from aca import _options as options
from aca.solvers.algebra import combine
from aca.solvers.stepper import Carry, ContinuousExtension, Step, Stepper
from tests.helpers import Decay, Net, assert_matches_backprop, gradients, leaf

pytestmark = pytest.mark.usefixtures("float64")

EULER = ((0, 1.0),)
MODES = [{}, {"gradient": "stagewise"}, {"checkpoints": 2}, {"memory_budget": "1MB"}]


class Substeps(Stepper):
    """Euler's method in one to four substeps. Their number is a whim that no replay can guess."""

    error_order = 2
    extension = ContinuousExtension([0], np.ones((1, 1)))

    def __init__(self):
        self.whims = itertools.cycle([2, 4, 1, 3, 2])

    def start(self, field, t, z):
        if t > 0.5:
            field(t, z)  # so that even this takes a varying number of evaluations
        return Carry(field(t, z))

    def step(self, field, interval, z, carry, choices=None):
        count, z1, slope = choices or next(self.whims), z, carry.slope
        for i in range(count):
            slope = field(interval.time(i / count), z1) if i else slope
            z1 = combine(z1, interval.h / count, EULER, [slope])
        mean_slope = [(b - a) / interval.h for a, b in zip(z, z1, strict=True)]
        return Step(interval, z, z1, [mean_slope, carry.slope], count)

    def errors(self, field, step):
        last = field(step.interval.last, step.z1)
        return [[step.interval.h * (b - a) for a, b in zip(step.stages[1], last, strict=True)]]

    def stages_held(self, interpolated, choices=None):
        return 5


def slope_and_jacobian(f, t, z):
    return [*f(t, z), torch.func.jacfwd(lambda x: f(t, [x])[0])(z[0])]


class LinearlyImplicitEuler(Stepper):
    error_order = None
    extension = Substeps.extension

    def start(self, field, t, z):
        slope, jacobian = field(t, z, slope_and_jacobian)
        return Carry([slope], linearization=jacobian)

    def step(self, field, interval, z, carry, choices=None):
        matrix = torch.eye(len(z[0])) - interval.h * carry.linearization
        stages = [[torch.linalg.solve(matrix, carry.slope[0])]]
        return Step(interval, z, combine(z, interval.h, EULER, stages), stages)

    def stages_held(self, interpolated, choices=None):
        return 1


class ImplicitEuler(LinearlyImplicitEuler):
    """The same, with the Jacobian taken inside the step."""

    start = Stepper.start

    def step(self, field, interval, z, carry, choices=None):
        _, jacobian = field(interval.last, z, slope_and_jacobian)
        return super().step(field, interval, z, carry._replace(linearization=jacobian))


class AdamsBashforth(Stepper):
    """Of two steps. Its history begins as the first slope."""

    error_order, carried_states = None, 1
    extension = Substeps.extension

    def start(self, field, t, z):
        return Carry(state=field(t, z))

    def step(self, field, interval, z, carry, choices=None):
        slope = field(interval.first, z)
        stages = [[1.5 * a - 0.5 * b for a, b in zip(slope, carry.state, strict=True)], slope]
        return Step(interval, z, combine(z, interval.h, EULER, stages), stages)

    def next_carry(self, step):
        return Carry(state=step.stages[1])

    def stages_held(self, interpolated, choices=None):
        return 2


@pytest.fixture
def use(monkeypatch):
    def register(kind):
        known = options.named_stepper
        monkeypatch.setattr(options, "NAMES", (*options.NAMES, "new"))
        monkeypatch.setattr(options, "named_stepper", lambda x: kind() if x == "new" else known(x))
        return {"method": "new"}

    return register


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "steps", [{"rtol": 0.05, "atol": 0.05, "h": 1}, {"grid": [0, 0.2, 0.7, 0.8, 1]}]
)
@pytest.mark.parametrize("create_graph", [False, True])
def test_varying_number_of_evaluations(use, mode, steps, create_graph):
    def scenario(solve):
        func, z0 = Net(nn.Dropout(0.1), nn.BatchNorm1d(8)), torch.randn(4, 3, requires_grad=True)
        times = leaf([0.3, 1.0])
        loss = solve(func, z0, t_eval=times, jump_t=[0.6]).square().sum() + solve(func, z0).sum()
        inputs = [z0, times, *func.parameters()]
        return torch.autograd.grad(loss, inputs, create_graph=create_graph), func.state_dict()

    assert_matches_backprop(scenario, use(Substeps) | steps | mode)


@pytest.mark.parametrize("mode", [*MODES, {"gradient": "backprop"}])
def test_stepper_that_takes_the_jacobian_of_its_field(use, mode):
    func, z0 = Decay(-100.0), leaf([1.0])
    z = aca.solve(func, z0, use(LinearlyImplicitEuler) | mode, h=0.25).z
    z.backward()
    # Each of the four steps divides by 1 - h·a = 26.
    assert [z.item(), *gradients([z0, func.a])] == pytest.approx([26**-4, 26**-4, 26**-5])


@pytest.mark.parametrize("mode", [*MODES, {"gradient": "backprop"}])
@pytest.mark.parametrize("kind", [LinearlyImplicitEuler, ImplicitEuler])
def test_jacobians_are_scaled_in_the_batched_loop(use, kind, mode):
    func, z0 = Decay(-100.0), leaf([1.0])
    reset = {"jump_t": [0.5], "on_jump": lambda t, z, index: z}
    z = aca.solve(func, z0, use(kind) | mode | reset, h=0.25).z
    z.backward()
    assert [z.item(), *gradients([z0, func.a])] == pytest.approx([26**-4, 26**-4, 26**-5])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("jump_t", [None, [0.5]])
def test_history_that_starts_from_the_field_has_its_gradient(use, mode, jump_t):
    func, z0 = Decay(), leaf([1.0])
    z = before = z0
    for n in range(4):
        before = z if n == 2 and jump_t else before
        z, before = z + 0.25 * func.a * (1.5 * z - 0.5 * before), z
    expected = torch.autograd.grad(z, [z0, func.a])
    found = aca.solve(func, z0, use(AdamsBashforth) | mode, h=0.25, jump_t=jump_t).z
    torch.testing.assert_close(torch.autograd.grad(found, [z0, func.a]), expected)


def test_two_implicit_methods_do_not_share_compiled_steps(use, graphs):
    class Euler(LinearlyImplicitEuler):
        start = Stepper.start

        def step(self, field, interval, z, carry, choices=None):
            return Step(interval, z, combine(z, interval.h, EULER, [carry.slope]), [carry.slope])

    class Doubled(Euler):
        def step(self, field, interval, z, carry, choices=None):
            return super().step(field, interval, z, Carry([2 * x for x in carry.slope]))

    options = {"h": 0.25, "per_sample": True, "compile": True}
    found = [aca.solve(Decay(), torch.ones(1), use(x) | options).z.item() for x in (Euler, Doubled)]
    assert found == pytest.approx([0.75**4, 0.5**4])
    assert graphs.compilations == 4


def test_differentiating_the_field_outside_a_transform_is_loud(use):
    class Careless(LinearlyImplicitEuler):
        def start(self, field, t, z):
            jacobian = torch.autograd.functional.jacobian(lambda x: field(t, [x])[0], z[0])
            return Carry(field(t, z), linearization=jacobian)

    with pytest.raises(aca.ReplayError, match="inside a transform"):
        aca.solve(Decay(), torch.ones(1), use(Careless), h=0.25)


def test_only_invertible_steppers_are_reversible_and_only_runge_kutta_compiles(use):
    method = use(Substeps)
    with pytest.raises(aca.OptionError, match="inverts each step"):
        aca.solve(Decay(), torch.ones(1), method, gradient="reversible")
    with pytest.warns(UserWarning, match="no compiled form"):
        aca.solve(Decay(), torch.ones(1), method, compile=True)
