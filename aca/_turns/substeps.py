"""Differentiating some samples' steps of one turn as substeps, under the error of the gradient.

This is `_adjoint.substeps` in unit time. All that was taken from a step is a reading of its curve
at some fraction θ, so the first job is to find those readings and their cotangents.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._adjoint.cotangents import add
from aca._adjoint.error_size import ErrorScale, Explained, Pulled, lasting_error
from aca._adjoint.screen import frozen_norms
from aca._adjoint.substeps import pinned
from aca._adjoint.tape import StepInput
from aca._host import to_host
from aca._replay.effects import Snapshot
from aca._replay.replayer import Cotangents, filled, fresh_leaves
from aca._turns.move import to_device
from aca._turns.step import UNIT, TurnCurve, UnitStep
from aca._turns.tape import TurnTape
from aca.solvers.combine import State
from aca.solvers.samples import sample_norms, select, spread
from aca.solvers.stepper import VectorField
from aca.solvers.tolerance import blend


class _Read(NamedTuple):
    """Readings of the curve, along a leading axis."""

    theta: Tensor
    cotangents: State


@dataclass
class _WatchedCurve(TurnCurve):
    """Adds a leaf of zeros to each reading. The leaf's gradient is the reading's cotangent."""

    reads: list[_Read] = field(default_factory=list)

    def at(self, theta: Tensor, samples: Tensor | None = None) -> State:
        assert samples is None
        values = super().at(theta)
        leaves = fresh_leaves([torch.zeros_like(x) for x in values])
        self.reads.append(_Read(theta.detach(), leaves))
        return [value + leaf for value, leaf in zip(values, leaves, strict=True)]


class Finish(NamedTuple):
    """A turn's curve, and the cotangents that enter it."""

    curve: TurnCurve
    of_end: State
    reads: list[_Read]
    beside: Pulled
    """The share of the turn's pullback that does not pass through the step."""
    effects: Snapshot
    """Those after the step, which hold any value that the field cached at its first evaluation."""


class TurnSubsteps:
    """Differentiates parts of one turn. A `mask` says for which samples, and is on the host."""

    def __init__(
        self,
        tape: TurnTape,
        field: VectorField,
        step_input: StepInput,
        cotangent: Cotangents,
        floor: np.ndarray,
    ) -> None:
        self._tape, self._field, self._n = tape, field, step_input.n
        *self._z, self._t = (x.detach() for x in step_input.checkpoint.z)
        self._effects, self._dims = step_input.checkpoint.effects, self._t.dim()
        self._move, self._floor = tape.decisions(self._n)[0], self._on_device(floor)
        has_shift = tape.problem.schedule.shift is not None
        self._scale = ErrorScale(tape.replayer, self._z, self._floor, has_shift, self._dims)
        self._damping = tape.problem.stepper.damping
        self._cotangent = cotangent

    @cached_property
    def finish(self) -> Finish:
        """Take the step again, and pull back through all that follows it."""
        tape, n, members, (t,) = self._tape, self._n, len(self._z), fresh_leaves([self._t])
        with torch.no_grad():
            unit = tape.step(tape.replayer.values, n, [*self._z, self._t], self._effects)
            curve = unit.curve(self._move.live, self._move.live)
        del unit
        effects = tape.replayer.effects
        after_step = effects.snapshot() if effects.keeps_values else self._effects
        watched = _WatchedCurve(**{**vars(curve), "z1": fresh_leaves(curve.z1)})
        with torch.enable_grad():
            turn = tape.finish_turn(tape.replayer, n, t, watched, by_sample=True)
            results, weights = tape.results(tape.replayer, n, turn, self._cotangent)
        leaves = [t, *watched.z1, *(x for read in watched.reads for x in read.cotangents)]
        pulled, gradients = tape.replayer.pull_apart(results, weights, leaves, n)
        of_t, *found = filled(pulled, leaves)
        of_end, *parts = (found[i : i + members] for i in range(0, len(found), members))
        reads = [_Read(read.theta, part) for read, part in zip(watched.reads, parts, strict=True)]
        beside = Pulled([*[None] * members, of_t], gradients)
        return Finish(curve, of_end, reads + self._dense_reads, beside, after_step)

    @cached_property
    def _dense_reads(self) -> list[_Read]:
        readings = self._tape.dense_readings
        return [self._dense_read(*x) for x in readings if (x.pieces == self._n).any()]

    def _dense_read(self, theta: Any, turns: Any, member: int, cotangent: Tensor) -> _Read:
        parts = [x.new_zeros(len(theta), *x.shape) for x in self._z]
        parts[member] = torch.where(spread(turns == self._n, cotangent), cotangent, 0)
        return _Read(theta, parts)

    def has_readings(self) -> bool:
        """Whether the known readings account for the cotangent of the turn's piece.

        They do not if that came from a nested backward pass, or from a derivative of dense output.
        """
        for m, of_pieces in enumerate(self._tape.cotangents.pieces[:-1]):
            if of_pieces is None:
                continue
            piece = of_pieces[self._n].movedim(self._dims, 0)
            miss, size = piece, piece.norm()
            for theta, cotangents in self._dense_reads:
                weights = torch.cat(
                    [torch.ones_like(theta)[None], self.finish.curve.weights(theta).movedim(-1, 0)]
                )
                part = cotangents[m][None]
                miss = miss - (spread(weights.to(size.dtype), part) * part).sum(1)
                size = size + 0.1 * part.norm()
            if miss.norm() > 1e-4 * size:
                return False
        return True

    def pull_whole(self, mask: np.ndarray) -> Pulled:
        """The pullback of the steps as they were taken."""
        return self._substep(0.0, 1.0, self.finish.of_end, mask, None)[0]

    def error(self, mask: np.ndarray, linearised: Explained | None = None) -> np.ndarray:
        """The relative error of that pullback. See `Substeps.attempt` for `linearised`."""
        return self._substep(
            0.0, 1.0, self.finish.of_end, mask, linearised or Explained(), bool(linearised)
        )[1]

    def attempt(
        self, s0: float, s1: float, cotangent: State, mask: np.ndarray
    ) -> tuple[Pulled, float]:
        """Pull back from the fraction `s1` to `s0`. Returns the largest relative error too."""
        pulled, errors = self._substep(s0, s1, cotangent, mask, Explained())
        return pulled, float(errors[mask].max())

    def unless_negligible(self, cotangent: State) -> State:
        """Zeros in place of a cotangent that has died out, so that the substeps may grow again."""
        return self._only(sample_norms(cotangent, self._dims) >= self._floor, cotangent)

    @cached_property
    def state_sizes(self) -> np.ndarray:
        return to_host([sample_norms(self.finish.curve.z1, self._dims)])[0]

    def frozen_error(
        self, mask: np.ndarray, least_size: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's `Substeps.frozen_error`."""
        tape, stepper, point = self._tape, self._tape.problem.stepper, fresh_leaves(self._z)
        chosen, v = self._on_device(mask), self._whole_total()
        with torch.enable_grad():
            slope = self._unit_step(self._field, 0.0, 1.0, point, self._t, chosen)(0.0, point)
        v = self._only(chosen, v)
        pull = partial(tape.replayer.pull_to_inputs, slope, inputs=point)
        norms = frozen_norms(stepper, UNIT, pull, v, partial(sample_norms, batch_dims=self._dims))
        size, speed, growth, *sizes = to_host(norms).astype(float)
        # An estimate that has vanished shows no mode, so take the cotangent's own rate.
        rate = np.where(sizes[0] > 1e-6 * size, growth / sizes[0], speed / np.maximum(size, 1e-300))
        return _blend(sizes) / np.maximum(size, least_size), rate

    def _substep(
        self,
        s0: float,
        s1: float,
        cotangent: State,
        mask: np.ndarray,
        explained: Explained | None,
        is_linearised: bool = False,
    ) -> tuple[Pulled, Any]:
        """The pullback, whose last member is for the time, and with `explained` its errors."""
        tape, n, chosen = self._tape, self._n, self._on_device(mask)
        field = pinned(self._field, self._z) if is_linearised else self._field
        inputs = fresh_leaves([*self._state_at(s0, chosen), self._t])
        cotangent, reads = self._only(chosen, cotangent), self._reads_in(s0, s1, chosen)
        with torch.enable_grad():
            unit = self._unit_step(field, s0, s1, inputs[:-1], inputs[-1], chosen)
            unit.take(
                tape.problem.stepper.choose if explained else lambda *_: tape.log.choices.get(n)
            )
            errors = tape.problem.stepper.errors(unit, unit.step) if explained else []
            live = chosen & self._move.live
            curve = unit.curve(live, live if reads else None)
            results = [*curve.z1, *(x for read in reads for x in curve.at(read.theta))]
        total = self._total(cotangent, reads)
        of_errors = [self._pull_error(unit, error, total, inputs) for error in errors]
        del unit, errors, curve
        weights: Cotangents = [*cotangent, *(x for read in reads for x in read.cotangents)]
        pulled = Pulled(*tape.replayer.pull_apart(results, weights, inputs, n))
        if explained is None:
            return pulled, None
        of_members = pulled._replace(cotangent=pulled.cotangent[:-1])
        sizes = [self._scale.relative(x, list(total), of_members, explained) for x in of_errors]
        return pulled, _blend(sizes)

    def _pull_error(self, unit: UnitStep, error: State, total: State, inputs: State) -> Pulled:
        replayer, n = self._tape.replayer, self._n
        of_inputs, gradients = replayer.pull_apart(error, list(total), inputs, n, retain=True)
        pulled = Pulled(of_inputs[:-1], gradients)
        if self._damping is None:
            return pulled
        return lasting_error(
            replayer, self._damping, unit.step, unit.carry.slope, inputs, n, pulled
        )

    def _unit_step(
        self, field: VectorField, s0: float, s1: float, z: State, t: Tensor, chosen: Tensor
    ) -> UnitStep:
        tape, problem, move = self._tape, self._tape.problem, self._move
        tape.replayer.effects.restore(self.finish.effects if s0 else self._effects)
        start, end = problem.step_start(t), problem.schedule.with_grad(move.end, move.stop)
        t0, t1 = (torch.lerp(start, end, s) for s in (s0, s1))
        return UnitStep(problem, field, t0, t1, z, chosen & move.live, tape.log.rest)

    @torch.no_grad()
    def _state_at(self, s: float, chosen: Tensor) -> State:
        """A substep's input, from the original interpolant. Substeps may be too unstable for it."""
        if s == 0:
            return self._z
        if self._damping is None:
            return self.finish.curve.at_one(torch.full_like(self._t, s))
        # An interpolated state would excite the stiff modes.
        unit = self._unit_step(self._tape.replayer.values, 0.0, s, self._z, self._t, chosen)
        return unit.take(self._tape.problem.stepper.choose).step.z1

    @cached_property
    def _thetas(self) -> list[np.ndarray]:
        """On the host, with NaN for a reading that has no cotangent."""
        found = []
        for theta, cotangents in self.finish.reads:
            matters = sample_norms(cotangents, 1 + self._dims) != 0
            found.append(to_host(torch.where(matters, theta, torch.nan).unbind()).clip(0, 1))
        return found

    def _reads_in(self, s0: float, s1: float, chosen: Tensor) -> list[_Read]:
        """The readings after `s0`, up to and including `s1`, at fractions of that substep."""
        found = []
        for (theta, cotangents), on_host in zip(self.finish.reads, self._thetas, strict=True):
            is_inside = (on_host > (s0 or -1)) & (on_host <= s1)
            if len(rows := np.flatnonzero(is_inside.any(1))):
                span = slice(rows[0], rows[-1] + 1)
                counts = self._on_device(is_inside[span].T).movedim(-1, 0) & chosen
                fractions = torch.where(counts, (theta[span] - s0) / (s1 - s0), 0.0)
                found.append(_Read(fractions, self._only(counts, [x[span] for x in cotangents])))
        return found

    def _total(self, cotangent: State, reads: list[_Read]) -> State:
        """One cotangent to stand for that of the result and those of all readings."""
        # The shares differ, or the cotangents of a difference of two outputs would cancel.
        for theta, parts in reads:
            shares = [spread((0.5 + 0.5 * theta).to(x.dtype.to_real()), x) for x in parts]
            sums = [(share * x).sum(0) for share, x in zip(shares, parts, strict=True)]
            cotangent = filled(add(list(cotangent), list(sums)), self._z)
        return cotangent

    def _whole_total(self) -> State:
        """`_total` for all of a Runge-Kutta step. A plain turn need not be taken again for it."""
        if not self._tape.is_plain(self._n):
            return self._total(self.finish.of_end, self._reads_in(0.0, 1.0, self._move.moves))
        # `_total` takes (1 + θ)/2 of each reading's cotangent. The step's input gets all of that
        # cotangent, and the stages together get θ times it, since their weights add up to θ.
        of_input, of_curve = self._tape.pull_plain(self._n, self._t, self._cotangent)
        members = len(self._z)
        of_reads = [of_input[m : m + 1] + of_curve[members + m :: members] for m in range(members)]
        return [
            total.add(sum(x for x in parts if x is not None), alpha=0.5)
            for total, parts in zip(filled(of_curve[:members], self._z), of_reads, strict=True)
        ]

    def _on_device(self, array: np.ndarray) -> Tensor:
        return to_device(np.ascontiguousarray(array), self._t)

    @staticmethod
    def _only(mask: Tensor, members: State) -> State:
        return select(mask, members, [x.new_zeros(()) for x in members])


def _blend(sizes: list[np.ndarray]) -> np.ndarray:
    if len(sizes) == 1:
        return sizes[0]
    return np.array([blend(pair) for pair in np.stack(sizes, 1).tolist()])
