"""Step times, counts and gradients of a seeded spread of solves, pinned in `saved/baseline.json`.

`python -m tests.baseline` prints them with every digit. To show that a change keeps every bit,
compare its output before and after on one machine. The test allows for another machine's rounding.
"""

import itertools
import json
import warnings
from functools import partial
from unittest.mock import patch

import torch
from torch import nn

import aca
from aca._compile import cache
from aca._compile.inductor import program
from tests.helpers import BATCHED_MODES, MODES, ORDERS, Net, as_traced, leaf, steps_for

FIELDS = {
    "plain": Net,
    "noisy": lambda: Net(nn.Dropout(0.1), nn.BatchNorm1d(8)),
    "dropout": lambda: Net(nn.Dropout(0.1)),
}
FEATURES = {
    "end": dict,
    "outputs": lambda: {"t_eval": [0, 0.3, 0.45, 0.45, 1], "jump_t": [0.5]},
    "times": lambda: {"t0": leaf(0.9), "t_eval": leaf([0.7, 0.2]), "jump_t": leaf([0.4])},
    "event": lambda: {"t1": 2, "event": lambda t, z: t + 0.01 * z.mean() - 0.8},
    "dense": lambda: {"dense_output": True, "callback": lambda *_: torch.rand(1)},
}
PER_SAMPLE = {
    "ends": lambda: {"t0": leaf([0, 0.1, 0.9, 0.3]), "t1": leaf([1, 0.4, 0.2, 0.3])},
    "table": lambda: {"t_eval": torch.rand(3, 4).cumsum(0), "step_t": [0.25], "jump_t": [0.5]},
    "stop": lambda: {"t1": 2, "event": lambda t, z: t + 0.1 * z.mean(1) - 0.8},
    "each dense": lambda: {"dense_output": True},
}
RESETS = {
    "doses": lambda: {
        "t_eval": [0.2, 0.5, 0.5, 1],
        "jump_t": leaf([0.0, 0.5]),
        "on_jump": lambda t, z, index: z.sin() + 1,
    },
    "bounces": lambda: {
        "event": lambda t, z: torch.sin(7 * t + 0.1 * z.mean(-1).mean() + 1),
        "on_event": lambda t, z, fired: z.roll(1, -1),
    },
}
STIFF = {
    "rodas5p": {"method": "rodas5p", "rtol": 1e-3},
    "mass": {"method": "rodas5p", "rtol": 1e-3, "mass": torch.linspace(0.5, 2, 12).tolist()},
    "rkc": {"method": "rkc", "rtol": 1e-2},
}
THEIR_OPTIONS = {
    "dopri5": {"first_step": 0.9, "ifactor": 3, "max_num_steps": 100},
    "rk4": {"step_size": 0.25, "perturb": True},
    "midpoint": {"step_size": 0.2, "interp": "cubic"},
    "euler": {"step_size": 0.25},
}


def summary(loss, inputs, create_graph=False):
    """The loss, and each gradient reduced to a number to which every element contributes."""
    found = torch.autograd.grad(loss, inputs, create_graph=create_graph)
    if create_graph:
        found = torch.autograd.grad(sum(x.square().sum() for x in found), inputs)
    mixed = [(x.flatten() * torch.arange(1, x.numel() + 1).sin()).sum() for x in found]
    return [loss.item(), mixed[0].item(), sum(mixed[1:]).item()]


def solve(field, feature, options, create_graph=False):
    func, z0 = FIELDS[field](), torch.randn(4, 3, requires_grad=True)
    more = (FEATURES | PER_SAMPLE | RESETS)[feature]()
    if feature in PER_SAMPLE:
        more["per_sample"] = True
    with patch.multiple(program, CACHE=cache.GraphCache(), compile_graph=as_traced):
        solution = aca.solve(func, z0, options, **more)
    z = solution.evaluate([0.2, 0.9]) if "dense" in feature else solution.z
    times = [x for x in more.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    values = summary(z.sin().sum(), [z0, *times, *func.parameters()], create_graph)
    stats = solution.stats
    counts = [stats.nfe_forward, stats.nfe_backward, stats.accepted, stats.rejected]
    return {"counts": counts, "values": values, "step_times": stats.step_times}


def solve_their_way(odeint, method):
    func, z0, t = Net(), torch.randn(4, 3, requires_grad=True), leaf([0, 0.25, 0.6, 1])
    step_times = []
    func.callback_step = lambda t, y, dt: step_times.append(t.item())
    z = odeint(func, z0, t, rtol=1e-4, method=method, options=THEIR_OPTIONS[method])
    values = summary(z.sin().sum(), [z0, t, *func.parameters()])
    return {"counts": [len(step_times)], "values": values, "step_times": step_times}


def all_cases():
    cases = {}
    for method, feature in itertools.product(ORDERS, ("outputs", "times")):
        cases[f"{method} {feature}"] = partial(solve, "plain", feature, steps_for(method))
    modes = MODES | {"backprop": {"rtol": 1e-2, "atol": 1e-2, "gradient": "backprop"}}
    for mode, field, feature in itertools.product(modes, ("plain", "noisy"), FEATURES):
        cases[f"{mode} {field} {feature}"] = partial(solve, field, feature, modes[mode])
    for mode in MODES:
        cases[f"{mode} second order"] = partial(solve, "noisy", "outputs", MODES[mode], True)
    for odeint, method in itertools.product((aca.odeint, aca.odeint_adjoint), THEIR_OPTIONS):
        cases[f"{odeint.__name__} {method}"] = partial(solve_their_way, odeint, method)
    for mode, feature in itertools.product([*BATCHED_MODES, "backprop"], PER_SAMPLE | RESETS):
        field = "dropout" if "fixed" in mode else "plain"
        cases[f"{mode} {field} {feature}"] = partial(solve, field, feature, modes[mode])
    for method, feature in itertools.product(STIFF, ("outputs", "times", "event", "doses")):
        cases[f"{method} {feature}"] = partial(solve, "plain", feature, STIFF[method])
    cases["rodas5p table"] = partial(solve, "plain", "table", STIFF["rodas5p"])
    compiled = {
        "aca-fixed": ["outputs", "ends"],
        "checkpoints-adaptive": ["times", "event", "table", "bounces"],
        "rodas5p": ["end"],
        "rkc": ["outputs"],
    }
    for mode, features in compiled.items():
        for feature in features:
            options = (modes | STIFF)[mode] | {"compile": "inductor"}
            cases[f"compiled {mode} {feature}"] = partial(solve, "plain", feature, options)
    return cases


CASES = all_cases()

if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rows = []
    for name, case in CASES.items():
        torch.manual_seed(0)
        rows.append(f"{json.dumps(name)}: {json.dumps(case())}")
    print("{\n" + ",\n".join(rows) + "\n}")
