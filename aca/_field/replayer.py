"""The field of the backward pass: it evaluates as the forward pass did, and sums the gradients."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import repeat
from typing import NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.linalg import vector_norm

from aca._errors import ReplayError
from aca._field.field import without_graph
from aca._field.recorder import Precision, Recording, uncached_casts, without_inference_kernels
from aca._field.row_gradients import LONG_TABLE, sparse_gradients
from aca._torch.autograd import (
    hooks_muted,
    node_number,
    parametrizations_from,
    pull_back,
    versions,
)
from aca._torch.graphs import edge_of, edges_behind, inputs_of, leaves_of, place_of
from aca._torch.messages import is_freed_graph_error
from aca.solvers.algebra import Scalar, State, as_float
from aca.solvers.stepper import Transform, VectorField

Cotangents = list[Tensor | None]
"""One per tensor. None stands for zero, and costs nothing."""


class Pulled(NamedTuple):
    """The result of a pullback."""

    cotangent: Cotangents
    """Of its inputs."""
    gradients: Cotangents
    """Of the field's tensors."""


class Replayer:
    """The field of one backward pass, for use inside `replaying`.

    Args:
        recording: What the forward pass has learned of the field.
        wanted: For each of `recording.tensors`, whether it gets a gradient.
        history: Under `create_graph`, z0 with its graph. Otherwise None.
    """

    def __init__(self, recording: Recording, wanted: Sequence[bool], history: State | None) -> None:
        self.recording = recording
        self.effects = recording.effects
        self.field = recording.field
        self.targets = choose_targets(recording, history)
        """What the replayed graphs hold in place of each of `recording.tensors`."""
        self.totals: Cotangents = [None] * len(self.targets)
        """The gradient of each target so far."""
        self._saved_totals: Cotangents | None = None
        self._tables: set[int] = set()
        """The places of the long tables whose gradients come as a few rows at a time."""
        self._pending_rows: list[tuple[int, Tensor]] = []
        self.wanted = [i for i, x in enumerate(self.targets) if wanted[i] and x.requires_grad]
        """The places of the targets that get gradients."""
        self._wanted = {id(self.targets[i]): i for i in self.wanted}
        self._stops = {edge_of(x): x for x in self.targets if x.grad_fn is not None}
        self._entangled = entangled([self.targets[i] for i in self.wanted])
        self._known = recording.constants | set(map(id, [*self.targets, *recording.tensors]))
        self._unknown_leaves: list[tuple[int, ref[Tensor]]] = []
        self._past_inputs: list[tuple[int, ref[Tensor]]] = []
        """These two have tensors that must have died by the end, each with its step."""
        self._retains = recording.needs_retaining
        self._takes_rows = history is None and not self._entangled
        self._evaluate: VectorField = self.field.evaluate
        if recording.precision.autocast_differs():
            self._evaluate = partial(_under_autocast, recording)

    @contextmanager
    def replaying(self) -> Iterator[None]:
        recording = self.recording
        _check_versions(recording)
        pairs = list(zip(recording.tensors, self.targets, strict=True))
        stand_ins = {id(real): target for real, target in pairs if real is not target}
        real = [x for x, target in pairs if x is target or x.grad_fn is None]
        device = recording.default_device
        with (
            # `get_default_device` would also name one that `backward` has suspended.
            nullcontext() if device == torch.empty(0).device else device,
            torch.autograd.set_multithreading_enabled(False),  # hooks are muted in this thread only
            self.effects.rewound(stand_ins),
            recording.precision.kernels(),
            parametrizations_from(recording.parametrizations),
            hooks_muted(real),
            left_as_they_are(recording, real),
            self._taking_rows(),
            uncached_casts(),
            without_inference_kernels(),
        ):
            yield
        self._add_pending_rows()
        self._refuse_survivors()

    def _taking_rows(self) -> AbstractContextManager[None]:
        """Meanwhile a read of a few rows of a long table has a sparse gradient."""
        if max(map(Tensor.numel, self.targets), default=0) <= LONG_TABLE:
            return nullcontext()
        return sparse_gradients(self._wanted if self._takes_rows else {}, self._tables)

    def __call__(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """Evaluate in the grad mode of the caller, on members that require grad."""
        try:
            if self.effects.generators.any_drawn:
                return self._evaluate_drawing(partial(self._evaluate, t, z, transform))
            return self._evaluate(t, z, transform)
        except (AttributeError, LookupError, StopIteration, TypeError) as error:
            raise ReplayError(
                f"Replaying the step at t={as_float(t):.6g}, func raised {error!r}, which it did "
                "not in the forward pass. It probably relies on something that its calls use up or "
                'replace. Make it independent of earlier calls, or pass gradient="backprop".'
            ) from error

    def _evaluate_drawing(self, evaluate: Callable[[], State]) -> State:
        generators = self.effects.generators
        if not generators.field_draws:  # it may have been another thread that drew
            before = self.effects.snapshot()
            if (slope := generators.unless_it_draws(evaluate)) is not None:
                return slope
            self.effects.restore(before)
        with generators.skipping_initialisations() if generators.initialisations else nullcontext():
            return evaluate()

    def values(self, t: Scalar, z: State, transform: Transform | None = None) -> State:
        """Evaluate for the value alone. Grad is on if the field may cache a value, or need it."""
        with torch.set_grad_enabled(self._retains):
            return without_graph(self(t, fresh_leaves(z), transform))

    def pull(self, results: State, cotangents: Cotangents, inputs: State, step: int) -> Cotangents:
        """Pull cotangents back to `inputs`, and add the field's own gradients to `totals`."""
        cotangent, gradients = self.pull_without_adding(results, cotangents, inputs, step=step)
        self.add(gradients)
        return cotangent

    def pull_without_adding(
        self,
        results: State,
        cotangents: Cotangents,
        inputs: State,
        retain: bool = False,
        *,
        step: int,
        leaves: State | None = None,
    ) -> Pulled:
        """Like `pull`, but return the field's gradients too, and leave `totals` alone.

        This frees the results' graph, unless `retain` is set. `step` is for messages. `leaves` are
        the tensors at which that graph begins, if those are known.
        """
        results, of_results = with_cotangents(results, cotangents)
        gradients: Cotangents = [None] * len(self.targets)
        if not results:
            return Pulled([None] * len(inputs), gradients)
        reached = leaves or inputs_of(results, self._stops)
        self.note_leaves(reached, inputs, step)
        if not self.recording.stashes_values:
            self._past_inputs = _alive(self._past_inputs)
            self._past_inputs += zip(repeat(step), map(ref, inputs))
        # A field may have a tensor for each step, so ask only for those that this step has used.
        used = self._wanted if self._entangled else dict.fromkeys(map(id, reached))
        wanted = [self._wanted[i] for i in used if i in self._wanted]
        own = list(map(self.targets.__getitem__, wanted))
        retains = retain or self._retains or bool(self._entangled)
        try:
            found = pull_back(results, of_results, [*inputs, *own], retains)
        except RuntimeError as error:
            if not is_freed_graph_error(error):
                raise
            raise ReplayError(
                f"Step {step} used a computed tensor whose graph is already freed. It is probably "
                "deep in a large container or a cache, and not used by func's first calls. Pass it "
                'in args, or pass gradient="backprop".'
            ) from error
        of_own = found[len(inputs) :]
        if self._entangled:
            by_id = dict(zip(map(id, own), of_own, strict=True))
            take_back_double_counts(by_id, own, self._entangled, create_graph=False)
            of_own = list(by_id.values())
        for i, gradient in zip(wanted, of_own, strict=True):
            gradients[i] = gradient
        return Pulled(list(found[: len(inputs)]), gradients)

    def add(self, gradients: Cotangents) -> None:
        saved = self._saved_totals
        for i, part in enumerate(gradients):
            if part is None:
                continue
            if i in self._tables and part.is_sparse:
                self._pending_rows.append((i, part))
            else:
                total = self.totals[i]
                is_saved = saved is not None and total is saved[i]
                self.totals[i] = _accumulate(total, part, in_place=not is_saved)
        if saved is None:
            self._add_pending_rows()

    def save_totals(self) -> None:
        """Remember the totals as they are now, for `roll_back`."""
        self._add_pending_rows()
        self._saved_totals = list(self.totals)

    def roll_back(self, to_start: bool = False) -> None:
        """Forget all that was added since `save_totals`, or all there is."""
        saved = None if to_start else self._saved_totals
        self.totals = list(saved or [None] * len(self.totals))
        self._pending_rows.clear()

    def _add_pending_rows(self) -> None:
        """They wait until no roll back can come, which saves copying the whole total first."""
        for i, rows in self._pending_rows:
            total = self.totals[i]
            if total is None:
                total = _accumulate(None, torch.zeros_like(self.targets[i]), in_place=False)
            self.totals[i] = _accumulate(total, rows, in_place=True)
        self._pending_rows.clear()

    def note_leaves(self, leaves: list[Tensor], inputs: State, step: int) -> None:
        """Remember the leaves that are not inputs, and that the forward pass did not see."""
        unknown = set(map(id, leaves)).difference(self._known, map(id, inputs))
        if unknown:
            self._unknown_leaves = _alive(self._unknown_leaves)
            owed = [leaf for leaf in leaves if id(leaf) in unknown and leaf.requires_grad]
            self._unknown_leaves += [(step, ref(leaf)) for leaf in owed]

    def _refuse_survivors(self) -> None:
        """The steps' inputs, and any leaf that a call made for itself, have died by now."""
        for generation in range(3):  # unless a cycle holds one; the youngest are quick to collect
            if not _alive(self._unknown_leaves + self._past_inputs):
                return
            gc.collect(generation)
        for step, _ in _alive(self._past_inputs):
            raise ReplayError(
                f"In step {step}, func kept a differentiable value where the forward pass could "
                "not find it, so a loss that uses the value would lose that part of its gradient. "
                'Detach it, make it a member of the state, or pass gradient="backprop".'
            )
        for step, reference in self._unknown_leaves:
            if (leaf := reference()) is not None:
                raise ReplayError(
                    f"Step {step} used a tensor of shape {list(leaf.shape)} that requires grad and "
                    "that the forward pass did not find, so its gradient would be lost. It is "
                    "probably deep in a large container, and not used by func's first calls. Pass "
                    'it in args, register it in a module, or pass gradient="backprop".'
                )


def _under_autocast(
    recording: Recording, t: Scalar, z: State, transform: Transform | None = None
) -> State:
    with recording.precision.autocast():
        return recording.field.evaluate(t, z, transform)


def fresh_leaves(tensors: Sequence[Tensor]) -> State:
    return [tensor.detach().requires_grad_() for tensor in tensors]


def filled(cotangent: Sequence[Tensor | None], like: State) -> State:
    return [
        torch.zeros_like(x) if part is None else part
        for part, x in zip(cotangent, like, strict=True)
    ]


def with_cotangents(results: State, cotangents: Cotangents) -> tuple[State, State]:
    """Those results that have both a graph and a cotangent, and their cotangents."""
    used = []
    of_results = []
    for result, cotangent in zip(results, cotangents, strict=True):
        if cotangent is not None and result.requires_grad:
            used.append(result)
            of_results.append(cotangent)
    return used, of_results


def _accumulate(total: Tensor | None, part: Tensor, in_place: bool) -> Tensor:
    """Add to a total of our own, which has at least single precision."""
    if total is None:
        return part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
    if total.layout == torch.strided:
        return total.add_(part) if in_place else total + part
    return part.to(total.dtype) + total


def _alive(entries: list[tuple[int, ref[Tensor]]]) -> list[tuple[int, ref[Tensor]]]:
    return [entry for entry in entries if entry[1]() is not None]


def _check_versions(recording: Recording) -> None:
    tensors = recording.tensors
    for tensor, then, now in zip(tensors, recording.versions, versions(tensors), strict=True):
        if then is not None and then != now:
            raise ReplayError(
                f"No step can be replayed: a tensor of shape {list(tensor.shape)} that func uses "
                "was modified by an inplace operation after the forward pass, most likely by "
                "optimizer.step(). Call backward() before changing it."
            )


# The tensors that a replay differentiates for, in place of those that the field used.
#
# A gradient must not run on through a non-leaf's history, or the caller's backward pass would count
# it again. Autograd stops there by itself, unless another of the field's tensors lies behind. Only
# then is the user's tensor swapped for a stand-in, since other threads would see that. If it is out
# of reach, what ran on is taken back instead.


def choose_targets(recording: Recording, history: State | None) -> State:
    """Under `create_graph`, stand-ins stay attached, and leaves behind z0 get one too."""
    tensors = recording.tensors
    captured = recording.effects.captured
    shift = tensors[len(recording.field_tensors) :]
    computed = [x for x in tensors if x.grad_fn is not None]
    held = [x for x in computed if id(x) in captured.slots]
    swapped = set(map(id, [*shift, *filter(captured.is_only_in_root, held)]))
    if history is not None:
        swapped.update(map(id, leaves_of([*history, *computed])))
        return [_alias(x) if id(x) in swapped else x for x in tensors]
    others = [x for x in tensors if id(x) not in swapped and x.requires_grad]
    swapped.update(id(x) for x in entangled(others) if id(x) in captured.slots)
    if not recording.allows_stand_ins:
        swapped = set(map(id, shift))
    return [x.detach().requires_grad_() if id(x) in swapped else x for x in tensors]


def entangled(tensors: State) -> State:
    """Those that were computed from another of them, the latest first."""
    computed = [x for x in tensors if x.grad_fn is not None]
    if not computed:
        return []
    behind = edges_behind(computed).intersection(map(place_of, tensors))
    if not behind:
        return []
    found = [x for x in computed if not behind.isdisjoint(edges_behind([x]))]
    return sorted(found, key=lambda x: -node_number(x.grad_fn))  # type: ignore[arg-type]


def take_back_double_counts(
    gradients: dict[int, Tensor | None], tensors: State, entangled: State, create_graph: bool
) -> None:
    """Take from the `tensors`' gradients, by id, what has come through one of the `entangled`."""
    for x in entangled:
        gradient = gradients.get(id(x))
        if gradient is None:
            continue
        others = [other for other in tensors if other is not x]
        parts = torch.autograd.grad(x, others, gradient, True, create_graph, allow_unused=True)
        for other, part in zip(others, parts, strict=True):
            total = gradients.get(id(other))
            if part is not None and total is not None:
                gradients[id(other)] = total - part


@contextmanager
def left_as_they_are(recording: Recording, real: State) -> Iterator[None]:
    """Undo what a replay adds to a retained gradient, and what it writes into a parameter."""
    retaining = [(x, x.grad) for x in real if x.retains_grad]
    written = [(x, x.detach().clone()) for x in recording.written_leaves]
    try:
        yield
    finally:
        for x, gradient in retaining:
            x.grad = gradient
        with torch.no_grad():
            for x, value in written:
                x.copy_(value)


def _alias(x: Tensor) -> Tensor:
    return x.view_as(x) if x.layout == torch.strided else x.clone()


class Check:
    """Compares each replayed step's end with the recorded one, and raises if they are far apart.

    On the CPU a mismatch raises `ReplayError` at once. On an accelerator the outcomes stay on the
    device, and `finish` reads them with a single synchronisation.
    """

    def __init__(self, precision: Precision, step_times: Sequence[float]) -> None:
        self._precision = precision
        self._step_times = step_times
        self._failed_step: Tensor | None = None

    def compare(self, step: int, z0: State, replayed: State, recorded: State, slack: float) -> None:
        """Check one step. `slack` scales the allowance, for when `recorded` was recomputed too."""
        on_cpu = recorded[0].is_cpu
        if on_cpu and all(map(torch.equal, replayed, recorded)):
            return
        missed = self._misses(z0, replayed, recorded, slack)
        if not on_cpu:
            earlier = -1 if self._failed_step is None else self._failed_step
            self._failed_step = torch.where(missed, step, earlier)
        elif missed:
            raise self._error(step)

    def finish(self) -> None:
        verdict = self._failed_step
        step = -1 if verdict is None or verdict.is_meta else int(verdict)
        if step >= 0:
            raise self._error(step)

    @torch.no_grad()
    def _misses(self, z0: State, replayed: State, recorded: State, slack: float) -> Tensor:
        # NaN compares false, so it passes and reaches the gradient, as GradScaler expects.
        length = vector_norm(_distances(recorded, z0))
        sizes = torch.stack([vector_norm(member) for member in recorded])
        allowed = self._precision.allowance * length + 2 * self._precision.eps * sizes
        return (_distances(replayed, recorded) > slack * allowed).any()

    def _error(self, step: int) -> ReplayError:
        t0, t1 = self._step_times[step : step + 2]
        return ReplayError(
            f"Step {step}, from t={t0:.6g} to {t1:.6g}, gave another result when the backward pass "
            "replayed it, so the gradient would be wrong. Likely causes: a tensor was changed "
            "after the forward pass (call backward() before optimizer.step()); func draws Python's "
            "or NumPy's random numbers (use torch's); or its result depends on a counter, or on "
            "state in a large container (pass that in args); or cuDNN draws an RNN's dropout masks "
            "(put nn.Dropout between single-layer RNNs, or set torch.backends.cudnn.enabled = "
            'False). gradient="backprop" replays nothing.'
        )


def _distances(a: State, b: State) -> Tensor:
    return torch.stack([vector_norm(x - y) for x, y in zip(a, b, strict=True)])
