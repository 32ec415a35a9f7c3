"""The user's function as a stepper sees it: flat, counted, checked, and safe to hold on to."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from ctypes import c_int64
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aca._errors import Interrupted, OptionError, SolveError, StepLimitError
from aca._field.jump_signs import JumpSigns
from aca._field.state import Layout, Nest, describe, flatten, is_inexact
from aca._field.watchers import Descendants, FunctionWatcher, TorchCall
from aca._torch.autograd import versions
from aca._torch.interrupts import release_signal
from aca._torch.messages import is_no_grad_error
from aca._torch.transforms import grad_mode, transforms_active
from aca.solvers.algebra import Scalar, State, is_autocast
from aca.solvers.stepper import Invoke, Transform

_GUARDED_CALLS = 2
_MOST_BORROWED = 16  # slopes
_HOW_FUNC_IS_CALLED = (
    "The solver calls func(t, z, *args). For a network that takes only z, pass lambda t, z: net(z)."
)


class Call:
    """A function and its extra arguments: all that the field can reach starts here."""

    def __init__(self, func: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.func = func
        self.args = args
        self.mass: Tensor | None = None
        """It stands here so that it gets its gradient as the field's own tensors do."""
        self.others: dict[str, Callable[..., Any]] = {}
        """Likewise the options that an `OtherFunction` calls, by name."""


@dataclass(frozen=True)
class OtherFunction:
    """A `Transform` that calls a function such as `on_jump` in place of `func`.

    The call is recorded and replayed as an evaluation is, but does not count as one.
    """

    name: str
    transform: Transform

    def __call__(self, invoke: Invoke, t: Tensor, z: State) -> State:
        return self.transform(invoke, t, z)


class Field:
    """Evaluates `func(t, z, *args)` on flat states.

    A function may write into its input, or return a buffer that it reuses. The first calls are made
    on copies and show whether it does; if so, all calls are. One that starts later is an error.
    """

    def __init__(self, call: Call, layout: Layout, limit: float) -> None:
        self.call = call
        self.layout = layout
        self.count = 0
        """The evaluations for steps, whether they were made here or by compiled code."""
        self.evaluated = 0
        """Those of them that were made here."""
        self.calls = c_int64()
        """All calls of the function. The walk over a field cannot see into this, so no trial or
        replay takes it for a counter of the user's."""
        self.limit = limit
        self.second_call_context: Callable[[], AbstractContextManager[object]] = nullcontext
        """Set before the first call. The second shows what the function does at every call."""
        self.traits = FieldTraits()
        """What the first call showed, if `watches_next_call` was set before it."""
        self.watches_next_call = False
        self.seeks_jumps = False
        """Whether that call is also watched for signs of a hidden jump."""
        self.looks_again_after: Container[str] = ()
        """The names of the `OtherFunction`s that may send the function into another branch."""
        self._looks_again = False
        self.reaches_script = False
        """Whether a search of the function's objects has come upon TorchScript."""
        self.reached_tensors: frozenset[int] = frozenset()
        """The ids of the tensors that it has come upon."""
        self.admitted: Any = None
        """What a native solve has found of the function. With it, the next one skips its checks."""
        self.sharding: Any = None
        """Its `Sharding`, once the function has called a module that FSDP shards on its own."""
        self._copies = True
        """Whether the function is called on copies, and its results are copied."""
        self._guarded_calls = _GUARDED_CALLS
        self._misbehaves = False
        self._first_results: list[Tensor] = []
        self._borrowed: State | None = []
        """The slopes in use that are the function's own tensors. None after the forward pass."""
        self._borrowed_versions: list[int] = []
        self._most_borrowed = _MOST_BORROWED * len(layout.shapes)

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        # Flows call requires_grad_ on their input, which must not reach the caller's tensor.
        slope = self.evaluate(t, [x if x.requires_grad else x.view_as(x) for x in z], transform)
        return slope if torch.is_grad_enabled() else without_graph(slope)

    def evaluate(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """Call the function on `z` itself. The function may call `requires_grad_` on it."""
        if type(transform) is OtherFunction:
            result = transform(self.invoke, self.time(t), self.copy_inputs(z))
            if transform.name in self.looks_again_after:
                self.look_again()
            return result
        self.add_evaluations(1)
        self.evaluated += 1
        invoke = self.invoke if transform is None else partial(transform, self.invoke)
        if self._copies or self.layout.is_promoted:
            return self._evaluate_on_copies(invoke, t, z)
        if self._borrowed is None:
            return invoke(self.time(t), z)
        before = versions(z)
        slope = invoke(self.time(t), z)
        if versions(z) != before:
            advice = "Work on z.clone(), or use operations that are not in place."
            raise Interrupted(SolveError, "func wrote into its input z", advice)
        self._borrowed += without_graph(slope)
        self._borrowed_versions += versions(slope)
        if len(self._borrowed) > self._most_borrowed:  # a step may have hundreds of stages
            self.check_results()
        return slope

    def add_evaluations(self, count: int) -> None:
        release_signal()
        if self.count + count > self.limit:
            raise self.over_limit()
        self.count += count

    def over_limit(self) -> Interrupted:
        return Interrupted(
            StepLimitError,
            f"it needs more than neval_max={self.limit} evaluations",
            "Raise neval_max, or take longer steps.",
        )

    def check_results(self) -> None:
        """Make sure that the slopes of the step just taken are still what the function returned."""
        if not self._borrowed:
            return
        if versions(self._borrowed) != self._borrowed_versions:
            reason = "func overwrote a tensor that it had returned earlier"
            raise Interrupted(SolveError, reason, "Return a clone of it.")
        members = len(self.layout.shapes)  # the next step may reuse the last slope
        del self._borrowed[:-members], self._borrowed_versions[:-members]

    def finish(self) -> None:
        """End the forward pass. Later calls repeat its own, and are not limited or watched."""
        self.limit = math.inf
        self._borrowed = None
        self._guarded_calls = 0
        self._first_results = []
        self.watches_next_call &= not self._looks_again
        self.looks_again_after = ()

    def time(self, t: Scalar) -> Tensor:
        layout = self.layout
        if isinstance(t, float):
            return torch.scalar_tensor(t, dtype=layout.time_dtype, device=layout.device)
        return t.to(layout.time_dtype, copy=True)

    def invoke(self, t: Tensor, z: State) -> State:
        """The bare call: nested, checked, and not counted."""
        if self.watches_next_call:
            return self._invoke_watched(t, z)
        self.calls.value += 1
        if self.traits.needs_plain_time:
            t = t.detach()
        layout = self.layout
        call = self.call
        state = z[0] if layout.is_tensor else layout.nest(z)
        result = call_user("func", call.func, t, state, *call.args)
        if (
            layout.is_tensor
            and isinstance(result, Tensor)
            and result.shape == layout.shapes[0]
            and result.dtype == layout.working_dtypes[0]
        ):
            return [result]
        return conform(self.split(result), result, layout)

    def look_again(self) -> None:
        """Watch the next call for signs of a jump, since it may take another branch."""
        self.watches_next_call = True
        self._looks_again = True

    def _invoke_watched(self, t: Tensor, z: State) -> State:
        self.watches_next_call = False
        if not self._looks_again:
            slope, self.traits = watch_call(self.invoke, t, z, self.seeks_jumps)
            return slope
        self._looks_again = False
        signs = JumpSigns(t, z)
        with FunctionWatcher(signs.watch, sees_compiled=False):
            slope = self.invoke(t, z)
        self.note_signs(signs)
        return slope

    def note_signs(self, signs: JumpSigns) -> None:
        """Add to the traits what a call after the first has shown."""
        if signs.are_shown:
            self.traits = self.traits._replace(may_hide_jump=True)

    def split(self, result: Nest) -> list[Any] | None:
        """The members of the function's result, or None if it is not nested like the state."""
        return self.layout.align(result)

    def copy_inputs(self, z: State) -> State:
        with grad_mode(True):  # so that the copies require grad wherever z does
            return [x.to(kind, copy=True) for x, kind in zip(z, self.layout.dtypes, strict=True)]

    def _evaluate_on_copies(self, invoke: Invoke, t: Scalar, z: State) -> State:
        inputs = self.copy_inputs(z)
        before = versions(inputs)
        with self.second_call_context() if self._guarded_calls == 1 else nullcontext():
            slope = invoke(self.time(t), inputs)
        if self._guarded_calls:
            self._observe(slope, wrote_input=versions(inputs) != before)
        return [part.clone() for part in slope]

    def _observe(self, slope: State, *, wrote_input: bool) -> None:
        reused = not set(map(_memory, self._first_results)).isdisjoint(map(_memory, slope))
        self._misbehaves |= wrote_input or reused
        self._guarded_calls -= 1
        # Held, or the allocator could hand out their memory again, which looks like reuse.
        self._first_results = without_graph(slope) if self._guarded_calls else []
        self._copies = self._misbehaves or self._guarded_calls > 0


def without_graph(tensors: State) -> State:
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]


def _memory(x: Tensor) -> int:
    has_no_memory = transforms_active() or torch.compiler.is_exporting()
    return id(x) if has_no_memory else x.data_ptr()


def conform(parts: list[Any] | None, result: object, layout: Layout, name: str = "func") -> State:
    """The `parts` of a function's result, checked against the state and in its working dtypes."""
    if parts is None or [getattr(part, "shape", None) for part in parts] != layout.shapes:
        raise _wrong_result(layout, result, name)
    slope = []
    for part, dtype in zip(parts, layout.working_dtypes, strict=True):
        if not isinstance(part, Tensor):
            raise _wrong_result(layout, result, name)
        if part.is_complex() and not dtype.is_complex:
            raise OptionError(f"{name} returned {part.dtype} for a real state. Make z0 complex.")
        slope.append(part if part.dtype == dtype else part.to(dtype))
    return slope


def _wrong_result(layout: Layout, result: object, name: str) -> OptionError:
    return OptionError(
        f"{name} must return {'dz/dt' if name == 'func' else 'a state'} with the nesting and "
        f"shapes of z0: expected {layout}, but got {describe(result)}."
    )


def call_user(name: str, function: Callable[..., object], *args: object) -> Any:
    """Call func, event or a reset, and explain the errors that the way of calling it can cause."""
    try:
        return function(*args)
    except RuntimeError as error:
        if not is_no_grad_error(error):
            raise
        raise RuntimeError(
            f"{name} differentiates or hooks a tensor that does not require grad. The solver "
            f"evaluates {name} without recording a graph, so put that part inside "
            "`with torch.enable_grad():`, and call z.requires_grad_() there first."
        ) from error
    except TypeError as error:
        if not _accepts(function, args):
            of_others = f"The solver gives {name} {len(args)} arguments, and never the option args."
            error.args = (f"{error}. {_HOW_FUNC_IS_CALLED if name == 'func' else of_others}",)
        raise


def _accepts(function: Callable[..., object], args: tuple[object, ...]) -> bool:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except Exception:  # it is built in, or Python 3.14 has evaluated an annotation that fails
        return True
    with suppress(TypeError):
        signature.bind(*args)
        return True
    return False


# What the field's first call shows: whether it reads `t` or may jump, and how coarsely it rounds.


class FieldTraits(NamedTuple):
    reads_time: bool = True
    eps: float = 0.0
    """The precision of the coarsest dtype that the field computes in."""
    has_layers: bool = False
    """Whether it calls a layer of a network."""
    may_jump: bool = False
    """Whether it compares or rounds anything, or reads a signal."""
    may_hide_jump: bool = False
    """Whether it shows any of the `JumpSigns`, if those were sought."""
    may_steepen: bool = False
    """Whether other values could make it show a steep transition."""
    strangers: frozenset[int] = frozenset()
    """As in `JumpSigns`."""
    runs_compiled: bool = False
    """Whether it calls code under `torch.compile`, whose operations went unwatched."""
    reads_into_python: bool = False
    """Whether it reads any tensor into Python. A later call may then take another branch."""
    cuts_time: bool = False
    """Whether a value of `t` loses its graph in another way, or passes through unwatched code."""
    needs_plain_time: bool = False
    """Whether it hands `t` to NumPy, which refuses a tensor that requires grad."""
    has_clock: bool | None = None
    """Whether an element of the state has a constant slope. None until that has been asked."""

    @property
    def hides_time(self) -> bool:
        """Whether autograd's derivative of the field by `t` may be wrong."""
        return self.reads_time and (self.reads_into_python or self.cuts_time)


def watch_call(
    invoke: Invoke, t: Tensor, z: State, seeks_jumps: bool = False
) -> tuple[State, FieldTraits]:
    signs = JumpSigns(t, z) if seeks_jumps else None
    watch = _FirstCall(t, z, signs)
    with FunctionWatcher(watch, sees_compiled=False) as watcher:
        slope = invoke(t, z)
    if signs is not None:
        signs.note_uses(slope)
    # TorchScript and compiled code hide their operations. Assume the worst of those.
    watch.unread.difference_update(map(id, slope))  # a member may be another's slope, as it is
    is_hidden = watch.unread.issuperset(map(id, z))
    if is_hidden and is_autocast(z[0]) and z[0].dtype == torch.float32:
        watch.dtypes.add(torch.get_autocast_dtype(z[0].device.type))
    reads_time = is_hidden or watcher.missed_calls or id(t) not in watch.unread
    eps = coarsest_eps([*watch.dtypes, *(x.dtype for x in z)])
    return slope, FieldTraits(
        reads_time,
        max(eps, tf32_eps(watch.single_operations, z[0].device)),
        is_hidden or watch.has_layers,
        watch.may_jump,
        may_hide_jump=signs is not None and signs.are_shown,
        may_steepen=signs is not None and signs.steepness.may_show,
        strangers=frozenset(() if signs is None else signs.strangers),
        runs_compiled=watcher.missed_calls,
        reads_into_python=watch.reads_into_python or watcher.missed_calls,
        cuts_time=watch.cuts_time or is_hidden,
        needs_plain_time=watch.needs_plain_time,
    )


def coarsest_eps(dtypes: Iterable[torch.dtype | None]) -> float:
    """The precision of the coarsest inexact dtype among these, or 0 if there is none."""
    eps = 0.0
    for dtype in dtypes:
        if dtype is not None and (dtype.is_floating_point or dtype.is_complex):
            eps = max(eps, torch.finfo(dtype).eps)
    return eps


def tf32_eps(operations: Iterable[str], device: torch.device) -> float:
    """TF32's precision if any of these float32 operations or graph nodes may use it, or else 0."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return 0.0
    cudnn: Any = torch.backends.cudnn
    kernels = {r"mm(\b|back)|matmul|linear|einsum|attention|compiled": torch.backends.cuda.matmul}
    if cudnn.enabled:
        kernels |= {"conv|compiled": cudnn.conv, "rnn|lstm|gru": cudnn.rnn}
    names = " ".join(operations).lower()
    may_round = any(x.fp32_precision == "tf32" and re.search(k, names) for k, x in kernels.items())
    return 2.0**-10 if may_round and torch.cuda.get_device_capability(device) >= (8, 0) else 0.0


class _FirstCall:
    """Notes which inputs no operation has read, the results' dtypes, and what becomes of `t`."""

    def __init__(self, t: Tensor, z: State, signs: JumpSigns | None) -> None:
        self.unread = set(map(id, [t, *z]))
        self.dtypes: set[torch.dtype] = set()
        self.has_layers = False
        self.may_jump = False
        self.single_operations: set[str] = set()
        """The names of those that gave float32."""
        self.reads_into_python = False
        self.cuts_time = False
        self.needs_plain_time = False
        self._signs = signs
        self._had_grad = torch.is_grad_enabled()
        self._from_time = Descendants([t])

    def __call__(self, call: TorchCall) -> object:
        facts = call.facts
        is_from_time = self._from_time.has_any(call.operands)
        is_ungraded = self._had_grad and not torch.is_grad_enabled()
        if is_from_time:
            self._before_use_of_time(call, is_ungraded)
        result = call.run() if self._signs is None else self._signs.watch(call, not is_ungraded)
        self.unread.difference_update(map(id, call.operands))
        self.may_jump |= call.may_jump
        self.has_layers |= facts.is_layer
        self.reads_into_python |= call.exports_values
        made = flatten(result)
        if made and isinstance(made[0], Tensor):
            self.dtypes.add(made[0].dtype)
            if made[0].dtype == torch.float32:
                self.single_operations.add(facts.name)
        if is_from_time:
            self._from_time.add(filter(is_inexact, call.outputs(result)))
        return result

    def _before_use_of_time(self, call: TorchCall, is_ungraded: bool) -> None:
        facts = call.facts
        if not self._from_time.has_any(call.value_operands):
            return
        self.may_jump |= facts.makes_index
        self.cuts_time |= facts.detaches or facts.is_constructor or is_ungraded
        if facts.reads_into_numpy:
            self.needs_plain_time = True
            call.args = (call.args[0].detach(), *call.args[1:])
