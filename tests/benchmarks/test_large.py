"""The checkpointed loops, and the study that compares the library with them."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks import contest, gpu_check, large, loops
from benchmarks.__main__ import main
from benchmarks.contenders import CONTENDERS, aca_solver, entered, loop_solver
from benchmarks.contest import Result, check
from benchmarks.gradients import differentiate, gradient_error
from benchmarks.large import CASES, Case, cost
from benchmarks.targets import targets_table
from benchmarks.workloads import Denoiser, Workload

CHECKPOINTED = ["loop-each-step", "loop-each-call"]


def shrunk(name=None, tokens=4):
    torch.manual_seed(0)
    return Workload(Denoiser(2, 8, 1), torch.randn(1, tokens, 2), torch.arange(2.0), 1e-2, 1e-2)


def rows(text, *cells):
    """The rows of Markdown tables that start with these cells, without those cells."""
    found = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    return [row[len(cells) :] for row in found if row[: len(cells)] == list(cells)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_study(*arguments):
        main(["--studies=large", *arguments, "--repeats=1", f"--out={tmp_path}"])
        return (tmp_path / "large.md").read_text("utf-8")

    monkeypatch.setattr(contest, "make", shrunk)
    monkeypatch.setattr(contest, "_take_turn", lambda stopwatch, *_: 1.0)
    return run_study


@pytest.mark.parametrize("method", loops.METHODS)
def test_the_loops_take_the_steps_of_the_library(method):
    workload = Case("finetune", method, steps=2, dtype=torch.float64).build(base=shrunk())
    reference = differentiate(aca_solver(gradient="backprop"), workload)
    for loop in (loops.plain, loops.checkpoint_each_step, loops.checkpoint_each_call):
        assert max(gradient_error(differentiate(loop_solver(loop), workload), reference)) < 1e-12


def test_recomputed_calls_count_and_a_checkpoint_round_each_call_needs_less_memory():
    each_step, each_call = (
        cost(CASES["sampler-rk4"], name, base=shrunk(tokens=64)) for name in CHECKPOINTED
    )
    assert each_step.calls == each_call.calls == 16
    assert each_call.peak_bytes < 0.7 * each_step.peak_bytes


def test_a_loop_enters_only_where_the_steps_are_fixed():
    assert entered(CHECKPOINTED, "tiny", shrunk()) == []
    with pytest.raises(ValueError, match="torchdiffeq-checkpoint"):
        cost(CASES["sampler-dopri5"], "loop-each-call")


def test_a_gradient_that_is_not_finite_fails_without_a_reference_too():
    broken = replace(CONTENDERS["aca"], solver=lambda workload: workload.z0 * math.nan)
    assert "not finite" in check(broken, shrunk(), None).failure


def test_the_study_has_every_case_and_every_target(run):
    text = run()
    assert "failed" not in text
    for name, case in CASES.items():
        assert [row[0] for row in rows(text, name)] == [
            CONTENDERS[x].label for x in case.contenders
        ]
    verdicts = rows(text.partition("## Targets")[2])
    decided = [row for row in verdicts if row[-1:] in (["met"], ["MISSED"])]
    assert len(decided) == sum(len(target.limits) for target in large.TARGETS)
    ((_, calls, _, difference),) = rows(text, "finetune-euler", "aca")
    assert calls == "8"
    assert float(difference) < 1e-5
    assert rows(text, "sampler-dopri5", "aca")[0][-1] == ""


def test_a_failure_is_reported_with_its_case(run, monkeypatch):
    def fail(workload):
        raise RuntimeError("out of memory")

    monkeypatch.setitem(CONTENDERS, "stagewise", replace(CONTENDERS["stagewise"], solver=fail))
    text = run("--workloads", "sampler", "--contenders", "stagewise")
    assert rows(text, "sampler-rk4") == [["aca, stagewise", "failed", "", "", ""]]
    assert "On sampler-rk4, aca, stagewise failed. RuntimeError: out of memory" in text
    assert "finetune" not in text


def test_time_and_memory_are_each_held_to_the_loop_that_is_better_at_it():
    results = {
        "loop-each-step": Result("step", evaluations=(4, 4), seconds=1.0, peak_bytes=400),
        "loop-each-call": Result("call", evaluations=(4, 4), seconds=2.0, peak_bytes=100),
        "stagewise": Result("ours", evaluations=(4, 8), seconds=1.5, peak_bytes=105),
    }
    results |= large._baselines(CASES["sampler-rk4"], shrunk(), results)
    text = targets_table({"finetune-euler": results, "sampler-rk4": results}, large.TARGETS)
    assert rows(text, "ours: peak memory ÷ the better loop") == [
        ["finetune-euler", "1.050", "1.1", "met"]
    ]
    assert rows(text, "ours: time ÷ the better loop", "sampler-rk4") == [
        ["1.500", "1.05", "MISSED"]
    ]
    assert rows(text, "ours: calls ÷ the loop round each call") == [
        ["sampler-rk4", "1.500", "1", "MISSED"]
    ]


@pytest.mark.parametrize(("kind", "count"), [("cuda", 1), ("sim", 0)])
def test_gpu_check_runs_the_study_on_real_hardware_within_its_limit(kind, count, tmp_path):
    parts = gpu_check.make_parts(kind, tmp_path)
    assert sum("--studies=large" in part.arguments for part in parts) == count
    deadlines = [part.ends_by for part in parts]
    assert deadlines == sorted(deadlines)
    assert deadlines[-1] == 1
