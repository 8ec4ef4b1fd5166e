"""Reading the class-folder layout. It opens no image, so most files here are empty."""

import os
import re
import sys

import numpy as np
import pytest
from kit.trainer import metrics_of, succeed, write_class_folders

from masking_fast._base.errors import InputError
from masking_fast.data.discovery import read_folder
from masking_fast.data.sources import read_dataset

PLAIN = ["train/cat/1.jpg", "train/dog/1.jpg", "test/cat/1.jpg", "test/dog/1.jpg"]


def lay_out(root, paths):
    """Makes each file, or each folder where the path ends in a slash."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).mkdir() if path.endswith("/") else (root / path).touch()
    return root


def test_clutter_is_left_out(tmp_path):
    clutter = [
        *(".DS_Store", "__MACOSX/train/cat/._1.jpg", "train/__MACOSX/1.jpg", "train/cat/._1.jpg"),
        *("train/.ipynb_checkpoints/1.jpg", "train/cat/Thumbs.db", "train/dog/notes.txt", "train/loose.jpg"),
    ]
    dataset = read_folder(lay_out(tmp_path, [*PLAIN, "train/dog/2.PNG", "train/dog/a/3.JPEG", *clutter]))
    assert dataset.classes == ["cat", "dog"]
    assert dataset.train.names == [
        "train/cat/1.jpg",
        "train/dog/1.jpg",
        "train/dog/2.PNG",
        "train/dog/a/3.JPEG",
    ]
    assert dataset.train.images == [str(tmp_path / name) for name in dataset.train.names]
    assert dataset.train.labels.tolist() == [0, 1, 1, 1]
    assert dataset.test.labels.tolist() == [0, 1]
    assert "skipped 2 file(s)" in dataset.notes[0]


@pytest.mark.parametrize(
    ("train", "test"), [("Train", "TEST"), ("training", "val"), ("zip/train", "zip/Valid")]
)
def test_other_split_names(tmp_path, train, test):
    paths = [path.replace("train", train).replace("test", test) for path in PLAIN]
    dataset = read_folder(lay_out(tmp_path, paths))
    assert [*dataset.train.names, *dataset.test.names] == paths
    assert any("serves as the test split" in note for note in dataset.notes) == (test != "TEST")


def test_test_is_preferred_to_val(tmp_path):
    dataset = read_folder(lay_out(tmp_path, [*PLAIN, "val/cat/1.jpg", "val/dog/1.jpg"]))
    assert dataset.test.names == PLAIN[2:]
    assert dataset.validation.names == ["val/cat/1.jpg", "val/dog/1.jpg"]


def test_clean_valid_is_used_and_another_folder_of_images_is_named(tmp_path):
    more = ["clean_valid/cat/1.jpg", "clean_valid/dog/1.jpg", "extra/cat/1.jpg", "docs/a.txt"]
    dataset = read_folder(lay_out(tmp_path, [*PLAIN, *more]))
    assert dataset.validation.names == more[:2]
    assert dataset.notes == [f"the images in {tmp_path / 'extra'} are in no split, and are not used"]


def test_a_copy_of_a_test_image_is_left_out_and_counted(tmp_path):
    data = write_class_folders(tmp_path, train=6, test=3)
    (data / "train/c1/copy.png").write_bytes((data / "test/c0/0.png").read_bytes())
    dataset = read_dataset(str(data))
    assert len(dataset.train) == 6
    assert re.fullmatch("left out 1 copy.* such as train/c1/copy.png", dataset.notes[0])


def test_a_relative_root(tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, PLAIN))
    dataset = read_folder(tmp_path.relative_to(tmp_path))
    assert dataset.train.names == PLAIN[:2]


def test_numbered_classes_keep_their_neighbours(tmp_path):
    paths = [f"{split}/{name}/1.png" for split in ("train", "test") for name in (1, 2, 10)]
    assert read_folder(lay_out(tmp_path, paths)).classes == ["1", "2", "10"]


def test_accents_match_however_they_are_stored(tmp_path):
    paths = [*PLAIN, "train/caf\u00e9/1.jpg", "test/cafe\u0301/1.jpg"]
    assert read_folder(lay_out(tmp_path, paths)).classes == ["café", "cat", "dog"]


def test_links_are_followed_once(tmp_path):
    lay_out(tmp_path, [*PLAIN, "elsewhere/2.jpg"])
    (tmp_path / "train/cat/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "train/dog/cycle").symlink_to(tmp_path / "train/dog")
    assert read_folder(tmp_path).train.names == [PLAIN[0], "train/cat/more/2.jpg", PLAIN[1]]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "does not exist"),
        (PLAIN[2:], "has no train split"),
        (["1.jpg", "2.jpg"], "has no train split"),
        (["seg_train/cat/1.jpg", "seg_test/cat/1.jpg"], "has no train split"),
        (["cat/1.jpg", "dog/1.jpg"], "too few samples"),
        (["cat/1.jpg", "dog/1.jpg", "test/1.jpg"], "may be a class or a split"),
        (PLAIN[::2], "at least 2 classes, and has 1"),
        ([*PLAIN, "train/eel/1.jpg"], "train has 'eel'"),
        ([*PLAIN, "test/eel/1.jpg"], "test has 'eel'"),
        ([*PLAIN, "train/eel/", "test/eel/1.jpg"], "the class 'eel' is empty"),
        ([*PLAIN, "train/eel/1.jpg", "test/eel/.keep"], "the class 'eel' is empty"),
    ],
)
def test_a_bad_layout_is_named(tmp_path, paths, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_folder(lay_out(tmp_path / "data", paths))


def test_features_in_an_unpacked_archive_beside_their_images(tmp_path):
    top = write_class_folders(tmp_path / "archive", train=3, test=3)
    for split in ("train", "val"):
        np.save(top / split, np.ones((2, 4)))
        np.save(top / f"{split}_labels", [0, 1])
    dataset = read_folder(tmp_path)
    assert dataset.test.names == ["val/0", "val/1"]
    assert dataset.notes == [
        f"the train split is what {top / 'train.npy'} holds, whatever is in {top / 'train'}",
        f"{top / 'val.npy'} serves as the test split",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have only Unicode names")
def test_names_that_are_not_utf_8_or_end_in_a_space_do_not_stop_a_run(tmp_path):
    data, odd = write_class_folders(tmp_path / "data", train=12), os.fsdecode(b"caf\xe9")
    for split in ("train", "test"):
        (data / split / "c0").rename(data / split / odd)
        (data / split / "c1").rename(data / split / "c1 ")
    (data / "train" / odd / "notes.txt").touch()
    printed = succeed("train", data, "--out", tmp_path / "run", "--epochs", 1, "--model", "tiny-cnn")
    assert "caf\\udce9/notes.txt" in printed
    assert metrics_of(tmp_path / "run")["classes"] == ["c1 ", "c2", odd]
    again = read_dataset(str(data), str(tmp_path / "run/labels.csv")).train
    assert (len(again), again.labels.tolist()) == (12, again.original.tolist())
