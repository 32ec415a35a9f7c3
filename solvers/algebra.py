"""Elementwise operations on Python numbers and on tensors alike.

The scalar loop keeps its times in floats, which is fastest. The batched loop keeps them in tensors,
with an entry per sample. A rule that is written with these functions serves both. It must not
branch on a value, and it computes both sides of a `where`, so neither side may raise.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

Number = Any
"""A float, or a tensor with an entry per sample."""

Mask = Any
"""A bool, or a tensor of them. `&` and `|` work on both."""


def where(condition: Mask, chosen: Number, other: Number) -> Number:
    if isinstance(condition, Tensor):
        return torch.where(condition, chosen, other)
    return chosen if condition else other


def minimum(a: Number, b: Number) -> Number:
    """`b` may be a float where `a` is a tensor. NaN in `a` is passed on."""
    return a.clamp(max=b) if isinstance(a, Tensor) else min(a, b)


def maximum(a: Number, b: Number) -> Number:
    """`b` may be a float where `a` is a tensor. NaN in `a` is passed on."""
    return a.clamp(min=b) if isinstance(a, Tensor) else max(a, b)


def clamp(x: Number, least: float, most: float) -> Number:
    return x.clamp(least, most) if isinstance(x, Tensor) else min(max(x, least), most)


def logical_not(mask: Mask) -> Mask:
    return ~mask if isinstance(mask, Tensor) else not mask


def floor(x: Number) -> Number:
    return x.floor() if isinstance(x, Tensor) else math.floor(x)


def sign(x: Number) -> Number:
    return x.sign() if isinstance(x, Tensor) else math.copysign(x != 0, x)


def detached(x: Number) -> Number:
    return x.detach() if isinstance(x, Tensor) else x


def cast_like(x: Number, like: Number) -> Number:
    return x.to(like.dtype) if isinstance(x, Tensor) else x


def resolution(t: Number) -> Number:
    """The shortest step from `t` that rounding does not swallow."""
    precision = torch.finfo(t.dtype) if isinstance(t, Tensor) else _DOUBLE
    return abs(t) * (3 * precision.eps) + precision.tiny / precision.eps


_DOUBLE = torch.finfo(torch.float64)
