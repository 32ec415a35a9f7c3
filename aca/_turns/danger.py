"""The signs of `_forward.danger`, for each sample."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from aca._forward import danger
from aca._turns.move import any_set
from aca._turns.step import UnitStep
from aca.solvers.samples import sample_norms
from aca.solvers.stepper import Stepper


def looks_stiff(stepper: Stepper, unit: UnitStep) -> Tensor | None:
    """Compare h·ρ from two nearby slopes with the stability bound, if the step has such slopes."""
    if stepper.response is None:
        return None
    following, last = stepper.next_carry(unit.step), stepper.last_stage(unit.step)
    if following is None or last is None:
        return None
    change = [a - b for a, b in zip(following.slope, last[0], strict=True)]
    rate = sample_norms(change, unit.h.dim()) / sample_norms(last[1], unit.h.dim())
    return rate > danger.STIFF * stepper.response.stability_bound


class SampleDangerWatch:
    """Looks for a sample at rest, and for one whose steps are at the limit of stability."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._span = self._longest_rest = self._stiff_tests = np.zeros(1)

    def note(
        self, h: np.ndarray, error: np.ndarray, motion: np.ndarray, is_stiff: np.ndarray
    ) -> None:
        """`h` is 0 for the samples that did not move."""
        if self._span.shape != h.shape:
            self._span = self._longest_rest = self._stiff_tests = np.zeros_like(h)
        self._span = self._span + h
        if any_set(is_at_rest := (error < danger.BLIND_ERROR) & (motion < danger.AT_REST)):
            self._longest_rest = np.maximum(self._longest_rest, h * is_at_rest)
        if any_set(is_stiff):
            self._stiff_tests = self._stiff_tests + is_stiff * (h > 0)

    def warn_if_seen(self, why_unrefined: str, advice: str) -> None:
        is_at_rest = bool((self._longest_rest > danger.LONG_STEP * self._span).any())
        stiff_tests = self._stiff_tests.max(initial=0)
        danger.warn_of(is_at_rest, stiff_tests, self._stepper, why_unrefined, advice)
