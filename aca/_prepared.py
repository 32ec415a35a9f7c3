"""`aca.prepare`: a solve that is checked and compiled once, and called many times."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from typing_extensions import Unpack

from aca._compile.native.settings import contents
from aca._errors import OptionError, SolveError
from aca._field.field import Call, Field
from aca._field.reach import Captured
from aca._field.trial import TrialEvaluator
from aca._options import Options, OptionsLike, Overrides, merge
from aca._problem.build import build_problem
from aca._problem.problem import Problem
from aca._solution import Solution
from aca._solve import run
from aca._torch.autograd import saved_tensor_hooks_suspended
from aca._torch.transforms import transforms_active, untraced

_TIMES = ("t0", "t1", "t_eval", "jump_t", "step_t")
_FORMAT = 1


class Prepared:
    """A function and its options, ready to be solved from any start. `aca.prepare` makes one.

    `prepared(z0, *args, **times)` returns an `aca.Solution`. `args` replaces the option of that
    name, and `times` may give a new `t0`, `t1`, `t_eval`, `jump_t` or `step_t`. It can be pickled
    if `func` can, and several threads may call it.

    Attributes:
        func: The function. Each call reads its parameters and captured tensors afresh.
        options: The `aca.Options` of each solve.

    Example:
        >>> import aca, torch
        >>> prepared = aca.prepare(lambda t, z: -z, torch.ones(2), compile=False)
        >>> prepared(torch.ones(2), t1=2).z
        tensor([0.1353, 0.1353])
    """

    def __init__(self, func: Callable[..., Any], options: Options) -> None:
        self.func, self.options = func, options
        self._latest: tuple[Problem, list[Any]] | None = None
        """The last native solve with the options' own times, and the options' `contents` then."""

    @untraced
    def __call__(self, z0: Any, *args: Any, **times: Any) -> Solution:
        for name in times.keys() - _TIMES:
            raise OptionError(f"A prepared solve takes new {', '.join(_TIMES)}, but not {name}.")
        if transforms_active() or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return run(self._new_problem(z0, args, times))
        now = contents(self.options)
        problem = self._problem(z0, args, times, now)
        try:
            return run(problem)
        finally:
            if problem.field.admitted is not None and not times:
                # Without its start and its arguments, which may hold the caller's graph.
                self._latest = (
                    replace(problem, z0=[], field=self._field_like(problem.field, ())),
                    now,
                )

    def _problem(
        self, z0: Any, args: tuple[Any, ...], times: dict[str, Any], now: list[Any]
    ) -> Any:
        """With what the last native solve has found, if this one's state is laid out alike."""
        if self._latest is None:
            return self._new_problem(z0, args, times)
        known, then = self._latest
        members = _like(z0, known.field) if known.field.call.func is self.func else None
        if members and known.options is self.options and then == now and not times:
            field = self._field_like(known.field, args or tuple(self.options.args))
            return replace(known, field=field, z0=members)
        problem = self._new_problem(z0, args, times)
        if members:
            problem.field.admitted, problem.field.traits = known.field.admitted, known.field.traits
        return problem

    def _field_like(self, earlier: Field, args: tuple[Any, ...]) -> Field:
        """A field for a new solve, which knows what an earlier one has found."""
        field = Field(Call(self.func, args), earlier.layout, int(self.options.neval_max))
        field.admitted, field.traits = earlier.admitted, earlier.traits
        return field

    def _new_problem(self, z0: Any, args: tuple[Any, ...], times: dict[str, Any]) -> Any:
        problem = build_problem(self.func, z0, merge(self.options, times))
        problem.field.call.args = args or problem.field.call.args
        return problem

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, "func": self.func, "options": self.options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _FORMAT:
            raise ValueError(f"This Prepared has format {state['format']}; it needs a newer aca.")
        self.func, self.options, self._latest = state["func"], state["options"], None


def _like(z0: Any, field: Field) -> list[Tensor] | None:
    """The members of z0, if it is laid out as the field's state was."""
    layout = field.layout
    members = layout.align(z0) or []
    kinds = [
        type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and (x.shape, x.dtype) for x in members
    ]
    is_alike = kinds == list(zip(layout.shapes, layout.dtypes, strict=True))
    return [x.contiguous() for x in members] if is_alike else None


@untraced
def prepare(
    func: Callable[..., Any], z0: Any, options: OptionsLike = None, **overrides: Unpack[Overrides]
) -> Prepared:
    """Check and compile a solve once, so that each call of it costs little more than its steps.

    This is for a small model that is solved many times, as by a sampler or an optimiser.

    Args:
        func: As for `aca.solve`.
        z0: An example of the start, with the shapes and the dtype of those to come. One solve is
            made from it, and its side effects are undone.
        options: As for `aca.solve`, except that `compile` is True by default.
        **overrides: Options that replace those in `options`.

    Returns:
        An `aca.Prepared`.

    Raises:
        OptionError: If an option is invalid, or `compile` names a back end that does not apply.

    Example:
        >>> import aca, torch
        >>> rate = torch.tensor(1.0)
        >>> prepared = aca.prepare(lambda t, z, k: -k * z, torch.ones(2), args=(rate,))
        >>> prepared(torch.ones(2), 2 * rate).z
        tensor([0.1353, 0.1353])
    """
    prepared = Prepared(func, merge(options, overrides, {"compile": True}))
    field = build_problem(func, z0, prepared.options).field
    if any(map(is_lazy, Captured(field.call).tensors.values())):
        return prepared  # a lazy module's first call makes its weights, and cannot be undone
    trial = TrialEvaluator(field)
    with (
        suppress(SolveError),
        saved_tensor_hooks_suspended(),  # an outer checkpoint will not find this solve again
        trial.generators_preserved(),
        trial.bindings_preserved(),
        trial.buffers_preserved(),
    ):
        prepared(z0)
    return prepared
