"""Reading tensors into Python, also under `vmap`, which forbids `item` and `bool`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aca._torch.transforms import transforms_active


def to_host(rows: Sequence[Tensor] | Tensor) -> np.ndarray:
    """Tensors of one shape as the rows of a matrix, with one wait for the device.

    A row has a column for each element. Under `vmap` it has one for each element of each call.
    """
    stacked = (rows if isinstance(rows, Tensor) else torch.stack(list(rows))).detach()
    is_wrapped = transforms_active() and torch.func.debug_unwrap(stacked) is not stacked
    return _unwrapped(stacked)[0] if is_wrapped else _as_matrix(stacked)


def is_any(mask: Tensor) -> bool:
    """Whether any element is set; under `vmap`, in any call.

    Under `torch.export` there are no values, and this is False. So use it there only to validate.
    """
    if torch.compiler.is_exporting():
        return False
    return bool(to_host([mask.any()]).any() if transforms_active() else mask.any())


def is_vmapped(tensor: Tensor) -> bool:
    """Whether the tensor differs between the calls of an enclosing `vmap`."""
    return transforms_active() and _unwrapped(tensor.detach().reshape(1, -1)[:, :1])[1]


def _as_matrix(tensor: Tensor) -> np.ndarray:
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor  # which NumPy lacks
    return tensor.cpu().numpy().reshape(len(tensor), tensor.numel() // len(tensor))


def _unwrapped(tensor: Tensor) -> tuple[np.ndarray, bool]:
    reader = _Reader()
    _Read.apply(tensor, reader)
    return reader.matrix, reader.was_batched


class _Reader:
    matrix: np.ndarray
    was_batched = False


class _Read(torch.autograd.Function):
    """`torch.func` takes off its wrappers, one level at a time, before it calls `forward`."""

    @staticmethod
    def forward(tensor: Tensor, reader: _Reader) -> None:
        reader.matrix = _as_matrix(tensor)

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def jvp(ctx: object, *tangents: object) -> None:
        return None

    @staticmethod
    def vmap(
        info: object, in_dims: tuple[int, None], tensor: Tensor, reader: _Reader
    ) -> tuple[None, None]:
        reader.was_batched = True
        return _Read.apply(tensor.movedim(in_dims[0], 1), reader), None


def on_tangents(
    read: Callable[[list[Tensor], list[Tensor]], None], duals: list[Tensor], constants: list[Tensor]
) -> None:
    """Call `read(tangents, constants)` for each level of forward mode that the duals belong to."""
    _OnTangents.apply(read, len(duals), *duals, *constants)


class _OnTangents(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(read: object, count: int, *tensors: Tensor) -> Tensor:
        return tensors[-1].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.read, ctx.count = inputs[:2]
        ctx.save_for_forward(*inputs[2 + ctx.count :])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        ctx.read(list(tangents[2 : 2 + ctx.count]), list(ctx.saved_tensors))
        return tangents[-1]
