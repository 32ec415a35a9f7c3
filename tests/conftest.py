import gc
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from aca._compile import cache
from aca._compile.inductor import program
from aca._compile.native import library
from aca._compile.native import solve as native
from tests import simdevice
from tests.helpers import as_traced

ONLY_SLOW = pytest.StashKey[list]()
"""The test functions that `make test` would leave out without a reason."""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the problems are tiny, and the tests run in parallel


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    """Dynamo compiles a function only eight times, and many tests share a field's `forward`."""
    torch.compiler.reset()


@pytest.fixture
def no_garbage_collection():
    """Memory that only a cycle holds then counts as leaked."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True, scope="session")
def _native_builds():
    """They stay in the checkout, and are built for a short wait, with every warning an error."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACA_CACHE_DIR", str(Path(__file__).parents[1] / ".native_cache"))
        patch.setattr(library, "FLAGS", [*library.FLAGS, "-O0", "-Wall", "-Wextra", "-Werror"])
        yield


@pytest.fixture
def graphs(request, monkeypatch):
    """An empty cache. Its graphs run as they were traced, unless the parameter is "inductor"."""
    monkeypatch.setattr(program, "CACHE", cache.GraphCache())
    monkeypatch.setattr(native, "_MOST_STATES", 0)  # so that compile=True takes Inductor's path
    monkeypatch.setattr(native, "_MOST_STIFF_STATES", 0)
    if getattr(request, "param", "traced") == "traced":
        monkeypatch.setattr(program, "compile_graph", as_traced)
    return program.CACHE


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


_no_stand_in = simdevice.why_unavailable()
_needs_stand_in = pytest.mark.skipif(bool(_no_stand_in), reason=_no_stand_in)
STAND_INS = {mode: pytest.param(mode, marks=_needs_stand_in) for mode in simdevice.MODES}
ACCELERATORS = [*STAND_INS.values(), pytest.param("cuda", marks=needs_cuda)]


@pytest.fixture(params=["cpu", *ACCELERATORS])
def device(request):
    """On a device without float64, the default dtype is float32, whatever the module's is."""
    if request.param not in simdevice.MODES:
        yield torch.device(request.param)
        return
    dtype = torch.get_default_dtype()
    if request.param == simdevice.SINGLE:
        torch.set_default_dtype(torch.float32)
    with simdevice.in_use(request.param) as stand_in:
        yield stand_in
    torch.set_default_dtype(dtype)


def _device_of(item):
    """The type of the device that a test runs on, or None if it has no device parameter."""
    if needs_cuda.mark in item.iter_markers("skipif"):
        return "cuda"
    name = item.callspec.params.get("device") if hasattr(item, "callspec") else None
    return simdevice.NAME if name in simdevice.MODES else name


def pytest_addoption(parser):
    choices = ["cpu", simdevice.NAME, "cuda"]
    parser.addoption("--device", choices=choices, help="run only the device tests, on this device")


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--device"):
        config.hook.pytest_deselected(items=[x for x in items if _device_of(x) != chosen])
        items[:] = [item for item in items if _device_of(item) == chosen]
    _mark_slow_cases(items)
    quick = {x.function for x in items if not x.get_closest_marker("slow") and not _needs_gpu(x)}
    checked = (x for x in items if not _is_always_slow(x) and not _needs_gpu(x))
    config.stash[ONLY_SLOW] = sorted({x.originalname for x in checked if x.function not in quick})


def _is_always_slow(item):
    return bool(item.get_closest_marker("compiles") or item.get_closest_marker("spawns"))


def _needs_gpu(item):
    return _device_of(item) == "cuda"


def _mark_slow_cases(items):
    cases = Counter()
    for item in items:
        if _is_always_slow(item):
            item.add_marker(pytest.mark.slow)
        if mark := item.get_closest_marker("mostly_slow"):
            if cases[item.function] % mark.args[0]:
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1
        mark = item.get_closest_marker("slow_on_stand_in")
        if mark and _device_of(item) == simdevice.NAME:
            spared = mark.kwargs.get("unless", {})
            params = item.callspec.params
            if not (spared and all(params[name] in values for name, values in spared.items())):
                item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    """Each process, xdist's workers too, gets here before its first test."""
    is_needed = any(_device_of(item) == simdevice.NAME for item in session.items)
    if is_needed and not _no_stand_in and not session.config.option.collectonly:
        simdevice.register()
    gc.freeze()  # or each full collection would walk torch's modules and all the test cases
