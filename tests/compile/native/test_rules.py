"""Every operation's value and derivatives in the engine, against those of the installed torch.

All the operations are one field, with a member of the state for each, so that one build serves
them all. It is evaluated at many points, which hold zeros, ties, bounds, huge and tiny values.
"""

import ctypes
import functools
import itertools
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from aca._compile.native import library, rules
from aca._compile.native.call import EngineProblem, with_inputs
from aca._compile.native.lowering import lower, rule_name
from aca._compile.native.source import Function, source
from aca._compile.signature import record
from aca.solvers.methods import named_stepper
from tests.compile.native.operations import BATCHED, ELEMENTWISE, OPERATIONS
from tests.helpers import gradients_of

WIDTH = 6  # of a member: x and y
EXTREMES = {
    torch.float32: (1e-30, 1e-25, 1e-10, 1e10, 1e20, 1e30),
    torch.float64: (1e-300, 1e-200, 1e-20, 1e20, 1e160, 1e300),
}
"""Of each three, the squares of the outer two are out of range."""
MODERATE = (0.1, 1, 2, 6, 30, 100)
ORDINARY_POINTS = 16
ROUNDINGS = 1000  # a root of a sum of powers multiplies the rounding by that sum's logarithm

CANCELLING = {"cross": 2, "var": 1, "var of the population": 1}
"""Torch itself leaves rounding errors here of the size of the largest input, to this power."""

UNEVEN_CURVATURE = ("elu", "celu", "selu", "softplus at", "pow")
"""Their second derivatives jump at some of the points, where those of either side are right."""


class Results(NamedTuple):
    """Each has a row for each point."""

    value: torch.Tensor
    pullback: torch.Tensor
    tangent: torch.Tensor
    second: torch.Tensor


@functools.cache
def points(dtype):
    """Each pair of the numbers meets in both orders, and three numbers tie in every way."""
    sizes = 0, *MODERATE, *EXTREMES[dtype], math.inf
    numbers = [sign * x for x in sizes for sign in (1.0, -1.0)] + [math.nan]
    pairs = [[a, b, b, b, a, a] for a, b in itertools.combinations_with_replacement(numbers, 2)]
    orders = [[*x, x[1], x[2], x[0]] for x in itertools.product([-1, 0, 1], repeat=3)]
    generator = torch.Generator().manual_seed(0)
    ordinary = torch.randn(ORDINARY_POINTS, WIDTH, generator=generator, dtype=dtype)
    return torch.cat([torch.tensor(pairs + orders, dtype=dtype), ordinary])


def applied(name, member):
    """The operation on the start of a member. Zeros fill its result to the member's size."""
    result = OPERATIONS[name](member[..., :3], member[..., 3:WIDTH]).to(member.dtype)
    result = result.reshape(*member.shape[:-1], -1)
    return F.pad(result, (0, max(WIDTH - result.shape[-1], 0)))


@functools.cache
def inputs(name, dtype):
    """The member's points, the weights of its result, and the direction of its derivative."""
    size = len(applied(name, torch.ones(WIDTH)))
    member = F.pad(points(dtype), (0, size - WIDTH))
    noise = torch.rand(2, *member.shape, generator=torch.Generator().manual_seed(1), dtype=dtype)
    return torch.stack([member, *(0.5 + noise)])


@functools.cache
def by_torch(name, dtype):
    member, weights, direction = (x.clone().requires_grad_() for x in inputs(name, dtype))
    value = applied(name, member)
    total = (value * weights).sum() + member[:0].sum()  # a comparison alone has no graph
    (pullback,) = gradients_of(total, [member])
    (with_graph,) = torch.autograd.grad(total, member, create_graph=True)
    tangent, second = gradients_of((with_graph * direction).sum(), [weights, member])
    return Results(value.detach(), pullback, tangent, second)


@functools.cache
def lowered(dtype):
    def field(t, z):
        return [applied(name, member) for name, member in zip(OPERATIONS, z, strict=True)]

    z = [inputs(name, dtype)[0, -1].clone().requires_grad_() for name in OPERATIONS]
    _, signature = record(field, torch.zeros((), dtype=dtype), z, is_trial=True, with_lines=True)
    assert signature.obstacle is None
    return lower(signature, len(z), batch_dims=0), z


def by_the_engine(dtype, lanes):
    field, z = lowered(dtype)
    sizes = list(map(len, z))
    real = "double" if dtype == torch.float64 else "float"
    function = Function(field, np.zeros(len(field.shared), bool))
    text = source(function, None, sizes, named_stepper("euler"), real, lanes)
    exports = Path(__file__).with_name("derivatives.hpp").read_text().replace("#pragma once", "")
    built = library.load(text.replace('#include "exports.hpp"', exports))
    constants = with_inputs(EngineProblem(), field, z, []).arrays["shared"]
    given = torch.cat([inputs(name, dtype) for name in OPERATIONS], -1)
    found = given.new_empty(len(Results._fields), *given.shape[1:])
    addresses = constants.ctypes.data, given.data_ptr(), found.data_ptr()
    built.differentiate(ctypes.c_int64(given.shape[1]), *map(ctypes.c_void_p, addresses))
    return {name: Results(*x) for name, x in zip(OPERATIONS, found.split(sizes, -1), strict=True)}


def is_close(found, expected, floor):
    """`floor` is the size of the terms whose rounding may be left in a result that is smaller."""
    allowed = ROUNDINGS * torch.finfo(found.dtype).eps * (expected.abs() + floor)
    is_near = expected.isfinite() & ((found - expected).abs() <= allowed)
    return is_near | (found == expected) | (found.isnan() & expected.isnan())


def agreement(name, kind, found, expected):
    """For each element of one of the `Results`, whether the engine's is as good as torch's."""
    sizes = points(found.dtype).abs()
    largest, smallest = sizes.amax(1, keepdim=True), sizes.amin(1, keepdim=True)
    floor = largest.clamp(max=1) if kind == "value" else 1 / smallest.clamp(min=1)
    if name not in ELEMENTWISE or kind in ("tangent", "second"):  # these are sums of several terms
        floor = floor + expected.abs().nan_to_num(0, 0).amax(1, keepdim=True)
    if name in CANCELLING:
        floor = floor + largest ** CANCELLING[name]
    agrees = is_close(found, expected, floor.nan_to_num(1, math.inf))
    if name.startswith("layer_norm"):  # torch's terms of the size of the mean fail to cancel
        agrees |= (smallest == largest) & (largest > max(MODERATE))
    if kind == "value":
        return agrees | (name in CANCELLING) & ~found.isfinite() & ~expected.isfinite()
    agrees |= ~largest.isfinite() | (~found.isfinite() & ~expected.isfinite())
    if name == "addcdiv":  # torch squares the divisor, and loses its own gradient when that is 0
        agrees |= ((sizes > 0) & (sizes**2 == 0)).any(1, keepdim=True)
    if kind == "pullback":
        return agrees
    # The engine leaves out the terms of 0 * inf that make NaN of torch's second backward pass.
    agrees |= ~expected.isfinite()
    if kind == "second":
        is_extreme = (sizes > max(MODERATE)) | ((sizes > 0) & (sizes < min(MODERATE) / 2))
        is_skipped = is_extreme.any(1) | name.startswith(UNEVEN_CURVATURE)
        is_skipped[-ORDINARY_POINTS:] = False
        agrees |= is_skipped[:, None] | ~by_torch(name, found.dtype).value.isfinite().all(1, True)
    return agrees


def differences(dtype, lanes):
    """A line for each result that differs from torch's, with the first point at which it does."""
    lines = []
    for name, results in by_the_engine(dtype, lanes).items():
        for kind, found, expected in zip(
            Results._fields, results, by_torch(name, dtype), strict=True
        ):
            for row, column in (~agreement(name, kind, found, expected)).nonzero()[:1].tolist():
                lines.append(
                    f"{name}: {kind}[{column}] at {points(dtype)[row].tolist()} is "
                    f"{found[row, column]}, not {expected[row, column]}"
                )
    return lines


@pytest.mark.parametrize(
    ("real", "width", "optimisation"),
    [
        ("float32", "vectors", "-O0"),
        pytest.param("float64", "one lane", "-O0", marks=pytest.mark.slow),
        # Each of these takes the compiler a minute or more.
        pytest.param("float32", "vectors", "-O3", marks=pytest.mark.slow),
        pytest.param("float64", "vectors", "-O3", marks=pytest.mark.slow),
        pytest.param("float64", "one lane", "-O3", marks=pytest.mark.slow),
    ],
)
def test_values_and_derivatives_are_torchs(real, width, optimisation, monkeypatch):
    """The builds that users get are optimised, which brings in fused products and libmvec."""
    monkeypatch.setattr(library, "FLAGS", [*library.FLAGS, optimisation])
    dtype = getattr(torch, real)
    lanes = library.vector_bytes() // dtype.itemsize if width == "vectors" else 1
    assert not (found := differences(dtype, lanes)), "\n".join(found)


@pytest.mark.parametrize("constant", ["neither", "x", "y"])
def test_every_operation_keeps_samples_apart(constant):
    """Lowering refuses a rule that computes anything which is not one sample's alone."""
    shared = torch.rand(3, requires_grad=True)

    def field(t, z):
        x = shared if constant == "x" else z[0][:, :3]
        y = shared if constant == "y" else z[0][:, 3:]
        functions = BATCHED if constant == "neither" else ELEMENTWISE
        for function in functions.values():
            function(x, y)
        return z

    z = [torch.rand(5, WIDTH, requires_grad=True).clone()]
    _, signature = record(field, torch.zeros(5), z, is_trial=True, with_lines=True)
    assert len(lower(signature, members=1, batch_dims=1).own) == 5


def test_every_rule_is_in_the_table():
    calls = lowered(torch.float64)[0].calls
    lowered_names = {rule_name(call.op) for call in calls if not call.gives_roots}
    assert {*rules.RULES, *rules.MOVES, *rules.OF_MASKS} - lowered_names == set()
    values = ("zeros", "ones", "full", "empty")
    factories = {f"{x}_like" for x in values} | {f"new_{x}" for x in values}
    assert factories - {rule_name(call.op) for call in calls} == set()


def test_every_operation_of_the_engine_is_used():
    header = (library.ENGINE / "operations.hpp").read_text()
    defined = set(re.findall(r"^ACA_\w+ARY\((\w+),", header, re.MULTILINE))
    assert {"Exp", "Add", "Where"} <= defined
    assert defined - {x.operation for x in lowered(torch.float64)[0].instructions} == set()
