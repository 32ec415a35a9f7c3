"""The field of the backward pass: it evaluates as the forward pass did, and sums the gradients."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import repeat
from weakref import ref

import torch
from torch import Tensor

from aca._errors import ReplayError
from aca._field.field import without_graph
from aca._field.recorder import Recording, uncached_casts, without_inference_kernels
from aca._field.row_gradients import LONG_TABLE, sparse_gradients
from aca._torch.autograd import (
    hooks_muted,
    node_number,
    owns_memory,
    parametrizations_from,
    pull_back,
    versions,
)
from aca._torch.graphs import (
    Edge,
    diverting,
    edge_of,
    edges_behind,
    inputs_of,
    leaves_of,
    place_of,
    survey,
)
from aca._torch.messages import is_freed_graph_error
from aca._torch.transforms import is_batched
from aca.solvers.algebra import Scalar, State, as_float
from aca.solvers.stepper import Transform, VectorField

Cotangents = list[Tensor | None]
"""One per tensor. None stands for zero, and costs nothing."""


Receiver = Callable[[int, Tensor], None]
"""Is given a tensor's index in the totals, and a share of its gradient. It must not write to it."""

LARGE_GRADIENTS = 2**20
"""Bytes. Above this, a second copy of the gradients costs more than avoiding it does."""
LEFT_TO_AUTOGRAD = 256 * 1024
"""Bytes. Autograd always sums the shares of the smallest tensors, up to this size in all."""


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
        self.totals = Totals(self.targets)
        """The gradient of each target so far."""
        self._receive: Receiver = self.totals.add
        self.wanted = [i for i, x in enumerate(self.targets) if wanted[i] and x.requires_grad]
        """The places of the targets that get gradients."""
        self._wanted = {id(self.targets[i]): i for i in self.wanted}
        self._stops = {edge_of(x): x for x in self.targets if x.grad_fn is not None}
        self._entangled = entangled([self.targets[i] for i in self.wanted])
        sizes = {i: self.targets[i].numel() * self.targets[i].itemsize for i in self.wanted}
        self.gradient_bytes = sum(sizes.values())
        self._diverted: dict[Edge, int] = {}
        """The targets whose shares are taken from the graph as they appear, by their places."""
        if self.gradient_bytes > LARGE_GRADIENTS and not self._entangled:
            self._diverted = _places_of_large(self.targets, sizes)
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
        self._refuse_survivors()

    @property
    def diverts(self) -> bool:
        """Whether `pull` adds to the totals while autograd is still running."""
        return bool(self._diverted)

    def _taking_rows(self) -> AbstractContextManager[None]:
        """Meanwhile a read of a few rows of a long table has a sparse gradient."""
        if max(map(Tensor.numel, self.targets), default=0) <= LONG_TABLE:
            return nullcontext()
        return sparse_gradients(self._wanted if self._takes_rows else {}, self.totals.tables)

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

    def pull(
        self,
        results: State,
        cotangents: Cotangents,
        inputs: State,
        retain: bool = False,
        watch: Receiver | None = None,
        *,
        step: int,
        adds: bool = True,
        leaves: State | None = None,
    ) -> Cotangents:
        """Pull cotangents back to `inputs`, and add the field's own gradients to `totals`.

        Args:
            results: They have a graph, which is freed unless `retain` is set.
            cotangents: One for each result.
            inputs: The tensors whose cotangents are returned.
            retain: Whether the graph will be needed again.
            watch: Is shown each share of the field's gradients.
            step: The step's number, for messages.
            adds: If false, only `watch` gets the shares, and the totals are left alone.
            leaves: The tensors at which the graph begins, if those are known.

        `watch` and `adds` also hold for any pull that the graph makes while it runs.
        """
        results, of_results = with_cotangents(results, cotangents)
        if not results:
            return [None] * len(inputs)
        outer_receiver = self._receive
        if watch is not None:
            self._receive = partial(_both, watch, outer_receiver) if adds else watch
        try:
            if self._diverted:
                return self._pull_diverting(results, of_results, inputs, retain, step)
            reached = leaves or inputs_of(results, self._stops)
            return self._pull(results, of_results, inputs, retain, step, reached)
        finally:
            self._receive = outer_receiver

    def _pull_diverting(
        self, results: State, of_results: State, inputs: State, retain: bool, step: int
    ) -> Cotangents:
        """Autograd would sum a whole copy of the gradients before it returned any of them."""
        reached, nodes, _ = survey(results, self._stops, first_node=0)
        with diverting(nodes, self._diverted, self._receive):
            return self._pull(results, of_results, inputs, retain, step, reached)

    def _pull(
        self,
        results: State,
        of_results: State,
        inputs: State,
        retain: bool,
        step: int,
        reached: State,
    ) -> Cotangents:
        """One call of autograd. `reached` has the tensors at which the graph begins."""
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
        for i, share in zip(wanted, of_own, strict=True):
            if share is not None:
                self._receive(i, share)
        return list(found[: len(inputs)])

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


def _both(first: Receiver, second: Receiver, i: int, share: Tensor) -> None:
    first(i, share)
    second(i, share)


def _places_of_large(targets: State, sizes: dict[int, int]) -> dict[Edge, int]:
    """The places in a graph of the targets that have `sizes`, except for the smallest.

    Diverting a share costs a call of Python, which a small network would notice.
    """
    places = {}
    total = 0
    for i in sorted(sizes, key=sizes.__getitem__):
        total += sizes[i]
        if total > LEFT_TO_AUTOGRAD and targets[i].layout == torch.strided:
            places[place_of(targets[i])] = i
    return places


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


# The gradients of the field's tensors, summed over a backward pass in one copy.
#
# A *share* is the part of a gradient that one operation, or one step, contributes. Each share is
# added to its total as soon as it appears. A step that may yet fail its check is summed apart,
# since subtracting a share of 1e30 would not restore the total.


class Totals:
    """One running sum for each of `tensors`, in at least single precision."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.sums: list[Tensor | None] = [None] * len(tensors)
        self.tables: set[int] = set()
        """The indices of the long tables, whose sparse shares add up to a dense gradient."""
        self.open_share: Share | None = None
        """While this is set, `add` adds to it and leaves the sums alone."""
        self._tensors = tensors
        self._owned: set[int] = set()
        """The indices of the sums that were made here. A first share may be in use elsewhere."""

    def add(self, i: int, share: Tensor) -> None:
        if self.open_share is not None:
            self.open_share.add(i, share)
            return
        total = self.sums[i]
        is_large = share.numel() * share.itemsize > LEFT_TO_AUTOGRAD
        if total is not None:
            is_ours = i in self._owned or (is_large and owns_memory(total))
            self.sums[i] = _sum(total, share, in_place=is_ours)
            self._owned.add(i)
            return
        dtype = torch.promote_types(share.dtype, torch.float32)
        if i in self.tables and share.is_sparse:
            self.sums[i] = torch.zeros_like(self._tensors[i], dtype=dtype).add_(share)
        elif is_large and not is_batched(share):
            # `owns_memory` counts tensors, so the sum must be one of its own, and hold no base.
            self.sums[i] = share.detach().to(dtype)
        else:
            self.sums[i] = share.to(dtype)

    def apart(self) -> Share:
        """A context in which all that is added goes into a share, until `accept` is given that."""
        return Share(self)

    def ignoring(self) -> Share:
        """A context in which all that is added is dropped."""
        return _Ignored(self)

    def accept(self, share: Share) -> None:
        """Add a share that was summed apart. Its tensors are freed one by one."""
        self.sums = share.sums
        while share.parts:
            self.add(*share.parts.popitem())

    def clear(self) -> None:
        self.sums = [None] * len(self.sums)
        self._owned.clear()

    def take(self) -> list[Tensor | None]:
        """Hand over the sums, each in its tensor's dtype. They are cast and freed one by one."""
        sums = self.sums
        self.clear()
        for i, tensor in enumerate(self._tensors):
            total = sums[i]
            if total is not None and total.dtype != tensor.dtype:
                sums[i] = total.to(tensor.dtype)
        return sums


class Share:
    """Gradients that are summed apart from the totals, each in its tensor's own dtype."""

    def __init__(self, totals: Totals) -> None:
        self.parts: dict[int, Tensor] = {}
        self.sums = totals.sums
        """The sums that go with this share. A compiled step does not add: it replaces them."""
        self._totals = totals
        self._owned: set[int] = set()
        """As in `Totals`."""

    def __enter__(self) -> Share:
        self._outer = self._totals.open_share
        self._totals.open_share = self
        self._totals.sums = list(self.sums)
        return self

    def __exit__(self, *_: object) -> None:
        totals = self._totals
        totals.open_share = self._outer
        sums_before = self.sums
        self.sums = totals.sums
        totals.sums = sums_before

    def add(self, i: int, share: Tensor) -> None:
        part = self.parts.get(i)
        if part is None:
            self.parts[i] = share
        else:
            self.parts[i] = _sum(part, share, in_place=i in self._owned)
            self._owned.add(i)


class _Ignored(Share):
    def add(self, i: int, share: Tensor) -> None:
        pass


def _sum(total: Tensor, share: Tensor, in_place: bool) -> Tensor:
    if total.layout != torch.strided:
        return share.to(total.dtype) + total
    return total.add_(share) if in_place else total + share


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
    given = tensors[len(recording.field_tensors) :]
    computed = [x for x in tensors if x.grad_fn is not None]
    held = [x for x in computed if id(x) in captured.slots]
    swapped = set(map(id, [*given, *filter(captured.is_only_in_root, held)]))
    if history is not None:
        swapped.update(map(id, leaves_of([*history, *computed])))
        return [_alias(x) if id(x) in swapped else x for x in tensors]
    others = [x for x in tensors if id(x) not in swapped and x.requires_grad]
    swapped.update(id(x) for x in entangled(others) if id(x) in captured.slots)
    if not recording.allows_stand_ins:
        swapped = set(map(id, given))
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
