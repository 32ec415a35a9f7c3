"""The CIFAR example's model and commands, on small generated images."""

import hashlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.models import resnet18

import aca
from examples.cifar import checkpoint, curves, data, evaluate, folder, train
from examples.cifar.cluster import Cluster
from examples.cifar.config import PRESETS
from examples.cifar.errors import RunError
from examples.cifar.solver import ADAPTIVE_METHODS, GRADIENTS, METHODS, Solver
from examples.cifar.trainer import Trainer

CPU = torch.device("cpu")
SMALL = "--preset cpu --widths 8 8 --stem-pool 4 --batch-size 16 --epochs 3 --device cpu"
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Sums, and so weights, are bit for bit the same only with the same number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Drawing takes longer than these epochs. The `finished` run, made before this, does plot."""
    monkeypatch.setattr(folder, "can_plot", lambda: False)


def write_images(path, seed=0):
    """Three classes, each a little brighter in one colour."""
    labels = np.arange(136) % 3
    noise = np.random.default_rng(seed).integers(200, size=(136, 32, 32, 3))
    x = (noise + 50 * np.eye(3)[labels][:, None, None]).astype(np.uint8)
    np.savez(path, x_train=x[:96], y_train=labels[:96], x_test=x[96:], y_test=labels[96:])
    return path


@pytest.fixture(scope="module")
def npz(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("data") / "images.npz")


def flags(npz, out, extra=""):
    return [*SMALL.split(), "--data", str(npz), "--out", str(out), *extra.split()]


@pytest.fixture(scope="module")
def finished(npz, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train.main(flags(npz, out))
    return out


@pytest.fixture
def copy_of_finished(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return torch.load(run / "checkpoint.pt", weights_only=True)["model"]


def contents(run):
    return {file.name: file.read_bytes() for file in run.iterdir()}


def assert_same_run(run, reference):
    torch.testing.assert_close(weights(run), weights(reference), rtol=0, atol=0)
    for key in ("epoch", "train_loss", "test_loss"):
        assert [line[key] for line in metrics(run)] == [line[key] for line in metrics(reference)]


# The model


def test_the_paper_preset_is_resnet18_with_four_ode_blocks():
    paper = PRESETS["paper"]
    ode, plain = (replace(paper, model=kind).build_model(10, CPU) for kind in ("ode", "resnet"))
    assert sum(isinstance(module, aca.ODEBlock) for module in ode.modules()) == 4
    torch.testing.assert_close(ode.state_dict(), plain.state_dict())

    reference = resnet18(num_classes=10)
    reference.conv1 = torch.nn.Conv2d(3, 64, 3, bias=False)  # the stem for small images
    sizes = [sorted(p.numel() for p in model.parameters()) for model in (ode, reference)]
    assert sizes[0] == sizes[1]


def test_learning_rates():
    paper = [PRESETS["paper"].learning_rate(epochs) for epochs in (0, 29.9, 30.1, 59.9, 60.1)]
    assert paper == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])
    triangle = replace(PRESETS["cpu"], lr=1.0, epochs=10)
    assert [*map(triangle.learning_rate, (0, 1, 2, 6, 10))] == pytest.approx([0, 0.5, 1, 0.5, 0])


def model_gradient(**settings):
    config = replace(PRESETS["cpu"], widths=(8,), stem_pool=8, zero_init=False, **settings)
    model = config.build_model(3, CPU)
    F.cross_entropy(model(torch.randn(6, 3, 32, 32)), torch.arange(6) % 3).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_aca_gives_backprops_gradient_and_the_adjoint_comes_near(norm):
    ours, exact, adjoint = (model_gradient(gradient=g, norm=norm) for g in GRADIENTS)
    assert (ours - exact).norm() < 1e-5 * exact.norm()
    assert 1e-4 * exact.norm() < (adjoint - exact).norm() < 0.3 * exact.norm()


def test_the_baseline_is_one_euler_step():
    torch.testing.assert_close(model_gradient(model="resnet"), model_gradient(method="euler", h=1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", METHODS)
def test_each_method_is_the_same_tableau_in_both_libraries(method):
    class Cubic(torch.nn.Module):
        def forward(self, t, z):
            return t - z**3

    def one_step(gradient):
        tolerance = 1e3 if method in ADAPTIVE_METHODS else 1e-9
        return Solver(method, tolerance, tolerance, 1.0, gradient).layer(Cubic())(torch.ones(1))

    if METHODS[method]:
        torch.testing.assert_close(one_step("aca"), one_step("adjoint"))
    else:
        assert one_step("aca").isfinite()
        with pytest.raises(RunError, match="lacks the tableau"):
            one_step("adjoint")


def test_peak_memory_tells_the_gradients_apart(npz):
    dataset = data.load(str(npz), Path())

    def peak(gradient, steps):
        solver = {"gradient": gradient, "method": "heun2", "h": 1 / steps}
        config = replace(PRESETS["cpu"], widths=(8,), stem_pool=4, batch_size=96, **solver)
        return Trainer(config, dataset, Cluster(CPU)).run_epoch()["peak_memory_bytes"]

    state = 96 * 8 * 8 * 8 * 4
    states_a_step = {g: (peak(g, 16) - peak(g, 8)) / 8 / state for g in GRADIENTS}
    assert states_a_step["adjoint"] < 0.1
    assert states_a_step["aca"] < 1.1
    assert states_a_step["backprop"] > 6


# Training


def test_a_run_learns_and_reports(finished):
    lines = metrics(finished)
    assert [line["epoch"] for line in lines] == [1, 2, 3]
    assert lines[-1]["train_loss"] < lines[0]["train_loss"] / 2
    assert 0.9 <= lines[-1]["test_accuracy"] <= 1
    for key in ("nfe_forward", "nfe_backward", "train_seconds", "peak_memory_bytes"):
        assert all(line[key] > 0 for line in lines)
    assert (finished / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "extra", ["--seed 1", "--amp", "--amp --gradient adjoint", "--norm group", "--model resnet"]
)
@pytest.mark.mostly_slow(3)
def test_a_flag_changes_the_run_which_still_learns(npz, finished, tmp_path, extra):
    train.main(flags(npz, tmp_path, extra))
    first, _, last = (line["train_loss"] for line in metrics(tmp_path))
    assert first != metrics(finished)[0]["train_loss"]
    assert last < 0.75 * first


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--epochs 0", "--epochs must be finite and positive, got 0"),
        ("--lr nan", "--lr must be finite"),
        ("--widths 8 -8", "--widths must be finite and positive, got -8"),
        ("--seed -1", "--seed must be finite and zero or positive"),
        ("--stem-pool 33", "larger than the 32×32 images"),
        ("--batch-size 97", "more than the 96 training images"),
        ("--method rk5", "unknown --method rk5"),
        ("--preset paper --method euler", "give their size with --h"),
        ("--method euler --rtol 0.1", "--rtol has no effect with --method euler"),
        ("--model resnet --gradient aca", "--gradient has no effect with --model resnet"),
        ("--memory-budget lots", "memory_budget must be"),
        ("--memory-budget 1GB --gradient adjoint", "--memory-budget needs"),
        ("--milestones 1", "--milestones has no effect with --schedule triangle"),
    ],
)
def test_bad_flags_are_named_and_leave_the_folder_free(npz, tmp_path, extra, message):
    with pytest.raises(SystemExit, match=message):
        train.main(flags(npz, tmp_path, extra))
    assert folder.RunFolder(tmp_path).open(resume=False) is None


def test_a_memory_budget_saves_evaluations_and_changes_no_result(npz, finished, tmp_path):
    train.main(flags(npz, tmp_path, "--memory-budget 1GB"))
    kept, recomputed = metrics(tmp_path)[0], metrics(finished)[0]
    assert kept["train_loss"] == pytest.approx(recomputed["train_loss"], 1e-4)
    assert kept["nfe_backward"] < recomputed["nfe_backward"]


def test_a_missing_device_is_named(npz, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="--device cuda is not available"):
        train.main(flags(npz, tmp_path, "--device cuda"))


def test_divergence_stops_before_it_spoils_the_checkpoint(npz, tmp_path):
    with pytest.raises(SystemExit, match="not finite in epoch 1"):
        train.main(flags(npz, tmp_path, "--model resnet --lr 1e20"))
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_curves_of_several_runs(finished, copy_of_finished, tmp_path):
    curves.main([str(finished), str(copy_of_finished), "--out", str(tmp_path / "both.png")])
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


def test_narrow_model_and_a_folder_whose_name_looks_like_a_formula(npz, tmp_path):
    out = tmp_path / "_a$_$b"
    train.main(flags(npz, out, "--widths 4 8 --epochs 1"))
    curves.main([str(out), "--out", str(tmp_path / "curves.png")])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


# Never losing a run


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("", "already holds a run; add --resume"),
        ("--resume --lr 0.5", r"--lr was 0\.\d+ and is now 0\.5"),
        ("--resume --epochs 4", "--epochs was 3 and is now 4"),
    ],
)
def test_an_existing_run_is_left_alone(npz, finished, copy_of_finished, extra, message):
    with pytest.raises(SystemExit, match=message):
        train.main(flags(npz, copy_of_finished, extra))
    assert contents(copy_of_finished) == contents(finished)


def test_resume_takes_moved_data_but_not_other_data(npz, copy_of_finished, tmp_path):
    train.main(flags(shutil.copy(npz, tmp_path / "moved.npz"), copy_of_finished, "--resume"))
    with pytest.raises(SystemExit, match="the data differ"):
        train.main(flags(write_images(tmp_path / "other.npz", 1), copy_of_finished, "--resume"))


def test_metrics_without_a_checkpoint_are_left_alone(npz, copy_of_finished):
    (copy_of_finished / "checkpoint.pt").unlink()
    with pytest.raises(SystemExit, match="no checkpoint to resume"):
        train.main(flags(npz, copy_of_finished, "--resume"))
    assert len(metrics(copy_of_finished)) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="no flock")
def test_two_jobs_cannot_share_a_folder(npz, tmp_path):
    with folder.RunFolder(tmp_path).locked(), pytest.raises(SystemExit, match="another job"):
        train.main(flags(npz, tmp_path))


def test_a_full_disk_leaves_the_old_checkpoint(npz, finished, copy_of_finished, monkeypatch):
    def write_half(state, file):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", write_half)
    with pytest.raises(SystemExit, match="left as it was: No space"):
        train.main(flags(npz, copy_of_finished, "--resume"))
    assert contents(copy_of_finished) == contents(finished)


@pytest.mark.parametrize("writes", range(8))
@pytest.mark.mostly_slow(4)
def test_resume_after_a_stop_before_any_write(npz, finished, tmp_path, monkeypatch, writes):
    """Three epochs make eight writes: checkpoint and metrics, at the start and after each."""
    calls = itertools.count()

    def stop_in_time(descriptor):
        if next(calls) == writes:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", stop_in_time)
    with pytest.raises(KeyboardInterrupt):
        train.main(flags(npz, tmp_path))
    train.main(flags(npz, tmp_path, "--resume"))
    assert_same_run(tmp_path, finished)


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
@pytest.mark.spawns
def test_resume_after_a_kill(npz, tmp_path):
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    command = [sys.executable, train.__file__, *flags(npz, killed, "--schedule steps --epochs 999")]
    with subprocess.Popen(command, cwd=tmp_path, env=ONE_THREAD) as process:
        try:
            deadline = time.monotonic() + 120
            while not ((killed / "curves.png").exists() or time.monotonic() > deadline):
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    done = len(checkpoint.load(killed / "checkpoint.pt").history)
    assert done >= 1

    train.main(["--resume", "--out", str(killed), "--epochs", str(done + 2), "--device", "cpu"])
    train.main(flags(npz, unbroken, f"--schedule steps --epochs {done + 2}"))
    assert_same_run(killed, unbroken)


# The checkpoint's format


def format_1_weights():
    """A one-stage model, under the names and in the parameter order of format 1."""
    torch.manual_seed(0)
    state = {}
    branches = itertools.product(("stages.0.branch", "stages.0.flow.func.branch"), (1, 2))
    layers = [(f"{branch}.conv{n}", f"{branch}.norm{n}", 4) for branch, n in branches]
    for conv, norm, inputs in [("stem.0", "stem.2", 3), *layers]:
        state[f"{conv}.weight"] = 0.2 * torch.randn(4, inputs, 3, 3)
        for name in ("weight", "bias", "running_mean", "running_var"):
            state[f"{norm}.{name}"] = 0.5 + torch.rand(4)
        state[f"{norm}.num_batches_tracked"] = torch.tensor(0)
    return state | {"head.weight": torch.randn(3, 4), "head.bias": torch.randn(3)}


def format_1_logits(state, pixels):
    """What those weights mean, written without the example's code."""

    def conv(name, x):
        return F.conv2d(x, state[f"{name}.weight"], padding=1)

    def norm(name, x):
        keys = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(state[f"{name}.{key}"] for key in keys))

    def branch(name, x):
        hidden = norm(f"{name}.norm1", conv(f"{name}.conv1", x)).relu()
        return norm(f"{name}.norm2", conv(f"{name}.conv2", hidden))

    x = (pixels.permute(0, 3, 1, 2).float() - 120) / 64
    x = norm("stem.2", F.max_pool2d(conv("stem.0", x), 4)).relu()
    x = (x + branch("stages.0.branch", x)).relu()
    for _ in range(2):
        x = x + 0.5 * branch("stages.0.flow.func.branch", x)
    return F.linear(x.relu().mean((2, 3)), state["head.weight"], state["head.bias"])


def format_1_checkpoint(npz):
    """Users hold files like this. Never edit it to follow the code: add a format 2."""
    config = {"model": "ode", "widths": (4,), "stem_pool": 4, "norm": "batch", "zero_init": False}
    config |= {"gradient": "aca", "method": "euler", "rtol": 0.01, "atol": 0.01, "h": 0.5}
    config |= {"epochs": 2, "batch_size": 16, "lr": 0.01, "schedule": "steps", "milestones": (30,)}
    config |= {"momentum": 0.9, "weight_decay": 5e-4, "crop_padding": 4, "amp": False, "seed": 0}
    epoch = {"epoch": 1, "train_loss": 1.0, "train_accuracy": 0.5, "lr": 0.01, "test_loss": 1.0}
    epoch |= {"test_accuracy": 0.5, "nfe_forward": 2.0, "nfe_backward": 2.0}
    epoch |= {"peak_memory_bytes": 1, "train_seconds": 1.0, "test_seconds": 1.0}
    state = format_1_weights()
    parameters = [tensor for name, tensor in state.items() if name.endswith(("weight", "bias"))]
    group = {"lr": 0.01, "momentum": 0.9, "dampening": 0, "weight_decay": 5e-4}
    with np.load(npz) as arrays:
        raw = b"".join(arrays[key].tobytes() for key in ("x_train", "y_train", "x_test", "y_test"))
    return {
        "format_version": 1,
        "config": config,
        "data_source": str(npz),
        "data_fingerprint": hashlib.sha256(raw).hexdigest(),
        "classes": 3,
        "model": state,
        "optimizer": {
            "state": {n: {"momentum_buffer": 0.01 * p} for n, p in enumerate(parameters)},
            "param_groups": [group | {"params": list(range(len(parameters)))}],
        },
        "history": [epoch],
    }


def scores(capsys, run, extra=""):
    capsys.readouterr()
    evaluate.main([str(run), "--json", "--device", "cpu", *extra.split()])
    return {row["solver"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}


def test_format_1_still_scores_and_resumes(npz, tmp_path, capsys):
    old = format_1_checkpoint(npz)
    torch.save(old, tmp_path / "checkpoint.pt")
    held_out = data.load(str(npz), tmp_path).test
    expected = F.cross_entropy(format_1_logits(old["model"], held_out.images), held_out.labels)
    assert scores(capsys, tmp_path)["as trained"]["loss"] == pytest.approx(
        expected.item(), rel=1e-4
    )

    train.main(["--resume", "--out", str(tmp_path), "--device", "cpu"])
    first, second = metrics(tmp_path)
    assert first == old["history"][0]
    assert second.keys() >= first.keys()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format_version": 2}, "has format 2 and this code reads format 1"),
        ({"format_version": 1}, "missing or unknown entry: 'config'"),
        ({"weight": torch.ones(1)}, "no format_version"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(SystemExit, match=message):
        evaluate.main([str(tmp_path)])


def test_a_damaged_checkpoint_is_named_and_kept(npz, copy_of_finished):
    os.truncate(copy_of_finished / "checkpoint.pt", 1000)
    before = contents(copy_of_finished)
    with pytest.raises(SystemExit, match="is damaged"):
        train.main(flags(npz, copy_of_finished, "--resume"))
    assert contents(copy_of_finished) == before


# evaluate.py


def test_evaluate_repeats_the_runs_score_and_sweeps_solvers(finished, capsys):
    rows = scores(capsys, finished, "--method euler RK4 dopri5 --h 1 0.25 --tol 1e-1 1e-7")
    assert len(rows) == 7
    assert rows["as trained"]["loss"] == metrics(finished)[-1]["test_loss"]
    blocks = 2
    assert rows["euler, h = 1"]["evaluations"] == blocks
    assert rows["rk4, h = 0.25"]["evaluations"] == 16 * blocks
    loose, tight = rows["dopri5, rtol = 0.1"], rows["dopri5, rtol = 1e-07"]
    assert loose["evaluations"] < tight["evaluations"]
    assert rows["rk4, h = 0.25"]["loss"] == pytest.approx(tight["loss"], rel=1e-3)
    assert rows["euler, h = 1"]["loss"] != tight["loss"]


def test_evaluate_prints_a_table(finished, capsys):
    evaluate.main([str(finished / "checkpoint.pt"), "--device", "cpu"])
    assert f"{100 * metrics(finished)[-1]['test_accuracy']:.1f} ±" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--method euler", "give their size with --h"),
        ("--h 0.5", "--h is for fixed-step methods"),
        ("--method euler --h 1 --tol 0.1", "--tol is for adaptive methods"),
        ("--method euler --h 0", "--h must be finite and positive"),
        ("--tol -1", "--tol must be finite and positive"),
    ],
)
def test_evaluate_names_bad_flags(finished, extra, message):
    with pytest.raises(SystemExit, match=message):
        evaluate.main([str(finished), *extra.split()])


# torchrun


def torchrun(arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    command = [sys.executable, "-m", "torch.distributed.run", *launch, train.__file__, *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen(command, env=ONE_THREAD | loopback) as process:
        try:
            assert process.wait(timeout=180) == 0
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its workers


@pytest.mark.parametrize(
    ("norm", "gradient"), [("group", "aca"), *(("batch", x) for x in GRADIENTS)]
)
@pytest.mark.spawns
def test_two_processes(npz, tmp_path, capsys, norm, gradient):
    if norm == "group":
        assert_two_processes_train_as_one_does(npz, tmp_path)
    else:
        assert_two_processes_resume_with_batchnorm(npz, tmp_path, capsys, gradient)


def assert_two_processes_train_as_one_does(npz, tmp_path):
    """Group norm, since BatchNorm sees only its own share. The 3 scoring batches split unevenly."""
    extra = "--norm group --no-zero-init --epochs 1 --lr 0.02"
    one, two = tmp_path / "one", tmp_path / "two"
    train.main(flags(npz, one, extra))
    torchrun(flags(npz, two, extra))
    torch.testing.assert_close(weights(two), weights(one), rtol=1e-4, atol=1e-5)
    for key in ("train_loss", "test_loss", "test_accuracy", "nfe_forward"):
        assert metrics(two)[0][key] == pytest.approx(metrics(one)[0][key], rel=1e-4)


def assert_two_processes_resume_with_batchnorm(npz, tmp_path, capsys, gradient):
    extra = f"--schedule steps --gradient {gradient}"
    resumed, unbroken = tmp_path / "resumed", tmp_path / "unbroken"
    torchrun(flags(npz, unbroken, extra))
    torchrun(flags(npz, resumed, f"{extra} --epochs 1"))
    torchrun(flags(npz, resumed, f"{extra} --resume"))
    assert_same_run(resumed, unbroken)
    alone = scores(capsys, resumed)["as trained"]["loss"]
    assert alone == pytest.approx(metrics(resumed)[-1]["test_loss"], rel=1e-5)
