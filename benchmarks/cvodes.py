"""CVODES as a peer, through CasADi, with the fastest of its methods and ways to differentiate."""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import Any

import casadi
import numpy as np
import torch

from benchmarks import models
from benchmarks.contest import Result, Stopwatch, stopwatch, typical_times
from benchmarks.gradients import Gradient, gradient_error, members
from benchmarks.workloads import Workload

_FIELDS = {
    "predators": models.predators_sample,
    "hires": lambda z, log_rates: models.hires_sample(z, list(map(casadi.exp, log_rates))),
}
WORKLOADS = tuple(_FIELDS)


def _loss_and_gradient(name: str, workload: Workload, method: str, is_adjoint: bool) -> Any:
    sizes = len(members(workload.z0)[0]), len(next(workload.func.parameters()))
    z, p = (casadi.SX.sym("x", size) for size in sizes)
    slope = casadi.vertcat(*_FIELDS[name](casadi.vertsplit(z), casadi.vertsplit(p)))
    options: Any = {
        "reltol": workload.rtol,
        "abstol": workload.atol,
        "linear_multistep_method": method,
    }
    start, *times = workload.times.tolist()
    solve = casadi.integrator(
        "solve", "cvodes", {"x": z, "p": p, "ode": slope}, start, times, options
    )
    inputs = casadi.MX.sym("inputs", sum(sizes))
    outputs = solve(x0=inputs[: sizes[0]], p=inputs[sizes[0] :])["xf"]
    loss = casadi.sumsqr(outputs) / outputs.numel()
    if is_adjoint:
        gradient = casadi.jtimes(loss, inputs, 1, True)
    else:
        gradient = casadi.jtimes(loss, inputs, casadi.DM.eye(sum(sizes))).T
    return casadi.Function("loss", [inputs], [loss, gradient])


def enter(name: str, workload: Workload, reference: Gradient) -> tuple[Result, Stopwatch]:
    z0, parameters = members(workload.z0)[0], next(workload.func.parameters())
    inputs = casadi.DM(torch.cat([z0, parameters]).detach().numpy())
    methods = ("bdf",) if "method" in workload.options else ("adams", "bdf")
    calls = {
        f"CVODES, {method}, {'adjoint' if is_adjoint else 'forward'}": partial(
            _loss_and_gradient(name, workload, method, is_adjoint), inputs
        )
        for method, is_adjoint in product(methods, (False, True))
    }
    watches = {label: stopwatch(call, z0.device) for label, call in calls.items()}
    seconds = typical_times(watches, 4)
    label = min(seconds, key=seconds.__getitem__)
    loss, flat = (torch.tensor(np.array(x)).flatten() for x in calls[label]())
    gradient = Gradient(loss[0], [flat[: len(z0)]], [flat[len(z0) :]])
    return Result(label, error=gradient_error(gradient, reference)), watches[label]
