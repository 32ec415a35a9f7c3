"""Whether a replayed step arrived where the forward pass did."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._errors import ReplayError
from aca._field.recorder_precision import Precision
from aca.solvers.algebra_combine import State


class Check:
    """Compares each replayed step's end with the recorded one, and raises if they are far apart.

    On the CPU a mismatch raises `ReplayError` at once. On an accelerator the outcomes stay on the
    device, and `finish` reads them with a single synchronisation.
    """

    def __init__(self, precision: Precision, step_times: Sequence[float]) -> None:
        self._precision = precision
        self._step_times = step_times
        self._failed_step: Tensor | None = None

    def compare(self, step: int, z0: State, replayed: State, recorded: State, slack: float) -> None:
        """Check one step. `slack` scales the allowance, for when `recorded` was recomputed too."""
        on_cpu = recorded[0].is_cpu
        if on_cpu and all(map(torch.equal, replayed, recorded)):
            return
        missed = self._misses(z0, replayed, recorded, slack)
        if not on_cpu:
            earlier = -1 if self._failed_step is None else self._failed_step
            self._failed_step = torch.where(missed, step, earlier)
        elif missed:
            raise self._error(step)

    def finish(self) -> None:
        verdict = self._failed_step
        if verdict is not None and not verdict.is_meta and (step := int(verdict)) >= 0:
            raise self._error(step)

    @torch.no_grad()
    def _misses(self, z0: State, replayed: State, recorded: State, slack: float) -> Tensor:
        # NaN compares false, so it passes and reaches the gradient, as GradScaler expects.
        length = vector_norm(_distances(recorded, z0))
        sizes = torch.stack([vector_norm(member) for member in recorded])
        allowed = self._precision.allowance * length + 2 * self._precision.eps * sizes
        return (_distances(replayed, recorded) > slack * allowed).any()

    def _error(self, step: int) -> ReplayError:
        t0, t1 = self._step_times[step : step + 2]
        return ReplayError(
            f"Step {step}, from t={t0:.6g} to {t1:.6g}, gave another result when the backward pass "
            "replayed it, so the gradient would be wrong. Likely causes: a tensor was changed "
            "after the forward pass (call backward() before optimizer.step()); func draws Python's "
            "or NumPy's random numbers (use torch's); or its result depends on a counter, or on "
            "state in a large container (pass that in args); or cuDNN draws an RNN's dropout masks "
            "(put nn.Dropout between single-layer RNNs, or set torch.backends.cudnn.enabled = "
            'False). gradient="backprop" replays nothing.'
        )


def _distances(a: State, b: State) -> Tensor:
    return torch.stack([vector_norm(x - y) for x, y in zip(a, b, strict=True)])
