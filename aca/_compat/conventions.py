"""Where torchdiffeq behaves differently from `solve`. Each class replaces one part of a solve."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from aca._adjoint.backward import Targets
from aca._errors import Interrupted, SolveError, StepLimitError
from aca._field.field import Field
from aca._field.recorder import Recording
from aca._field.state import Layout, Nest, broadcasts, flatten
from aca._field.trial import TrialEvaluator
from aca._problem.problem import ScalarProblem
from aca._problem.timelines import GivenTime, ScalarTimeline
from aca._solution import Solution
from aca._stepping.scalar import Attempt, Observer
from aca._torch.graphs import edge_of, leaves_of, nodes_behind
from aca.solvers.algebra import Number, State
from aca.solvers.transfer import upload

StepCallback = Callable[[Tensor, Nest, Tensor], object]

_NEAR_FLOATS = 8  # the batched loop finds an event's time to within this many


class LooseField(Field):
    """A field whose result need only reshape or broadcast to the state."""

    def split(self, result: Nest) -> list[Any] | None:
        layout = self.layout
        is_other_iterable = isinstance(result, Iterator) or getattr(result, "ndim", 0) > 0
        if is_other_iterable and not layout.is_tensor:
            result = tuple(result)
        parts = layout.align(result)
        if parts is None:
            return None
        return [_fitted(x, shape, layout) for x, shape in zip(parts, layout.shapes, strict=True)]


def _fitted(part: object, shape: torch.Size, layout: Layout) -> object:
    """One member of a result, in this shape if it can be. `Field` refuses it otherwise."""
    if isinstance(part, int | float):
        return torch.full(shape, part, dtype=layout.time_dtype, device=layout.device)
    if not isinstance(part, Tensor) or part.shape == shape:
        return part
    if part.numel() == shape.numel() and not layout.is_tensor:
        return part.reshape(shape)
    while part.dim() > len(shape) and len(part) == 1:
        part = part[0]
    return part.expand(shape) if broadcasts(part.shape, shape) else part


class GridOutputs(ScalarTimeline):
    """With linear interpolation, an output that falls on a step time is that step's result.

    The interpolant has a corner there, so `with_slopes` gives such an output's time its gradient.
    """

    def coincides(self, output: GivenTime, t: float) -> bool:
        return output.value == t

    def with_slopes(self, field: Field, solution: Solution) -> Solution:
        """Add (output time - step time)·slope to such outputs: zero, but with a gradient."""
        step_times = set(solution.stats.step_times)
        moving = {}
        for row, output in enumerate(self.outputs or []):
            if output.value in step_times and not super().coincides(output, output.value):
                moving[row] = output
        if not moving:
            return solution
        trial = TrialEvaluator(field)
        members = flatten(solution.z)
        changes = []
        for row, output in moving.items():
            with trial.generators_preserved(), torch.no_grad():
                slope = trial.evaluate(output.value, [x[row] for x in members])
            time: Number = self.given_with_grad([output])[0]
            lag = time - self.with_grad(output.value)
            changes.append([lag * x for x in slope])
        rows = upload(list(moving), torch.long, field.layout.device)
        changes_by_member = zip(*changes, strict=True)
        z = [
            member.index_add(0, rows, torch.stack(change).to(member.dtype))
            for member, change in zip(members, changes_by_member, strict=True)
        ]
        return replace(solution, z=field.layout.nest(z))


@dataclass
class Callbacks(Observer):
    """Calls `callback_step`, `callback_accept_step` and `callback_reject_step`."""

    layout: Layout
    time_dtype: torch.dtype
    before: StepCallback | None
    accept: StepCallback | None
    reject: StepCallback | None
    _skips_next: bool = False

    def before_solve(self, problem: ScalarProblem) -> None:
        # With fixed steps, the first call must come before the first evaluation.
        if problem.tolerance is None:
            start = problem.timeline.start
            self.before_attempt(start, next(problem.timeline.fixed_steps()) - start, problem.z0)
            self._skips_next = True

    def before_attempt(self, t: float, h: float, z: State) -> None:
        if not self._skips_next:
            self._call(self.before, t, h, z)
        self._skips_next = False

    def after_attempt(self, attempt: Attempt) -> None:
        callback = self.accept if attempt.is_accepted else self.reject
        self._call(callback, attempt.t0, attempt.t1 - attempt.t0, attempt.step.z0)

    def _call(self, callback: StepCallback | None, t: float, h: float, z: State) -> None:
        if callback is not None:
            t0 = upload(t, self.time_dtype, self.layout.device)
            dt = upload(abs(h), self.time_dtype, self.layout.device)
            callback(t0, self.layout.present_copy(z), dt)


class AttemptLimit(Observer):
    """Enforces `max_num_steps`, which counts the attempts between one output time and the next."""

    def __init__(self, most: float, times: list[float]) -> None:
        self._most = most
        self._sign = math.copysign(1, times[-1] - times[0])
        self._inner_times = [self._sign * t for t in times[1:-1]]
        self._attempts: Counter[int] = Counter()

    def before_attempt(self, t: float, h: float, z: State) -> None:
        gap = bisect.bisect(self._inner_times, self._sign * t)
        self._attempts[gap] += 1
        if self._attempts[gap] > self._most:
            advice = "Raise it, or loosen rtol and atol."
            raise Interrupted(StepLimitError, f"max_num_steps={self._most:g} was exceeded", advice)


class AdjointParams(Targets):
    """Only the listed tensors get gradients, and each of them gets one."""

    def __init__(self, listed: tuple[Tensor, ...]) -> None:
        self.required = listed

    def select(self, recording: Recording) -> list[Tensor | None]:
        ids = set(map(id, self.required))
        nodes = {edge_of(tensor)[0] for tensor in self.required} - {None}
        if recording.shares_graphs:
            # A listed non-leaf may be out of reach. Then the leaves behind it get the gradients.
            reached = set(map(id, recording.tensors))
            ids.update(map(id, leaves_of(x for x in self.required if id(x) not in reached)))

        def leads_to_listed(tensor: Tensor) -> bool:
            if id(tensor) in ids or not nodes.isdisjoint(nodes_behind([tensor.grad_fn])):
                return True
            return not ids.isdisjoint(map(id, leaves_of([tensor])))

        of_field = [x if leads_to_listed(x) else None for x in recording.field_tensors]
        return of_field + recording.tensors[len(of_field) :]  # learned times need no listing


def onto_zero(
    event_fn: Callable[..., Tensor], layout: Layout, t: Tensor, z: Nest, end: Tensor
) -> Tensor:
    """Move each event time on to a float at which the function is exactly zero, if one is near.

    The batched loop stops just before the zero, and a loop `while t < 10` would never end.
    `end` is infinite, and gives the direction.
    """
    with torch.no_grad():
        best = t.detach()
        is_found = t.isnan()  # a sample without an event needs no search
        members = [x.detach() for x in flatten(z)]
        time = best.to(layout.time_dtype)
        ahead = end.to(time).expand_as(time)
        for _ in range(_NEAR_FLOATS):
            values = event_fn(time.clone(), layout.present_copy(members))
            is_zero = torch.as_tensor(values == 0, device=t.device).reshape(*time.shape, -1).any(-1)
            best = torch.where(is_zero & ~is_found, time.to(best), best)
            time = torch.nextafter(time, ahead)
            is_found = is_found | is_zero
    return best + (t - t.detach())


def joined(y: Nest) -> Nest:
    """The members, each with a zero derivative by the others, as if they were parts of one tensor.

    A loss that reads only one of them then gives all inputs a gradient, be it zeros.
    """
    members = flatten(y)
    if len(members) == 1:
        return y
    tracked = [x for x in members if x.requires_grad]
    if not tracked:
        return y
    zero = torch.stack([x[:0].sum().real for x in tracked]).sum()
    return Layout(y).nest([x + zero for x in members])


@cache
def _asserting(kind: type[SolveError]) -> type[SolveError]:
    """A subclass of `kind` and of AssertionError, which can be pickled."""

    def reduce(error: SolveError) -> tuple[object, ...]:
        return as_assertion, (kind(str(error), error.t, error.h, error.stats),)

    return type(kind.__name__, (kind, AssertionError), {"__module__": "aca", "__reduce__": reduce})


def as_assertion(error: SolveError) -> SolveError:
    """The same error as an AssertionError too, which is what scripts for torchdiffeq catch."""
    if isinstance(error, AssertionError):
        return error
    kind: Any = type(error)
    return _asserting(kind)(str(error), error.t, error.h, error.stats)
