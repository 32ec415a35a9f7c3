"""Compiled solves under `torch.func`."""

import functools

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev

import aca
from tests.helpers import assert_same, leaf

pytestmark = pytest.mark.usefixtures("float64")


class Dosed(nn.Module):
    """z' = u(t) - k·z with a constant u, and a dose at 0.5."""

    def __init__(self):
        super().__init__()
        self.k = nn.Parameter(torch.tensor([0.5, 2.0]))
        self.dose = nn.Parameter(torch.tensor(3.0))
        self.u = aca.Signal([0.0], nn.Parameter(torch.tensor([0.7])), "hold")
        self.backends = []

    def field(self, t, z):
        return self.u(t) - self.k * z

    def forward(self, z0):
        times = torch.tensor([0.75, 1.0])  # which `torch.func` wraps
        options = {"t_eval": times, "jump_t": [0.5], "on_jump": lambda t, z, _: z + self.dose}
        sol = aca.solve(self.field, z0, options, compile=True)
        self.backends.append(sol.stats.backend)
        return sol.z


def exact(parameters, z0):
    k, dose, u = parameters.values()
    t = torch.tensor([[0.75], [1.0]])
    return (z0 - u / k) * (-k * t).exp() + u / k + dose * (-k * (t - 0.5)).exp()


def test_jacobian_by_a_modules_parameters_takes_one_native_solve():
    model = Dosed()
    inputs = dict(model.named_parameters()), torch.ones(2)
    found = jacrev(lambda parameters, z0: functional_call(model, parameters, z0), (0, 1))(*inputs)
    torch.testing.assert_close(found, jacrev(exact, (0, 1))(*inputs), rtol=1e-4, atol=1e-7)
    assert model.backends == ["native"]


def test_value_keeps_its_graph_outside_the_transform():
    model = Dosed()
    value, _ = torch.func.vjp(model, torch.ones(2))
    expected = exact(dict(model.named_parameters()), torch.ones(2))
    assert_same(*(list(torch.autograd.grad(x.sum(), model.k)) for x in (value, expected)), 1e-4)


def decayed(k):
    options = {"compile": True}
    return aca.odeint(lambda t, z: -k * z, torch.ones(()), torch.arange(2.0), options=options)[-1]


def test_grad_through_odeint():
    k = torch.tensor(2.0)
    assert_same(grad(decayed)(k), -(-k).exp(), 1e-5)


def outer_backward(k):
    (grad(decayed)(k) + k).backward()


@pytest.mark.parametrize(
    "transform",
    [
        grad(grad(decayed)),
        torch.func.jacfwd(decayed),
        lambda k: torch.vmap(grad(decayed))(k[None]),
        outer_backward,
    ],
)
def test_other_transforms_are_refused(transform):
    with pytest.raises(aca.OptionError, match="It serves grad, vjp and jacrev"):
        transform(leaf(2.0))


def test_wrapped_tensor_that_is_out_of_reach_is_loud():
    def end(k):
        table = [None] * 1000 + [k]
        return aca.solve(lambda t, z: -table[-1] * z, torch.ones(()), compile=True).z

    with pytest.raises(aca.OptionError, match="Pass it in args"):
        grad(end)(torch.tensor(2.0))


def test_parameter_that_is_out_of_reach_is_loud():
    times_k = leaf(2.0).mul

    def end(z0):
        return aca.solve(lambda t, z: -times_k(z), z0, compile=True).z

    with pytest.raises(aca.OptionError, match="Pass it in args"):
        torch.func.vjp(end, torch.ones(()))


def test_value_in_a_hidden_cache_is_loud():
    def end(k):
        holder = {"k": k}
        rate = functools.cache(lambda: 2 * holder["k"])
        return aca.solve(lambda t, z: -rate() * z, torch.ones(()), compile=True).z + rate()

    with pytest.raises(aca.OptionError, match="func keeps a value"):
        grad(end)(torch.tensor(2.0))


def test_value_that_the_field_keeps_is_loud_and_is_dropped():
    cache = {}

    def end(k):
        def func(t, z):
            if not cache:
                cache["rate"] = 2 * k
            return -cache["rate"] * z

        return aca.solve(func, torch.ones(()), compile=True).z + cache["rate"]

    with pytest.raises(aca.OptionError, match="func keeps a value"):
        grad(end)(torch.tensor(2.0))
    assert not cache
