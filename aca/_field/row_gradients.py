"""Gradients for a few rows of a long table, at a cost that does not grow with the table.

Autograd makes a dense gradient for each read. In a replay, `read_rows` makes a sparse one, and the
replayer adds it to a dense total.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from aca._torch.transforms import is_batched

LONG_TABLE = 2**15
"""Up to this many elements, a dense gradient is the faster one."""


class _Replay(threading.local):
    targets: Mapping[int, int] = {}
    """The places among the replayer's totals, by the ids of their tensors."""
    tables: set[int]


_replay = _Replay()


@contextmanager
def sparse_gradients(targets: Mapping[int, int], tables: set[int]) -> Iterator[None]:
    """Meanwhile `read_rows` gives these sparse gradients, and adds their places to `tables`."""
    before = dict(vars(_replay))
    _replay.targets = targets
    _replay.tables = tables
    try:
        yield
    finally:
        vars(_replay).clear()
        vars(_replay).update(before)


def read_rows(table: Tensor, index: tuple[Tensor, ...]) -> Tensor:
    """`table[index]`."""
    if (
        id(table) not in _replay.targets  # first, so that an export's dynamic size is not compared
        or table.numel() <= LONG_TABLE
        or not torch.is_grad_enabled()
    ):
        return table[index]
    _replay.tables.add(_replay.targets[id(table)])
    return _Take.apply(table, torch.stack(torch.broadcast_tensors(*index)))


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor) -> Tensor:
        ctx.index = index
        ctx.shape = table.shape
        return table[index.unbind()]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        index = ctx.index.flatten(1)
        values = cotangent.reshape(index.shape[1], *ctx.shape[len(index) :])
        if is_batched(cotangent):
            return values.new_zeros(ctx.shape).index_put(index.unbind(), values, True), None
        return torch.sparse_coo_tensor(index, values, ctx.shape, check_invariants=False), None
