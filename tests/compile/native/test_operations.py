"""Operations in native solves, against eager ones. `test_rules.py` has each of them alone."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import aca
from tests.helpers import assert_same, gradients_of

pytestmark = pytest.mark.usefixtures("float64")


def in_place(x, y):
    out = torch.zeros_like(x)
    out[..., 0] = x[..., 1] * y[..., 2]
    out[..., 1:] += x[..., :-1]
    out[..., 3].mul_(2)
    return out


def without_grad(x, y):
    with torch.no_grad():
        scale = x.cos() + y
    return scale * x


def spread(reduce):
    return lambda x, y: reduce(x * y)[..., None].expand_as(x)


ANYWHERE = [
    *(torch.neg, torch.abs, torch.relu, torch.exp, torch.expm1, torch.exp2, torch.sigmoid),
    *(torch.sin, torch.cos, torch.tan, torch.atan, torch.sinh, torch.cosh, torch.tanh),
    *(torch.asinh, torch.erf, torch.square, F.leaky_relu, F.elu, F.selu, F.celu, F.softplus),
    *(
        F.silu,
        F.mish,
        F.gelu,
        nn.GELU("tanh"),
        F.hardtanh,
        F.relu6,
        F.softsign,
        torch.Tensor.detach,
    ),
]
POSITIVE = [
    *(torch.sqrt, torch.rsqrt, torch.log, torch.log1p, torch.log2, torch.log10, torch.reciprocal),
    *(torch.asin, torch.acos, lambda x: x**2.5, lambda x: x**-2, lambda x: 2**x),
]
POINTWISE = [
    *(lambda x, y, f=f: f(x) * y for f in ANYWHERE),
    *(lambda x, y, f=f: f(x.sigmoid()) * y for f in POSITIVE),
    *(torch.maximum, torch.minimum, torch.atan2, torch.hypot, torch.div),
    lambda x, y: x.sigmoid() ** y,
    lambda x, y: x.clamp(-1, 1) + x.clamp(min=y) + x.clamp_max(0),
    lambda x, y: torch.add(x, y, alpha=3) + (2 - x) + x.lerp(y, 0.3) + x.addcmul(x, y, value=2),
    lambda x, y: torch.where((x > 0) & ~(x >= y) | (x == 1), x, 0.1) + x.sign() + x % 0.7,
    lambda x, y: x.masked_fill(x <= y, 2) + x.floor() * x.ceil(),
    without_grad,
]
STRUCTURED = [
    in_place,
    lambda x, y: x.roll(1, -1) * y.flip(-1) + x[..., [2, 0, 0, 1]] * y[..., :1].exp(),
    lambda x, y: F.pad(x[..., 1:-1], (1, 1), value=0.5) * 3,
    lambda x, y: torch.cat([x[..., :3], torch.ones_like(x[..., :1])], -1).sin(),
    lambda x, y: (x[..., None] * y[..., None, :]).tril().sum(-1).cumsum(-1),
    lambda x, y: (x * y).softmax(-1) + (x * y).log_softmax(-1),
    lambda x, y: F.layer_norm(x, (4,)) * y + F.normalize(x, dim=-1),
    lambda x, y: F.pad(torch.linalg.cross(x[..., :3], (x * y)[..., 1:]), (0, 1)),
    lambda x, y: (x[..., None, :] @ (x[..., None] * y[..., None, :]))[..., 0, :],
    *(spread(lambda x, f=f: f(x, -1)) for f in (torch.sum, torch.mean, torch.prod, torch.amax)),
    *(spread(lambda x, f=f: f(x, -1)) for f in (torch.var, torch.std, torch.logsumexp)),
    *(spread(lambda x, p=p: x.norm(p, -1)) for p in (1, 2, 3, math.inf)),
    spread(lambda x: x.min(-1).values),
]


def check(functions, x, y, **options):
    """Each function has a row of the state. One step shows its value and its derivatives."""
    z0 = x[..., None, :].repeat(*[1] * (x.dim() - 1), len(functions), 1).requires_grad_()

    def func(t, z):
        return torch.stack([f(x, y) for f, x in zip(functions, z.unbind(-2), strict=True)], -2)

    def results(**more):
        solution = aca.solve(func, z0, options | more, grid=[0, 0.01], t1=0.01)
        weights = torch.linspace(1, 2, z0.numel()).view_as(z0)
        return [solution.z, *gradients_of((solution.z * weights).sum(), [z0, y])]

    assert_same(results(compile="native"), results(), 1e-10)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.mostly_slow(2)
def test_values_and_pullbacks(per_sample):
    x, y = torch.randn(5, 4), torch.randn(5, 4, requires_grad=True)
    check(POINTWISE + STRUCTURED, x, y, method="euler", per_sample=per_sample)


def test_at_kinks_and_far_out():
    x, y = torch.tensor([0.0, 1, -1, 25]), torch.tensor([0.5, 1, -1, -30], requires_grad=True)
    kinked = [torch.abs, torch.relu, F.leaky_relu, F.hardtanh, F.elu, F.softplus, torch.sigmoid]
    others = [torch.maximum, torch.minimum, spread(lambda x: (0 * x).norm(dim=-1))]
    others.append(lambda x, y: (x - x.detach())[:3].max().expand(4))
    check([*(lambda x, y, f=f: f(x) for f in kinked), *others], x, y, method="euler")


def test_jacobians_and_their_pullbacks():
    x, y = torch.randn(4), torch.randn(4, requires_grad=True)
    check([f for f in POINTWISE if f is not without_grad], x, y, method="rodas5p")


@pytest.mark.parametrize("shape", [(6,), (3, 6)])
def test_layers_and_matrix_products(shape):
    net = nn.Sequential(nn.Linear(6, 24), nn.LayerNorm(24), nn.Tanh(), nn.Linear(24, 6))
    matrix, z0 = torch.randn(6, 6, requires_grad=True), torch.randn(shape, requires_grad=True)
    options = {"method": "rk4", "h": 0.5, "per_sample": len(shape) > 1}

    def results(**more):
        z = aca.solve(lambda t, z: net(z) + (matrix.tanh() @ z.t()).t(), z0, options | more).z
        return [z, *gradients_of(z.square().sum(), [z0, matrix, *net.parameters()])]

    assert_same(results(compile="native"), results())


@settings(max_examples=2, deadline=None, derandomize=True)
@given(
    st.lists(
        st.lists(st.sampled_from(POINTWISE + STRUCTURED), min_size=2, max_size=4),
        min_size=6,
        max_size=8,
    )
)
def test_random_fields(chains):
    def chained(functions):
        def function(x, y):
            for f in functions:
                x = f(x, y).tanh() + torch.linspace(0.1, 0.7, 4)
            return x

        return function

    torch.manual_seed(0)
    x, y = torch.randn(3, 4), torch.randn(4, requires_grad=True)
    check(list(map(chained, chains)), x, y, method="midpoint", per_sample=True)


MASK = torch.tensor([True, False, True, False])
WITH_CONSTANTS = [
    lambda x, y: torch.where(MASK, x, 0.5),
    lambda x, y: torch.where(MASK, y, x),
    lambda x, y: torch.where(MASK, x[..., :1], y),
    lambda x, y: torch.where(y > 0, x, y[0]),
    lambda x, y: x.masked_fill(MASK, 2) + x.masked_fill(MASK, y[1]),
    lambda x, y: torch.add(x, y, alpha=2) + torch.rsub(y, x, alpha=2),
    lambda x, y: x.addcmul(y, y.exp(), value=2) + x.addcdiv(y, y.exp(), value=2),
    lambda x, y: torch.lerp(y, y.exp(), x) + torch.lerp(x, y, y.sigmoid()),
    lambda x, y: x.clamp(-y.abs(), y.abs()) + x.clamp(y, y),
    lambda x, y: torch.addmm(y, x, y.diag(), beta=2),
    lambda x, y: x * torch.logical_and(MASK, x != 7),
]


@pytest.mark.parametrize("samples", [3, 4])  # 4 is also the size of the constants
def test_constants_that_are_broadcast_over_the_samples(samples):
    x, y = torch.randn(samples, 4), torch.randn(4, requires_grad=True)
    check(WITH_CONSTANTS, x, y, method="euler", per_sample=True)
