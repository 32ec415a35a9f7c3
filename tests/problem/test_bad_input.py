"""Absurd or mistaken calls get a prompt and specific answer."""

import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import aca
from aca._problem import problem
from tests.helpers import Decay

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("error")]


def never(t, z):
    pytest.fail("a bad call must be refused before the field runs")


def decay(t, z):
    return -z


@pytest.mark.parametrize(
    "options",
    [
        {"method": "euler", "h": 1e-12},
        {"method": "euler", "h": 1e-12, "checkpoints": 2, "neval_max": 10**400},
        {"method": "euler", "h": 1e-12, "callback": print},
        {"method": "rk4", "h": 5e-6},
        {"method": "alf_fixed", "h": 1, "t1": -(10**9)},
        {"max_step": 1e-12},
        {"max_step": 1, "t_eval": [0, 1e7]},
        {"grid": range(1000), "neval_max": 2000},
        {"step_t": np.linspace(0, 1, 1000), "neval_max": 2000},
    ],
)
def test_too_many_steps_are_refused_at_once(options):
    with pytest.raises(aca.StepLimitError, match="longer steps") as caught:
        aca.solve(never, torch.ones(2), options)
    assert "stiff" not in str(caught.value)


@pytest.mark.parametrize(
    ("method", "options"), [("euler", {"step_size": 1e-12}), ("dopri5", {"max_step": 1e-12})]
)
def test_odeint_refuses_too_many_steps(method, options):
    with pytest.raises(aca.StepLimitError):
        aca.odeint(never, torch.ones(2), torch.tensor([0.0, 1]), method=method, options=options)


@pytest.mark.parametrize("method", ["euler", "rk4", "alf_fixed", "alf", "bosh3", "dopri8"])
@pytest.mark.parametrize("h", [0.1, 0.3, 0.0999, 2])
def test_solve_that_just_fits_is_not_refused(method, h, monkeypatch):
    monkeypatch.setattr(problem, "_BRIEF_SOLVE", 0)
    step = "h" if method in ("euler", "rk4", "alf_fixed") else "max_step"
    options = {"method": method, step: h}
    needed = aca.solve(decay, torch.ones(2), options).stats.nfe_forward
    aca.solve(decay, torch.ones(2), options, neval_max=needed)


def test_event_or_callback_may_end_a_long_solve_early():
    def stop(t, h, z, accepted):
        raise KeyError

    options = {"method": "euler", "h": 0.1, "t1": 1e6}
    assert aca.solve(decay, torch.ones(()), options, event=lambda t, z: z - 0.5).event_t < 1
    with pytest.raises(KeyError):
        aca.solve(decay, torch.ones(()), options, callback=stop)


def nested(value, levels):
    for level in range(levels):
        value = ((value,), [value], {"a": value})[level % 3]
    return value


def cyclic():
    nest = [torch.ones(())]
    nest += [nest, nest]
    return nest


ENDLESS = {
    "range": range(10**12),
    "range without a length": range(10**30),
    "range in a list": [range(10**12)],
    "expanded": torch.zeros(1).expand(10**12),
    "broadcast": np.broadcast_to(0.0, 10**12),
    "cyclic": cyclic(),
    "huge": [0, 10**400],
}


@pytest.mark.parametrize("times", ENDLESS)
def test_endless_times(times):
    for name in ("t_eval", "grid", "step_t", "jump_t", "t1"):
        with pytest.raises(aca.OptionError, match=f"{name} must be"):
            aca.solve(never, torch.ones(2), {name: ENDLESS[times]})
    with pytest.raises(aca.OptionError, match="t must be"):
        aca.solve(decay, torch.ones(2), dense_output=True).evaluate(ENDLESS[times])


@pytest.mark.parametrize(
    "name", ["t0", "t1", "h", "rtol", "atol", "safety", "min_step", "max_step", "gradient_rtol"]
)
def test_numbers_that_no_float_holds(name):
    for number in (10**400, -(10**400), 10**5000, np.array(10**400)):
        with pytest.raises(aca.OptionError, match=f"{name} must be"):
            aca.solve(never, torch.ones(2), {name: number})


def test_numbers_that_the_dtype_does_not_hold():
    with pytest.raises(aca.OptionError, match=r"t1 must be within the range of torch\.float32"):
        aca.solve(never, torch.ones(2).float(), t1=10**39)
    assert aca.solve(decay, torch.ones(2).float(), atol=10**39).stats.rejected == 0


@pytest.mark.parametrize("name", ["neval_max", "checkpoints", "memory_budget"])
@pytest.mark.parametrize("options", [{}, {"method": "euler", "h": 0.25}])
def test_huge_limits_are_no_limits(name, options):
    aca.solve(Decay(), torch.ones(2), options | {name: 10**400}).z.sum().backward()


@pytest.mark.parametrize("make", [cyclic, lambda: nested(torch.ones(2), 400)])
def test_bottomless_nests(make):
    with pytest.raises(aca.OptionError, match=r"z0 must be .* contains itself"):
        aca.solve(never, make())
    with pytest.raises(aca.OptionError, match="z0 must be"):
        aca.odeint(never, make(), torch.tensor([0.0, 1]))
    with pytest.raises(aca.OptionError, match="func must return"):
        aca.solve(lambda t, z: make(), torch.ones(2))
    with pytest.raises(aca.OptionError, match="rtol must be"):
        aca.solve(never, torch.ones(2), rtol=make())


def test_deepest_nest():
    aca.solve(lambda t, z: z, nested(torch.ones(2, requires_grad=True), 256), method="euler", h=1)


@pytest.mark.parametrize("array", [np.array(0.1), np.array([0.1]), np.array(-0.1, np.float32)])
def test_numbers_as_arrays(array):
    assert aca.solve(decay, torch.ones(2), method="euler", h=array).stats.accepted == 10
    options = dict.fromkeys(("h", "max_step", "safety", "gradient_rtol"), abs(array)[...])
    assert aca.solve(decay, torch.ones(2), options, neval_max=np.array(999)).stats.accepted >= 10


@pytest.mark.parametrize(
    ("given", "meant"),
    [("step_size", "h"), ("dt", "h"), ("max_steps", "neval_max"), ("max_num_steps", "neval_max")],
)
def test_other_solvers_names(given, meant):
    with pytest.raises(aca.OptionError, match=f"Did you mean '{meant}'"):
        aca.solve(never, torch.ones(2), {given: 1})


def test_noise_is_named_as_a_cause_at_the_limits():
    def noisy(t, z):
        return torch.randn_like(z)

    with pytest.raises(aca.StepSizeError, match="noise"):
        aca.solve(noisy, torch.ones(2), min_step=0.1, rtol=1e-6)
    with pytest.raises(aca.StepLimitError, match="noise"):
        aca.odeint(noisy, torch.ones(2), torch.tensor([0.0, 1]), options={"max_num_steps": 5})


def test_autograd_inside_event():
    def event(t, z):
        return torch.autograd.grad(z.square(), z)[0] - 1

    def as_advised(t, z):
        with torch.enable_grad():
            return event(t, z.requires_grad_())

    with pytest.raises(RuntimeError, match=r"event differentiates.*enable_grad"):
        aca.solve(decay, torch.ones(()), event=event)
    solution = aca.solve(decay, torch.ones(()), event=as_advised, rtol=1e-7)
    assert solution.event_t.item() == pytest.approx(math.log(2), 1e-4)


def test_replacing_a_blocks_options():
    end, rate = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(1.0))
    block = aca.ODEBlock(torch.add, method="euler", h=1, t1=end)
    block.options = dataclasses.replace(block.options, h=2)
    assert (block(torch.ones(())), block.t1) == (3, end)
    with pytest.raises(aca.OptionError, match="h must be"):
        block.options = {"h": 0}
    with pytest.raises(aca.OptionError, match="options must be"):
        block.options = 3
    assert (block.options.h, list(block.state_dict())) == (2, ["t1"])
    block.options = {"args": (rate,)}
    for twin in (block, copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert (twin.options.method, twin.options.t1) == ("dopri5", None)
        assert list(twin.state_dict()) == ["args.0"]


def test_option_set_as_an_attribute_takes_effect():
    class Bare(aca.ODEBlock):
        pass

    for block in (aca.ODEBlock(decay), Bare(decay)):
        block.rtol = 1e-7
        assert block.options.rtol == 1e-7
    block = aca.ODEBlock(decay, t1=nn.Parameter(torch.tensor(1.0)))
    block.t1 = nn.Parameter(torch.tensor(0.0))
    assert block(torch.ones(())) == 1


def test_subclass_keeps_its_own_attributes():
    class Own(aca.ODEBlock):
        options = None

        def __init__(self):
            self.h = 1
            super().__init__(lambda t, z: z, method="euler")
            self.options = "mine"

        def forward(self, z):
            return super().forward(z, h=self.h)

    block = Own()
    block.h = 0.5
    assert (block(torch.ones(())), block.options) == (2.25, "mine")


def test_times_given_in_place_of_options():
    with pytest.raises(aca.OptionError, match="t_eval="):
        aca.solve(lambda t, z: -z, torch.ones(2), torch.tensor([0.0, 1.0]))


def test_late_start_without_an_end():
    with pytest.raises(aca.OptionError, match="t1 must be given"):
        aca.solve(lambda t, z: t.cos() * z, torch.ones(()), t0=1900, neval_max=50)


@pytest.mark.parametrize("func", [nn.Sequential(nn.Linear(2, 2)), lambda z: -z])
@pytest.mark.parametrize("options", [{}, {"per_sample": True}, {"method": "rodas5p"}])
def test_field_that_takes_no_time(func, options):
    with pytest.raises(TypeError, match=r"positional argument.*pass lambda t, z: net\(z\)"):
        aca.solve(func, torch.ones(1, 2), options)


def test_type_error_of_a_field_whose_annotations_cannot_be_evaluated():
    class Field:
        @property
        def __signature__(self):  # as Python 3.14 fails for a name under `if TYPE_CHECKING`
            raise NameError("name 'Tensor' is not defined")

        def __call__(self, t, z):
            return z + None

    with pytest.raises(TypeError, match="NoneType"):
        aca.solve(Field(), torch.ones(2))


def test_type_error_inside_the_field_gets_no_hint():
    with pytest.raises(TypeError) as caught:
        aca.solve(lambda t, z: z + None, torch.ones(2))
    assert "lambda" not in str(caught.value)
