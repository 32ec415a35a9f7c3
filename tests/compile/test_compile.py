"""compile=True.

Most tests run the traced graphs as they are, without Inductor: that covers the signature, the
cache, the graphs and the pullback in a fraction of the time. `inductor` marks those that compile.
"""

import functools
import gc
import itertools
import os
import random
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import aca
from aca._compile.inductor import rewrites
from benchmarks import EXPLICIT_WORKLOADS, workloads
from benchmarks.hidden import CASES
from benchmarks.memory import measure
from tests import simdevice
from tests.helpers import (
    COMPILED,
    INV_E,
    ORDERS,
    TIGHT,
    Decay,
    Net,
    assert_matches_backprop,
    assert_same,
    gradients,
    leaf,
    quick,
    steps_for,
)
from tests.scenarios import SCENARIOS

pytestmark = COMPILED

EULER = {"method": "euler", "h": 0.3, "compile": True}
inductor = pytest.mark.parametrize("graphs", ["inductor"], indirect=True)
with_and_without_inductor = pytest.mark.parametrize(
    "graphs", ["traced", pytest.param("inductor", marks=pytest.mark.slow)], indirect=True
)


def training(func, z0=None, **options):
    def scenario(solve):
        start = torch.linspace(-1, 1, 12).view(4, 3) if z0 is None else z0
        start = start.detach().requires_grad_()
        z = solve(func, start, **options)
        return z, torch.autograd.grad(z.abs().square().sum(), [start, *func.parameters()])

    return scenario


def assert_matches_on_its_own_steps(func, options, tolerance=1e-11, **more):
    def run(options):
        def solve(func, z0, **more):
            solutions.append(aca.solve(func, z0, options, **more))
            return solutions[-1].z

        return training(func, **more)(solve)

    solutions = []
    actual = run(options | {"compile": True})
    grid = solutions[0].stats.step_times
    assert_same(
        actual, run({"method": options["method"], "grid": grid, "gradient": "backprop"}), tolerance
    )
    return solutions[0].stats


@inductor
@pytest.mark.compiles
def test_compiled_for_real_and_only_once(graphs, device):
    simdevice.skip_for(device, "Inductor backend")
    func = Net(width=20).float().to(device)
    optimizer = torch.optim.SGD(func.parameters(), 0.1)
    for round_ in range(3):
        z0 = torch.randn(4, 3, device=device).float()
        options = {"method": "bosh3", "rtol": 10.0 ** -(4 + round_ / 2), "checkpoints": 2}
        times = [0, 0.4, 1 + round_]
        assert_matches_on_its_own_steps(func, options, 1e-4, z0=z0, t_eval=times)
        func(torch.tensor(0.0), z0).sum().backward()
        optimizer.step()
    assert graphs.compilations == 3  # the step, its pullback, and the step that recomputes


@inductor
def test_cache_keeps_no_model_alive():
    func = Decay()
    aca.solve(func, torch.ones(2), EULER).z.sum().backward()
    alive = [weakref.ref(func), weakref.ref(func.a)]
    del func
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


@inductor
@pytest.mark.compiles
@pytest.mark.parametrize("name", EXPLICIT_WORKLOADS)
def test_workloads(name, device):
    simdevice.skip_for(device, "Inductor backend")
    torch.set_default_dtype(torch.float32)
    try:
        with device:
            w = workloads.make(name)

        def differentiate(flag):
            z = aca.solve(w.func, w.z0, t_eval=w.times, rtol=w.rtol, atol=w.atol, compile=flag).z
            return torch.autograd.grad(workloads.loss(z), list(w.func.parameters()))

        found = [differentiate(flag) for flag in (True, False)]
        compiled, eager = (
            measure(functools.partial(differentiate, flag), device).peak for flag in (True, False)
        )
    finally:
        torch.set_default_dtype(torch.float64)
    assert all((a - b).norm() < 1e-2 * b.norm() for a, b in zip(*found, strict=True))
    assert compiled <= 1.25 * eager


@with_and_without_inductor
@pytest.mark.parametrize(
    "method",
    quick([name for name in ORDERS if "alf" not in name], "euler", "rk4", "fehlberg2", "dopri5"),
)
def test_every_method(method):
    times = [0, -0.1, -0.5, -0.5, -0.99, -1]
    assert_matches_on_its_own_steps(Net(), steps_for(method), 1e-10, t_eval=times, jump_t=[-0.3])


@pytest.mark.parametrize("t_eval", quick([None, [0, 0, 1], [0.3, 0.5]], [0.3, 0.5]))
@pytest.mark.parametrize(
    "more", [{}, {"checkpoints": 1}, {"norm": lambda error: error.abs().max()}]
)
@pytest.mark.mostly_slow(5)
def test_takes_the_steps_that_eager_does(t_eval, more):
    func, z0 = Net(), torch.randn(3, 4).t()
    options = {"method": "bosh3", "h": 1, "t1": 1, "t_eval": t_eval} | more
    compiled, eager = (aca.solve(func, z0, options, compile=flag) for flag in (True, False))
    found = [
        torch.autograd.grad(s.z.sin().sum(), list(func.parameters())) for s in (compiled, eager)
    ]
    assert_same(*found, 1e-9)
    assert compiled.stats.rejected == eager.stats.rejected > 0
    assert compiled.stats.nfe_forward == eager.stats.nfe_forward


@with_and_without_inductor
def test_nested_complex_state_and_a_field_that_calls_autograd():
    def scenario(solve):
        a, flow = (
            leaf(0.7),
            workloads.Flow(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(4, 3)),
        )
        z0 = {"flow": (torch.randn(4, 3), torch.zeros(4)), "wave": torch.ones(2) + 0j}
        z = solve(lambda t, z: {"flow": flow(t, z["flow"]), "wave": 1j * a * z["wave"]}, z0)
        (z["flow"][1].sum() + z["wave"].real.sum()).backward()
        return gradients([a, *flow.parameters()])

    assert_matches_backprop(scenario, EULER | {"method": "midpoint"})


def test_events_dense_output_and_torchdiffeq_names():
    func, c = Decay(), leaf(0.5)
    solution = aca.solve(
        func, torch.tensor(1.0), TIGHT, event=lambda t, z: z - c, dense_output=True, compile=True
    )
    (solution.event_t + solution.evaluate(0.5)).backward()
    assert gradients([c, func.a]) == pytest.approx([-2, 0.693147 + 0.5 * INV_E**0.5])
    for odeint in (aca.odeint, aca.odeint_adjoint):
        y = odeint(func, torch.tensor(1.0), torch.tensor([0.0, 1.0]), options={"compile": True})
        assert torch.autograd.grad(y[-1], func.a)[0] == pytest.approx(INV_E)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients_only_the_step_is_compiled(context, graphs):
    func = Decay()
    with context():
        z = aca.solve(func, torch.ones(2), EULER).z
    assert_same(z, torch.full((2,), 0.7**3 * 0.9))
    assert graphs.compilations == 1


@with_and_without_inductor
@pytest.mark.parametrize(
    "name", quick(["decay", "pendulum", "forcing", "steady", "ring"], "decay", "ring")
)
@pytest.mark.parametrize("more", quick([{}, {"checkpoints": 2}], {"checkpoints": 2}))
def test_steps_are_refined(name, more):
    case = CASES[name]()
    if name == "forcing":  # it reads `t`, so its steps at rest are short and pass by default
        more = more | {"gradient_rtol": 1e-7}
    solution = aca.solve(case.func, case.z0, more, t_eval=[0.4, case.t1], compile=True)
    assert case.error(solution.z[-1]) < 0.02
    assert solution.stats.refined


class AtRest(nn.Module):
    """From zero, its steps grow until they are far too long for the gradient."""

    def __init__(self):
        super().__init__()
        self.rate, self.calls, self.scale = nn.Parameter(torch.tensor(2.0)), 0, None
        self.register_buffer("count", torch.zeros(()))

    def forward(self, t, z, source):
        self.calls += 1
        self.count += 1
        if self.scale is None:
            self.scale = torch.linspace(1, 1.2, 3)
        return source - self.rate * self.scale * z[0], z[0].sum() - z[1]


@pytest.mark.parametrize("method", quick(["dopri5", "dopri8"], "dopri5"))
def test_substeps_and_checks_need_no_graph_of_their_own(method, graphs):
    def run(**options):
        field, z0, source = AtRest(), (leaf([0.0] * 3), leaf(0.0)), leaf([0.0] * 3)
        solution = aca.solve(field, z0, options, args=(2 * source,), t1=5, method=method)
        built, forward_count = graphs.compilations, field.count.item()
        found = torch.autograd.grad(solution.z[0].sum() + solution.z[1], [*z0, source, field.rate])
        stats = solution.stats
        assert stats.refined
        assert field.calls == stats.nfe_forward + stats.nfe_backward
        assert field.count == forward_count
        return found, graphs.compilations - built

    eager, first, second = run(), run(compile=True), run(compile=True)
    assert_same(first[0], eager[0], 1e-9)
    assert_same(second[0], first[0], 0)
    assert (first[1], second[1]) == (0, 0)


def test_autocast():
    func, z0 = Net().float(), torch.randn(4, 3).float()
    found = []
    for options in (EULER, EULER | {"compile": False}):
        with torch.autocast("cpu", torch.bfloat16):
            z = aca.solve(func, z0, options).z
        found.append((z, torch.autograd.grad(z.sum(), list(func.parameters()))))
    assert_same(*found, 1e-5)


# By the reason that the warning gives. Every other scenario must compile.
RUNS_EAGERLY = {
    "random numbers": [
        "dropout", "own_generator", "callback_that_draws", "flow", "field_that_solves",
    ],
    "writes into a tensor": [
        "spectral_norm", "hooked_spectral_norm", "lazy_module", "lazy_module_before_dropout",
    ],
    "sets an attribute": [
        "hooked_weight_norm", "running_average_by_rebinding",
    ],
    "updates a buffer": [
        "batch_norm", "torchscript", "attributes_reassigned", "gradient_penalty",
        "large_buffer_updated_through_data",
    ],
    "out of reach": ["non_leaf_in_large_container"],
    "branches on the value": [
        "branch_on_time", "cache_at_first_call", "cache_at_a_later_call", "cache_per_interval",
        "lru_cache", "many_knots", "late_draw_under_an_inner_checkpoint",
    ],
    "same thing each time": ["parametrization_cached", "parametrization_cached_through_backward"],
    "into Python or NumPy": ["field_that_reads_a_dense_solution"],
    "sparse gradient": ["sparse_gradient"],
}  # fmt: skip


@with_and_without_inductor
@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.mostly_slow(7)
def test_replay_scenarios(name, graphs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "func runs eagerly")
        assert_matches_backprop(SCENARIOS[name], EULER, 1e-9)
    reasons = {str(w.message) for w in caught if "runs eagerly" in str(w.message)}
    expected = [reason for reason, names in RUNS_EAGERLY.items() if name in names]
    assert len(reasons) == len(expected)
    assert all(reason in message for reason in expected for message in reasons)
    assert expected or graphs.compilations >= 2


class Scaled(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * Scaled.factor


HAYSTACK = [1.0] * 1000


class Changeable(Net):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(8, track_running_stats=True))
        self.eval()
        self.rate, self.detaches, self.constant = 1.0, False, [1.0, 2.0, 3.0]

    def forward(self, t, z):
        slope = super().forward(t, Scaled.apply(z)) * (self.rate + t * HAYSTACK[0])
        slope = slope + (self.training * z.detach() if self.detaches else self.training * z + 1)
        return slope * torch.tensor(self.constant, dtype=z.dtype)


CHANGES = {
    "attribute": lambda f, patch: setattr(f, "rate", 2.0),
    "mode": lambda f, patch: setattr(f, "training", True),
    "branch": lambda f, patch: setattr(f, "detaches", True),
    "literal": lambda f, patch: f.constant.reverse(),
    "parameter": lambda f, patch: setattr(
        f.layers[0], "weight", nn.Parameter(torch.randn(3, 8).t())
    ),
    "layer": lambda f, patch: f.layers.__setitem__(2, nn.Sigmoid()),
    "buffer": lambda f, patch: f.layers[1].running_mean.add_(1),
    "out of reach": lambda f, patch: patch.setitem(globals(), "HAYSTACK", [2.0] * 1000),
    "custom backward": lambda f, patch: patch.setattr(Scaled, "factor", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.mostly_slow(5)
def test_no_graph_goes_stale(change, monkeypatch):
    func = Changeable()
    before = assert_matches_backprop(training(func), EULER)
    CHANGES[change](func, monkeypatch)
    after = assert_matches_backprop(training(func), EULER)
    assert not torch.allclose(before[1][0], after[1][0])


def value_and_gradient(field, between=lambda: None, **options):
    z0 = leaf([1.0, 2.0])
    z = aca.solve(field, z0, EULER, **options).z
    between()
    return z, torch.autograd.grad(z.square().sum(), z0)


@with_and_without_inductor
@pytest.mark.parametrize(
    "convert", [torch.as_tensor, torch.from_numpy, torch.asarray, torch.tensor]
)
def test_numpy_array_that_changes(convert):
    def field(t, z):
        return convert(matrix) @ z

    def triple():
        matrix[:] *= 3

    for _ in range(2):
        matrix = np.eye(2)
        for _ in range(2):
            expected = value_and_gradient(field, compile=False)
            assert_same(value_and_gradient(field, between=triple), expected)


def test_numpy_array_that_the_field_writes():
    scratch = np.zeros(2)

    def field(t, z):
        scratch[:] = 1
        slope = z + torch.from_numpy(scratch)
        scratch[:] = 2
        return slope + torch.from_numpy(scratch)

    with pytest.warns(UserWarning, match="writes into a NumPy array"):
        found = value_and_gradient(field)
    assert_same(found, value_and_gradient(field, compile=False))


@pytest.mark.parametrize(
    "read",
    [
        lambda t: float(np.sin(t.tolist())),
        lambda t: float(t.numpy()),
        lambda t: float(np.asarray(t)),
        lambda t: float(np.from_dlpack(t)),
        lambda t: float(str(t)[7:-1]),
    ],
)
def test_value_read_into_python_finds_no_cached_graph(read):
    def forced(forcing):
        return lambda t, z: forcing(t) - z

    value_and_gradient(forced(lambda t: 0.0))
    with pytest.warns(UserWarning, match="runs eagerly"):
        found = value_and_gradient(forced(read))
    assert_same(found, value_and_gradient(forced(read), compile=False))


@pytest.mark.parametrize("make", [torch.tensor, torch.Tensor])
def test_tensor_made_of_tensors_finds_no_cached_graph(make):
    value_and_gradient(lambda t, z: make([0.0, 1.0]) - z)
    with pytest.warns(UserWarning, match="runs eagerly"):
        found = value_and_gradient(lambda t, z: make([t, 1.0]) - z)
    assert_same(found, value_and_gradient(lambda t, z: make([t, 1.0]) - z, compile=False))


def test_backward_that_reads_values_into_numpy():
    class Doubled(Scaled):
        @staticmethod
        def backward(ctx, gradient):
            return torch.from_numpy(2 * gradient.numpy())

    with pytest.warns(UserWarning, match="into Python or NumPy"):
        found = value_and_gradient(lambda t, z: Doubled.apply(z))
    assert_same(found, value_and_gradient(lambda t, z: Doubled.apply(z), compile=False))


def test_hook_inside_the_field_does_not_go_stale():
    for factor in (1.0, -2.0):
        func = Decay()
        func.register_forward_hook(functools.partial(scale_gradient, factor))
        assert_matches_backprop(training(func), EULER)


def scale_gradient(factor, module, args, out):
    if out.requires_grad:
        out.register_hook(lambda gradient: factor * gradient)


@inductor
def test_literal_tensor_in_the_field():
    func = Decay()
    func.register_forward_hook(lambda module, args, out: out * torch.tensor([1.0, 2.0, 3.0]))
    assert_matches_backprop(training(func), EULER)


def test_new_batch_size_and_dtype(graphs):
    func = Net()
    for z0 in (torch.randn(4, 3), torch.randn(5, 3), torch.randn(5, 3).float()):
        assert_matches_backprop(training(func.to(z0.dtype), z0), EULER, 1e-5)
    assert graphs.compilations == 6


@pytest.mark.parametrize("width", [8, 4096])
@pytest.mark.parametrize("fused", [False, True])
def test_optimizer_step_between_the_passes(width, fused):
    func = Net(width=width)
    func.layers[0].weight.grad = torch.ones(width, 3)
    z = aca.solve(func, torch.ones(3), EULER).z
    torch.optim.Adam(func.parameters(), fused=fused).step()
    with pytest.raises(aca.ReplayError, match=r"optimizer\.step"):
        z.sum().backward()


def test_callback_that_changes_the_field():
    func = Changeable()
    with pytest.raises(aca.ReplayError, match="changed during the solve"):
        aca.solve(func, torch.ones(4, 3), EULER, callback=lambda *_: setattr(func, "rate", 2.0))


TICKS = itertools.count()


@pytest.mark.parametrize(
    ("field", "reason"),
    [
        (lambda t, z: -z if t < 0.5 else z, "branches on the value"),
        (lambda t, z: -z * t.tolist(), "into Python or NumPy"),
        (lambda t, z: -z * z[z > 0].sum(), "mask"),
        (lambda t, z: -z * torch.rand(()), "random numbers"),
        (lambda t, z: -z * (1 + 0 * random.random()), "Python's or NumPy's random"),
        (lambda t, z: -z + 1e-20 * next(TICKS), "holds an iterator"),
        (lambda t, z: -z * torch.tensor([t, 1.0]), "into Python or NumPy"),
    ],
)
def test_what_cannot_be_compiled_warns_once_and_runs_eagerly(field, reason):
    def scenario(solve):
        z0 = leaf([1.0, 2.0])
        return torch.autograd.grad(solve(field, z0).sum(), z0)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_matches_backprop(scenario, EULER)
    assert len(caught) == 1
    assert reason in str(caught[0].message)


@inductor
def test_no_compiler_on_the_machine():
    from torch._inductor import config

    missing = config.patch({"cpp.cxx": (None, "no-such-compiler"), "fx_graph_cache": False})
    with missing, pytest.warns(UserWarning, match="compiler"):
        assert_matches_backprop(training(Decay(), torch.ones(7)), EULER)


def test_number_that_keeps_changing_is_given_up_on():
    def solve(rate):
        return aca.solve(lambda t, z: rate * z, torch.ones(()), EULER, h=1).z

    assert [solve(rate) for rate in range(8)] == list(range(1, 9))
    with pytest.warns(UserWarning, match="keep it in a tensor"):
        assert solve(8) == 9


def test_tanh_is_within_a_few_roundings():
    x = torch.cat([torch.linspace(-12, 12, 200_001), torch.logspace(-30, 30, 1000)]).float()
    fast, exact = rewrites._tanh(x), x.double().tanh()
    assert ((fast - exact).abs() <= 4 * torch.finfo(torch.float32).eps * exact.abs()).all()
    assert rewrites._tanh(torch.tensor(float("nan")).float()).isnan()


@pytest.mark.parametrize("shape", [(300,), (20, 15), (300, 1), (6, 7, 8)])
@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("shift", [1, -1, 5, -4, 0, 301])
def test_rolls(shape, dim, shift):
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    rolled = rewrites._roll(x, [shift], [dim])
    if 0 < abs(shift) < shape[dim]:
        assert torch.equal(rolled, x.roll(shift, dim))
    else:
        assert rolled is NotImplemented


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_inverses_are_as_accurate_as_lapacks(size):
    # Rows of very different scales, and zeros where elimination without pivoting would divide.
    a = torch.randn(200, size, size) * 10 ** (8 * torch.rand(200, size, 1))
    a[:100, 0, 0] *= size == 1
    inverse, failed = rewrites._inverse(a.float())
    exact = a.float().double().inverse()
    ours, theirs = (
        ((x - exact).norm(dim=1) / exact.norm(dim=1)).max() for x in (inverse, a.float().inverse())
    )
    assert ours <= 10 * theirs < 0.1
    assert not failed.any()


def test_singular_matrix_has_no_finite_inverse():
    inverse, failed = rewrites._inverse(torch.stack([torch.ones(2, 2), torch.eye(2)]))
    assert failed.tolist() == [1, 0]
    assert not inverse[0].isfinite().all()
    assert torch.equal(inverse[1], torch.eye(2))


@pytest.mark.parametrize("sizes", [(20, 2, 50), (20, 50, 2), (50, 20, 2), (1, 1, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_products(sizes, transposed):
    rows, inner, columns = sizes
    a, b = torch.randn(rows, inner).float(), torch.randn(inner, columns).float()
    b = b.t().contiguous().t() if transposed else b
    assert_same(rewrites._mm(a, b), a @ b, 1e-4)


@pytest.mark.compiles
def test_second_process_builds_no_kernel(tmp_path):
    code = (
        "import torch, aca\n"
        "aca.solve(lambda t, z: -z, torch.ones(3), method='euler', h=1, compile='inductor')"
    )
    env = os.environ | dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], str(tmp_path))
    built = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", code], env=env, check=True)
        built.append(set(tmp_path.rglob("*.so")))
    assert built[0] == built[1] != set()
