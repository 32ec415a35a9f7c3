"""compile=True with times that require grad, `per_sample`, resets and the stiff methods."""

import math

import pytest
import torch
from torch import nn

import aca
from benchmarks.hidden import CASES
from tests.compile import first_is_quick
from tests.helpers import COMPILED, Decay, assert_same, by_backprop, leaf, quick

pytestmark = COMPILED

FIXED = {"method": "midpoint", "h": 0.23}
ADAPTIVE = {"method": "bosh3", "rtol": 1e-3, "atol": 1e-3}
CHEAP = {"method": "heun_euler", "rtol": 1e-2, "atol": 1e-2}
RODAS = {"method": "rodas5p", "rtol": 1e-3, "atol": 1e-4}
RKC = {"method": "rkc", "rtol": 1e-3, "atol": 1e-3}
NAN = math.nan


class Wave(nn.Module):
    """Nonlinear and time-dependent, on shared and on per-sample times."""

    def __init__(self, size=2, damping=0.0):
        super().__init__()
        self.weight, self.damping = nn.Parameter(torch.randn(size, size) / size), damping

    def forward(self, t, z):
        return torch.sin(z @ self.weight + t[..., None]) - self.damping * z


def eagerly(options):
    return options | {"compile": False}


def assert_matches(scenario, options, tolerance=1e-9, reference=by_backprop):
    """Compare with backpropagation. `scenario(solve)` returns results, and what they depend on.

    Backpropagation refines no step. Where the default gradient does, pass `reference=eagerly`.
    """

    def observe(options):
        torch.manual_seed(1)
        results, inputs = scenario(lambda func, z0, **more: aca.solve(func, z0, options, **more))
        loss = sum(x.nan_to_num().sin().sum() for x in results)
        return results, torch.autograd.grad(loss, inputs), torch.get_rng_state()

    found, expected = observe(options | {"compile": True}), observe(reference(options))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def start(*shape):
    return torch.randn(shape).requires_grad_()


TIMES = {
    "ends": lambda: {"t0": leaf(0.1), "t1": leaf(1.0)},
    "backwards": lambda: {"t0": leaf(1.0), "t1": leaf(0.2), "t_eval": [0.9, 0.5]},
    "t_eval": lambda: {"t_eval": leaf([0.0, 0.3, 0.35, 0.35, 1.0])},
    "two outputs": lambda: {"t_eval": leaf([0.0, 1.0])},
    "jump_t": lambda: {"jump_t": leaf([0.4]), "t_eval": [0.2, 0.4, 0.7, 1.0]},
    "step_t": lambda: {"step_t": leaf([0.4, 0.6])},
    "dense": lambda: {"t1": leaf(1.0), "dense_output": True},
    "event": lambda: {"t0": leaf(0.1), "t1": 2, "event": lambda t, z: t + 0.1 * z.sum(-1) - 0.9},
}
WAYS = {
    "fixed": FIXED,
    "adaptive": ADAPTIVE,
    "checkpoints": ADAPTIVE | {"checkpoints": 2},
    "dopri5": ADAPTIVE | {"method": "dopri5"},
    "per_sample": FIXED | {"per_sample": True},
    "per_sample adaptive": ADAPTIVE | {"per_sample": True, "checkpoints": 2},
}


def with_times(make, size=2):
    def scenario(solve):
        func, z0, times = Wave(size), start(3, size), make()
        solution = solve(func, z0, **times)
        results = [solution.z]
        if "dense_output" in times:
            results.append(solution.evaluate(0.37))
        if "event" in times:
            results.append(solution.event_t)
        return results, [z0, func.weight, *(x for x in times.values() if torch.is_tensor(x))]

    return scenario


@pytest.mark.parametrize("way", quick(WAYS, "fixed"))
@pytest.mark.parametrize("times", quick(TIMES, "t_eval", "event"))
def test_times_that_require_grad(times, way):
    assert_matches(with_times(TIMES[times]), WAYS[way])


@pytest.mark.parametrize("more", [{}, {"checkpoints": 1}, {"per_sample": True}])
@pytest.mark.parametrize("steps", [{"h": 0.23}, {"grid": [0.0, 0.2, 0.7, 1.0]}])
@first_is_quick
def test_fixed_steps_that_require_grad(steps, more):
    def make():
        return {name: leaf(value) for name, value in steps.items()} | {"t_eval": [0.1, 0.5, 1.0]}

    assert_matches(with_times(make), {"method": "midpoint"} | more)


def test_learned_end_time_has_the_true_gradient(graphs):
    func = Decay()
    for value in (0.5, 2.0):
        t1 = leaf(value)
        z = aca.solve(func, torch.tensor(1.0), t1=t1, rtol=1e-9, atol=1e-12, compile=True).z
        expected = [-math.exp(-value), value * math.exp(-value)]
        assert torch.autograd.grad(z, [t1, func.a]) == pytest.approx(expected, rel=1e-6)
    assert graphs.compilations == 2


def with_options(size=2, damping=0.0, **options):
    def scenario(solve):
        func, z0 = Wave(size, damping), start(3, size)
        return [solve(func, z0, **options).z], [z0, func.weight]

    return scenario


def test_per_sample_reuses_its_graphs_for_other_times(graphs):
    tables = [
        [[0.1, 0.0, -0.2], [0.5, 0.7, -0.3], [1.0, NAN, -0.9]],
        [[0.3, 0.2, 0.1], [0.4, 0.9, 0.2], [0.4, 1.1, NAN], [2.0, NAN, NAN]],
        [[0.0, 0.0, 0.0], [0.2, 0.3, 0.4]],
    ]
    for table, rtol in zip(tables, (1e-2, 1e-3, 0.1), strict=True):
        options = {"method": "heun_euler", "per_sample": True, "rtol": rtol, "atol": 0.01}
        assert_matches(with_options(t0=0.0, t_eval=torch.tensor(table)), options)
    assert graphs.compilations == 2


CHANGES = [
    {},
    {"max_step": 0.1},
    {"safety": 0.5},
    {"t_eval": [0.5, 1.0]},
    {"t_eval": torch.linspace(0, 1, 9).tolist()},
    {"step_t": [0.3]},
    {"jump_t": [0.3]},
    {"jump_t": []},
    {"t1": -1.0},
    {"atol": torch.tensor([1e-2, 1e-4])},
    {"gradient_rtol": math.inf},
    {"method": "fehlberg2"},
    {"dense_output": True},
]


@pytest.mark.parametrize("changes", [CHANGES[:2], CHANGES], ids=["one", "all"])
@first_is_quick
def test_no_turn_graph_goes_stale_when_options_change(changes):
    for change in changes:
        assert_matches(with_options(), CHEAP | {"per_sample": True} | change)


@pytest.mark.parametrize(
    "options", [RKC, ADAPTIVE | {"per_sample": True}, RODAS], ids=["rkc", "per_sample", "rodas5p"]
)
@first_is_quick
def test_no_graph_goes_stale_when_the_field_changes(options):
    for damping in (1.0, 3.0):
        assert_matches(with_options(damping=damping), options, reference=eagerly)


def test_refined_samples_are_nearer_to_the_true_gradient_than_backpropagation():
    def error(**options):
        z0 = leaf([[0.05], [0.2]])
        aca.solve(lambda t, z: -3 * z, z0, CHEAP, per_sample=True, **options).z.sum().backward()
        return (z0.grad / math.exp(-3) - 1).abs().max()

    assert error(compile=True, gradient_rtol=1e-4) < 0.01 < 0.2 < error(gradient="backprop")


@pytest.mark.parametrize("steps", [{"method": "euler", "h": 0.01}, ADAPTIVE])
@first_is_quick
def test_failing_sample(steps):
    def scenario(solve):
        a, z0 = leaf(1.0), leaf([[0.5], [20.0], [0.1]])
        solution = solve(lambda t, z: a * z * z, z0, t_eval=[0.01, 1.0], on_failure="stop")
        assert solution.failed.tolist() == [False, True, False]
        return [solution.z[:, ::2], solution.z[0]], [a, z0]

    assert_matches(scenario, steps | {"per_sample": True})


def test_failing_sample_is_named():
    z0 = torch.tensor([[0.5], [20.0]])
    with pytest.raises(aca.SolveError, match="ample 1"):
        aca.solve(lambda t, z: z * z, z0, CHEAP, per_sample=True, compile=True)


def test_idle_sample_puts_no_nan_into_the_gradient():
    def scenario(solve):
        a, z0 = leaf(1.0), leaf([[1.0], [4.0]])
        return [solve(lambda t, z: -a * z.sqrt(), z0, t1=torch.tensor([1.0, 3.0])).z], [a, z0]

    assert_matches(scenario, {"method": "euler", "h": 1.0, "per_sample": True})


def test_coupled_samples_are_refused():
    with pytest.raises(aca.OptionError, match="per_sample"):
        aca.solve(lambda t, z: z.mean(0) - z, start(3, 2), FIXED, per_sample=True, compile=True)


@pytest.mark.parametrize("more", [{}, {"checkpoints": 2}])
@first_is_quick
def test_samples_are_refined(more):
    rates, z0 = torch.tensor([[2.0], [1.0]]), leaf([[0.0], [1.0]])
    solution = aca.solve(lambda t, z: -rates * z, z0, more, t1=5, per_sample=True, compile=True)
    solution.z.sum().backward()
    torch.testing.assert_close(z0.grad, torch.exp(-5 * rates), rtol=0.02, atol=0)
    assert solution.stats.refined


@pytest.mark.parametrize("name", ["decay", "pendulum", "forcing"])
@pytest.mark.parametrize("more", [{"method": "rkc"}, {"method": "rodas5p"}, {"t0": leaf(0.0)}])
@first_is_quick
def test_steps_are_refined(name, more):
    case = CASES[name]()
    # It reads `t`, so its steps at rest are short. At a high order the default limit passes them.
    if name == "forcing" and more.get("method") != "rkc":
        more = more | {"gradient_rtol": 1e-7}
    solution = aca.solve(case.func, case.z0, more, t_eval=[0.4, case.t1], compile=True)
    assert case.error(solution.z[-1]) < 0.02
    assert solution.stats.refined


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("size", [1, 2, 9])
@first_is_quick
def test_rodas5p(size, per_sample):
    scenario = with_options(size, 3.0, t_eval=[0.1, 0.5, 1.0])
    assert_matches(scenario, RODAS | {"per_sample": per_sample, "checkpoints": 2})


@pytest.mark.parametrize(
    ("times", "size"), [("ends", 1), ("t_eval", 2), ("jump_t", 2), ("dense", 2), ("event", 2)]
)
@first_is_quick
def test_rodas5p_with_times_that_require_grad(times, size):
    assert_matches(with_times(TIMES[times], size), RODAS | {"per_sample": times == "event"})


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("masses", [([2.0, 0.0], [0.5, 0.0]), ([[2.0, 1.0], [0.0, 0.0]],)])
@first_is_quick
def test_rodas5p_with_mass(masses, per_sample, graphs):
    for value in masses:

        def scenario(solve, value=value):
            a, scale, z0 = leaf(3.0), leaf(1.0), torch.ones(1, 2)

            def field(t, z):
                return torch.stack([-a * z[:, 1], z[:, 0] ** 2 - z[:, 1]], 1)

            return [solve(field, z0, mass=scale * torch.tensor(value)).z], [a, scale]

        assert_matches(scenario, RODAS | {"per_sample": per_sample, "gradient_rtol": math.inf})
    assert graphs.compilations == 3  # with constraints, the backward pass needs a step's values too


def test_rodas5p_with_a_time_that_autograd_cannot_follow():
    for hide in (torch.clone, torch.Tensor.detach):

        def scenario(solve, hide=hide):
            a = leaf(5.0)
            return [solve(lambda t, z: a * (hide(t).cos() - z), torch.ones(1)).z], [a]

        assert_matches(scenario, RODAS, 1e-6)  # a finite difference magnifies the rounding


def test_rodas5p_has_the_true_gradient():
    func = Decay(-3.0)
    solution = aca.solve(func, torch.ones(1), method="rodas5p", rtol=1e-6, compile=True)
    assert torch.autograd.grad(solution.z, func.a)[0] == pytest.approx(math.exp(-3), rel=1e-4)


@pytest.mark.parametrize(
    "options", [RKC, ADAPTIVE | {"per_sample": True}, RODAS], ids=["rkc", "per_sample", "rodas5p"]
)
@first_is_quick
def test_takes_the_steps_that_eager_does(options):
    func, z0 = Wave(damping=30.0), start(3, 2)
    compiled, eager = (aca.solve(func, z0, options, h=1, compile=x).stats for x in (True, False))
    assert compiled.step_times == pytest.approx(eager.step_times)
    assert compiled.rejected == eager.rejected > 0


@pytest.mark.parametrize(
    "more",
    quick(
        [
            {"t_eval": [0.0, 0.3, 0.35, 1.0]},
            {"t_eval": [-0.02, -0.05], "t0": 0.0},
            {"checkpoints": 2, "jump_t": [0.4]},
            {"norm": lambda error: error.abs().max()},
        ],
        {"t_eval": [0.0, 0.3, 0.35, 1.0]},
    ),
)
def test_rkc(more, graphs):
    assert_matches(with_options(damping=20.0), RKC | more | {"gradient_rtol": math.inf})
    assert graphs.compilations == 2  # however many stages the steps have


def test_rkc_with_a_nested_state_an_event_and_dense_output():
    def scenario(solve):
        a, z0 = leaf(20.0), {"u": start(2, 3).t(), "v": (torch.ones(2) + 0j, leaf(1.0))}

        def field(t, z):
            return {"u": a * (t - z["u"]), "v": ((1j - a) * z["v"][0], -z["v"][1])}

        solution = solve(field, z0, event=lambda t, z: z["v"][1] - 0.5, dense_output=True)
        z = solution.evaluate(0.1)
        return [solution.event_t, solution.z["u"], z["v"][0].imag], [a, z0["u"], z0["v"][1]]

    assert_matches(scenario, RKC | {"gradient_rtol": math.inf})
    assert_matches(scenario, RKC, reference=eagerly)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (RKC | {"t1": leaf(1.0)}, "times that require grad"),
        (RKC | {"jump_t": [0.5], "on_jump": lambda t, z, index: 2 * z}, "resets"),
        (RODAS | {"norm": lambda error: error.abs().max()}, "norm of your own"),
        ({"method": "alf_fixed", "h": 0.3}, "leapfrog"),
    ],
)
@first_is_quick
def test_options_without_a_compiled_form(options, reason):
    with pytest.warns(UserWarning, match=reason):
        assert_matches(with_options(), options)


@pytest.mark.parametrize("way", quick(WAYS, "fixed"))
def test_jumps_with_dropout(way):
    def scenario(solve):
        func, z0 = Wave(), start(3, 2)
        reset = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.3))
        times = {"jump_t": [0.0, 0.3, 0.6], "t_eval": [0.2, 0.3, 0.3, 1.0], "t0": 0.0}
        z = solve(func, z0, on_jump=lambda t, z, index: z + reset(z @ func.weight), **times).z
        return [z], [z0, func.weight, *reset.parameters()]

    assert_matches(scenario, WAYS[way])


@pytest.mark.parametrize("more", [{}, {"per_sample": True}, {"checkpoints": 2}])
@first_is_quick
def test_bouncing_ball_has_the_true_gradient(more):
    g, bounce, z0 = leaf(2.0), leaf(0.5), torch.tensor([[1.0, 0.0]])
    solution = aca.solve(
        lambda t, z: torch.stack([z[:, 1], -g.expand(1)], 1),
        z0,
        ADAPTIVE | more,
        t1=2.2,
        event=lambda t, z: z[:, 0],
        on_event=lambda t, z, fired: torch.stack([z[:, 0], -bounce * z[:, 1]], 1),
        compile=True,
    )
    second = (2 / g).sqrt() * (1 + 2 * bounce)
    found, expected = (
        (t, torch.autograd.grad(t, [g, bounce])) for t in (solution.event_times[1].sum(), second)
    )
    assert_same(found, expected, 1e-8)


@pytest.mark.parametrize("change", quick(["attribute", "in place", "tensor"], "attribute"))
@pytest.mark.parametrize("when", quick([0.0, 0.5], 0.5))
def test_reset_that_changes_the_field(change, when):
    func = Wave(damping=1.0 if change == "attribute" else torch.tensor(1.0))

    def on_jump(t, z, index):
        func.damping = func.damping.add_(1) if change == "in place" else func.damping + 1
        return z

    with pytest.raises(aca.ReplayError, match="changed during the solve"):
        aca.solve(func, start(3, 2), FIXED, jump_t=[when], on_jump=on_jump, compile=True)


@pytest.mark.parametrize(
    "options",
    [
        FIXED | {"per_sample": True},
        FIXED | {"jump_t": [0.5], "on_jump": lambda t, z, index: z.sin()},
        ADAPTIVE,
        RODAS,
    ],
)
@first_is_quick
def test_create_graph(options):
    def scenario(solve):
        func, z0, t1 = Wave(), start(3, 2), leaf(1.0)
        inputs = [z0, func.weight, t1]
        loss = solve(func, z0, t1=t1).z.square().sum()
        return torch.autograd.grad(loss, inputs, create_graph=True), inputs

    assert_matches(scenario, options)


@pytest.mark.parametrize("options", [RKC, FIXED | {"per_sample": True}])
@first_is_quick
def test_optimizer_step_between_the_passes(options):
    func = Wave()
    z = aca.solve(func, torch.ones(3, 2), options, compile=True).z
    func.weight.grad = torch.ones(2, 2)
    torch.optim.Adam(func.parameters(), fused=True).step()
    with pytest.raises(aca.ReplayError, match=r"optimizer\.step"):
        z.sum().backward()


@pytest.mark.parametrize("options", [RKC, FIXED | {"per_sample": True}])
@first_is_quick
def test_constant_changed_between_the_passes(options):
    def scenario(solve):
        func, z0 = Wave(damping=torch.tensor(2.0)), start(3, 2)
        z = solve(func, z0).z
        func.damping = func.damping + 1
        return [z], [z0, func.weight]

    assert_matches(scenario, options)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_says_on_a_terminal_that_it_is_compiling(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    for is_new in (True, False):
        aca.solve(lambda t, z: -z, torch.ones(2), method="euler", h=0.5, compile=True)
        assert capsys.readouterr().err.count("compiling") == (is_terminal and is_new)


@pytest.mark.parametrize("options", [RKC, RODAS | {"mass": [1.0, 2.0]}], ids=["rkc", "rodas5p"])
@first_is_quick
def test_stiff_methods_refine_and_count_as_eager_does(options):
    def observe(flag):
        torch.manual_seed(1)
        func, z0, calls = Wave(damping=20.0), start(2), []
        more = {"gradient_rtol": 1e-4, "callback": lambda *_: calls.append(1)}
        solution = aca.solve(func, z0, options | more, t_eval=[0.3, 1.0], compile=flag)
        found, stats = torch.autograd.grad(solution.z.sum(), [z0, func.weight]), solution.stats
        assert stats.refined
        return found, len(calls), stats.accepted, stats.refined

    assert_same(observe(True), observe(False), 1e-6)
