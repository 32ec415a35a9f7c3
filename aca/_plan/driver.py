"""What `forward_pass` needs of a loop."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any, NamedTuple, Protocol, TypeVar

from aca._adjoint.backward import GiveUp, TapeAndPullback
from aca._adjoint.refine.substeps import Substeps
from aca._adjoint.stores import Store
from aca._adjoint.tape import StepLog, Tape, TapeInputs
from aca._compile.inductor.program import Program
from aca._field.recorder import Recorder
from aca._problem.problem import Problem
from aca._solution import Solution
from aca._stepping.dense import Readings
from aca.solvers.algebra import State
from aca.solvers.stepper import Carry, VectorField

P = TypeVar("P", bound=Problem, contravariant=True)


class Compiled(Protocol):
    """A solve's steps as compiled graphs."""

    @property
    def program(self) -> Program: ...

    def replay(self, log: Any) -> TapeAndPullback: ...


class LoopRecord(NamedTuple):
    """What a loop has left for the backward pass."""

    log: StepLog
    inputs: State
    """The first checkpoint's state, with its graph."""
    last_state: State
    tape: Callable[[Any, TapeInputs], Tape]
    """Opens the log for one backward pass."""
    substeps: Callable[..., Substeps]
    """Opens one step of that tape for refinement."""
    always_refined: Container[int] = ()
    give_up: GiveUp | None = None


class Outcome(NamedTuple):
    """What a loop has found."""

    results: State
    """The differentiable outputs, as a flat list."""
    assemble: Callable[[State, Readings | None], Solution]
    """Makes the solution from those results, once they have been joined to the graph."""
    recorded: LoopRecord | None = None


class Driver(Protocol[P]):
    """Runs one of the two loops, for one solve."""

    obstacle: str | None = None
    """Why this solve could not move to the batched loop."""

    def start(self, problem: P, field: VectorField) -> Carry:
        """Evaluate the field for the first time."""

    def compile(self, problem: P, carry: Carry, differentiates: bool, program: Program) -> Compiled:
        """The graphs of the steps. It raises `NotCompilable` if there are none."""

    def run(self, problem: P, carry: Carry, compiled: Any) -> Outcome:
        """Take the steps as plain PyTorch code."""

    def record(
        self, problem: P, carry: Carry, compiled: Any, recorder: Recorder, store: Store
    ) -> Outcome:
        """Take the steps with the recorder as the field, and write a tape."""
