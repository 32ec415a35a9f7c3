"""Fields, method lists and comparisons that several test modules share."""

import math
import re

import pytest
import torch
from torch import nn

import aca
from aca.solvers.transfer import has_float64

FIXED = {"euler": 1, "midpoint": 2, "heun2": 2, "heun3": 3, "rk38": 4, "rk4": 4, "alf_fixed": 2}
ADAPTIVE = {
    "heun_euler": 2,
    "fehlberg2": 2,
    "bosh3": 3,
    "dopri5": 5,
    "tsit5": 5,
    "dopri8": 8,
    "alf": 2,
}
ORDERS = FIXED | ADAPTIVE
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
LOOSE = {"rtol": 1e-3, "atol": 1e-6}
INV_E = math.exp(-1)

_ADAPTIVE = {"rtol": 1e-2, "atol": 1e-2}
_FIXED = {"method": "rk4", "h": 0.15}

# Each way to a gradient, on fixed and on adaptive steps, with steps few enough to be quick.
MODES = {
    "aca-fixed": _FIXED,
    "aca-adaptive": _ADAPTIVE,
    "stagewise-fixed": _FIXED | {"gradient": "stagewise"},
    "stagewise-adaptive": _ADAPTIVE | {"gradient": "stagewise", "checkpoints": 2},
    "checkpoints-fixed": _FIXED | {"checkpoints": 2},
    "checkpoints-adaptive": _ADAPTIVE | {"method": "bosh3", "checkpoints": 2, "max_step": 0.2},
    "budget": _ADAPTIVE | {"memory_budget": "8MB"},
    "reversible-fixed": {"method": "alf_fixed", "h": 0.15, "gradient": "reversible"},
    "reversible-adaptive": {"method": "alf", "rtol": 0.05, "atol": 0.05, "gradient": "reversible"},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)

# The same, accurate enough to compare with closed forms to 1e-5.
PRECISE_MODES = {
    "backprop": TIGHT | {"gradient": "backprop"},
    "aca": TIGHT,
    "stagewise": TIGHT | {"gradient": "stagewise"},
    "checkpoints": TIGHT | {"checkpoints": 3},
    "budget": TIGHT | {"memory_budget": "1MB"},
    "reversible": {"method": "alf_fixed", "h": 2e-3, "gradient": "reversible"},
}
every_precise_mode = pytest.mark.parametrize("mode", PRECISE_MODES.values(), ids=PRECISE_MODES)

# For `per_sample` and resets, which have no reversible mode.
BATCHED_MODES = {name: mode for name, mode in MODES.items() if "reversible" not in name}
every_batched_mode = pytest.mark.parametrize("mode", BATCHED_MODES.values(), ids=BATCHED_MODES)
GRADIENTS = {
    "backprop": {"gradient": "backprop"},
    "aca": {},
    "stagewise": {"gradient": "stagewise"},
    "checkpoints": {"checkpoints": 3},
    "budget": {"memory_budget": "1MB"},
}
every_gradient = pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)

# The marks of a module that tests compile=True, where running eagerly is a failure.
COMPILED = [
    pytest.mark.usefixtures("float64", "graphs"),
    pytest.mark.filterwarnings("error:func runs eagerly"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]


def quick(cases, *chosen):
    """Parameters, of which all but the chosen are marked slow."""
    return [
        x
        if x in chosen
        else pytest.param(*(x if type(x) is tuple else [x]), marks=pytest.mark.slow)
        for x in cases
    ]


def as_traced(graph, *_):
    """Stands in for Inductor: the graph runs as it was traced."""
    return torch.no_grad()(lambda inputs: graph(*inputs))


def by_backprop(options):
    dropped = ("checkpoints", "memory_budget", "compile", "gradient_rtol")
    return {k: v for k, v in options.items() if k not in dropped} | {"gradient": "backprop"}


def steps_for(method):
    return {"method": method, **({"h": 0.13} if method in FIXED else {"rtol": 1e-3, "atol": 1e-3})}


def unrefined(method):
    """The gradient's error is measured, but no step is refined, however loose it is."""
    return {} if method in FIXED else {"gradient_rtol": 1e9}


def leaf(value):
    return torch.tensor(value, requires_grad=True)


class Decay(nn.Module):
    def __init__(self, a=-1.0):
        super().__init__()
        self.a = nn.Parameter(torch.tensor(a))

    def forward(self, t, z):
        return self.a * z


class Net(nn.Module):
    """Nonlinear and time-dependent, with any layers in the middle."""

    def __init__(self, *middle, size=3, width=8):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(size, width), *middle, nn.Tanh(), nn.Linear(width, size)
        )

    def forward(self, t, z):
        return self.layers(z) * (1 + torch.sin(2 * (t[:, None] if t.dim() == 1 else t)))


def gradients(tensors):
    return [tensor.grad for tensor in tensors]


def gradients_of(loss, inputs):
    """Zeros for an input that the loss does not depend on."""
    if not loss.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return list(torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True))


def assert_same(actual, expected, tolerance=1e-11):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def rounding_on(device, in_float64):
    """The tolerance for results that differ only by rounding. Without float64, 200 roundings."""
    return in_float64 if has_float64(torch.device(device)) else 200 * torch.finfo(torch.float32).eps


def assert_matches_backprop(scenario, options, tolerance=1e-11):
    """`scenario(solve)` builds a model, trains it through `solve`, and returns what it observed."""

    def observe(options):
        torch.manual_seed(1)
        seen = scenario(lambda func, z0, **more: aca.solve(func, z0, options, **more).z)
        return seen, torch.get_rng_state()

    actual, expected = observe(options), observe(by_backprop(options))
    assert_same(actual, expected, tolerance)
    return actual[0]


class TimesTime(nn.Module):
    """The field of the block in `saved/`, which refers to it by this name."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(1.0))

    def forward(self, t, z):
        return self.weight * t * z


def least_budget(func, z0, options):
    with pytest.raises(aca.OptionError, match="at least") as caught:
        aca.solve(func, z0, options, memory_budget=1)
    return int(re.search(r"at least (\d+) bytes", str(caught.value))[1])
