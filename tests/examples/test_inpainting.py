"""The inpainting example, on a tiny untrained UNet. Nothing is downloaded."""

import importlib
import json
import re
import shutil

import pytest
import torch
from PIL import Image

pytest.importorskip("diffusers")

SIZE = 8


@pytest.fixture(scope="module")
def inpainting():
    """diffusers' models take seconds to import, which only the process that runs these pays."""
    return importlib.import_module("examples.inpainting")


def save_model(inpainting, unet_folder, scheduler_folder, channels=3):
    torch.manual_seed(0)
    unet = inpainting.UNet2DModel(
        sample_size=SIZE,
        in_channels=channels,
        out_channels=channels,
        block_out_channels=(8,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        mid_block_type=None,
    )
    unet.save_pretrained(unet_folder)
    # Little noise keeps an untrained model's samples near the range of an image.
    inpainting.DDIMScheduler(num_train_timesteps=100).save_pretrained(scheduler_folder)


@pytest.fixture(scope="module")
def model(inpainting, tmp_path_factory):
    """A folder as a pipeline saves it."""
    folder = tmp_path_factory.mktemp("model")
    save_model(inpainting, folder / "unet", folder / "scheduler")
    return folder


@pytest.fixture
def run(inpainting, model, tmp_path, monkeypatch):
    """Runs the command in an empty folder. A repeated flag overrides the first."""
    monkeypatch.chdir(tmp_path)
    return lambda flags: inpainting.main(["--model", str(model), *flags.split()])


def test_the_fit_improves_in_less_memory_than_backpropagation(run, tmp_path, capsys):
    run("--iterations 4 --steps 5")
    printed = capsys.readouterr()
    before, after = map(float, re.search(r"from (\S+) to (\S+)", printed.out).groups())
    ours, _, backprop = map(float, re.findall(r"(\S+) MiB", printed.out))
    assert after < 0.95 * before
    assert 0 < ours < backprop / 2
    assert "4/4" in printed.err
    assert (tmp_path / "results" / "inpainting.png").read_bytes().startswith(b"\x89PNG")


def test_the_gradient_is_the_plain_loops_and_ignores_the_hole(inpainting, model):
    sampler = inpainting.load_sampler(model, steps=3)
    noise = torch.randn(sampler.shape, requires_grad=True)
    original = torch.rand(sampler.shape)
    known = inpainting.known_pixels(None, SIZE, SIZE)
    assert known.sum() == SIZE**2 * 3 / 4
    ours = inpainting.Task(original.where(known, torch.nan), known).loss(sampler(noise))
    plain = inpainting.Task(original, known).loss(inpainting.plain_loop(sampler, noise))
    torch.testing.assert_close(torch.autograd.grad(ours, noise), torch.autograd.grad(plain, noise))


def test_own_image_and_mask_with_a_grey_model_in_one_folder(inpainting, run, tmp_path, monkeypatch):
    save_model(inpainting, tmp_path / "grey", tmp_path / "grey", channels=1)
    Image.new("RGBA", (30, 20), "white").save("image.png")
    mask = Image.new("1", (16, 16))
    mask.paste(1, (0, 0, 16, 4))
    mask.save("mask.png")
    tasks = []
    monkeypatch.setattr(inpainting, "print_peak_memory", lambda _, task, __: tasks.append(task))
    run("--model grey --image image.png --mask mask.png --iterations 1 --steps 1")
    (task,) = tasks
    assert torch.equal(task.original, torch.ones(1, 1, SIZE, SIZE))
    assert torch.equal(task.known, (torch.arange(SIZE) >= 2)[:, None].expand(SIZE, SIZE))


def assert_refused(run, flags, message, capsys):
    with pytest.raises(SystemExit):
        run(flags)
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model absent", "--model must be a folder, and absent is not"),
        ("--model .", "cannot load a UNet .*config.json"),
        ("--steps 0", "--steps must be from 1 to 100, got 0"),
        ("--steps 101", "--steps must be from 1 to 100, got 101"),
        ("--image absent.png", "cannot read --image absent.png: .*No such file"),
        ("--mask notes.txt", "cannot read --mask notes.txt: cannot identify image"),
        ("--mask black.png", "black.png is all black"),
        ("--mask white.png", "white.png is all white"),
    ],
)
def test_bad_input_is_named(flags, message, run, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("no picture")
    for colour in ("black", "white"):
        Image.new("L", (SIZE, SIZE), colour).save(f"{colour}.png")
    assert_refused(run, flags, message, capsys)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": "UNet2DConditionModel"}, "UNet2DModel, got UNet2DConditionModel"),
        ({"num_class_embeds": 10}, "needs class labels"),
        ({"out_channels": 6}, "maps 3 channels to 6"),
        ({"sample_size": None}, "has no sample_size"),
    ],
)
def test_another_kind_of_model_is_named(change, message, model, run, tmp_path, capsys):
    config = shutil.copytree(model, tmp_path / "other") / "unet" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_refused(run, "--model other", message, capsys)
