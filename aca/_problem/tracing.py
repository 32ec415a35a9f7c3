"""What `torch.export` and `torch.jit.trace` can capture of a solve, and what they cannot."""

from __future__ import annotations

import torch
from torch import Tensor

from aca._errors import OptionError, warn
from aca._field.state import Layout, flatten
from aca._options import (
    TIME_OPTIONS,
    Options,
    changed,
    is_adaptive,
    refuse_for_batched_loop,
    stepper_for,
)
from aca._problem.timelines import build_scalar_timeline
from aca._torch.compiler import depends_on_traced_input
from aca.solvers.runge_kutta import RungeKutta

_NOT_EXPORTED = {
    "event": "finding one needs decisions in Python",
    "on_jump": "each reset is a call from Python",
    "dense_output": "its size depends on the input",
    "callback": "the exported program calls no Python",
    "process_group": "the exported program has no other ranks",
}


def refuse_unexportable(options: Options) -> None:
    for name in changed(options, *_NOT_EXPORTED):
        raise OptionError(f"A solve with {name} cannot be exported: {_NOT_EXPORTED[name]}.")
    if options.switches:
        raise OptionError(
            "A solve with switches=True cannot be exported: locating one needs decisions in "
            "Python. List the times of the switches in jump_t, and leave out switches=True."
        )
    stepper = stepper_for(options.method)
    if not isinstance(stepper, RungeKutta):
        raise OptionError(
            f"A solve with method={options.method!r} cannot be exported. Use an explicit "
            "Runge-Kutta method, such as 'dopri5'."
        )
    if needs_loop_in_graph(options):
        refuse_for_batched_loop(options, stepper, "exporting adaptive steps or tensor times")


def warn_of_onnx_precision(layout: Layout) -> None:
    if torch.float64 in layout.dtypes and torch.onnx.is_in_onnx_export():
        warn(
            "The ONNX exporter rounds Python numbers to float32, the method's coefficients among "
            "them, so this float64 solve will be right to only about 7 digits."
        )


def needs_loop_in_graph(options: Options) -> bool:
    """Whether the exported graph needs a loop. If not, it lists the steps one after the other."""
    return is_adaptive(options) or bool(options.per_sample) or bool(_tensor_times(options))


def refuse_bad_constant_times(options: Options, layout: Layout) -> None:
    """Times that are Python numbers can be checked now. Other bad ones give NaN when it runs."""
    times: list[object] = []
    for name in TIME_OPTIONS:
        value = getattr(options, name)
        if name not in ("t0", "t1", "h") and isinstance(value, list | tuple):
            times.extend(value)
        else:
            times.append(value)
    if all(isinstance(t, int | float | None) for t in times):
        build_scalar_timeline(options, layout, adaptive=is_adaptive(options))


def refuse_unfaithful_trace(options: Options) -> None:
    """A trace holds the steps that its example took, whatever input it is given later."""
    if options.switches:
        raise OptionError(
            "torch.jit.trace cannot capture a solve with switches=True: it would repeat this "
            "input's switches for every other. List their times in jump_t, and leave that out."
        )
    causes = changed(options, "event", "per_sample", "on_jump")
    if is_adaptive(options):
        causes.append("adaptive steps")
    elif not isinstance(stepper_for(options.method), RungeKutta):
        causes.append(f"method={options.method!r}")
    if any(map(depends_on_traced_input, _tensor_times(options))):
        causes.append("times that depend on an input")
    if any(time.requires_grad for time in _tensor_times(options)):
        causes.append("times that require grad")
    if causes:
        raise OptionError(
            f"torch.jit.trace cannot capture a solve with {causes[0]}: it would repeat this "
            "input's steps for every other. Use torch.export, or for ONNX pass dynamo=True."
        )


def _tensor_times(options: Options) -> list[Tensor]:
    times = flatten([getattr(options, name) for name in TIME_OPTIONS])
    return [time for time in times if isinstance(time, Tensor)]
