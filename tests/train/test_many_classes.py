"""`train` with many classes: saved features, a taxonomy file, and the fused head."""

import numpy as np
import pytest
import torch
from kit import heads
from kit.errors import raises_naming
from kit.trainer import (
    assert_same_run,
    command,
    error_of,
    in_memory,
    metrics_of,
    rows_of,
    stopped_after,
    succeed,
    weights_of,
    write_images,
)
from safetensors.torch import save_file
from torch import nn

from masking_fast import Mask
from masking_fast._base.errors import InputError
from masking_fast.data.sources import read_dataset
from masking_fast.data.structures import read_taxonomy
from masking_fast.train.last_layer import find_last_layer
from masking_fast.train.methods.masking import Masking
from masking_fast.train.settings import Settings
from masking_fast.train.task import set_task
from masking_fast.train.weights import load_classifier

CLASSES = ["Cat", "Lynx", "Wolf", "Carp, common"]
PATHS = """animal,mammal,feline,Cat
animal,mammal,feline,Lynx
animal,mammal,canine,Wolf
animal,fish,cyprinid,"Carp, common"
"""
PAIRS = [
    ("Cat", "feline"),
    ("Lynx", "feline"),
    ("Wolf", "canine"),
    ("Carp, common", "cyprinid"),
    ("feline", "mammal"),
    ("canine", "mammal"),
    ("cyprinid", "fish"),
    ("fish", ""),
]
TAXONOMIES = {
    "paths": PATHS.encode(),
    "ancestors mistyped": PATHS.replace("feline", "feline.", 1).replace("mammal", "ｍａｍｍａｌ", 1).encode(),
    "spreadsheet": (
        "My taxonomy;;;\r\n;;;\r\nkingdom;class;family;species\r\n"
        + PATHS.replace(",", ";").replace("; ", ", ").upper()
    ).encode("utf-8-sig"),
    "arrows": (
        "# v2\nanimal\nanimal > bird > Owl\n"
        + PATHS.replace('"', "").replace(",", " > ").replace(" >  ", ", ")
    ).encode(),
    "indexed": (
        ",a,b,c,d\n" + "".join(f"{n},{line}\n" for n, line in enumerate(PATHS.splitlines()))
    ).encode(),
    "with ids": "".join(f"10{n} - {line}\n" for n, line in enumerate(PATHS.splitlines())).encode(),
    "by id": b"id;name;parent\n1;Cat;5\n2;Lynx;5\n3;Wolf;6\n4;Carp, common;8\n"
    b"5;feline;7\n6;canine;7\n7;mammal;\n8;fish;\n",
    "pairs": ("class\tparent\n" + "".join(f"{child}\t{parent}\n" for child, parent in PAIRS)).encode(),
    "a note of two lines, and none": (
        "class;note;parent\n"
        + "".join(f'{child};"furry\nsmall";{parent or "none"}\n' for child, parent in PAIRS)
    )
    .replace("cyprinid", "NA", 1)
    .encode(),
    "swapped": (
        "Title\nParent,Name\n\n" + "".join(f'{parent},"{child}"\n' for child, parent in PAIRS)
    ).encode("utf-8-sig"),
}


def arrays(split, classes=20, scale=1.0):
    centres, rng = np.random.default_rng(0).normal(size=(classes, 16)), np.random.default_rng(len(split))
    labels = np.arange(600 if split == "train" else 100) % classes
    return (scale * (centres[labels] + 0.5 * rng.normal(size=(len(labels), 16)))).astype(np.float32), labels


def write_features(root, suffix=".npy", **options):
    root.mkdir(exist_ok=True)
    for split in ("train", "test"):
        features, labels = arrays(split, **options)
        if suffix == ".npy":
            np.save(root / f"{split}.npy", features)
            np.save(root / f"{split}_labels.npy", labels)
        else:
            save_file(
                {"features": torch.tensor(features), "labels": torch.tensor(labels).int()},
                root / f"{split}{suffix}",
            )
    return root


@pytest.mark.parametrize("scale", [0.01, 100.0])
def test_defaults_learn_from_features_of_any_size_in_either_format(tmp_path, scale):
    for suffix in (".npy", ".safetensors"):
        data = write_features(tmp_path / f"data{suffix}", suffix, scale=scale)
        succeed("train", data, "--out", tmp_path / suffix, "--noise", "block", "--epochs", 6)
    assert_same_run(tmp_path / ".npy", tmp_path / ".safetensors")
    head, _ = load_classifier(tmp_path / ".npy" / "model.safetensors")
    features, labels = map(torch.tensor, arrays("test", scale=scale))
    assert (head(features).argmax(1) == labels).float().mean() > 0.85


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_features_are_mapped_read_only_and_a_sample_of_them_copies_none(tmp_path, suffix):
    dataset = read_dataset(str(write_features(tmp_path, suffix)), train_limit=50)
    with open("/proc/self/maps") as maps:
        spans = [
            line.split()[0].split("-")
            for line in maps
            if " r--" in line and str(tmp_path / f"train{suffix}") in line
        ]
    features = dataset.train.images
    assert any(int(low, 16) <= features.table.stored.ctypes.data < int(high, 16) for low, high in spans)
    rows = [int(name.removeprefix("train/")) for name in dataset.train.names]
    np.testing.assert_array_equal(features[:], arrays("train")[0][rows])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_features_of_other_precisions(tmp_path, dtype):
    features, labels = map(torch.tensor, arrays("train"))
    save_file(
        {"Features": features.to(dtype), "labels": labels},
        write_features(tmp_path, ".safetensors") / "train.safetensors",
    )
    np.testing.assert_array_equal(read_dataset(str(tmp_path)).train.images[:], features.to(dtype).float())


@pytest.mark.parametrize("method", ["masking", "noisy"])
def test_the_fused_head_trains_as_the_unfused_one_and_resumes(tmp_path, monkeypatch, method):
    options = (
        write_features(tmp_path / "data"),
        "--noise",
        "block",
        "--method",
        method,
        "--epochs",
        2,
        "--precision",
        "fp32",
        "--optimizer",
        "sgd",
    )
    succeed("train", *options, "--out", tmp_path / "unfused")
    heads.shrink_chunks(monkeypatch, 7)
    succeed("train", *options, "--out", tmp_path / "fused")
    assert [metrics_of(tmp_path / run)["fused_head"] for run in ("unfused", "fused")] == [False, True]
    torch.testing.assert_close(
        weights_of(tmp_path / "fused"), weights_of(tmp_path / "unfused"), rtol=1e-2, atol=1e-2
    )
    with stopped_after(40):
        command("train", *options, "--out", tmp_path / "resumed")
    succeed(
        "train", "--config", tmp_path / "resumed" / "settings.toml", options[0], "--out", tmp_path / "resumed"
    )
    assert_same_run(tmp_path / "fused", tmp_path / "resumed")


def test_a_method_with_a_loss_of_its_own_is_not_fused_with_its_parent_s():
    class Halved(Masking):
        def forward(self, logits, labels):
            return super().forward(logits, labels) / 2

    task = set_task(in_memory(), Settings(mask="full"))
    assert Masking(task).fusable is not None
    assert Halved(task).fusable is None


def test_only_a_layer_whose_output_is_the_model_s_is_fused():
    plain = nn.Sequential(nn.Linear(3, 5), nn.Dropout(), nn.Linear(5, 9), nn.Flatten())
    example, layers = torch.ones(1, 3), list(plain)
    assert find_last_layer(nn.Sequential(nn.Linear(3, 9), nn.Tanh()), example) is None
    last = find_last_layer(plain, example)
    assert last.layer is plain[2]
    torch.testing.assert_close(last.layer(last.features(example)), plain(example))
    assert list(plain) == layers


def test_clothing1m_s_layout_with_20_000_classes_and_a_taxonomy(tmp_path, monkeypatch):
    heads.shrink_chunks(monkeypatch, 50)
    names, labels = [f"item {number}" for number in range(20_000)], [row * 61 % 20_000 for row in range(300)]
    paths = [f"images/{row % 10}/{row},a.jpg" for row in range(300)]
    write_images(tmp_path, paths, labels)
    pairs = [f"{path} {label}" for path, label in zip(paths, labels, strict=True)]
    files = {
        "category_names_eng.txt": names,
        "noisy_label_kv.txt": pairs,
        "clean_label_kv.txt": pairs[256:],
        "noisy_train_key_list.txt": paths[:256],
        "clean_test_key_list.txt": paths[256:],
        "tree.txt": [f"aisle {n // 50} > shelf {n // 5} > {name}" for n, name in enumerate(names)],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("\n".join(lines))
    run = tmp_path / "run"
    arguments = (
        "train",
        tmp_path,
        "--out",
        run,
        "--taxonomy",
        tmp_path / "tree.txt",
        "--epochs",
        1,
        "--batch-size",
        128,
    )
    succeed(*arguments)
    assert metrics_of(run)["fused_head"]
    assert len(rows_of(run / "transition.csv")) == 100_000
    (tmp_path / "tree.txt").write_text("\n".join(files["tree.txt"]).replace("shelf 1 ", "shelf 0 "))
    assert "another mask or taxonomy" in error_of(command(*arguments))
    assert "limit" in error_of(
        command("train", tmp_path, "--out", tmp_path / "dense", "--method", "masking-gan")
    )


@pytest.mark.parametrize("form", TAXONOMIES)
def test_a_taxonomy_as_people_save_it(tmp_path, form):
    (file := tmp_path / "taxonomy.csv").write_bytes(TAXONOMIES[form])
    assert read_taxonomy(file, CLASSES, 1) == Mask.from_groups([0, 0, 1, 2], CLASSES)
    assert read_taxonomy(file, CLASSES, 2) == Mask.from_groups([0, 0, 0, 1], CLASSES)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PATHS.replace("Wolf", "Fox"), ["lacks 1", "'Wolf'"]),
        (PATHS + "plant,Cat\n", ["line 5", "cat", "line 1"]),
        ("".join(f"{parent};{child}\n" for child, parent in PAIRS), ["class,parent"]),
        ("class;parent\n" + "".join(f"{name};a\n" for name in CLASSES) + "a;b\nb;a\n", ["cycle"]),
        (PATHS.replace("animal,mammal,canine", ",,canine"), ["line 3", "every ancestor"]),
        ("".join(f"sku{n};{name}\n" for n, name in enumerate(CLASSES)), ["share an ancestor"]),
        ("Cat\nLynx\n", ["lacks 2"]),
    ],
)
def test_a_taxonomy_that_cannot_serve(tmp_path, text, words):
    (file := tmp_path / "taxonomy.csv").write_text(text)
    with raises_naming(InputError, "taxonomy.csv", *words):
        read_taxonomy(file, CLASSES, 1)


def test_names_too_long_for_the_model_s_header_stay_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr("masking_fast.train.weights.LARGEST_CARD", 1000)
    names, model = [f"{number} " + "long" * 50 for number in range(20)], tmp_path / "run/model.safetensors"
    (write_features(tmp_path) / "classes.txt").write_text("\n".join(names))
    succeed("train", tmp_path, "--out", model.parent, "--mask", "block", "--epochs", 1)
    assert b"longlong" not in model.read_bytes()
    assert load_classifier(model)[1].classes == names
    with raises_naming(ValueError, "metrics.json"):
        load_classifier(model.rename(tmp_path / model.name))


@pytest.mark.parametrize("header", ["class,group", "class,parent"])
@pytest.mark.parametrize("blank", ["none", "NA", "-", ""])
def test_classes_with_no_group_are_no_siblings(tmp_path, header, blank):
    (file := tmp_path / "groups.csv").write_text(f"{header}\na,x\nb,x\nc,{blank}\nd,{blank}\n")
    assert read_taxonomy(file, list("abcd"), 1) == Mask.from_groups([0, 0, 1, 2], list("abcd"))


def test_numbered_groups_are_not_taken_for_numbered_classes(tmp_path):
    file, classes, rows = tmp_path / "groups.csv", list("0123"), "0,1\n1,0\n2,0\n3,1\n"
    file.write_text(f"class,group\n{rows}")
    assert read_taxonomy(file, classes, 1) == Mask.from_groups([1, 0, 0, 1], classes)
    with raises_naming(InputError, "depth of 2"):
        read_taxonomy(file, classes, 2)
    file.write_text(f"class,parent\n{rows}")
    with raises_naming(InputError, "line 2", "class,group"):
        read_taxonomy(file, classes, 1)


def with_row(array, value):
    array = array.astype(float)
    array[7] = value
    return array


BAD_FILES = [
    ("train.npy", with_row(arrays("train")[0], np.inf), ["train.npy", "not finite", "row 7"]),
    ("train.npy", np.array([{}], dtype=object), ["train.npy", "plain array"]),
    ("train.npy", np.zeros((600, 4, 4)), ["train.npy", "[600, 4, 4]"]),
    ("test.npy", np.zeros((100, 15)), ["test.npy", "15", "16"]),
    ("train_labels.npy", np.zeros(599), ["train_labels.npy", "600", "599"]),
    ("train_labels.npy", with_row(arrays("train")[1], -1), ["-1", "row 7"]),
    ("train_labels.npy", with_row(arrays("train")[1], 0.5), ["0.5", "row 7"]),
    ("train_labels.npy", with_row(arrays("train")[1], 10**12), ["1000000000000", "row 7", "classes.txt"]),
    ("test_labels.npy", None, ["test_labels.npy"]),
    ("test.npy", None, ["test.npy"]),
]


@pytest.mark.parametrize(
    ("name", "content", "words"), BAD_FILES, ids=[" ".join(case[2]) for case in BAD_FILES]
)
def test_bad_features_are_named_before_training(tmp_path, name, content, words):
    (write_features(tmp_path) / name).unlink()
    if content is not None:
        np.save(tmp_path / name, content)
    line = error_of(command("train", tmp_path, "--out", tmp_path / "run", "--mask", "block"))
    assert all(word in line for word in words), line
