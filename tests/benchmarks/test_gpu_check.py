"""`make gpu-check` ends with a report, whatever its parts do."""

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Outcome, Part


@pytest.fixture
def check(tmp_path):
    def run(*parts, seconds=60):
        report = tmp_path / "results" / "report.md"
        return gpu_check.check(parts, "cpu", seconds, report), report.read_text("utf-8")

    return run


def script(name, code, ends_by=1.0, **more):
    return Part(name, ["-c", code], ends_by, **more)


def test_tables_are_gathered(check):
    is_ok, report = check(script("Speed", r"print('# Speed\n\n## tiny\n\n| aca | 1 |')"))
    assert is_ok
    assert "## Speed\n\n### tiny\n\n| aca | 1 |" in report


def test_a_crash_a_hang_or_a_missing_package_costs_only_its_part(check, monkeypatch):
    monkeypatch.setattr(gpu_check, "_GRACE_SECONDS", 0.2)
    hang = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(99)"
    is_ok, report = check(
        script("Hang", hang, ends_by=0.01),
        script("Late", "", ends_by=0.01),
        script("Crash", "print('so far'); raise ValueError('broken')"),
        script("Needy", "", needs=("no_such_package",)),
        script("Fine", ""),
    )
    assert not is_ok
    rows = ["Hang | stopped at", "Late | not run: out of time", "Crash | failed", "Fine | ok"]
    for text in [*rows, "needs no_such_package", "so far", "ValueError: broken"]:
        assert text in report


def test_nothing_runs_without_the_device(check):
    is_ok, report = check(script("Device", "exit(1)", is_essential=True), script("Tests", ""))
    assert not is_ok
    assert "| Tests | not run |" in report


def test_tests_are_counted_without_pytests_summary():
    output = (
        "tests/a.py::test_one[cuda] PASSED [ 10%]\n"
        "[gw1] [ 20%] PASSED tests/a.py::test_two[with spaces-cuda]\n"
        "[gw0] [ 30%] FAILED tests/a.py::test_three[cuda]\n"
    )
    report = gpu_check.render("cuda", {"Tests": Outcome("stopped at its time limit", 9, output)})
    assert "2 passed, 1 failed." in report
    assert "test_three" in report


def test_optional_packages_are_left_out_with_a_note(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "is_installed", lambda name: name not in ("xdist", "torchode"))
    arguments = {x for part in gpu_check.make_parts("cuda", tmp_path) for x in part.arguments}
    assert "tests/torch/test_device.py" in arguments
    assert not arguments & {"-n", "torchode"}
    assert gpu_check.render("cuda", {}).count("is not installed") == 2
