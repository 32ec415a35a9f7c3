"""The field of the forward pass: it evaluates without a graph, and notes what a replay needs."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context, copy_context
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from aca._errors import ReplayError
from aca._field.field import Field, OtherFunction, coarsest_eps, tf32_eps, without_graph
from aca._field.probe import LateValues, Probe
from aca._field.reach import Captured
from aca._field.side_effects import SideEffects, Snapshot, claim
from aca._field.state import Layout
from aca._torch.autograd import (
    parametrization_cache,
    result_types,
    saved_tensor_hooks_active,
    versions,
)
from aca._torch.graphs import Survey
from aca.solvers.algebra import Scalar, State
from aca.solvers.stepper import Invoke, Transform

_BACKENDS: Any = torch.backends
_FLAGS = [
    *((_BACKENDS.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    *((kind, "fp32_precision") for kind in (_BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn)),
    (_BACKENDS.cuda.matmul, "fp32_precision"),
    (_BACKENDS.mkldnn, "enabled"),
]


class Mark(NamedTuple):
    """The field's side effects at some point of the forward pass."""

    serial: int
    """The evaluations so far, plus one for each time that other code changed the side effects."""
    snapshot: Snapshot | None
    """None only in an `unobserved` mark."""

    @staticmethod
    def unobserved(serial: int) -> Mark:
        """A point whose number is known, but at which nothing looked at the side effects."""
        return Mark(serial, None)


@contextmanager
def claim_field(field: Field) -> Iterator[Captured]:
    """Find all that the field can reach. Meanwhile no other thread's replay may change that."""
    walks: list[Captured] = []

    def walk() -> tuple[set[int], set[int]]:
        walks.append(Captured(field.call))
        return walks[-1].owners(), set()

    with claim(walk):
        field.reaches_script = walks[-1].has_script
        field.reached_tensors = frozenset(walks[-1].tensors)
        yield walks[-1]


class Recorder:
    """The field of the forward pass: it evaluates without a graph, and notes what a replay needs.

    Args:
        field: The field to evaluate.
        captured: What that can reach, from `claim_field`.
        z0: The start. The first call's inputs require grad where this does.
        learned_times: Which functions get a `t` that has a gradient, at their first call. None is
            for func.
        inspector: Is shown the first call.
    """

    def __init__(
        self,
        field: Field,
        captured: Captured,
        z0: State,
        learned_times: set[str | None],
        inspector: Inspector | None = None,
    ) -> None:
        self.captured = captured
        self.effects = SideEffects(captured, field.layout.device)
        self.precision = Precision(field.layout)
        self.probe = Probe(captured, self.effects)
        self.serial = 0
        """The number of the latest evaluation. See `Mark.serial`."""
        self._field = field
        self._inspector = inspector
        self._learned_times = learned_times
        self._constants = {i for i, x in captured.tensors.items() if not x.requires_grad}
        self._first_flags = [bool(inspector) or member.requires_grad for member in z0]
        self._is_watching = True

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        if torch.is_grad_enabled():  # the result has no graph, so its derivatives would be zeros
            raise ReplayError(
                "Grad mode was turned on in the middle of a solve. func and callbacks must leave "
                "it as they found it, and a stepper must differentiate func inside a transform."
            )
        if not self.serial:
            return self._first_call(t, z, transform)
        self.serial += 1
        # The inputs require grad, as they would under backpropagation. They are aliases, since
        # flows call `requires_grad_` on them.
        inputs = [member.detach().requires_grad_() for member in z]
        if type(transform) is OtherFunction:
            read_graph = self._read_other_graph if self.probe.is_new(transform.name) else None
            t = self.probed_time(t, transform.name)
            return self.probe.evaluate(self._field, t, inputs, transform, read_graph)
        return self._later_call(t, inputs, transform)

    def _later_call(self, t: Scalar, inputs: State, transform: Transform | None) -> State:
        if self.probe.is_needed:
            return self.probe.evaluate(self._field, self.probed_time(t), inputs, transform)
        return without_graph(self._field.evaluate(t, inputs, transform))

    def probed_time(self, t: Scalar, function: str | None = None) -> Scalar:
        """A learned time becomes a leaf, so that the graph shows what is stashed of it."""
        if not isinstance(t, Tensor):
            return t
        return t.detach().requires_grad_(function in self._learned_times)

    def _first_call(self, t: Scalar, z: State, transform: Transform | None) -> State:
        inspector = self._inspector or Inspector()
        self.first_mark = Mark(0, self.effects.snapshot(field_ran=False))
        self._mark = self.first_mark
        self.serial = 1

        def watched(invoke: Invoke, t: Tensor, z: State) -> State:
            return inspector.watch(invoke, transform, t, z)

        def read_graph(found: Survey) -> None:
            self.precision.read_graph(found)
            inspector.read_graph(found, self.captured.tensors.values())

        inputs = [
            x.detach().requires_grad_(flag) for x, flag in zip(z, self._first_flags, strict=True)
        ]
        return self.probe.evaluate(self._field, self.probed_time(t), inputs, watched, read_graph)

    def _read_other_graph(self, found: Survey) -> None:
        self.precision.read_graph(found)
        if self._inspector:
            self._inspector.read_other_graph(found, self.captured.tensors.values())

    @property
    def expects_gradients(self) -> bool:
        return self.probe.used.expects_gradients

    def used(self) -> list[Tensor]:
        """The tensors that require grad, and that the field has used so far."""
        return self.probe.used.all()

    def note_step(self, n: int, replayed: list[tuple[Mark, Mark]], end: Mark) -> None:
        """Step n was accepted at `end`. A replay repeats the evaluations within each pair."""

    def note_rejection(self, start: Mark) -> None:
        """An attempt was rejected, so no replay repeats the evaluations since `start`."""

    def mark(self) -> Mark:
        """The side effects as they are now."""
        if self._is_watching:
            field_ran = self._mark.serial != self.serial
            snapshot = self.effects.snapshot(field_ran=field_ran)
            if not field_ran and snapshot is not self._mark.snapshot:
                self.serial += 1
            self._mark = Mark(self.serial, snapshot)
        return self._mark

    def snapshot_bytes(self) -> int:
        """The memory of each snapshot of the side effects that the field has shown so far."""
        self.mark()
        return self.effects.snapshot_bytes

    def copied_bytes(self) -> int:
        return self.effects.buffers.copied_bytes

    @property
    def has_side_effects(self) -> bool:
        self.mark()
        return not self.effects.is_static

    def keep_first_effects(self) -> None:
        """Let replays start with what the first call has cached. Graphs cannot fill a cache."""
        self.first_mark = Mark(0, self.mark().snapshot)

    def stop_watching(self) -> None:
        """Look for no more tensors or side effects. Only for a field that is known to be pure."""
        self._is_watching = False
        self.probe.is_needed = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """The context of the forward pass's evaluations: no graph, but the kernels of one."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            # Graph nodes are numbered per thread, so a field's own backward passes must stay here.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(uncached_casts())
            stack.enter_context(without_inference_kernels())
            if saved_tensor_hooks_active():
                # Graphs made in here are dropped at once; an outer checkpoint must not count them.
                # These hooks break `jacrev` in a field, so they come only where others have.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same))
            try:
                yield
            except BaseException:
                self.effects.buffers.detach()
                raise

    def finish(self) -> Recording:
        """End the forward pass."""
        probe = self.probe
        if probe.obstacle is not None:
            raise ReplayError(probe.obstacle)
        if self._field.sharding is not None:  # no slot holds these, so a late one would be missed
            probe.used.add(self._field.sharding.weights())
        tensors = self.used()
        self._refuse_unfrozen(tensors)
        late = None
        if not probe.is_needed:
            captured = set(self.captured.tensors)
            late = LateValues(self.effects, captured, probe.written_buffers) or None
        # An unused non-leaf may be the last solve's result, and holding it would chain all solves
        # together. Its replacement is a clone, since the field may not write into a leaf.
        unused = probe.used.unused_non_leaves()
        self.effects.buffers.detach()
        with torch.enable_grad():
            self.effects.close({id(x): x.detach().requires_grad_().clone() for x in unused})
        probe.stashes.seal_all(may_be_caches=probe.shares_graphs or bool(probe.used.unseen))
        return self._recording(tensors, probe.used.final_versions(tensors), late)

    def _refuse_unfrozen(self, used: list[Tensor]) -> None:
        for identity in self._constants.difference(map(id, used)):
            x = self.captured.tensors.get(identity)
            if x is None or type(x) not in (Tensor, torch.nn.Parameter):
                continue
            if x.requires_grad and x.is_leaf:
                raise ReplayError(
                    f"A tensor of shape {list(x.shape)} began to require grad in the middle of "
                    "the solve, so its gradient would be lost. Turn that on before the solve."
                )

    def _recording(
        self, tensors: list[Tensor], final: list[int | None], late: LateValues | None
    ) -> Recording:
        self.captured.release()
        self._field.finish()
        shares_graphs = self.probe.shares_graphs
        pairs = zip(tensors, final, strict=True)
        return Recording(
            field=self._field,
            effects=self.effects,
            precision=self.precision,
            tensors=tensors,
            versions=final,
            constants=self._constants,
            shares_graphs=shares_graphs,
            stashes_values=shares_graphs or self.probe.stashes.exist,
            needs_retaining=shares_graphs,
            stages_share_graphs=shares_graphs or late is not None,
            written_leaves=[x for x, version in pairs if version is None and x.is_leaf],
            context=copy_context(),
            default_device=torch.get_default_device(),
            parametrizations=parametrization_cache(),
            late=late,
        )


def _same(tensor: Tensor) -> Tensor:
    return tensor


class Inspector:
    """Is shown a solve's first evaluation. This one only passes it on to any `inner` one.

    With an inspector, every member of z requires grad in that evaluation, so that its graph is as
    large as a replay's.
    """

    inner: Inspector | None = None

    def watch(self, invoke: Invoke, transform: Transform | None, t: Tensor, z: State) -> State:
        if self.inner is not None:
            return self.inner.watch(invoke, transform, t, z)
        return transform(invoke, t, z) if transform else invoke(t, z)

    def read_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        pass

    def read_other_graph(self, found: Survey, captured: Iterable[Tensor]) -> None:
        """The same for the first call of each `OtherFunction`."""


@dataclass(frozen=True)
class Recording:
    """All that it takes to call a field again."""

    field: Field
    effects: SideEffects
    precision: Precision
    tensors: list[Tensor]
    """The tensors that the field used and that require grad."""
    versions: list[int | None]
    """Their version counters after the forward pass; None for those that the field writes."""
    constants: set[int]
    """The ids of the captured tensors that required no grad."""
    shares_graphs: bool
    """Whether an evaluation may use a graph that is not its own, such as a cached value's."""
    stashes_values: bool
    """Whether a differentiable value, such as a logged one, may outlive the call that made it."""
    needs_retaining: bool
    """Whether a replay may run into a graph that the caller can still differentiate."""
    stages_share_graphs: bool
    """Whether the stages of a replayed step may share a value that the field has cached."""
    written_leaves: list[Tensor]
    """The leaves among `tensors` that the field writes into. A replay puts their values back."""
    context: Context
    """With `default_device`, what the thread of a backward pass would otherwise lack."""
    default_device: torch.device
    parametrizations: object = None
    """The cache of `parametrize.cached()`, if the forward pass ran inside that."""
    late: LateValues | None = None
    allows_stand_ins: bool = True
    """False if the forward pass has kept graphs, since those hold the field's own tensors."""
    draws_elsewhere: bool = False
    """Whether it has been seen to draw from Python's or NumPy's global generator."""
    given: int = 0
    """How many of `tensors`, the last ones, are not the field's but are given to it by the tape.

    A solve has one that carries the gradients of its times, and a scan has those in its `xs`.
    """

    @property
    def field_tensors(self) -> list[Tensor]:
        return self.tensors[: len(self.tensors) - self.given]

    def with_given(self, tensors: list[Tensor]) -> Recording:
        return replace(
            self,
            tensors=[*self.tensors, *tensors],
            versions=[*self.versions, *versions(tensors)],
            given=len(tensors),
        )


class Precision:
    """Remembers the forward pass's autocast and kernel settings, and its coarsest dtype.

    A replay runs under the same settings. The dtypes tell `Check` how much rounding to allow.
    """

    def __init__(self, layout: Layout) -> None:
        self._device_types = [
            kind for kind in {"cpu", layout.device.type} if torch.amp.is_autocast_available(kind)
        ]
        self._autocast = self._autocast_now()
        self._attention = _attention_backends()
        self._flags = _flags()
        self._device = layout.device
        self.eps = coarsest_eps(layout.working_dtypes)
        """The precision of the solver's own arithmetic."""
        self.low_eps = coarsest_eps([*layout.dtypes, *self._autocast.values()])
        """The coarsest precision in use."""

    @property
    def allowance(self) -> float:
        """How far a replayed step may end from the recorded one, relative to the change in z."""
        return max(math.sqrt(self.eps), 2 * self.low_eps)

    def read_graph(self, found: Survey) -> None:
        """Update `low_eps` from the dtypes in a graph, since the field may cast down by itself."""
        dtypes = {dtype for dtype, _ in result_types(found.nodes)}
        names = (node.name() for node in found.nodes) if torch.float32 in dtypes else ()
        self.low_eps = max(self.low_eps, coarsest_eps(dtypes), tf32_eps(names, self._device))

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """Enable the forward pass's kernels. Some of the others have no second derivative."""
        with ExitStack() as stack:
            if _attention_backends() != self._attention:
                stack.enter_context(sdpa_kernel(self._attention))
            flags = _flags()
            if flags != self._flags:
                stack.callback(_set_flags, flags)
                _set_flags(self._flags)
            yield

    def autocast_differs(self) -> bool:
        return self._autocast_now() != self._autocast

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Autocast as it was in the forward pass."""
        with ExitStack() as stack:
            for kind in self._device_types:
                dtype = self._autocast.get(kind)
                if dtype is not None or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            yield

    def _autocast_now(self) -> dict[str, torch.dtype]:
        enabled = filter(torch.is_autocast_enabled, self._device_types)
        return {kind: torch.get_autocast_dtype(kind) for kind in enabled}


@contextmanager
def uncached_casts() -> Iterator[None]:
    """Disable autocast's cache, which would reuse casts made without grad when grad is on."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class _FastPath:
    """The flag is process-wide, so the first user clears it and the last one restores it."""

    lock = threading.Lock()
    users = 0
    was_enabled = True


@contextmanager
def without_inference_kernels() -> Iterator[None]:
    """Disable attention's fast path, which runs without grad and treats padding differently."""
    with _FastPath.lock:
        if not _FastPath.users:
            _FastPath.was_enabled = torch.backends.mha.get_fastpath_enabled()
        _FastPath.users += 1
        torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        with _FastPath.lock:
            _FastPath.users -= 1
            if not _FastPath.users:
                torch.backends.mha.set_fastpath_enabled(_FastPath.was_enabled)


def _flags() -> list[object]:
    return list(starmap(getattr, _FLAGS))


def _set_flags(values: list[object]) -> None:
    for (owner, name), value, now in zip(_FLAGS, values, _flags(), strict=True):
        if value != now:
            setattr(owner, name, value)


def _attention_backends() -> list[SDPBackend]:
    flags = torch.backends.cuda  # they hold for the CPU too
    enabled = {
        SDPBackend.MATH: flags.math_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
    }
    return [backend for backend, is_enabled in enabled.items() if is_enabled]
