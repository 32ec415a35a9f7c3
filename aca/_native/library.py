"""Compiling a generated source with the system's compiler, and keeping the result on disk.

A file's name has a hash of all that went into it, and one of its own bytes. So a build for another
compiler or CPU is never found, and a damaged file is never loaded. Files appear by renaming, which
makes concurrent processes and kills harmless.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from aca._compile.cache import NotCompilable
from aca._interrupts import interruptible

ENGINE = Path(__file__).parent / "engine"
FLAGS = [
    *("-std=c++17", "-O3", "-fopenmp-simd", "-fPIC", "-shared"),
    *("-fno-math-errno", "-fno-trapping-math", "-fvisibility=hidden"),
]
_VECTOR_MATH = (2, 35)  # the first glibc whose libmvec has tanh


def vector_bytes() -> int:
    return 32 if torch.backends.cpu.get_cpu_capability().startswith("AVX") else 16


def load(source: str) -> ctypes.CDLL:
    compiler, flags = _compiler(), [*FLAGS, *_machine_flags()]
    identity = os.stat(compiler)
    parts = (
        source,
        _headers(),
        flags,
        compiler,
        identity.st_mtime,
        identity.st_size,
        platform.machine(),
    )
    key = _digest(repr(parts).encode())
    try:
        folder = _cache_folder()
        whole = (
            x for x in folder.glob(f"{key}-*.so") if x.stem == f"{key}-{_digest(x.read_bytes())}"
        )
        return ctypes.CDLL(str(next(whole, None) or _build(compiler, flags, source, folder, key)))
    except OSError as error:
        raise NotCompilable(f"its build could not be kept or loaded: {error}") from error


def _build(compiler: str, flags: list[str], source: str, folder: Path, key: str) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, interruptible():
        built = Path(scratch, "field.so")
        command = [compiler, "-x", "c++", "-", "-I", str(ENGINE), "-o", str(built), *flags]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise NotCompilable(f"the C++ compiler failed: {(errors or [done.stderr])[0]}")
        return built.replace(folder / f"{key}-{_digest(built.read_bytes())}.so")


def _compiler() -> str:
    name = os.environ.get("CXX") or "c++"
    if (path := shutil.which(name)) is None:
        raise NotCompilable(f"there is no C++ compiler: {name!r} was not found, so set CXX")
    return path


def _machine_flags() -> list[str]:
    flags = ["-mavx2", "-mfma"] if vector_bytes() == 32 else []
    library, version = platform.libc_ver()
    if flags and library == "glibc" and tuple(map(int, version.split(".")[:2])) >= _VECTOR_MATH:
        flags += ["-DACA_VECTOR_MATH", "-lmvec"]
    return flags


def _cache_folder() -> Path:
    """Whoever can write into it can run code as the user."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "aca")
    folder = Path(os.environ.get("ACA_CACHE_DIR") or default).absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    facts = folder.stat()
    if os.name == "posix" and (facts.st_uid != os.getuid() or facts.st_mode & 0o022):
        raise NotCompilable(f"others can write into {folder}; set ACA_CACHE_DIR to your own folder")
    return folder


@functools.cache
def _headers() -> str:
    return _digest(b"".join(path.read_bytes() for path in sorted(ENGINE.glob("*.hpp"))))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
