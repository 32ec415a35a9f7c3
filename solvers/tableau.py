"""Butcher tableaux as validated data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from aca.solvers.order import COEFFICIENT_ROUNDING, Array, continuous_extension, order_of


@dataclass(frozen=True)
class ButcherTableau:
    """An explicit Runge-Kutta method with s stages, for use as the `method` option.

    Args:
        a: One row per stage. Row i holds its i weights below the diagonal (so the first row is
            empty), or is padded with zeros to length s.
        b: The s weights of the solution.
        c: The s stage times as fractions of the step, each in [0, 1]. Default: the row sums of `a`.
        b_error: The weights of the error estimate: `b` minus those of the embedded method. With
            them the method is adaptive, without them it takes fixed steps.
        b_error_coarse: A second estimate of lower order that tempers the first, as in DOP853.
        b_dense: The interpolant z(θ) = z + h·Σ b_i(θ)·k_i; row p holds the s coefficients of
            θ^(p+1). Default: the most accurate one that the order conditions allow.

    Raises:
        ValueError: If the coefficients do not describe a consistent explicit method.

    Example:
        >>> import aca, torch
        >>> ralston = aca.ButcherTableau(a=[[], [2 / 3]], b=[1 / 4, 3 / 4])
        >>> ralston.order
        2
        >>> aca.solve(lambda t, z: z, torch.ones(()), method=ralston, h=1).z
        tensor(2.5000)
    """

    a: Sequence[Sequence[float]]
    b: Sequence[float]
    c: Sequence[float] = ()
    b_error: Sequence[float] | None = field(default=None, kw_only=True)
    b_error_coarse: Sequence[float] | None = field(default=None, kw_only=True)
    b_dense: Sequence[Sequence[float]] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        # Every sequence becomes a tuple of floats, so that the tableau can be hashed.
        a = tuple(_below_diagonal(i, row) for i, row in enumerate(self.a))
        times = self.c if len(self.c) else [_snap_to_one(math.fsum(row)) for row in a]
        rows = {
            "b": self.b,
            "c": times,
            "b_error": self.b_error,
            "b_error_coarse": self.b_error_coarse,
        }
        values: dict[str, object] = {"a": a}
        for name, row in rows.items():
            if row is not None:
                values[name] = _numbers(name, row, len(a))
        if self.b_dense is not None:
            values["b_dense"] = tuple(_numbers("b_dense", row, len(a)) for row in self.b_dense)
        for name, value in values.items():
            object.__setattr__(self, name, value)
        self._check_consistency()

    def _check_consistency(self) -> None:
        _require(_sums_to(self.b, 1), f"b must sum to 1, not {sum(self.b)}")
        for i, (row, time) in enumerate(zip(self.a, self.c, strict=True)):
            _require(_sums_to(row, time), f"row {i} of a sums to {sum(row)}, but c[{i}] is {time}")
            _require(0 <= time <= 1, f"c[{i}] is {time}; a stage must lie within its step")
        for name in ("b_error", "b_error_coarse"):
            if (weights := getattr(self, name)) is not None:
                rule = f"{name} is b minus the embedded weights: it must sum to 0, and not be 0"
                _require(any(weights) and _sums_to(weights, 0), rule)
        _require(not self.b_error_coarse or bool(self.b_error), "b_error_coarse needs b_error")
        if self.b_dense is not None:
            at_end = np.sum(self.b_dense, axis=0)
            ends_at_b = np.allclose(at_end, self.b, rtol=0, atol=COEFFICIENT_ROUNDING)
            _require(ends_at_b, "the rows of b_dense must sum to b")

    @cached_property
    def order(self) -> int:
        """The order of the solution, from the order conditions."""
        return order_of(stage_matrix(self), np.array(self.b))

    def __getstate__(self) -> dict[str, object]:
        return {"format": 1, **{name: getattr(self, name) for name in self.__dataclass_fields__}}

    def __setstate__(self, state: dict[str, object]) -> None:
        _require(state["format"] == 1, f"saved format {state['format']} needs a newer aca")
        vars(self).update({name: value for name, value in state.items() if name != "format"})


def stage_matrix(tableau: ButcherTableau) -> Array:
    """`a` as a square matrix."""
    size = len(tableau.b)
    return np.array([list(row) + [0.0] * (size - len(row)) for row in tableau.a])


def error_order(tableau: ButcherTableau) -> int:
    """The power of h by which the error estimate shrinks."""
    a = stage_matrix(tableau)
    b = np.array(tableau.b)
    fine = min(order_of(a, b - np.array(tableau.b_error)), tableau.order) + 1
    if tableau.b_error_coarse is None:
        return fine
    coarse = order_of(a, b - np.array(tableau.b_error_coarse)) + 1
    return 2 * fine - coarse  # `tolerance.blend` gives about fine² / coarse


def solution_stages(tableau: ButcherTableau) -> int:
    """How many stages the solution itself needs."""
    return int(np.flatnonzero(tableau.b)[-1]) + 1


def has_end_stage(tableau: ButcherTableau) -> bool:
    """Whether the stage after those of the solution is f(t1, z1), the next step's first."""
    end = solution_stages(tableau)
    if end == len(tableau.b):
        return False
    return np.allclose(tableau.a[end], tableau.b[:end], rtol=0, atol=1e-15)


def with_interpolant(tableau: ButcherTableau) -> ButcherTableau:
    """Give the tableau an interpolant if it has none, at no evaluation's cost where possible."""
    if tableau.b_dense is not None:
        return tableau
    # An interpolant errs once, not once per step, so one order less keeps up with the method.
    for candidate in (tableau, _with_end_stage(tableau)):
        a = stage_matrix(candidate)
        weights = continuous_extension(a, np.array(candidate.b), tableau.order)
        if len(weights) >= tableau.order - 1:
            break
    return replace(candidate, b_dense=weights.tolist())


def with_linear_interpolant(tableau: ButcherTableau) -> ButcherTableau:
    return replace(tableau, b_dense=[tableau.b])


def with_hermite_interpolant(tableau: ButcherTableau) -> ButcherTableau:
    """The cubic through both ends of the step and the slopes there."""
    tableau = _with_end_stage(tableau)
    b = np.array(tableau.b)
    unit = np.eye(len(tableau.b))
    end_stage = solution_stages(tableau) if has_end_stage(tableau) else -1
    start = unit[0]
    end = unit[end_stage]
    rows = np.array([start, 3 * b - 2 * start - end, start + end - 2 * b])
    return replace(tableau, b_dense=rows.tolist())


def _with_end_stage(tableau: ButcherTableau) -> ButcherTableau:
    """The same method, with f(t1, z1) among its stages."""
    if has_end_stage(tableau):
        return tableau
    return ButcherTableau(
        a=[*tableau.a, tableau.b],
        b=[*tableau.b, 0],
        c=[*tableau.c, 1],
        b_error=[*tableau.b_error, 0] if tableau.b_error else None,
        b_error_coarse=[*tableau.b_error_coarse, 0] if tableau.b_error_coarse else None,
    )


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"Bad ButcherTableau: {rule}.")


def _sums_to(weights: Sequence[float], total: float) -> bool:
    return abs(math.fsum(weights) - total) <= COEFFICIENT_ROUNDING


def _snap_to_one(time: float) -> float:
    return 1.0 if abs(time - 1) <= COEFFICIENT_ROUNDING else time


def _numbers(name: str, values: Iterable[float], length: int) -> tuple[float, ...]:
    numbers = tuple(map(float, values))
    _require(len(numbers) == length, f"{name} has {len(numbers)} entries; expected {length}")
    _require(all(map(math.isfinite, numbers)), f"{name} holds a number that is not finite")
    return numbers


def _below_diagonal(index: int, row: Sequence[float]) -> tuple[float, ...]:
    rule = f"row {index} of a has a weight on or above the diagonal; only explicit methods work"
    _require(not any(row[index:]), rule)
    return _numbers(f"row {index} of a", row[:index], index)
