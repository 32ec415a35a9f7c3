"""The short examples: each learns, its mathematics is right, and its command draws a plot.

The quick cases take a few iterations, and must only get nearer than the first guess.
"""

import re
import subprocess
import sys

import pytest
import torch

import aca
from examples import (
    bouncing_ball,
    demo,
    dosing,
    hamiltonian,
    latent_ode,
    normalising_flow,
    robertson,
    stiction,
    three_body,
)
from tests.helpers import quick


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def is_png(path):
    return path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("example", [demo, three_body, normalising_flow, latent_ode, hamiltonian])
@pytest.mark.mostly_slow(3)
def test_the_command_saves_a_plot(example, tmp_path):
    example.main(["--iterations", "1", "--out", str(tmp_path / "new")])
    assert is_png(tmp_path / "new" / f"{example.__name__.removeprefix('examples.')}.png")


@pytest.mark.spawns
def test_an_example_runs_as_a_script_from_anywhere(tmp_path):
    command = [sys.executable, bouncing_ball.__file__, "--iterations", "1"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    assert is_png(tmp_path / "results" / "bouncing_ball.png")


def test_bad_flags_are_named(tmp_path, capsys):
    (tmp_path / "file").touch()
    for flags in (["--iterations", "0"], ["--out", str(tmp_path / "file")]):
        with pytest.raises(SystemExit):
            demo.main(flags)
    errors = capsys.readouterr().err
    assert "--iterations must be at least 1" in errors
    assert "as the output folder" in errors


def test_the_demo_learns_and_aca_is_exact_in_less_memory():
    swings = demo.simulate(demo.SWINGS)
    field = demo.fit(swings, iterations=100)
    rates = demo.pendulum(None, swings)
    assert (field(None, swings) - rates).norm() < 0.2 * rates.norm()

    ours, backprop = demo.compare_gradients(field, swings).values()
    assert demo.distance(ours.flat, backprop.flat) < 1e-11
    assert 0 < ours.error < 1e-3
    assert ours.peak_bytes < backprop.peak_bytes / 10


@pytest.mark.parametrize(("iterations", "error"), quick([(3, 0.55), (25, 0.01)], (3, 0.55)))
def test_three_masses_are_recovered(iterations, error):
    masses = three_body.fit(three_body.observe(), iterations)
    torch.testing.assert_close(masses, three_body.MASSES, rtol=error, atol=0)


def test_gravity_is_the_slope_of_the_potential():
    masses, positions = three_body.MASSES, three_body.POSITIONS.clone().requires_grad_()
    potential = -(torch.combinations(masses).prod(1) / torch.pdist(positions)).sum()
    (slope,) = torch.autograd.grad(potential, positions)
    _, acceleration = three_body.gravity(None, (positions, three_body.VELOCITIES), masses)
    torch.testing.assert_close(masses[:, None] * acceleration, -slope)


@pytest.mark.parametrize(("iterations", "error"), quick([(1, 3.6), (7, 0.1)], (1, 3.6)))
def test_robertsons_rates_are_recovered_and_plotted(iterations, error, tmp_path, capsys):
    robertson.main(["--iterations", str(iterations), "--out", str(tmp_path)])
    found = [float(rate) for rate in re.findall(r"recovered (\S+),", capsys.readouterr().out)]
    assert found == pytest.approx(robertson.RATES.tolist(), rel=error)
    assert is_png(tmp_path / "robertson.png")


@pytest.mark.parametrize(("iterations", "error"), quick([(3, 0.05), (20, 0.01)], (3, 0.05)))
def test_the_restitution_is_learned(iterations, error):
    learned = bouncing_ball.fit(bouncing_ball.observe(), iterations)
    assert learned.item() == pytest.approx(bouncing_ball.RESTITUTION, rel=error)


def test_bounce_times_and_gradient_match_the_closed_form_without_drag(monkeypatch):
    monkeypatch.setattr(bouncing_ball, "DRAG", 0.0)
    restitution = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    drop = (2 * bouncing_ball.DROP_HEIGHT / bouncing_ball.GRAVITY) ** 0.5
    exact = drop * (2 * (restitution ** torch.arange(bouncing_ball.BOUNCES)).cumsum(0) - 1)
    solved = bouncing_ball.bounce_times(restitution)
    torch.testing.assert_close(solved, exact)
    slopes = [torch.autograd.grad(times[-1], restitution) for times in (solved, exact)]
    torch.testing.assert_close(*slopes, rtol=1e-6, atol=0)


def test_the_flow_beats_a_gaussian_with_a_density_that_sums_to_one():
    flow, unseen = normalising_flow.fit(iterations=80), normalising_flow.arcs(1000)
    ticks = torch.linspace(-4, 4, 61)
    with torch.no_grad():
        loss = -flow.log_density(unseen).mean()
        density = flow.log_density(torch.cartesian_prod(ticks, ticks)).exp()
    assert loss < normalising_flow.gaussian_entropy(unseen) - 0.1
    assert float(density.sum() * (ticks[1] - ticks[0]) ** 2) == pytest.approx(1, abs=0.02)
    torch.testing.assert_close(flow.sample(1000).std(0), unseen.std(0), rtol=0.25, atol=0)


@pytest.mark.parametrize(("iterations", "share"), quick([(20, 1), (120, 0.5)], (20, 1)))
def test_the_latent_ode_learns(iterations, share):
    error, signal = latent_ode.rms_errors(latent_ode.fit(iterations), 0, latent_ode.SPAN)
    assert error < share * signal


def test_each_series_is_decoded_at_its_own_times():
    model, z0 = latent_ode.LatentODE(), torch.randn(3, latent_ode.LATENT)
    times = torch.tensor([[0.0, 1.0], [0.3, 1.0], [0.1, 0.6]])
    alone = torch.cat([model.decode(z0[[row]], times[[row]]) for row in range(3)])
    torch.testing.assert_close(model.decode(z0, times), alone, rtol=0, atol=1e-4)


def test_the_drugs_kinetics_are_recovered_and_plotted(tmp_path, capsys):
    dosing.main(["--out", str(tmp_path)])
    printed = capsys.readouterr().out
    found = torch.tensor([float(x) for x in re.findall(r"recovered (\S+),", printed)])
    errors = torch.tensor([float(x) for x in re.findall(r"error of \w+ is (\S+)\.", printed)])
    assert ((found - dosing.TRUTH).abs() < 4 * errors).all()
    assert (errors < 0.02 * dosing.TRUTH).all()
    assert is_png(tmp_path / "dosing.png")


def test_each_subjects_concentrations_and_their_gradient_match_the_closed_form():
    trial, parameters = dosing.Trial.draw(), dosing.TRUTH.clone().requires_grad_()
    absorption, elimination, volume = parameters
    since = (trial.sample_times[:, None] - trial.dose_times).nan_to_num(0).clamp(min=0)
    curves = (-elimination * since).exp() - (-absorption * since).exp()
    blood = (trial.doses * curves).sum(1) * absorption / (absorption - elimination)
    exact = blood / (volume * trial.weights / 70)
    solved = dosing.concentrations(parameters, trial)
    torch.testing.assert_close(solved, exact, rtol=0, atol=0.01)
    slopes = [torch.autograd.grad(x.square().sum(), parameters) for x in (solved, exact)]
    torch.testing.assert_close(*slopes, rtol=0.01, atol=0)


@pytest.mark.parametrize(("iterations", "percent"), quick([(1, 35), (15, 3)], (1, 35)))
def test_stiction_is_identified(iterations, percent, tmp_path, capsys):
    stiction.main(["--iterations", str(iterations), "--out", str(tmp_path)])
    errors = re.findall(r"error ([\d.]+)%", capsys.readouterr().out)
    assert len(errors) == 3
    assert max(map(float, errors)) < percent
    assert is_png(tmp_path / "stiction.png")


def test_the_mass_with_stiction_waits_until_the_force_exceeds_the_friction():
    solution = stiction.simulate(stiction.TRUTH)
    assert solution.z[:6].abs().max() < 1e-5
    assert ((solution.switch_times - (1 + 0.1 / 1.5)).abs() < 1e-3).any()


@pytest.mark.compiles
def test_the_posterior_of_the_predators_holds_the_truth():
    predators = pytest.importorskip("examples.predators")
    start, truth = predators.START.log(), predators.TRUTH
    simulate = aca.prepare(predators.growth, start, t0=0, t_eval=predators.YEARS, args=(truth,))
    rates = predators.sample(simulate, simulate(start, truth).z.exp(), 100)
    assert ((rates.mean(0) - truth).abs() < 2 * rates.std(0)).all()
