"""Options for running as many tests as fit in a time, in an order that changes from run to run."""

import hashlib
import time

import pytest

_DEADLINE = pytest.StashKey[float]()


def pytest_addoption(parser):
    parser.addoption("--shuffle", metavar="SEED", help="run the tests in an order seeded by this")
    parser.addoption("--minutes", type=float, help="skip the tests that have not begun by then")


def pytest_configure(config):
    if (minutes := config.getoption("--minutes")) is not None:
        config.stash[_DEADLINE] = time.monotonic() + 60 * minutes


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each of xdist's workers sorts for itself, and all must agree."""
    if (seed := config.getoption("--shuffle")) is not None:
        items.sort(key=lambda item: hashlib.sha256(f"{seed} {item.nodeid}".encode()).digest())


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.monotonic() > item.config.stash.get(_DEADLINE, float("inf")):
        pytest.skip("the time is up")
