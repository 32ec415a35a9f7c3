"""The CIFAR example's data: files, torchvision's layout, batches."""

import hashlib
import pickle
import sys
from urllib.error import URLError

import numpy as np
import pytest
import torch
from torchvision.datasets import cifar

from examples.cifar import data, subset, train
from examples.cifar.batches import crop_and_flip, scoring_batches, training_batches
from examples.cifar.checkpoint import load
from examples.cifar.cluster import Cluster
from examples.cifar.config import Config
from examples.cifar.errors import RunError

CPU = torch.device("cpu")


def images(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)


def write_npz(path, **changes):
    arrays = {"x_train": images(6), "y_train": np.arange(6) % 3}
    arrays |= {"x_test": images(2), "y_test": np.arange(2)} | changes
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return str(path)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def fail(*args, **kwargs):
        raise URLError("the network is down")

    monkeypatch.setattr(cifar, "download_and_extract_archive", fail)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test; it holds x_train, y_train, x_test"),
        ({"x_train": images(6).transpose(0, 3, 1, 2)}, r"x_train .* got \(6, 3, 32, 32\)"),
        ({"x_test": images(0), "y_test": np.arange(0)}, "x_test .* N > 0"),
        ({"x_test": np.uint8(1)}, r"x_test .* got \(\)"),
        ({"x_train": images(6) / 255}, "x_train must be uint8 .* float64"),
        ({"y_train": np.arange(5)}, r"y_train must have shape \(6,\)"),
        ({"y_train": np.eye(6, dtype=int)}, r"y_train must have shape \(6,\)"),
        ({"y_train": np.arange(6.0)}, "y_train must hold integer labels"),
        ({"y_train": np.arange(6) - 1}, "y_train .* got -1 to 4"),
        ({"y_train": np.arange(6) * 10**9}, "y_train .* got 0 to 5000000000"),
        ({"y_test": np.array([0, 3])}, "y_test has label 3, but .* end at 2"),
    ],
)
def test_bad_arrays_are_named(tmp_path, changes, message):
    with pytest.raises(RunError, match=message):
        data.load(write_npz(tmp_path / "d.npz", **changes), tmp_path)


def test_labels_may_be_a_column(tmp_path):
    path = write_npz(tmp_path / "d.npz", y_train=np.arange(6)[:, None] % 3)
    assert data.load(path, tmp_path).train.labels.tolist() == [0, 1, 2] * 2


def test_missing_cut_and_damaged_files(tmp_path):
    path = tmp_path / "d.npz"
    with pytest.raises(RunError, match="no such data file"):
        data.load(str(path), tmp_path)
    write_npz(path)
    whole = path.read_bytes()
    path.write_bytes(whole[:5000])
    with pytest.raises(RunError, match=r"not a readable \.npz"):
        data.load(str(path), tmp_path)
    path.write_bytes(whole[:5000] + bytes(10) + whole[5010:])
    with pytest.raises(RunError, match=r"damaged.*CRC"):
        data.load(str(path), tmp_path)


class Tripwire:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_users_file_is_never_unpickled(tmp_path):
    wire = Tripwire(tmp_path / "unpickled")
    with pytest.raises(RunError, match="pickled objects"):
        data.load(write_npz(tmp_path / "d.npz", y_train=np.array([wire])), tmp_path)
    torch.save({"format_version": 1, "config": wire}, tmp_path / "c.pt")
    with pytest.raises(RunError, match="more than tensors"):
        load(tmp_path / "c.pt")
    assert not wire.path.exists()


def test_a_failed_download_names_its_cause(tmp_path):
    with pytest.raises(SystemExit, match=r"could not download cifar10.*network is down.*--data"):
        train.main(["--data-root", str(tmp_path), "--out", str(tmp_path / "run")])


def test_missing_torchvision_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(RunError, match="pip install torchvision"):
        data.load("cifar10", tmp_path)


def write_cifar_layout(root, reader, classes, monkeypatch):
    """Small files under CIFAR's names, with the checksums that torchvision expects patched."""
    folder = root / reader.base_folder
    folder.mkdir()

    def write(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return hashlib.md5((folder / name).read_bytes()).hexdigest()

    labels = {"labels" if classes == 10 else "fine_labels": [0, 1, 2, classes - 1]}
    for seed, listing in enumerate(("train_list", "test_list")):
        batch = {"data": images(4, seed).transpose(0, 3, 1, 2).reshape(4, -1)} | labels
        files = [[name, write(name, batch)] for name, _ in getattr(reader, listing)]
        monkeypatch.setattr(reader, listing, files)
    names = {reader.meta["key"]: list(map(str, range(classes)))}
    monkeypatch.setitem(reader.meta, "md5", write(reader.meta["filename"], names))


@pytest.mark.parametrize(("reader", "classes"), [(cifar.CIFAR10, 10), (cifar.CIFAR100, 100)])
@pytest.mark.mostly_slow(2)
def test_training_from_torchvisions_files(tmp_path, monkeypatch, reader, classes):
    write_cifar_layout(tmp_path, reader, classes, monkeypatch)
    dataset = data.load(f"cifar{classes}", tmp_path)
    assert np.array_equal(dataset.train.images[:4], images(4, seed=0))
    assert np.array_equal(dataset.test.images, images(4, seed=1))

    flags = f"--dataset cifar{classes} --preset cpu --widths 4 --epochs 1 --batch-size 4".split()
    train.main([*flags, "--data-root", str(tmp_path), "--out", str(tmp_path / "run")])
    saved = load(tmp_path / "run" / "checkpoint.pt")
    assert len(saved.model["head.bias"]) == classes
    assert len(saved.history) == 1


def test_the_subset_is_both_ends_of_the_training_images(tmp_path, monkeypatch):
    numbers = np.arange(50_000)
    official = {"x_train": numbers, "y_train": -numbers}
    monkeypatch.setattr(subset, "read_torchvision", lambda name, root: official)
    subset.main([str(tmp_path / "s.npz")])
    written = data.read_npz(tmp_path / "s.npz")
    assert written["x_train"].tolist() == (-written["y_train"]).tolist() == list(range(10_000))
    assert written["x_test"].tolist() == (-written["y_test"]).tolist() == [*range(45_000, 50_000)]
    with pytest.raises(SystemExit, match="exists"):
        subset.main([str(tmp_path / "s.npz")])


def test_crop_and_flip():
    x = torch.from_numpy(images(3))
    corners, flips = torch.tensor([[4, 4], [4, 4], [0, 6]]), torch.tensor([False, True, False])
    same, mirrored, shifted = crop_and_flip(x, 4, corners, flips)
    assert torch.equal(same, x[0])
    assert torch.equal(mirrored, x[1].flip(1))
    assert torch.equal(shifted[4:, :-2], x[2, :-4, 2:])
    assert not shifted[:4].any()


def test_each_epoch_and_seed_has_its_own_order():
    split = data.Split(torch.from_numpy(images(12)), torch.arange(12))

    def order(seed, epoch):
        batches = training_batches(split, Config(batch_size=4, seed=seed), epoch, Cluster(CPU))
        return tuple(torch.cat([labels for _, labels in batches]).tolist())

    assert sorted(order(0, 1)) == list(range(12))
    assert len({order(0, 1), order(0, 1), order(0, 2), order(1, 1)}) == 3


def test_processes_score_each_image_once():
    split = data.Split(torch.from_numpy(images(11)), torch.arange(11))
    shares = [scoring_batches(split, 4, Cluster(CPU, rank, 2)) for rank in range(2)]
    assert sorted(int(n) for share in shares for _, labels in share for n in labels) == [*range(11)]
