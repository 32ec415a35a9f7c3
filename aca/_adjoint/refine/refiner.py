"""The backward pass that checks each step, and redoes those that fail as adaptive substeps."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.cotangents import ResultsAndCotangents, add
from aca._adjoint.refine.control import (
    LAST_SLIVER,
    SHORTEST_FIRST_SUBSTEP,
    SUBSTEP_LIMITS,
    ErrorControl,
    Estimate,
    RandomCotangent,
)
from aca._adjoint.refine.estimators import Estimator, EstimatorFactory, worth_watching
from aca._adjoint.refine.substeps import OpenSubsteps, Substeps
from aca._adjoint.sweep import Measuring, Pullback, SplitStep, sweep
from aca._adjoint.tape import StepInput, Tape
from aca._errors import Interrupted, OptionError, SolveError, StepLimitError, StepSizeError, warn
from aca._field.recorder import Recording
from aca._field.replayer import Cotangents, Share, filled
from aca._problem.problem import Chord, GradientControl, Problem
from aca._stats import Stats
from aca.solvers.algebra import State, spread
from aca.solvers.control import AdaptiveController, Stalled
from aca.solvers.order import Array
from aca.solvers.stepper import Stepper
from aca.solvers.transfer import upload

T = TypeVar("T")

_UNREFINED = "gradient_rtol=math.inf gives the unrefined gradient, which is probably wrong."

Splits = dict[int, list[float]]
"""For each step that must be refined, the fractions of it at which its substeps begin and end."""

Recheck = Callable[[bool], Estimate]
"""Repeats a pullback for its estimate alone. It is told whether the first estimate was finite."""


@dataclass(frozen=True)
class Refinement:
    """A solve's settings for the error control of its backward passes."""

    control: GradientControl
    rtol: float
    estimators: EstimatorFactory
    open_step: OpenSubsteps
    always_refined: Container[int]
    """Steps of which an estimator can tell nothing. They are always refined."""
    stats: Stats
    examined: Problem | None
    """The problem without its start, if its steps are examined for kinks."""
    kinks: dict[int, str] = field(default_factory=dict)
    """By step, the message for each kink that has been found. No second derivative may pass one."""

    @classmethod
    def of(
        cls,
        problem: Problem,
        stats: Stats,
        open_step: OpenSubsteps,
        reuses_graphs: bool,
        always_refined: Container[int],
    ) -> Refinement | None:
        control = problem.gradient_control
        estimators = EstimatorFactory.of(problem, reuses_graphs)
        if control is None or estimators is None:
            return None
        # The start may hold the caller's graph, and a store may have offloaded it.
        examined = replace(problem, z0=[]) if problem.examines_steps else None
        rtol = problem.aimed_rtol
        return cls(control, rtol, estimators, open_step, always_refined, stats, examined)

    def error_control(self, recording: Recording, steps: int) -> ErrorControl:
        """For one pass."""
        return ErrorControl(self.control.step_limit, self.rtol, steps, recording.precision.low_eps)


class Accepted(NamedTuple):
    """The verdict on a step whose pullback is good enough."""

    cotangent: Cotangents
    """Of the step's input."""


class Opened(NamedTuple):
    """A step's substeps, what their `open` has returned, and the gradients that it has found."""

    substeps: Substeps
    of_end: State
    bypassing: Cotangents
    share: Share


class Rejected:
    """The verdict on a step that must be refined. `cotangent` is that of the step's result."""

    def __init__(
        self, refinement: Refinement, tape: Tape, step_input: StepInput, cotangent: Cotangents
    ) -> None:
        self._open_step = partial(refinement.open_step, tape, step_input)
        self._totals = tape.replayer.totals
        self.cotangent = cotangent

    @cached_property
    def opened(self) -> Opened:
        """Opening the step takes work, so it comes late."""
        substeps = self._open_step()
        with self._totals.apart() as share:
            of_end, bypassing = substeps.open(self.cotangent)
        return Opened(substeps, of_end, bypassing, share)


class Refiner:
    """Serves one backward pass.

    Each step is first pulled back whole, by `_pull_whole`. If the error of that is too large,
    `_refine` pulls it back again as substeps, whose lengths `_substeps` chooses.
    """

    def __init__(self, refinement: Refinement, tape: Tape) -> None:
        self._refinement = refinement
        self._tape = tape
        self._totals = tape.replayer.totals
        self._stats = refinement.stats
        self._control = refinement.control
        self._errors = refinement.error_control(tape.replayer.recording, tape.steps)
        tensors = worth_watching(tape.field_tensors, tape.replayer.recording, tape.steps)
        self._watched = refinement.estimators.watched(tensors)
        self._resolved: Array | None = None
        """For each sample, the length that the substeps reached, if the last step was refined."""
        self._last_error = math.inf
        self._singular_time: float | None = None
        """Where the field's derivative has been found not to be finite."""
        self._evaluations = 0
        """Those that the substeps have made so far."""
        self._position = (math.nan, 0.0)
        """The time of the step being refined and the length of its latest substep, for errors."""

    def sweep(self, pullback: Pullback) -> Cotangents:
        """`sweep`, with each step's `pullback` checked."""
        with self._reporting():
            checked = partial(self._pull_step, pullback)
            of_z0 = sweep(self._tape, checked, skips=self._control.consensus is None)
        if self._singular_time is not None:
            gradients = [*compress(of_z0, self._tape.start_needs_grad), *self._totals.sums]
            if not all(x is None or x.sum().isfinite() for x in gradients):
                warn(_not_finite(self._singular_time))
        return of_z0

    def find_splits(self, seeks_kinks: bool = False) -> Splits:
        """For each step that some cotangent would need split, the fractions at which to split it.

        This is for a pass that cannot look at its own cotangents. A random one stands in for them.
        """
        kinks = self._refinement.kinks
        find_kink = self._kink_finder() if seeks_kinks else None
        tape = self._tape
        splits: Splits = {}
        probe = RandomCotangent(self._refinement.estimators.batch_dims)
        with self._reporting():
            for step_input in tape.rewind():
                n = step_input.n
                substeps = self._refinement.open_step(tape, step_input)
                cotangent = probe.next(substeps.z, self._errors.limit, renews=tape.is_read(n))
                estimator = self._estimator(tape.stepper)
                with self._totals.ignoring():
                    pulled = substeps.pull(0.0, 1.0, cotangent, estimator, reads=False)
                if self._is_sure_to_fail(n) or not self._accepts(estimator, has_outputs=False):
                    splits[n] = [1.0]
                    # The last `pulled` is that of the earliest substep, and so of the whole step.
                    for s, pulled in self._substeps(n, substeps, cotangent, is_trial=True):  # noqa: B007
                        splits[n].insert(0, s)
                fractions = splits.get(n, [0.0, 1.0])
                for s0, s1 in pairwise(fractions):
                    if find_kink and n not in kinks and (kink := find_kink(substeps.chord(s0, s1))):
                        kinks[n] = kink
                if n in kinks:  # `split_steps` guards it
                    splits[n] = fractions
                members = len(cotangent)
                probe.carry(filled(pulled[:members], cotangent), held_back=n in splits)
        self._stats.refined = len(splits)
        return splits

    def _kink_finder(self) -> Callable[[Chord], str | None] | None:
        problem = self._refinement.examined
        if problem is None or problem.examiner is None:
            return None
        z0 = self._tape.checkpoints[0].z[: len(problem.field.layout.shapes)]
        return partial(problem.examiner.find_kink, replace(problem, z0=z0))

    def stationary_tensors(self) -> State:
        """After a pass, the watched tensors in which some gradient is exactly zero."""
        is_zero = self._errors.is_without_share(self._watched.size)
        columns = self._watched.columns
        return [x for key, x in self._watched.tensors.items() if is_zero[columns[key]].any()]

    def split_steps(self, fractions: Splits) -> dict[int, SplitStep]:
        """The means to take the steps that `find_splits` has found."""

        def take(step_input: StepInput, state: State) -> tuple[State, ResultsAndCotangents]:
            # Stages that are pulled back one by one could be differentiated only once.
            substeps = self._refinement.open_step(self._tape, step_input, by_stages=False)
            with self._reporting():
                self._require_known_outputs(substeps)
            result, outputs = substeps.as_graph(fractions[step_input.n], state)
            if (kink := self._refinement.kinks.get(step_input.n)) is None:
                return result, outputs
            guarded = [_differentiable_once(x, kink) for x in [*result, *outputs[0]]]
            return guarded[: len(result)], (guarded[len(result) :], outputs[1])

        return dict.fromkeys(fractions, take)

    def _pull_step(
        self,
        pullback: Pullback,
        tape: Tape,
        step_input: StepInput,
        cotangent: Cotangents,
        _: Measuring | None,
    ) -> Cotangents:
        """Bound to `pullback`, this is a `Pullback` that brings its own estimators."""
        share = self._totals.apart()
        verdict = self._pull_whole(pullback, step_input, cotangent, share)
        if isinstance(verdict, Accepted):
            again = partial(pullback, tape, step_input, cotangent, None)
            return self._add(share, verdict.cotangent, again)
        del share
        of_z = self._refine(step_input.n, verdict)
        return of_z + [None] * len(step_input.checkpoint.carried)

    def _pull_whole(
        self,
        pullback: Pullback,
        step_input: StepInput,
        cotangent: Cotangents,
        share: AbstractContextManager[object],
    ) -> Accepted | Rejected:
        """Pull back through the step as it is, and judge that. It adds inside `share`."""
        n = step_input.n
        tape = self._tape
        rejected = Rejected(self._refinement, tape, step_input, cotangent)

        def recheck(is_finite: bool) -> Estimate:
            substeps, of_end, _, _ = rejected.opened
            return self._recheck(substeps, 0.0, 1.0, of_end, reads=True, is_finite=is_finite)

        if not self._is_sure_to_fail(n):
            estimator = self._estimator(tape.stepper, tape.is_read(n))
            with share:
                pulled = pullback(tape, step_input, cotangent, estimator)
            # Substeps of another method could not vouch for a leapfrog step.
            may_recheck = not tape.stepper.carried_states
            if self._accepts(estimator, tape.is_read(n), recheck if may_recheck else None):
                return Accepted(pulled)
        return rejected

    def _add(self, share: Share, pulled: T, again: Callable[[], T]) -> T:
        """Add the gradients of a pullback that has passed. `again` would repeat that pullback."""
        self._totals.accept(share)
        return pulled

    def _refine(self, n: int, rejected: Rejected) -> Cotangents:
        """The cotangent of step n's input, by substeps."""
        substeps, of_end, total, share = rejected.opened
        members = len(of_end)
        self._require_known_outputs(substeps)
        of_end, total = self._add(
            share, (of_end, total), partial(substeps.open, rejected.cotangent)
        )
        count = 0
        for s, cotangent in self._substeps(n, substeps, of_end, is_trial=False):
            if s == 0:
                total = add(total, cotangent)
            else:  # only the earliest substep reads z0, but each reads a sample's start time
                of_z0: Cotangents = [None] * members
                total = add(total, of_z0 + cotangent[members:])
            count += 1
        if count > 1:
            self._stats.refined += 1
        return total

    def _substeps(
        self, n: int, substeps: Substeps, cotangent: State, is_trial: bool
    ) -> Iterator[tuple[float, Cotangents]]:
        """Pull back through step n by adaptive substeps. Yields the start and pullback of each.

        Positions are fractions of the step, and run from 1 down to 0. `cotangent` is that of the
        step's result. The cotangents of the outputs inside the step join it, and the gradients go
        into the totals, unless this `is_trial`.
        """
        tape = self._tape
        reads = not is_trial
        lengths = tape.lengths(n)
        new_controller = partial(
            AdaptiveController,
            error_order=substeps.stepper.error_order or 1,
            stops=[0.0],
            limits=SUBSTEP_LIMITS,
        )
        controller = new_controller(self._first_fraction(substeps.stepper, lengths))
        s = 1.0
        longest = 0.0  # of the accepted substeps
        was_finite = False  # in any attempt from s
        while s != 0:
            earlier = controller.propose(s)
            count_before = tape.replayer.field.count
            self._position = (tape.times[n], (s - earlier) * float(lengths.max()))
            has_outputs = reads and bool(substeps.of_outputs(earlier, s))
            estimator = self._estimator(substeps.stepper, has_outputs)
            pull = partial(substeps.pull, earlier, s, cotangent, reads=reads)
            with self._totals.ignoring() if is_trial else self._totals.apart() as share:
                pulled = pull(estimator)
            recheck = partial(self._recheck, substeps, earlier, s, cotangent, reads)
            found, error = self._estimate_error(estimator, has_outputs, recheck)
            self._spend(tape.replayer.field.count - count_before)
            if math.isfinite(error):
                was_finite = True
            is_singular = not was_finite and s <= LAST_SLIVER
            try:
                is_accepted = controller.accept(error)
            except Stalled:
                if was_finite:
                    raise _unresolved() from None
                is_singular = True
            if is_singular:
                # The gradient itself is NaN or inf. Let that through, and check the other samples.
                start, end = tape.times[n : n + 2]
                self._singular_time = start if s <= LAST_SLIVER else start + s * (end - start)
                self._errors.ignores_overflow = True
                controller = new_controller(1.0)
            elif is_accepted:
                was_finite = False
                self._errors.accept(found)
                if earlier != 0:  # the step has become one more pullback
                    self._errors.steps += 1
                pulled = self._add(share, pulled, partial(pull, None))
                yield earlier, pulled
                longest = max(longest, s - earlier)
                s = earlier
                cotangent = self._unless_extinct(pulled, cotangent, found)
            del pulled, share, pull, estimator
        is_far_off = longest * SUBSTEP_LIMITS.most_growth < 1
        if is_far_off:
            self._resolved = longest * np.where(lengths > 0, lengths, math.inf)
        else:
            self._resolved = None

    def _accepts(
        self, estimator: Estimator, has_outputs: bool, recheck: Recheck | None = None
    ) -> bool:
        """Whether a whole step's pullback is good enough."""
        found, error = self._estimate_error(estimator, has_outputs, recheck, is_whole=True)
        if error <= 1:
            self._errors.accept(found)
            self._resolved = None
        else:
            self._errors.reject(found, error)
        self._last_error = error if error > 1 else math.inf
        return error <= 1

    def _estimate_error(
        self,
        estimator: Estimator,
        has_outputs: bool,
        recheck: Recheck | None,
        is_whole: bool = False,
    ) -> tuple[Estimate, float]:
        """A pullback's estimate, and its error in units of the limit.

        Outputs and noise blur an estimate, and after an overflow there is none. Before such a
        pullback fails, `recheck` repeats it without them.
        """
        found = estimator.estimate(has_outputs)
        agree = self._control.agree
        is_noisy = self._tape.replayer.effects.generators.are_replayed
        error, is_blurred = agree(self._errors.error(found, is_whole), has_outputs or is_noisy)
        if error > 1 and recheck is not None and (is_blurred or error == math.inf):
            is_finite = error < math.inf
            with self._totals.ignoring():
                again = estimator.without_outputs() if is_finite and not is_noisy else None
            (error,) = agree(self._errors.error(again or recheck(is_finite), is_whole))
        return found, error

    def _recheck(
        self, substeps: Substeps, s0: float, s1: float, of_end: State, reads: bool, is_finite: bool
    ) -> Estimate:
        """Estimate the part from s0 to s1 again, with its outputs' cotangents moved to its end."""
        of_outputs = substeps.of_outputs(s0, s1) if reads else []
        total = filled(add(list(of_end), of_outputs), of_end)
        del of_outputs  # or it would live through the pullback
        if not is_finite:  # if this passes, the cotangent was too large, as GradScaler must learn
            total = [x.nan_to_num(0, 0, 0).sgn() for x in total]
        estimator = self._estimator(substeps.stepper)
        with self._totals.ignoring():
            substeps.pull(s0, s1, total, estimator, reads=False)
        found = estimator.estimate(has_outputs=False)
        return found if is_finite else found._replace(shares=found.shares[:0])

    def _estimator(self, stepper: Stepper, is_read: bool = False) -> Estimator:
        estimator = self._refinement.estimators.estimator(stepper, self._watched, is_read)
        estimator.skips_unused = True  # a field may have a tensor for each step
        return estimator

    def _is_sure_to_fail(self, n: int) -> bool:
        """A step far longer than the substeps just taken could pass only by chance."""
        if n in self._refinement.always_refined:
            return True
        if self._resolved is None:
            return False
        return bool((self._tape.lengths(n) > SUBSTEP_LIMITS.most_growth * self._resolved).any())

    @np.errstate(divide="ignore")
    def _first_fraction(self, stepper: Stepper, lengths: Array) -> float:
        """The length of the first substep, as a share of a step that has these `lengths`."""
        if stepper.damping is not None:
            return 0.5  # its error peaks for substeps as short as the stiff modes
        if self._resolved is None:
            return min(max(SHORTEST_FIRST_SUBSTEP, 1 / math.sqrt(self._last_error)), 0.5)
        return min(float((self._resolved / lengths).min()), 0.5)

    def _unless_extinct(self, pulled: Cotangents, like: State, found: Estimate) -> State:
        """Zeros in place of a cotangent that has died out, so that the substeps may grow again."""
        cotangent = filled(pulled[: len(like)], like)
        is_extinct = found.cotangent < self._errors.floor
        if not is_extinct.any():
            return cotangent
        survives = upload(~is_extinct, torch.bool, like[0].device)
        if not self._refinement.estimators.batch_dims:
            survives = survives[0]
        return [x * spread(survives, x) for x in cotangent]

    def _require_known_outputs(self, substeps: Substeps) -> None:
        (any_unknown,) = self._control.agree(not substeps.knows_outputs())
        if any_unknown:
            raise _unknown_outputs()

    def _spend(self, evaluations: int) -> None:
        self._evaluations += evaluations
        if self._evaluations > self._control.neval_max:
            raise _over_limit(self._control.neval_max)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Let all ranks fail together, and add the time and the samples to a failure."""
        try:
            with self._control.together():
                yield
        except Interrupted as cause:
            cause.t, cause.h = self._position
            if self._refinement.estimators.batch_dims and cause.kind is not SolveError:
                cause.samples = self._errors.hardest_samples()
            raise


# Why a step cannot be refined.


def _unresolved() -> Interrupted:
    advice = f"The derivative of func may be infinite here. {_UNREFINED}"
    return Interrupted(StepSizeError, "no step resolves the gradient", advice)


def _not_finite(t: float) -> str:
    return (
        f"The gradient is NaN or inf, because torch's derivative of func is, near t={t:.6g}. That "
        "is so for a root or a power below 1 of exactly 0, and for a branch that torch.where has "
        "masked. Keep the argument away from there, as in x.clamp(min=1e-12) ** 0.8."
    )


def _unknown_outputs() -> Interrupted:
    return Interrupted(
        SolveError,
        "a step does not resolve the gradient, and cannot be refined, since its dense output was "
        "read inside another solve or differentiated with respect to time",
        "Pass a max_step that is short for every mode.",
    )


def _over_limit(neval_max: int) -> Interrupted:
    return Interrupted(
        StepLimitError,
        "refining the steps that do not resolve the gradient needs more than "
        f"neval_max={neval_max} evaluations",
        "Raise neval_max, loosen gradient_rtol, or use a method of higher order, or 'rodas5p' if "
        f"the problem is stiff. {_UNREFINED}",
    )


def _differentiable_once(x: Tensor, message: str) -> Tensor:
    """An alias of x whose gradient raises when it is differentiated by anything behind x.

    `create_graph` alone must not raise: `functional.jvp` differentiates only by the cotangent.
    """

    def refuse(_: Tensor) -> None:
        raise OptionError(message)

    if not x.requires_grad:
        return x
    zero = x - x.detach()
    zero.register_hook(refuse)
    alias = x.view_as(x)
    alias.register_hook(lambda gradient: None if gradient is None else gradient + zero)
    return alias
