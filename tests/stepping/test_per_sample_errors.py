"""Samples that fail, samples that are coupled, and bad calls with `per_sample`."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import aca
from tests.helpers import assert_same, every_gradient, gradients_of, leaf

pytestmark = pytest.mark.usefixtures("float64")

NAN = math.nan
solve = partial(aca.solve, per_sample=True)


def decay(t, z):
    return -z


def square(t, z):
    return z * z


# Failures


def test_error_names_the_sample_that_blows_up():
    with pytest.raises(aca.SolveError, match=r'sample 1 .*on_failure="stop"') as caught:
        solve(square, torch.tensor([0.2, 2, 0.6]))
    assert caught.value.t == pytest.approx(0.5, rel=1e-3)


def test_failure_of_shared_steps_points_to_per_sample():
    with pytest.raises(aca.SolveError, match="per_sample=True"):
        aca.solve(square, torch.tensor([0.2, 2, 0.6]))


@pytest.mark.parametrize("gradient", ["aca", "backprop"])
@pytest.mark.mostly_slow(2)
def test_other_samples_finish_when_one_blows_up(gradient):
    z0, k = leaf([0.2, 2, 0.6]), leaf(1.0)
    solution = solve(lambda t, z: k * z * z, z0, on_failure="stop", gradient=gradient)
    solution.z.sum().backward()
    assert solution.failed.tolist() == [False, True, False]
    assert solution.reached.tolist() == [True, False, True]
    assert solution.z.tolist() == pytest.approx([0.25, 2, 1.5], rel=0.01)
    assert z0.grad.tolist() == pytest.approx([1.5625, 0, 6.25], rel=0.01)
    assert k.grad.item() == pytest.approx(0.25**2 + 1.5**2, rel=0.01)


@every_gradient
@pytest.mark.parametrize("steps", [{"rtol": 1e-5, "min_step": 0.01}, {"method": "rk4", "h": 0.15}])
def test_nan_of_a_failed_sample_stays_there(gradient, steps):
    """Sample 0 runs dry at t = 1. Its output before that still counts."""
    z0, k, times = leaf([0.25, 4]), leaf(1.0), leaf([[0.3, 0.3], [1.5, 1.5]])
    options = steps | gradient | {"on_failure": "stop", "t_eval": times}
    solution = solve(lambda t, z: -k * z.sqrt(), z0, options)
    assert solution.failed.tolist() == [True, False]
    assert solution.reached.tolist() == [[True, True], [False, True]]
    assert solution.z[1, 0] == solution.z[0, 0]
    exact = (z0.sqrt() - k * times / 2).square()[solution.reached].sum()
    assert_same(*(gradients_of(x, [z0, k, times]) for x in (solution.z.sum(), exact)), 1e-3)


@every_gradient
def test_sample_that_finishes_where_the_field_has_no_derivative(gradient):
    z0, k = leaf([1.0, 16]), leaf(1.0)
    options = gradient | {"method": "euler", "h": 1, "t1": torch.tensor([1.0, 2])}
    z = solve(lambda t, z: -(k * z).sqrt(), z0, options).z
    first = z0 - (k * z0).sqrt()
    expected = torch.stack([first[0], first[1] - (k * first[1]).sqrt()])
    assert z[0] == 0
    assert_same(*(gradients_of(x.sum(), [z0, k]) for x in (z, expected)))


@every_gradient
@pytest.mark.parametrize("method", ["dopri5", "rodas5p"])
@pytest.mark.mostly_slow(7)
def test_nan_of_a_rejected_attempt_stays_there(gradient, method):
    z0, k, saw_nan = leaf([1.0, 400]), leaf(1.0), []

    def func(t, z):
        saw_nan.append(z[0].detach().sqrt().isnan())
        return -k * z.sqrt() ** 2 * torch.tensor([3, 0.1])

    options = {"method": method, "h": 2 if method == "dopri5" else 5, "t1": 2}
    z = solve(func, z0, options | gradient).z
    assert any(saw_nan)
    exact = z0 * torch.exp(-k * torch.tensor([6, 0.2]))
    assert_same(*(gradients_of(x.log().sum(), [z0, k]) for x in (z, exact)), 0.01)


@pytest.mark.parametrize("steps", [{}, {"method": "euler", "h": 0.5}])
def test_failure_at_the_first_evaluation_always_raises(steps):
    with pytest.raises(aca.NonFiniteError, match="sample 2"):
        solve(lambda t, z: z.sqrt(), torch.tensor([1.0, 2, -1]), steps, on_failure="stop")


def test_limit_on_evaluations_stops_only_the_unfinished():
    z0, options = leaf([1.0, 1]), {"t1": torch.tensor([0.1, 1e3]), "neval_max": 60}
    with pytest.raises(aca.StepLimitError, match="sample 1"):
        solve(decay, z0, options)
    solution = solve(decay, z0, options, on_failure="stop")
    solution.z.sum().backward()
    assert solution.failed.tolist() == [False, True]
    assert z0.grad.tolist() == pytest.approx([math.exp(-0.1), 0])


def test_event_that_is_nan_or_never_comes_fails_its_own_sample():
    sign = torch.tensor([1.0, 1, -1])

    def event(t, z):
        return torch.where((z > 2.5) & (t > 0.1), NAN, z - 2)

    options = {"t1": math.inf, "event": event, "on_failure": "stop"}
    solution = solve(lambda t, z: sign, torch.tensor([1.9, 3, 1]), options, h=0.2)
    assert solution.failed.tolist() == [False, True, True]
    assert solution.event_t.tolist() == pytest.approx([0.1, NAN, NAN], nan_ok=True)


# Coupling

COUPLED = {
    "mean": lambda t, z: z.mean(0) - z,
    "detached mean": lambda t, z: z.detach().mean(0) - 2 * z,
    "batch norm": lambda t, z: nn.functional.batch_norm(z.sin(), None, None, training=True),
    "neighbour": lambda t, z: z.roll(1, 0),
    "next but one": lambda t, z: z.roll(2, 0),
    "time on the wrong axis": lambda t, z: t * z,
    "cosine of time on the wrong axis": lambda t, z: torch.cos(t) * z,
    "first sample's time": lambda t, z: t[0] * z,
    "norm of the batch": lambda t, z: -z / z.norm(),
}


@pytest.mark.parametrize("func", COUPLED.values(), ids=COUPLED)
@pytest.mark.parametrize("has_grad", [False, True])
def test_coupled_samples_are_refused(func, has_grad):
    with pytest.raises(aca.OptionError, match="independent samples"):
        solve(func, torch.randn(4, 4, requires_grad=has_grad))


@pytest.mark.parametrize("batch", [2, 3, 500])
def test_mean_over_a_batch_of_any_size_in_float32(batch):
    with pytest.raises(aca.OptionError, match="independent samples"):
        solve(lambda t, z: z.mean(0) - 2 * z, 1 + torch.rand(batch, 3).float())


def test_coupled_event_is_refused():
    with pytest.raises(aca.OptionError, match="event's result"):
        solve(decay, torch.tensor([1.0, 2]), event=lambda t, z: z - 0.9 * z.mean() + 5)


INDEPENDENT = {
    "dropout": lambda: nn.Dropout(0.3),
    "layer norm": lambda: nn.LayerNorm(8),
    "batch norm in eval mode": lambda: nn.BatchNorm1d(8).eval(),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
}


@pytest.mark.parametrize("make", INDEPENDENT.values(), ids=INDEPENDENT)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_independent_samples_pass(make, dtype):
    net = nn.Sequential(nn.Linear(3, 8), make(), nn.Tanh(), nn.Linear(8, 3)).to(dtype)
    z = solve(lambda t, z: net(z), torch.randn(5, 3).to(dtype), method="heun2", h=0.5).z
    assert z.isfinite().all()


def test_check_leaves_no_trace():
    def observe(per_sample):
        torch.manual_seed(0)
        net = nn.Sequential(
            nn.Dropout(0.3), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        )
        options = {"method": "heun2", "h": 0.5, "per_sample": per_sample}
        z = aca.solve(lambda t, z: net(z), torch.randn(5, 8), options).z
        return z, list(net.buffers()), torch.get_rng_state()

    assert_same(observe(True), observe(False))


def test_noise_from_a_private_generator_is_not_a_coupling():
    generator = torch.Generator().manual_seed(0)
    func = lambda t, z: torch.rand(z.shape, generator=generator)  # noqa: E731
    assert (solve(func, torch.zeros(4), method="euler", h=0.5).z > 0).all()


# Bad calls

TABLE = torch.tensor([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]])


@pytest.mark.parametrize(
    "options",
    [{name: TABLE} for name in ("t_eval", "jump_t", "step_t", "grid")]
    + [{name: TABLE[0]} for name in ("t0", "t1", "h")],
    ids=lambda options: next(iter(options)),
)
def test_times_with_a_batch_axis_need_per_sample(options):
    with pytest.raises(aca.OptionError, match="per_sample"):
        aca.solve(decay, torch.ones(3), options)


BAD = [
    *(({name: TABLE.T}, "axes are swapped") for name in ("t_eval", "jump_t", "step_t", "grid")),
    ({"t_eval": torch.tensor([[1.0, 2, 3], [0.1, 0.2, 0.3], [1, 2, 4]])}, "may be swapped"),
    ({"t1": torch.ones(2)}, r"t1 must be a number or have shape \[3\]"),
    ({"t1": torch.tensor([1, NAN, 1])}, "t1 must be finite.*sample 1"),
    ({"t1": torch.tensor([1, 1, math.inf])}, "t1 must be finite.*sample 2"),
    ({"h": torch.tensor([1.0, 0, 1])}, "h must be.*sample 1"),
    ({"t_eval": [[0.1, NAN, 0.1], [1, 1, 1]]}, "only after.*sample 1"),
    ({"t_eval": [[0.1, 0.1, 2], [1, 1, 1]]}, "increasing.*sample 2"),
    ({"t_eval": [[0.1, 0.1, 0.1], [1, 1]]}, "padded with NaN"),
    ({"t_eval": []}, "at least one time"),
    ({"grid": [[0, 0, 0], [1, 0, 1]]}, "strictly.*sample 1"),
    ({"norm": lambda error: error.norm()}, "one size per sample"),
    ({"event": lambda t, z: z.sum()}, r"event must return shape \[3\]"),
    ({"method": "rkc"}, "per_sample and method='rkc'"),
    ({"method": "alf"}, "per_sample and method='alf'"),
    ({"method": "alf", "gradient": "reversible"}, "per_sample and gradient='reversible'"),
    ({"on_failure": "ignore"}, "on_failure"),
    ({"on_failure": "stop", "per_sample": False}, "on_failure needs per_sample"),
    ({"per_sample": "yes"}, "per_sample"),
]


@pytest.mark.parametrize(("options", "message"), BAD)
def test_bad_option(options, message):
    with pytest.raises(aca.OptionError, match=message):
        aca.solve(decay, torch.ones(3, 2), {"per_sample": True} | options)


@pytest.mark.parametrize("z0", [torch.ones(()), (torch.ones(2), torch.ones(3))])
def test_state_without_a_batch_axis(z0):
    with pytest.raises(aca.OptionError, match="batch as its first axis"):
        solve(lambda t, z: z, z0)


@pytest.mark.parametrize("func", [lambda t, z: t * z, lambda t, z: z if t > 0 else -z])
def test_field_written_for_one_time_gets_a_hint(func):
    with pytest.raises(RuntimeError, match=r"t has shape \[B\]"):
        solve(func, torch.ones(3, 2))
