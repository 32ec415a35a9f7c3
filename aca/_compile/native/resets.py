"""`on_jump` in the engine's terms.

It is recorded and lowered once for each index of `jump_t` that the solve uses, so it may look that
index up in anything. Each of these *variants* must make the same instructions. They differ only in
which constants their parameters are read from, such as the row of a table of doses.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aca._compile.cache import NotCompilable
from aca._compile.native.call import EngineProblem, constants
from aca._compile.native.lowering import Lowered, fill_in, lower, tensors_of
from aca._compile.native.pullback import nodes_between
from aca._compile.native.recheck import CallLog, contents, plain_autograd
from aca._compile.native.source import Function
from aca._compile.signature import LITERAL, UNSTEADY, Signature, record
from aca._errors import ReplayError
from aca._field.replayer import fresh_leaves
from aca._field.trial import TrialEvaluator
from aca._problem.problem import BatchedProblem, Problem
from aca._problem.span import NO_RESET
from aca._stepping.batched.finish import reset_call
from aca._torch.autograd import has_node_hooks
from aca.solvers.algebra import State, select

_CHANGES_FIELD = (
    "on_jump changes a value that func reads, which a compiled solve cannot follow. A trial call "
    "has changed it already, and that could not be undone. Set it back, and pass compile=False. Or "
    "keep the value in the state."
)


class Records(NamedTuple):
    """A trial call of `on_jump` for each variant. Both are empty if the solve has no reset."""

    indices: list[int]
    signatures: list[Signature]
    calls: int
    """How many of those are from real calls. The others are replays of the first."""

    def key(self) -> Hashable:
        """Equal keys give the same `Resets`."""
        # Variants that use the same tensor share a root, so that must be so again.
        numbers: dict[int, int] = {}
        keys = []
        for signature in self.signatures[: self.calls]:
            shared = [numbers.setdefault(id(x), len(numbers)) for x in signature.tensors]
            keys.append((signature.exact_key(), *shared))
        return tuple(self.indices), tuple(keys)


def has_pure_resets(problem: Problem) -> bool:
    """Whether `on_jump` is known to change nothing but the state, at every index."""
    if not isinstance(problem, BatchedProblem) or problem.timeline.resets is None:
        return False
    if problem.field.layout.device.type != "cpu":
        return False
    indices = [i for i in problem.timeline.resets.unique().tolist() if i != NO_RESET]
    with suppress(NotCompilable), plain_autograd():
        record_resets(problem, indices, is_new=True)
        return True
    return False


def record_resets(
    problem: Problem, indices: list[int], *, is_new: bool = False, with_lines: bool = False
) -> Records:
    """Call `on_jump` on the start, once for each index, and undo whatever that changes.

    One that `is_new` may write where no trial can see. That would show in what the field does.
    """
    if not indices:
        return Records([], [], calls=0)
    assert isinstance(problem, BatchedProblem)
    whiches = _as_passed(problem, indices)
    # An index that is a tensor cannot change which operations run, unless Python reads it.
    called = whiches[:1] if problem.timeline.batch_dims else whiches
    trial = TrialEvaluator(problem.field)
    if trial.uses_up_values():
        raise _not_native("a trial could use up the values of an iterator")
    conduct = _conduct(problem, trial) if is_new else None
    if is_new and _conduct(problem, trial) != conduct:
        raise NotCompilable(UNSTEADY)

    signatures = []
    with (
        torch.enable_grad(),
        trial.generators_preserved() as has_drawn,
        trial.bindings_preserved() as written,
        trial.arrays_preserved() as has_written_array,
        trial.buffers_preserved(),
    ):
        for which in called:
            signatures.append(_record(problem, which, with_lines))
            # At once, since the next index may put the old value back.
            if written() or has_written_array() or signatures[-1].counters:
                raise _not_native("it sets an attribute, a variable or an array")
            if is_new and _conduct(problem, trial) != conduct:
                raise ReplayError(_CHANGES_FIELD)
        if has_drawn():
            raise _not_native("it draws random numbers")
    with torch.enable_grad():
        signatures += [_replayed(signatures[0], whiches[0], x) for x in whiches[len(called) :]]
    return Records(indices, signatures, len(called))


def _as_passed(problem: BatchedProblem, indices: list[int]) -> list[Tensor | int]:
    """With `per_sample`, a sample that lacks an index gets 0, as one that is not due does."""
    resets = problem.timeline.resets
    assert resets is not None
    if not problem.timeline.batch_dims:
        return [*indices]
    table = resets.new_zeros((max(indices) + 1, resets.shape[1]))
    own = resets.clamp(min=0)
    table.scatter_(0, own, own)
    return [table[i].clone() for i in indices]


def _conduct(problem: Problem, trial: TrialEvaluator) -> object:
    """The field's calls of torch at the start, and the values of the tensors that it reads."""
    log = CallLog()
    with torch.enable_grad(), trial.generators_preserved():
        trial.evaluate(
            problem.timeline.first_time(), problem.z0, partial(log.run, problem.field.invoke)
        )
    return log.entries, [contents(log.values[n]) for n in log.captured]


def _replayed(first: Signature, old: object, new: Any) -> Signature:
    """The signature of the same operations, with the index `new` in place of `old`."""
    captured = set(map(id, first.tensors))
    values = [new if x is old else x for x in first.values]
    inputs = len(first.layouts) - len(first.tensors)
    values[:inputs] = [x.clone() for x in values[:inputs]]
    numbers = (n for n in range(inputs, len(values)) if id(first.values[n]) not in captured)
    for op, arguments in zip(first.operations, first.arguments, strict=False):
        if op is LITERAL:
            dtype, shape, contents = arguments
            made = torch.tensor(contents, dtype=dtype, device="cpu").view(shape)
        else:
            args, kwargs = fill_in(list(arguments[:2]), values.__getitem__)
            with torch.set_grad_enabled(arguments[2]), _trying():
                made = op(*args, **kwargs)
        for result in tensors_of(made):
            values[next(numbers)] = result
    return replace(first, values=values, tensors=[new if x is old else x for x in first.tensors])


def _record(problem: BatchedProblem, which: Tensor | int, with_lines: bool) -> Signature:
    timeline = problem.timeline
    t = problem.field.time(timeline.direction * timeline.start)
    z = problem.field.copy_inputs(fresh_leaves(problem.z0))
    with _trying():
        results, signature = record(
            reset_call(problem, "on_jump", which), t, z, is_trial=True, with_lines=with_lines
        )
    if signature.obstacle:
        raise _not_native(signature.obstacle)
    inputs = [x for x in [*z, *signature.tensors] if x.requires_grad]
    if any(map(has_node_hooks, nodes_between(results, inputs))):
        raise _not_native("it puts a hook on a graph node")
    return signature


@contextmanager
def _trying() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # it may be meant only for states that the solve comes to
        raise _not_native(f"it raises {type(error).__name__} when it is tried") from None


def _not_native(reason: object) -> NotCompilable:
    return NotCompilable(f"on_jump has no native form: {reason}")


@dataclass(frozen=True)
class Resets:
    """The variants of a lowered `on_jump`. It holds no tensor of the user's.

    A solve's constants are `fixed`, and then its roots. The tables have places among those.
    """

    indices: list[int]
    variants: list[Lowered]
    sources: list[tuple[int, int]]
    """For each root, a variant that uses it, and its number in that variant's signature."""
    roots_of: list[list[int]]
    """For each variant, which of the roots are its `Lowered.roots`."""
    fixed: np.ndarray
    shared: np.ndarray
    """The constants that any variant reads for all samples."""
    places: np.ndarray
    """For each variant and parameter, an index into `shared`."""
    own: np.ndarray
    """For each variant, as `Lowered.own`."""

    def roots(self, records: Records) -> State:
        return [records.signatures[variant].values[number] for variant, number in self.sources]

    def function(self, roots: State) -> Function:
        flags = [np.full(x.numel(), x.requires_grad) for x in roots]
        has_grad = np.concatenate([np.zeros(len(self.fixed), bool), *flags])
        first = self.variants[0]
        is_wanted = has_grad[self.shared][self.places].any(0)
        is_wanted[first.own_slots] = has_grad[self.own].any((0, 1))
        return Function(first, is_wanted)

    def give_to(self, given: EngineProblem, roots: State, dtype: np.dtype) -> None:
        """Copy the parameters' values for the engine."""
        values = constants(self.fixed, roots, dtype)
        given.reset_own_count = self.own.shape[-1]
        given.point_to(
            reset_places=self.places,
            reset_own_slots=self.variants[0].own_slots,
            reset_shared=values[self.shared],
            reset_own=np.ascontiguousarray(values[self.own]),
        )

    def of_roots(self, of_shared: np.ndarray, of_own: np.ndarray, roots: State) -> np.ndarray:
        """From the engine's gradients to those of the roots' elements, one after another."""
        count = len(self.fixed) + sum(x.numel() for x in roots)
        totals = np.bincount(self.shared, of_shared, count)
        totals += np.bincount(self.own.ravel(), of_own.ravel(), count)
        return totals[len(self.fixed) :]

    def evaluate(self, t: Tensor, z: State, index: Tensor | int, roots: State) -> State:
        """`on_jump`, by running the recorded operations in torch."""

        def of_variant(jump: int) -> State:
            variant = self.indices.index(jump)
            own_roots = [roots[i] for i in self.roots_of[variant]]
            return self.variants[variant].evaluate(t.clone(), [x.clone() for x in z], own_roots)

        if isinstance(index, int):
            return of_variant(index)
        result = z
        for jump in set(index.tolist()).intersection(self.indices):
            result = select(index == jump, of_variant(jump), result)
        return result


def lower_resets(records: Records, members: int, batch_dims: int) -> Resets:
    """`records` must have their lines. The other arguments are as for `lower`."""
    try:
        variants = [lower(x, members, batch_dims) for x in records.signatures]
    except NotCompilable as reason:
        raise _not_native(reason) from None
    if not all(_has_same_instructions(variants[0], x) for x in variants[1:]):
        raise _not_native("it does not compute in the same way for every index")

    fixed = np.concatenate([x.fixed for x in variants])
    sources: list[tuple[int, int]] = []
    places_of_roots: list[np.ndarray] = []
    root_by_id: dict[int, int] = {}
    roots_of = []
    shared = []
    own = []
    next_fixed = 0
    next_place = len(fixed)
    for i, (variant, signature) in enumerate(zip(variants, records.signatures, strict=True)):
        for number in variant.roots:
            root = signature.values[number]
            if root_by_id.setdefault(id(root), len(sources)) == len(sources):
                sources.append((i, number))
                places_of_roots.append(next_place + np.arange(root.numel()))
                next_place += root.numel()
        roots_of.append([root_by_id[id(signature.values[number])] for number in variant.roots])
        # From a place among the variant's own constants to one among those of all.
        of_fixed = next_fixed + np.arange(len(variant.fixed))
        moved = np.concatenate([of_fixed, *(places_of_roots[root] for root in roots_of[-1])])
        next_fixed += len(variant.fixed)
        shared.append(moved[variant.shared])
        own.append(moved[variant.own])

    distinct, places = np.unique(shared, return_inverse=True)
    places = places.reshape(len(variants), -1).astype(np.int64)
    return Resets(
        records.indices, variants, sources, roots_of, fixed, distinct, places, np.stack(own)
    )


def _has_same_instructions(a: Lowered, b: Lowered) -> bool:
    def outline(x: Lowered) -> list[object]:
        steps = [
            (name, sizes, [slots.tobytes() for slots in (results, *operands)])
            for name, results, operands, sizes in x.instructions
        ]
        return [steps, len(x.shared), x.own_slots.tobytes()]

    return outline(a) == outline(b)
