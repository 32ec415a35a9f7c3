"""Whether a solve needs the adjoint, or runs as plain PyTorch code."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import Tensor

from aca._adjoint.checked_graph import GraphRecorder
from aca._adjoint.function import Targets
from aca._errors import OptionError, warn
from aca._field.recorder import Recorder, Watcher
from aca._options import changed
from aca._problem.problem import Problem
from aca._stats import Stats
from aca._torch.transforms import has_graph, transforms_active
from aca.solvers.algebra import State


def is_left_to_autograd(problem: Problem) -> bool:
    """Whether the loop runs as plain PyTorch code. Under `no_grad`, that records nothing."""
    mode, compiles = problem.gradient, problem.options.compile
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return True
    if not transforms_active():
        is_unchecked = mode == "backprop" and problem.gradient_control is None
        return not compiles and (is_unchecked or not torch.is_grad_enabled())
    if compiles:
        raise OptionError(
            "compile cannot be combined with torch.func transforms or forward-mode AD."
        )
    return True


def open_recorder(problem: Problem, scope: ExitStack, watcher: Watcher | None) -> Recorder:
    keeps_graph = problem.gradient == "backprop" and not problem.options.compile
    return (
        GraphRecorder(problem, scope)
        if keeps_graph
        else Recorder(problem.field, problem.z0, problem.given_learned_times(), scope, watcher)
    )


def note_transforms(problem: Problem, tensors: State, stats: Stats) -> None:
    """Tell the user what `torch.func` makes of the options, given z0 and the first slope.

    The adjoint cannot run there. Forward mode needs no tape, but reverse mode keeps every graph.
    """
    options = problem.options
    if not transforms_active() or problem.gradient == "backprop":
        return
    stats.gradient = "backprop"
    if not (torch.is_grad_enabled() and any(map(has_graph, tensors))):
        return
    advice = (
        "Use backward() for the adjoint's memory, or jvp or jacfwd with nothing that requires grad"
    )
    for name in changed(options, "checkpoints", "memory_budget"):
        raise OptionError(
            f"{name} cannot be combined with reverse mode under torch.func, which keeps every "
            f"step's graph. {advice}."
        )
    warn(
        "Under torch.func transforms, reverse mode keeps every step's graph, so memory grows with "
        f'the number of steps. {advice}. gradient="backprop" turns this warning off.'
    )


def alias_for_first_call(member: Tensor) -> Tensor:
    """An alias of a member of z0, for the field's first call.

    A field may differentiate with respect to its input. If that were z0 itself, the derivative
    would also run through every captured tensor that was computed from z0.
    """
    is_followed = torch.is_grad_enabled() or transforms_active()
    return member.view_as(member) if is_followed else member.detach()


def needs_gradient(problem: Problem, recorder: Recorder, targets: Targets) -> bool:
    if not recorder.is_replayable:
        return False
    if recorder.expects_gradients or problem.timeline.shift is not None:
        return True
    return any(tensor.requires_grad for tensor in [*problem.z0, *targets.required])
