"""The numerical settings of the forward pass, which a replay must use too."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from aca._field.first_call import coarsest_eps, tf32_eps
from aca._field.state import Layout
from aca._torch.autograd import result_types
from aca._torch.graphs import Survey

_BACKENDS: Any = torch.backends
_FLAGS = [
    *((_BACKENDS.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    *((kind, "fp32_precision") for kind in (_BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn)),
    (_BACKENDS.cuda.matmul, "fp32_precision"),
    (_BACKENDS.mkldnn, "enabled"),
]


class Precision:
    """Remembers the forward pass's autocast and kernel settings, and its coarsest dtype.

    A replay runs under the same settings. The dtypes tell `Check` how much rounding to allow.
    """

    def __init__(self, layout: Layout) -> None:
        self._device_types = [
            kind for kind in {"cpu", layout.device.type} if torch.amp.is_autocast_available(kind)
        ]
        self._autocast = self._autocast_now()
        self._attention, self._flags, self._device = _attention_backends(), _flags(), layout.device
        self.eps = coarsest_eps(layout.working_dtypes)
        """The precision of the solver's own arithmetic."""
        self.low_eps = coarsest_eps([*layout.dtypes, *self._autocast.values()])
        """The coarsest precision in use."""

    @property
    def allowance(self) -> float:
        """How far a replayed step may end from the recorded one, relative to the change in z."""
        return max(math.sqrt(self.eps), 2 * self.low_eps)

    def read_graph(self, found: Survey) -> None:
        """Update `low_eps` from the dtypes in a graph, since the field may cast down by itself."""
        dtypes = {dtype for node in found.nodes for dtype, _ in result_types(node)}
        names = (node.name() for node in found.nodes) if torch.float32 in dtypes else ()
        self.low_eps = max(self.low_eps, coarsest_eps(dtypes), tf32_eps(names, self._device))

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """Enable the forward pass's kernels. Some of the others have no second derivative."""
        with ExitStack() as stack:
            if _attention_backends() != self._attention:
                stack.enter_context(sdpa_kernel(self._attention))
            if (flags := _flags()) != self._flags:
                stack.callback(_set_flags, flags)
                _set_flags(self._flags)
            yield

    def autocast_differs(self) -> bool:
        return self._autocast_now() != self._autocast

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Autocast as it was in the forward pass."""
        with ExitStack() as stack:
            for kind in self._device_types:
                dtype = self._autocast.get(kind)
                if dtype is not None or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            yield

    def _autocast_now(self) -> dict[str, torch.dtype]:
        enabled = filter(torch.is_autocast_enabled, self._device_types)
        return {kind: torch.get_autocast_dtype(kind) for kind in enabled}


@contextmanager
def uncached_casts() -> Iterator[None]:
    """Disable autocast's cache, which would reuse casts made without grad when grad is on."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class _FastPath:
    """The flag is process-wide, so the first user clears it and the last one restores it."""

    lock, users, was_enabled = threading.Lock(), 0, True


@contextmanager
def without_inference_kernels() -> Iterator[None]:
    """Disable attention's fast path, which runs without grad and treats padding differently."""
    with _FastPath.lock:
        if not _FastPath.users:
            _FastPath.was_enabled = torch.backends.mha.get_fastpath_enabled()
        _FastPath.users += 1
        torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        with _FastPath.lock:
            _FastPath.users -= 1
            if not _FastPath.users:
                torch.backends.mha.set_fastpath_enabled(_FastPath.was_enabled)


def _flags() -> list[Any]:
    return [getattr(owner, name) for owner, name in _FLAGS]


def _set_flags(values: list[Any]) -> None:
    for (owner, name), value, now in zip(_FLAGS, values, _flags(), strict=True):
        if value != now:
            setattr(owner, name, value)


def _attention_backends() -> list[SDPBackend]:
    flags = torch.backends.cuda  # they hold for the CPU too
    enabled = {
        SDPBackend.MATH: flags.math_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
    }
    return [backend for backend, is_enabled in enabled.items() if is_enabled]
