"""Native solves, against the eager path and against true gradients."""

import math

import pytest
import torch

import aca
from aca._compile.native.function import NativeTape
from tests.helpers import assert_same, gradients_of, leaf, quick

pytestmark = pytest.mark.usefixtures("float64")

NATIVE = {"compile": "native"}


def forced(t, z, k):
    x, v = z.unbind(-1)
    return torch.stack([v, (3 * t).sin() - k[..., 0] * x - k[..., 1] * v * v.abs()], -1)


def results(func, z0, k, options, **more):
    solution = aca.solve(func, z0, options, args=(k,), **more)
    found = gradients_of(solution.z.sin().sum(), [z0, k])
    return solution.stats, [solution.t, solution.reached, solution.z, *found]


TIMES = [
    {"t1": 3},
    {"t0": 1, "t_eval": [1, 0.5, 0.5, -0.2], "step_t": [0.8], "jump_t": [0.3]},
    {"t_eval": [0.1, 2], "max_step": 0.3, "h": 0.01, "gradient_rtol": math.inf},
]


@pytest.mark.parametrize(
    "method",
    quick(
        ["dopri5", "rodas5p", "dopri8", "tsit5", "bosh3", "heun_euler"],
        "dopri5",
        "rodas5p",
        "dopri8",
    ),
)
def test_steps_counts_and_gradients_are_the_eager_ones(method):
    z0, k = leaf([1.0, 0.5]), leaf([2.0, 0.3])
    for times in TIMES:
        options = {"method": method, "rtol": 1e-4, "gradient_rtol": 1e9} | times
        (ours, found), (eager, expected) = (
            results(forced, z0, k, options | x) for x in (NATIVE, {})
        )
        assert_same(found, expected, 1e-7)
        assert ours.step_times == pytest.approx(eager.step_times, abs=1e-6)
        counts = [(x.accepted, x.rejected, x.nfe_forward, x.jacobians) for x in (ours, eager)]
        assert counts[0] == counts[1]
        assert (ours.backend, eager.backend) == ("native", "eager")


@pytest.mark.parametrize("steps", [{"h": 0.3}, {"grid": [0, 0.2, 0.9, 1]}])
def test_fixed_steps_with_a_users_tableau(steps):
    ralston = aca.ButcherTableau(a=[[], [2 / 3]], b=[0.25, 0.75], c=[0, 2 / 3])
    z0, k = leaf([1.0, 0.5]), leaf([2.0, 0.3])
    options = {"method": ralston, "t_eval": [0.25, 1]} | steps
    assert_same(*(results(forced, z0, k, options | x)[1] for x in (NATIVE, {})))


@pytest.mark.parametrize("method", ["dopri5", "rodas5p"])
@pytest.mark.mostly_slow(2)
def test_samples_with_times_and_parameters_of_their_own(method):
    z0, k = torch.randn(11, 2, requires_grad=True), (1 + torch.rand(11, 2)).requires_grad_()
    t_eval = torch.rand(3, 11).sort(0).values * torch.randn(11).sign() / 5
    t_eval[2, ::2] = math.nan
    options = {"method": method, "rtol": 1e-5, "per_sample": True, "t0": 0, "t_eval": t_eval}
    found, expected = (
        results(forced, z0, k, options | x, gradient_rtol=1e9)[1] for x in (NATIVE, {})
    )
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7, equal_nan=True)


def test_samples_that_are_sorted_by_cost_keep_their_own_results():
    """The engine orders them by span in the forward pass, and by steps in the backward pass."""
    samples = 70
    z0 = torch.randn(samples, 1, requires_grad=True)
    own = (0.5 + 3 * torch.rand(samples, 1)).requires_grad_()
    shared = leaf(0.7)
    t1 = 0.1 + 2 * torch.rand(samples)
    weights = torch.randn(samples, 1)
    solution = aca.solve(
        lambda t, z: -shared * own * z, z0, NATIVE, t1=t1, per_sample=True, rtol=1e-8
    )
    exact = z0 * torch.exp(-shared * own * t1[:, None])
    found, expected = (
        [z, *gradients_of((weights * z).sum(), [z0, own, shared])] for z in (solution.z, exact)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)


def test_result_does_not_depend_on_the_threads():
    z0, k, threads = (
        torch.randn(300, 2, requires_grad=True),
        leaf([2.0, 0.3]),
        torch.get_num_threads(),
    )
    found = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(results(forced, z0, k, NATIVE, per_sample=True)[1])
    finally:
        torch.set_num_threads(threads)
    assert_same(*found, 0)


@pytest.mark.parametrize("more", [{}, {"method": "rodas5p"}, {"per_sample": True}])
@pytest.mark.mostly_slow(3)
def test_gradient_at_rest_is_refined(more):
    z0, k = torch.zeros(2, 2, requires_grad=True), leaf([9.0, 0.0])
    func = lambda t, z: torch.stack([z[:, 1], -k[0] * z[:, 0]], 1)  # noqa: E731
    solution = aca.solve(func, z0, NATIVE | more, t_eval=[3.3, 10])
    expected = [sum(f(3 * t) for t in (3.3, 10)) for f in (math.cos, lambda x: math.sin(x) / 3)]
    assert gradients_of(solution.z[:, 0, 0].sum(), [z0])[0][0].tolist() == pytest.approx(
        expected, 1e-2
    )
    assert solution.stats.refined


def test_nested_float32_state_in_a_block_and_through_odeint():
    class Coupled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rate, self.calls = torch.nn.Parameter(torch.tensor(0.5).float()), 0

        def forward(self, t, z):
            self.calls += 1
            return -self.rate * z[0], z[0].sum()

    func, z0 = Coupled(), (torch.ones(2).float(), torch.zeros(()).float())
    solution = aca.solve(func, z0, compile=True)
    assert (solution.stats.backend, func.calls) == ("native", solution.stats.nfe_forward)
    by_odeint = aca.odeint(func, z0, torch.tensor([0.0, 1]), options=NATIVE)[1][-1]
    for total in (solution.z[1], by_odeint, aca.ODEBlock(func, NATIVE)(z0)[1]):
        found = [total.item(), gradients_of(total, [func.rate])[0].item()]
        assert found == pytest.approx([4 - 4 * math.exp(-0.5), 12 * math.exp(-0.5) - 8], 1e-4)


def growth(t, z, k):
    return k.exp() * z * z


def by_is_grads_batched(solve, inputs):
    z = solve(*inputs)
    rows = torch.eye(z.numel()).view(-1, *z.shape)
    return torch.autograd.grad(z, inputs, rows, is_grads_batched=True)


def by_vmap(solve, inputs):
    z = solve(*inputs)
    rows = torch.eye(z.numel()).view(-1, *z.shape)
    return torch.vmap(lambda row: torch.autograd.grad(z, inputs, row, retain_graph=True))(rows)


def by_jacobian(solve, inputs):
    found = torch.autograd.functional.jacobian(solve, inputs, vectorize=True)
    return [x.flatten(0, 1) for x in found]


def by_jacrev(solve, inputs):
    return [x.flatten(0, 1) for x in torch.func.jacrev(solve, (0, 1))(*inputs)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", [by_is_grads_batched, by_vmap, by_jacobian, by_jacrev])
def test_jacobian_takes_one_forward_pass_and_stays_native(way, monkeypatch):
    monkeypatch.delattr(NativeTape, "pull_eagerly")
    z0, k, times = leaf([1.0, 2.0]), leaf([0.5, 3.0]), torch.tensor([0.5, 1])
    prepared = aca.prepare(lambda t, z, k: -k * z, z0, NATIVE, args=(k,), t_eval=times)
    expected = way(lambda z0, k: z0 * (-k * times[:, None]).exp(), (z0, k))
    assert_same(list(way(lambda z0, k: prepared(z0, k).z, (z0, k))), list(expected), 1e-4)


def test_second_derivatives_and_batched_cotangents():
    z0, k = leaf([0.1, 0.5]), leaf([0.0, 0.0])
    z = aca.solve(growth, z0, NATIVE, args=(k,)).z
    (rows,) = torch.autograd.grad(z, z0, torch.eye(2), retain_graph=True, is_grads_batched=True)
    (first,) = torch.autograd.grad(z.sum(), k, create_graph=True)
    assert_same(rows, (1 / (1 - z0) ** 2).diag(), 1e-3)
    assert_same(gradients_of(first.sum(), [k])[0], z**2 + 2 * z**3, 1e-3)


@pytest.mark.parametrize(
    ("z0", "more"),
    [
        ([0.1, 2.0], {}),
        ([0.1, 2.0], {"per_sample": True}),
        ([0.1, 0.5], {"neval_max": 10}),
        ([0.1, 2.0], {"min_step": 0.01}),
        ([0.1, math.nan], {"per_sample": True, "on_failure": "stop"}),
    ],
)
@pytest.mark.mostly_slow(3)
def test_errors_are_the_eager_ones(z0, more):
    def error(**backend):
        with pytest.raises(aca.SolveError) as caught:
            aca.solve(growth, leaf(z0), more | backend, args=(leaf([0.0, 0.0]),))
        return type(caught.value), round(caught.value.t, 5), str(caught.value).partition(": ")[2]

    assert error(**NATIVE) == error()


@pytest.mark.parametrize("times", [{}, {"t_eval": [0.25, 1]}])
@pytest.mark.mostly_slow(2)
def test_sample_that_fails_is_given_up(times):
    z0, k = leaf([0.1, 2.0]), leaf([0.0, 0.0])
    options = {"per_sample": True, "on_failure": "stop", "gradient_rtol": 1e9} | times
    assert_same(*(results(growth, z0, k, options | x)[1] for x in (NATIVE, {})), 1e-6)
    assert aca.solve(growth, z0, options | NATIVE, args=(k,)).failed.tolist() == [False, True]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


def through_an_alias(t, z):
    u = z * t
    u.detach().clamp_(max=0.2)
    return u - z


def detached_in_place(t, z):
    return (z * t).detach_() - z


def rounded_by_a_copy(t, z):
    return torch.zeros(2, dtype=torch.long).copy_(z) - z


def with_a_hook_on_a_node(t, z, k):
    u = k * t
    u.grad_fn.register_prehook(lambda gradients: (-gradients[0],))
    return u - z


def test_eager_backward_pass_has_the_times_and_parameters_of_the_forward_pass():
    z0, k, times = leaf([0.1, 0.5]), leaf([0.0, -math.inf]), torch.tensor([0.5, 1])
    z = aca.solve(growth, z0, NATIVE, args=(k,), t_eval=times).z
    times /= 2
    (found,) = torch.autograd.grad(z[-1].sum(), z0, create_graph=True)
    assert found.tolist() == pytest.approx([1 / 0.81, 1], 1e-4)


@pytest.mark.parametrize(
    ("func", "more", "message"),
    [
        (through_an_alias, {}, "detached alias"),
        (detached_in_place, {}, "detaches a tensor in place"),
        (rounded_by_a_copy, {}, "computes in torch.int64"),
        (with_a_hook_on_a_node, {"args": (torch.ones(2, requires_grad=True),)}, "another result"),
        (lambda t, z: torch.sin(t, out=torch.empty(())) - z, {}, "out="),
        (lambda t, z: z.lgamma(), {}, r"aten.lgamma.*test_solves.py:\d+"),
        (lambda t, z: -z * z[0].item(), {}, r"as a number, at .*test_solves.py:\d+"),
        (lambda t, z: torch.where(z > 0.7, -2.0, -1.0), {}, r"test_solves.py.*has no switches"),
        (lambda t, z: Reversed.apply(z), {}, "custom autograd Function"),
        (lambda t, z: -z * torch.rand(2), {}, "random numbers"),
        (lambda t, z: -z.flip(0), {"per_sample": True}, "every sample alike"),
        (lambda t, z: -z, {"event": lambda t, z: z[0] - 0.5}, "event is set"),
        (lambda t, z: -z, {"t1": torch.tensor(1.0, requires_grad=True)}, "a time requires grad"),
    ],
)
def test_what_stands_in_the_way_is_named(func, more, message):
    with pytest.raises(aca.OptionError, match=message):
        aca.solve(func, leaf([1.0, 1.5]), NATIVE | more)


def test_coarse_time_is_refused_also_after_a_native_solve():
    k = torch.ones(2)
    aca.solve(forced, torch.ones(2), NATIVE, args=(k,))
    with pytest.raises(aca.OptionError, match="Subtract the first time"):
        aca.solve(forced, torch.ones(2), NATIVE, args=(k,), t0=1e15, t1=1e15 + 100)
