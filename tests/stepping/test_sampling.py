"""Long steps are sampled, so that an input is not stepped over, however it is written."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import erf

import aca
from tests.helpers import leaf

pytestmark = pytest.mark.usefixtures("float64")

END = 24.0
DECAY = 0.1
WIDTH = 0.1
CENTRES = np.linspace(1.3, 22.7, 20).tolist()


def pulse(t, centre):
    return 10 * torch.exp(-(((t - centre) / WIDTH) ** 2))


def after_pulse(centre):
    mass = 10 * WIDTH * math.sqrt(math.pi) * math.exp((DECAY * WIDTH / 2) ** 2)
    inside = (1 + erf((END - centre) / WIDTH)) / 2
    return math.exp(-DECAY * END) + inside * mass * math.exp(-DECAY * (END - centre))


def after_infusion(start, length=1.0):
    gained = math.exp(-DECAY * (END - start - length)) - math.exp(-DECAY * (END - start))
    return math.exp(-DECAY * END) + gained / DECAY


def solved(centre, **options):
    return aca.solve(lambda t, z: pulse(t, centre) - DECAY * z, torch.ones(1), t1=END, **options)


@pytest.mark.parametrize("method", ["dopri5", "tsit5", "dopri8", "bosh3", "rodas5p", "rkc"])
@pytest.mark.parametrize("centre", CENTRES)
@pytest.mark.mostly_slow(11)
def test_no_pulse_is_missed(method, centre):
    assert solved(centre, method=method).z.item() == pytest.approx(after_pulse(centre), rel=1e-3)


@settings(max_examples=10)
@given(start=st.floats(0.5, 22.5))
def test_infusion_in_python_is_not_missed(start):
    def func(t, z):
        return float(start < t.item() < start + 1) - DECAY * z

    z = aca.odeint(func, torch.ones(1), torch.tensor([0, END]))[-1]
    assert z.item() == pytest.approx(after_infusion(start), rel=1e-4)


def interpolated(centre):
    times = np.linspace(0, END, 2401)
    values = pulse(torch.from_numpy(times), centre).numpy()
    return lambda t, z: float(np.interp(float(t), times, values)) - DECAY * z


def scripted(centre):
    script = torch.jit.trace(lambda t: pulse(t, centre), torch.zeros(()))
    return lambda t, z: script(t) - DECAY * z


def with_clock(centre, rate=1.0):
    def func(t, z):
        return torch.stack([pulse(z[1] / rate, centre) - DECAY * z[0], torch.tensor(rate)])

    return func


def network_with_clock(centre):
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(-DECAY)
    return lambda t, z: torch.cat([pulse(z[1], centre) + layer(z[:1]), torch.ones(1)])


SPELLINGS = {
    "numpy": interpolated,
    "torchscript": scripted,
    "clock": with_clock,
    "phase": lambda centre: with_clock(centre, rate=2 * math.pi / END),
    "network with a clock": network_with_clock,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("centre", CENTRES[::3])
@pytest.mark.mostly_slow(6)
def test_any_spelling_is_seen(spelling, centre):
    z = aca.solve(SPELLINGS[spelling](centre), torch.tensor([1.0, 0.0]), t1=END).z
    assert z[0].item() == pytest.approx(after_pulse(centre), rel=1e-3)


def test_backwards_in_time():
    centre = CENTRES[11]
    sol = aca.solve(lambda t, z: DECAY * z - pulse(-t, centre), torch.ones(1), t1=-END)
    assert sol.z.item() == pytest.approx(after_pulse(centre), rel=1e-4)


@pytest.mark.parametrize("compile", [False, "inductor"])
@pytest.mark.mostly_slow(2)
def test_each_sample_takes_the_steps_that_it_would_alone(compile, graphs):
    centres = torch.tensor(CENTRES[9:14])
    sol = aca.solve(
        lambda t, z: pulse(t, centres) - DECAY * z,
        torch.ones(5),
        t1=END,
        per_sample=True,
        compile=compile,
    )
    alone = [solved(centre, compile=compile).z for centre in centres]
    torch.testing.assert_close(sol.z, torch.cat(alone), rtol=1e-9, atol=0)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.mostly_slow(2)
def test_native_solve_samples_as_the_eager_one(per_sample):
    centres = torch.tensor(CENTRES[9:14] if per_sample else CENTRES[12:13])

    def solve(compile):
        def func(t, z):
            return pulse(t, centres) - DECAY * z

        z0 = torch.ones(len(centres))
        return aca.solve(func, z0, t1=END, per_sample=per_sample, compile=compile)

    eager = solve(False)
    native = solve("native")
    torch.testing.assert_close(native.z, eager.z, rtol=1e-8, atol=0)
    assert per_sample or native.stats.rejected == eager.stats.rejected
    assert native.stats.nfe_probes >= 30


def test_pulse_in_a_branch_that_the_first_call_does_not_take():
    def gated(t, z):
        return -DECAY * z + (0 if z.item() == 1 else pulse(t, 13.3))

    z = aca.solve(gated, torch.ones(1), t1=END).z
    assert z.item() == pytest.approx(after_pulse(13.3), rel=1e-3)


@pytest.mark.parametrize("gradient", ["aca", "stagewise", "backprop"])
def test_pulse_has_its_gradient(gradient):
    centre = leaf(CENTRES[12])
    solved(centre, gradient=gradient).z.backward()
    gained = after_pulse(CENTRES[12]) - math.exp(-DECAY * END)
    assert centre.grad.item() == pytest.approx(DECAY * gained, rel=1e-2)


@pytest.mark.parametrize("rtol", [1e-3, 1e-6])
@pytest.mark.parametrize("centre", [5.1, 13.3, 20.0])
def test_state_at_rest_is_guarded_at_any_tolerance(rtol, centre):
    sol = aca.solve(lambda t, z: pulse(t, centre) + 0 * z, torch.zeros(1), t1=END, rtol=rtol)
    assert sol.z.item() == pytest.approx(10 * WIDTH * math.sqrt(math.pi), rel=1e-2)


class Counted(torch.nn.Module):
    """Counts its calls where no trial can undo that."""

    def __init__(self, func):
        super().__init__()
        self.func = func
        self.calls = np.zeros(1)

    def forward(self, t, z):
        self.calls += 1
        return self.func(t, z)


@pytest.mark.parametrize("tolerance", [1e-4, 1e-5, 1e-6])
def test_moving_state_pays_only_for_the_samples(tolerance):
    func = Counted(lambda t, y: torch.cos(t) - 0.3 * y)
    stats = aca.solve(func, torch.zeros(1), t1=1, rtol=tolerance, atol=tolerance).stats
    assert stats.nfe_forward + stats.nfe_probes == func.calls <= 100
    assert (stats.nfe_probes > 0) == (tolerance < 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_sample": True},
        {"method": "rodas5p"},
        {"method": "rk4", "h": 0.1, "switches": True},
    ],
)
def test_every_call_is_an_evaluation_or_a_probe(options):
    rate = leaf(1.0)
    func = Counted(lambda t, z: torch.where(z < 1, rate, 3.0) + 0.1 * t.sin())
    stats = aca.solve(func, torch.zeros(2), t1=2, **options).stats
    assert stats.nfe_probes > 0
    assert stats.nfe_forward + stats.nfe_probes == func.calls


def test_samples_leave_no_trace():
    norm = torch.nn.BatchNorm1d(2)
    noise = []

    def func(t, z):
        noise.append(torch.rand(()))
        return 0.01 * norm(z) + 0.01 * t

    z0 = torch.randn(4, 2)
    torch.manual_seed(1)
    stats = aca.solve(func, z0, t1=1).stats
    assert stats.nfe_probes > 0
    assert norm.num_batches_tracked == len(noise) == stats.nfe_forward
    torch.manual_seed(1)
    assert noise == [torch.rand(()) for _ in noise]
