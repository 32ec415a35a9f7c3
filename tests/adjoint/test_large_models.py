"""Large models: one copy of the gradients, stagewise slopes, offloading, and budgets."""

import contextlib
import itertools
import math
from functools import lru_cache, partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aca
from aca._adjoint import plan
from aca._field import replayer
from benchmarks import large, workloads
from benchmarks.memory import measure
from tests.conftest import needs_cuda
from tests.helpers import (
    MODES,
    ORDERS,
    Net,
    assert_matches_backprop,
    assert_same,
    gradients_of,
    leaf,
    quick,
    steps_for,
    unrefined,
)
from tests.scenarios import SCENARIOS

MIB = 2**20
REAL_DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
on_real_devices = pytest.mark.parametrize("device", REAL_DEVICES)

pytestmark = pytest.mark.usefixtures("no_garbage_collection")


@pytest.fixture
def as_if_large(monkeypatch):
    """Small models take the paths of large ones: every share is diverted, and every slope kept."""
    monkeypatch.setattr(replayer, "LARGE_GRADIENTS", 0)
    monkeypatch.setattr(replayer, "LEFT_TO_AUTOGRAD", 0)
    monkeypatch.setattr(plan, "slope_bytes", lambda *_: 1e-3)


def peak_of(solve, device):
    return measure(lambda: solve().square().mean().backward(), device).peak


# The targets, on the workloads that they are stated on.


@on_real_devices
@pytest.mark.parametrize("case", ["finetune-heun2", "finetune-euler"])
@pytest.mark.mostly_slow(4)
def test_finetuning_takes_the_better_loops_memory_and_calls(case, device):
    case = large.CASES[case]
    loops = [large.cost(case, name, device) for name in case.loops]
    for mode in large.MODES:
        ours = large.cost(case, mode, device)
        assert ours.peak_bytes <= 1.1 * min(x.peak_bytes for x in loops)
        assert ours.calls == loops[0].calls


@on_real_devices
@pytest.mark.parametrize(
    ("case", "mode", "copies"),
    [
        ("finetune-dopri5", "aca", 2.2),
        ("finetune-dopri5", "stagewise", 1.2),
        ("finetune-dopri5-unchecked", "stagewise", 1.2),
        ("finetune-bfloat16", "aca", 2.2),
        ("finetune-bfloat16", "stagewise", 2.2),
    ],
)
@pytest.mark.mostly_slow(10)
def test_finetuning_takes_few_copies_of_the_weights(case, mode, copies, device):
    case = large.CASES[case]
    assert large.cost(case, mode, device).peak_bytes <= copies * large.weight_bytes(case.build())


@on_real_devices
@pytest.mark.parametrize("case", ["sampler-rk4", "sampler-dopri5"])
@pytest.mark.mostly_slow(4)
def test_stagewise_sampler_costs_what_the_loop_round_each_call_does(case, device):
    case = large.CASES[case]
    ours, loop = (large.cost(case, name, device) for name in ("stagewise", case.loop_each_call))
    assert ours.peak_bytes <= 1.1 * loop.peak_bytes
    assert ours.calls <= loop.calls


@on_real_devices
@pytest.mark.parametrize("name", ["flow", "conv"])
@pytest.mark.mostly_slow(4)
def test_stagewise_keeps_no_slopes_of_a_large_state(name, device, monkeypatch):
    case = large.Case(name, "dopri5")
    base = workloads.make(name)
    ours = large.cost(case, "stagewise", device, base)
    monkeypatch.setattr(plan, "slope_bytes", lambda *_: 2**60)
    assert ours == large.cost(case, "stagewise", device, base)


# One copy of the gradients.

ONE_COPY = {
    "rk4": {"method": "rk4", "h": 0.34},
    "dopri5": {"rtol": 1e-3, "t_eval": [0.3, 1]},
    "heun_euler": {"method": "heun_euler", "rtol": 0.1, "atol": 0.1},
    "checkpoints": {"method": "midpoint", "h": 0.2, "checkpoints": 2},
    "reversible": {"method": "alf_fixed", "h": 0.34, "gradient": "reversible"},
    "budget": {"method": "rk4", "h": 0.34, "memory_budget": "1GB"},
    "per_sample": {"rtol": 1e-3, "per_sample": True},
    "reset": {"method": "rk4", "h": 0.34, "jump_t": [0.5], "on_jump": lambda t, z, i: z / 2},
    "adams": {"method": "explicit_adams", "h": 0.2},
    "rkc": {"method": "rkc", "rtol": 1e-2, "atol": 1e-2},
}


def wide(device):
    """Its weights are large beside the samples that the gradient's check takes of each."""
    layers = [nn.Linear(320, 320) for _ in range(24)]
    return Net(*layers, size=2, width=320).to(device), torch.randn(1, 2, device=device)


@pytest.mark.parametrize("name", ONE_COPY)
@pytest.mark.slow_on_stand_in
@pytest.mark.mostly_slow(3)
def test_one_copy_of_the_gradients(name, device):
    func, z0 = wide(device)
    peak = peak_of(lambda: aca.solve(func, z0, ONE_COPY[name]).z, device)
    assert peak < 1.25 * sum(x.nbytes for x in func.parameters())


def test_budget_has_room_for_a_model_that_fits_only_once(device):
    func, z0 = wide(device)
    budget = int(1.5 * sum(x.nbytes for x in func.parameters()))
    solve = lambda: aca.solve(func, z0, ONE_COPY["rk4"], memory_budget=budget).z  # noqa: E731
    assert peak_of(solve, device) <= budget


@pytest.mark.parametrize("size", [3, 2**17, 2**19])
def test_share_that_is_the_users_own_cotangent_is_not_written_into(size):
    weight, cotangent = torch.zeros(size, requires_grad=True), torch.ones(size)
    z, _ = aca.scan(lambda z, _: (z + weight, None), torch.zeros(size), 4)
    z.backward(cotangent)
    assert (weight.grad.unique().tolist(), cotangent.unique().tolist()) == ([4], [1])


def test_batched_cotangents(as_if_large):
    func, z0 = Net(), torch.randn(3)
    z = aca.solve(func, z0, ONE_COPY["rk4"]).z
    weights = list(func.parameters())
    batched = torch.autograd.grad(z, weights, torch.eye(3), True, is_grads_batched=True)
    assert_same([x[1] for x in batched], gradients_of(z[1], weights), 1e-5)


def test_large_sparse_weight():
    dense = torch.eye(600).roll(1, 0)
    weight, z0 = dense.to_sparse().requires_grad_(), torch.randn(600, 1)
    solve = partial(aca.solve, lambda t, z: torch.sparse.mm(weight, z), z0, method="heun2", h=0.5)
    found = (
        gradients_of(solve(gradient=x).z.square().sum(), [weight]) for x in ("aca", "backprop")
    )
    assert_same(*(x.to_dense() for (x,) in found), 1e-4)


def test_totals_of_half_precision_weights_are_summed_in_single(as_if_large):
    weight = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    z0 = torch.zeros(4, dtype=torch.bfloat16)
    aca.solve(lambda t, z: weight * 1, z0, method="euler", h=2**-9).z.sum().backward()
    assert weight.grad.tolist() == [1] * 4  # a sum in bfloat16 would stall at one half


@pytest.mark.usefixtures("float64", "as_if_large")
class TestAsIfLarge:
    @pytest.mark.parametrize("name", SCENARIOS)
    @pytest.mark.parametrize(
        "mode", ["aca-fixed", "stagewise-fixed", "stagewise-adaptive", "budget"]
    )
    @pytest.mark.mostly_slow(13)
    def test_scenarios(self, name, mode):
        limit = {"gradient_rtol": 1e9} if "rtol" in MODES[mode] else {}
        assert_matches_backprop(SCENARIOS[name], MODES[mode] | limit, 1e-9)

    @pytest.mark.parametrize("method", [*ORDERS, "rodas5p", "rkc"])
    @pytest.mark.parametrize("gradient", ["aca", "stagewise"])
    @pytest.mark.mostly_slow(5)
    def test_methods(self, method, gradient):
        def scenario(solve):
            func, times = Net(), leaf([0.3, 1.0])
            z = solve(func, torch.randn(4, 3), t_eval=times)
            return gradients_of(z.sin().sum(), [times, *func.parameters()])

        options = steps_for(method) | unrefined(method) | {"gradient": gradient}
        assert_matches_backprop(scenario, options, 1e-8)

    def test_idle_samples_and_resets_at_the_start(self):
        def scenario(solve):
            func = Net()
            jumps = torch.tensor([[0.0, 0.0, 0.3], [0.0, 0.5, math.nan]])
            options = {"jump_t": jumps, "on_jump": lambda t, z, i: z + 1, "per_sample": True}
            z = solve(func, torch.randn(3, 3), t1=torch.tensor([0.4, 1, 2]), **options)
            return gradients_of(z.sin().sum(), list(func.parameters()))

        assert_matches_backprop(scenario, MODES["stagewise-fixed"])

    @pytest.mark.parametrize("mode", [{}, {"gradient": "stagewise"}, {"checkpoints": 2}])
    def test_step_that_fails_late_leaves_nothing_in_the_totals(self, mode):
        """Its rate is far too high for the long first steps, and the sweep gets there last."""
        inflow = torch.zeros(100, requires_grad=True)

        def func(t, z):
            return inflow.sum() - 30 * torch.sigmoid(20 * (0.5 - t)) * z + torch.tensor([0, 1]) * t

        solution = aca.solve(func, torch.zeros(2), mode, t1=1, rtol=1e-4)
        (ours,) = gradients_of(solution.z[0], [inflow])
        tight = aca.solve(func, torch.zeros(2), method="rk4", h=0.002, gradient="backprop")
        assert_same(ours, gradients_of(tight.z[0], [inflow])[0], 1e-3)

    def test_state_at_rest_is_refined_after_all(self):
        inflow = torch.zeros(100, requires_grad=True)
        solution = aca.solve(lambda t, z: inflow.sum() - 30 * z, torch.zeros(()), t1=2)
        solution.z.backward()
        assert solution.stats.refined
        assert inflow.grad[0].item() == pytest.approx(1 / 30, rel=1e-3)

    def test_kept_graph_whose_buffer_was_overwritten_counts_once(self):
        func, z0 = Net(), torch.randn(4, 3, requires_grad=True)

        def derivatives(read, **options):
            scale = torch.ones(3)

            def field(t, z):
                return func(t, z * read(scale.mul_(0.9)))

            z = aca.solve(field, z0, method="euler", h=0.2, **options).z
            return gradients_of(z.sum(), [z0, *func.parameters()])

        ours = derivatives(lambda x: x, memory_budget="1GB")
        assert_same(ours, derivatives(torch.clone, gradient="backprop"))

    def test_slope_that_a_replay_does_not_reproduce_raises(self):
        weight, calls = leaf(1.0), itertools.count()
        options = MODES["stagewise-fixed"]
        z = aca.solve(lambda t, z: weight * z / (1 + next(calls)), torch.ones(()), options).z
        with pytest.raises(aca.ReplayError, match="another result"):
            z.backward()


@pytest.mark.parametrize("options", [{"gradient": "stagewise"}, {"memory_budget": "15MB"}])
def test_small_state_needs_no_third_pass(options):
    func, z0 = Net(*[nn.Tanh()] * 20, size=2, width=256), torch.randn(256, 2)
    solution = aca.solve(func, z0, options, method="rk4", h=0.25)
    solution.z.sum().backward()
    stats = solution.stats
    assert (stats.gradient, stats.nfe_forward, stats.nfe_backward) == ("stagewise", 16, 16)


def test_cache_that_holds_no_tensor_costs_nothing():
    """Libraries such as diffusers cache their checks of versions."""
    func, z0 = Net(*[nn.Tanh()] * 20, size=2, width=256), torch.randn(256, 2)

    def cost(one):
        options = {"method": "heun2", "h": 0.5, "gradient": "stagewise"}
        solutions = []

        def solve():
            solutions.append(aca.solve(lambda t, z: func(t, z) * one(), z0, options))
            return solutions[0].z

        func.zero_grad()
        return peak_of(solve, "cpu"), solutions[0].stats.nfe_backward

    assert cost(lru_cache(lambda: 1)) == cost(lambda: 1)


# Offloading.


class OnHost(torch.autograd.graph.saved_tensors_hooks):
    """Moves saved tensors out of torch's memory, and gives each back only once."""

    def __init__(self):
        self.files = {}
        names = itertools.count()

        def pack(x):
            name = next(names)
            self.files[name] = x.detach().cpu().numpy().copy()
            return name, x.device

        def unpack(packed):
            name, device = packed
            return torch.tensor(self.files.pop(name), device=device)

        super().__init__(pack, unpack)


OFFLOADED = {
    "euler": lambda f, z, n: aca.solve(f, z, method="euler", h=1 / n).z,
    "adaptive": lambda f, z, n: aca.solve(f, z, method="bosh3", rtol=0.1, max_step=1 / n).z,
    "per_sample": lambda f, z, n: aca.solve(f, z, method="euler", h=1 / n, per_sample=True).z,
    "scan": lambda f, z, n: aca.scan(lambda z, _: (z + f(0, z) / n, None), z, n)[0],
}


@pytest.mark.parametrize("name", OFFLOADED)
@pytest.mark.slow_on_stand_in
def test_offloaded_checkpoints_take_no_memory(name, device):
    rate, z0 = (
        torch.ones((), device=device, requires_grad=True),
        torch.ones(2, 2**15, device=device),
    )

    def solve(steps, hooks):
        with hooks:
            return OFFLOADED[name](lambda t, z: -rate * z, z0, steps)

    few, many = (peak_of(lambda n=n: solve(n, OnHost()), device) for n in (4, 20))
    assert many - few < z0.nbytes / 4
    found = (solve(5, hooks).sum() for hooks in (OnHost(), contextlib.nullcontext()))
    assert_same(*(torch.autograd.grad(loss, rate) for loss in found), 0)


@needs_cuda
@pytest.mark.parametrize("pin_memory", [False, True])
def test_save_on_cpu_frees_the_gpu(pin_memory):
    rate, z0 = torch.ones((), device="cuda", requires_grad=True), torch.ones(2**20, device="cuda")

    def solve():
        with torch.autograd.graph.save_on_cpu(pin_memory):
            return aca.solve(lambda t, z: -rate * z, z0, method="euler", h=1 / 40).z

    assert peak_of(solve, "cuda") < 8 * z0.nbytes


@pytest.mark.parametrize("mode", quick(list(MODES), "checkpoints-adaptive", "reversible-fixed"))
@pytest.mark.parametrize("order", [1, 2])
def test_each_checkpoint_is_unpacked_once_in_each_pass(mode, order, float64):
    func, z0 = Net(), torch.randn(4, 3, requires_grad=True)

    def solve(z0):
        return aca.solve(func, z0, MODES[mode]).z.sin().sum()

    def derivatives(loss):
        (first,) = torch.autograd.grad(loss, z0, retain_graph=True, create_graph=order == 2)
        return first, gradients_of(loss + first.square().sum(), [z0])

    assert_same(derivatives(checkpoint(solve, z0, use_reentrant=False)), derivatives(solve(z0)))


# Fields that do their own checkpointing, or are compiled.


class Checkpointed(nn.Module):
    def __init__(self, use_reentrant=False):
        super().__init__()
        blocks = [[nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 16)] for _ in range(20)]
        self.blocks = nn.ModuleList(nn.Sequential(*block) for block in blocks)
        self.use_reentrant = use_reentrant

    def forward(self, t, z):
        for block in self.blocks:
            z = z + 0.1 * checkpoint(block, z, use_reentrant=self.use_reentrant)
        return z


@on_real_devices
@pytest.mark.parametrize("budget", [20 * MIB, 40 * MIB])
@pytest.mark.mostly_slow(4)
def test_budget_holds_for_a_field_with_its_own_checkpoints(budget, device):
    func, z0 = Checkpointed().to(device), torch.randn(512, 16, device=device)
    solve = lambda: aca.solve(func, z0, method="heun2", h=0.25, memory_budget=budget).z  # noqa: E731
    assert peak_of(solve, device) <= budget


@pytest.mark.parametrize("options", [{"memory_budget": "40MB"}, {"gradient": "stagewise"}])
@pytest.mark.mostly_slow(2)
def test_field_that_is_compiled_as_one_graph(options):
    func, z0 = Net(), torch.randn(4, 3)
    compiled = torch.compile(func, fullgraph=True, backend="aot_eager")
    found = (aca.solve(f, z0, options, method="rk4", h=0.5).z.sum() for f in (compiled, func))
    assert_same(*(gradients_of(loss, list(func.parameters())) for loss in found), 1e-5)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_reentrant_checkpoint_is_refused_in_the_forward_pass():
    func, z0 = Checkpointed(use_reentrant=True), torch.randn(2, 16)
    with pytest.raises(aca.ReplayError, match="use_reentrant=False"):
        aca.solve(func, z0, method="heun2", h=1)


# Running out of memory.


@on_real_devices
@pytest.mark.parametrize(
    ("options", "failing_call", "advice"),
    [
        ({}, 70, 'gradient="stagewise"'),
        ({"gradient": "stagewise"}, 70, "torch.utils.checkpoint"),
        ({}, 50, "checkpoints=8"),
        ({"t_eval": [0.5, 1]}, 10, "readout"),
        ({"gradient": "backprop"}, 10, 'gradient="aca"'),
    ],
)
def test_out_of_memory_error_names_an_option(options, failing_call, advice, device):
    weight, calls = torch.ones((), device=device, requires_grad=True), itertools.count()

    def func(t, z):
        if next(calls) == failing_call:
            z.new_empty(2**58)
        return weight * z

    z0 = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="memory") as caught:
        aca.solve(func, z0, options, method="rk4", h=1 / 16).z.sum().backward()
    assert advice in str(caught.value).splitlines()[-1]
    assert device == "cpu" or caught.type is torch.OutOfMemoryError


def test_other_errors_gain_no_advice():
    with pytest.raises(RuntimeError) as caught:
        aca.solve(lambda t, z: z @ torch.ones(5), leaf([1.0]))
    assert "aca:" not in str(caught.value)
