"""Signs, among a field's operations, that it may jump where no switch is located.

A jump in any spelling is found from the steps, if it disturbs their error control. A weak one does
not, as beside a far faster element. So every step of a field that shows a sign is examined. A sign
decides nothing else, and one that is false costs only a few calls for each step.
"""

from __future__ import annotations

from torch import Tensor

from aca._field.state import flatten
from aca._field.watchers import Arguments, Descendants, Keywords, TorchCall, facts_of
from aca._torch.autograd import Operator
from aca.solvers.algebra import State


class JumpSigns:
    """Is shown the operations of one call, whose state is `z`."""

    def __init__(self, z: State) -> None:
        self.are_shown = False
        self._has_kink = False
        self._from_state = Descendants(z)
        self._magnitudes = Descendants()
        self._discrete = Descendants()
        """The masks and indices that the state decides, and that no switch can hold."""

    def note(self, call: TorchCall, results: list[object], can_be_located: bool) -> None:
        """`can_be_located` says that a switch could hold the call, if it is in the catalogue."""
        facts = call.facts
        operands = call.value_operands
        self.are_shown |= self._discrete.has_any(operands) and not facts.prints
        if not self._from_state.has_any(operands):
            return
        self._from_state.add(filter(is_inexact, results))
        self._has_kink |= facts.bends
        if facts.is_magnitude:
            self._magnitudes.add(results)
        if call.may_jump and can_be_located:
            return
        if not facts.tests_finiteness:
            self._discrete.add(x for x in results if not is_inexact(x))
        self.are_shown |= (
            call.may_jump
            or (call.reads_into_python and not facts.prints)
            or facts.wraps
            or (facts.differentiates and self._has_kink)
            or (facts.divides and self._may_be_sign(operands))
        )

    def dispatch(self, op: Operator, args: Arguments, kwargs: Keywords) -> object:
        """The handler of a `DispatchWatcher`, for code that no `FunctionWatcher` sees."""
        call = TorchCall(op, args, kwargs)
        call.facts = facts_of(op)
        result = call.run()
        self.note(call, flatten(result), can_be_located=False)
        return result

    def _may_be_sign(self, operands: list[object]) -> bool:
        """Whether a quotient is like x / |x|. One norm for many elements seldom passes zero."""
        of_state = [x for x in operands if isinstance(x, Tensor) and self._from_state.has_any([x])]
        is_elementwise = len(of_state) == 2 and of_state[0].numel() == of_state[1].numel()
        return is_elementwise and self._magnitudes.has_any(of_state)


def is_inexact(x: object) -> bool:
    """Whether x is a tensor of real or complex numbers."""
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
