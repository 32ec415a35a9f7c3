"""A sampled input, as a function of time."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from aca._errors import bad_value, suggestion
from aca._field.row_gradients import LONG_TABLE, read_rows
from aca._field.samples import (
    NO_ROWS,
    Gaps,
    as_samples,
    check_samples,
    count_rounded_until,
    gaps_of,
    in_single_precision,
    interpolate_samples,
    is_observed,
    on_device,
)
from aca._torch.autograd import MODULE_BUFFERS, ConvertingModule
from aca._torch.host import is_vmapped, to_host
from aca._torch.transforms import transforms_active
from aca.solvers.algebra import Number, clamp
from aca.solvers.transfer import has_float64, upload

_KINDS = ("hold", "linear", "cubic")
_FORMAT = 2
_MARGIN = 4  # rows beyond the span; a cubic reaches two, and so does the test of what changes
_NUMPY_DTYPES = (torch.float32, torch.float64)


class Signal(ConvertingModule):
    """A sampled input, to be called at `t` inside a field.

    An adaptive solve finds the signals that its field reads, and lands its steps on their sample
    times, so that no pulse is stepped over. Outside its times a signal stays at its end value.
    Gradients reach `values` and `times`, and either may be an `nn.Parameter`. They may be
    assigned, loaded or written in place later.

    Args:
        times: Increasing times, of shape (T,). Or (T, B), for a batch whose samples have their own,
            with NaN after a sample's last time.
        values: Of shape (T, *S). With times of shape (T, B), S begins with B. NaN, None or a
            masked entry is a missing observation of that channel.
        kind: How to interpolate. "hold" holds each value until the next time. "linear" joins the
            samples by lines, and "cubic" by Hermite cubics, with slopes from their neighbours.

    Raises:
        OptionError: If the times do not increase, the lengths differ, or a channel has no sample.

    Example:
        >>> import aca, torch
        >>> u = aca.Signal([0.0, 1.0, 2.0], [0.0, 4.0, 0.0])
        >>> u(0.25), u.derivative(0.25)
        (tensor(1.), tensor(4.))
        >>> aca.solve(lambda t, z: u(t), torch.tensor(0.0), t1=3).z
        tensor(4.)
    """

    times: Tensor
    values: Tensor

    def __init__(self, times: object, values: object, kind: str = "linear") -> None:
        super().__init__()
        if not isinstance(kind, str) or kind not in _KINDS:
            raise bad_value("kind", kind, f"one of {_KINDS}", suggestion(kind, _KINDS))
        self.kind = kind
        device = _device_for(times, values)
        for name, given in (("times", times), ("values", values)):
            samples = _as_tensor(name, given, device)
            if isinstance(samples, nn.Parameter):
                self.register_parameter(name, samples)
            else:
                self.register_buffer(name, samples)
        check_samples(self.times, self.values)
        gaps_of(self, self.times, self.values)  # now, so that the first read is as fast as any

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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("times", "values"):
            like = value if isinstance(value, Tensor) else getattr(self, name)
            value = _as_tensor(name, value, like.device)
        super().__setattr__(name, value)

    def convert_tensor(self, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """Samples go to a device without float64 too, and the times never to half precision."""
        if isinstance(tensor, nn.Parameter):
            return convert(tensor)
        try:
            converted = convert(tensor)
        except TypeError:  # as such a device raises
            converted = convert(in_single_precision(tensor))
        if tensor is self.times and converted.itemsize < min(tensor.itemsize, 4):
            return on_device(tensor, converted.device)
        return converted

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError(f"This Signal has format {state['format']}; it needs a newer aca.")
        super().__setstate__({name: value for name, value in state.items() if name != "format"})
        if state["format"] == 1:  # it has two more buffers, which were derived from the samples
            for name in set(state[MODULE_BUFFERS]) - {"times", "values"}:
                delattr(self, name)

    def _read(self, t: Tensor | float, is_derivative: bool) -> Tensor:
        if substitute.read is not None and isinstance(t, Tensor):
            return substitute.read(self, t, is_derivative)
        times = self.times
        values = self.values
        doubted = None
        if _fits_python(t, times, values):
            gaps = gaps_of(self, times, values, NO_ROWS)
            found = self._read_in_python(t, times.numpy(), values, is_derivative)
            if found is not None:
                return found
            if gaps is None:  # a NaN has been written in a way that torch does not count
                doubted = slice(None)
        gaps = gaps_of(self, times, values, doubted)
        if not isinstance(t, Tensor) or not t.is_floating_point():
            t = upload(t, times.dtype, times.device)
        count = knots_until(times, t, self, _jumps(self.kind, is_derivative))
        t, at_rows, found = _samples_around(self, t, count, gaps)
        return interpolate_samples(t, at_rows.unbind(), found.unbind(), is_derivative)

    def _read_in_python(
        self, t: Tensor | float, knots: np.ndarray, values: Tensor, is_derivative: bool
    ) -> Tensor | None:
        """`_read`, with the times as floats. None if one of the samples around `t` is missing."""
        rounded = np.float32 if getattr(t, "dtype", None) is torch.float32 else float
        time = float(t)
        count = _knots_until_float(knots, time, rounded)
        rows = _rows_around(count, len(knots), self.kind)
        is_constant = not values.requires_grad and values.dtype in _NUMPY_DTYPES
        table: Any = values.numpy() if is_constant else values
        near_times = [knots.item(row) for row in rows]
        near_values = [table[row] for row in rows]
        found = interpolate_samples(time, near_times, near_values, is_derivative)
        if is_constant:
            found = torch.from_numpy(np.asarray(found, table.dtype))
        return found if torch.equal(found, found) else None  # the fastest test for NaN


class _Substitute(threading.local):
    read: Callable[[Signal, Tensor, bool], Tensor] | None = None
    """Takes the place of `Signal._read` while a field is recorded for native code."""


substitute = _Substitute()


def samples_around(signal: Signal, t: Tensor, is_derivative: bool) -> tuple[Tensor, Tensor, Tensor]:
    """What `interpolate_samples` needs: `t` in a shape to match, and the times and values near it.

    Those two have a first axis for the samples of the signal, and then the axes of `t`.
    """
    count = knots_until(signal.times, t, signal, _jumps(signal.kind, is_derivative))
    return _samples_around(signal, t, count, gaps_of(signal, signal.times, signal.values))


def _jumps(kind: str, is_derivative: bool) -> bool:
    """With "hold" the values jump at the samples. With the other kinds the derivative may."""
    return not is_derivative if kind == "hold" else is_derivative


def _samples_around(
    signal: Signal, t: Tensor, count: Tensor, gaps: Gaps | None
) -> tuple[Tensor, Tensor, Tensor]:
    times = signal.times
    values = signal.values
    trailing = [1] * (values.dim() - times.dim())
    t = t.expand(count.shape).reshape((*count.shape, *trailing))
    if gaps is None:
        rows = torch.stack(_rows_around(count, len(times), signal.kind))
        at_rows = read_rows(times, (rows,)).reshape((*rows.shape, *trailing))
        return t, at_rows, read_rows(values, (rows,))
    index = (_observed_around(count.reshape(t.shape), gaps, signal.kind), *gaps.channels)
    return t, read_rows(times, index[: times.dim()]), read_rows(values, index)


def _observed_around(count: Tensor, gaps: Gaps, kind: str) -> Tensor:
    """The rows of each channel's observations around the row `count`."""
    rows = [gaps.before(count)]
    if kind != "hold":
        rows.append(gaps.onward(count))
    if kind == "cubic":
        rows = [gaps.before(rows[0]), *rows, gaps.onward(rows[1] + 1)]
    return torch.stack(rows)


def _device_for(times: object, values: object) -> torch.device:
    if isinstance(values, Tensor):
        return values.device
    if isinstance(values, list | tuple):
        for row in values:
            if isinstance(row, Tensor):
                return row.device
    if isinstance(times, Tensor) and not times.is_cpu:
        return times.device
    return torch.get_default_device()


def _as_tensor(name: str, given: object, device: torch.device) -> Tensor:
    dtype = torch.get_default_dtype()
    if name == "times":
        dtype = torch.float64 if has_float64(device) else torch.float32
    return on_device(as_samples(name, given, dtype), device)


def knots_until(times: Tensor, t: Tensor, signal: Signal, jumps: bool) -> Tensor:
    """How many of the times are at most `t`. A solve sees this call as it does torch's own.

    `jumps` tells the solve whether what is read from the `signal` jumps at those times.
    """
    if has_torch_function((times, t)):
        return handle_torch_function(knots_until, (times, t), times, t, signal, jumps)
    return count_rounded_until(times, t)


def changing_knots(signal: Signal, ends: Tensor, per_sample: bool, differentiates: bool) -> Tensor:
    """The times that steps must land on: a vector, or with `per_sample` maybe a padded table.

    `ends` holds the start and the end of the solve. Only the rows near that span are looked at.
    """
    rows = _rows_near(signal.times, ends)
    gaps_of(signal, signal.times, signal.values, rows)
    check_samples(signal.times, signal.values, rows)  # a fused optimizer's writes are not counted
    times = signal.times.detach()[rows]
    values = signal.values.detach()[rows]
    matters = is_observed(times, values).reshape(*times.shape, -1).any(-1)
    may_be_learned = transforms_active() or (signal.values.requires_grad and differentiates)
    if not may_be_learned:
        matters &= is_near_change(values.reshape(*times.shape, -1), signal.kind)
    times = times.masked_fill(~matters, math.nan)
    if (per_sample and times.dim() == 2) or is_vmapped(times):
        return times
    return times[~times.isnan()].unique()


def _rows_near(times: Tensor, ends: Tensor) -> slice:
    """The rows whose times lie between the `ends`, and a few more on each side."""
    ends = upload(ends, times.dtype, times.device)
    ends = ends.reshape(-1, *[1] * (times.dim() - 1))
    counts = to_host([count_rounded_until(times, ends)])
    return slice(max(int(counts.min()) - _MARGIN, 0), int(counts.max()) + _MARGIN)


def is_near_change(values: Tensor, kind: str) -> Tensor:
    """Which rows shape the signal. The last axis of `values` is for the channels."""
    changes = (values[1:] != values[:-1]).any(-1)
    # A change between two samples shapes the signal at both, and a cubic one at two more.
    reach = {"hold": (1,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}[kind]
    padding = changes.new_zeros(2, *changes.shape[1:])
    padded = torch.cat([padding, changes, padding])
    return torch.stack([padded[2 - lag :][: len(values)] for lag in reach]).any(0)


def _fits_python(t: object, times: Tensor, values: Tensor) -> bool:
    """Whether the time can be handled as a float, which is several times faster."""
    if isinstance(t, Tensor) and (t.dim() or t.requires_grad or not t.is_cpu or t.itemsize < 4):
        return False
    if not (isinstance(t, Tensor | float) and times.is_cpu and values.is_cpu):
        return False
    if times.dim() > 1 or times.requires_grad or times.itemsize < 4:
        return False
    is_watched = has_torch_function((times,)) or transforms_active() or torch.jit.is_tracing()
    is_long = values.requires_grad and values.numel() > LONG_TABLE and torch.is_grad_enabled()
    return not (is_watched or is_long or torch.compiler.is_compiling())


def _knots_until_float(
    knots: np.ndarray, t: float, rounded: Callable[[float], float | np.floating]
) -> int:
    """`knots_until` for one float. `rounded` rounds a knot to the dtype that `t` came in."""
    count = int(knots.searchsorted(knots.dtype.type(t), "right"))
    while count < len(knots) and rounded(knots[count]) <= t:
        count += 1
    while count and rounded(knots[count - 1]) > t:
        count -= 1
    return count


def _rows_around(count: Number, length: int, kind: str) -> list[Number]:
    """The rows to interpolate between, for a time that `count` of the `length` times precede."""
    offsets = {"hold": (-1,), "linear": (-1, 0), "cubic": (-2, -1, 0, 1)}[kind]
    return [clamp(count + offset, 0, length - 1) for offset in offsets]
