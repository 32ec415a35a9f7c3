"""The stiff benchmark measures what it says, and its command runs. No test looks at a time."""

from dataclasses import replace

import pytest
import torch

from benchmarks import stiff
from benchmarks.contest import Settings
from benchmarks.gradients import gradient_error, reference_gradient
from tests.benchmarks.test_benchmarks import CPU, NEEDS_DIFFRAX, PNG, row, run_study, shrunk


def test_diffusion_sets_rkc_against_dopri5(tmp_path, monkeypatch):
    monkeypatch.setattr(stiff, "work_precision", lambda settings: [])
    text = run_study(tmp_path, "stiff")
    assert row(text, "rkc: time ÷ dopri5, gradient_rtol=inf")[3] == "0.15"
    assert float(row(text, "rkc")[-1]) < 5e-3


def test_the_fixed_step_reference_agrees_with_the_adaptive_one_and_is_cached_apart(tmp_path):
    workload = shrunk("diffusion")
    workload = replace(workload, times=workload.times / 4)
    fixed, adaptive = (reference_gradient(workload, tmp_path, h) for h in (2e-4, None))
    assert 0 < gradient_error(fixed, adaptive).parameters < 1e-4
    assert fixed.loss.dtype == torch.float64


@pytest.mark.parametrize(
    "with_diffrax", [False, pytest.param(True, marks=[NEEDS_DIFFRAX, pytest.mark.slow])]
)
def test_work_precision_has_a_row_for_each_solver(with_diffrax, tmp_path, monkeypatch):
    monkeypatch.setattr(stiff, "is_installed", lambda: with_diffrax)
    monkeypatch.setattr(stiff, "PROBLEMS", [stiff.PROBLEMS[0]._replace(t1=1.0)])
    monkeypatch.setattr(stiff, "RTOLS", [1e-4])
    text = "\n".join(stiff.work_precision(Settings(CPU, 1, tmp_path)))
    peers = ["diffrax Kvaerno3", "diffrax Kvaerno5"] if with_diffrax else []
    for solver in ["aca rodas5p", "SciPy Radau", *peers]:
        _, _, error, _, steps, evaluations = row(text, solver)
        assert 0 < float(error) < 1e-2
        assert int(evaluations) > 3 * int(steps)
    assert ("diffrax is not installed" in text) != with_diffrax
    assert (tmp_path / "stiff.png").read_bytes().startswith(PNG)
