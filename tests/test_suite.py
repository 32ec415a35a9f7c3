"""`make test` leaves no test function out, and CI's share of the slow cases varies and counts."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.conftest import ONLY_SLOW

SAMPLE = """
import pytest

@pytest.mark.parametrize("n", range(8))
def test_sample(n):
    assert n != 5
"""


def test_every_test_function_has_a_quick_case_unless_it_compiles_or_spawns(request):
    assert request.config.stash[ONLY_SLOW] == []


def run_sample(folder, *options):
    (folder / "test_sample.py").write_text(SAMPLE)
    settings = {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    settings["PYTEST_ADDOPTS"] = ""
    command = [sys.executable, "-m", "pytest", "-p", "tests.time_box", "-v", *options]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )
    return done.returncode, re.findall(r"\[(\d)\] (?:PASSED|FAILED)", done.stdout)


def test_seed_sets_the_order_and_a_failure_counts(tmp_path):
    first, again, other = (run_sample(tmp_path, "--shuffle", x, "--minutes", "5") for x in "aab")
    assert first == again != other
    assert first[0] == 1
    assert sorted(first[1]) == list("01234567")


def test_running_out_of_time_is_no_failure(tmp_path):
    assert run_sample(tmp_path, "--minutes", "0") == (0, [])
