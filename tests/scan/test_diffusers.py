"""diffusers' schedulers, as they are, inside `aca.scan`."""

from functools import partial

import pytest
import torch
from torch import nn

import aca
from tests.scan.test_scan import assert_as_loop

diffusers = pytest.importorskip("diffusers")

pytestmark = pytest.mark.usefixtures("float64")

STEPS = 6
every_store = pytest.mark.parametrize("checkpoints", [None, 2])


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 4, 1), nn.Tanh(), nn.Conv2d(4, 2, 1))

    def forward(self, x, t):
        return x + self.net(x + t / 1000) / 4


def sample(scan, scheduler, timesteps, **step_options):
    """The last sample with all of them, and the tensors to differentiate them for."""
    model = Denoiser()
    noise = torch.randn(1, 2, 3, 3, requires_grad=True)

    def step(x, t):
        x = scheduler.step(model(x, t), t, x, **step_options).prev_sample
        return x, x

    return scan(step, noise, timesteps), [noise, *model.parameters()]


@every_store
@pytest.mark.parametrize("noise", ["none", "global", "generator"])
def test_ddim(noise, checkpoints):
    def scenario(scan):
        scheduler = diffusers.DDIMScheduler(clip_sample_range=2)
        scheduler.set_timesteps(STEPS)
        generator = torch.Generator().manual_seed(2)
        options = {
            "eta": 0 if noise == "none" else 0.7,
            "generator": generator if noise == "generator" else None,
        }
        return *sample(scan, scheduler, scheduler.timesteps, **options), generator.get_state

    assert_as_loop(scenario, checkpoints=checkpoints)


@every_store
@pytest.mark.parametrize("begin", [None, 2])
@pytest.mark.parametrize("is_reset", [False, True])
def test_flow_matching(begin, is_reset, checkpoints):
    """This scheduler counts its steps. A reset stands for the next batch's sampler."""

    def scenario(scan):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
        scheduler.set_timesteps(STEPS)
        if begin is not None:
            scheduler.set_begin_index(begin)
        results, inputs = sample(scan, scheduler, scheduler.timesteps[begin:])
        if is_reset:
            scheduler.set_timesteps(STEPS + 3)

        def after_backward():
            assert scheduler.step_index == (None if is_reset else STEPS)
            return scheduler.sigmas

        return results, inputs, after_backward

    assert_as_loop(scenario, checkpoints=checkpoints)


@every_store
def test_a_history_that_needs_gradients_is_refused(checkpoints):
    scheduler = diffusers.DPMSolverMultistepScheduler()
    scheduler.set_timesteps(STEPS)

    def differentiate():
        scan = partial(aca.scan, checkpoints=checkpoints)
        (image, _), _ = sample(scan, scheduler, scheduler.timesteps)
        image.sum().backward()

    with pytest.raises(aca.ReplayError, match=r"earlier calls.*make it a member of the state"):
        differentiate()
