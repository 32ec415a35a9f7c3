"""A field that has been translated and built, and the cache of those."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from aca._compile.cache import NotCompilable
from aca._compile.native import library
from aca._compile.native.call import Engine, EngineProblem, rows, with_inputs
from aca._compile.native.lowering import Lowered, lower
from aca._compile.native.pullback import nodes_between, pull_by_nodes
from aca._compile.native.recheck import CallLog, plan_key
from aca._compile.native.resets import Records, Resets, lower_resets, record_resets
from aca._compile.native.signals import Inputs, Read, reading_placeholders, refuse_unserved
from aca._compile.native.source import Function, source
from aca._compile.signature import UNSTEADY, Signature, evaluate_and_record
from aca._field.replayer import fresh_leaves
from aca._problem.problem import Problem
from aca._torch.autograd import has_node_hooks
from aca.solvers.algebra import Scalar, State, is_autocast, noise_like
from aca.solvers.runge_kutta import RungeKutta

_MOST_PLANS = 64
# Up to this many operations per evaluation, the engine is faster than Inductor's kernels.
_SMALL_SYSTEM = 300_000
_SMALL_SAMPLE = 12_000  # of a batch

_plans: dict[Hashable, Plan | str] = {}
"""Each plan, or the reason why there is none. The one that was used last comes last."""
_lock = threading.RLock()


@dataclass(frozen=True)
class Plan:
    """A field in the engine's terms, and its build. It holds no tensor of the user's."""

    field: Lowered
    engine: Engine
    work: int
    """About how many operations one sample's step takes."""
    root_of: np.ndarray
    """For each parameter, the index of the root that it gets a gradient for, or -1."""
    inputs: Inputs
    deciding_places: np.ndarray | None
    """As from `Inputs.deciding_places`."""
    resets: Resets | None
    resets_key: Hashable


class Look(NamedTuple):
    """What one evaluation of the field, and the trial calls of `on_jump`, have shown."""

    slope: State
    signature: Signature
    log: CallLog
    reads: list[Read]
    records: Records

    def key(self, problem: Problem) -> Hashable:
        return plan_key(problem, self.signature), self.records.key()


def look_at(
    problem: Problem, t: Scalar, reset_indices: list[int], *, is_new: bool, with_lines: bool = False
) -> Look:
    """Record the field at the time `t`, and the resets. `is_new` is as in `record_resets`."""
    log = CallLog()
    with reading_placeholders() as reads:
        slope, signature = evaluate_and_record(problem.field, t, problem.z0, with_lines, log.run)
    if signature.obstacle or is_autocast(problem.z0[0]):
        raise NotCompilable(signature.obstacle or "autocast is on")
    refuse_unserved(reads, signature, problem)
    records = record_resets(problem, reset_indices, is_new=is_new, with_lines=with_lines)
    return Look(slope, signature, log, reads, records)


def find_plan(problem: Problem, look: Look, t: Scalar) -> Plan:
    """The plan for what the `look` has shown. If it must be built, it is recorded again at `t`."""
    key = look.key(problem)
    with _lock:
        if (plan := _plans.pop(key, None)) is None:
            look = look_at(problem, t, look.records.indices, is_new=False, with_lines=True)
            if look.key(problem) != key:
                raise NotCompilable(UNSTEADY)
            plan = _plan_or_reason(problem, look, t)
        _plans[key] = plan
        if len(_plans) > _MOST_PLANS:
            del _plans[next(iter(_plans))]
    if isinstance(plan, str):
        raise NotCompilable(plan)
    return plan


def _plan_or_reason(problem: Problem, look: Look, t: Scalar) -> Plan | str:
    """A compiler that is missing or fails raises instead, since that may be mended."""
    _, signature, _, reads, records = look
    stepper = problem.stepper
    dtype = problem.z0[0].dtype
    batch_dims = int(problem.options.per_sample)
    members = [math.prod(x.shape[batch_dims:]) for x in problem.z0]
    states = sum(members)
    is_batch = batch_dims > 0 and len(problem.z0[0]) > 1
    lanes = library.vector_bytes() // dtype.itemsize if is_batch else 1
    most_work = _SMALL_SAMPLE if is_batch else _SMALL_SYSTEM
    try:
        field = lower(signature, len(members), batch_dims)
        work = sum(
            math.prod(x.sizes[:3]) if x.sizes else len(x.results) for x in field.instructions
        )
        if not isinstance(stepper, RungeKutta):  # each stage's share of a Jacobian and its inverse
            work += states * (work + states**2) // stepper.stages_held(False)
        if problem.options.compile != "native" and work > most_work:
            return "it is too large to gain from that"
        root_of = _roots_with_gradients(field, [signature.values[n] for n in field.roots])
        real = "double" if dtype == torch.float64 else "float"
        resets = lower_resets(records, len(members), batch_dims) if records.indices else None
        reset = None if resets is None else resets.function(resets.roots(records))
        text = source(Function(field, root_of >= 0), reset, members, stepper, real, lanes)
    except NotCompilable as reason:
        return str(reason)
    engine = Engine(library.load(text), lanes)
    if not _agrees(field, engine, problem, look, t):
        return "its translation gives another result, or would skip a hook on a graph node"
    inputs = Inputs.of(field, signature, reads)
    work *= stepper.stages_held(False)
    deciding = inputs.deciding_places(field, signature)
    return Plan(field, engine, work, root_of, inputs, deciding, resets, records.key())


def _roots_with_gradients(field: Lowered, roots: State) -> np.ndarray:
    """`Plan.root_of`."""
    labels = [np.full(x.numel(), i if x.requires_grad else -1) for i, x in enumerate(roots)]
    of_constants = np.concatenate([np.full(len(field.fixed), -1), *labels])
    root_of = of_constants[field.shared]
    root_of[field.own_slots] = of_constants[field.own].max(0, initial=-1)
    return root_of


@torch.enable_grad()
def _agrees(lowered: Lowered, engine: Engine, problem: Problem, look: Look, t: Scalar) -> bool:
    """Compare a new build with the user's function, at a point that the record has not seen.

    This finds what acts on a value or a gradient without being an operation, such as a hook on a
    graph node.
    """
    field = problem.field
    noise = noise_like(problem.z0)
    samples = len(lowered.own)
    z = fresh_leaves(
        [x * (1 + 0.01 * y) + 0.001 * y.abs() for x, y in zip(problem.z0, noise, strict=True)]
    )
    time = field.time(t + 0.382 * problem.timeline.direction * problem.span()).detach()
    with reading_placeholders() as reads:
        slope = field.invoke(time.clone(), field.copy_inputs(z))

    # The signals' placeholders are those of this time.
    old, new = ([x for read in some for x in read.placeholders] for some in (look.reads, reads))
    now = dict(zip(map(id, old), new, strict=False))
    roots = [now.get(id(x), x) for x in map(look.signature.values.__getitem__, lowered.roots)]
    tensors = [now.get(id(x), x) for x in look.signature.tensors]
    wanted = [*z, *(x for x in tensors if x.requires_grad and not x.is_inference())]
    if any(map(has_node_hooks, nodes_between(slope, wanted))):
        return False
    gradients = pull_by_nodes(slope, [*noise], wanted)
    expected = np.stack([rows(slope, samples), rows(gradients[: len(z)], samples)])

    # The engine gives the slope and the cotangent of z.
    found = np.empty_like(expected)
    arrays = [rows([time], samples), rows(noise, samples), found[0], found[1]]
    at = with_inputs(EngineProblem(), lowered, z, roots)
    engine.library.evaluate(ctypes.byref(at), *(x.ctypes.data for x in arrays))

    # The recorded operations give the gradients of the field's tensors too.
    recorded_slope = lowered.evaluate(time.clone(), field.copy_inputs(z), roots)
    recorded = pull_by_nodes(recorded_slope, [*noise], wanted)
    pairs = [*zip(found, expected, strict=True)]
    pairs += [(a.numpy(), b.numpy()) for a, b in zip(recorded, gradients, strict=True)]
    eps = max(field.traits.eps, float(np.finfo(found.dtype).eps))
    return all(_is_close(a, b, tolerance=10 * eps**0.5) for a, b in pairs)


@np.errstate(invalid="ignore")
def _is_close(found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    is_finite = np.isfinite(expected)
    size = np.abs(expected).max(initial=0, where=is_finite)
    return bool(((np.abs(found - expected) <= tolerance * size) | ~is_finite).all())
