"""Signs, among a field's operations, that it may jump where no switch is located.

A jump in any spelling is found from the steps, if it disturbs their error control. A weak one does
not, as beside a far faster element. So every step of a field that shows a sign is examined. A sign
decides nothing else, so one that is false costs only those calls.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Parameter

from aca._field.state import flatten, is_inexact
from aca._field.steepness import Steepness
from aca._field.watchers import Arguments, Descendants, Keywords, TorchCall, facts_of
from aca._torch.autograd import Operator, is_operator, is_torchs_own
from aca._torch.transforms import derivative_levels
from aca.solvers.algebra import State


class JumpSigns:
    """Is shown the operations of one call at the time `t` and the state `z`."""

    def __init__(self, t: Tensor, z: State) -> None:
        self.are_shown = False
        self.strangers: set[int] = set()
        """The ids of the tensors that it used, and that no operation here has made. Each is either
        the field's own, or comes from code that went unwatched."""
        self._has_kink = False
        self._made = Descendants([t, *z])
        self._from_state = Descendants(z)
        self.steepness = Steepness(self._from_state)
        """A transition that is too steep for the stages counts as a jump."""
        self._levels = derivative_levels()
        self._squares = Descendants()
        self._magnitudes = Descendants()
        """Values like |x| or √(x² + c), and those that only constants have changed since."""
        self._discrete = Descendants()
        """The masks and indices that the state decides, and that no switch can hold."""

    def _note(self, call: TorchCall, results: list[object], can_be_located: bool) -> None:
        """`can_be_located` says that a switch could hold the call, if it is in the catalogue."""
        facts = call.facts
        operands = call.value_operands
        self.note_uses(operands)
        self._made.add(results)
        self.are_shown |= self._discrete.has_any(operands) and not facts.prints
        # `torch.func` wraps the tensors that it differentiates, so those cannot be followed.
        self.are_shown |= facts.bends and derivative_levels() > self._levels
        if self.are_shown or not self._from_state.has_any(operands):
            return
        self.steepness.note(call, results)
        self.are_shown |= self._may_be_sign(call) or self.steepness.is_shown
        self._follow_magnitudes(call, results)
        self._from_state.add(filter(is_inexact, results))
        self._has_kink |= facts.bends
        if call.may_jump and can_be_located:
            return
        if not facts.tests_finiteness:
            self._discrete.add(x for x in results if not is_inexact(x))
        self.are_shown |= call.may_jump or call.exports_values or _may_cross_cut(call)
        self.are_shown |= facts.chooses or (facts.differentiates and self._has_kink)

    def note_uses(self, values: Iterable[object]) -> None:
        for x in values:
            if isinstance(x, Tensor) and not (isinstance(x, Parameter) or self._made.has_any([x])):
                self.strangers.add(id(x))

    def watch(self, call: TorchCall, can_be_located: bool = False) -> object:
        """The handler of a `FunctionWatcher`."""
        if is_operator(call.function):  # as an extension or an exported module calls
            return self.dispatch(call.function, call.args, call.kwargs)
        result = call.run()
        self._note(call, call.outputs(result), can_be_located)
        return result

    def dispatch(self, op: Operator, args: Arguments, kwargs: Keywords) -> object:
        """The handler of a `DispatchWatcher`, for code that no `FunctionWatcher` sees."""
        call = TorchCall(op, args, kwargs)
        call.facts = facts_of(op)
        result = call.run()
        results = flatten(result)
        self._note(call, results, can_be_located=False)
        is_number = isinstance(result, float | complex)  # as that of `item` is
        is_opaque = is_number or not is_torchs_own(op)
        self.are_shown |= is_opaque and self._from_state.has_any(call.operands)
        # A kernel fills this by its address, and so shows nothing else.
        self.are_shown |= call.facts.allocates and results[0].dtype == torch.bool
        return result

    def _follow_magnitudes(self, call: TorchCall, results: list[object]) -> None:
        """Only through calls that work element by element, on one value of the state."""
        sources = {id(x): x for x in call.value_operands if self._from_state.has_any([x])}
        source, *others = sources.values()
        if others or not all(_have_same_size(source, x) for x in results):
            return
        facts = call.facts
        is_square = self._squares.has_any([source])
        if facts.bends or self._magnitudes.has_any([source]) or (is_square and facts.is_power):
            self._magnitudes.add(results)
        elif is_square or _squares(call):
            self._squares.add(results)

    def _may_be_sign(self, call: TorchCall) -> bool:
        """Whether the call may be the division in x / |x|, or in relu(x) / x."""
        operands = call.value_operands
        if call.facts.normalises:  # along an axis of one element
            return any(1 in x.shape for x in operands if isinstance(x, Tensor))
        if call.facts.divides:
            return self._from_state.has_any(operands[1:2]) and self._magnitudes.has_any(operands)
        is_root = call.facts.is_power and self._squares.has_any(operands)
        return call.facts.inverts and (is_root or self._magnitudes.has_any(operands))


def _may_cross_cut(call: TorchCall) -> bool:
    """Whether the call gives an angle, or takes the root or the logarithm of a complex number."""
    if not call.facts.has_branch_cut:
        return call.facts.is_angle
    first, *others = call.operands
    has_whole_exponent = any(type(x) is int for x in others)
    return isinstance(first, Tensor) and first.is_complex() and not has_whole_exponent


def _squares(call: TorchCall) -> bool:
    """Whether the call is `x.square()`, `x**2` or `x * x`."""
    first, *others = call.operands
    if call.facts.is_power:
        return call.facts.name == "square" or 2 in (x for x in others if type(x) in (int, float))
    return any(x is first for x in others)


def _have_same_size(a: object, b: object) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and a.numel() == b.numel()
