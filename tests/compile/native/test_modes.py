"""Native solves inside torch's modes, and where the field has more than the engine serves."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import aca
from aca._compile import cache
from aca._compile.inductor import program
from aca._compile.native import plan
from aca._compile.native.function import NativeTape
from aca._compile.native.pullback import pull_by_nodes
from tests.helpers import as_traced, assert_same, gradients_of, leaf

pytestmark = pytest.mark.usefixtures("float64")

STEPS = {"method": "rk4", "h": 0.25}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.log_rate = nn.Parameter(torch.zeros(()))

    def forward(self, t, z, gain=1.0):
        return self.linear(z).tanh() * gain - self.log_rate.exp() * z


def solver(way, func, z0, **options):
    """A function from a start to a native solution."""
    options = STEPS | options | {"compile": "native"}
    if way == "prepare":
        return aca.prepare(func, z0, options)
    return lambda z, *args: aca.solve(func, z, options, args=args)


def in_checkpoint(function, z):
    return checkpoint(function, z, use_reentrant=False)


def in_two_checkpoints(function, z):
    return in_checkpoint(partial(in_checkpoint, function), z)


def with_packed_tensors(function, z):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.clone()], lambda x: x[0]):
        return function(z)


@pytest.mark.parametrize("way", ["solve", "prepare"])
@pytest.mark.parametrize("within", [in_checkpoint, in_two_checkpoints, with_packed_tensors])
def test_under_saved_tensor_hooks(way, within):
    func, z0, solvers = Layer(), leaf([0.3, -1.0, 2.0]), []

    def native(z):
        if not solvers:  # so that the recomputation is not like the first call
            solvers.append(solver(way, func, z))
        return solvers[0](z).z

    def results(function):
        z = within(lambda z: function(z.sin()).sin(), z0)
        first = gradients_of(z.sum(), [z0, *func.parameters()])
        (with_graph,) = torch.autograd.grad(z.sum(), z0, create_graph=True)
        return [z, *first, *gradients_of(with_graph.square().sum(), [z0, func.log_rate])]

    expected = results(lambda z: aca.solve(func, z, STEPS, gradient="backprop").z)
    for _ in range(3):
        assert_same(results(native), expected)


@pytest.mark.parametrize("way", ["solve", "prepare"])
@pytest.mark.parametrize("inside", ["the call", "the first call", "the model too"])
@pytest.mark.mostly_slow(4)
def test_under_inference_mode(way, inside):
    with torch.inference_mode(inside == "the model too"):
        func = Layer()
    with torch.inference_mode(inside != "the call"):
        native = solver(way, func, torch.ones(3))
        native(torch.ones(3))
    with torch.inference_mode():
        for args in [(), (), (torch.rand(3),), (torch.rand(3),)]:
            z0 = torch.randn(3)
            solution = native(z0, *args)
            assert solution.stats.backend == "native"
            assert_same(solution.z, aca.solve(func, z0, STEPS, args=args).z)
    if inside != "the model too":
        z0 = leaf([0.3, -1.0, 2.0])
        ends = native(z0).z, aca.solve(func, z0, STEPS).z
        assert_same(*(gradients_of(z.sum(), [z0, *func.parameters()]) for z in ends))


@pytest.mark.parametrize("stalls", [False, True])
def test_batched_backward_pass_under_inference_mode(stalls, monkeypatch):
    if stalls:  # and so solves again eagerly
        monkeypatch.setattr(NativeTape, "pull", lambda *_: None)
    func, z0 = Layer(), leaf([0.3, -1.0, 2.0])
    z = solver("solve", func, z0)(z0).z
    with torch.inference_mode():
        (found,) = torch.autograd.grad(z, z0, torch.eye(3), is_grads_batched=True)
    eager = aca.solve(func, z0, STEPS).z
    assert_same(found, torch.stack([gradients_of(x, [z0])[0] for x in eager]))


def pulse(t, z):
    return 300 * ((t > 6) & (t < 6.02)) - 0.3 * z


def pulse_by_a_clock(t, z):
    return torch.stack([pulse(z[1], z[0]), torch.ones(())])


AFTER_THE_PULSE = math.exp(-3) + 1000 * (math.exp(-0.3 * 3.98) - math.exp(-0.3 * 4))


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_pulse_is_refused_where_steps_could_miss_it(mode):
    func, start = pulse_by_a_clock, [1.0, 0.0]
    refusal = r"jumps, at .*test_modes.py.*compile=True.*jump_t"
    with mode():
        aca.solve(func, torch.tensor(start), STEPS, compile="native")  # which must not vouch for it
        for way in (aca.solve, aca.prepare):
            with pytest.raises(aca.OptionError, match=refusal):
                way(func, torch.tensor(start), t1=10, compile="native")


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.mostly_slow(3)
def test_pulse_in_time_alone_is_right(mode, monkeypatch):
    monkeypatch.setattr("aca._compile.inductor.program.compile_graph", as_traced)
    listed = {"compile": "native", "jump_t": [6, 6.02]}
    for options in (listed | {"switches": False}, listed, {"compile": "native"}):
        with mode():
            z = aca.prepare(pulse, torch.ones(1), options, t1=10)(torch.ones(1)).z
        assert z.item() == pytest.approx(AFTER_THE_PULSE, 1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_pulse_is_found_in_a_field_of_inference_tensors(mode):
    with torch.inference_mode():
        rate = torch.tensor(0.3)

    def func(t, z):
        return 300 * ((t > 6) & (t < 6.02)) - rate * z

    with mode():
        assert aca.solve(func, torch.ones(1), t1=10).z.item() == pytest.approx(
            AFTER_THE_PULSE, 1e-4
        )
    with torch.inference_mode():
        native = aca.solve(func, torch.ones(1), t1=10, compile="native")
    assert native.z.item() == pytest.approx(AFTER_THE_PULSE, 1e-4)


def test_building_runs_no_backward_pass(monkeypatch):
    """After one, a process with a GPU cannot fork a child that differentiates."""

    def fail(*args, **kwargs):
        raise AssertionError("autograd's engine was started")

    monkeypatch.setattr(plan, "_plans", {})
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", None)
    monkeypatch.setattr(torch.autograd, "grad", fail)
    func = Layer()
    prepared = aca.prepare(lambda t, z: func(t, z).clamp(min=-1), torch.ones(3))
    assert prepared(torch.ones(3)).stats.backend == "native"


def test_pulling_by_nodes_is_autograds_gradient():
    x, w, unused = leaf([[0.3, -1.0], [2.0, 0.5]]), leaf([1.5, 2.0]), leaf(1.0)
    computed = w.exp()
    y = x * computed + w.float().sum()
    y[0] *= y[1].clone()
    results = [y.unbind()[0].sin(), y.max(0).values, x, torch.ones(2)]
    weights, inputs = list(map(torch.randn_like, results)), [x, computed, unused]
    expected = gradients_of(
        sum((a * b).sum() for a, b in zip(results, weights, strict=True)), inputs
    )
    assert_same(pull_by_nodes(results, weights, inputs), expected)


NOT_NATIVE = {
    "dense_output is set": (lambda t, z: -z, {"dense_output": True}),
    "it has switches": (lambda t, z: torch.where(z > 0.5, -1.0, -2.0), {}),
    "it draws random numbers": (lambda t, z: -z * torch.rand(()), {"method": "euler", "h": 0.5}),
    "on_jump has no native form": (
        lambda t, z: -z,
        {"jump_t": [0.5], "on_jump": lambda t, z, index: z + z.item()},
    ),
}


@pytest.mark.filterwarnings("ignore:func runs eagerly")
@pytest.mark.parametrize("reason", NOT_NATIVE)
def test_stats_tell_why_a_solve_is_not_native(reason, monkeypatch):
    monkeypatch.setattr(program, "CACHE", cache.GraphCache())
    monkeypatch.setattr(program, "compile_graph", as_traced)
    func, options = NOT_NATIVE[reason]
    stats = aca.solve(func, torch.ones((), requires_grad=True), options, compile=True).stats
    assert stats.backend != "native"
    assert reason in stats.why_not_native


@pytest.mark.parametrize("compile", [True, False])
def test_there_is_no_reason_if_it_is_native_or_was_not_asked_to_be(compile):
    assert aca.solve(lambda t, z: -z, torch.ones(()), compile=compile).stats.why_not_native is None


LOCATING = {
    "a switch": (lambda t, z: -z - z.sign(), {}),
    "a bounce": (
        lambda t, z: -z,
        {"event": lambda t, z: z - 0.5, "on_event": lambda t, z, _: 2 * z},
    ),
}


@pytest.mark.parametrize("kind", LOCATING)
def test_a_small_solve_that_would_gain_little_goes_to_inductor_only_by_name(kind, monkeypatch):
    monkeypatch.setattr(program, "CACHE", cache.GraphCache())
    monkeypatch.setattr(program, "compile_graph", as_traced)
    func, options = LOCATING[kind]
    z0 = torch.ones((), requires_grad=True)
    with pytest.warns(UserWarning, match="most of its time goes to locating"):
        chosen = aca.solve(func, z0, options, compile=True)
    named = aca.solve(func, z0, options, compile="inductor")
    assert (chosen.stats.backend, named.stats.backend) == ("eager", "inductor")
    torch.testing.assert_close(chosen.z, named.z)


def test_empty_span_says_why_it_is_not_native():
    stats = aca.solve(lambda t, z: -z, torch.ones(()), t1=0, compile=True).stats
    assert stats.why_not_native == "the solve takes no step"
