"""What `solve` returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.state import Layout, Nest, precise_dtype
from aca._options import Options, Time, Times
from aca._stats import Stats
from aca._torch.transforms import untraced


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `aca.solve`.

    Attributes:
        t: The output times that were reached, of shape (T,). Without `t_eval`, the time at which
            the solve ended, as a 0-d tensor. With `per_sample` the shapes are (T, B) and (B,), and
            all times are listed, with their NaN padding.
        z: The state at `t`, nested like `z0`. With `t_eval`, a member of shape S gives (T, *S).
            With `readout`, its results stand in place of the state.
        z1: The state at which the solve ended, nested like `z0`, with or without `t_eval` and
            `readout`. None only if an older aca has saved the solution, and it had `t_eval`.
        stats: The counts of steps, evaluations and stored bytes. `help(sol.stats)` lists them.
        event_t: The time of the event, as a differentiable 0-d tensor; None if none happened.
            With `on_event`, this is only the event that `max_events` lets end the solve. With
            `per_sample` it has shape (B,), and NaN for each sample that no event ended.
        event_times: The times of all events, differentiable: of shape (N,), or with `per_sample`
            (N, B), padded with NaN. None without `event`.
        reached: Which outputs the solve arrived at, as a bool tensor shaped like `t`. One that was
            not reached repeats the sample's last that was, or its `z0`, and passes no gradient.
        failed: With `per_sample`, which samples `on_failure="stop"` gave up on, as a bool tensor of
            shape (B,). Otherwise None.
        switch_times: The times at which `func` jumped, or the solution stopped sliding along a
            switch, shaped like `event_times`. None if `func` has no switch that the solve locates.

    Example:
        >>> import aca, torch
        >>> sol = aca.solve(lambda t, z: -z, torch.ones(()), rtol=1e-6, event=lambda t, z: z - 0.5)
        >>> sol.event_t, sol.z
        (tensor(0.6931), tensor(0.5000))
    """

    t: Tensor
    z: Nest
    stats: Stats
    event_t: Tensor | None = None
    _evaluate: Callable[[Time | Times], Nest] | None = field(default=None, repr=False)
    event_times: Tensor | None = None
    reached: Tensor = None  # type: ignore[assignment]
    failed: Tensor | None = None
    switch_times: Tensor | None = None
    z1: Nest = None

    def __post_init__(self) -> None:
        if self.reached is None and isinstance(self.t, Tensor):
            vars(self)["reached"] = torch.ones(self.t.shape, dtype=torch.bool, device=self.t.device)

    @untraced
    def evaluate(self, t: Time | Times) -> Nest:
        """Interpolate the state, differentiably, at times within the solve.

        This needs `dense_output=True`, except in the step where an event happened:
        `sol.evaluate(sol.event_t)` always works.

        Args:
            t: One time, or a sequence or 1-d tensor of T times in any order. A tensor that
                requires a gradient gets one. With `per_sample`, also a table of shape (T, B), in
                which NaN gives the sample's last state without a gradient. Each time of a 1-d
                tensor is for all samples, unless that tensor equals `event_t`.

        Returns:
            For one time, a state shaped like `z0`. For T times, a member of shape S gives (T, *S).

        Raises:
            OptionError: If a time is outside the solve, or `dense_output` was needed and not set.

        Example:
            >>> import aca, torch
            >>> sol = aca.solve(lambda t, z: -z, torch.ones(2), rtol=1e-6, dense_output=True)
            >>> sol.evaluate(0.5)
            tensor([0.6065, 0.6065])
            >>> sol.evaluate([0.9, 0.1, 0.5]).shape
            torch.Size([3, 2])
        """
        if self._evaluate is None:
            raise OptionError("Solution.evaluate needs a solve with dense_output=True.")
        return self._evaluate(t)


def evaluator_of(solution: Solution) -> Any:
    """The solution's `Evaluator`, or None. That class lies in `_stepping`, a higher layer."""
    return solution._evaluate


def reported_dtype(options: Options, layout: Layout) -> torch.dtype:
    """Times come back in the field's dtype, or in float64 if they were given so as tensors."""
    for t in (options.t0, options.t1, options.t_eval):
        if isinstance(t, Tensor) and t.dtype == torch.float64:
            return precise_dtype(layout.device)
    return layout.time_dtype
