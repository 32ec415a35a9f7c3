"""The per-sample benchmark measures what it says, and its command runs. No test looks at a time."""

from dataclasses import replace

import pytest
import torch

from benchmarks import diffrax_process, diffrax_race, per_sample, scaling
from benchmarks.contenders import aca_solution
from benchmarks.contest import Result
from benchmarks.gradients import gradient_error
from benchmarks.reference import reference_gradient
from benchmarks.workloads import Robertson, make
from tests.benchmarks import test_stiff
from tests.benchmarks.test_benchmarks import NEEDS_DIFFRAX, row


def shrunk(name):
    if name == "diffusion":
        return test_stiff.shrunk()
    workload = make(name)
    if name == "irregular":
        return replace(workload, z0=workload.z0[:3], times=workload.times[:3, :3])
    return replace(workload, func=Robertson(2), z0=workload.z0[:2], times=workload.times / 1e8)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(per_sample, "make", shrunk)
    monkeypatch.setattr(diffrax_process, "is_installed", lambda: False)

    def run(study):
        runs = per_sample.main(["--studies", study, "--repeats", "1", "--out", str(tmp_path)])
        return runs.get(study), (tmp_path / "per-sample.md").read_text(encoding="utf-8")

    return run


def test_torchode_solves_the_same_irregular_problem(run):
    pytest.importorskip("torchode")
    results, text = run("irregular")
    for result in results.values():
        assert (result.failure, result.warnings) == (None, [])
        assert max(result.error) < 1e-3
    assert row(text, "aca: time ÷ torchode")[3] == "0.9"
    assert row(text, "aca: peak memory ÷ torchode")[3] == "0.25"


def test_kinetics_agrees_with_the_sensitivity_equations_and_runs_without_diffrax(run):
    results, text = run("kinetics")
    assert max(results["aca"].error) < 1e-5
    assert row(text, "aca: time ÷ diffrax Kvaerno3")[3:] == ["1.5", "not shown: a solver failed"]


def test_larger_sizes_take_the_same_turns(run):
    _, text = run("sizes")
    assert len({row(text, size)[5] for size in ("3 × 2", "30 × 2", "3 × 20")}) == 1


def test_the_resets_happen_as_often_as_the_tables_say(run, monkeypatch):
    plain, jumps, events = (
        aca_solution(scaling.with_resets(shrunk("irregular"), kind, 3))
        for kind in ("no reset", "on_jump", "on_event")
    )
    assert len(events.event_times) == 3
    torch.testing.assert_close(events.z, jumps.z)
    assert float(jumps.z.detach().norm() / plain.z.detach().norm()) == pytest.approx(0.997, 1e-4)
    monkeypatch.setattr(scaling, "RESETS", (1, 2))
    _, text = run("resets")
    assert row(text, "on_event")[1] == "ms"


def test_targets_refer_to_the_fastest_diffrax_solver_that_is_right():
    peers = {
        "a": Result("a", failure="no"),
        "b": Result("b", seconds=2),
        "c": Result("c", seconds=1),
    }
    labels = {name: peer.label for name, peer in diffrax_race.fastest_first(peers).items()}
    assert labels == {"diffrax": "c", "b": "b", "a": "a"}


@NEEDS_DIFFRAX
@pytest.mark.slow
@pytest.mark.parametrize("name", ["irregular", "kinetics", "diffusion"])
def test_diffrax_solves_the_same_problem(name):
    workload, solver = shrunk(name), diffrax_race.SOLVERS.get(name, ["Dopri5"])[0]
    with diffrax_process.DiffraxProcess() as process:
        gradient = diffrax_race.as_gradient(process.load(name, workload, solver, tune=False))
    assert max(gradient_error(gradient, reference_gradient(workload))) < 100 * workload.rtol
