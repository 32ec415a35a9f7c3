"""compile=True beside eager aca and jitted diffrax, with the time that compiling takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from benchmarks import EXPLICIT_WORKLOADS, diffrax_process
from benchmarks.cli import add_selection, make_parser
from benchmarks.contenders import aca_solution, entered
from benchmarks.contest import Result, compete, describe
from benchmarks.diffrax_process import DiffraxProcess, Outcome
from benchmarks.first_call import first_calls
from benchmarks.gradients import Gradient, converted, gradient_error, relative_error
from benchmarks.reference import reference_gradient
from benchmarks.report import Report, legend, notes, results_table, scientific, table, three_digits
from benchmarks.targets import targets_table
from benchmarks.workloads import Workload, make

_AGREEMENT = 0.05
"""No workload's tolerance explains a larger error: diffrax would be solving another problem."""


def as_gradient(outcome: Outcome) -> Gradient:
    return Gradient(
        torch.tensor(outcome.loss),
        [torch.tensor(part) for part in outcome.z0_gradient],
        [torch.tensor(part) for part in outcome.parameter_gradient],
    )


def check_diffrax(outcome: Outcome, reference: Gradient) -> Result:
    gradient = as_gradient(outcome)
    error = gradient_error(gradient, reference)
    differences = (*error, relative_error([gradient.loss], [reference.loss]))
    if not all(difference <= _AGREEMENT for difference in differences):
        return Result("diffrax", failure="Its loss or gradient disagrees with the reference")
    return Result("diffrax", error=error)


def _enter_diffrax(
    process: DiffraxProcess, name: str, workload: Workload, reference: Gradient
) -> tuple[Result, str]:
    """Its result so far, and a paragraph on how it ran."""
    if not diffrax_process.is_installed():
        return Result("diffrax", failure="It is not installed; the `jax` extra has it"), ""
    if name == "conv" and workload.times.device.type == "cpu":
        return Result("diffrax", failure="Not run: on a CPU it takes minutes on this workload"), ""
    try:
        outcome = process.load(name, workload)
    except RuntimeError as failure:
        return Result("diffrax", failure=describe(failure)), ""
    loss_error = relative_error([as_gradient(outcome).loss], [reference.loss])
    max_steps, scan_kind = outcome.settings
    return check_diffrax(outcome, reference), (
        f"diffrax took {outcome.accepted} steps and rejected {outcome.rejected}, with an error of "
        f"{scientific(loss_error)} in the loss. It was fastest with `max_steps={max_steps}` and "
        f"`scan_kind={scan_kind!r}`. Its first call took {outcome.first_call_seconds:.1f} s."
    )


def _aca_steps(workload: Workload) -> str:
    with torch.no_grad():
        stats = aca_solution(workload).stats
    return f"Eager aca took {stats.accepted} steps and rejected {stats.rejected}."


def _race(
    name: str, device: torch.device, repeats: int, out: Path, process: DiffraxProcess
) -> tuple[dict[str, Result], str]:
    workload = converted(make(name), device=device)
    reference = reference_gradient(workload, out / "references")
    peer, remarks = _enter_diffrax(process, name, workload, reference)
    guests = {} if peer.failure else {"diffrax": (peer, process.seconds)}
    contenders = entered(["aca", "compiled"], name)
    results = compete(contenders, workload, reference, repeats, guests=guests)
    return results | {"diffrax": peer}, f"{_aca_steps(workload)} {remarks}".rstrip()


def _first_call_table(calls: Mapping[str, Result]) -> str:
    rows = [
        [call.label, "failed" if call.seconds is None else three_digits(call.seconds)]
        for call in calls.values()
    ]
    return table(["aca, compile=True, in a new process", "s"], rows)


def main(argv: Sequence[str] | None = None) -> dict[str, dict[str, Result]]:
    parser = make_parser("compiled", __doc__, repeats=7)
    add_selection(parser, "--workloads", EXPLICIT_WORKLOADS, EXPLICIT_WORKLOADS)
    parser.add_argument(
        "--skip-first-call", action="store_true", help="do not time compiling, the slow part"
    )
    args = parser.parse_args(argv)

    report = Report(args.out / "compiled.md", "compile=True", args.device, ["diffrax", "jax"])
    report.add(
        legend(args.repeats, "diffrax")
        + " diffrax runs under `jax.jit` in its own process, with a checkpoint for every step and"
        " the fastest of three settings; its memory is not measured."
    )
    runs = {}
    with DiffraxProcess() as process:
        for name in args.workloads:
            runs[name], remarks = _race(name, args.device, args.repeats, args.out, process)
            report.add(f"## {name}", results_table(runs[name], "diffrax"), remarks)
            if not args.skip_first_call:
                calls = first_calls("compiled", name, args.device)
                report.add(_first_call_table(calls), notes(calls.values()))
                runs[name] |= calls
    report.add("## Targets", targets_table(runs))
    return runs


if __name__ == "__main__":
    main()
