"""What each value of one trial evaluation depends on, and which of its operations may jump."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import count
from typing import NamedTuple, TypeGuard
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from aca._field.field import Field
from aca._field.jumps import Operation
from aca._field.reach import Slot
from aca._field.state import flatten
from aca._field.trial import TrialEvaluator
from aca._field.watchers import Arguments, FunctionWatcher, Keywords, TorchCall
from aca._problem.defaults import units
from aca._problem.generic_point import LATER
from aca._problem.problem import Problem
from aca._signal import Signal
from aca._switches.holding import Site, run_held
from aca._switches.timed import Line, TimedSwitch, lines_for
from aca._torch.autograd import base_of, inside_custom_function
from aca._torch.host import is_vmapped
from aca._torch.transforms import has_graph, transforms_active
from aca.solvers.algebra import Number, State, noise_like


class Origin(NamedTuple):
    """What a tensor was computed from."""

    formula: int
    """A hash of the operations and constants. It shows whether a branch has any effect."""
    on_time: bool = False
    on_state: bool = False
    is_time: bool = False
    """Whether it is `t` itself, perhaps in another shape or dtype."""
    is_detached: bool = False
    """Whether it has a part that was computed from the state, and then detached."""
    is_random: bool = False
    is_clamped: bool = False
    """Whether it may stay exactly at a bound, as a ReLU does at zero."""
    is_selected: bool = False
    """Whether its shape depends on a mask that may change."""
    sites: frozenset[Site] = frozenset()
    has_time: bool = False
    """Whether `t` has any say in it, also by way of a comparison."""
    needs_field: bool = False
    """Whether it takes more than `t`, constants and the tracer's lines to compute it."""

    def constant(self) -> Origin:
        """The origin of a value that stays the same between its jumps, as an index does."""
        return self._replace(on_time=False, on_state=False, is_time=False, is_clamped=False)


class Seen(NamedTuple):
    """An operation whose branch depends on the time or the state."""

    operation: Operation
    held: Tensor
    on_time: bool
    on_state: bool
    is_learned: bool
    """Whether a tensor that requires grad decides it. The state counts as one."""
    of_signal: bool
    is_clamped: bool
    is_selected: bool
    timed: TimedSwitch | None
    """Given if it depends on time alone."""


class Trace(NamedTuple):
    """One trial evaluation, and the origin of its slope."""

    slope: State
    formula: int
    is_detached: bool
    """Whether the slope has a part that the user has cut off from the state's gradient."""
    sites: frozenset[Site]
    """The sites whose results enter the slope."""
    flags: dict[Slot, bool | int | str]
    """The bools, integers and strings that the call has put into the field's variables."""
    tracer: Tracer

    @property
    def ungraded(self) -> list[Tensor]:
        """Values of the state whose gradient the user supplies, or has cut."""
        return self.tracer.ungraded + (self.tracer.detached if self.is_detached else [])


class Tracing:
    """Evaluates the field on a line through a generic point, and leaves no trace of that.

    The start itself would not do: a jump that is proportional to the state vanishes at zero.
    """

    def __init__(self, problem: Problem, slope: State) -> None:
        self._field = problem.field
        self._trial = TrialEvaluator(problem.field)
        self.eps = problem.field.traits.eps
        start = self._field.time(problem.timeline.first_time()).detach()
        span = (problem.finite_span() * problem.timeline.direction).to(start.dtype)
        self._start = [*(x.detach() for x in problem.z0), start]

        # The line goes through `_point`, along `_way`. Like `_start`, they have the time last.
        sizes = [
            torch.where(x == 0, 0.1 * unit.nan_to_num(1, 1), x.abs())
            for x, unit in zip(self._start, units(problem, slope), strict=False)
        ]
        noise = noise_like([*sizes, *sizes])
        offsets = [0.1 * size * x.abs() for size, x in zip(sizes, noise, strict=False)]
        offsets.append(LATER * span)
        self._point = [x + y for x, y in zip(self._start, offsets, strict=True)]
        self._way = [0.1 * size * x for size, x in zip(sizes, noise[len(sizes) :], strict=True)]
        self._way.append(0.1 * span)

    def at(self, s: Number, forced: Mapping[Site, Tensor]) -> Trace:
        """`s` is the position on the line. A step of 1 changes each input by about a tenth."""
        *z, t = (x + s * way for x, way in zip(self._point, self._way, strict=True))
        return trace_call(self._trial, self._field, t, z, forced)

    def slope_after(self, earlier: Mapping[Site, Tensor], forced: Mapping[Site, Tensor]) -> State:
        """The slope at position 0, straight after a call that had the `earlier` held values."""

        def twice(t: Tensor, z: State) -> State:
            for held in (earlier, forced):
                with FunctionWatcher(Tracer(t, z, held)):
                    slope = self._field.invoke(t, z)
            return slope

        *z, t = self._point
        with self._trial.generators_preserved(), torch.inference_mode(False), torch.enable_grad():
            return self._trial.evaluate(t.clone(), [x.clone() for x in z], twice)

    def at_time(self, t: float) -> Trace:
        *z, start = self._start
        return trace_call(self._trial, self._field, torch.full_like(start, t), z, {})

    def move_to_start(self) -> None:
        self._point = self._start


def trace_call(
    trial: TrialEvaluator,
    field: Field,
    t: Tensor,
    z: State,
    forced: Mapping[Site, Tensor],
    keeps_ungraded: bool = False,
) -> Trace:
    """Trace one call of the field, with the `forced` sites held at the given values.

    `Trace.ungraded` is empty without `keeps_ungraded`, since those values may be large.
    """
    # `invoke` fills these, before the trial undoes the call's effects.
    tracers: list[Tracer] = []
    origins: list[Origin] = []
    flags: dict[Slot, bool | int | str] = {}

    def invoke(t: Tensor, z: State) -> State:
        tracers.append(Tracer(t, z, forced, keeps_ungraded))
        with FunctionWatcher(tracers[0]):
            slope = field.invoke(t, z)
        origins.extend(map(tracers[0].origin, slope))
        for slot in trial.changed_slots():
            value = slot.place.get(slot.key)
            if isinstance(value, bool | int | str):
                flags[slot] = value
        return slope

    with (
        trial.generators_preserved(),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        slope = trial.evaluate(t.clone(), [x.clone() for x in z], invoke)
    return Trace(
        slope=slope,
        formula=hash(tuple(x.formula for x in origins)),
        is_detached=any(x.is_detached for x in origins),
        sites=frozenset().union(*(x.sites for x in origins)),
        flags=flags,
        tracer=tracers[0],
    )


class Tracer:
    """Follows one evaluation, which must run with grad. It holds only the `forced` sites."""

    def __init__(
        self, t: Tensor, z: State, forced: Mapping[Site, Tensor], keeps_ungraded: bool = False
    ) -> None:
        self.seen: dict[Site, Seen] = {}
        self.signals: dict[Signal, bool] = {}
        """The signals that are read at `t`, and whether the value read jumps at their knots."""
        self.ungraded: list[Tensor] = []
        """Values that are computed from the state without grad."""
        self.detached: list[Tensor] = []
        """Values that depend on the state only by way of a `detach`."""
        self.indices: list[TimedSwitch] = []
        """The indices that it computes from time alone."""
        self._has_exported_time = False
        """Whether it has read a number that depends on `t` into Python, where that may become one
        of the constants of a later line."""
        self.branches: list[frozenset[Site]] = []
        """For each Python branch on a tensor, the sites that have a say in it."""
        self._forced = forced
        self._keeps_ungraded = keeps_ungraded
        self._dtype = t.dtype
        self._origins = {id(x): Origin(i, on_state=True, needs_field=True) for i, x in enumerate(z)}
        self._origins[id(t)] = Origin(-1, on_time=True, is_time=True, has_time=True)
        self._t = t
        self._makers: defaultdict[int, list[Line]] = defaultdict(list)
        """By id, the lines that have made or written a tensor from `t` and constants."""
        self._line_numbers = count()
        # Python reuses the id of a tensor that has died, so an origin counts only while it lives.
        self._alive = WeakValueDictionary({id(x): x for x in [t, *z]})
        self._counts: Counter[Site] = Counter()
        self._latest: Site | None = None
        """The site that the current call has added to `seen`, if any."""
        self._written: dict[int, Tensor] = {}

    def origin(self, value: object) -> Origin:
        if isinstance(value, Tensor):
            # A write into a tensor changes its views too.
            base = base_of(value)
            identity = id(base) if id(base) in self._written else id(value)
            if identity in self._alive:
                return self._origins[identity]
            return Origin(identity)
        if isinstance(value, np.ndarray):
            return Origin(hash(value.tobytes()))
        if isinstance(value, int | float | str | slice):
            return Origin(hash(repr(value)))
        return Origin(0)

    def __call__(self, call: TorchCall) -> object:
        facts = call.facts
        args = call.args
        origin = self._combined(call)
        if call.exports_values:
            self.branches.append(origin.sites)
            self._has_exported_time |= origin.has_time and facts.name != "__bool__"
        if facts.makes_index and origin.on_time and not args[0].requires_grad:
            self.indices += filter(None, [self._timed("long", args, {}, origin, is_lookup=True)])
        self._call = (call, origin)  # for `_note`
        self._latest = None
        result = run_held(self._counts, self._note, call)
        if (site := self._latest) is not None:
            origin = origin._replace(sites=origin.sites | {site})
            if self.seen[site].operation.is_constant:
                origin = origin.constant()
        if facts.clamps:
            origin = origin._replace(is_clamped=True)

        if self._keeps_ungraded:
            self._note_ungraded(call, origin, flatten(result))

        # The results get that origin, and so does a tensor that the call has written into.
        written = []
        if facts.is_in_place and args and isinstance(args[0], Tensor):
            written = [args[0], base_of(args[0])]
        if origin.has_time and not origin.needs_field:
            line = Line(next(self._line_numbers), call, flatten(result))
            for made in filter(torch.is_tensor, line.results):
                self._makers[id(made)].append(line)
        self._written.update({id(x): x for x in written if x is not None})
        for x in [*flatten(result), *written]:
            if isinstance(x, Tensor):
                is_discrete = not (x.is_floating_point() or x.is_complex())
                self._origins[id(x)] = origin.constant() if is_discrete else origin
                self._alive[id(x)] = x
        return result

    def _note_ungraded(self, call: TorchCall, origin: Origin, results: list[object]) -> None:
        if origin.is_detached and not origin.on_state:
            self.detached += [x.float() for x in results if _is_real(x)]
        if torch.is_grad_enabled() or not origin.needs_field:
            return
        # A mask that is made under `no_grad` has lost nothing, and so does not count.
        is_mask = call.may_jump or not origin.on_state
        if inside_custom_function() or not is_mask:
            self.ungraded += [x for x in results if isinstance(x, Tensor) and x.is_floating_point()]

    def _combined(self, call: TorchCall) -> Origin:
        """The origin of the call's result, from those of its operands."""
        facts = call.facts
        name = facts.name
        operands = call.operands
        origins = list(map(self.origin, operands))
        formula = hash((name, *(x.formula for x in origins)))
        is_random = any(x.is_random for x in origins) or _draws(call)
        if facts.reads_only_shape:
            origins = origins[1:]
        on_state = any(x.on_state for x in origins)
        on_time = any(x.on_time for x in origins)
        is_time = facts.has_same_values and origins[0].is_time
        is_detached = any(x.is_detached for x in origins)
        if facts.detaches:
            is_detached = is_detached or on_state
            on_state = False
            on_time = False
        is_clamped = any(x.is_clamped for x in origins) and not facts.mixes  # no exact plateau
        has_mask = facts.selects and any(
            origin.sites and x.dtype == torch.bool
            for x, origin in zip(operands[1:], origins[1:], strict=True)
        )
        is_selected = has_mask or (name != "__setitem__" and any(x.is_selected for x in origins))
        sites = frozenset().union(*(x.sites for x in origins))
        # A line is run again on new tensors, and must not write into one that the field holds.
        is_unrepeatable = facts.is_in_place and not (
            origins[0].has_time and base_of(operands[0]) is None and name != "__setitem__"
        )
        return Origin(
            formula=formula,
            on_time=on_time,
            on_state=on_state,
            is_time=is_time,
            is_detached=is_detached,
            is_random=is_random,
            is_clamped=is_clamped,
            is_selected=is_selected,
            sites=sites,
            has_time=any(x.has_time for x in origins),
            needs_field=is_random or is_unrepeatable or any(x.needs_field for x in origins),
        )

    def _timed(
        self, name: str, args: Arguments, kwargs: Keywords, origin: Origin, is_lookup: bool
    ) -> TimedSwitch | None:
        if origin.needs_field or transforms_active():
            return None
        lines = lines_for([args, kwargs], self._makers)
        return TimedSwitch(self._t, lines, name, args, kwargs, is_lookup, origin.formula)

    def _note(self, site: Site, operation: Operation) -> Tensor | None:
        """A `Choose`. It adds the operation to `seen` if its branch may change during the solve."""
        call, origin = self._call
        name = call.facts.name
        args = call.args
        timed = None
        if not call.facts.is_in_place:
            is_index = operation.is_lookup and name != "knots_until"
            timed = self._timed(name, args, call.kwargs, origin, is_index)
        is_learned = origin.on_state or transforms_active()
        is_learned |= any(x.requires_grad for x in operation.operands)
        of_signal = name == "knots_until"
        if of_signal:
            times, t, signal, jumps = args
            moves = is_vmapped(times) or (jumps and has_graph(times))
            jumps |= has_graph(times)  # with learned knots, the gradient's integrand jumps
            if self.origin(t).is_time and not moves:
                self.signals[signal] = self.signals.get(signal, False) or jumps
                return None
        elif operation.is_lookup and not is_learned:
            self.indices += [timed] if timed and origin.on_time else []
            return None
        # Inside a custom Function or `no_grad`, the user has taken the gradient over.
        if not ((origin.on_state or origin.on_time) and torch.is_grad_enabled()):
            return None
        if origin.is_random:  # there is no one time at which it changes
            return None
        held = self._forced.get(site, operation.natural().to(self._dtype))
        self.seen[site] = Seen(
            operation=operation,
            held=held,
            on_time=origin.on_time,
            on_state=origin.on_state,
            is_learned=is_learned,
            of_signal=of_signal,
            is_clamped=origin.is_clamped,
            is_selected=origin.is_selected,
            timed=None if self._has_exported_time else timed,
        )
        self._latest = site
        return self._forced.get(site)


def _is_real(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and not x.is_complex() and x.layout == torch.strided


def _draws(call: TorchCall) -> bool:
    """Whether the call draws random numbers."""
    if not call.facts.may_draw:
        return False
    if "drop" in call.facts.name:
        # Dropout is told whether it is in training mode, by the only flag that is true.
        return any(x is True for x in call.operands)
    return True
