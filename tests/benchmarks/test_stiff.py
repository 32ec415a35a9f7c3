"""The stiff benchmark measures what it says, and its command runs. No test looks at a time."""

from dataclasses import replace

import pytest
import torch

from benchmarks import diffrax_process
from benchmarks.contenders import aca_solution
from benchmarks.gradients import gradient_error
from benchmarks.reference import reference_gradient
from benchmarks.stiff import __main__ as stiff
from benchmarks.stiff import diffusion, work_precision
from benchmarks.stiff.problems import PROBLEMS
from benchmarks.workloads import make
from tests.benchmarks.test_benchmarks import NEEDS_DIFFRAX, PNG, row


def shrunk(name="diffusion"):
    workload = make(name)
    return replace(workload, z0=workload.z0[:16, :16].clone(), times=workload.times / 200)


def run(study, out):
    stiff.main(["--studies", study, "--repeats", "1", "--out", str(out)])
    return (out / "stiff.md").read_text(encoding="utf-8")


def test_diffusion_reports_its_three_targets(tmp_path, monkeypatch):
    monkeypatch.setattr(diffusion, "make", shrunk)
    text = run("diffusion", tmp_path)
    assert row(text, "rkc: time ÷ dopri5, gradient_rtol=inf")[3] == "0.15"
    assert row(text, "rkc: error in dL/dθ")[3] == "met"
    assert "stages" in row(text, "rkc: peak memory in states")[2]


def test_stages_are_counted_without_the_power_iteration():
    workload = shrunk()
    stats = aca_solution(workload, method="rkc").stats
    longest = float(torch.tensor(stats.step_times).diff().max())
    needed = (1.54 * longest * 800) ** 0.5  # √(1.54·h·ρ)
    steps = diffusion.count_steps(workload, method="rkc")
    assert steps.accepted == stats.accepted
    assert needed <= steps.most_stages <= 1.2 * needed + 2


def test_the_fixed_step_reference_agrees_with_the_adaptive_one_and_is_cached_apart(tmp_path):
    workload = shrunk()
    workload = replace(workload, times=workload.times / 4)
    fixed, adaptive = (reference_gradient(workload, tmp_path, h) for h in (2e-4, None))
    assert 0 < gradient_error(fixed, adaptive).parameters < 1e-4
    assert fixed.loss.dtype == torch.float64


@pytest.mark.parametrize(
    "with_diffrax", [False, pytest.param(True, marks=[NEEDS_DIFFRAX, pytest.mark.slow])]
)
def test_work_precision_has_a_row_for_each_solver(with_diffrax, tmp_path, monkeypatch):
    monkeypatch.setattr(diffrax_process, "is_installed", lambda: with_diffrax)
    monkeypatch.setattr(work_precision, "PROBLEMS", [PROBLEMS[0]._replace(t1=1.0)])
    monkeypatch.setattr(work_precision, "RTOLS", [1e-4])
    text = run("work-precision", tmp_path)
    peers = ["diffrax Kvaerno3", "diffrax Kvaerno5"] if with_diffrax else []
    for solver in ["aca rodas5p", "SciPy Radau", *peers]:
        _, _, error, _, steps, evaluations = row(text, solver)
        assert 0 < float(error) < 1e-2
        assert int(evaluations) > 3 * int(steps)
    assert ("diffrax is not installed" in text) != with_diffrax
    assert (tmp_path / "work-precision.png").read_bytes().startswith(PNG)
