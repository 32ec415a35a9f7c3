"""The gradient of a learned time is the slope there, whatever the field does with `t`."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import aca
from tests.helpers import leaf

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:To copy construct"),
]


def without_grad(t):
    with torch.no_grad():
        return t.cos()


COSINES = {
    "torch": torch.cos,
    "detach": lambda t: t.detach().cos(),
    "data": lambda t: t.data.cos(),
    "math": math.cos,
    "new_tensor": lambda t: t.new_tensor([t])[0].cos(),
    "tensor": lambda t: torch.tensor(t).cos(),
    "numpy": lambda t: float(np.cos(np.asarray(t))),
    "no_grad": without_grad,
    "half of it": lambda t: (t / 2 + (t / 2).item()).cos(),
    "in a late branch": lambda t: math.cos(t) if t > 1 else t.cos(),
    "torchscript": torch.jit.CompilationUnit("def f(t):\n    return t.detach().cos()\n").f,
}


def forced(cosine):
    return lambda t, z: cosine(t) + 0 * z


@pytest.mark.parametrize("spelling", COSINES)
@pytest.mark.parametrize("entry", [aca.odeint, aca.odeint_adjoint])
def test_start_outputs_and_end(spelling, entry):
    times = leaf([0.3, 1.2, 2.0])
    entry(forced(COSINES[spelling]), torch.zeros(1), times)[1:].sum().backward()
    expected = torch.tensor([-2.0, 1, 1]) * times.detach().cos()
    torch.testing.assert_close(times.grad, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "rodas5p"},
        {"method": "rkc"},
        {"method": "dopri8"},
        {"gradient": "stagewise"},
        {"gradient": "backprop"},
        {"checkpoints": 2},
        {"per_sample": True},
        {"compile": "inductor"},
        {"rtol": 1e-3},
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.mostly_slow(5)
def test_with_other_options(options, dtype, graphs):
    ends = torch.tensor([2.0, 0.3], dtype=dtype, requires_grad=True)
    func = forced(COSINES["detach"])
    aca.solve(func, torch.ones(2, dtype=dtype), t0=ends[0], t1=ends[1], **options).z[0].backward()
    expected = torch.tensor([-1, 1]) * ends.detach().cos()
    torch.testing.assert_close(ends.grad, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("transform", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.filterwarnings("ignore:Under torch.func")
def test_under_transforms(transform):
    def end(t1):
        return aca.solve(forced(COSINES["detach"]), torch.ones(()), t1=t1).z

    assert transform(end)(torch.tensor(2.0)).item() == pytest.approx(math.cos(2), rel=1e-4)


def test_time_of_a_dose():
    time = leaf(1.0)
    sol = aca.solve(
        lambda t, z: math.cos(t) * z,
        torch.ones(()),
        t1=3,
        jump_t=[time],
        on_jump=lambda t, z, i: z + 1,
    )
    sol.z.backward()
    expected = -math.cos(1) * math.exp(math.sin(3) - math.sin(1))
    assert time.grad.item() == pytest.approx(expected, rel=1e-4)


def test_time_of_an_event_with_a_reset():
    level = leaf(0.5)
    sol = aca.solve(
        lambda t, z: (1 + math.cos(t)) * z,
        torch.tensor(0.25),
        t1=0.5,
        event=lambda t, z: z - level,
        on_event=lambda t, z, fired: z - 0.25,
    )
    sol.z.backward()
    growth = math.exp(0.5 + math.sin(0.5))  # z = 0.25·growth·(level - 0.25) / level
    assert level.grad.item() == pytest.approx(0.25 * growth * 0.25 / 0.5**2, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_friction_under_a_forcing_in_python(dtype):
    def position(friction):
        def func(t, z):
            return [z[1], math.cos(t) - z[0] - friction * np.sign(z[1])]

        return solve_ivp(func, (0, 6), [2, 1], "DOP853", rtol=1e-12, atol=1e-13).y[0, -1]

    p = torch.tensor(0.1, dtype=dtype, requires_grad=True)

    def func(t, z):
        return torch.stack([z[1], math.cos(t) - z[0] - p * z[1].sign()])

    aca.solve(func, torch.tensor([2, 1], dtype=dtype), t1=6).z[0].backward()
    assert p.grad.item() == pytest.approx((position(0.1001) - position(0.0999)) / 2e-4, rel=1e-3)


def second_derivative(func, how):
    def end(t1):
        return aca.solve(func, torch.zeros(()), t1=t1).z

    if how == "hessian":
        return torch.func.jacfwd(torch.func.jacfwd(end))(torch.tensor(2.0))
    return torch.autograd.functional.hessian(end, torch.tensor(2.0))


@pytest.mark.parametrize("how", ["create_graph", "hessian"])
def test_second_derivative_needs_the_fields_own(how):
    with pytest.raises(aca.OptionError, match="second derivative"):
        second_derivative(forced(COSINES["detach"]), how)
    log = []
    found = second_derivative(lambda t, z: log.append(t.detach()) or t.cos() + 0 * z, how)
    assert found.item() == pytest.approx(-math.sin(2), rel=1e-3)


def test_fixed_steps_on_a_learned_grid_need_it_too():
    grid = torch.linspace(0, 1, 11, requires_grad=True)
    with pytest.raises(aca.OptionError, match="with fixed steps"):
        aca.solve(forced(math.cos), torch.zeros(()), method="euler", grid=grid)
    stats = aca.solve(forced(torch.cos), torch.zeros(()), method="euler", grid=grid).stats
    assert stats.nfe_forward + stats.nfe_probes == 10


def test_field_that_shows_its_time_takes_no_further_step():
    func = forced(torch.cos)
    learned, constant = (aca.solve(func, torch.ones(()), t1=t1).stats for t1 in (leaf(2.0), 2.0))
    assert learned.step_times == constant.step_times
