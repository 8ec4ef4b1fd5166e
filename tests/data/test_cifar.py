"""CIFAR through torchvision, on small files in its format whose checksums stand in for the published ones."""

import hashlib
import pickle
from urllib.error import URLError

import numpy as np
import pytest
from kit.trainer import command, error_of, metrics_of, patterns, rows_of, succeed
from torchvision import datasets

from masking_fast.data.sources import read_dataset
from masking_fast.data.superclasses import SUPERCLASS_OF

CLASSES = {"cifar10": [f"class {number}" for number in range(10)], "cifar100": sorted(SUPERCLASS_OF)}
LABELS = list(range(100))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    def no_network(*arguments, **options):
        raise URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(datasets.cifar, "download_and_extract_archive", no_network)
    return tmp_path / "hub/datasets"


def write(name, root, monkeypatch):
    kind, count = getattr(datasets, name.upper()), len(CLASSES[name])
    folder = root / kind.base_folder
    folder.mkdir(parents=True)

    def store(file, content):
        (folder / file).write_bytes(stored := pickle.dumps(content))
        return [file, hashlib.md5(stored).hexdigest()]

    pixels = np.stack(patterns(LABELS, side=32))
    key = "labels" if name == "cifar10" else "fine_labels"
    batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(100, -1), key: [label % count for label in LABELS]}
    for files in ("train_list", "test_list"):
        monkeypatch.setattr(kind, files, [store(file, batch) for file, _ in getattr(kind, files)])
    checksum = store(kind.meta["filename"], {kind.meta["key"]: CLASSES[name]})[1]
    monkeypatch.setattr(kind, "meta", {**kind.meta, "md5": checksum})
    return folder, pixels


@pytest.mark.parametrize(("name", "size"), [("cifar10", 500), ("cifar100", 100)])
def test_by_name_or_by_folder(cache, monkeypatch, name, size):
    folder, pixels = write(name, cache, monkeypatch)
    for data in (name, str(cache), str(folder)):
        dataset = read_dataset(data)
        assert (dataset.classes, len(dataset.train), len(dataset.test)) == (CLASSES[name], size, 100)
        assert (dataset.train.names[17], dataset.train.labels[17]) == ("train/17", 17 % len(CLASSES[name]))
        np.testing.assert_array_equal(dataset.test.images, pixels)


def test_block_noise_stays_in_the_superclass_and_its_labels_can_be_handed_back(cache, monkeypatch, tmp_path):
    write("cifar100", cache, monkeypatch)
    succeed(
        "train",
        "cifar100",
        "--out",
        tmp_path / "run",
        "--noise",
        "block",
        "--model",
        "tiny-cnn",
        "--epochs",
        1,
    )
    rows = rows_of(tmp_path / "run/labels.csv")
    assert all(SUPERCLASS_OF[row["label"]] == SUPERCLASS_OF[row["original"]] for row in rows)
    assert metrics_of(tmp_path / "run")["labels_changed"] > 0.4
    relabelled = read_dataset("cifar100", str(tmp_path / "run/labels.csv"))
    assert [relabelled.classes[label] for label in relabelled.train.labels] == [row["label"] for row in rows]


def test_a_file_with_another_checksum_is_not_unpickled(cache, monkeypatch, tmp_path):
    folder, _ = write("cifar10", cache, monkeypatch)
    (folder / "data_batch_3").write_bytes(pickle.dumps({}))
    monkeypatch.setattr(pickle, "load", lambda *arguments, **options: pytest.fail("unpickled"))
    assert "is not the published cifar10" in error_of(command("train", folder, "--out", tmp_path / "run"))


def test_a_failed_download_says_where_a_copy_can_go(cache, tmp_path):
    line = error_of(command("train", "cifar10", "--out", tmp_path / "run"))
    assert line == f"error: cannot download cifar10 (no network): unpack a copy in {cache}"
