"""A sampled input, as a function of time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from aca._errors import bad_value, suggestion
from aca._row_gradients import LONG_TABLE, read_rows
from aca._samples import as_samples, check_samples, interpolate_samples, neighbour_rows
from aca._torch.transforms import transforms_active, vmap_active
from aca.solvers.algebra import Number, clamp
from aca.solvers.transfer import upload

_KINDS = ("hold", "linear", "cubic")
_FORMAT = 1
_NUMPY_DTYPES = (torch.float32, torch.float64)


class Signal(nn.Module):
    """A sampled input, to be called at `t` inside a field.

    An adaptive solve finds the signals that its field reads, and lands its steps on their sample
    times, so that no pulse is stepped over. Outside its times a signal keeps its end value.
    Gradients reach `values` and `times`, and either may be an `nn.Parameter`.

    Args:
        times: Increasing times, of shape (T,). Or (T, B), for a batch whose samples have their own,
            with NaN after a sample's last time.
        values: Of shape (T, *S). With times of shape (T, B), S begins with B. NaN is a missing
            observation of that channel.
        kind: How to interpolate. "hold" keeps each value until the next time. "linear" joins the
            samples by lines, and "cubic" by Hermite cubics, with slopes from their neighbours.

    Raises:
        OptionError: If the times do not increase, the lengths differ, or a channel has no sample.

    Example:
        >>> import aca, torch
        >>> u = aca.Signal([0.0, 1.0, 2.0], [0.0, 4.0, 0.0])
        >>> u(0.25), u.derivative(0.25)
        (tensor(1.), tensor(4.))
        >>> aca.solve(lambda t, z: u(t), torch.tensor(0.0), t1=3).z
        tensor(4.0000)
    """

    times: Tensor
    values: Tensor
    _before: Tensor | None
    _after: Tensor | None

    def __init__(self, times: Any, values: Any, kind: str = "linear") -> None:
        super().__init__()
        if not isinstance(kind, str) or kind not in _KINDS:
            raise bad_value("kind", kind, f"one of {_KINDS}", suggestion(kind, _KINDS))
        self.kind, values = kind, as_samples("values", values, torch.get_default_dtype())
        times = as_samples("times", times, torch.float32 if values.is_mps else torch.float64)
        times = times if times.device == values.device else times.to(values.device)
        check_samples(times, values)
        for name, tensor in (("times", times), ("values", values)):
            is_learned = isinstance(tensor, nn.Parameter)
            (self.register_parameter if is_learned else self.register_buffer)(name, tensor)  # type: ignore[arg-type]
        for name, rows in zip(("_before", "_after"), neighbour_rows(times, values), strict=True):
            self.register_buffer(name, rows, persistent=False)

    def forward(self, t: Tensor | float) -> Tensor:
        """The signal at `t`.

        Args:
            t: A time, or a tensor of times. With times of shape (T, B), its last axis is the batch.

        Returns:
            The shape of `t`, followed by that of one sample's value.

        Example:
            >>> import aca, torch
            >>> aca.Signal([0, 1], [2, 3], "hold")(torch.tensor([-1.0, 0.5, 1.0]))
            tensor([2., 2., 3.])
        """
        return self._read(t, is_derivative=False)

    def derivative(self, t: Tensor | float) -> Tensor:
        """The derivative of the signal by `t`. At a sample time, it is the one to the right.

        Args:
            t: As for calling the signal.

        Returns:
            A tensor shaped like `signal(t)`. It is zero outside the times, and for "hold".

        Example:
            >>> import aca
            >>> aca.Signal([0, 2], [1, 2]).derivative(0.5)
            tensor(0.5000)
        """
        return self._read(t, is_derivative=True)

    def extra_repr(self) -> str:
        return f"{list(self.values.shape)}, kind={self.kind!r}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _FORMAT:
            raise ValueError(f"This Signal has format {state['format']}; it needs a newer aca.")
        super().__setstate__({name: value for name, value in state.items() if name != "format"})

    def _read(self, t: Any, is_derivative: bool) -> Tensor:
        times, values = self.times, self.values
        if self._before is None and _fits_python(t, times, values):
            return self._read_in_python(t, times.numpy(), values, is_derivative)
        if not isinstance(t, Tensor) or not t.is_floating_point():
            t = upload(t, times.dtype, times.device)
        jumps = self.kind == "hold" or is_derivative
        count = knots_until(times, t, self, jumps and not (self.kind == "hold" and is_derivative))
        trailing = [1] * (values.dim() - times.dim())
        t = t.expand(count.shape).reshape((*count.shape, *trailing))
        if self._before is None:
            rows = torch.stack(_rows_around(count, len(times), self.kind))
            at_rows = read_rows(times, (rows,)).reshape((*rows.shape, *trailing))
            found = read_rows(values, (rows,))
        else:
            at_rows, found = self._observed_around(count.reshape(t.shape))
        return interpolate_samples(t, at_rows.unbind(), found.unbind(), is_derivative)

    def _read_in_python(
        self, t: Any, knots: np.ndarray, values: Tensor, is_derivative: bool
    ) -> Tensor:
        rounded = np.float32 if getattr(t, "dtype", None) is torch.float32 else float
        rows = _rows_around(_count_until(knots, t := float(t), rounded), len(knots), self.kind)
        is_constant = values.is_cpu and not values.requires_grad and values.dtype in _NUMPY_DTYPES
        table: Any = values.numpy() if is_constant else values
        samples = [knots.item(row) for row in rows], [table[row] for row in rows]
        found = interpolate_samples(t, *samples, is_derivative)
        return torch.from_numpy(np.asarray(found, table.dtype)) if is_constant else found

    def _observed_around(self, count: Tensor) -> tuple[Tensor, Tensor]:
        """The times and the values of each channel's observations that follow and precede."""
        before, after, values = self._before, self._after, self.values
        assert before is not None
        assert after is not None
        axes = [torch.arange(size, device=values.device) for size in values.shape[1:]]
        channels = torch.meshgrid(axes, indexing="ij") if axes else ()
        rows = [before[(count, *channels)]]
        if self.kind != "hold":
            rows.append(after[(count, *channels)])
        if self.kind == "cubic":
            rows = [before[(rows[0], *channels)], *rows, after[(rows[1] + 1, *channels)]]
        index = torch.stack(rows), *channels
        return read_rows(self.times, index[: self.times.dim()]), read_rows(values, index)


def knots_until(times: Tensor, t: Tensor, signal: Signal, jumps: bool) -> Tensor:
    """How many of the times are at most `t`. A solve sees this call as it does torch's own.

    `jumps` tells the solve whether what is read from the `signal` jumps at those times.
    """
    if has_torch_function((times, t)):
        return handle_torch_function(knots_until, (times, t), times, t, signal, jumps)
    t = t.detach()
    if times.dim() == 1:
        knots = times.detach().to(t.dtype)
        if torch.compiler.is_exporting() or vmap_active():  # ONNX has no search, and vmap's warns
            return (knots <= t[..., None]).sum(-1)
        return torch.searchsorted(knots, t.contiguous(), right=True)
    t = t.expand(torch.broadcast_shapes(t.shape, times.shape[1:]))
    # A bisection for all samples at once reads only a few of each one's times.
    count, samples = (
        torch.zeros_like(t, dtype=torch.long),
        torch.arange(t.shape[-1], device=t.device),
    )
    for bit in reversed(range(len(times).bit_length())):
        trial = count + 2**bit
        knot = times.detach()[(trial - 1).clamp(max=len(times) - 1), samples].to(t.dtype)
        count = torch.where((trial <= len(times)) & (knot <= t), trial, count)
    return count


def changing_knots(signal: Signal, per_sample: bool, differentiates: bool) -> Tensor:
    """The times that steps must land on: a vector, or with `per_sample` maybe a padded table."""
    times, values = signal.times.detach(), signal.values
    check_samples(times, values.detach())  # they may have been learned since
    if not (transforms_active() or (values.requires_grad and differentiates)):
        flat = values.detach().reshape(*times.shape, -1)
        changes = (flat[1:] != flat[:-1]).any(-1)
        # A change between two samples shapes the signal at both, and a cubic one at two more.
        reach = {"hold": (1,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[signal.kind]
        padded = torch.cat(
            [
                changes.new_zeros(2, *times.shape[1:]),
                changes,
                changes.new_zeros(2, *times.shape[1:]),
            ]
        )
        matters = torch.stack([padded[2 - lag :][: len(times)] for lag in reach]).any(0)
        times = times.masked_fill(~matters, math.nan)
    return times if per_sample and times.dim() == 2 else times[~times.isnan()].unique()


def _fits_python(t: Any, times: Tensor, values: Tensor) -> bool:
    """Whether the time can be handled as a float, which is several times faster."""
    if isinstance(t, Tensor) and (t.dim() or t.requires_grad or not t.is_cpu or t.itemsize < 4):
        return False
    if (
        not (isinstance(t, Tensor | float) and times.is_cpu)
        or times.requires_grad
        or times.itemsize < 4
    ):
        return False
    is_watched = has_torch_function((times,)) or transforms_active() or torch.jit.is_tracing()
    is_long = values.requires_grad and values.numel() > LONG_TABLE and torch.is_grad_enabled()
    return not (is_watched or is_long or torch.compiler.is_compiling())


def _count_until(knots: np.ndarray, t: float, rounded: Callable[[float], Any]) -> int:
    """`knots_until`. A knot that rounds to `t`, in the dtype of `t`, has been reached."""
    count = int(knots.searchsorted(knots.dtype.type(t), "right"))
    while count < len(knots) and rounded(knots[count]) <= t:
        count += 1
    while count and rounded(knots[count - 1]) > t:
        count -= 1
    return count


def _rows_around(count: Number, length: int, kind: str) -> list[Any]:
    offsets = {"hold": (-1,), "linear": (-1, 0), "cubic": (-2, -1, 0, 1)}[kind]
    return [clamp(count + offset, 0, length - 1) for offset in offsets]
