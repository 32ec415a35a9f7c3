"""The estimators for each kind of method, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.cotangents import add, negated
from aca._adjoint.refine.control import FEW_PARAMETERS, LOOSE, MOST_WATCHED
from aca._adjoint.refine.estimators_estimator import Estimator, Shares, Watchlist, sampled
from aca._adjoint.refine.estimators_null_rules import NullRuleEstimator
from aca._adjoint.sweep import Pull
from aca._field.replayer import Cotangents, Pulled, filled, fresh_leaves
from aca._problem.problem import Problem
from aca._problem.time_reader_times import as_float
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.order import Array
from aca.solvers.rosenbrock import ROUNDINGS
from aca.solvers.stepper import Carry, Interval, Step, Stepper, Transform, VectorField


@dataclass(frozen=True)
class EstimatorFactory:
    """Makes one solve's estimators. It holds no tensor, so it can be part of a graph's key."""

    batch_dims: int
    watches_all: bool
    """Whether to watch the gradients of a network's tensors too."""
    has_layers: bool
    is_loose: bool
    reuses_graphs: bool = False
    """Whether the stages may share a value's graph, so that their shares cannot be told apart."""

    @classmethod
    def of(cls, problem: Problem, reuses_graphs: bool = False) -> EstimatorFactory | None:
        if problem.gradient_control is None:
            return None
        traits, batch_dims = problem.field.traits, int(problem.options.per_sample)
        # A network's features change no faster than the state does, unless it reads t.
        watches_all = traits.reads_time or problem.gradient_control.step_limit is not None
        return cls(batch_dims, watches_all, traits.has_layers, problem.rtol >= LOOSE, reuses_graphs)

    def estimator(self, stepper: Stepper, watched: Watchlist) -> Estimator:
        if stepper.carried_states:
            return LeapfrogEstimator(stepper, self.batch_dims, Watchlist({}, watched.is_small))
        if stepper.has_many_stages:
            return TrapezoidEstimator(stepper, self.batch_dims, watched)
        has_rules = stepper.null_rules is not None and not (watched.size and self.reuses_graphs)
        return (NullRuleEstimator if has_rules else EmbeddedEstimator)(
            stepper, self.batch_dims, watched
        )

    def watched(self, tensors: dict[int, Tensor]) -> Watchlist:
        """`tensors` are the field's, by their places in `Pulled.gradients`."""
        unique = {
            id(x): (i, x) for i, x in tensors.items() if x.layout == torch.strided and x.numel()
        }
        count = sum(x.numel() for _, x in unique.values())
        is_network = self.has_layers or sum(x.dim() > 1 for _, x in unique.values()) > 1
        is_small = count <= (FEW_PARAMETERS if is_network else MOST_WATCHED) and not self.is_loose
        is_watched = is_small or self.watches_all or not is_network
        return Watchlist(dict(unique.values()) if is_watched else {}, is_small)


class EmbeddedEstimator(Estimator):
    """Pulls back a second time, through the method's own error estimate. It serves any method."""

    rows = 2

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: Any = None
    ) -> Step:
        step = self._stepper.step(field, interval, z, carry, choices)
        self._taken = [(field, step, carry.slope)]
        return step

    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled:
        field, step, slope = self._taken.pop()
        z = inputs[: len(step.z1)]
        with torch.enable_grad():
            estimate = self._stepper.errors(field, step)[0]
        found, gradients = pull(results, weights, [*inputs, *step.z1], True)
        cotangent = found[: len(inputs)]
        # The cotangent at the step's end lacks the outputs', and that at its start any fast mode.
        total = add(found[len(inputs) :], cotangent[: len(z)])
        error = pull(estimate, total, z, self._stepper.damping is not None)
        of_z = filled(error.cotangent, z)
        size = self._norm(of_z)
        if (damping := self._stepper.damping) is not None:
            # Count only what earlier steps will leave of the error. That of the stiff modes is
            # large, in the cotangent and in the gradients, and cancels. It may take two steps.
            once, first = damping.damp(step, of_z)
            twice, second = damping.damp(step, once)
            more = pull(slope, add([*first], [*second]), z, False)
            error = Pulled([*twice], add(error.gradients, more.gradients))
            size = self._norm(twice).maximum(size * damping.survival(of_z, once, twice))
        shares = self._shares(gradients, error.gradients)
        if damping is not None and damping.has_mass(step):
            # A loss on a constraint, such as a + b where that is 1, leaves only rounding to pull
            # back. Its error is as large as itself, however short the step.
            eps = max(torch.finfo(x.dtype).eps for x in z)
            noise = ROUNDINGS * eps * self._norm(filled(found[len(inputs) :], z))
            size = (size - noise).clamp(min=0)
            of_loss = (noise * self._norm([x.detach() for x in z])).sum()
            for rows in shares.values():
                rows[1] = (rows[1].abs() - of_loss).clamp(min=0)
        self._measure(z, cotangent, [size, size], shares)
        return Pulled(cotangent, gradients)

    def _shares(self, gradients: Cotangents, errors: Cotangents) -> Shares:
        return {
            i: torch.stack(list(map(sampled, filled([gradients[i], errors[i]], [x, x]))))
            for i, x in self._watched.tensors.items()
            if gradients[i] is not None
        }

    def _errors(self, rows: Array) -> Sequence[Array]:
        return rows[1], 0 * rows[1]


class TrapezoidEstimator(EmbeddedEstimator):
    """Compares the pullback with the trapezoidal rule, as "rkc" does its steps.

    That takes two more evaluations, where a second pullback would go through every stage.
    """

    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled:
        field, step, _ = self._taken.pop()
        # The graph is kept, since a field in unit time shares that of h among its evaluations.
        found, gradients = pull(results, weights, [*inputs, *step.z1], True)

        def pull_slope(t: Scalar, z: State, of_slope: State) -> Pulled:
            z = fresh_leaves(z)
            with torch.enable_grad():
                return pull(field(t, z), [*of_slope], z, True)

        pulled = Pulled(found[: len(inputs)], gradients)
        self.compare(step, found[len(inputs) :], pulled, pull_slope)
        return pulled

    def compare(
        self, step: Step, of_z1: Cotangents, pulled: Pulled, pull_slope: Callable[..., Pulled]
    ) -> None:
        """`pull_slope(t, z, cotangent)` pulls back through one evaluation."""
        _, h, first, last = map(as_float, step.interval)
        of_z0 = pulled.cotangent[: len(step.z0)]
        defect, of_gradients = add(of_z1, negated(of_z0)), negated(pulled.gradients)
        for t, z, cotangent in ((first, step.z0, of_z0), (last, step.z1, of_z1)):
            half = pull_slope(t, z, [h / 2 * x for x in filled(cotangent, z)])
            defect, of_gradients = add(defect, half.cotangent), add(of_gradients, half.gradients)
        size = self._norm(filled(defect, step.z0))
        self._measure(step.z0, of_z0, [size, size], self._shares(pulled.gradients, of_gradients))


class LeapfrogEstimator(Estimator):
    """A leapfrog step has one stage, and so no null rule. That stage's cotangent shows h·ρ.

    The velocity's cotangent shows the parasitic mode, which grows where the true one decays.
    """

    rows = 3

    def step(
        self, field: VectorField, interval: Interval, z: State, carry: Carry, choices: Any = None
    ) -> Step:
        def evaluate(t: Scalar, z: State, transform: Transform | None = None) -> State:
            slope = [x.view_as(x) for x in field(t, z, transform)]
            self._stage = [
                *z,
                *(x if x.requires_grad else y for x, y in zip(slope, z, strict=True)),
            ]
            return slope

        self._h = abs(as_float(interval.h))
        return self._stepper.step(evaluate, interval, z, carry, choices)

    def pull(self, pull: Pull, results: State, weights: Cotangents, inputs: State) -> Pulled:
        stage, self._stage = self._stage, []
        found, gradients = pull(results, weights, [*inputs, *stage], False)
        z, cotangent = inputs[: len(stage) // 2], found[: len(inputs)]
        parts = (
            found[len(inputs) : -len(z)],
            found[-len(z) :],
            cotangent[len(z) :] or [None] * len(z),
        )
        of_point, of_slope, of_velocity = (self._norm(filled(part, z)) for part in parts)
        self._measure(z, cotangent, [of_point, of_slope / self._h, of_velocity / self._h], {})
        return Pulled(cotangent, gradients)

    def _errors(self, rows: Array) -> Sequence[Array]:
        rate = rows[0] / (rows[1] + 1e-300)
        return rate**2 * (rows[0] + rows[2]) / 6, 0 * rate
