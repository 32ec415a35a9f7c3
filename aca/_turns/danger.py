"""The signs of `_forward.danger`, for each sample."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from aca._forward import danger
from aca._turns.step import UnitStep
from aca.solvers.samples import sample_norms
from aca.solvers.stepper import Stepper


class SampleDangerWatch:
    """Looks for a sample at rest, and for one whose steps are at the limit of stability."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._turns = stepper, 0
        self._span = self._longest_rest = self._stiff_tests = np.zeros(1)

    @torch.no_grad()
    def test_stiffness(self, unit: UnitStep) -> Tensor | None:
        """Now and then, compare h·ρ from two nearby slopes with the stability bound."""
        self._turns += 1
        stepper, dims = self._stepper, unit.h.dim()
        if self._turns % danger.STIFFNESS_TEST_EVERY or stepper.response is None:
            return None
        following, last = stepper.next_carry(unit.step), stepper.last_stage(unit.step)
        if following is None or last is None:
            return None
        change = [a - b for a, b in zip(following.slope, last[0], strict=True)]
        rate = sample_norms(change, dims) / sample_norms(last[1], dims)
        return rate > danger.STIFF * stepper.response.stability_bound

    def note(
        self, h: np.ndarray, error: np.ndarray, motion: np.ndarray, is_stiff: np.ndarray
    ) -> None:
        """`h` is 0 for the samples that did not move."""
        if self._span.shape != h.shape:
            self._span = self._longest_rest = self._stiff_tests = np.zeros_like(h)
        is_at_rest = (error < danger.BLIND_ERROR) & (motion < danger.AT_REST)
        self._span = self._span + h
        self._longest_rest = np.maximum(self._longest_rest, h * is_at_rest)
        self._stiff_tests = self._stiff_tests + is_stiff * (h > 0)

    def warn_if_seen(self, why_unrefined: str, advice: str) -> None:
        is_at_rest = bool((self._longest_rest > danger.LONG_STEP * self._span).any())
        stiff_tests = self._stiff_tests.max(initial=0)
        danger.warn_of(is_at_rest, stiff_tests, self._stepper, why_unrefined, advice)
