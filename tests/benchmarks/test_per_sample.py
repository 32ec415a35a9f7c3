"""The per-sample benchmark measures what it says, and its command runs. No test looks at a time."""

import pytest
import torch

from benchmarks import diffrax_race, scaling
from benchmarks.contenders import aca_solution, entered
from benchmarks.contest import Result, check
from benchmarks.gradients import gradient_error, reference_gradient
from tests.benchmarks.test_benchmarks import NEEDS_DIFFRAX, row, run_study, shrunk


@pytest.mark.parametrize(
    ("name", "contender", "error"),
    [("irregular", "torchode", 1e-3), ("irregular", "aca", 1e-3), ("kinetics", "aca", 1e-5)],
)
def test_solvers_agree_with_the_reference(name, contender, error):
    pytest.importorskip(contender)
    workload = shrunk(name)
    result = check(*entered([contender], name, workload), workload, reference_gradient(workload))
    assert (result.failure, result.warnings) == (None, [])
    assert max(result.error) < error


def test_larger_sizes_take_the_same_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "RESETS", (1, 2))
    monkeypatch.setattr(scaling, "SAMPLES", 10)
    text = run_study(tmp_path, "sizes")
    assert len({row(text, size)[5] for size in ("3 × 2", "30 × 2", "3 × 20")}) == 1
    assert row(text, "on_event")[1] == "ms"
    assert float(row(text, "patients of `dosing`")[3]) > 0


def test_the_resets_happen_as_often_as_the_tables_say():
    plain, jumps, events = (
        aca_solution(scaling.with_resets(shrunk("irregular"), kind, 3))
        for kind in ("no reset", "on_jump", "on_event")
    )
    assert len(events.event_times) == 3
    torch.testing.assert_close(events.z, jumps.z)
    assert float(jumps.z.detach().norm() / plain.z.detach().norm()) == pytest.approx(0.997, 1e-4)


def test_targets_refer_to_the_fastest_diffrax_solver_that_is_right():
    peers = {
        "a": Result("a", failure="no"),
        "b": Result("b", seconds=2),
        "c": Result("c", seconds=1),
    }
    labels = {name: peer.label for name, peer in diffrax_race.fastest_first(peers).items()}
    assert labels == {"diffrax": "c", "b": "b", "a": "a"}


@NEEDS_DIFFRAX
@pytest.mark.compiles
@pytest.mark.parametrize("name", ["irregular", "kinetics", "diffusion"])
def test_diffrax_solves_the_same_problem(name):
    workload, solver = shrunk(name), diffrax_race.SOLVERS.get(name, ["Dopri5"])[0]
    with diffrax_race.DiffraxProcess() as process:
        gradient = diffrax_race.as_gradient(process.load(name, workload, solver, tune=False))
    assert max(gradient_error(gradient, reference_gradient(workload))) < 100 * workload.rtol
