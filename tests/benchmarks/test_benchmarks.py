"""The benchmarks measure what they say, and their commands run. No test looks at a time."""

import gc
import math
import os
from dataclasses import replace
from functools import partial
from importlib import import_module
from unittest.mock import patch

import pytest
import torch

from benchmarks import (
    EXPLICIT_WORKLOADS,
    accuracy,
    contest,
    diffrax_race,
    hidden,
    overhead,
    plotting,
    scaling,
    speed,
    sweeps,
)
from benchmarks.__main__ import STUDIES, main
from benchmarks.contenders import (
    ACA,
    ADJOINT,
    BACKPROP,
    CONTENDERS,
    Contender,
    aca_solution,
    aca_solver,
    entered,
)
from benchmarks.contest import Result, Settings, check, compete, typical_times
from benchmarks.gradients import (
    converted,
    differentiate,
    gradient_error,
    members,
    nest_like,
    reference_gradient,
)
from benchmarks.memory import Usage, measure, peak_of_results
from benchmarks.report import MIB
from benchmarks.targets import targets_table
from benchmarks.workloads import Robertson, make

CPU = torch.device("cpu")
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]
NEEDS_DIFFRAX = pytest.mark.skipif(not diffrax_race.is_installed(), reason="needs diffrax")
PEERS_AND_MODES = [
    x for x in speed.DEFAULT_CONTENDERS if x != "half-kept"
]  # which needs more steps
PNG = b"\x89PNG"


def shrunk(name):
    """The workload's own field on a few samples and a short span."""
    workload = make(name)
    if name == "diffusion":
        return replace(workload, z0=workload.z0[:16, :16].clone(), times=workload.times / 200)
    if name == "irregular":
        return replace(workload, z0=workload.z0[:3], times=workload.times[:3, :3])
    if name == "dosing":
        return workload
    if name == "kinetics":
        return replace(workload, func=Robertson(2), z0=workload.z0[:2], times=workload.times / 1e8)
    z0 = nest_like(workload.z0, [part[:4] for part in members(workload.z0)])
    if name == "flow":
        workload.func.noise = workload.func.noise[:4]
    if name == "conv":
        z0 = z0[:1, :, :4, :4].contiguous()
    shortening = 100 if name == "pde" else 10  # or the continuous adjoint would fail there
    return replace(workload, z0=z0, times=workload.times[:4] / shortening)


def row(text, *cells):
    """The one row of a Markdown table that starts with these cells."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    (found,) = [candidate for candidate in rows if candidate[: len(cells)] == list(cells)]
    return found


# Memory


def block(kibibytes, device="cpu"):
    return torch.empty(kibibytes * 1024, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_measure_tells_the_peak_from_what_stays_alive(device):
    kept = [block(64, device)]

    def allocate():
        block(8, device)
        kept.append(block(1, device))
        return block(16, device)

    assert measure(allocate, device) == Usage(peak=17 * 1024, live=1024)


def test_the_peak_of_results_counts_neither_views_nor_what_was_freed():
    older = block(64)

    def allocate():
        block(8)
        return older[1:].zero_(), block(1).view(2, -1), block(16)

    assert peak_of_results(allocate) == 17 * 1024


def test_measure_is_not_confused_by_an_earlier_measurement():
    kept = []
    measure(lambda: kept.append(block(8)))
    assert measure(lambda: (kept.clear(), block(2))) == Usage(peak=2048, live=0)


def test_measure_sees_memory_that_only_a_cycle_holds():
    def leak():
        cycle = [block(4)]
        cycle.append(cycle)

    gc.disable()
    try:
        assert measure(leak).live == 4096
    finally:
        gc.enable()


def test_measure_passes_on_stderr_and_errors_and_adds_nothing(capfd):
    older = [block(1) for _ in range(2000)]  # the allocator complains of each thousandth

    def fail():
        older.clear()
        os.write(2, b"mine\n")
        raise KeyError

    with pytest.raises(KeyError):
        measure(fail)
    assert measure(lambda: block(1)).peak == 1024
    assert capfd.readouterr().err == "mine\n"


# The harness


def test_contenders_take_turns_and_one_lucky_spell_decides_nothing():
    order = []

    def scripted(name, seconds):
        return lambda: order.append(name) or seconds.pop(0)

    stopwatches = {"a": scripted("a", [4, 8, 4]), "b": scripted("b", [2, 4, 0.5, 0.7])}
    assert typical_times(stopwatches, rounds=3, turn_seconds=1) == pytest.approx({"a": 4, "b": 2})
    assert order == ["a", "b", "a", "b", "a", "b", "b"]


@pytest.mark.parametrize("case", [sweeps.exponential(-0.5, 2, 1e-6), sweeps.contracting(3, 1e-6)])
def test_the_reference_agrees_with_the_closed_forms(case):
    reference = reference_gradient(case.workload)
    assert max(gradient_error(reference, case.closed_form)) < 1e-6
    assert float(reference.loss) == pytest.approx(float(case.closed_form.loss), rel=1e-6)


def test_a_cached_reference_is_not_reused_for_another_problem(tmp_path):
    for k in (1, -1, 1):
        workload, truth = sweeps.exponential(k, 1, 1e-4)
        assert max(gradient_error(reference_gradient(workload, tmp_path), truth)) < 1e-5
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("workload_name", EXPLICIT_WORKLOADS)
def test_every_default_contender_solves_the_same_problem(workload_name):
    workload = shrunk(workload_name)
    reference = reference_gradient(workload)
    for contender in entered(PEERS_AND_MODES, workload_name, workload):
        result = check(contender, workload, reference)
        if contender.name == "torchode" and "No module named" in str(result.failure):
            continue
        assert (result.failure, result.warnings) == (None, []), contender.name
        assert max(result.error) < 100 * workload.rtol, contender.name


def test_evaluations_are_split_between_the_passes():
    workload, truth = sweeps.exponential(1, 1, 1e-5)
    for gradient, expected in {"backprop": (16, 0), "aca": (16, 16)}.items():
        contender = Contender("", "", aca_solver(method="rk4", h=0.25, gradient=gradient))
        assert check(contender, workload, truth).evaluations == expected


def test_failures_are_results_and_the_others_still_run():
    def endless(workload):
        while True:
            workload.func(0, workload.z0)

    workload, truth = sweeps.exponential(1, 1, 1e-5)
    not_finite = Contender("nan", "nan", lambda workload: workload.z0 * math.nan)
    contenders = [Contender("endless", "endless", endless), not_finite, CONTENDERS["aca"]]
    results = compete(contenders, workload, truth, rounds=1, turn_seconds=0)
    assert "stopped after 20,000 evaluations" in results["endless"].failure
    assert "not finite" in results["nan"].failure
    assert [result.seconds is None for result in results.values()] == [True, True, False]


def test_targets_are_met_missed_or_left_undecided():
    def run(seconds, mebibytes):
        return {
            "torchdiffeq": Result("peer", seconds=1.0, peak_bytes=100 * MIB),
            "aca": Result("ours", seconds=seconds, peak_bytes=mebibytes * MIB),
            "budget": Result("budget", peak_bytes=13 * MIB),
        }

    failed = run(1, 1) | {"torchdiffeq": Result("peer", failure="no")}
    text = targets_table({"tiny": run(0.71, 50), "pde": run(0.55, 8), "conv": failed})
    assert row(text, "ours: time ÷ peer", "tiny")[2:] == ["0.710", "0.7", "MISSED"]
    assert row(text, "ours: time ÷ peer", "pde")[-1] == "met"
    assert row(text, "ours: peak memory ÷ peer", "pde")[-1] == "MISSED"
    assert row(text, "budget: peak memory in MiB", "pde")[2:] == ["13.000", "12", "MISSED"]
    assert "failed" in row(text, "ours: time ÷ peer", "conv")[-1]


def test_share_of_the_extra_time():
    seconds = {"backprop": 2.0, "half-kept": 2.5, "aca": 3.0}
    text = targets_table({"conv": {k: Result(k, seconds=x) for k, x in seconds.items()}})
    assert row(text, "half-kept: time ÷ aca, both less backprop")[2:] == ["0.500", "0.6", "met"]


def test_the_textbook_solver_takes_our_steps_to_our_gradient():
    workload = converted(make("tiny"), dtype=torch.float64)
    _, checkpoints = overhead.integrate(workload, workload.z0)
    step_times = aca_solution(workload).stats.step_times
    assert [start.t for start in checkpoints] == pytest.approx(step_times[:-1], rel=1e-6)
    theirs = differentiate(overhead.solve_by_the_book, workload)
    assert max(gradient_error(theirs, differentiate(aca_solver(), workload))) < 1e-9


def test_labels_of_crowded_points_do_not_overlap():
    figure, (axes,) = plotting.panels(1, columns=1)
    figure.draw_without_rendering()
    points = [plotting.Point(0.5, 0.5 + i / 100, f"label {i}", "black") for i in range(5)]
    plotting.label_points(axes, points)
    boxes = [text.get_window_extent() for text in axes.texts if text.get_text()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 5


# The commands


def run_study(out, study, *arguments):
    """Runs a study on shrunk workloads, and returns its Markdown."""
    with patch.object(contest, "make", shrunk):
        main(["--studies", study, *arguments, "--repeats", "1", "--out", str(out)])
    return (out / f"{study}.md").read_text(encoding="utf-8")


@pytest.fixture
def run(tmp_path):
    return partial(run_study, tmp_path)


def test_every_study_exists():
    for name, module in STUDIES.items():
        assert callable(getattr(import_module(f"benchmarks.{module}"), name))


@pytest.mark.parametrize("device", DEVICES)
def test_speed_reports_ratios_targets_and_a_plot(run, device, capsys, tmp_path):
    text = run(
        "speed", "--device", device, "--workloads", "series", "--contenders", "torchdiffeq", "aca"
    )
    ours, theirs = ([float(x) for x in row(text, name)[1:5]] for name in (ACA, BACKPROP))
    assert ours[1::2] == pytest.approx([ours[0] / theirs[0], ours[2] / theirs[2]], 0.02, 0.01)
    assert row(text, "aca: peak memory ÷ torchdiffeq.odeint", "series")[3] == "0.25"
    assert capsys.readouterr().out == text
    assert (tmp_path / "speed.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    "flag", ["--device=tpu", "--device=cuda:99", "--repeats=0", "--workloads=x", "--studies=x"]
)
def test_a_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit):
        main([flag])
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


def test_the_plot_labels_every_mode_and_names_those_that_failed():
    results = {
        name: Result(CONTENDERS[name].label, seconds=i, peak_bytes=i * MIB)
        for i, name in enumerate(["aca", "torchdiffeq-adjoint", "kept"], 1)
    }
    results["backprop"] = Result("the loser", failure="no")
    texts = [x.get_text() for x in plotting.time_against_memory({"conv": results}).axes[0].texts]
    assert {"aca, default", ADJOINT, "room for every graph"} < set(texts)
    assert any(text.startswith("Failed") and "the loser" in text for text in texts)


def test_overhead_covers_every_shape(run, monkeypatch):
    monkeypatch.setattr(overhead, "OBJECTS", 100)
    text = run("overhead")
    assert row(text, "textbook ACA")[5] == row(text, "aca")[5]
    assert all(math.isfinite(float(row(text, shape)[1])) for shape in overhead.CARGO)


def test_sweeps_write_tables_plots_and_failures(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeps, "SWEEPS", [replace(sweeps.SWEEPS[4], values=[1e-3])])
    monkeypatch.setattr(sweeps, "METHOD_RTOLS", {"tsit5": [1e-3, 1e-6]})
    assert f"- {ADJOINT} failed at rtol = 1e-3" in run("sweeps")
    assert (tmp_path / "sweeps.png").read_bytes().startswith(PNG)
    text = run("methods")
    loose, tight = (float(row(text, "tsit5", r)[2].split("/")[0]) for r in ("1e-3", "1e-6"))
    assert tight < loose


def test_defaults_study_counts_the_gradients_that_are_right(run, monkeypatch):
    monkeypatch.setattr(accuracy, "MODELS", {"at rest": accuracy.MODELS["pendulum at rest"]})
    monkeypatch.setattr(accuracy, "is_installed", lambda: False)
    assert row(run("defaults"), "within 1%")[1:] == ["1 of 1", "0 of 1", "1 of 1"]


def test_only_backpropagation_keeps_the_activations_of_every_step(tmp_path):
    peaks = scaling.run_steps([16, 32], Settings(CPU, 1, tmp_path))
    states = {
        name: (late - early) / make("series").z0.nbytes for name, (early, late) in peaks.items()
    }
    assert states[ACA] == pytest.approx(16, abs=1)
    assert 16 <= states[scaling.LOOP] < 20  # it also stores the generator's state for each step
    assert states[BACKPROP] > 16 * 10
    assert abs(states[ADJOINT]) < 1
    assert abs(states[scaling.CHECKPOINTED]) < 2


# diffrax and compile=True


def test_a_diffrax_gradient_that_disagrees_is_not_timed():
    truth = sweeps.exponential(1, 1, 1e-5).closed_form
    z0, k = truth.z0[0].numpy(), truth.parameters[0].numpy()
    outcome = diffrax_race.Outcome(float(truth.loss), [z0], [k], 1, 0, None, 0.0)
    assert diffrax_race.check_diffrax(outcome, truth).failure is None
    for wrong in ({"parameter_gradient": [2 * k]}, {"loss": math.nan}):
        assert "disagrees" in diffrax_race.check_diffrax(outcome._replace(**wrong), truth).failure


@NEEDS_DIFFRAX
@pytest.mark.compiles
@pytest.mark.parametrize("name", EXPLICIT_WORKLOADS)
def test_diffrax_solves_the_same_problem(name):
    workload = shrunk(name)
    with diffrax_race.DiffraxProcess() as process:
        gradient = diffrax_race.as_gradient(process.load(name, workload, tune=False))
    reference = reference_gradient(workload)
    assert float(gradient.loss) == pytest.approx(float(reference.loss), rel=10 * workload.rtol)
    assert max(gradient_error(gradient, reference)) < 100 * workload.rtol


@pytest.mark.parametrize("contender", ["aca", "nothing"])
@pytest.mark.spawns
def test_first_calls_run_in_new_processes_and_report_a_crash(contender):
    failures = [call.failure for call in speed.first_calls(contender, "tiny", CPU).values()]
    assert failures == [None, None] if contender == "aca" else "KeyError" in failures[0]


@pytest.mark.compiles
def test_compiled_runs_without_diffrax(run, monkeypatch):
    pytest.importorskip("casadi")
    monkeypatch.setattr(diffrax_race, "is_installed", lambda: False)
    text = run("small", "--workloads", "tiny", "--contenders", "prepared", "compiled")
    assert "warned" not in text
    assert float(row(text, "aca.prepare")[-1]) < 1e-4
    assert "diffrax failed. It is not installed" in text


def test_refinement_study_shows_the_failure_and_the_cure(run, monkeypatch):
    monkeypatch.setattr(accuracy, "CASES", {"pendulum": hidden.pendulum})
    text = run("refinement")
    (row,) = (line for line in text.splitlines() if "pendulum" in line)
    refined, unrefined, backprop, adjoint, tight = (
        float(x.split("/")[0]) for x in row.split("|")[2:-1]
    )
    assert tight < refined < 0.02 > adjoint
    assert min(unrefined, backprop) > 1
