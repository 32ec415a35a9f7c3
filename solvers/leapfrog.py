"""The asynchronous leapfrog method (Zhuang et al., *MALI*, ICLR 2021)."""

from __future__ import annotations

from aca.solvers.algebra import State, combine
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Carry, Interval, Step, VectorField


class Leapfrog(RungeKutta):
    """The midpoint rule, with a carried velocity v as its first stage in place of f(t0, z0).

    Reflecting v in the midpoint slope makes the step its own inverse under h → -h.
    """

    carried_states = 1
    advice = (
        "The leapfrog methods become unstable in long solves, and soon where solutions decay. Try "
        "'dopri5' with checkpoints, or method='rodas5p' if the problem is stiff."
    )

    def next_carry(self, step: Step) -> Carry:
        velocity, slope = step.stages
        return Carry(state=[2 * k - v for k, v in zip(slope, velocity, strict=True)])

    def invert(
        self, field: VectorField, interval: Interval, z1: State, carried: State
    ) -> tuple[State, State]:
        backwards = interval._replace(h=-interval.h)
        midpoint = combine(z1, backwards.h, self._rows[1], [carried])
        stages = [carried, field(interval.time(0.5), midpoint)]
        z0 = combine(z1, backwards.h, self._solution, stages)
        return z0, self.next_carry(Step(backwards, z1, z0, stages)).state
