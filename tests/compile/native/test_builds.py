"""Building the engine on machines that are set up in other ways, and the builds on disk."""

import math
import os
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import aca
from aca._compile import route
from aca._compile.native import library, plan
from tests.helpers import Decay, as_traced, assert_same, gradients_of, quick

pytestmark = pytest.mark.usefixtures("float64")

ROOT = Path(__file__).parents[3]
COMPILER = os.environ.get("CXX") or "c++"
ANSWER = 'extern "C" [[gnu::visibility("default")]] int answer() { return 42; }'


@pytest.fixture
def no_builds(tmp_path, monkeypatch):
    """The cache folder of a process that has built nothing. Inductor's graphs run as traced."""
    folder = tmp_path / "a folder; with $text"
    monkeypatch.setenv("ACA_CACHE_DIR", str(folder))
    monkeypatch.setattr(plan, "_plans", {})
    monkeypatch.setattr(library, "_failures", {})
    monkeypatch.setattr(route, "_reported_failures", set())
    monkeypatch.setattr("aca._compile.inductor.program.compile_graph", as_traced)
    return folder


@pytest.fixture
def wrapped_compiler(no_builds, tmp_path, monkeypatch):
    """Makes CXX run some shell code first. That returns a function which counts the runs."""

    def wrap(code):
        script, log = tmp_path / "the compiler", tmp_path / "runs"
        lines = ["#!/bin/sh", f"echo >> {shlex.quote(str(log))}", code, f'exec {COMPILER} "$@"']
        script.write_text("\n".join(lines))
        script.chmod(0o700)
        monkeypatch.setenv("CXX", str(script))
        return lambda: len(log.read_text())

    return wrap


def without_inductor(monkeypatch):
    def fail(*_):
        raise RuntimeError("Inductor has no compiler either")

    monkeypatch.setattr("aca._compile.inductor.program.compile_graph", fail)


def without_home(monkeypatch):
    def fail():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", fail)


def test_damaged_build_is_not_loaded(no_builds):
    library.load("int answer = 42;")
    (built,) = no_builds.iterdir()
    contents = built.read_bytes()
    built.unlink()
    built.write_bytes(contents[:100])
    library.load("int answer = 42;")
    assert len(built.read_bytes()) == len(contents)


def test_named_folder_that_others_can_write_is_refused(no_builds):
    no_builds.mkdir()
    no_builds.chmod(0o775)
    with pytest.raises(aca.OptionError, match=r"ACA_CACHE_DIR.*others can write"):
        aca.solve(Decay(), torch.ones(()), compile="native")
    with pytest.warns(UserWarning, match="others can write"):
        assert aca.solve(Decay(), torch.ones(()), compile=True).stats.backend == "inductor"


@pytest.mark.parametrize("trouble", ["mode 775", "no folder can be made", "no home"])
def test_unfit_default_folder_gives_way_to_a_private_one(trouble, no_builds, tmp_path, monkeypatch):
    monkeypatch.delenv("ACA_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if trouble == "mode 775":
        (tmp_path / "aca").mkdir()
        (tmp_path / "aca").chmod(0o775)
    elif trouble == "no home":
        without_home(monkeypatch)
    else:  # a read-only home would not stop root
        (tmp_path / "aca").touch()
    assert library.load(ANSWER).answer() == 42
    assert not list(tmp_path.rglob("*.so"))


def test_named_folder_needs_no_home(no_builds, monkeypatch):
    without_home(monkeypatch)
    assert library.load(ANSWER).answer() == 42
    assert list(no_builds.glob("*.so"))


@pytest.mark.parametrize("form", ["{} -pipe -DANSWER=42", "env {} '-DANSWER=40 + 2'"])
def test_compiler_may_be_a_command(form, no_builds, monkeypatch):
    monkeypatch.setenv("CXX", form.format(COMPILER))
    assert library.load(ANSWER.replace("42", "ANSWER")).answer() == 42


def test_linker_without_libmvec(wrapped_compiler):
    wrapped_compiler('case "$*" in *-lmvec*) echo "ld: cannot find -lmvec" >&2; exit 1;; esac')
    assert library.load(ANSWER).answer() == 42


@pytest.mark.parametrize("fallback", ["inductor", "eager"])
def test_failed_build_warns_once_and_is_not_repeated(fallback, wrapped_compiler, monkeypatch):
    count_runs = wrapped_compiler(r"printf 'ld: no lib\351\ncollect2: error: 1\n' >&2; exit 1")
    if fallback == "eager":
        without_inductor(monkeypatch)
    z0 = torch.ones(8 + len(fallback))  # no other test has left graphs of this size
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        func = Decay()
        prepared = aca.prepare(func, z0)
        runs = count_runs()
        solutions = [prepared(z0), aca.solve(func, z0, compile=True)]
    (message,) = (str(x.message) for x in caught if x.category is UserWarning)
    assert "ld: no lib" in message
    for solution in solutions:
        assert solution.stats.backend == fallback
        assert solution.z[0].item() == pytest.approx(1 / math.e, 1e-4)
    with pytest.raises(aca.OptionError, match="ld: no lib"):
        aca.solve(func, z0, compile="native")
    assert count_runs() == runs


def test_without_a_compiler(no_builds, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    without_inductor(monkeypatch)
    with pytest.raises(aca.OptionError, match="no C\\+\\+ compiler"):
        aca.solve(Decay(), torch.ones(7), compile="native")
    with pytest.warns(UserWarning, match="runs eagerly"):
        assert aca.solve(Decay(), torch.ones(7), compile=True).stats.backend == "eager"


class NumPyOnWindows:
    """NumPy 1 there makes int32 of Python's integers, unless they are too large for that."""

    def __getattr__(self, name):
        function = getattr(np, name)
        if name not in ("array", "arange", "full", "where"):
            return function

        def narrowed(*args, **kwargs):
            result = function(*args, **kwargs)
            is_default = not any(x is np.int64 for x in (*args, *kwargs.values()))
            if is_default and result.dtype == np.int64 and (abs(result) < 2**31).all():
                return result.astype(np.int32)
            return result

        return narrowed


def test_default_integer_of_32_bits(monkeypatch):
    z0, k = torch.zeros(3, 2, requires_grad=True), torch.rand(3, 2, requires_grad=True)

    def results():
        monkeypatch.setattr(plan, "_plans", {})
        func = type("Swing", (), {"__call__": lambda _, t, z: 9 * k * z.flip(1) - z})()
        solution = aca.solve(func, z0, compile="native", per_sample=True)
        return [*gradients_of(solution.z.sum(), [z0, k]), solution.stats.refined]

    expected = results()
    for name in ("elements", "lowering", "plan", "settings", "source"):
        monkeypatch.setattr(f"aca._compile.native.{name}.np", NumPyOnWindows())
    assert_same(results(), expected, 0)


@pytest.mark.parametrize("method", quick(["dopri5", "rodas5p"], "dopri5"))
@pytest.mark.parametrize("dtype", quick([torch.float64, torch.float32], torch.float64), ids=str)
def test_optimised_build_for_a_cpu_without_avx(dtype, method, no_builds, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    monkeypatch.setattr(library, "FLAGS", [flag for flag in library.FLAGS if flag != "-O0"])
    rate = (1 + torch.rand(9, 1, dtype=dtype)).requires_grad_()
    z0 = torch.rand(9, 2, dtype=dtype)
    options = {"compile": "native", "per_sample": True, "method": method, "rtol": 1e-5}
    z = aca.solve(lambda t, z: -rate * z * z, z0, options).z
    exact = z0 / (1 + rate * z0)
    found, expected = ([x, *gradients_of(x.sum(), [rate])] for x in (z, exact))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)


def test_windows_is_told_that_it_has_no_native_solves(monkeypatch):
    func = Decay()
    aca.solve(func, torch.ones(()), compile="native")  # so that torch has made its imports
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(aca.OptionError, match="need Linux or macOS"):
        aca.solve(func, torch.ones(()), compile="native")


@pytest.mark.spawns
def test_clone_without_symbolic_links(tmp_path):
    for name in ("aca", "solvers"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=lambda *_: ["solvers"])
    (tmp_path / "aca" / "solvers").write_text("../solvers")
    script = "import aca, torch; print(aca.solvers.methods.__file__)"
    script += "; print(f'{aca.solve(lambda t, z: -z, torch.ones(())).z:.3f}')"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.splitlines() == [str(tmp_path / "solvers" / "methods.py"), "0.368"]


@pytest.mark.compiles
def test_engine_under_the_sanitizers():
    runtime = subprocess.check_output(["c++", "-print-file-name=libasan.so"], text=True).strip()
    runtimes = [runtime, runtime.replace("libasan", "libstdc++")]
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    script = (
        f"import pytest, sys; from aca._compile.native import library; library.FLAGS += {flags}; "
    )
    files = [f"tests/compile/native/test_{name}.py" for name in ("solves", "resets")]
    script += f"sys.exit(pytest.main(['-q', '-x', '-s', *{files}]))"
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
