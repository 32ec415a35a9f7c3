"""Fields composed at random from everything that makes a replay hard."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.helpers import MODES, assert_matches_backprop, gradients

pytestmark = pytest.mark.usefixtures("float64")


def weight():
    return nn.Parameter(torch.randn(3))


class Captured(nn.Module):
    """A parameter, and a tensor computed from it that is replaced before each solve."""

    def __init__(self):
        super().__init__()
        self.w = weight()

    def prepare(self):
        self.derived = (self.w * torch.randn(3)).sin()

    def forward(self, z):
        return z * self.w.tanh() + self.derived


class Cached(Captured):
    def prepare(self):
        self.derived = None

    def forward(self, z):
        if self.derived is None:
            self.derived = (self.w + torch.randn(3)).cos()
        return z * self.derived


class Hooked(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.weight.register_hook(torch.tanh)


class Potential(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    @torch.enable_grad()
    def forward(self, z):
        z = z if z.requires_grad else z.detach().requires_grad_()
        return torch.autograd.grad(super().forward(z).sin().sum(), z, create_graph=True)[0]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def prepare(self):
        self.calls.zero_()

    def forward(self, z):
        self.calls += 1
        return z + 0.01 * self.calls.clone().sin()


INGREDIENTS = {
    "linear": lambda: nn.Linear(3, 3),
    "dropout": lambda: nn.Dropout(0.1),
    "batch_norm": lambda: nn.BatchNorm1d(3),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
    "captured": Captured,
    "cached": Cached,
    "hooked": Hooked,
    "potential": Potential,
    "counting": Counting,
}


@settings(max_examples=120)
@given(
    names=st.lists(st.sampled_from(sorted(INGREDIENTS)), min_size=1, max_size=4),
    mode=st.sampled_from(sorted(MODES)),
    t_eval=st.sampled_from([None, [0, 0.21, 0.5]]),
    nested=st.booleans(),
    solves=st.integers(1, 2),
    penalty=st.booleans(),
)
def test_gradient_is_backprops(names, mode, t_eval, nested, solves, penalty):
    def scenario(solve):
        layers = nn.Sequential(*(INGREDIENTS[name]() for name in names))
        z0, loss = torch.randn(5, 3, requires_grad=True), 0

        def field(t, z):
            slope = torch.tanh(layers(z[0] if nested else z) + t)
            return (slope, slope.square().mean()) if nested else slope

        for _ in range(solves):
            for layer in layers:
                getattr(layer, "prepare", int)()
            z = solve(field, (z0, torch.zeros(())) if nested else z0, t1=0.5, t_eval=t_eval)
            loss = loss + sum(part.sin().sum() for part in z)
        layers.eval()
        if penalty:
            loss = loss + torch.autograd.grad(loss, z0, create_graph=True)[0].square().sum()
        loss.backward()
        return gradients([z0, *layers.parameters()]), layers.state_dict()

    assert_matches_backprop(scenario, MODES[mode], 1e-8)
