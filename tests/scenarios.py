"""Fields that capture, cache and change things. Each scenario trains one through `solve`."""

import dataclasses
import functools
import types

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import aca
from tests.helpers import (
    Net,
    gradients,
)

SCENARIOS = {}
GLOBAL_WEIGHT = None


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def train(solve, func, tensors, z0=None, between=lambda: None, **options):
    """Two solves and one backward pass; `between` runs after each solve."""
    z0 = torch.randn(4, 3, requires_grad=True) if z0 is None else z0
    middle = solve(func, z0, t1=0.6, **options)
    between()
    z = solve(func, middle, t0=0.6, t_eval=[0.8, 1], **options)
    between()
    z.square().sum().backward()
    found = gradients([z0, *tensors])
    assert all(gradient is not None for gradient in found)
    return z, found, func.state_dict() if isinstance(func, nn.Module) else None


def module_scenario(name, make):
    def run(solve):
        func = make()
        return train(solve, func, [p for p in func.parameters() if p.requires_grad])

    SCENARIOS[name] = run


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 3)

    def forward(self, t, z):
        return self.rnn(z)[0]


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Dropout(0.1))

    def forward(self, t: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        return self.layers(z).tanh() * t


def tied():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    return Net(first, second)


module_scenario("dropout", lambda: Net(nn.Dropout(0.3)))
module_scenario("batch_norm", lambda: Net(nn.BatchNorm1d(8)))
module_scenario("spectral_norm", lambda: Net(parametrizations.spectral_norm(nn.Linear(8, 8))))
module_scenario("hooked_spectral_norm", lambda: Net(nn.utils.spectral_norm(nn.Linear(8, 8))))
module_scenario("hooked_weight_norm", lambda: Net(nn.utils.weight_norm(nn.Linear(8, 8))))
module_scenario("in_place_activation", lambda: Net(nn.ReLU(inplace=True)))
module_scenario("tied_weights", tied)
module_scenario("recurrent", Recurrent)
module_scenario("torchscript", lambda: torch.jit.script(Scriptable()))
module_scenario("traced", lambda: torch.jit.trace(Net(), (torch.tensor(0.0), torch.ones(4, 3))))
module_scenario("compiled", lambda: torch.compile(Net(), backend="aot_eager"))


@scenario
def lazy_module(solve):
    func = Net(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    return train(solve, func, func.parameters())


@scenario
def leaf_and_its_exponential(solve):
    w = torch.randn(3, requires_grad=True)
    scale = w.exp()
    return train(solve, lambda t, z: torch.sin(z * w) * scale, [w])


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: torch.Tensor

    def __call__(self, t, z):
        return torch.sin(z * self.value)


def with_argument(value, t, z):
    return torch.sin(z * value)


def from_global(t, z):
    return torch.sin(z * GLOBAL_WEIGHT)


def held_globally(value):
    globals()["GLOBAL_WEIGHT"] = value
    return from_global


def held_by_class(value):
    return type("Holder", (), {"value": value, "__call__": Slotted.__call__})()


def hidden(value):
    haystack = [None] * 5000 + [value]
    return lambda t, z: torch.sin(z * haystack[-1])


HOLDERS = {
    "slots": Slotted,
    "bound_method": lambda value: Slotted(value).__call__,
    "partial": lambda value: functools.partial(with_argument, value),
    "default": lambda value: lambda t, z, value=value: torch.sin(z * value),
    "global": held_globally,
    "class": held_by_class,
    "containers": lambda value: functools.partial(
        lambda t, z, box: torch.sin(z * box.items[0]["pair"][1]),
        box=types.SimpleNamespace(items=[{"pair": (None, value)}]),
    ),
    "decorated": lambda value: torch.enable_grad()(lambda t, z: torch.sin(z * value)),
    "large_container": hidden,
}


def holder_scenario(name, hold):
    def run(solve):
        w = torch.randn(3, requires_grad=True)
        return train(solve, hold(w.exp()), [w])

    SCENARIOS[f"non_leaf_in_{name}"] = run


for _name, _hold in HOLDERS.items():
    holder_scenario(_name, _hold)


@scenario
def arguments(solve):
    w = torch.randn(3, requires_grad=True)
    field = lambda t, z, a, more: torch.sin(z * a) * more["b"] * more["n"]  # noqa: E731
    return train(solve, field, [w], args=(w, {"b": w.cos(), "n": 2}))


@scenario
def start_computed_from_a_weight(solve):
    w = torch.randn(3, requires_grad=True)
    z0 = w.sin()
    solve(lambda t, z: torch.cos(z * w) + z0, z0).sum().backward()
    return w.grad


@scenario
def attributes_reassigned(solve):
    func, w = Net(nn.Dropout(0.3), nn.BatchNorm1d(8)), torch.randn(3, requires_grad=True)
    func.context, func.rate = w.sin(), 1.0
    func.register_forward_hook(lambda self, _, out: out * self.rate + self.context)

    def between():
        func.context, func.rate = func.context.cos(), func.rate + 1
        func.train(not func.training)

    seen = train(solve, func, [w, *func.parameters()], between=between)
    return seen, func.rate, func.context


@scenario
def loop_variable(solve):
    weights, z = [torch.randn(3, requires_grad=True) for _ in range(3)], torch.ones(3)
    for weight in weights:
        z = solve(lambda t, z: torch.sin(z * weight), z)  # noqa: B023
    z.sum().backward()
    return gradients(weights)


@scenario
def hook_removed_before_backward(solve):
    func = Net()
    handle = func.register_forward_hook(lambda module, args, out: 2 * out)
    return train(solve, func, func.parameters(), between=handle.remove)


@scenario
def constant_changed_in_place(solve):
    w, offset = torch.randn(3, requires_grad=True), torch.ones(3)
    return train(solve, lambda t, z: torch.sin(z * w + offset), [w], between=offset.normal_), offset


@scenario
def own_generator(solve):
    func, generator = Net(), torch.Generator().manual_seed(3)
    field = lambda t, z: func(t, z) * (1 + 0.1 * torch.rand(3, generator=generator))  # noqa: E731
    return train(solve, field, func.parameters()), generator.get_state()


@scenario
def callback_that_draws(solve):
    func = Net(nn.Dropout(0.3))
    return train(solve, func, func.parameters(), callback=lambda *_: torch.rand(1))


def without_switches(solve):
    """Locating a switch calls the field, and so draws, more often where a graph is kept."""
    return lambda *arguments, **options: solve(*arguments, switches=False, **options)


@scenario
def branch_on_time(solve):
    early, late = Net(), Net(nn.BatchNorm1d(8), nn.Dropout(0.1))
    field = lambda t, z: early(t, z) if t < 0.3 else late(t, z)  # noqa: E731
    weights = [*early.parameters(), *late.parameters()]
    return train(without_switches(solve), field, weights), late.state_dict()


@scenario
def running_average_by_rebinding(solve):
    func = Net()
    func.average = torch.zeros(3)

    def field(t, z):
        func.average = 0.9 * func.average + 0.1 * z.detach().mean(0)
        return func(t, z - func.average)

    return train(solve, field, func.parameters()), func.average


class Flow(nn.Module):
    """In the manner of FFJORD."""

    def __init__(self):
        super().__init__()
        self.net, self.noise = Net(nn.Dropout(0.1)), None
        self.register_buffer("calls", torch.tensor(0.0))

    def reset(self):
        self.noise = None
        self.calls.fill_(0)

    def forward(self, t, state):
        self.calls += 1
        if self.noise is None:
            self.noise = torch.randn_like(state[0])
        with torch.enable_grad():
            z = state[0].requires_grad_(True)
            dz = self.net(t.requires_grad_(True), z)
            (pulled,) = torch.autograd.grad(dz, z, self.noise, create_graph=True)
        return dz, -(pulled * self.noise).sum(1)


@scenario
def flow(solve):
    func, z0 = Flow(), (torch.randn(4, 3), torch.zeros(4))
    middle = solve(func, z0)
    func.reset()
    z, logp = solve(func, middle)
    (z.square().sum() + logp.sum()).backward()
    assert not z0[0].requires_grad
    return gradients(func.parameters()), func.calls, func.noise


def cache_scenario(name, key, first_use=0.0):
    def run(solve):
        w, kept = torch.randn(3, requires_grad=True), types.SimpleNamespace(key=None, value=None)

        def field(t, z):
            if t < first_use:
                return torch.sin(z * w)
            if kept.key != key(t):
                kept.key, kept.value = key(t), w.exp() * (1 + key(t))
            return torch.sin(z * kept.value)

        solve(field, torch.ones(3)).sum().backward()
        return w.grad

    SCENARIOS[name] = run


cache_scenario("cache_at_first_call", lambda t: 0)
cache_scenario("cache_at_a_later_call", lambda t: 0, first_use=0.5)
cache_scenario("cache_per_interval", lambda t: int(3 * t))


@scenario
def lru_cache(solve):
    w = torch.randn(3, requires_grad=True)
    embedding = functools.lru_cache(lambda t: torch.sin(w * t))
    return train(solve, lambda t, z: torch.sin(z * w) + embedding(float(t)), [w])


@scenario
def many_knots(solve):
    context = torch.randn(300, 3, requires_grad=True).exp()
    knots = context.unbind()
    z = solve(lambda t, z: torch.sin(z + knots[int(299 * t)]), torch.ones(3))
    return torch.autograd.grad(z.sum() + context.sum(), context)


@scenario
def transformer_in_eval_mode(solve):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder, padding = nn.TransformerEncoder(layer, 1).eval(), torch.tensor([[False, False, True]])
    field = lambda t, z: encoder(z, src_key_padding_mask=padding)  # noqa: E731
    return train(solve, field, encoder.parameters(), z0=torch.randn(1, 3, 4, requires_grad=True))


@scenario
def hook_added_before_backward(solve):
    func = Net()
    between = lambda: func.register_forward_hook(lambda module, args, out: 0.5 * out)  # noqa: E731
    return train(solve, func, func.parameters(), between=between)


@scenario
def parametrization_cached(solve):
    func = Net(parametrizations.orthogonal(nn.Linear(8, 8)))
    with parametrize.cached():
        z = solve(func, torch.randn(4, 3))
    z.sum().backward()
    return gradients(func.parameters())


@scenario
def parametrization_cached_through_backward(solve):
    func = Net(parametrizations.orthogonal(nn.Linear(8, 8)))
    with parametrize.cached():
        return train(solve, func, func.parameters())


@scenario
def hamiltonian_by_torch_func(solve):
    w = torch.randn(3, requires_grad=True)
    energy = lambda z: torch.cos(z * w).sum()  # noqa: E731
    field = lambda t, z: torch.func.grad(energy)(z) + torch.func.vmap(torch.func.jacrev(energy))(z)  # noqa: E731
    return train(solve, field, [w])


@scenario
def leaf_made_inside(solve):
    w = torch.randn(3, requires_grad=True)

    def field(t, z):
        with torch.enable_grad():
            x = z.detach().requires_grad_()
            return torch.autograd.grad(torch.cos(x * w).sum(), x, create_graph=True)[0] - z

    return train(solve, field, [w])


@scenario
def field_that_solves(solve):
    inner = Net(nn.Dropout(0.1))
    field = lambda t, z: aca.solve(inner, z, method="midpoint", h=0.5).z - z  # noqa: E731
    return train(solve, field, inner.parameters())


@scenario
def field_that_reads_a_dense_solution(solve):
    first = Net()
    control = aca.solve(first, torch.randn(4, 3), dense_output=True)
    return train(solve, lambda t, z: torch.sin(z * control.evaluate(t)), first.parameters())


@scenario
def sparse_gradient(solve):
    table = nn.Embedding(10, 3, sparse=True)
    _, (_, gradient), _ = train(
        solve, lambda t, z: torch.sin(z * table((5 * t).long())), [table.weight]
    )
    assert gradient.is_sparse
    return gradient.to_dense()


@scenario
def hooks_fire_once(solve):
    w, calls = torch.randn(3, requires_grad=True), []
    scale = w.exp()
    scale.retain_grad()
    for tensor in (w, scale):
        tensor.register_hook(lambda gradient: calls.append(1) or gradient.clamp(-1, 1))
    w.register_post_accumulate_grad_hook(lambda _: calls.append(1))
    return train(solve, lambda t, z: torch.sin(z * w) * scale, [w, scale]), len(calls)


@scenario
def gradient_penalty(solve):
    func, w = Net(nn.Dropout(0.2), nn.BatchNorm1d(8)), torch.randn(3, requires_grad=True)
    scale, z0 = w.exp(), torch.randn(4, 3) * w
    z = solve(lambda t, z: func(t, z * w) * scale, z0, t_eval=[0.5, 1])
    (sensitivity,) = torch.autograd.grad(z.square().sum(), z0, create_graph=True)
    (z.sum() + sensitivity.square().mean()).backward()
    return gradients([w, *func.parameters()]), func.state_dict()


@scenario
def frozen_between_the_passes(solve):
    a, b, c = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True), torch.randn(3)
    z = solve(lambda t, z: torch.sin(z * a + b * c), torch.ones(3))
    a.requires_grad_(False)
    c.requires_grad_(True)
    z.sum().backward()
    return gradients([a, b, c])


@scenario
def lazy_module_before_dropout(solve):
    func = Net(
        nn.LazyLinear(8), nn.Dropout(0.3), nn.LazyLinear(8), nn.Dropout(0.3), nn.LazyLinear(8)
    )
    return train(solve, func, func.parameters())


@scenario
def backward_hooks_removed_before_backward(solve):
    func = Net()
    first = func.layers[1].register_full_backward_hook(lambda module, g, _: (g[0].flip(1),))
    func.layers[1].register_full_backward_hook(lambda module, g, _: (g[0] * torch.arange(8) / 8,))
    pre = func.layers[2].register_full_backward_pre_hook(lambda module, g: (2 * g[0],))
    return train(solve, func, func.parameters(), between=lambda: (first.remove(), pre.remove()))


@scenario
def global_hook_removed_before_backward(solve):
    func = Net()
    with nn.modules.module.register_module_forward_hook(
        lambda module, args, out: 0.9 * out if module is func else out
    ):
        z = solve(func, torch.randn(4, 3))
    return torch.autograd.grad(z.sum(), list(func.parameters()))


@scenario
def large_buffer_updated_through_data(solve):
    func = Net()
    func.register_buffer("table", torch.zeros(60_000))

    def field(t, z):
        func.table.data.mul_(0.9).add_(0.1)
        return func(t, z) * (1 + func.table[0])

    return train(solve, field, func.parameters()), func.table


@scenario
def local_class_that_holds_a_leaf(solve):
    func = Net()

    def field(t, z):
        class Shared:
            pass

        with torch.enable_grad():
            Shared.t = t.detach().requires_grad_()
            Shared.slope = func(Shared.t, z)
        return Shared.slope

    return train(solve, field, func.parameters())


@scenario
def late_draw_under_an_inner_checkpoint(solve):
    func = Net()

    def noisy(t, z):
        return nn.functional.dropout(func(t, z), 0.1)

    def field(t, z):
        return checkpoint(noisy, t, z, use_reentrant=False) if t > 0.4 else func(t, z)

    return train(without_switches(solve), field, func.parameters())
