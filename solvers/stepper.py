"""What a method must offer to be run, replayed and differentiated.

A new method is a new file with a `Stepper` in it, and an entry in `methods.STEPPERS`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from aca.solvers.algebra import Scalar, State, cast_like, spread
from aca.solvers.null_rules import NullRules
from aca.solvers.order import Array
from aca.solvers.tolerance import Tolerance

Invoke = Callable[[Tensor, State], State]
"""The user's function on flat states, as plain differentiable code."""

Transform = Callable[[Invoke, Tensor, State], list[Tensor]]
"""Computes tensors from the user's function at (t, z), such as its value and its Jacobian."""

Choices = Any
"""Decisions of a step that its replay must be told, such as a number of stages; or None.

Each method has its own type for them, and only that method looks inside. They hold no tensor.
"""

GivenTolerances = Sequence[Any]
"""The user's `rtol` and `atol` for `odeint`. Each is one value, or a list with one per member."""


class VectorField(Protocol):
    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """The slope f(t, z), or `transform(f, t, z)`. Either counts as one evaluation.

        The result has a graph only if the solve needs one at this point. So a stepper that wants
        derivatives of f takes them inside a transform, with `create_graph` set to the grad mode in
        which the transform is called.

        In `Stepper.step`, each result of a transform must be proportional to f, as its Jacobian is,
        and start with any batch axis. The batched loop multiplies them by each sample's step size.
        """


class Interval(NamedTuple):
    """The time that one step spans."""

    start: Scalar
    h: Scalar
    first: Scalar
    """The time that the field sees at the start: `start`, unless the field jumps there."""
    last: Scalar
    """The time that the field sees at the end."""

    def time(self, fraction: float) -> Scalar:
        """The time that the field sees at this fraction of the step."""
        if fraction == 1:
            return self.last
        if fraction == 0:
            return self.first
        return self.start + fraction * self.h


class Carry(NamedTuple):
    """What a step needs besides z. All attempts from the same point share it."""

    slope: State = []  # noqa: RUF012 - never written
    """f(t, z). It is not stored, because `Stepper.start` gives it again."""
    state: State = []  # noqa: RUF012
    """Values that z does not determine, such as a velocity. They are stored and differentiated.

    Those that `Stepper.start` returns are not stored, since a replay calls it again.
    """
    linearization: Any = None
    """The field's Jacobian, if `start` forms it. Each method has its own type for it."""


@dataclass(slots=True)
class Step:
    """One attempt to step from `z0` to `z1`."""

    interval: Interval
    z0: State
    z1: State
    stages: list[State]
    """The slopes evaluated so far. Those that only an error or an output needs come on demand."""
    choices: Choices = None
    has_failed: Tensor | None = field(default=None, kw_only=True)
    """For each sample, whether the step's equations were left unsolved. None if it has none."""


class ContinuousExtension(NamedTuple):
    """The solution inside a step: z(θ) = z0 + h·Σ b_i(θ)·k_i."""

    stages: list[int]
    """Which stages the k_i are, as indices for `Stepper.stage`."""
    weights: Array
    """Row p holds the coefficients of θ^(p+1) in each b_i."""
    ends_with_slope: bool = False
    """Whether the last k_i is f(t1, z1), and the next step's stage 0 is the same value."""


class Jacobian(NamedTuple):
    """What a solve gives to a method that needs the field's Jacobian."""

    linearize: Transform
    """Returns the members of the slope, J on the state as a vector, ∂f/∂t, and any mass."""
    batch_dims: int
    """1 if each sample is a system of its own."""
    is_any: Callable[[Tensor], bool]
    """Tells the host whether a mask has any element set."""
    is_vmapped: bool
    """Whether the solve runs under `vmap`."""


class Stepping(Protocol):
    """The part of a stepper that the loop drives. Compiling and taping each wrap this part."""

    def start(self, field: VectorField, t: Scalar, z: State) -> Carry:
        """The carry at a point where no earlier step has handed one on."""
        return Carry(field(t, z))

    def choose(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> Choices:
        """The `choices` that `step` would make, if making them takes evaluations of the field.

        A tape asks for them first, so that the step itself evaluates only what a replay will.
        """
        return None

    def step(
        self,
        field: VectorField,
        interval: Interval,
        z: State,
        carry: Carry,
        choices: Choices = None,
    ) -> Step:
        """Take a step. In a replay, `choices` are those that the step made the first time."""

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        """The step's error in units of the tolerance: at most 1 is good enough."""

    def next_carry(self, step: Step) -> Carry | None:
        """The next step's carry, or None if that step must call `start`.

        A slope that is handed on must be the first evaluation made after `step` returned.
        """
        return None


class Stepper(Stepping, Protocol):
    """A method. A step depends only on its arguments, so it can be taken again at any time.

    A replay calls `start` and `step` with the inputs and choices of the forward pass. They must
    then evaluate the field at the same points, in the same order.
    """

    error_order: int | None
    """The power of h by which the error estimate shrinks. None for a method with fixed steps."""
    extension: ContinuousExtension
    carried_states: int = 0
    """The size of `Carry.state`, in states."""
    has_many_stages: bool = False
    """Whether a step's graph is too large to hold, and must be differentiated stage by stage."""
    system_states: int = 0
    """The size, in states, of the dense linear system that a step solves with the Jacobian."""
    takes_mass: bool = False
    """Whether it solves M·z' = f."""
    advice: str = ""
    """A sentence for the error message of a solve that takes too many steps."""

    @property
    def null_rules(self) -> NullRules | None:
        """Weights that give the error of a step's pullback from its stages, at no evaluation."""
        return None

    @property
    def damping(self) -> Damping | None:
        """The stepper itself, if it is one that damps stiff modes."""
        return None

    def with_jacobian(self, jacobian: Jacobian) -> Stepper:
        """The stepper for one solve. This is called if it has `system_states`."""
        return self

    def like_torchdiffeq(
        self, interp: str, tolerances: GivenTolerances, take: Callable[[str, int], int]
    ) -> Stepper:
        """The fixed-step method as `odeint` sets it up.

        `interp` is "linear" or "cubic". `take(name, default)` reads one of the method's options.
        """
        return self

    def errors(self, field: VectorField, step: Step) -> list[State]:
        """The embedded error estimates, the finest first."""
        return []

    def error_size(self, field: VectorField, step: Step, tolerance: Tolerance) -> float:
        return tolerance.error_norm(self.errors(field, step), step.z0, step.z1)

    def stage(self, field: VectorField, step: Step, index: int) -> State:
        """One of the step's stages, evaluated now if it has not been yet."""
        return step.stages[index]

    def in_unit_time(self, field: VectorField, interval: Interval, z: State, carry: Carry) -> Any:
        """The carry's linearization for dz/ds = h·f, where h has an entry per sample."""
        jacobian = carry.linearization
        return jacobian * spread(cast_like(interval.h, jacobian), jacobian)

    def graph_key(self, carry: Carry) -> object:
        """A key that tells this method's compiled steps from others, given the first carry."""
        return self

    def stages_held(self, interpolated: bool, choices: Choices = None) -> int:
        """The most stages that a replayed step holds, for `memory_budget`.

        `interpolated` says whether outputs are read from inside the step.
        """

    def extra_states(self, size: int) -> int:
        """The memory that such a step holds besides, in states of `size` real numbers each."""
        return 0


class Damping(Protocol):
    """A stepper that takes any state to where the stiff modes have died out, within one step."""

    def damp(self, step: Step, cotangent: State) -> tuple[State, State]:
        """Pull back through a linearly implicit Euler step: the cotangents of z0 and of f(z0)."""

    def has_mass(self, step: Step) -> bool:
        """Whether the step solved M·z' = f, and so may have wiped out a cotangent altogether."""

    def survival(self, cotangent: State, once: State, twice: State) -> Tensor:
        """For each sample, the share of an oscillation that the true solution has after one step.

        `damp` wipes out a fast oscillation as it does a fast decay. The cotangent, damped once and
        twice, shows whether it is one. If it is not, the result is 0.
        """


@runtime_checkable
class Invertible(Protocol):
    """A stepper whose steps can be undone. Its carried state begins as the slope."""

    def invert(
        self, field: VectorField, interval: Interval, z1: State, carried: State
    ) -> tuple[State, State]:
        """The z and carried state from which a step over `interval` arrives at the given ones."""
