"""A lowered field and a method, as the C++ that the engine is compiled with.

Nothing of the user's enters it but numbers: sizes, slots and a tableau's coefficients.

In the generated functions, `v` holds the slots' values and `g` their cotangents. `p` holds the
parameters, `s` those that all samples share, and `q` the parameters' cotangents.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from aca._adjoint.refine import control as refinement
from aca._compile.cache import NotCompilable
from aca._compile.native.elements import PARAMETER, Instruction, Slots
from aca._compile.native.lowering import Lowered
from aca.solvers import control, rodas5p, rosenbrock, tolerance
from aca.solvers.runge_kutta import RungeKutta
from aca.solvers.stepper import Stepper

_MOST_LOOPS = 3000  # the compiler's time grows faster than their number
_DIFFERENTIABLE = {"Detach": (), "Less": (), "Equal": (), "Where": (1, 2), "Slope": (0,)}
"""The operands that get a cotangent, for the operations of which not all do."""

_SOURCE = """\
using Real = {real};
#define ACA_LANES {lanes}
constexpr int kLanes = ACA_LANES;
{constants}
#include "problem.hpp"
inline constexpr StepLimits kSubstepLimits{substep_limits};
#include "{stepper}.hpp"

template <class T>
[[gnu::noinline]] void evaluate_slots(ACA_UNUSED const Lanes* __restrict p,
                                      ACA_UNUSED const Real* s, T* __restrict v) {{
{values}
}}

template <class T>
[[gnu::noinline]] void pull_slots(ACA_UNUSED const Lanes* __restrict p, ACA_UNUSED const Real* s,
                                  ACA_UNUSED const T* __restrict v, ACA_UNUSED T* __restrict g,
                                  ACA_UNUSED T* __restrict q) {{
{pullbacks}
}}

template <int kCalls, class T>
[[gnu::noinline]] void pull_weights(ACA_UNUSED const T* const* v, ACA_UNUSED const T* const* g,
                                    ACA_UNUSED T* __restrict q) {{
{weights}
}}

#include "exports.hpp"

using T = Lanes;

void evaluate_reset(ACA_UNUSED const Lanes* __restrict p, ACA_UNUSED const Real* s,
                    ACA_UNUSED T* __restrict v) {{
{reset_values}
}}

void pull_reset(ACA_UNUSED const Lanes* __restrict p, ACA_UNUSED const Real* s,
                ACA_UNUSED const T* __restrict v, ACA_UNUSED T* __restrict g,
                ACA_UNUSED T* __restrict q) {{
{reset_pullbacks}
}}
"""


class Function(NamedTuple):
    """A function to generate."""

    lowered: Lowered
    is_wanted: np.ndarray
    """For each parameter, whether it needs a gradient."""


def source(
    function: Function,
    reset: Function | None,
    members: list[int],
    stepper: Stepper,
    real: str,
    lanes: int,
) -> str:
    """The text to compile.

    Args:
        function: The field.
        reset: `on_jump`, if the solve calls it.
        members: For each member of the state, the number of elements in one sample.
        stepper: A Runge-Kutta method, or Rodas5P.
        real: "float" or "double".
        lanes: How many samples are computed at once.
    """
    field = function.lowered
    body = _body(function, sets_weights_apart=True)
    reset_body = _Body() if reset is None else _body(reset, sets_weights_apart=False)
    sizes: dict[str, ArrayLike] = {
        "states": sum(members),
        "member_sizes": members,
        "parameters": len(field.shared),
        "slots": field.slots,
        "slope": field.slope,
        "reset_parameters": 1 if reset is None else len(reset.lowered.shared),
        "reset_slots": 1 + sum(members) if reset is None else reset.lowered.slots,
        "reset_result": 1 if reset is None else reset.lowered.slope,
    }
    if isinstance(stepper, RungeKutta):
        header = "runge_kutta"
        method = _runge_kutta(stepper)
    else:
        header = "rosenbrock"
        method = _rodas5p()
    constants = sizes | _step_control(stepper) | method
    return _SOURCE.format(
        real=real,
        lanes=lanes,
        constants="\n".join(_constant(name, value) for name, value in constants.items()),
        substep_limits=_literal(astuple(refinement.SUBSTEP_LIMITS)),
        stepper=header,
        values=body.values,
        pullbacks=body.pullbacks,
        weights=body.weights,
        reset_values=reset_body.values,
        reset_pullbacks=reset_body.pullbacks,
    )


# The field, or a reset


class _Body(NamedTuple):
    """The statements of a function, or of one of its operations."""

    values: str = ""
    pullbacks: str = ""
    weights: str = ""
    """The part of the pullback that gives the gradients of the layers' weights, if it is apart."""


def _body(function: Function, sets_weights_apart: bool) -> _Body:
    field, is_wanted = function
    parts: list[_Body] = []
    # As in torch, no pullback runs behind a detached value, where 0 * inf could make NaN.
    pulled = set(map(id, _behind_slope(field, _differentiable)))
    for instruction in _behind_slope(field, lambda x: range(len(x.operands))):
        for part in _statements(instruction, is_wanted, sets_weights_apart):
            parts.append(part if id(instruction) in pulled else _Body(part.values))
    if len(parts) > _MOST_LOOPS:
        raise NotCompilable(f"it has more than {_MOST_LOOPS} separate operations")
    return _Body(
        values="\n".join(x.values for x in parts),
        pullbacks="\n".join(x.pullbacks for x in reversed(parts) if x.pullbacks),
        weights="\n".join(x.weights for x in parts if x.weights),
    )


def _behind_slope(
    field: Lowered, followed: Callable[[Instruction], Sequence[int]]
) -> list[Instruction]:
    """The instructions that the slope depends on, by way of each one's `followed` operands."""
    is_needed = np.zeros(field.slots, bool)
    is_needed[field.instructions[-1].results] = True
    needed = []
    for instruction in reversed(field.instructions):
        if is_needed[instruction.results].any():
            needed.append(instruction)
            for k in followed(instruction):
                slots = instruction.operands[k]
                is_needed[slots[slots < PARAMETER]] = True
    return needed[::-1]


def _differentiable(instruction: Instruction) -> Sequence[int]:
    """The operands that get a cotangent."""
    return _DIFFERENTIABLE.get(instruction.operation, range(len(instruction.operands)))


class _Loops(NamedTuple):
    """Elements whose slots are `first + i·outer + j·inner`, for the result and each operand."""

    first: Slots
    inner: Slots
    length: int
    outer: Slots | int = 0
    repeats: int = 1


def _loops(table: Slots) -> list[_Loops]:
    """`table` has a row of slots for each element. Runs of like rows become loops."""
    changes = np.diff(table, axis=0)
    # No loop may step from a slot to a parameter, or back.
    steps = [tuple(x) if max(map(abs, x)) < PARAMETER // 2 else None for x in changes.tolist()]
    loops: list[_Loops] = []
    i = 0
    while i < len(table):
        end = i + 1
        while end < len(table) and steps[end - 1] is not None and steps[end - 1] == steps[i]:
            end += 1
        inner = changes[i] if end > i + 1 else np.zeros_like(table[i])
        run = _Loops(first=table[i], inner=inner, length=end - i)
        joined = _joined(loops[-1], run) if loops else None
        if joined is not None:
            loops[-1] = joined
        else:
            loops.append(run)
        i = end
    return loops


def _joined(loops: _Loops, run: _Loops) -> _Loops | None:
    """`loops` with `run` as one more round of its outer loop, or None if it is not that."""
    outer = run.first - loops.first if loops.repeats == 1 else loops.outer
    is_alike = loops.length == run.length and (loops.inner == run.inner).all()
    is_next = (loops.first + loops.repeats * outer == run.first).all()
    fits = is_alike and is_next and np.abs(outer).max() < PARAMETER // 2
    return loops._replace(outer=outer, repeats=loops.repeats + 1) if fits else None


def _statements(
    instruction: Instruction, is_wanted: np.ndarray, sets_weights_apart: bool
) -> Iterator[_Body]:
    name, results, operands, sizes = instruction
    wanted = [
        k
        for k in _differentiable(instruction)
        if (operands[k] < PARAMETER).any() or is_wanted[operands[k] - PARAMETER].any()
    ]
    if sizes:
        name = f"{name}<{', '.join(map(str, sizes))}>"
        y = _element(int(results[0]))
        xs = [_element(int(x[0])) for x in operands]
        xs[1] = xs[1].replace("p", "s")  # all samples share it
        weights = ""
        if sets_weights_apart and 1 in wanted and operands[0][0] < PARAMETER <= operands[1][0]:
            wanted.remove(1)
            arguments = f"&{_of(xs[1])}, v, {operands[0][0]}, g, {results[0]}"
            weights = f"{name}::pull_weights<kCalls>({arguments});"
        pulls = (f"{name}::pull_{k}(&{_of(xs[k])}, &{xs[1 - k]}, &{_of(y)});" for k in wanted)
        yield _Body(f"{name}::value(&{xs[0]}, &{xs[1]}, &{y});", " ".join(pulls), weights)
        return
    for first, inner, length, outer, count in _loops(np.stack([results, *operands], 1)):
        head = f"for (int i = 0; i < {count}; ++i) for (int j = 0; j < {length}; ++j)"
        strides = zip(first, np.broadcast_to(outer, first.shape), inner, strict=True)
        y, *xs = (_element(int(x), f" + {i} * i + {j} * j") for x, i, j in strides)
        given = ", ".join(f"T({x})" for x in xs)
        pulls = (f"{_of(xs[k])} += {name}::pull_{k}({given}, {y}, {_of(y)});" for k in wanted)
        yield _Body(f"{head} {y} = apply<{name}>({given});", f"{head} {{ {' '.join(pulls)} }}")


def _element(slot: int, offset: str = "") -> str:
    return f"v[{slot}{offset}]" if slot < PARAMETER else f"p[{slot - PARAMETER}{offset}]"


def _of(element: str) -> str:
    """The cotangent of an element: "g[3]" for "v[3]"."""
    return {"v": "g", "p": "q", "s": "q"}[element[0]] + element[1:]


# The method's constants


def _step_control(stepper: Stepper) -> dict[str, ArrayLike]:
    """The constants of step control, the tolerance and refinement, under the same names."""
    order = stepper.error_order or 1
    weights = stepper.extension.weights
    constants: dict[str, ArrayLike] = {
        name.lower(): float(value)
        for module in (control, tolerance, refinement)
        for name, value in vars(module).items()
        if name.isupper() and not name.startswith("_") and isinstance(value, int | float)
    }
    return constants | {
        "error_order": order,
        "first_error": float(control.first_error(order)),
        "damps": int(stepper.damping is not None),
        "degree": len(weights),
        "terms": weights.shape[1],
        "dense": weights,
    }


def _runge_kutta(stepper: RungeKutta) -> dict[str, ArrayLike]:
    tableau = stepper.tableau
    rules = stepper.null_rules
    stages = len(tableau.c)
    return {
        "stages": stages,
        "solution_stages": stepper.stage_count,
        "error_stages": stepper.error_stage_count,
        "interpolant_stages": stepper.stages_held(interpolated=True),
        "has_end_stage": int(stepper.end_stage is not None),
        "end_stage": stepper.end_stage or 0,
        "a": _padded(tableau.a, stages),
        "b": _padded([tableau.b], stages)[0],
        "c": _padded([tableau.c], stages)[0],
        "error": _padded([tableau.b_error or ()], stages)[0],
        "has_coarse_error": int(bool(tableau.b_error_coarse)),
        "coarse_error": _padded([tableau.b_error_coarse or ()], stages)[0],
        "term_stages": stepper.extension.stages,
        "rules": len(rules.weights) if rules else 1,
        "rule_weights": rules.weights if rules else np.ones((1, stages)),
        "rule_powers": np.append(0.0, rules.powers if rules else ()),
        "rule_scales": np.append(0.0, rules.scales if rules else ()),
        "largest_rule_sum": float(rules.largest) if rules else 1.0,
    }


def _rodas5p() -> dict[str, ArrayLike]:
    stages = len(rodas5p.TIMES)
    middle = dict(rosenbrock.MIDDLE)
    middle_rate = dict(rosenbrock.MIDDLE_RATE)
    return {
        "stages": stages,
        "gamma": rodas5p.GAMMA,
        "a": _padded(rodas5p.A, stages),
        "c": _padded(rodas5p.C, stages),
        "d": _padded([rodas5p.D], stages)[0],
        "times": _padded([rodas5p.TIMES], stages)[0],
        "term_rows": rosenbrock.DENSE_ROWS,
        "middle": [middle.get(i, 0.0) for i in range(stages)],
        "middle_rate": [middle_rate.get(i, 0.0) for i in range(stages)],
        "parallel": rosenbrock.PARALLEL,
        "step_roundings": rosenbrock.ROUNDINGS,
    }


def _padded(rows: Sequence[Sequence[float]], width: int) -> np.ndarray:
    return np.array([[*row, *[0.0] * (width - len(row))] for row in rows], float)


def _constant(name: str, value: ArrayLike) -> str:
    """The C++ definition of a number or a table. "end_stage" becomes `kEndStage`."""
    array = np.asarray(value)
    kind = "int" if array.dtype.kind == "i" else "double"
    shape = "".join(f"[{n}]" for n in array.shape)
    name = "k" + name.title().replace("_", "")
    return f"inline constexpr {kind} {name}{shape} = {_literal(array.tolist())};"


def _literal(value: object) -> str:
    if isinstance(value, list | tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    return "kInfinity" if value == np.inf else repr(value)
