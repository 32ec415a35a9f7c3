"""Comparing a new build with the user's function, at a point that the record has not seen.

This finds what acts on a value or a gradient without being an operation, such as a hook on a node.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from aca._compile.native.call import Engine, EngineProblem
from aca._compile.native.call_inputs import rows, with_inputs
from aca._compile.native.lowering_lowered import Lowered
from aca._compile.native.pullback import nodes_between, pull_by_nodes
from aca._compile.signature import Signature
from aca._field.replayer import fresh_leaves
from aca._problem.problem import Problem
from aca._torch.autograd import has_node_hooks
from aca.solvers.algebra_combine import Scalar
from aca.solvers.algebra_vector import noise_like


@torch.enable_grad()
def agrees(
    lowered: Lowered, engine: Engine, problem: Problem, signature: Signature, t: Scalar
) -> bool:
    field, noise, samples = problem.field, noise_like(problem.z0), len(lowered.own)
    z = fresh_leaves(
        [x * (1 + 0.01 * y) + 0.001 * y.abs() for x, y in zip(problem.z0, noise, strict=True)]
    )
    time = field.time(t + 0.382 * problem.timeline.direction * problem.span()).detach()
    roots = [signature.values[number] for number in lowered.roots]
    wanted = [*z, *(x for x in signature.tensors if x.requires_grad and not x.is_inference())]

    slope = field.invoke(time.clone(), field.copy_inputs(z))
    if any(map(has_node_hooks, nodes_between(slope, wanted))):
        return False
    gradients = pull_by_nodes(slope, [*noise], wanted)
    expected = np.stack([rows(slope, samples), rows(gradients[: len(z)], samples)])
    found, given = np.empty_like(expected), [rows([time], samples), rows(noise, samples)]
    at = with_inputs(EngineProblem(), lowered, z, roots)
    engine.library.evaluate(ctypes.byref(at), *(x.ctypes.data for x in (*given, *found)))
    recorded_slope = lowered.evaluate(time.clone(), field.copy_inputs(z), roots)
    recorded = pull_by_nodes(recorded_slope, [*noise], wanted)
    pairs = [*zip(found, expected, strict=True)]
    pairs += [(a.numpy(), b.numpy()) for a, b in zip(recorded, gradients, strict=True)]
    eps = max(field.traits.eps, float(np.finfo(found.dtype).eps))
    return all(_is_close(*pair, 10 * eps**0.5) for pair in pairs)


@np.errstate(invalid="ignore")
def _is_close(found: Any, expected: Any, tolerance: float) -> bool:
    is_finite = np.isfinite(expected)
    size = np.abs(expected).max(initial=0, where=is_finite)
    return bool(((np.abs(found - expected) <= tolerance * size) | ~is_finite).all())
