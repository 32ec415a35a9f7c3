"""A solve in a program without Python: `torch.export`, ONNX and `torch.jit.trace`."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export

import aca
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
def test_failure_gives_nan(program, start):
    assert program.module()(torch.full((2, 3), start, dtype=torch.float64)).isnan().all()


@pytest.mark.slow
def test_saved_program_runs_without_aca(program, tmp_path):
    torch.export.save(program, tmp_path / "model.pt2")
    script = """
import sys
sys.modules["aca"] = None  # importing it is now an error
import torch
z0 = torch.full((5, 3), 0.8, dtype=torch.float64)
print(torch.export.load("model.pt2").module()(z0)[-1].mean().item())
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(4, rel=1e-8)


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


@slow
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "midpoint"},
        {"method": "euler", "options": {"step_size": 0.1}},
        {"method": "bosh3", "rtol": 1e-3},
    ],
)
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


@slow
@pytest.mark.parametrize(
    "options", [{"jump_t": [0.5]}, {"norm": lambda x: x.abs().max()}, {"max_step": 0.05}]
)
def test_step_control(options):
    block, x = aca.ODEBlock(lambda t, z: z * (t > 0.5), CHEAP, **options), torch.randn(4, 3)
    assert_same(exported(block)(x), block(x), 1e-5)


def test_field_whose_result_depends_on_what_it_wrote_is_refused():
    func = Calls(lambda self, t, z: -z * self.buffer.add_(0.1))
    with pytest.raises(aca.OptionError, match="writes into a tensor that it also reads"):
        exported(aca.ODEBlock(func, CHEAP))


@slow
def test_field_that_counts_in_a_buffer_warns():
    def counts(self, t, z):
        self.buffer += 1
        return -z

    block, x = aca.ODEBlock(Calls(counts), CHEAP), torch.randn(4, 3)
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


@slow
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


@slow
def test_onnx_with_fixed_steps():
    block, x = aca.ODEBlock(Net(), RK4, t_eval=[0.4, 1]), torch.randn(7, 3)
    assert_same(in_onnxruntime(block, torch.ones(4, 3))(x), block(x), 1e-5)


@slow
@pytest.mark.parametrize("per_sample", [False, True])
def test_onnx_adapts_its_steps(per_sample):
    options = {"method": "bosh3", "rtol": 1e-5, "t_eval": [0, 0.1, 1], "per_sample": per_sample}
    run = in_onnxruntime(aca.ODEBlock(square, options), torch.zeros(4, 3))
    z0 = torch.linspace(-3, 0.8, 21).reshape(7, 3)
    assert_same(run(z0), exact(z0), 1e-3)
    z0[0] = math.nan
    assert run(z0).isnan().all((0, 2)).tolist() == [True] + [not per_sample] * 6


@slow
def test_onnx_with_a_jump_a_small_atol_and_a_state_of_zero():
    block = aca.ODEBlock(lambda t, z: z * (t >= 0.5), method="bosh3", atol=1e-9, jump_t=[0.5])
    z0 = torch.arange(6.0).reshape(2, 3)
    found = in_onnxruntime(block, torch.ones(4, 3))(z0)
    assert_same(found, block(z0), 1e-5)


@slow
def test_onnx_warns_of_its_precision_in_float64():
    block, x = aca.ODEBlock(Decay(), RK4), torch.randn(4, 3, dtype=torch.float64)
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
