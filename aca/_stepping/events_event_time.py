"""The time of an event: narrowing a bracket to rounding, and differentiating the result."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from aca._errors import OptionError
from aca._stepping.dense_interpolant import Interpolant
from aca._stepping.events import Bracket, EventValues
from aca._torch.host import is_any
from aca._torch.transforms import inner_grad, transforms_active
from aca.solvers.algebra import resolution
from aca.solvers.algebra_samples import select

_PATIENT_ROUNDS = 12  # after these, every other round bisects, which bounds the work for any event


FLAT_EVENT = (
    "event does not change where it fires, so that time has no gradient. Write it as a continuous "
    "function that crosses zero, such as z - level in place of a comparison."
)


def narrow(
    bracket: Bracket, event: EventValues, interpolant: Interpolant, t0: Tensor, t1: Tensor
) -> Bracket:
    """Narrow each bracket in the step from `t0` to `t1`, by regula falsi with the Illinois rule."""
    eps = max(torch.finfo(x.dtype).eps for x in interpolant.z0)
    least = resolution(torch.lerp(t0, t1, bracket.outside)) / (abs(t1 - t0))
    _, inside, outside, at_inside, at_outside, *_ = bracket
    above, below = (bracket.margins(x).amin(-1).to(inside.dtype) for x in (at_inside, at_outside))
    # A component that starts at zero first moves away from it, so its secant is of no use.
    from_zero, start = ((bracket.slack > 0) & (bracket.side != 0)).any(-1), inside
    reach = torch.ones_like(inside)
    moved_inside = moved_outside = torch.zeros_like(bracket.is_found)
    for rounds in count():
        width, fine = outside - inside, torch.maximum(least / 2, eps / 2 * outside + eps**2)
        is_open = bracket.is_found & (width > 2 * fine)
        if not is_any(is_open):
            break
        share = (above / (above - below)).nan_to_num(0.5)
        bisects = rounds > _PATIENT_ROUNDS and rounds % 2 == 0
        share = torch.where((from_zero & (inside == start)) | bisects, 0.5, share)
        # Keep away from the ends. Rounding makes the function flat there, so go ever farther.
        margin = (fine * reach / width).clamp(max=0.5)
        kept = share.clamp(margin, 1 - margin)
        reach = torch.where(kept == share, reach, 4 * reach)
        theta = torch.where(is_open, inside + kept * width, inside)
        values = event(theta, interpolant.at_one(theta))
        size = bracket.margins(values).amin(-1).to(inside.dtype)
        is_inside, is_outside = is_open & (size > 0), is_open & ~(size > 0)
        above = torch.where(is_outside & moved_outside, above / 2, above)
        below = torch.where(is_inside & moved_inside, below / 2, below)
        inside, above, at_inside = select(
            is_inside, [theta, size, values], [inside, above, at_inside]
        )
        outside, below, at_outside = select(
            is_outside, [theta, size, values], [outside, below, at_outside]
        )
        moved_inside, moved_outside = is_inside, is_outside
    return bracket._replace(
        inside=inside, outside=outside, at_inside=at_inside, at_outside=at_outside
    )


def derivative(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor:
    """The derivative of each element of the result by the same element of `at`, without a graph."""
    if transforms_active():
        return inner_grad(lambda x: function(x).sum(), at.detach()).detach()
    with torch.enable_grad():
        at = at.detach().requires_grad_()
        total = function(at).sum()
    if not total.requires_grad:
        return torch.zeros_like(at)
    # The event's own tensors may hang on a graph that the caller has yet to use.
    return torch.autograd.grad(total, at, retain_graph=True, materialize_grads=True)[0]


def refuse_gradient(results: list[Tensor], reason: str) -> None:
    """Raise once these results are differentiated."""

    def refuse(gradient: Tensor | None) -> None:
        if gradient is not None:
            raise OptionError(reason)

    if transforms_active():  # forward mode runs no hook
        raise OptionError(reason)
    for result in results:
        if result.grad_fn is not None:
            result.register_hook(refuse)
