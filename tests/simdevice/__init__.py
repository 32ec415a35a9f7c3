"""A stand-in accelerator, for finding without a GPU what breaks on one.

Like CUDA, it runs the backward pass on a thread of its own, refuses host arrays as operands, and
rounds allocations to 512 bytes. It has no streams, generator, autocast, convolutions or running
statistics, and says nothing about speed. Call `register` before the process's first backward pass,
which is when autograd counts the devices.

It has two modes. In `PINNING` it pins host memory as CUDA does, and an upload from any other memory
counts as a wait. In `SINGLE` it refuses float64 as MPS does, and pins nothing.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import shutil
import subprocess
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from filelock import FileLock  # torch depends on it

from aca.solvers import transfer

NAME = "sim"
PINNING = "sim"
SINGLE = "sim32"
MODES = (PINNING, SINGLE)
_CACHE = Path(__file__).parents[2] / ".simdevice_cache"


class Counters(NamedTuple):
    live_bytes: int
    peak_bytes: int
    reads: int
    """How often the host waited for a value: `item`, `equal`, a copy to the CPU."""
    blocking_uploads: int
    operations: int


def why_unavailable() -> str:
    """The reason to skip the stand-in on this machine, or an empty string."""
    if torch.accelerator.is_available():
        return "PyTorch has one accelerator in a process, and the stand-in would displace this one"
    if sys.platform != "linux" or not shutil.which("c++"):
        return "the stand-in device needs Linux and a C++ compiler"
    return ""


def skip_for(device: torch.device, feature: str) -> None:
    if device.type == NAME:
        pytest.skip(f"the stand-in device has no {feature}")


@functools.cache
def _library() -> ctypes.CDLL:
    source, root = Path(__file__).with_name("sim.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + str(root).encode() + torch.__version__.encode())
    path = _CACHE / f"simdevice-{key.hexdigest()[:16]}.so"
    _CACHE.mkdir(exist_ok=True)
    with FileLock(_CACHE / "lock"):  # one of pytest's workers builds it, and the others wait
        if not path.exists():
            partial = path.with_suffix(".partial")
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{root}/include"]
            links = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run(["c++", *flags, str(source), *links, "-o", str(partial)], check=True)
            partial.replace(path)
    library = ctypes.CDLL(str(path))
    library.read_counter.restype = ctypes.c_long
    return library


@functools.cache
def register() -> None:
    """Build and load the device. Outside `in_use` it reports itself absent, like a missing GPU."""
    library = _library()
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        in_use=False,
        is_available=lambda: module.in_use,
        is_initialized=lambda: module.in_use,
        device_count=lambda: int(module.in_use),
        current_device=lambda: 0,
        device=lambda index: nullcontext(),
        synchronize=lambda *device: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.zeros(16, dtype=torch.uint8, device="cpu"),
        set_rng_state=lambda state, device=None: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        memory_allocated=lambda device=None: counters().live_bytes,
        max_memory_allocated=lambda device=None: counters().peak_bytes,
        reset_peak_memory_stats=lambda device=None: library.reset_peak(),
        _is_in_bad_fork=lambda: False,
    )
    torch._register_device_module(NAME, module)


@contextmanager
def in_use(mode: str = PINNING) -> Iterator[torch.device]:
    _library().set_mode(mode == PINNING, mode != SINGLE)
    # A real device never changes what it can do, so the library asks only once.
    transfer.has_float64.cache_clear()
    transfer.pins_memory.cache_clear()
    module = getattr(torch, NAME)
    module.in_use = True
    try:
        yield torch.device(NAME, 0)
    finally:
        module.in_use = False


def counters() -> Counters:
    return Counters(*map(_library().read_counter, range(len(Counters._fields))))
