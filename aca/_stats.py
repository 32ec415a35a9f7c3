"""What a solve cost."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Stats:
    """The counts of one solve. It holds no tensors, so it keeps no graph alive.

    Attributes:
        nfe_forward: The number of evaluations of `func` that the forward pass's steps took.
        nfe_probes: The other calls of `func` in the forward pass, which only looked at it: for
            inputs between the stages, for switches and jumps, or for a Jacobian's differences.
        nfe_backward: The number of evaluations in the latest backward pass; 0 before the first.
        accepted: The number of accepted steps.
        rejected: The number of attempted steps that were rejected.
        step_times: The times at which the accepted steps begin and end, valid as the `grid`
            option. After an event, the last is the end of the step in which it happened.
            With `on_jump` a time may repeat. With `per_sample`, these are the times of the sample
            that is furthest behind, and the counts are of batched steps, in which every running
            sample attempts a step; one is accepted if any sample's step is.
        checkpoint_bytes: The most bytes of step inputs that were stored at once.
        gradient: The gradient mode, as given or as `memory_budget` chose it.
        checkpoints: The limit on stored step inputs, as given or as `memory_budget` chose it.
            None means no limit.
        kept: The number of steps whose graph the forward pass kept, so that the backward pass need
            not recompute them: all under backpropagation, and those that fit `memory_budget`.
        refined: The number of steps that the latest backward pass refined, because they did not
            resolve the gradient.
        jacobians: The number of Jacobians that the forward pass formed.
        backend: What took the steps: "eager", "inductor" or "native". In a native solve with
            `per_sample`, the counts and times are those of the sample with the most attempts.
        why_not_native: With `compile=True`, why the solve did not run in native code. None if it
            did, or if that was not asked for.

    Example:
        >>> import aca, torch
        >>> stats = aca.solve(lambda t, z: -z, torch.ones(2), method="rk4", h=0.5).stats
        >>> stats.accepted, stats.nfe_forward, stats.step_times
        (2, 8, [0.0, 0.5, 1.0])
    """

    nfe_forward: int = 0
    nfe_backward: int = 0
    accepted: int = 0
    rejected: int = 0
    step_times: list[float] = field(default_factory=list, repr=False)
    checkpoint_bytes: int = 0
    gradient: str = "aca"
    checkpoints: int | None = None
    refined: int = 0
    jacobians: int = 0
    kept: int = 0
    backend: str = "eager"
    nfe_probes: int = 0
    why_not_native: str | None = None

    def __setstate__(self, state: dict[str, object]) -> None:
        # An older file lacks the counts that were added since.
        vars(self).update({**vars(Stats()), **state})
