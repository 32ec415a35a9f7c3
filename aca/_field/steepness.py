"""Signs, among a field's operations, of a transition that is too steep for a step's stages to see.

That takes a shape with two levels, and a large factor. The shape is a sigmoid, or two kinks, as in
a ramp. The factor may stand before a kink or after it: `(k * x).clamp(-1, 1)` is the same ramp as
`k * x.clamp(-1 / k, 1 / k)`. No factor is followed through a layer, whose weights would undo it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from aca._field.watchers import Descendants, TorchCall
from aca._torch.autograd import unrecorded
from aca._torch.host import is_any

_STEEP = 16  # a sigmoid whose argument changes by this much in a step may fall between the stages
_STEEP_IN_NETWORK = _STEEP**2  # whose large arguments mostly move slowly


class Steepness:
    """Is shown those operations of one call that have an operand in `from_state`."""

    def __init__(self, from_state: Descendants) -> None:
        self._from_state = from_state
        self._amplified = Descendants()
        """Values that a large factor has multiplied."""
        self._scaled = Descendants()
        """Values that a tensor has multiplied, which another solve may find large."""
        self._kinked = Descendants()
        self._exponentials = Descendants()
        """Those of a large or amplified argument, which give a sigmoid as a divisor."""
        self._has_mixed = False
        self._has_sigmoid = False
        self._has_steep_sigmoid = False
        self._kinks = 0
        self._has_scaled_kink = False
        self._has_steep_kink = False

    @property
    def is_shown(self) -> bool:
        return self._has_steep_sigmoid or (self._has_steep_kink and self._kinks > 1)

    @property
    def may_show(self) -> bool:
        """With other values of the state, or of the field's tensors."""
        return self._has_sigmoid or (self._has_scaled_kink and self._kinks > 1)

    def note(self, call: TorchCall, results: list[object]) -> None:
        if call.facts.mixes:
            self._has_mixed = True
            return
        self._follow_factors(call, results)
        self._note_sigmoid(call, results)
        self._note_kinks(call, results)

    def _follow_factors(self, call: TorchCall, results: list[object]) -> None:
        operands = call.value_operands
        factors: list[object] = []
        if call.facts.multiplies:
            factors = operands
        elif call.facts.divides:
            factors = operands[1:2]
        constants = [x for x in factors if not self._from_state.has_any([x])]
        amplifies = _is_small if call.facts.divides else _is_large
        if self._amplified.has_any(operands) or any(map(amplifies, constants)):
            self._amplified.add(results)
        if self._scaled.has_any(operands) or any(map(torch.is_tensor, constants)):
            self._scaled.add(results)

    def _note_sigmoid(self, call: TorchCall, results: list[object]) -> None:
        facts = call.facts
        first, *others = call.value_operands
        is_amplified = self._amplified.has_any([first])
        if facts.is_sigmoid or facts.is_exponential:
            least = _STEEP_IN_NETWORK if self._has_mixed else _STEEP
            is_steep = is_amplified or _has_size(first, lambda size: size > least)
            self._has_sigmoid |= not self._has_mixed or self._scaled.has_any([first])
            self._has_steep_sigmoid |= is_steep and facts.is_sigmoid
            self._exponentials.add(results if is_steep else ())
        elif facts.is_softmax:  # whose arguments may be large only to mask them
            self._has_sigmoid |= self._scaled.has_any([first])
            self._has_steep_sigmoid |= is_amplified
        elif facts.is_power:  # as in a Hill function
            self._has_steep_sigmoid |= any(map(_is_large, others))
        if self._exponentials.has_any([first, *others]):
            self._exponentials.add(results)
            divisors = [first] if facts.inverts else others if facts.divides else []
            self._has_steep_sigmoid |= self._exponentials.has_any(divisors)

    def _note_kinks(self, call: TorchCall, results: list[object]) -> None:
        facts = call.facts
        operands = call.value_operands
        if not (facts.kinks or self._kinked.has_any(operands)):
            return
        has_both_bounds = facts.clamps and sum(x is not None for x in operands) == 3
        self._kinks += 2 if has_both_bounds else facts.kinks
        self._kinked.add(results)
        self._has_steep_kink |= self._amplified.has_any(results)
        self._has_scaled_kink |= self._scaled.has_any(results)


def _is_large(x: object) -> bool:
    return _has_size(x, lambda size: size > _STEEP)


def _is_small(x: object) -> bool:
    return _has_size(x, lambda size: size < 1 / _STEEP)


def _has_size(x: object, test: Callable[[Any], Any]) -> bool:
    """Whether the magnitude of a number, or of any element of a plain tensor, passes the test."""
    if isinstance(x, int | float):
        return bool(test(abs(x)))
    if not isinstance(x, Tensor) or type(x) not in (Tensor, Parameter):
        return False
    with unrecorded():  # these operations are not the field's
        if x.layout != torch.strided or x.is_meta:
            return False
        values = x.detach() if x.is_complex() else x.detach().float()
        return is_any(test(values.abs()))
