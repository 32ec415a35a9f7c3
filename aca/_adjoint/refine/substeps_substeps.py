"""Parts of one recorded step, taken again as steps of their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

import torch

from aca._adjoint.refine.estimators_estimator import Estimator
from aca._adjoint.sweep_stagewise import stagewise_field
from aca._adjoint.tape import StepInput, Tape
from aca._field.replayer import Cotangents, Pulled, fresh_leaves
from aca.solvers.algebra_combine import Scalar, State
from aca.solvers.methods import named_stepper
from aca.solvers.stepper import Stepper, Stepping, Transform

Weighted = tuple[State, Cotangents]
"""Results with their graphs, and the cotangent of each."""


class Substeps(ABC):
    """A part of the step runs from the fraction s0 to s1, and may hold outputs."""

    def __init__(self, tape: Tape, step_input: StepInput, by_stages: bool) -> None:
        self._replayer, self._step_input, self._n = tape.replayer, step_input, step_input.n
        state, _, self._effects = step_input.checkpoint
        members = len(tape.replayer.field.layout.shapes)
        self.z, self._clock = ([x.detach() for x in z] for z in (state[:members], state[members:]))
        self.stepper = substep_method(tape.stepper)
        self._field = stagewise_field(tape.replayer, self._n) if by_stages else tape.replayer
        self._draws = self._effects.generators

    @abstractmethod
    def open(self, cotangent: Cotangents) -> tuple[State, Pulled]:
        """The cotangent of the last substep's result, and the pullback of all that bypasses it."""

    @abstractmethod
    def of_outputs(self, s0: float, s1: float) -> Cotangents:
        """One cotangent to stand for those of all outputs in the part, or an empty list.

        Their weights differ, or the cotangents of a difference of two outputs would cancel.
        """

    @abstractmethod
    def knows_outputs(self) -> bool:
        """False if dense output was read at unknown times, as inside another solve's field."""

    @abstractmethod
    def as_graph(self, fractions: Sequence[float], state: State) -> tuple[State, Weighted]:
        """The whole step from `state`, as substeps with one graph: its result and its outputs."""

    @abstractmethod
    def _take(
        self, stepper: Stepping, s0: float, s1: float, state: State, reads: bool
    ) -> tuple[State, Weighted]:
        """The part's result, and with `reads` its outputs."""

    @abstractmethod
    def _interpolate(self, s: float) -> State:
        """The recorded step's own value."""

    def pull(
        self, s0: float, s1: float, cotangent: State, estimator: Estimator, reads: bool
    ) -> Pulled:
        """Pull back through a part. This adds nothing to the totals."""
        inputs = fresh_leaves([*self._state_at(s0), *self._clock])
        with torch.enable_grad():
            z1, (results, weights) = self._take(estimator, s0, s1, inputs, reads)
        pull = partial(self._replayer.pull_without_adding, step=self._n)
        pulled = estimator.pull(pull, z1 + results, [*cotangent, *weights], inputs)
        self._draws = self._replayer.effects.generators.snapshot(field_ran=True)
        return pulled

    @torch.no_grad()
    def _state_at(self, s: float) -> State:
        """A substep's input. Where the cotangent has died out, substeps are too long to give it."""
        if s == 0:
            return self.z
        if self.stepper.damping is None:
            return self._interpolate(s)
        # An interpolated state would excite the stiff modes.
        return self._take(self.stepper, 0.0, s, [*self.z, *self._clock], False)[0]

    def _steady_field(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """The field, with the same random numbers in each stage. Noise would look like an error."""
        self._replayer.effects.generators.restore(self._draws)
        return (self._field if torch.is_grad_enabled() else self._replayer.values)(t, z, transform)


def substep_method(stepper: Stepper) -> Stepper:
    """A leapfrog step is refined by a method that has no parasitic mode."""
    return named_stepper("dopri5") if stepper.carried_states else stepper
