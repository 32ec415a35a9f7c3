"""Whether a field can be compiled: after its first call, it must be a pure function of tensors.

It may count its calls, and its first call may draw or compute values and cache them. A field that
shows any such side effect is therefore called a second time, and judged by that call.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from aca._compile.cache import NotCompilable
from aca._compile.counters import Counters, WatchedCount
from aca._compile.inductor.program import Program
from aca._compile.signature import UNSTEADY, WRITES, Signature, evaluate_and_record, record
from aca._errors import OptionError, warn
from aca._field.reach import Slot
from aca._field.recorder import Inspector, Recorder
from aca._field.trial import TrialEvaluator
from aca._problem.problem import Problem
from aca._stats import Stats
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Carry, Invoke, Transform

T = TypeVar("T")
_Evaluation = tuple[State, Signature]

_READS_COUNTER = "it reads its own counter, which a compiled step cannot do"
_SETS_ATTRIBUTE = "it sets an attribute or a variable at every call"
_WARNED: WeakSet[object] = WeakSet()


class SignatureInspector(Inspector):
    """Records the signature of the solve's first evaluation."""

    signature: Signature

    def watch(self, invoke: Invoke, transform: Transform | None, t: Tensor, z: State) -> State:
        def recorded(t: Tensor, z: State) -> State:
            slope, self.signature = record(invoke, t, z)
            return slope

        return super().watch(recorded, transform, t, z)


def compile_or_warn(
    problem: Problem,
    recorder: Recorder,
    first: Signature,
    carry: Carry,
    build: Callable[[Program], T],
    stats: Stats,
) -> T | None:
    """The result of `build`, or None if the field must run eagerly.

    Call this after the first evaluation, whose signature is `first` and which gave `carry`. If the
    user has named a back end, a field that cannot be compiled raises `OptionError` instead.
    """
    t = problem.timeline.first_time()
    try:
        compiled = build(_admit(problem, recorder, first, recorder.probed_time(t), carry))
    except NotCompilable as reason:
        name = problem.options.compile
        if isinstance(name, str):
            line = first.obstacle_line if str(reason) == first.obstacle else ""
            because = f"{reason}, at {line}" if line else reason
            raise OptionError(
                f"func cannot be solved with compile={name!r}, because {because}. "
                "With compile=True it takes the fastest path that applies."
            ) from None
        stats.why_not_native = stats.why_not_native or str(reason)
        _warn_once(problem.field.call.func, reason)
        return None
    recorder.keep_first_effects()
    if not (problem.field.call.others or problem.constraints):
        recorder.stop_watching()  # a field without branches or side effects has no more to show
    return compiled


def _admit(
    problem: Problem, recorder: Recorder, first: Signature, t: Scalar, carry: Carry
) -> Program:
    if problem.z0[0].is_meta:
        raise NotCompilable("the state is on the meta device")
    if problem.stepper.carried_states:
        raise NotCompilable("the leapfrog and Adams methods have no compiled form")
    if problem.stepper.system_states and problem.stepper.error_order is None:
        raise NotCompilable("Newton's method has no compiled form")
    if first.writes:
        raise NotCompilable(WRITES)
    _refuse(_obstacle(recorder, first))
    signature = first
    counters = Counters(tensors=list(first.counters.values()))
    # A first call that formed a Jacobian gave the field other inputs than later ones do.
    if recorder.has_side_effects or carry.linearization is not None:
        signature = _second_look(problem, recorder, counters, t, carry.slope)
    _refuse(signature.obstacle)
    if signature is not first and _lacks_some(recorder, signature):
        recorder(t, problem.z0)  # which finds the differentiable values that the first call cached
        _refuse(_obstacle(recorder, first))
    return Program(problem, recorder, signature, counters, t)


def _obstacle(recorder: Recorder, first: Signature) -> str | None:
    """Why the field cannot be compiled, as far as the recorder has seen."""
    recorder.mark()
    used = recorder.probe.used
    if recorder.effects.buffers.advancing.difference(first.counters):
        return "it updates a buffer, as BatchNorm does in training"
    if recorder.captured.uses_up_values():
        return "it holds an iterator or empties a list, whose later values a graph would miss"
    if used.uses_hidden_graph or used.has_unreached:
        return "it uses a computed tensor that is out of reach"
    return None


def _second_look(
    problem: Problem, recorder: Recorder, counters: Counters, t: Scalar, slope: State
) -> Signature:
    """Evaluate again, undo that, and put what the call counted into `counters`."""
    by_address = {slot.address(): slot for slot in recorder.effects.bindings.counters()}
    rising = list(by_address.values())
    look = partial(_look, problem, counters, t, rising)
    again, signature = look(watched=rising) or _look_closer(look, counters)
    if signature.obstacle:
        return signature
    if any(x is counter for x in signature.tensors for counter, _ in counters.tensors):
        raise NotCompilable(_READS_COUNTER)
    if signature.counters or not all(map(_agree, slope, again)):
        raise NotCompilable(UNSTEADY)
    return signature


def _look_closer(look: Callable[..., _Evaluation | None], counters: Counters) -> _Evaluation:
    """The field may read an integer that it has set, such as a size, unless that keeps rising."""
    look(watched=[])
    if found := look(watched=list(counters.slots)):
        return found
    raise NotCompilable(_READS_COUNTER)


def _look(
    problem: Problem, counters: Counters, t: Scalar, rising: list[Slot], watched: list[Slot]
) -> _Evaluation | None:
    """Evaluate the field without side effects, and set `counters` to what the call would add.

    `rising` are the integers that the first call increased. Returns None if the field reads one of
    the `watched` slots.
    """
    trial = TrialEvaluator(problem.field)
    counts = {slot: slot.place.get(slot.key) for slot in rising}
    with (
        counters.paused() as skipped,
        trial.generators_preserved() as has_drawn,
        trial.bindings_preserved() as written,
    ):
        for slot in watched:
            slot.place.write(slot.key, WatchedCount(slot))
        try:
            evaluation = evaluate_and_record(problem.field, t, problem.z0)
        except Exception:  # torch and NumPy raise errors of their own for what is no number
            if watched:
                return None
            raise
        if has_drawn():
            raise NotCompilable("it draws random numbers")
        if {slot.address() for slot in written()} - {slot.address() for slot in rising}:
            raise NotCompilable(_SETS_ATTRIBUTE)
        increments = {slot: _increment(slot, count) for slot, count in counts.items()}
    counters.slots = {slot: increment for slot, increment in increments.items() if increment}
    counters.tensors = [(x, skipped[id(x)]) for x, _ in counters.tensors if id(x) in skipped]
    return evaluation


def _increment(slot: Slot, before: int) -> int:
    now = slot.place.get(slot.key)
    if type(now) is WatchedCount and now.slot == slot:
        return now.added
    if type(now) is int:
        return now - before
    raise NotCompilable(_SETS_ATTRIBUTE)


def _agree(a: Tensor, b: Tensor) -> bool:
    rounding = 32 * torch.finfo(a.dtype).eps * torch.linalg.vector_norm(a)
    return not torch.linalg.vector_norm(a - b) > rounding


def _lacks_some(recorder: Recorder, signature: Signature) -> bool:
    """Whether the signature has a computed tensor that the recorder has not seen in use."""
    used = set(map(id, recorder.used()))
    return any(x.grad_fn is not None and id(x) not in used for x in signature.tensors)


def _refuse(obstacle: str | None) -> None:
    if obstacle is not None:
        raise NotCompilable(obstacle)


def _warn_once(func: object, reason: NotCompilable) -> None:
    owner = getattr(func, "__self__", func)  # each look-up makes a new bound method
    with suppress(TypeError):  # not every callable can be hashed and weakly held
        if owner in _WARNED:
            return
        _WARNED.add(owner)
    warn(f"func runs eagerly in spite of compile=True, because {reason}.")
