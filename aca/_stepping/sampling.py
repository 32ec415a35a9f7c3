"""Sampling the field inside a long step, for an input that all its stages have missed.

With u the step's interpolant, the *defect* f(t, u(t)) - u'(t) is about as small as the step's error
wherever the stages have seen all there is (Enright, 1989). Where it is far larger, the step is
rejected, and the next attempt ends at that point. Error control then finds the input by itself.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from aca._field.trial import Probe, probing
from aca._problem.problem import BatchedProblem, Problem, ScalarProblem
from aca._stepping.dense import Interpolant
from aca._torch.host import is_any, to_host
from aca.solvers.algebra import Number, State, as_float, nonzero_terms, spread, weighted_sum, where
from aca.solvers.control import MISSED_INPUT, MOST_DEFECT, STRETCH
from aca.solvers.order import Array
from aca.solvers.stepper import Step


def guard_scalar_step(
    problem: ScalarProblem, step: Step, error: float, worst_error: float
) -> tuple[float, float]:
    """The error to judge the attempt by, and the longest that the next attempt may be.

    `error` is that of the state, and `worst_error` also covers any derivatives.
    """
    guard = problem.input_guard
    assert guard is not None
    assert problem.tolerance is not None
    is_at_rest = guard.is_at_rest(error, problem.tolerance, step.z0, step.z1)
    longest = guard.longest_step(is_at_rest, problem.span())
    h = as_float(step.interval.h)
    pieces = guard.pieces(is_at_rest, abs(h), problem.span(), problem.limits)
    if problem.options.process_group is not None:  # each sample takes a shared norm
        pieces = -problem.least_among_ranks(-int(pieces))
    if pieces < 2 or not worst_error <= 1:
        return worst_error, longest

    stepper = problem.stepper
    with probing(problem.field) as probe:
        # A stage that the step lacks is evaluated for the samples alone.
        own = replace(step, stages=list(step.stages))
        needed = [] if is_at_rest else stepper.extension.stages
        stages = [stepper.stage(probe, own, index) for index in needed]
        interpolant = Interpolant(step.z0, step.z1, stages, h * stepper.extension.weights)
        start = as_float(step.interval.start)
        missed = _first_missed(problem, probe, interpolant, start, h, pieces, int(pieces))
    if missed == math.inf:
        return worst_error, longest
    return MISSED_INPUT, min(longest, missed * abs(h))


def has_long_step(problem: BatchedProblem, h: Array, error: Array, spans: Array) -> bool:
    """Whether any sample's step may need samples. The host can tell that without a wait."""
    guard = problem.input_guard
    assert guard is not None
    may_rest = error < guard.vanishing_error
    samples = np.where(may_rest, guard.samples_at_rest, guard.samples_in_motion)
    return bool((h * samples > STRETCH * spans).any())


def missed_in_batch(
    problem: BatchedProblem, interpolant: Interpolant, t0: Tensor, t1: Tensor, error: Tensor
) -> Tensor | None:
    """For each sample's step between signed times, the length up to a missed input, or else inf.

    None if no sample has missed any. A sample whose step is not to be sampled has `t1` at `t0`.
    """
    guard = problem.input_guard
    assert guard is not None
    assert problem.tolerance is not None
    is_at_rest = guard.is_at_rest(error, problem.tolerance, interpolant.z0, interpolant.z1)
    length = t1 - t0
    pieces = guard.pieces(is_at_rest, length, problem.span(), problem.limits)
    pieces = pieces.nan_to_num(0).clamp(min=1)  # a sample may have an empty span
    most = int(to_host([pieces]).max())
    if most < 2:
        return None
    direction = problem.timeline.direction
    with probing(problem.field) as probe:
        missed = _first_missed(
            problem, probe, interpolant, direction * t0, direction * length, pieces, most
        )
    has_missed = missed < math.inf
    return torch.where(has_missed, missed * length, math.inf) if is_any(has_missed) else None


def _first_missed(
    problem: Problem,
    probe: Probe,
    interpolant: Interpolant,
    start: Number,
    h: Number,
    pieces: Number,
    most_pieces: int,
) -> Number:
    """The first fraction k / `pieces` of the step at which the defect is too large, or else inf."""
    tolerance = problem.tolerance
    assert tolerance is not None
    interpolant = interpolant.detached()
    z0 = interpolant.z0
    scale = tolerance.scale(z0, interpolant.z1)
    powers = []
    if interpolant.stages:
        rows = map(nonzero_terms, interpolant.coefficients.tolist())
        powers = [weighted_sum(1.0, terms, interpolant.stages) for terms in rows]

    missed = math.inf + 0 * pieces
    for k in range(1, most_pieces):
        theta = where(k < pieces, k / pieces, 0.0)
        z, rate = _value_and_rate(z0, powers, theta)
        slope = probe(start + theta * h, z)
        defect = [_times(h, x) - y for x, y in zip(slope, rate, strict=True)]
        # An input of this height, and as long as one piece, would move the state by this much.
        effect = tolerance.size(defect, scale) / pieces
        is_first = (effect > MOST_DEFECT) & (k < pieces) & (missed == math.inf)
        if is_first is True:
            return theta
        missed = where(is_first, theta, missed)
    return missed


def _value_and_rate(z0: State, powers: list[State], theta: Number) -> tuple[State, list[Number]]:
    """z0 + Σ θ^p·powers[p - 1] and its derivative by θ, by Horner's rule."""
    if not powers:
        return z0, [0.0] * len(z0)
    value = powers[-1]
    rate = powers[-1]
    *middle, lowest = [*reversed(powers[:-1]), z0]
    for term in middle:
        value = _plus_times(term, theta, value)
        rate = _plus_times(value, theta, rate)
    return _plus_times(lowest, theta, value), rate


def _plus_times(a: State, factor: Number, b: State) -> State:
    return [x + _times(factor, y) for x, y in zip(a, b, strict=True)]


def _times(factor: Number, x: Tensor) -> Tensor:
    if isinstance(factor, Tensor):
        return spread(factor.to(x.dtype.to_real()), x) * x
    return factor * x
