"""Compiling a generated source with the system's compiler, and caching the result on disk.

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
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from aca._compile.cache import NotCompilable
from aca._torch.interrupts import interruptible

ENGINE = Path(__file__).parent / "engine"
FLAGS = [
    "-std=c++17",
    "-O3",
    "-fopenmp-simd",
    "-fPIC",
    "-shared",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fvisibility=hidden",
]
_VECTOR_MATH_FLAGS = ("-DACA_VECTOR_MATH", "-lmvec")
_VECTOR_MATH_GLIBC = (2, 35)  # the first whose libmvec has tanh
_QUOTED_LINES = 3  # of the compiler's message

_failures: dict[str, str] = {}
"""By a build's key, the compiler's message. The same command would only fail again."""


class BuildFailed(NotCompilable):
    """The field has a native form, but this machine cannot build or load it."""


class _Compiler(NamedTuple):
    command: tuple[str, ...]
    files: tuple[tuple[float, int], ...]
    """The time and size of each program in the command, which change when it is replaced."""


def vector_bytes() -> int:
    return 32 if torch.backends.cpu.get_cpu_capability().startswith("AVX") else 16


def load(source: str) -> ctypes.CDLL:
    """The build of `source`, from the cache on disk or from the compiler."""
    compiler = _compiler()
    flags = list(FLAGS)
    if vector_bytes() == 32:
        flags += ["-mavx2", "-mfma"]
    parts = source, _headers(), flags, compiler, platform.machine(), platform.libc_ver()
    key = _digest(repr(parts).encode())
    if key in _failures:
        raise BuildFailed(_failures[key])
    try:
        return _load_from(_cache_folder(), key, compiler, flags, source)
    except OSError as error:
        if os.environ.get("ACA_CACHE_DIR"):
            raise BuildFailed(f"ACA_CACHE_DIR must name a folder of your own: {error}") from error
    try:
        # A library stays loaded after its file is gone, so this build serves the whole process.
        with tempfile.TemporaryDirectory(prefix="aca-") as folder:
            return _load_from(Path(folder), key, compiler, flags, source)
    except OSError as error:
        _failures[key] = f"no folder can hold its build, so set ACA_CACHE_DIR: {error}"
        raise BuildFailed(_failures[key]) from error


def _load_from(
    folder: Path, key: str, compiler: _Compiler, flags: list[str], source: str
) -> ctypes.CDLL:
    for path in folder.glob(f"{key}-*.so"):
        if path.name == _file_name(key, path):
            return ctypes.CDLL(str(path))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, "field.so")
        if _has_vector_math(compiler):
            flags = [*flags, *_VECTOR_MATH_FLAGS]
        if message := _compile(compiler, flags, source, built):
            _failures[key] = f"the C++ compiler failed: {message}"
            raise BuildFailed(_failures[key])
        path = built.replace(folder / _file_name(key, built))
    return ctypes.CDLL(str(path))


def _file_name(key: str, built: Path) -> str:
    return f"{key}-{_digest(built.read_bytes())}.so"


def _compile(compiler: _Compiler, flags: list[str], source: str, built: Path) -> str | None:
    """None if the compiler has written `built`, and otherwise its message."""
    command = [*compiler.command, "-x", "c++", "-", "-I", str(ENGINE), "-o", str(built), *flags]
    try:
        with interruptible():
            done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    except OSError as error:
        return str(error)
    if not done.returncode and built.exists():
        return None
    # The message is in the encoding of the compiler's locale, and may quote any bytes.
    output = (done.stderr or done.stdout).decode(errors="replace")
    return _first_error(output) or f"it built nothing, and its exit status was {done.returncode}"


def _first_error(output: str) -> str:
    """A linker gives its reason in the lines before the one that says "error"."""
    lines = output.strip().splitlines()
    end = next((i + 1 for i, line in enumerate(lines) if "error" in line), len(lines))
    return "\n".join(lines[:end][-_QUOTED_LINES:])


def _compiler() -> _Compiler:
    """`CXX` is a path, which may have spaces, or a command such as "ccache g++ -pipe"."""
    given = os.environ.get("CXX", "").strip() or "c++"
    try:
        words = [given] if shutil.which(given) else shlex.split(given)
        name, *arguments = words
    except ValueError as error:
        raise BuildFailed(f"CXX={given!r} is not a command: {error}") from None
    if (path := shutil.which(name)) is None:
        raise BuildFailed(f"there is no C++ compiler: {name!r} was not found, so set CXX")
    programs = [path, *filter(None, map(shutil.which, arguments))]
    files = tuple((facts.st_mtime, facts.st_size) for facts in map(os.stat, programs))
    return _Compiler((path, *arguments), files)


@functools.cache
def _has_vector_math(compiler: _Compiler) -> bool:
    """A compiler with libraries of its own, as conda's has, may lack the system's libmvec."""
    library, version = platform.libc_ver()
    if vector_bytes() != 32 or library != "glibc":
        return False
    if tuple(map(int, version.split(".")[:2])) < _VECTOR_MATH_GLIBC:
        return False
    with tempfile.TemporaryDirectory(prefix="aca-") as scratch:
        flags = ["-shared", *_VECTOR_MATH_FLAGS]
        return _compile(compiler, flags, "", Path(scratch, "empty.so")) is None


def _cache_folder() -> Path:
    """Raises OSError unless it is the user's alone. Whoever can write there can run code."""
    if named := os.environ.get("ACA_CACHE_DIR"):
        folder = Path(named)
    else:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or _home() / ".cache", "aca")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    facts = folder.stat()
    if facts.st_uid != os.getuid() or facts.st_mode & 0o022:
        raise PermissionError(f"others can write into {folder}")
    return folder.absolute()


def _home() -> Path:
    try:
        return Path.home()
    except (KeyError, RuntimeError) as error:  # as for a user id that has no entry in a container
        raise FileNotFoundError("there is no home folder") from error


@functools.cache
def _headers() -> str:
    return _digest(b"".join(path.read_bytes() for path in sorted(ENGINE.glob("*.hpp"))))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
