"""Memory, in exact bytes, on each device. The garbage collector is off, so a cycle is a leak."""

import contextlib
import weakref
from itertools import product

import pytest
import torch
import torch._dynamo  # or the first budget imports it, and a cycle made then holds that solve
from torch import nn

import aca
from benchmarks import workloads
from benchmarks.contenders import aca_solver
from benchmarks.gradients import differentiate
from benchmarks.memory import measure
from tests import simdevice
from tests.helpers import MODES, Net, every_mode, least_budget, quick

BATCH, SIZE = 32, 32
STATE = BATCH * SIZE * 4

pytestmark = pytest.mark.usefixtures("no_garbage_collection")


@pytest.fixture
def problem(device):
    func = Net(nn.Tanh(), nn.Linear(128, 128), size=SIZE, width=128).to(device)
    z0 = torch.randn(BATCH, SIZE, device=device)
    train(func, z0)  # libraries allocate their workspaces on first use
    return func, z0


def train(func, z0, options=None, **overrides):
    solution = aca.solve(func, z0, options, **overrides)
    torch.autograd.grad(solution.z.sum(), [p for p in func.parameters() if p.requires_grad])
    return solution


def peak(func, z0, steps, **options):
    options = {"method": "midpoint", "h": 1 / steps} | options
    return measure(lambda: train(func, z0, options), z0.device).peak


@pytest.mark.parametrize("gradient", ["aca", "stagewise"])
@pytest.mark.slow_on_stand_in
@pytest.mark.mostly_slow(4)
def test_peak_grows_by_one_state_per_step_and_nothing_else(problem, gradient):
    few, some, many = (peak(*problem, steps, gradient=gradient) for steps in (10, 100, 1000))
    assert (some - few, many - some) == (90 * STATE, 900 * STATE)


def test_the_same_measure_sees_backprop_grow(problem):
    few, some = (peak(*problem, steps, gradient="backprop") for steps in (10, 100))
    assert some - few > 10 * 90 * STATE


@pytest.mark.parametrize(
    "options", [{"checkpoints": 8}, {"method": "alf_fixed", "gradient": "reversible"}]
)
@pytest.mark.slow_on_stand_in
@pytest.mark.mostly_slow(2)
def test_constant_memory(problem, options):
    assert peak(*problem, 400, **options) <= 1.01 * peak(*problem, 40, **options)


@pytest.mark.mostly_slow(3)
def test_constant_memory_with_adaptive_steps_dropout_and_batch_norm(device):
    func = Net(nn.Dropout(0.01), nn.BatchNorm1d(64), size=SIZE, width=64).to(device)
    z0 = torch.randn(BATCH, SIZE, device=device)
    options = {"method": "bosh3", "rtol": 0.1, "atol": 0.1, "checkpoints": 8}
    some, many = (peak(func, z0, n, max_step=1 / n, **options) for n in (50, 300))
    assert many <= 1.01 * some


def test_value_that_the_field_only_writes_is_not_kept_for_each_step(problem):
    func, z0 = problem
    func.register_forward_hook(lambda module, args, out: setattr(module, "shown", out.detach()))
    _, few, some = (peak(func, z0, steps) for steps in (1, 10, 100))
    assert some - few == 90 * STATE


def test_stagewise_holds_one_evaluations_graph(device):
    func = Net(*[nn.Tanh()] * 20, size=SIZE, width=128).to(device)
    z0 = torch.randn(BATCH, SIZE, device=device)
    whole, staged = (peak(func, z0, 4, method="dopri5", gradient=g) for g in ("aca", "stagewise"))
    assert staged < 0.3 * whole


@pytest.mark.slow_on_stand_in
def test_200_training_iterations_leave_what_two_do(device):
    def training(iterations):
        func = Net(nn.Dropout(0.1), nn.BatchNorm1d(8)).to(device)
        block = aca.ODEBlock(func, method="midpoint", h=0.5)
        optimizer = torch.optim.Adam(block.parameters())
        kept.append((block, optimizer))
        for _ in range(iterations):
            optimizer.zero_grad()
            func.last_result = block(torch.randn(4, 3, device=device))
            func.last_result.square().mean().backward()
            optimizer.step()

    kept = []
    training(1)
    two, many = (measure(lambda n=n: training(n), device).live for n in (2, 200))
    assert two == many > 0


def test_results_kept_where_the_field_can_reach_them_do_not_pile_up(problem):
    func, z0 = problem

    def validate(iterations):
        for _ in range(iterations):
            func.last_result = aca.solve(func, z0, method="euler", h=0.1).z

    live = []
    for iterations in (3, 10):
        func.last_result = None
        live.append(measure(lambda n=iterations: validate(n), z0.device).live)
    assert live[0] == live[1]


@every_mode
def test_dropped_result_leaves_nothing(problem, mode):
    func, z0 = problem
    assert measure(lambda: aca.solve(func, z0, mode), z0.device).live == 0


@every_mode
@pytest.mark.slow_on_stand_in
def test_result_kept_after_backward_holds_only_itself(problem, mode):
    func, z0 = problem
    kept = []
    assert measure(lambda: kept.append(train(func, z0, mode).z), z0.device).live == STATE


def test_result_kept_after_backward_lets_go_of_the_field():
    func = Net()
    z, alive = train(func, torch.ones(3)).z, weakref.ref(func)
    del func
    assert z.grad_fn is not None
    assert alive() is None


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
@pytest.mark.slow_on_stand_in
def test_nothing_is_recorded_without_gradients(problem, context):
    func, z0 = problem
    func.requires_grad_(context is not contextlib.nullcontext)

    def solve(steps):
        with context():
            assert aca.solve(func, z0, method="rk4", h=1 / steps).stats.checkpoint_bytes == 0

    few, many = (measure(lambda n=n: solve(n), z0.device).peak for n in (10, 100))
    assert few == many


@every_mode
@pytest.mark.parametrize("failing_pass", ["forward", "backward"])
def test_exception_in_either_pass_leaves_nothing(problem, mode, failing_pass):
    (func, z0), fuse, kept = problem, bytearray(), []

    def field(t, z):
        if fuse and fuse.pop():
            raise torch.OutOfMemoryError
        return func(t, z)

    def fail():
        if failing_pass == "backward":
            kept.append(aca.solve(field, z0, mode, t1=3).z)
        # With its graphs kept, a backward pass makes only the first evaluation again.
        fuse.extend([True] + [False] * (0 if kept and "memory_budget" in mode else 8))
        try:
            kept[0].sum().backward() if kept else aca.solve(field, z0, mode, t1=3)
        except torch.OutOfMemoryError:
            return
        pytest.fail("the field did not fail")

    assert measure(fail, z0.device).live == STATE * (failing_pass == "backward")


@pytest.mark.parametrize("solve", [aca.solve, aca.odeint_adjoint])
def test_solve_error_that_is_kept_holds_no_step(problem, solve):
    (func, z0), kept = problem, []
    options = {"neval_max": 200, "max_step": 0.01}
    more = {"t": torch.tensor([0.0, 1.0])} if solve is aca.odeint_adjoint else {}

    def fail():
        try:
            solve(func, z0, options=options, **more)
        except aca.StepLimitError as error:
            kept.append(error)

    assert measure(fail, z0.device).live < STATE
    assert kept[0].stats.accepted > 20


def test_no_graph_survives_the_forward_pass_of_a_flow(device):
    workload = workloads.make("flow")
    func, z0 = workload.func.to(device), tuple(x.to(device) for x in workload.z0)
    kept = []
    live = measure(lambda: kept.append(aca.solve(func, z0, method="rk4", h=0.25).z), device).live
    state = sum(x.nbytes for x in z0)
    assert live < 6 * state + func.noise.nbytes + 8192  # inputs, result and copy; generator state


def test_the_gradient_check_keeps_no_unused_graph_of_a_flow_alive():
    # The second stage of "dopri5" has weight 0, so the graph of its divergence is not needed.
    # That graph takes 0.5 MB.
    workload = workloads.make("flow")
    assert measure(lambda: differentiate(aca_solver(), workload)).peak < 5.5e6


class Cheap(nn.Module):
    def __init__(self):
        super().__init__()
        self.drift = nn.Parameter(torch.ones(()))

    def forward(self, t, z):
        return self.drift - z


class Neighbours(Cheap):
    def forward(self, t, z):
        nearest = (z.detach()[:, None] - z.detach()).abs().sum(2).topk(2, largest=False).indices
        return self.drift * z[nearest[:, 1]] - z


FIELDS = {
    "cheap": lambda: (Cheap(), torch.randn(64, 256)),
    "temporaries": lambda: (Neighbours(), torch.randn(256, 2)),
    "wide": lambda: (Net(nn.Tanh(), size=16, width=256), torch.randn(128, 16)),
    "heavy": lambda: (Net(nn.Linear(256, 256), size=16, width=256), torch.randn(4, 16)),
    "noisy": lambda: (
        Net(nn.BatchNorm1d(64), nn.Dropout(0.01), size=64, width=64),
        torch.randn(64, 64),
    ),
    "conv": lambda: (
        workloads.Autonomous(
            nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        ),
        torch.randn(8, 16, 8, 8),
    ),
}
STEPS = {
    "fixed": {"method": "rk4", "h": 0.04},
    "adaptive": {"rtol": 0.1, "atol": 0.1, "max_step": 0.04},
    "outputs": {
        "method": "dopri8",
        "rtol": 0.1,
        "atol": 0.1,
        "max_step": 0.1,
        "t_eval": torch.linspace(0, 1, 60),
    },
    "leapfrog": {"method": "alf_fixed", "h": 0.04, "t0": torch.tensor(0.0, requires_grad=True)},
}


@pytest.mark.parametrize(
    ("field", "steps"),
    quick(
        product(FIELDS, STEPS),
        *product(FIELDS, ["fixed", "leapfrog"]),
        *product(["cheap", "heavy", "noisy"], ["adaptive"]),
        *product(["cheap", "conv"], ["outputs"]),
    ),
)
@pytest.mark.slow_on_stand_in(unless={"field": ["cheap"]})
@pytest.mark.mostly_slow(5)
def test_budget_is_kept(field, steps, device):
    if field == "conv":
        simdevice.skip_for(device, "convolutions")
    func, z0 = (x.to(device) for x in FIELDS[field]())
    least = least_budget(func, z0, STEPS[steps])
    with pytest.raises(aca.OptionError):
        aca.solve(func, z0, STEPS[steps], memory_budget=least - 1)
    kept = []
    for budget in (least, int(1.5 * least), 3 * least):
        options = STEPS[steps] | {"memory_budget": budget}
        usage = measure(lambda options=options: kept.append(train(func, z0, options)), device)
        assert usage.peak - kept[-1].z.nbytes <= budget


def test_looking_for_switches_keeps_no_temporaries():
    (func, z0), distances = FIELDS["temporaries"](), 256 * 256 * 2 * 4
    usage = measure(lambda: train(func, z0, STEPS["adaptive"], max_step=0.5))
    assert usage.peak < 3 * distances
    assert usage.live == 0


@pytest.mark.parametrize("steps", ["fixed", "adaptive"])
def test_budget_picks_the_fastest_mode_that_fits(steps):
    func, z0 = FIELDS["wide"]()
    tight = train(func, z0, STEPS[steps], memory_budget=least_budget(func, z0, STEPS[steps])).stats
    roomy = train(func, z0, STEPS[steps], memory_budget="1 GiB").stats
    assert (tight.gradient, tight.checkpoints) == ("stagewise", 1)
    assert roomy.gradient == "aca"
    assert roomy.kept == roomy.accepted


def test_outer_checkpoint_drops_the_step_inputs(problem):
    (func, z0), kept = problem, []
    block = aca.ODEBlock(func, MODES["aca-fixed"], h=0.02)
    run = lambda: kept.append(torch.utils.checkpoint.checkpoint(block, z0, use_reentrant=False))  # noqa: E731
    assert measure(run, z0.device).live < 5 * STATE
