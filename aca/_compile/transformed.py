"""A compiled solve under `torch.func.grad`, `vjp` or `jacrev`.

Compiled code cannot read the tensors that those wrap. But a Function's `forward` is given them
unwrapped, so the solve runs in there, on leaves of plain autograd. Its backward pass then runs once
for each row of the Jacobian.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from aca._compile.batches import flattened, for_each_row, unflattened
from aca._errors import OptionError
from aca._field.field import Call
from aca._field.reach import Captured
from aca._field.replayer import filled, with_cotangents
from aca._field.side_effects import Bindings
from aca._field.state import flatten, is_inexact, refill
from aca._field.watchers import FunctionWatcher, TorchCall
from aca._options import TIME_OPTIONS, Options, changed
from aca._problem.problem import Problem
from aca._solution import Solution
from aca._torch.graphs import leads_beyond
from aca._torch.transforms import (
    derivative_levels,
    forward_mode_active,
    has_graph,
    transforms_active,
    vmap_active,
)
from aca.solvers.algebra import State

SolveCall = Callable[[Callable[..., Any], Any, Options], Solution]

_ONCE = (
    "compile cannot be combined with forward mode, vmap or second derivatives under torch.func. "
    "It serves grad, vjp and jacrev. Pass compile=False for the others."
)
_OUT_OF_REACH = (
    "Under torch.func, a compiled solve must reach each tensor that func differentiates. One is "
    "out of reach, deep in a large container or behind a method of its own. Pass it in args, "
    "or pass compile=False."
)


def solve_transformed(solve: SolveCall, problem: Problem) -> Solution:
    """`solve(func, z0, options)` is the solve as it runs outside any transform."""
    if derivative_levels() != 1 or vmap_active() or forward_mode_active():
        raise OptionError(_ONCE)
    if problem.options.dense_output:
        raise OptionError("compile and dense_output cannot be combined under torch.func.")
    inner = _InnerSolve(solve, problem)
    results = _Solve.apply(inner, *inner.given)
    return inner.with_results(list(results))


class _InnerSolve:
    def __init__(self, solve: SolveCall, problem: Problem) -> None:
        self._solve = solve
        self._problem = problem
        call = problem.field.call
        self._call = Call(call.func, call.args)
        self._call.others = {
            name: getattr(problem.options, name)
            for name in changed(problem.options, "event", "on_jump", "on_event", "readout")
        }
        self._captured = Captured(self._call)
        names = (*TIME_OPTIONS, "rtol", "atol", "mass")
        self._values = {name: getattr(problem.options, name) for name in names}
        found = [*problem.z0, *self._captured.tensors.values(), *flatten(self._values)]
        self.given = list({id(x): x for x in found if _must_be_passed(x)}.values())
        """The tensors that are wrapped, or that have a graph outside the transform."""
        self._needs_grad = list(map(has_graph, self.given))

    def run(self, unwrapped: State) -> State:
        """The tensors of the solution, without their graph."""
        pairs = zip(unwrapped, self._needs_grad, strict=True)
        self._leaves = [x.detach().requires_grad_(needs_grad) for x, needs_grad in pairs]
        swaps = dict(zip(map(id, self.given), self._leaves, strict=True))

        def swapped(nest: Any) -> Any:
            return refill(nest, [swaps.get(id(x), x) for x in flatten(nest)])

        problem = self._problem
        layout = problem.field.layout
        func = _Checked(self._call.func)
        others: dict[str, Any] = {name: _Checked(x) for name, x in self._call.others.items()}
        with torch.enable_grad(), Bindings(self._captured).swapped(swaps):
            options = replace(
                problem.options, **swapped(self._values), **others, args=self._call.args
            )
            z0 = layout.nest(layout.demote(swapped(problem.z0)))
            self._solution = self._solve(func, z0, options)
        self._refuse_kept_values(any(x.reused for x in [func, *others.values()]))
        self._results = list(filter(is_inexact, flatten(self._fields())))
        if leads_beyond(self._results, self._leaves):
            raise OptionError(_OUT_OF_REACH)
        return [x.detach() for x in self._results]

    def _refuse_kept_values(self, is_one_reused: bool) -> None:
        """A value that the field has kept leads to the leaves, which the transform cannot see."""
        now = Captured(self._call).tensors
        is_one_held = any(x.grad_fn for key, x in now.items() if key not in self._captured.tensors)
        if not (is_one_held or is_one_reused):
            return
        for slot in self._captured.changed_slots():
            slot.restore()
        raise OptionError(
            "func keeps a value that it has computed, which would lose its gradient in a compiled "
            "solve under torch.func. Compute it before the solve, or pass compile=False."
        )

    def with_results(self, results: State) -> Solution:
        fields = self._fields()
        new = iter(results)
        leaves = [next(new) if is_inexact(x) else x for x in flatten(fields)]
        return replace(self._solution, **refill(fields, leaves), _evaluate=None)

    def pull(self, flat: Tensor) -> Tensor:
        """From the results' cotangents to the gradients of the leaves, each flattened."""
        results, weights = with_cotangents(self._results, [*unflattened(flat, self._results)])
        wanted = [x for x in self._leaves if x.requires_grad]
        found = torch.autograd.grad(results, wanted, weights, retain_graph=True, allow_unused=True)
        return flattened(filled(list(found), wanted))

    def gradients(self, flat: Tensor) -> list[Tensor | None]:
        found = iter(unflattened(flat, [x for x in self._leaves if x.requires_grad]))
        return [next(found) if x.requires_grad else None for x in self._leaves]

    def _fields(self) -> dict[str, Any]:
        names = ("t", "z", "z1", "event_t", "event_times", "switch_times")
        return {name: getattr(self._solution, name) for name in names}


class _Checked:
    """A function of the user's. It raises at a wrapped tensor, which would count as a constant."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.__self__ = getattr(function, "__self__", function)  # by which a native solve knows it
        # The walk over a field does not enter these two, so it takes neither for the user's state.
        self._made_earlier: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self.reused: set[int] = set()
        """The ids of the differentiable values that one call has made, and a later one has read."""

    def __call__(self, *args: object) -> Any:
        made: State = []
        given = set(map(id, flatten(args)))

        def check(call: TorchCall) -> object:
            # The function may run transforms of its own.
            if not transforms_active() and any(map(_is_wrapped, call.operands)):
                raise OptionError(_OUT_OF_REACH)
            read = set(map(id, call.operands)) - given
            self.reused.update(x for x in read if x in self._made_earlier)
            result = call.run()
            fresh = [x for x in flatten(result) if not any(x is y for y in call.operands)]
            made.extend(x for x in fresh if isinstance(x, Tensor) and x.grad_fn)
            return result

        with FunctionWatcher(check):
            result = self.function(*args)
        self._made_earlier.update({id(x): x for x in made})
        return result


def _is_wrapped(x: object) -> bool:
    return isinstance(x, Tensor) and torch.func.debug_unwrap(x) is not x


def _must_be_passed(x: object) -> bool:
    return _is_wrapped(x) or (isinstance(x, Tensor) and x.requires_grad)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(inner: _InnerSolve, *unwrapped: Tensor) -> tuple[Tensor, ...]:
        return tuple(inner.run(list(unwrapped)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: object) -> None:
        ctx.inner, *given = inputs
        ctx.save_for_backward(*given)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        flat = _Pull.apply(ctx.inner, flattened(list(cotangents)), *ctx.saved_tensors)
        return None, *ctx.inner.gradients(flat)


class _Pull(torch.autograd.Function):
    """It is given the solve's inputs too, so that a second derivative by any of them raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(inner: _InnerSolve, flat: Tensor, *_: Tensor) -> Tensor:
        return for_each_row(inner.pull, flat)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise OptionError(_ONCE)
