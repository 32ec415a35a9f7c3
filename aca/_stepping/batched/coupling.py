"""The check that with `per_sample` no sample's slope depends on another sample.

The field is evaluated with all samples at their starts, with all somewhere else, and with some at
each. A sample's result must not depend on where the others are. Values show more than derivatives
would: a coupling that is detached, or whose derivative is zero at one point.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._field.trial import TrialEvaluator
from aca._problem.problem import BatchedProblem
from aca._stepping.batched.finish import reset_call
from aca._stepping.events import EventFunction
from aca._torch.messages import is_shape_error
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import State, is_autocast, sample_norms, select
from aca.solvers.stepper import Invoke

_ADVICE = "With per_sample, t has shape [B]: write t[:, None] to combine it with z of shape [B, D]."
_GOLDEN = 0.618  # of the way; the end itself may be a whole period from the start


@contextmanager
def hinting_at_shapes() -> Iterator[None]:
    """For the field's first call: explain the errors that a 0-d `t` would not have caused."""
    try:
        yield
    except (RuntimeError, OptionError) as error:
        if is_shape_error(error) and len(error.args) == 1:
            error.args = (f"{error}. {_ADVICE}".replace("..", "."),)
        raise


def require_independent(problem: BatchedProblem, state: State, event: EventFunction | None) -> None:
    """Raise if one of the user's functions couples the samples.

    `state` holds the members and the signed times that the samples have reached.
    """
    timeline = problem.timeline
    if not timeline.batch_dims or len(timeline.start) < 2 or transforms_active():
        return
    *z, t = (x.detach() for x in state)
    z0 = [x.detach() for x in problem.z0]
    start = [*z0, timeline.direction * timeline.start]
    later = [*z, timeline.direction * torch.lerp(timeline.start, t, _GOLDEN)]

    functions: dict[str, Invoke | None] = {"func": None}  # None stands for the field itself
    if event is not None:
        functions["event"] = lambda t, z: [event.invoke(t, z)]
    index = torch.zeros_like(t, dtype=torch.long)
    if problem.options.on_jump is not None:
        functions["on_jump"] = reset_call(problem, "on_jump", index)
    if problem.options.on_event is not None and event is not None:
        all_fired = t.new_ones(event.shape, dtype=torch.bool)
        functions["on_event"] = reset_call(problem, "on_event", all_fired)

    trial = TrialEvaluator(problem.field)
    coupled = None
    with torch.no_grad(), suppress(Exception):  # the function may refuse such a mix of inputs
        for name, function in functions.items():
            if _is_coupled(trial, function, start, later):
                coupled = name
                break
    if coupled is not None:
        raise OptionError(
            f"per_sample needs independent samples, but {coupled}'s result for one sample depends "
            "on the state or the time of another. Likely causes: BatchNorm in training mode, a "
            f"mean over the batch, or t broadcast along the wrong axis. {_ADVICE}"
        ) from None


def _is_coupled(trial: TrialEvaluator, invoke: Invoke | None, start: State, later: State) -> bool:
    """`start` and `later` are two inputs of the function, each with the true time last."""

    def evaluate(inputs: State) -> State:
        with trial.generators_preserved():
            return trial.evaluate(inputs[-1], inputs[:-1], invoke)

    at_start = evaluate(start)
    at_later = evaluate(later)
    # Unless the inputs are cast down, only a kernel that sums in no fixed order rounds differently.
    eps = max(torch.finfo(x.dtype).eps for x in at_start)
    rounding = 0.02 if is_autocast(start[0]) else eps**0.6

    def mix_differs(cut: Tensor) -> Tensor:
        found = evaluate(select(cut, later, start))
        expected = select(cut, at_later, at_start)
        return _differs(found, expected, rounding)

    misses = [mix_differs(cut) for cut in _cuts(start[-1])]
    if not torch.stack(misses).any():
        return False
    # Noise from a generator that is out of reach is not a coupling.
    return not _differs(evaluate(start), at_start, rounding)


def _cuts(t: Tensor) -> list[Tensor]:
    """Ways to split the samples in two. A coupling shows if it crosses one of them."""
    count = len(t)
    index = torch.arange(count, device=t.device)
    cuts = [index % 2 == 0, 2 * index < count, index % 4 < 2]
    return cuts[: count - 1]


def _differs(found: State, expected: State, rounding: float) -> Tensor:
    verdicts = []
    for a, b in zip(found, expected, strict=True):
        size = sample_norms([b], 1)
        least = torch.where(size.isfinite(), size, 0).mean()  # a slope near zero is mostly rounding
        verdicts.append(sample_norms([a - b], 1) > rounding * (size + 0.01 * least))
    return torch.stack(verdicts).any()
