"""Fit a drug's kinetics to subjects who each have their own doses and sampling times.

The solve runs in native code, and its Jacobian gives the standard errors of the fit.
"""

import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

if not __package__:  # run as a script: find the other examples from any working directory
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import aca
from examples import cli

# The rates are per hour. The volume is in litres, for a subject of 70 kg.
NAMES = ("absorption", "elimination", "volume")
TRUTH, FIRST_GUESS = torch.tensor([1.1, 0.15, 30.0]), torch.tensor([0.7, 0.25, 20.0])
SUBJECTS, MOST_DOSES, MOST_SAMPLES, HOURS = 32, 3, 10, 24.0
NOISE = 0.05  # mg/l


@dataclass(frozen=True)
class Trial:
    """Each attribute has a column for each subject. NaN follows a subject's last time."""

    weights: Tensor
    dose_times: Tensor
    doses: Tensor
    sample_times: Tensor

    @classmethod
    def draw(cls) -> "Trial":
        intervals = 5 + 4 * torch.rand(SUBJECTS)
        return cls(
            weights=50 + 50 * torch.rand(SUBJECTS),
            dose_times=cut_short(torch.arange(MOST_DOSES)[:, None] * intervals),
            doses=50.0 * torch.randint(1, 4, (MOST_DOSES, SUBJECTS)),
            sample_times=cut_short(HOURS * torch.rand(MOST_SAMPLES, SUBJECTS).sort(0).values),
        )


def cut_short(times: Tensor) -> Tensor:
    """Let each subject drop out, at random, after half of the times or more."""
    kept = torch.randint(len(times) // 2, len(times) + 1, (SUBJECTS,))
    return times.where(torch.arange(len(times))[:, None] < kept, math.nan)


def concentrations(parameters: Tensor, trial: Trial) -> Tensor:
    """(samples, subjects), with 0 where a subject has no more samples. One solve gives them all."""
    absorption, elimination, volume = parameters

    def flow(t: Tensor, amounts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        gut, blood = amounts
        return -absorption * gut, absorption * gut - elimination * blood

    def swallow(t: Tensor, amounts: tuple[Tensor, Tensor], index: Tensor) -> tuple[Tensor, Tensor]:
        gut, blood = amounts
        return gut + trial.doses[index, torch.arange(SUBJECTS)], blood

    solution = aca.solve(
        flow,
        (torch.zeros(SUBJECTS), torch.zeros(SUBJECTS)),
        per_sample=True,
        t_eval=trial.sample_times,
        jump_t=trial.dose_times,
        on_jump=swallow,
        compile=True,
    )
    return solution.z[1] / (volume * trial.weights / 70) * solution.reached


def observe(trial: Trial) -> Tensor:
    exact = concentrations(TRUTH, trial)
    return exact + NOISE * torch.randn_like(exact) * trial.sample_times.isfinite()


def fit(trial: Trial, observed: Tensor, iterations: int) -> Tensor:
    return cli.least_squares(lambda p: concentrations(p, trial) - observed, FIRST_GUESS, iterations)


def standard_errors(trial: Trial, observed: Tensor, parameters: Tensor) -> Tensor:
    """From the covariance s²·(JᵀJ)⁻¹, where s² is the variance of the residuals."""
    is_sampled = trial.sample_times.isfinite()

    def residuals(parameters: Tensor) -> Tensor:
        return (concentrations(parameters, trial) - observed)[is_sampled]

    jacobian = torch.func.jacrev(residuals)(parameters)
    variance = residuals(parameters).square().sum() / (len(jacobian) - len(parameters))
    return (variance * (jacobian.T @ jacobian).inverse().diag()).sqrt()


def plot(trial: Trial, observed: Tensor, parameters: Tensor) -> Figure:
    hours = torch.linspace(0, HOURS, 200)
    curves = concentrations(parameters, replace(trial, sample_times=hours))
    figure = Figure(figsize=(11, 5), layout="constrained")
    for subject, axes in enumerate(figure.subplots(2, 3, sharex=True, sharey=True).flat):
        axes.plot(hours, curves[:, subject], label="fitted")
        axes.plot(trial.sample_times[:, subject], observed[:, subject], "k.", label="samples")
        axes.plot(trial.dose_times[:, subject], torch.zeros(MOST_DOSES), "r^", label="doses")
        axes.set_title(f"{trial.weights[subject]:.0f} kg")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("time, h")
    figure.supylabel("concentration, mg/l")
    return figure


def main(argv: list[str] | None = None) -> None:
    iterations, plot_file = cli.start("dosing", __doc__, 25, argv)
    trial = Trial.draw()
    observed = observe(trial)
    parameters = fit(trial, observed, iterations)
    cli.print_recovered(NAMES, TRUTH, parameters)
    for name, error in zip(NAMES, standard_errors(trial, observed, parameters), strict=True):
        print(f"The standard error of {name} is {error:.2g}.")
    plot(trial, observed, parameters).savefig(plot_file)
    print(f"Saved {plot_file}")


if __name__ == "__main__":
    main()
