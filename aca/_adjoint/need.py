"""Whether a solve needs the adjoint, or runs as plain PyTorch code."""

from __future__ import annotations

import torch
from torch import Tensor

from aca._adjoint.function import Targets
from aca._errors import OptionError, ReplayError
from aca._problem.problem import BaseProblem
from aca._replay.recorder import Recorder
from aca._torch.autograd import transforms_active


def is_left_to_autograd(problem: BaseProblem) -> bool:
    """Whether the loop runs as plain PyTorch code. Under `no_grad`, that records nothing."""
    mode, compiles = problem.gradient, problem.options.compile
    if not transforms_active():
        return not compiles and (mode == "backprop" or not torch.is_grad_enabled())
    if mode != "backprop" and torch.is_grad_enabled():
        raise ReplayError(
            f"gradient={mode!r} cannot run under torch.func transforms or forward-mode AD. "
            'Pass gradient="backprop", which can.'
        )
    if compiles:
        raise OptionError(
            "compile cannot be combined with torch.func transforms or forward-mode AD."
        )
    return True


def own_node(member: Tensor) -> Tensor:
    """An alias of a member of z0, for the field's first call.

    A field may differentiate with respect to its input. If that were z0 itself, the derivative
    would also run through every captured tensor that was computed from z0.
    """
    has_graph = torch.is_grad_enabled() or transforms_active()
    return member.view_as(member) if has_graph else member.detach()


def needs_gradient(
    problem: BaseProblem, recorder: Recorder, targets: Targets, shift: Tensor | None
) -> bool:
    if recorder.expects_gradients or shift is not None:
        return True
    return any(tensor.requires_grad for tensor in [*problem.z0, *targets.required])
