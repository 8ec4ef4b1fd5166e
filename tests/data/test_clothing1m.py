"""A miniature of Clothing1M in its exact layout, and the copies that people hold."""

import re
import shutil

import pytest
import torch
from kit.trainer import command, error_of, metrics_of, rows_of, succeed, weights_of, write_images

from masking_fast._base.errors import InputError
from masking_fast.data.clothing1m import CATEGORIES
from masking_fast.data.sources import read_dataset
from masking_fast.data.structures import named_mask
from masking_fast.train.models import ModelCard

PATHS = [f"images/{n % 10}/{n % 7:02}/{n}918,{n * 31}.jpg" for n in range(98)]
ROWS = {
    "noisy_train": range(42),
    "clean_train": range(42, 70),
    "clean_val": range(70, 84),
    "clean_test": range(84, 98),
}
TRUE = [n % 14 for n in range(98)]
NOISY = [(n + (n % 3 == 0)) % 14 for n in range(98)]


def labels_of(split):
    return [(NOISY if split == "noisy_train" else TRUE)[n] for n in ROWS[split]]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("clothing1m")
    write_images(root, PATHS, TRUE, side=24)
    # The noisy labels cover held-out images too, and no file ends in a newline.
    for name, labels, rows in (("noisy", NOISY, range(97, -1, -1)), ("clean", TRUE, range(42, 98))):
        (root / f"{name}_label_kv.txt").write_text("\n".join(f"{PATHS[n]} {labels[n]}" for n in rows))
    for split, rows in ROWS.items():
        (root / f"{split}_key_list.txt").write_text("\n".join(PATHS[n] for n in rows))
    (root / "category_names_eng.txt").write_text("\n".join(CATEGORIES))
    return root


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "data")


def as_released(root):
    pass


def in_annotations(root):
    (root / "annotations").mkdir()
    for file in root.glob("*.txt"):
        file.rename(root / "annotations" / file.name)


def lists_without_prefix(root):
    for file in root.glob("*.txt"):
        file.write_text(file.read_text().replace("images/", ""))


def images_without_prefix(root):
    for folder in (root / "images").iterdir():
        folder.rename(root / folder.name)


def wrapped(root):
    root.rename(root.with_name("inner"))
    root.mkdir()
    root.with_name("inner").rename(root / "clothing1M")


def merged(root):
    for file in root.glob("*.txt"):
        file.unlink()
    for split, rows in ROWS.items():
        lines = (f"{PATHS[n]} {label}\n" for n, label in zip(rows, labels_of(split), strict=True))
        (root / f"{split}.txt").write_text("".join(lines))


def class_folders(spell):
    def convert(root):
        for file in root.glob("*.txt"):
            file.unlink()
        for split, rows in ROWS.items():
            for n, label in zip(rows, labels_of(split), strict=True):
                folder = root / (split if "train" in split else split.removeprefix("clean_")) / spell(label)
                folder.mkdir(parents=True, exist_ok=True)
                (root / PATHS[n]).rename(folder / PATHS[n].rpartition("/")[2])

    return convert


COPIES = {
    "as released": [as_released],
    "annotations": [in_annotations],
    "lists without prefix": [lists_without_prefix, in_annotations],
    "images without prefix": [images_without_prefix],
    "neither has it": [lists_without_prefix, images_without_prefix],
    "wrapped": [in_annotations, wrapped],
    "merged": [merged],
    "merged without prefix": [merged, lists_without_prefix, in_annotations],
    "numbered folders": [class_folders(str)],
    "coded folders": [class_folders("q{:04}".format)],
    "named folders": [class_folders(CATEGORIES.__getitem__)],
}


@pytest.mark.parametrize("copy", COPIES)
def test_every_copy_holds_the_same_splits(root, copy):
    for change in COPIES[copy]:
        change(root)
    dataset = read_dataset(str(root))
    assert dataset.name == "clothing1m"
    for name, split in zip(
        ROWS, (dataset.train, dataset.clean, dataset.validation, dataset.test), strict=True
    ):
        found = [
            (p.rpartition("/")[2], dataset.classes[n]) for p, n in zip(split.names, split.labels, strict=True)
        ]
        files = [PATHS[n].rpartition("/")[2] for n in ROWS[name]]
        assert sorted(found) == sorted(zip(files, (CATEGORIES[n] for n in labels_of(name)), strict=True))
        assert all(
            (root / path).samefile(image) for path, image in zip(split.names, split.images, strict=True)
        )


@pytest.mark.parametrize(("method", "split"), [("masking", "noisy_train"), ("clean", "clean_train")])
def test_no_held_out_image_is_trained_on(root, tmp_path, method, split):
    with (root / f"{split}_key_list.txt").open("a") as file:
        file.write(f"\n{PATHS[75]}\n{PATHS[90]}")
    output = succeed(
        "train", root, "--out", tmp_path / "run", "--method", method, "--model", "tiny-cnn", "--epochs", 1
    )
    assert "left out 2 validation or test image(s)" in output
    trained = [(row["path"], row["label"]) for row in rows_of(tmp_path / "run/labels.csv")]
    assert trained == [
        (PATHS[n], CATEGORIES[label]) for n, label in zip(ROWS[split], labels_of(split), strict=True)
    ]
    metrics = metrics_of(tmp_path / "run")
    assert (metrics["train_size"], metrics["test_size"]) == (len(ROWS[split]), 14)
    assert metrics["settings"]["mask"] == ("clothing1m" if method == "masking" else None)


def test_clean_images_are_checked_labels_beside_their_noisy_ones(root, tmp_path):
    output = succeed("train", root, "--out", tmp_path / "run", "--model", "tiny-cnn", "--epochs", 1)
    corrected = sum(NOISY[n] != TRUE[n] for n in ROWS["clean_train"])
    assert f"28 checked labels, of which {corrected} correct" in output


def test_its_own_recipe_fine_tunes_a_pretrained_resnet50(root, tmp_path):
    result = command(
        "train", root, "--out", tmp_path / "run", "--epochs", 1, "--image-size", 72, "--batch-size", 14
    )
    if "cannot load pretrained" in result.stderr:
        pytest.skip("the model hub cannot be reached")
    settings = metrics_of(tmp_path / "run")["settings"]
    assert (settings["model"].partition(".")[0], settings["pretrained"]) == ("resnet50", True)
    published = ModelCard(settings["model"], CATEGORIES, 72, [], []).build(pretrained=True).conv1.weight
    trained = weights_of(tmp_path / "run")["conv1.weight"]
    assert not torch.equal(trained, published)
    torch.testing.assert_close(trained, published, atol=0.01, rtol=0)


def test_reproduce_runs_on_it(root, tmp_path):
    options = ["--model", "tiny-cnn", "--no-pretrained", "--image-size", 8, "--epochs", 1, "--seeds", 1]
    succeed("reproduce", "clothing1m", "--data", root, "--out", tmp_path / "out", *options)
    table = (tmp_path / "out/table.md").read_text(encoding="utf-8")
    assert re.search(r"\| masking \|.*\| 71.1 \|", table)
    assert "oracle" not in table


def test_clean_needs_the_clean_list(root, tmp_path):
    (root / "clean_train_key_list.txt").unlink()
    assert "this copy has none" in error_of(
        command("train", root, "--out", tmp_path / "run", "--method", "clean")
    )


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (
            "noisy_train_key_list.txt",
            "images/0/new.jpg",
            "noisy_train_key_list.txt, line 43: images/0/new.jpg has no label",
        ),
        (
            "noisy_label_kv.txt",
            "images/0/new.jpg",
            "noisy_label_kv.txt, line 99: images/0/new.jpg has no label",
        ),
        (
            "clean_label_kv.txt",
            f"{PATHS[42]} 5",
            f"clean_label_kv.txt, line 57: {PATHS[42]} has another label on line 1",
        ),
        ("noisy_label_kv.txt", "", None),
    ],
)
def test_a_bad_line_is_named(root, file, text, message):
    content = (root / file).read_text() + "\n" + text
    if message is None:
        content, message = (
            content.replace(f"{PATHS[2]} 2", f"{PATHS[2]} 14"),
            f"{file}, line 96: unknown class '14'",
        )
    (root / file).write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read_dataset(str(root))


@pytest.mark.parametrize(
    "classes", [CATEGORIES, sorted(name.upper().replace("-", " ") for name in CATEGORIES)]
)
def test_the_mask_follows_the_names(classes):
    mask = named_mask("clothing1m", classes)
    names = [name.lower()[-5:] if name.lower() != "shirt" else "" for name in classes]
    allowed = {(names[true], names[given]) for true, given in mask.indices().T.tolist()}
    assert mask.nnz == 14 + 28
    assert {given for true, given in allowed if true == "eater"} == {"eater", "shirt", "twear"}
    assert {given for true, given in allowed if true == "shawl"} == {"shawl"}


def test_the_mask_takes_other_names_in_order_but_not_misspelt_ones():
    other = named_mask("clothing1m", [f"class {number}" for number in range(14)])
    assert torch.equal(other.to_dense(), named_mask("clothing1m", CATEGORIES).to_dense())
    with pytest.raises(InputError, match="Hoody"):
        named_mask("clothing1m", sorted(name.replace("Hoodie", "Hoody") for name in CATEGORIES))
