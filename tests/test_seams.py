"""Small models with known first and second derivatives, crossed with the ways into a solve.

A cell is a model and a set of ways. Every pair of these is in a cell, and in the slow cells every
pair of ways meets every model. A cell must be right. Only one that is listed in `REFUSED` may raise
instead, and then one of our own errors.
"""

import itertools
import math
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import aca
from aca._compile import cache
from aca._compile.inductor import program
from tests.helpers import as_traced

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:Under torch.func", "ignore:func runs eagerly"),
]

EPOCH = 1.7e9
LEVEL = 1e4


@dataclass(frozen=True)
class Frame:
    """Where a model's time and state are counted from."""

    t0: float
    level: float
    pulse: aca.Signal


@dataclass(frozen=True)
class Model:
    """It runs for one unit of time, with a parameter `p` of 2 or so for each sample."""

    slopes: Callable  # of the frame, t, p and each variable
    start: list
    exact: Callable  # the last variable at the end, or the time of the event, as a function of p
    options: Callable = field(default=lambda frame, p: {})


def stiff(**more):
    return lambda frame, p: {"method": "rodas5p", "rtol": 1e-6, **more}


MODELS = {
    "smooth": Model(lambda f, t, p, x: [-p * (x - f.level) ** 2], [1], lambda p: 1 / (1 + p)),
    "at rest": Model(
        lambda f, t, p, x: [p - 2 - 3 * p * (x - f.level)],
        [0],
        lambda p: (p - 2) * (1 - (-3 * p).exp()) / (3 * p),
    ),
    "kink": Model(
        lambda f, t, p, x, y: [-torch.ones_like(x), -3 * p * (x - f.level).abs() * (y - f.level)],
        [0.4, 1],
        lambda p: (-0.78 * p).exp(),
    ),
    "switch": Model(
        lambda f, t, p, x: [torch.where(x < f.level + 1, p, 3.0)], [0], lambda p: 4 - 3 / p
    ),
    "switch in time": Model(
        lambda f, t, p, x: [p * (t < f.t0 + 0.2 * p)], [0], lambda p: 0.2 * p**2
    ),
    "signal": Model(
        lambda f, t, p, x: [-p * f.pulse(t) * (x - f.level)], [1], lambda p: (-0.5 * p).exp()
    ),
    "dose": Model(
        lambda f, t, p, x: [-p * (x - f.level)],
        [1],
        lambda p: (-p).exp() + p * (-p / 2).exp(),
        lambda f, p: {
            "jump_t": [f.t0 + 0.5],
            "on_jump": lambda t, z, index: (z[0] + p[:, None], *z[1:]),
        },
    ),
    "event": Model(
        lambda f, t, p, x: [-p * (x - f.level)],
        [1],
        lambda p: math.log(2) / p,
        lambda f, p: {"event": lambda t, z: z[0][:, 0] - (f.level + 0.5)},
    ),
    "stiff": Model(
        lambda f, t, p, x, y: [-p * (x - f.level), 1000 * (x - y)],
        [1, 1],
        lambda p: 1000 * (-p).exp() / (1000 - p),
        stiff(),
    ),
    "constraint": Model(
        lambda f, t, p, a, b: [-p * (a - f.level), a + b - 2 * f.level - 1],
        [1, 0],
        lambda p: 1 - (-p).exp(),
        stiff(mass=[1, 0]),
    ),
}

# A cell has one entry of each. None is the plain way.
AXES = [
    list(MODELS),
    ["solve", "odeint", "prepare"],
    [None, "aca", "stagewise", "backprop", "reversible"],
    [None, "per_sample"],
    [None, "checkpoints"],
    [None, "budget"],
    [None, "create_graph"],
    [None, "func.hessian", "func.jvp"],
    [None, "checkpoint"],
    [None, "inference_mode"],
    [None, "mixed dtypes"],
    [None, "late"],
    [None, "high"],
    [None, "readout", "offloaded"],
]

_REFUSED_WITH = {
    "reversible": [
        *("switch", "switch in time", "dose", "stiff", "constraint"),
        *("prepare", "per_sample", "checkpoints"),
    ],
    "budget": ["aca", "stagewise", "backprop", "reversible", "checkpoints"],
    "prepare": ["stagewise", "func.hessian", "func.jvp"],
    "checkpoints": ["backprop", "func.hessian"],
    "func.hessian": ["budget"],
}
REFUSED = {frozenset([a, b]) for a, others in _REFUSED_WITH.items() for b in others}
# With create_graph, the result of jvp is differentiated in reverse mode, which keeps every graph.
REFUSED |= {frozenset(["func.jvp", "create_graph", x]) for x in ("checkpoints", "budget")}
# For any function at all, checkpoint cannot recompute what ran under a transform.
REFUSED_BY_TORCH = {
    frozenset(["func.hessian", "checkpoint"]),
    frozenset(["func.hessian", "offloaded"]),  # nor does `torch.func.grad` take any hooks
    frozenset(["func.jvp", "create_graph", "checkpoint"]),
}


def covering_cells(axes, rng):
    """Few cells that hold every pair, each without a refusal that would hide the others."""

    def pairs_of(cell):
        return set(map(frozenset, itertools.combinations(cell, 2)))

    def is_allowed(cell):
        return not any(ways <= cell for ways in REFUSED | REFUSED_BY_TORCH)

    def filled(pair):
        cell = set(pair)
        for axis in [axes[0], *rng.sample(axes, len(axes))]:  # the model has no plain way
            if cell.isdisjoint(axis):
                allowed = [way for way in axis if is_allowed(cell | {way})]
                rng.shuffle(allowed)
                cell.add(max(allowed, key=lambda way: len(pairs_of(cell | {way}) & missing)))
        return cell

    pairs = [pair for a, b in itertools.combinations(axes, 2) for pair in itertools.product(a, b)]
    pairs = [frozenset(pair) for pair in pairs if None not in pair]
    pairs = [x for x in pairs if is_allowed(x) and any(is_allowed(x | {y}) for y in axes[0])]
    missing, cells = set(pairs), []
    for pair in pairs:
        if pair in missing:
            cell = max((filled(pair) for _ in range(8)), key=lambda x: len(pairs_of(x) & missing))
            missing -= pairs_of(cell)
            cells.append(cell)
    return cells


def in_order(cell):
    return [way for axis in AXES for way in axis if way and way in cell]


def as_case(cell, marks=()):
    return pytest.param(frozenset(cell), id="+".join(in_order(cell)), marks=marks)


def all_cases():
    rng = random.Random(0)
    cells = covering_cells(AXES, rng)
    cases = [as_case(cell, () if i % 3 == 2 else pytest.mark.slow) for i, cell in enumerate(cells)]
    for ways in sorted(REFUSED, key=in_order):
        cases.append(as_case(ways | ({"smooth"} if ways.isdisjoint(MODELS) else set())))
    for name in MODELS:
        cells = covering_cells([[name], *AXES[1:]], rng)
        cases += [as_case(cell, pytest.mark.slow) for cell in cells]
    return cases


class Cell:
    """A model's result, summed over the samples, as a function of one parameter."""

    def __init__(self, ways):
        self.ways = ways
        (self.model,) = (MODELS[name] for name in ways if name in MODELS)
        t0 = EPOCH if "late" in ways else 0.0
        pulse = aca.Signal(t0 + torch.tensor([0, 0.3, 0.34, 0.38, 1]), [0, 0, 12.5, 0, 0])
        self.frame = Frame(t0, LEVEL if "high" in ways else 0.0, pulse)
        self.scales = torch.tensor([1, 1.2] if "per_sample" in ways else [1.0])
        start = self.frame.level + torch.tensor(self.model.start, dtype=torch.float64)
        self.z0 = (start.repeat(len(self.scales), 1),)
        if "mixed dtypes" in ways:
            self.z0 += (torch.ones(len(self.scales), 1, dtype=torch.float32),)

    def exact(self, q):
        return self.model.exact(q * self.scales).sum()

    def func(self, t, z, p):
        slope = torch.stack(self.model.slopes(self.frame, t, p, *z[0].unbind(-1)), -1)
        return (slope * z[1], 0 * z[1]) if len(z) > 1 else (slope,)

    def options(self, p):
        ways, options = self.ways, self.model.options(self.frame, p)
        if "mass" in options and "mixed dtypes" in ways:
            options["mass"] = [*options["mass"], 1]
        if "high" in ways:  # a relative tolerance is relative to the level too
            options["rtol"] = 1e-9
            options["atol"] = 1e-6
        for gradient in ways & {"aca", "stagewise", "backprop", "reversible"}:
            options["gradient"] = gradient
        if "backprop" in ways:  # which differentiates the steps as they are
            options["max_step"] = 0.05
        if {"event", "high", "create_graph"} <= ways:  # a refined step has no second derivative
            options["max_step"] = 0.02  # by an event's time, and the error asks for this
        if "reversible" in ways and "method" not in options:
            options = {k: x for k, x in options.items() if k not in ("rtol", "atol")}
            options |= {"method": "alf_fixed", "h": 0.004, "switches": True}
        if "checkpoints" in ways:
            options["checkpoints"] = 3
        if "budget" in ways:
            options["memory_budget"] = "1MB"
        if "readout" in ways:
            options["readout"] = lambda t, z: tuple(x + 0 * p[:, None].to(x.dtype) for x in z)
        return options | {"per_sample": "per_sample" in ways}

    def __call__(self, q):
        if "checkpoint" in self.ways:
            return checkpoint(self.solve, q, use_reentrant=False)
        with torch.autograd.graph.save_on_cpu() if "offloaded" in self.ways else nullcontext():
            return self.solve(q)

    def solve(self, q):
        p = q * self.scales
        options, t0 = self.options(p), self.frame.t0
        has_event = "event" in options
        if "odeint" in self.ways:
            event_t, z = self.by_odeint(p, options)
        else:
            options |= {"t0": t0, "t1": t0 + 1}
            if "readout" in self.ways and not has_event:
                options["t_eval"] = [t0 + 0.3, t0 + 1]
            if "prepare" in self.ways:
                prepared = aca.prepare(self.func, self.z0, options, args=(p.detach() + 0.1,))
                solution = prepared(self.z0, p)
            else:
                solution = aca.solve(partial(self.func, p=p), self.z0, options)
            event_t, z = solution.event_t, solution.z[0]
            z = z[-1] if "t_eval" in options else z
        return (event_t - t0).sum() if has_event else (z[:, -1] - self.frame.level).sum()

    def by_odeint(self, p, options):
        named = {k: options.pop(k) for k in ("method", "rtol", "atol") if k in options}
        event = options.pop("event", None)
        if "h" in options:
            options["step_size"] = options.pop("h")
        t = self.frame.t0 + torch.tensor([0.0, 1])
        func = partial(self.func, p=p)
        found = aca.odeint(func, self.z0, t, options=options, event_fn=event, **named)
        event_t, z = found if event else (None, found)
        return event_t, z[0][-1]


def derivatives(function, q, ways):
    """The value and its first derivative, and the second if one of the ways gives it."""
    one = torch.ones_like(q)
    if "func.hessian" in ways:  # forward mode over reverse mode, which is what `hessian` runs
        (first, value), (second, _) = torch.func.jvp(
            torch.func.grad_and_value(function), (q.requires_grad_("create_graph" in ways),), (one,)
        )
        return [value, first, second]
    if "func.jvp" in ways:
        value, first = torch.func.jvp(function, (q.requires_grad_("create_graph" in ways),), (one,))
    else:
        value = function(q.requires_grad_())
        (first,) = torch.autograd.grad(value, q, create_graph="create_graph" in ways)
    return [value, first, *(torch.autograd.grad(first, q) if "create_graph" in ways else ())]


def check(ways):
    cell = Cell(ways)
    dtype = torch.float32 if "mixed dtypes" in ways else torch.float64
    expected = [x.item() for x in derivatives(cell.exact, torch.tensor(2.0), {"create_graph"})]
    right = partial(pytest.approx, rel=0.01, abs=2e-4)
    if "inference_mode" in ways:  # first, so that whatever it leaves behind meets the other ways
        with torch.inference_mode():
            assert cell(torch.tensor(2.0, dtype=dtype)).item() == right(expected[0])
    found = [x.item() for x in derivatives(cell, torch.tensor(2.0, dtype=dtype), ways)]
    assert found == right(expected[: len(found)])


def checkpoint_has_forward_mode():
    """In torch 2.11 it has none, for any function."""
    one = torch.ones(())
    try:
        torch.func.jvp(partial(checkpoint, torch.sin, use_reentrant=False), (one,), (one,))
    except NotImplementedError:
        return False
    return True


@pytest.mark.parametrize("ways", all_cases())
def test_cell_is_right_or_refused(ways, monkeypatch):
    if {"func.jvp", "checkpoint"} <= ways and not checkpoint_has_forward_mode():
        pytest.skip("this torch cannot run checkpoint in forward mode")
    monkeypatch.setattr(program, "CACHE", cache.GraphCache())
    monkeypatch.setattr(program, "compile_graph", as_traced)
    try:
        check(ways)
    except aca.OptionError:
        if not any(refused <= ways for refused in REFUSED):
            raise


def test_every_pair_of_ways_is_in_a_cell_and_every_way_in_a_quick_one():
    cases = all_cases()
    cells = [case.values[0] for case in cases]
    in_quick = frozenset().union(*(case.values[0] for case in cases if not case.marks))
    assert in_quick >= {way for axis in AXES for way in axis if way}
    for a, b in itertools.combinations(AXES, 2):
        for pair in map(frozenset, itertools.product(a, b)):
            if None not in pair and pair not in REFUSED_BY_TORCH:
                assert any(pair <= cell for cell in cells), set(pair)
