"""Error control for derivatives that no backward pass of ours can refine.

That is so under `torch.func`, in forward mode, and where `odeint` is given a field whose calls
share a graph. The forward pass must then take steps that resolve the derivatives too.
The derivative of a step's error estimate estimates the error of its derivative.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.refine.control import (
    EXTINCT,
    FORWARD_STRICTNESS,
    ROUNDINGS,
    ErrorControl,
    RandomCotangent,
)
from aca._adjoint.refine.estimators import EstimatorFactory, watched_sizes
from aca._field.replayer import fresh_leaves, with_cotangents
from aca._field.trial import TrialEvaluator
from aca._problem.problem import Problem, Retake
from aca._torch.autograd import hooks_muted
from aca._torch.graphs import leaves_of
from aca._torch.host import on_tangents, to_host
from aca._torch.transforms import (
    derivative_levels,
    has_graph,
    inner_vjp,
    level_with_graph,
    transforms_active,
)
from aca.solvers.algebra import Scalar, State, sample_norms, split_states, spread
from aca.solvers.order import Array
from aca.solvers.stepper import Step, VectorField

P = TypeVar("P", bound=Problem)


def limiting_steps(problem: P, is_needed: Callable[[], bool] = lambda: True) -> P:
    """The problem, with the error of its derivatives controlled whenever `is_needed`."""
    estimators = EstimatorFactory.of(problem)
    if estimators is None:
        return problem
    limiter = cache(partial(StepLimiter, problem, estimators))

    def error(field: VectorField, step: Step, h: Scalar, retake: Retake) -> Scalar:
        return limiter()(field, step, h, retake) if is_needed() else 0 * h

    return replace(problem, derivative_error=error)


class StepLimiter:
    """A `DerivativeError`. All samples, and all calls of a `vmap`, get the same longest step."""

    def __init__(self, problem: Problem, estimators: EstimatorFactory) -> None:
        assert problem.gradient_control is not None
        assert problem.tolerance is not None
        self._field = problem.field
        self._stepper = problem.stepper
        self._estimators = estimators
        self._errors = ErrorControl(
            problem.gradient_control.step_limit, problem.aimed_rtol, steps=10
        )
        self._atol = min(float(to_host([x.min()]).min()) for x in problem.tolerance.atol)
        self._probe = RandomCotangent(estimators.batch_dims)
        self._peak = 0.0
        """The largest norm that a tangent has had."""
        self._has_failed = False
        self._is_second_order = derivative_levels() > 1
        self._is_stationary = False
        """Whether a first derivative is zero. That at a point nearby then stands for the second."""

    @np.errstate(all="ignore")
    def __call__(self, field: VectorField, step: Step, h: Scalar, retake: Retake) -> Scalar:
        """The error of the step's derivatives, in units of their limit.

        That is (h / longest)^order, where `longest` is the longest step that all samples and all
        derivatives allow. `h` is the step's length, and 0 for a sample whose step has failed.
        """
        lengths = h if isinstance(h, Tensor) else step.z1[0].real.new_tensor(h)
        found = self._of_tangents(field, step, lengths)
        if found and self._is_stationary:
            trial = TrialEvaluator(self._field)
            with trial.undoing_effects(), trial.nudging_learned():
                found += self._of_tangents(*retake(step.z0), lengths)
        if not found and torch.is_grad_enabled() and any(map(has_graph, step.z1)):
            found = self._of_probe(field, step, lengths, retake)
        order = self._stepper.error_order or 1
        limit = self._errors.limit / FORWARD_STRICTNESS
        table = np.hstack([np.zeros((2, 1)), *found])
        # An infinite derivative, as of √0, is not for a shorter step to mend.
        errors, tried_lengths = np.nan_to_num(table, posinf=0)
        errors = errors * (tried_lengths > 0) / limit
        if errors.max() > 1:
            self._has_failed = True
        if errors.max() <= 1:
            self._errors.count_step()
        # Until a step fails, the steps are those of a solve without a derivative.
        binds = errors > 1e-3
        if not (self._has_failed and binds.any()):
            return 0 * h
        allowed_lengths = tried_lengths * errors ** (-1 / order)
        longest = float(allowed_lengths[binds].min())
        return (h / longest) ** order

    def _of_tangents(self, field: VectorField, step: Step, lengths: Tensor) -> list[Array]:
        """For each level of forward mode, a row of relative errors and one of step lengths."""
        members = len(step.z0)
        estimate = self._stepper.errors(field, step)[0]
        noise = self._noise(step)
        found: list[Array] = []

        def read(tangents: State, constants: State) -> None:
            parts = split_states(tangents, members)
            rows = [*map(self._norm, parts), *constants]
            error, before, after, least, h = to_host([x.to(rows[0]) for x in rows]).astype(float)
            size = np.fmax(np.fmax(before, after), EXTINCT * self._peak)
            self._peak = np.fmax.reduce(before, initial=self._peak)
            self._is_stationary |= self._is_second_order and not (after + (h == 0)).all()
            found.append(np.array([(error - least) / size, h]))

        on_tangents(read, [*estimate, *step.z0, *step.z1], [noise, lengths])
        return found

    def _of_probe(
        self, field: VectorField, step: Step, lengths: Tensor, retake: Retake
    ) -> list[Array]:
        """The same for reverse mode, with a random cotangent in place of the one to come."""
        stepper = self._stepper
        limit = self._errors.limit / FORWARD_STRICTNESS
        probe = [x * spread(lengths > 0, x) for x in self._probe.next(step.z0, limit)]
        z1, estimate, pull = self._linearized(field, step, retake)
        zeros = list(map(torch.zeros_like, step.z1))
        of_z1 = self._damped(step, [x + 0 * y.detach() for x, y in zip(probe, z1, strict=True)])
        with torch.no_grad():
            error = self._norm(self._damped(step, pull(zeros, of_z1)))
            size = self._norm(probe)
            rows = [error / size, lengths, size * self._noise(step)]
            errors, h, noise = to_host([x.to(error) for x in rows]).astype(float)
            is_stiff = stepper.damping is not None or stepper.has_many_stages
            largest = np.nanmax(errors, initial=0)
            self._probe.carry(pull(of_z1, zeros), held_back=is_stiff or largest > limit / 100)
        found = [np.array([errors, h])]
        if transforms_active():  # else the shares' pullbacks would run through all earlier steps
            change = [end - start.detach() for start, end in zip(step.z0, z1, strict=True)]
            shares, share_errors = self._shares(of_z1, change, estimate)
            if self._is_second_order and not (self._is_stationary or shares.all()):
                self._is_stationary = True
                return self._of_probe(field, step, lengths, retake)
            worst = 0.0
            if len(shares):
                worst = self._errors.of_shares(shares, share_errors, np.nansum(noise))
            if max(largest, worst) <= limit:
                self._errors.add_shares(shares)
            found.append(np.array([[worst], [h.max()]]))
        return found

    def _linearized(
        self, field: VectorField, step: Step, retake: Retake
    ) -> tuple[State, State, Callable[[State, State], State]]:
        """The step's result and its error estimate, and the pullback of both to its input."""

        def take(z: State) -> tuple[State, State]:
            trial = TrialEvaluator(self._field)
            with (
                trial.on_clones(),
                trial.nudging_learned() if self._is_stationary else nullcontext(),
            ):
                field, again = retake(z)
                return again.z1, self._stepper.errors(field, again)[0]

        if transforms_active():  # which allow a pullback only through a graph of its own
            (z1, estimate), pull, *_ = inner_vjp(take, [x.detach() for x in step.z0])
            return z1, estimate, lambda *cotangents: pull(cotangents)[0]
        z1 = step.z1
        estimate = self._stepper.errors(field, step)[0]

        def pull_graph(of_z1: State, of_estimate: State) -> State:
            results, of_results = with_cotangents(z1 + estimate, [*of_z1, *of_estimate])
            inputs = [x if x.requires_grad else fresh_leaves([x])[0] for x in step.z0]
            of_z0 = torch.autograd.grad(
                results, inputs, of_results, retain_graph=True, materialize_grads=True
            )
            return list(of_z0)

        return z1, estimate, pull_graph

    def _damped(self, step: Step, cotangent: State) -> State:
        """The cotangent after two steps of damping, if the method damps stiff modes."""
        damping = self._stepper.damping
        if damping is None:
            return cotangent
        for _ in range(2):
            cotangent = damping.damp(step, cotangent)[0]
        return cotangent

    def _shares(self, of_z1: State, change: State, estimate: State) -> tuple[Array, Array]:
        """The step's share of each watched gradient, and the error of that share.

        They are the gradients of ⟨of_z1, change⟩ and of ⟨of_z1, estimate⟩.
        """
        sums = [
            sum((w.conj() * x).real.sum() for w, x in zip(of_z1, z, strict=True))
            for z in (change, estimate)
        ]
        roots = [level_with_graph(x).sum() for x in sums]  # type: ignore[arg-type]
        watched = self._estimators.watched(dict(enumerate(leaves_of(roots))))
        if not watched.size or not all(x.requires_grad for x in roots):
            return np.zeros(0), np.zeros(0)
        leaves = list(watched.tensors.values())
        with hooks_muted(leaves):
            parts = [
                torch.autograd.grad(x, leaves, retain_graph=True, materialize_grads=True)
                for x in roots
            ]
        sizes = [watched_sizes(list(part), watched.is_small) for part in parts]
        shares, share_errors = to_host(sizes).astype(float)
        return shares, share_errors

    def _noise(self, step: Step) -> Tensor:
        """A derivative's error below this is lost in the state's rounding, or far below `atol`."""
        # The field may be coarser than the state, but it rounds only what the step adds.
        of_field = self._field.traits.eps
        roundings = [
            torch.finfo(end.dtype).eps * end.detach().abs()
            + of_field * (end - start).detach().abs()
            for start, end in zip(step.z0, step.z1, strict=True)
        ]
        return ROUNDINGS * self._norm(roundings) + 1e-3 * self._atol

    def _norm(self, members: State) -> Tensor:
        return sample_norms(members, self._estimators.batch_dims)
