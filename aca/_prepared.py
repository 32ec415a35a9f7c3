"""`aca.prepare`: a solve that is checked and compiled once, and called many times."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from typing_extensions import Unpack

from aca._compile.native.settings import contents
from aca._errors import OptionError, SolveError
from aca._field.field import Call, Field
from aca._field.reach import Captured
from aca._field.state import Nest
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


class _NativeCall(NamedTuple):
    """What a natively solved call leaves for the next one, which then need not build a problem."""

    problem: Problem
    """Without its start and its arguments, which may hold the caller's graph."""
    contents: list[object]
    """The `contents` of the options at that call."""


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
        self.func = func
        self.options = options
        self._latest: _NativeCall | None = None
        """The last native solve that had the options' own times."""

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
                bare = replace(problem, z0=[], field=self._field_like(problem.field, args=()))
                self._latest = _NativeCall(bare, now)

    def _problem(
        self, z0: Nest, args: tuple[object, ...], times: dict[str, Any], now: list[object]
    ) -> Problem:
        """This call's problem. It takes all that still holds from the last native solve.

        `now` is the present `contents` of the options.
        """
        if self._latest is None:
            return self._new_problem(z0, args, times)
        known, then = self._latest
        members = None
        if known.field.call.func is self.func:
            members = _members_if_alike(z0, known.field)
        if not members:
            return self._new_problem(z0, args, times)
        if known.options is self.options and then == now and not times:
            field = self._field_like(known.field, args or tuple(self.options.args))
            return replace(known, field=field, z0=members)
        problem = self._new_problem(z0, args, times)
        problem.field.admitted = known.field.admitted
        return problem

    def _field_like(self, earlier: Field, args: tuple[object, ...]) -> Field:
        """A field for a new solve, which knows what an earlier one has found."""
        field = Field(Call(self.func, args), earlier.layout, int(self.options.neval_max))
        field.call.others = earlier.call.others
        field.admitted = earlier.admitted
        field.traits = earlier.traits
        return field

    def _new_problem(self, z0: Nest, args: tuple[object, ...], times: dict[str, Any]) -> Problem:
        problem = build_problem(self.func, z0, merge(self.options, times))
        problem.field.call.args = args or problem.field.call.args
        return problem

    def __getstate__(self) -> dict[str, object]:
        return {"format": _FORMAT, "func": self.func, "options": self.options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _FORMAT:
            raise ValueError(f"This Prepared has format {state['format']}; it needs a newer aca.")
        self.func = state["func"]
        self.options = state["options"]
        self._latest = None


def _members_if_alike(z0: Nest, field: Field) -> list[Tensor] | None:
    """The members of z0, if they are plain CPU tensors, laid out as the field's state was."""
    layout = field.layout
    members = layout.align(z0)
    if not members:
        return None
    for x, shape, dtype in zip(members, layout.shapes, layout.dtypes, strict=True):
        is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu
        if not (is_plain and x.shape == shape and x.dtype == dtype):
            return None
    return [x.contiguous() for x in members]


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
