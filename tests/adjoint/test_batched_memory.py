"""Memory and work with `per_sample` and resets. The garbage collector is off: a cycle is a leak."""

import pytest
import torch
import torch._dynamo  # or the first budget imports it, and a cycle made then holds that solve
from torch import nn

import aca
from benchmarks.memory import measure
from tests.helpers import Net, least_budget

BATCH, SIZE = 32, 32
STATE = BATCH * SIZE * 4
CPU = torch.device("cpu")

pytestmark = pytest.mark.usefixtures("no_garbage_collection")


class SampleNet(Net):
    def __init__(self):
        super().__init__(nn.Tanh(), nn.Linear(128, 128), size=SIZE, width=128)

    def forward(self, t, z):
        return super().forward(t[..., None], z)


def train(func, z0, options):
    solution = aca.solve(func, z0, options)
    torch.autograd.grad(solution.z.sum(), list(func.parameters()))
    return solution


def usage(options, batch=BATCH):
    func, z0 = SampleNet(), torch.randn(batch, SIZE)
    return measure(lambda: train(func, z0, options), CPU)


def in_steps(count):
    return {"method": "euler", "h": 1 / count}


def jumps(count, width=SIZE):
    kick = nn.Sequential(nn.Linear(SIZE, width), nn.Tanh(), nn.Linear(width, SIZE))
    times = [(n + 0.5) / count for n in range(count)]
    return {"jump_t": times, "on_jump": lambda t, z, index: z + 0.01 * kick(z)}


def events(count, width=SIZE):
    event = lambda t, z: torch.cos(torch.pi * count * t)  # noqa: E731
    return {"event": event, "on_event": jumps(count, width)["on_jump"]}


def test_peak_grows_by_one_state_and_one_clock_per_turn():
    few, some = (usage(in_steps(n) | {"per_sample": True}).peak for n in (5, 25))
    assert 20 * STATE <= some - few <= 20 * (STATE + BATCH * 8)


def test_checkpoints_keep_the_peak_flat():
    options = {"per_sample": True, "checkpoints": 4}
    few, some = (usage(in_steps(n) | options).peak for n in (10, 30))
    assert some <= 1.01 * few


def test_memory_is_linear_in_the_batch_and_in_the_outputs():
    def peak(batch, outputs):
        times = torch.rand(outputs, batch).sort(0).values
        return usage(in_steps(4) | {"per_sample": True, "t_eval": times}, batch).peak

    base = peak(64, 16)
    assert max(peak(640, 16), peak(64, 160)) <= 10 * base


@pytest.mark.parametrize("resets", [jumps, events])
@pytest.mark.parametrize(("few", "many"), [(6, 18), pytest.param(20, 200, marks=pytest.mark.slow)])
def test_checkpoints_keep_the_peak_flat_with_resets(resets, few, many):
    """Only their times take more room, at a few numbers each.

    `measure` keeps a record of every allocation, and for 1,000 events that takes 14 GB.
    """
    options = {"checkpoints": few // 2}
    small, large = (usage(in_steps(n) | resets(n) | options).peak for n in (few, many))
    assert large - small <= 100 * (many - few)


@pytest.mark.parametrize("resets", [jumps, events])
@pytest.mark.parametrize("count", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_calls_are_linear_in_the_resets(resets, count):
    def calls(count):
        options, seen = in_steps(count) | resets(count), []
        name = "on_jump" if resets is jumps else "on_event"
        reset = options[name]
        options[name] = lambda *args: seen.append(None) or reset(*args)
        stats = train(SampleNet(), torch.randn(1, SIZE), options).stats
        return len(seen), stats.nfe_forward, stats.nfe_backward

    few, many = calls(count), calls(10 * count)
    assert many[0] >= 20 * count
    assert all(b <= 10 * a for a, b in zip(few, many, strict=True))


BUDGETED = {
    "adaptive": lambda: {"per_sample": True, "t1": 0.5 + torch.rand(BATCH), "max_step": 0.3},
    "outputs": lambda: (
        in_steps(4) | {"per_sample": True, "t_eval": torch.rand(60, BATCH).sort(0)[0]}
    ),
    "jumps": lambda: in_steps(6) | jumps(6),
    "events": lambda: in_steps(3) | events(3) | {"per_sample": True},
    "large jumps": lambda: in_steps(3) | jumps(3, 2048),
    "large events": lambda: in_steps(3) | events(3, 2048),
}


@pytest.mark.parametrize("make", BUDGETED.values(), ids=BUDGETED)
def test_budget_is_kept(make):
    func, z0, options, kept = SampleNet(), torch.randn(BATCH, SIZE), make(), []
    least = least_budget(func, z0, options)
    for budget in (least, 2 * least):
        limited = options | {"memory_budget": budget}
        peak = measure(lambda x=limited: kept.append(train(func, z0, x)), CPU).peak
        assert peak - kept[-1].z.nbytes <= budget


@pytest.mark.parametrize("gradient", ["aca", "backprop"])
def test_nothing_outlives_the_solution(gradient):
    options = in_steps(2) | jumps(3) | events(2) | {"per_sample": True, "dense_output": True}
    func, z0 = SampleNet(), torch.randn(BATCH, SIZE)
    assert measure(lambda: train(func, z0, options | {"gradient": gradient}).stats, CPU).live == 0
