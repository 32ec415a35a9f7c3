"""A solve in a program without Python: `torch.export`, ONNX and `torch.jit.trace`."""

import io
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import aca
from aca._torch.compiler import example_number, example_tensor, outside_export
from tests.compile import first_is_quick
from tests.helpers import Decay, Net, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

CHEAP = {"method": "heun_euler", "rtol": 1e-2, "atol": 1e-2}
RK4 = {"method": "rk4", "h": 0.3}
ANY_BATCH = ({0: Dim("batch")},)
slow = pytest.mark.slow


class Calls(nn.Module):
    """A module with a layer and a buffer, whose `forward` is `function(self, ...)`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(3, 3)
        self.register_buffer("buffer", torch.ones(3))
        self.constant, self.cache = torch.rand(3), None

    def forward(self, *inputs):
        return self.function(self, *inputs)


def square(t, z):
    """From z0, the solution is z0 / (1 - z0·t)."""
    return z * z


def exported(module, *example, **settings):
    return export(module, example or (torch.ones(4, 3),), **settings).module()


@pytest.fixture(scope="module")
def program():
    block = aca.ODEBlock(square, rtol=1e-10, atol=1e-12, t_eval=[0, 0.1, 1], neval_max=2000)
    return export(block, (torch.zeros(4, 3, dtype=torch.float64),), dynamic_shapes=ANY_BATCH)


def exact(z0):
    return torch.stack([z0 / (1 - z0 * t) for t in (0, 0.1, 1)])


@pytest.mark.parametrize("batch", [2, 7])
def test_steps_adapt_to_new_inputs(program, batch):
    z0 = torch.linspace(-3, 0.9, 3 * batch, dtype=torch.float64).reshape(batch, 3)
    assert_same(program.module()(z0), exact(z0), 1e-8)


@pytest.mark.parametrize("start", [2, math.nan, -1e9], ids=["blows-up", "nan", "too-many-steps"])
@pytest.mark.mostly_slow(3)
def test_failure_gives_nan(program, start):
    assert program.module()(torch.full((2, 3), start, dtype=torch.float64)).isnan().all()


@pytest.mark.spawns
def test_saved_program_runs_without_aca(tmp_path):
    """This is the block of docs/train.md."""
    block = aca.ODEBlock(lambda t, z: -z * z, method="heun_euler", rtol=1e-3)
    program = export(block, (torch.ones(4, 3),), dynamic_shapes=ANY_BATCH)
    torch.export.save(program, tmp_path / "model.pt2")
    script = """
import sys
sys.modules["aca"] = None  # importing it is now an error
import torch
print(torch.export.load("model.pt2").module()(torch.full((7, 3), 9.0)).mean().item())
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(0.9, rel=1e-3)


def reloaded(module):
    file = io.BytesIO()
    torch.export.save(export(module, (torch.ones(4, 3),), dynamic_shapes=ANY_BATCH), file)
    file.seek(0)
    return torch.export.load(file).module()


class WithoutGrad(aca.ODEBlock):
    @torch.no_grad()
    def forward(self, z0):
        return super().forward(z0)


TABLE = torch.linspace(1, 2, 12).view(3, 4)
SAVED = {
    "without-grad": lambda: WithoutGrad(Decay(), CHEAP),
    "fixed-steps-without-grad": lambda: WithoutGrad(Decay(), method="euler", h=0.5),
    "field-without-grad": lambda: aca.ODEBlock(torch.no_grad()(lambda t, z: -z), CHEAP, h=0.1),
    "outputs": lambda: aca.ODEBlock(Decay(), t_eval=[0, 0.1, 1]),
    "per-sample": lambda: aca.ODEBlock(Decay(), CHEAP, per_sample=True),
    "table": lambda: aca.ODEBlock(lambda t, z: TABLE[:, (3 * t).long()] - z, CHEAP),
    "signal": lambda: aca.ODEBlock(Forced(pulse()), LONG),
}


@pytest.mark.parametrize("name", SAVED)
@first_is_quick
def test_saved_program_loads(name):
    block, x = SAVED[name](), torch.randn(5, 3)
    assert_same(reloaded(block)(x), block(x), 1e-5)


def test_adaptive_program_refuses_a_gradient(program):
    z0 = torch.zeros(2, 3, dtype=torch.float64, requires_grad=True)
    with pytest.raises(RuntimeError, match="derivative"):
        program.module()(z0).sum().backward()


@pytest.mark.parametrize("method", ["rk4", pytest.param("alf_fixed", marks=slow)])
def test_fixed_steps(method):
    block = aca.ODEBlock(Net(), RK4, method=method, t_eval=np.array([0, 0.2, 0.6, 1]))
    model, x = nn.Sequential(nn.Linear(3, 3), block), torch.randn(7, 3)
    assert_same(exported(model, dynamic_shapes=ANY_BATCH)(x), model(x), 1e-6)


@pytest.mark.parametrize(
    "steps", [CHEAP, pytest.param({"method": "euler", "h": 0.3}, marks=slow)], ids=["any", "fixed"]
)
def test_parameters_buffers_and_a_learned_end_can_be_replaced(steps):
    def make(end):
        func = Calls(lambda self, t, z: self.layer(z).tanh() * self.buffer * t)
        return aca.ODEBlock(func, steps, t1=nn.Parameter(torch.tensor(end)))

    module, other, x = exported(make(0.5)), make(-1.7), torch.randn(4, 3)
    other.func.buffer.uniform_(1, 2)
    module.load_state_dict(other.state_dict())
    assert_same(module(x), other(x), 1e-5)


def test_samples_have_their_own_times_and_failures():
    def solve(_, z0, t1):
        return aca.solve(square, z0, method="bosh3", rtol=1e-4, t1=t1, per_sample=True).z

    batch = {0: Dim("batch")}
    module = exported(Calls(solve), torch.ones(2), torch.ones(2), dynamic_shapes=((batch, batch),))
    found = module(torch.tensor([0.2, 2, 0.6, 1, 1]), torch.tensor([1, 1, -1, 0, math.nan]))
    expected = [0.25, math.nan, 0.375, 1, math.nan]
    assert found.tolist() == pytest.approx(expected, rel=1e-3, nan_ok=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "euler", "options": {"step_size": 0.1}},
        {"method": "midpoint"},
        {"method": "bosh3", "rtol": 1e-3},
    ],
)
@first_is_quick
def test_odeint_with_times_as_an_input(settings):
    def solve(_, z, t):
        return aca.odeint_adjoint(lambda t, z: (-t * z[1], z[0]), (z, z), t, **settings)

    model, z = Calls(solve), torch.randn(3)
    module, t = exported(model, z, torch.tensor([0, 0.3, 1])), torch.tensor([0.5, 0.75, 1.9])
    assert_same(module(z, t), model(z, t), 1e-5)
    assert module(z, t[[0, 2, 1]])[0].isnan().all()


def caches(self, t, z):
    if self.cache is None:
        self.cache = self.layer.weight.tanh()
    return z @ self.cache


def fills_its_result(self, t, z):
    slope = torch.zeros_like(z)
    slope[:, 0], slope[:, 1] = 1.5, z[:, 0]
    return slope


def hooked():
    func = Net(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8))
    func.layers[0].register_forward_hook(lambda module, inputs, result: 2 * result)
    return func.eval()


FIELDS = {
    "constants": lambda: Calls(
        lambda self, t, z: z[:, [2, 0, 1]] * torch.tensor([1.0, 2, -3]) * self.constant
    ),
    "caches": lambda: Calls(caches),
    "writes-its-input": lambda: Calls(lambda self, t, z: z.mul_(-2)),
    "fills-its-result": lambda: Calls(fills_its_result),
    "hooked": hooked,
}


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    "field", [x if x == "constants" else pytest.param(x, marks=slow) for x in FIELDS]
)
def test_field(field):
    block, x = aca.ODEBlock(FIELDS[field](), CHEAP), torch.randn(4, 3)
    assert_same(exported(block)(x), block(x), 1e-5)


@pytest.mark.parametrize(
    "options", [{"jump_t": [0.5]}, {"norm": lambda x: x.abs().max()}, {"max_step": 0.05}]
)
@first_is_quick
def test_step_control(options):
    """The switch is listed, or else left to the error control."""
    options = options if "jump_t" in options else options | {"switches": False}
    block, x = aca.ODEBlock(lambda t, z: z * (t > 0.5), CHEAP, **options), torch.randn(4, 3)
    found = exported(block)(x)
    assert_same(found, block(x), 1e-5)
    assert_same(found, x * math.exp(0.5), 0.03)


LONG = {"method": "heun_euler", "rtol": 1e-3, "atol": 1e-3, "t1": 10}


def pulse(kind="linear", at=6.1):
    """Its area is 1, and it lies between the stages of steps that do not know of it."""
    times = torch.linspace(0, 10, 1001)
    return aca.Signal(times, 100.0 * ((times - at).abs() < 0.005), kind)


class Forced(nn.Module):
    def __init__(self, signal):
        super().__init__()
        self.signal = signal

    def forward(self, t, z):
        return self.signal(t)[..., None] - 0.3 * z


def after_pulse(z0, at=6.1):
    return z0 * math.exp(-3) + math.exp(-0.3 * (10 - at))


@pytest.mark.parametrize("options", [{}, {"per_sample": True}, {"switches": False}], ids=str)
@pytest.mark.parametrize("kind", ["linear", "hold", "cubic"])
@first_is_quick
def test_steps_land_on_the_times_of_a_signal(kind, options):
    if kind == "cubic":  # its lobes vanish at the knots, where Heun's stages all lie
        options = options | {"method": "bosh3"}
    block, x = aca.ODEBlock(Forced(pulse(kind)), LONG, **options), torch.rand(5, 3)
    module = exported(block, dynamic_shapes=ANY_BATCH)
    assert_same(module(x), after_pulse(x), 5e-3)
    assert_same(module(x), block(x), 1e-4)
    module.load_state_dict(aca.ODEBlock(Forced(pulse(kind, at=8.3))).state_dict())
    assert_same(module(x), after_pulse(x, at=8.3), 5e-3)


@pytest.mark.parametrize("per_sample", [False, True])
@first_is_quick
def test_signal_with_gaps_whose_samples_are_inputs(per_sample):
    def solve(_, times, values):
        signal = aca.Signal(times, values, "hold")
        z0 = torch.zeros_like(times[0])
        return aca.solve(lambda t, z: signal(t), z0, LONG, per_sample=per_sample).z

    batch = {1: Dim("batch")}
    example = torch.arange(4.0)[:, None].repeat(1, 2), torch.zeros(4, 2)
    module = exported(Calls(solve), *example, dynamic_shapes=((batch, batch),))
    times = torch.tensor([0, 6.1, 6.11, 6.12])[:, None] + torch.tensor([0, 1.0, 2.0])
    values = torch.tensor([[0, 0, 0], [100, 100, 300], [0, math.nan, 0], [0, 0, 0]])
    assert module(times, values).tolist() == pytest.approx([1, 2, 3], rel=1e-3)


def window(t):
    return 300.0 * ((t > 6) & (t < 6.02))


def in_place(self, t, z):
    slope = -z
    slope[:, 0] += t > 3
    return slope


JUMPS = {
    "pulse": (lambda self, t, z: window(t) - z, {}),
    "half-listed": (lambda self, t, z: window(t) - z, {"jump_t": [6]}),
    "per-sample": (lambda self, t, z: window(t)[:, None] - z, {"per_sample": True}),
    "periodic": (lambda self, t, z: t % 1 - z, {}),
    "in-place": (in_place, {}),
    "buffer": (lambda self, t, z: z * (t > self.buffer), {"jump_t": [2]}),
    "state": (lambda self, t, z: torch.where(z < 4, 1.0, 3.0), {}),
    "layer": (lambda self, t, z: self.layer(z).sign(), {}),
    "delayed-signal": (lambda self, t, z: self.signal(t - 1) - z, {}),
}


@pytest.mark.parametrize("name", JUMPS)
@pytest.mark.mostly_slow(5)
def test_switch_is_refused(name):
    function, options = JUMPS[name]
    func = Calls(function)
    func.signal = pulse()
    with pytest.raises(aca.OptionError, match=r"func jumps, at \w+ in line \d+ of .*jump_t") as e:
        exported(aca.ODEBlock(func, LONG, **options), dynamic_shapes=ANY_BATCH)
    assert __file__ in str(e.value)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_switch_at_a_computed_time_is_refused(mode):
    def solve(self, x):
        start = self.layer(x).mean()
        return aca.solve(lambda t, z: z * (t > start), x, CHEAP).z

    with mode(), pytest.raises(aca.OptionError, match="func jumps"):
        exported(Calls(solve))


def test_field_that_cannot_be_tried_is_refused():
    def solve(_, x):
        definite = x.t() @ x + torch.eye(3)  # as its random stand-in is not
        return aca.solve(lambda t, z: z @ torch.linalg.cholesky(definite) * (t > 0.5), x, CHEAP).z

    with pytest.raises(aca.OptionError, match=r"whether it jumps.*switches=False"):
        exported(Calls(solve))


def with_kinks(self, x):
    """Also with a mask that never changes, and with a dynamic size that the field captures."""
    mask, rows = self.layer(x) > 0, x.shape[0]

    def field(t, z):
        hidden = self.layer(z).reshape(rows, 3)
        leaky = torch.where(hidden > 0, hidden, 0.1 * hidden)
        return leaky * mask - z.relu() * torch.where(t < 0.5, t, 0.5) - z.max(1, True).values

    return aca.solve(field, x, CHEAP, jump_t=[0.5]).z  # an eager solve stops there in any case


def with_listed_times(self, x):
    def field(t, z):
        return z * (t > self.buffer)

    options = {"jump_t": [1.0]}
    return aca.odeint(field, x, self.times, method="bosh3", rtol=1e-4, options=options)


def with_listed_times_per_sample(self, x):
    options = LONG | {"jump_t": [6, 6.02], "per_sample": True}
    return aca.solve(lambda t, z: window(t)[:, None] - z, x, options).z


@pytest.mark.parametrize("solve", [with_kinks, with_listed_times, with_listed_times_per_sample])
@first_is_quick
def test_kinks_and_listed_switches_are_exported(solve):
    model, x = Calls(solve), torch.randn(5, 3)
    model.register_buffer("times", torch.tensor([0.0, 2.0]))
    assert_same(exported(model, dynamic_shapes=(ANY_BATCH,))(x), model(x), 1e-4)


@pytest.mark.parametrize("capture", [exported, torch.jit.trace], ids=["export", "trace"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_fixed_steps_keep_their_grid(capture):
    signal = aca.Signal([0, 1, 2], [0, 4, 0])
    block = aca.ODEBlock(lambda t, z: signal(t) + (z > 0), method="euler", h=0.5, t1=1.5)
    module = capture(block, torch.ones(2))
    assert module(torch.tensor([-0.5, 1])).tolist() == [3, 5.5]
    block.switches = True
    with pytest.raises(aca.OptionError, match=r"switches=True.*jump_t"):
        capture(block, torch.ones(2))


def test_real_values_can_be_reached_during_an_export():
    def look(self, x):
        tensors = [x, x[:, 2], self.buffer, self.layer.bias, 2 * x]
        seen.append(outside_export(lambda: copies(tensors)))
        seen.append((example_number(x.shape[0]), torch.compiler.is_exporting()))
        return x + 1

    def copies(tensors):
        assert not (torch.compiler.is_exporting())
        assert not (torch.compiler.is_compiling())
        return [x if x is None else x.tolist() for x in map(example_tensor, tensors)]

    model, x, seen = Calls(look), torch.rand(4, 3), []
    exported(model, x, dynamic_shapes=(ANY_BATCH,))
    known = [x, x[:, 2], model.buffer, model.layer.bias]
    assert seen == [[*(x.tolist() for x in known), None], (4, True)]


def test_field_whose_result_depends_on_what_it_wrote_is_refused():
    func = Calls(lambda self, t, z: -z * self.buffer.add_(0.1))
    with pytest.raises(aca.OptionError, match="writes into a tensor that it also reads"):
        exported(aca.ODEBlock(func, CHEAP))


def test_field_that_counts_in_a_buffer_warns():
    def counts(self, t, z):
        self.buffer += 1
        return -z

    block = aca.ODEBlock(Calls(counts), method="euler", h=0.5, t1=torch.tensor(1.0))
    x = torch.randn(4, 3)
    with pytest.warns(UserWarning, match="will not keep what it writes"):
        module = exported(block)
    assert_same(module(x), block(x), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event": lambda t, z: t - 0.5}, "with event cannot be exported"),
        ({"jump_t": [0.5], "on_jump": lambda t, z, i: z}, "with on_jump cannot be exported"),
        ({"dense_output": True}, "with dense_output cannot be exported"),
        ({"callback": print}, "with callback cannot be exported"),
        ({"method": "rodas5p"}, "'rodas5p' cannot be exported"),
        ({"method": "rkc"}, "'rkc' cannot be exported"),
        ({"method": "alf"}, "exporting adaptive steps or tensor times and method='alf'"),
        ({"t_eval": [0.5, 0.2]}, "t_eval must be increasing"),
        ({"t1": math.inf, "per_sample": True}, "t1 must be finite"),
    ],
)
def test_export_refuses(options, message):
    with pytest.raises(aca.OptionError, match=message):
        exported(aca.ODEBlock(Decay(), options))


def test_strict_export_says_what_to_change():
    with pytest.raises(Exception, match="pass strict=False"):
        exported(aca.ODEBlock(Decay(), RK4), strict=True)


def in_onnxruntime(block, example):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    settings = {"dynamo": True, "dynamic_shapes": ({0: "batch"},), "verbose": False}
    model = torch.onnx.export(block.eval(), (example,), **settings).model_proto
    session = runtime.InferenceSession(model.SerializeToString())
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


ONNX_BLOCKS = {
    "fixed-steps": lambda: aca.ODEBlock(Net(), method="euler", h=0.5, t_eval=[0.4, 1]),
    "rk4": lambda: aca.ODEBlock(Net(), RK4, t_eval=[0.4, 1]),
    "jump-and-small-atol": lambda: aca.ODEBlock(
        lambda t, z: z * (t >= 0.5), method="bosh3", atol=1e-9, jump_t=[0.5]
    ),
    "signal": lambda: aca.ODEBlock(Forced(pulse("hold")), LONG),
}


@pytest.mark.parametrize("name", ONNX_BLOCKS)
@first_is_quick
def test_onnx(name):
    block, z0 = ONNX_BLOCKS[name](), torch.arange(6.0).reshape(2, 3)  # with a state of zero
    assert_same(in_onnxruntime(block, torch.ones(4, 3))(z0), block(z0), 1e-5)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("method", ["heun_euler", "bosh3"])
@pytest.mark.compiles
def test_onnx_adapts_its_steps(method, per_sample):
    options = {"method": method, "rtol": 1e-5, "t_eval": [0, 0.1, 1], "per_sample": per_sample}
    run = in_onnxruntime(aca.ODEBlock(square, options), torch.zeros(4, 3))
    z0 = torch.linspace(-3, 0.8, 21).reshape(7, 3)
    assert_same(run(z0), exact(z0), 1e-3)
    z0[0] = math.nan
    assert run(z0).isnan().all((0, 2)).tolist() == [True] + [not per_sample] * 6


def test_onnx_refuses_a_switch():
    with pytest.raises(torch.onnx.OnnxExporterError, match="func jumps"):
        in_onnxruntime(aca.ODEBlock(lambda t, z: window(t) - z, LONG), torch.ones(4, 3))


def test_onnx_warns_of_its_precision_in_float64():
    block, x = aca.ODEBlock(Decay(), RK4, h=1), torch.randn(4, 3, dtype=torch.float64)
    with pytest.warns(UserWarning, match="only about 7 digits"):
        run = in_onnxruntime(block, x)
    assert_same(run(x), block(x), 1e-7)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
class TestTrace:
    @pytest.mark.parametrize("times", [{}, {"t_eval": [0.2, 1]}, {"t_eval": torch.ones(1)}])
    def test_fixed_steps(self, times):
        block, x = aca.ODEBlock(Net(), RK4, **times), torch.randn(7, 3, requires_grad=True)
        found, expected = torch.jit.trace(block, torch.ones(4, 3))(x), block(x)
        assert_same(found, expected, 1e-6)
        assert_same(*(torch.autograd.grad(z.sum(), x) for z in (found, expected)), 1e-5)

    @pytest.mark.parametrize(
        ("options", "cause"),
        [
            ({}, "adaptive steps"),
            ({"method": "rkc", "grid": [0, 1]}, "method='rkc'"),
            (RK4 | {"event": lambda t, z: z.sum()}, "event"),
            (RK4 | {"per_sample": True}, "per_sample"),
        ],
    )
    def test_refusals(self, options, cause):
        with pytest.raises(aca.OptionError, match=f"cannot capture a solve with {cause}"):
            torch.jit.trace(aca.ODEBlock(Decay(), options), torch.ones(3))

    def test_time_from_an_input_is_refused(self):
        with pytest.raises(aca.OptionError, match="times that depend on an input"):
            torch.jit.trace(lambda z: aca.solve(square, z, RK4, t1=z.sum() / 9).z, torch.ones(3))

    def test_learned_time_is_refused(self):
        block = aca.ODEBlock(Decay(), RK4, t1=nn.Parameter(torch.tensor(1.0)))
        with pytest.raises(aca.OptionError, match="times that require grad"):
            torch.jit.trace(block, torch.ones(3))
