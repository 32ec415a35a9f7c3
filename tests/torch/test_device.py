"""What differs on an accelerator: the host's waits, and a backward pass on another thread."""

import contextlib
import contextvars
import math
import threading
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import aca
from aca._compile.inductor import program
from aca._field import recorder
from aca._field.field import tf32_eps
from aca._torch.autograd import next_node_number
from aca.solvers import transfer
from aca.solvers.transfer import take_rows, upload
from benchmarks.memory import measure
from tests import simdevice
from tests.conftest import ACCELERATORS, STAND_INS, needs_cuda
from tests.helpers import MODES, Net, as_traced, assert_same, by_backprop, least_budget, rounding_on

pytestmark = pytest.mark.usefixtures("float64")

on_accelerators = pytest.mark.parametrize("device", ACCELERATORS, indirect=True)
on_stand_ins = pytest.mark.parametrize("device", STAND_INS.values(), indirect=True)
on_pinning_devices = pytest.mark.parametrize(
    "device", [STAND_INS[simdevice.PINNING], pytest.param("cuda", marks=needs_cuda)], indirect=True
)


# Waits


def count_waits(function, device):
    """The function's result, and how many reads and blocking uploads it made."""
    if device.type == simdevice.NAME:
        before, result, after = simdevice.counters(), function(), simdevice.counters()
        uploads = after.blocking_uploads - before.blocking_uploads
        # Without pinned memory there is no other way to upload.
        return result, after.reads - before.reads + uploads * transfer.pins_memory(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, sum("called a synchronizing" in str(warning.message) for warning in caught)


READINGS = ["end", "outputs", "output times with grad", "start with grad", "dense", "dense times"]
GRADIENTS = {
    "aca": {},
    "checkpoints": {"checkpoints": 3},
    "stagewise": {"gradient": "stagewise"},
    "backprop": {"gradient": "backprop"},
}


def waits_of_solve(device, reading, length, options):
    """The stats and the waits of each pass, for a solve with four outputs in a unit of time."""
    torch.manual_seed(0)
    func, z0 = Net().to(device), torch.randn(4, 3, device=device, requires_grad=True)
    times = torch.linspace(0.07, length - 0.07, 4 * length, device=device)
    times.requires_grad_("times" in reading)
    if reading.startswith("dense"):
        options = options | {"dense_output": True}
    elif reading != "end":
        options = options | {"t_eval": times}
    if reading in ("start with grad", "dense times"):
        options = options | {"t0": torch.zeros((), device=device, requires_grad=True)}

    def forward():
        solution = aca.solve(lambda t, z: func(t, z) + torch.cos(5 * t), z0, options, t1=length)
        return solution.stats, solution.evaluate(times) if "dense" in reading else solution.z

    (stats, z), forwards = count_waits(forward, device)
    _, backwards = count_waits(z.sin().sum().backward, device)
    return stats, forwards, backwards


@on_pinning_devices
def test_waits_are_counted(device):
    x = torch.ones(2, device=device)
    for wait in (x.tolist, x.sum().item, lambda: x.new_tensor([1.0]), lambda: x[[1, 0]]):
        assert count_waits(wait, device)[1] == 1
    assert count_waits(lambda: take_rows(upload([3, 4], x.dtype, x.device), [1]), device)[1] == 0


@on_stand_ins
def test_stand_in_either_pins_memory_or_refuses_float64(device, request):
    pins = request.node.callspec.params["device"] == simdevice.PINNING
    assert transfer.pins_memory(device) == transfer.has_float64(device) == pins
    host = torch.ones(2, dtype=torch.float64)
    if pins:
        assert count_waits(lambda: host.to(device, non_blocking=True), device)[1] == 1
        assert count_waits(lambda: host.pin_memory().to(device, non_blocking=True), device)[1] == 0
        return
    single = host.to(device, torch.float32)
    for refused in (lambda: host.to(device), single.double, lambda: single.to(host)):
        with pytest.raises(TypeError, match="float64"):
            refused()


@on_accelerators
@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("gradient", [*GRADIENTS, "reversible"])
def test_fixed_steps_never_wait(device, reading, gradient):
    mode = GRADIENTS.get(gradient, {"method": "alf_fixed", "gradient": "reversible"})
    options = {"method": "midpoint", "h": 0.25} | mode
    (_, *few), (_, *many) = (waits_of_solve(device, reading, n, options) for n in (1, 3))
    assert few == many
    assert many[0] <= 6
    assert many[1] <= 3


@on_accelerators
@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("gradient", GRADIENTS)
def test_adaptive_steps_wait_once(device, reading, gradient):
    options = {"rtol": 1e-3, "atol": 1e-3} | GRADIENTS[gradient]
    if gradient != "backprop":
        options["gradient_rtol"] = 1e9  # a step that fails its check waits again
    extras = []
    for length in (1, 6):
        stats, forwards, backwards = waits_of_solve(device, reading, length, options)
        assert stats.refined == 0
        extras.append((forwards - stats.accepted - stats.rejected, backwards - stats.accepted))
    (few_forwards, few_backwards), (many_forwards, many_backwards) = extras
    assert many_forwards <= few_forwards <= 9
    assert many_backwards <= few_backwards <= 2


@on_accelerators
@pytest.mark.parametrize(
    "options",
    [
        {"per_sample": True},
        {"per_sample": True, "method": "midpoint", "h": 0.5, "checkpoints": 2},
        {"per_sample": True, "event": lambda t, z: z + 1e3},
        {"jump_t": [0.5], "on_jump": lambda t, z, index: 2 * z},
    ],
    ids=["adaptive", "fixed", "event", "jump"],
)
def test_turns_wait_once(device, options):
    func, extras = Net().to(device), []
    z0 = torch.randn(2, 3, device=device, requires_grad=True)
    for length in (1, 4):
        times = torch.linspace(0.1, length, 3 * length, device=device)

        def forward(times=times):
            field = lambda t, z: func(t[..., None], z)  # noqa: E731
            # At a tighter tolerance, up to fifty long steps are sampled, and those wait more.
            rtol = None if "h" in options else 1e-5
            return aca.solve(field, z0, options, t_eval=times, rtol=rtol)

        solution, forwards = count_waits(forward, device)
        _, backwards = count_waits(solution.z.sin().sum().backward, device)
        turns = solution.stats.accepted + solution.stats.rejected
        extras.append((turns, forwards - turns, backwards - solution.stats.accepted))
    few, many = extras
    assert many[0] > few[0]
    assert many[1] <= few[1]
    assert many[2] <= few[2]


def test_samples_with_resets_give_what_they_give_on_the_host(device):
    def run(device):
        z0, k, when = (
            torch.tensor(x, device=device, requires_grad=True)
            for x in ([1.0, 0.7], 1.0, [[0.1, 0.4]])
        )
        options = {"jump_t": when, "on_jump": lambda t, z, index: z + 0.1 * k, "per_sample": True}
        options |= {"event": lambda t, z: z - 0.6, "on_event": lambda t, z, fired: z + k}
        solution = aca.solve(lambda t, z: -k * z, z0, options, t_eval=[0.5, 1])
        loss = solution.z.sum() + solution.event_times.nansum()
        return [x.cpu() for x in (loss, *torch.autograd.grad(loss, [z0, k, when]))]

    assert_same(run(device), run("cpu"), rounding_on(device, 1e-9))


# The device's own autograd thread


@on_accelerators
def test_backward_pass_has_a_thread_of_its_own(device):
    x, threads = torch.ones(2, device=device, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    (2 * x).sum().backward()
    assert threads != [threading.current_thread()]


def assert_gradient_of_backprop(field, z0, inputs, options):
    actual, expected = (
        torch.autograd.grad(aca.solve(field, z0, x).z.sin().sum(), inputs, retain_graph=True)
        for x in (options, by_backprop(options))
    )
    assert_same(actual, expected, rounding_on(z0.device, 1e-9))


def number_nodes_ahead_of(device):
    """Each thread numbers its own nodes. Put this one well ahead, as earlier training would."""
    numbers, x = [], torch.ones(3, device=device, requires_grad=True)
    x.register_hook(lambda _: numbers.append(next_node_number()))
    x.exp().sum().backward()
    while next_node_number() < numbers[0] + 5000:
        x.view(3)


class Hamiltonian(nn.Module):
    """Runs autograd itself, which by default uses another thread on an accelerator."""

    def __init__(self, device):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 1, bias=False))
        self.to(device)
        self.w = torch.randn(3, device=device, requires_grad=True)
        self.inputs = [self.w, *self.parameters()]
        number_nodes_ahead_of(device)
        self.context = self.w.exp()

    def forward(self, t, z):
        with torch.enable_grad():
            energy = self.energy(z.requires_grad_() + self.context).sum()
            return -torch.autograd.grad(energy, z, create_graph=True)[0]


@pytest.mark.parametrize("mode", ["aca-fixed", "stagewise-adaptive"])
def test_field_that_runs_autograd_on_a_computed_context(mode, device):
    func, z0 = Hamiltonian(device), torch.randn(4, 3, device=device)
    assert_gradient_of_backprop(func, z0, func.inputs, MODES[mode])


def test_field_that_runs_autograd_keeps_its_budget(device):
    func, z0 = Hamiltonian(device), torch.randn(256, 3, device=device)
    options, kept = MODES["aca-fixed"], []
    budget = least_budget(func, z0, options)

    def train():
        kept.append(aca.solve(func, z0, options, memory_budget=budget).z)
        torch.autograd.grad(kept[0].sum(), func.inputs)

    assert measure(train, device).peak - kept[0].nbytes <= budget


@contextlib.contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("setting", [torch.device, default_device], ids=["with", "set_default"])
def test_replay_has_the_default_device(setting, device):
    with setting(device):
        w, z0 = torch.randn(3, 3, requires_grad=True), torch.randn(4, 3)
        field = lambda t, z: torch.sin(z @ (w + torch.eye(3)))  # noqa: E731
        assert_gradient_of_backprop(field, z0, [w], MODES["aca-fixed"])


def test_replay_has_the_context_variables(device):
    rate, func = contextvars.ContextVar("rate", default=1.0), Net().to(device)
    rate.set(3.0)
    field, z0 = lambda t, z: rate.get() * func(t, z), torch.randn(4, 3, device=device)
    assert_gradient_of_backprop(field, z0, list(func.parameters()), MODES["aca-fixed"])


# What the host gives, a device gives


def decay(k, z0, **options):
    field = lambda t, z: torch.cos(t).reshape(-1, 1) - k * z  # noqa: E731
    return aca.solve(field, z0, options, rtol=1e-4).z


def root(k, z0, **options):
    """The Jacobian is infinite at the start."""
    field = lambda t, z: 1 - k * z.sqrt()  # noqa: E731
    return aca.solve(field, 0 * z0, {"grid": [0, 0.02, 0.2]} | options, method="rodas5p").z


def forced(k, z0, values, delay=0):
    u = aca.Signal([0, 0.3, 0.6], values, "hold").to(z0.device)
    return aca.solve(lambda t, z: u(t - delay * k if delay else t) - k * z, z0, rtol=1e-4).z


def until_half(k, z0, **options):
    event = lambda t, y: y[0] - 0.5  # noqa: E731
    field = lambda t, y: -k * y  # noqa: E731
    return aca.odeint_event(field, z0, 0.0, event_fn=event, rtol=1e-4, options=options)[0]


USES = {
    "per_sample": partial(decay, per_sample=True, t_eval=[0.3, 1]),
    "array of tolerances": partial(decay, atol=np.array([[1e-6], [1e-5]])),
    "tensor of tolerances": partial(decay, atol=torch.tensor([1e-6], dtype=torch.float64)),
    "mass": partial(decay, method="rodas5p", mass=np.array([[2.0, 1], [0, 1]]), t1=0.2),
    "root": root,
    "signal": partial(forced, values=[1, 3, 2]),
    "signal with a gap": partial(forced, values=np.array([1, np.nan, 2])),
    "delayed signal": partial(forced, values=[1, 3, 3], delay=0.1),
    "odeint_dense": lambda k, z0: aca.odeint_dense(lambda t, y: -k * y, z0, 0.0, 1.0)(0.4),
    "odeint_event": until_half,
    "odeint_event that switches": partial(until_half, jump_t=[0.1], on_jump=lambda t, z, i: z),
}


def value_and_gradient(use, device):
    k = torch.tensor(0.7, device=device, requires_grad=True)
    loss = use(k, torch.tensor([[1.0], [0.8]], device=device)).sum()
    return [loss.item(), torch.autograd.grad(loss, k)[0].item()]


@on_accelerators
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_device_gives_what_the_host_gives(use, device):
    expected = value_and_gradient(use, "cpu")
    assert value_and_gradient(use, device) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("device", [STAND_INS[simdevice.SINGLE]], indirect=True)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_default_device_changes_nothing(use, device):
    """The default device lacks float64, so that it refuses most of what strays onto it."""
    expected = value_and_gradient(use, "cpu")
    with default_device(device):
        for place in ("cpu", device):
            assert value_and_gradient(use, place) == pytest.approx(expected, rel=1e-3)


def test_infinite_jacobian_under_a_transform():
    k = torch.tensor(0.7)
    found = torch.func.grad(lambda k: root(k, torch.ones(()), gradient="backprop"))(k)
    ahead, behind = (root(k + shift, torch.ones(())) for shift in (1e-6, -1e-6))
    assert found.item() == pytest.approx((ahead - behind).item() / 2e-6, rel=1e-6)


@on_accelerators
def test_signal_of_lists_is_made_on_the_default_device(device):
    with default_device(device):
        u = aca.Signal([0, 1, 2], [0, None, 4])
        assert u.times.device == u.values.device == torch.empty(0).device
        assert u(torch.tensor(0.5)).item() == u(0.5).item() == 1


@on_accelerators
def test_fixed_steps_never_wait_for_a_signal(device):
    u = aca.Signal([0, 1, 2], [0, None, 4]).to(device)
    z0 = torch.ones((), device=device)

    def waits(t1):
        solve = partial(aca.solve, lambda t, z: u(t) - z, z0, method="euler", h=0.25, t1=t1)
        return count_waits(solve, device)[1]

    waits(1)  # the first read on the device looks for the gaps
    assert waits(1) == waits(3)


def descent(k, z0, **options):
    def field(t, z):
        with torch.enable_grad():
            energy = (k * z.requires_grad_() ** 2).sum()
            return -torch.autograd.grad(energy, z, create_graph=True)[0]

    return aca.solve(field, z0, options, method="euler", h=0.5).z


@on_stand_ins
@pytest.mark.parametrize(
    "use",
    [partial(decay, method="bosh3", t_eval=[0.3, 1]), partial(root, grid=[0, 0.2]), descent],
    ids=["bosh3", "rodas5p", "autograd"],
)
@pytest.mark.filterwarnings("error:func runs eagerly")
def test_compiled_graphs_leave_the_host_alone(use, device, graphs, monkeypatch):
    """Inductor cannot pin memory, and a copy from the host would be made again at every step."""
    operations, constants = set(), []

    def note(graph, *settings):
        operations.update(str(node.target) for node in graph.graph.nodes)
        constants.extend(getattr(graph, x.target) for x in graph.graph.find_nodes(op="get_attr"))
        return as_traced(graph, *settings)

    monkeypatch.setattr(program, "compile_graph", note)
    number_nodes_ahead_of(device)
    found = value_and_gradient(partial(use, compile=True), device)
    assert operations
    assert not any("pin" in name for name in operations)
    assert not any(x.is_cpu and x.dim() for x in constants)
    assert found == pytest.approx(value_and_gradient(use, "cpu"), rel=1e-3)


# The rest


@pytest.mark.parametrize("interface", [aca.odeint, aca.odeint_adjoint])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_event_time_is_on_the_states_device(interface, dtype, device):
    y0 = torch.ones((), device=device, requires_grad=True)
    t0 = torch.zeros((), dtype=dtype, requires_grad=True)
    event_t, _ = aca.odeint_event(
        lambda t, y: -y, y0, t0, event_fn=lambda t, y: y - 0.5, odeint_interface=interface
    )
    expected_dtype = dtype if transfer.has_float64(device) else torch.float32
    assert (event_t.device, event_t.dtype) == (y0.device, expected_dtype)
    found = [x.item() for x in (event_t, *torch.autograd.grad(event_t, [y0, t0]))]
    assert found == pytest.approx([math.log(2), 1, 1], rel=1e-5)


@needs_cuda
def test_dropout_inside_cudnn_is_named_in_the_error():
    rnn = nn.LSTM(3, 3, num_layers=2, dropout=0.5).cuda()
    field, z0 = lambda t, z: rnn(z)[0], torch.randn(4, 3, device="cuda")
    with pytest.raises(aca.ReplayError, match="cuDNN"):
        aca.solve(field, z0, MODES["aca-fixed"]).z.sum().backward()
    with torch.backends.cudnn.flags(enabled=False):
        aca.solve(field, z0, MODES["aca-fixed"]).z.sum().backward()


@pytest.mark.parametrize(
    ("capability", "matmul", "cudnn", "operations", "expected"),
    [
        ((9, 0), "ieee", "ieee", ["linear", "conv2d"], False),
        ((9, 0), "tf32", "ieee", ["AddmmBackward0"], True),
        ((8, 0), "ieee", "tf32", ["conv2d"], True),
        ((8, 0), "ieee", "tf32", ["CudnnRnnBackward0"], True),
        ((8, 0), "ieee", "tf32", ["linear", "mm", "MmBackward0"], False),
        ((8, 0), "tf32", "tf32", ["cos", "mul", "lgamma", "SubBackward0"], False),
        ((7, 5), "tf32", "tf32", ["linear", "conv2d"], False),
    ],
)
def test_tf32_counts_only_for_operations_that_use_it(
    capability, matmul, cudnn, operations, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert tf32_eps(["conv2d"], torch.device("cuda")) < 1e-2  # with the real flags
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=matmul))
    kernels = SimpleNamespace(fp32_precision=cudnn)
    monkeypatch.setattr(
        torch.backends, "cudnn", SimpleNamespace(enabled=True, conv=kernels, rnn=kernels)
    )
    assert bool(tf32_eps(operations, torch.device("cuda"))) == expected
    assert not tf32_eps(operations, torch.device("cpu"))


def test_replay_has_the_kernel_flags_of_the_forward_pass():
    func, seen = Net(), set()
    func.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.enabled))
    with torch.backends.cudnn.flags(enabled=False):
        z = aca.solve(func, torch.ones(3), MODES["aca-fixed"]).z
    z.sum().backward()
    assert seen == {False}
    assert torch.backends.cudnn.enabled


def test_only_plain_tensors_are_pinned():
    seen, x = [], torch.ones(2)
    note = lambda x: seen.append(transfer.is_plain(x)) or x + 1  # noqa: E731
    note(x)
    torch.func.vmap(note)(x)
    torch.func.jvp(note, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        note(torch.autograd.forward_ad.make_dual(x, x))
    torch.export.export(type("Noting", (nn.Module,), {"forward": lambda _, x: note(x)})(), (x,))
    assert seen[0]
    assert not any(seen[1:])


@on_accelerators
def test_budget_counts_the_blocks_of_the_allocator(device):
    z0 = torch.ones(3, device=device, requires_grad=True)
    options = {"method": "euler", "h": 1 / 200, "memory_budget": 50_000}
    stats = aca.solve(lambda t, z: -z, z0, options).stats
    assert 0 < stats.checkpoints * 512 < 50_000
    assert (
        measure(lambda: aca.solve(torch.mul, z0, options).z.sum().backward(), device).peak < 50_000
    )


def test_attention_fast_path_is_off_until_the_last_of_overlapping_solves_ends():
    first, second = recorder.without_inference_kernels(), recorder.without_inference_kernels()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mha.get_fastpath_enabled()
