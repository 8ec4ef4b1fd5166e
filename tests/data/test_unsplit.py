"""One folder, one table or one array, with no test split."""

import numpy as np
import pytest
from kit.errors import raises_naming
from kit.trainer import write_images

from masking_fast._base.errors import InputError
from masking_fast.data.sources import read_dataset
from masking_fast.io.lists import Columns

SIZES = {"cat": 20, "dog": 10, "train": 5}  # A class may have the name of a split.
LABELLED = [(f"{name}/{name}{n}.png", name) for name, size in SIZES.items() for n in range(size)]


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "photos", [path for path, _ in LABELLED], [0] * len(LABELLED))
    return tmp_path / "photos"


def write_table(file, rows, header="path,label"):
    file.write_text("\n".join([header, *map(",".join, rows)]), encoding="utf-8")
    return str(file)


def test_a_fifth_of_each_class_is_held_out_and_said_so(photos):
    (photos / "run").mkdir()
    dataset = read_dataset(str(photos))
    assert (dataset.classes, dataset.test.labels.bincount().tolist()) == (list(SIZES), [4, 2, 1])
    assert sorted([*dataset.train.names, *dataset.test.names]) == sorted(path for path, _ in LABELLED)
    assert "7 of the 35 samples are held out" in dataset.notes[0]


def test_a_table_in_any_order_holds_out_the_same(photos):
    expected = set(read_dataset(str(photos)).test.names)
    table = write_table(photos / "labels.csv", LABELLED[::-1])
    assert set(read_dataset(table).test.names) == set(read_dataset(str(photos)).test.names) == expected


def test_a_new_class_changes_no_other_and_what_was_trained_on_is_not_held_out(photos):
    before = read_dataset(str(photos))
    write_images(photos, [f"ant/{n}.png" for n in range(5)], [0] * 5)
    assert read_dataset(str(photos)).test.names[1:] == before.test.names
    write_images(photos, [f"cat/new{n}.png" for n in range(30)], [0] * 30)
    trained = set(before.train.names)
    assert trained.isdisjoint(read_dataset(str(photos), trained=trained).test.names)


def test_a_trained_image_that_moves_to_another_class_is_not_held_out(photos):
    before = read_dataset(str(photos))
    for name in before.train.names[:8]:
        (photos / name).rename(photos / name.replace("cat/", "dog/"))
    after = read_dataset(str(photos), trained={*before.train.names})
    assert {*after.test.names} <= {*before.test.names}
    assert after.test.labels.bincount().tolist() == [2, 2, 1]


def test_what_was_trained_on_is_never_held_out(photos):
    dataset = read_dataset(str(photos), trained={path for path, _ in LABELLED[1:30]})
    assert dataset.test.labels.bincount().tolist() == [1, 0, 1]
    assert dataset.test.names[0] == LABELLED[0][0]
    assert "has not trained on to test, such as 'dog'" in dataset.notes[1]
    with raises_naming(InputError, "--init", "add a test split"):
        read_dataset(str(photos), trained={path for path, _ in LABELLED})


@pytest.mark.parametrize("rest", ["{number} 0.9", "{number} 10 20 30 40", "{label} train"])
def test_further_columns_after_spaces_make_no_classes(photos, rest):
    lines = [f"{path} {rest.format(label=label, number=len(label))}" for path, label in LABELLED]
    (photos / "all.txt").write_text("\n".join(lines))
    with raises_naming(InputError, "line 1", "several columns", "header"):
        read_dataset(str(photos / "all.txt"))


def test_an_accent_stored_in_two_ways_is_one_class(photos):
    rows = [(path, ["caf\u00e9", "cafe\u0301", "tea"][row % 3]) for row, (path, _) in enumerate(LABELLED)]
    assert read_dataset(write_table(photos / "all.csv", rows)).classes == ["caf\u00e9", "tea"]


def test_corrected_labels_keep_the_held_out_part_and_reach_it(photos, tmp_path):
    table = write_table(tmp_path / "mine.csv", [(path, "dog") for path, _ in LABELLED])
    dataset = read_dataset(str(photos), table)
    assert dataset.test.names == read_dataset(str(photos)).test.names
    assert {*dataset.train.labels.tolist(), *dataset.test.labels.tolist()} == {1}
    assert "2 class(es) with no training image, such as 'cat'" in dataset.notes[-1]


@pytest.mark.parametrize("data", ["", "pets.csv"], ids=["folder", "table"])
def test_a_runs_labels_go_over_a_table_with_columns_of_its_own(photos, tmp_path, data):
    write_table(photos / "pets.csv", [(path, label.upper()) for path, label in LABELLED], "Datei,Tier")
    first = read_dataset(str(photos / data), columns=(columns := Columns("Datei", "Tier")))
    table = write_table(tmp_path / "mine.csv", [(path, "DOG") for path in first.train.names])
    again = read_dataset(str(photos / data), table, columns=columns)
    assert (again.classes, again.test.names) == (["CAT", "DOG", "TRAIN"], first.test.names)
    assert again.train.labels.tolist() == [1] * len(first.train)


def test_a_named_column_that_no_table_has_is_refused(photos, tmp_path):
    for labels in (None, write_table(tmp_path / "mine.csv", LABELLED)):
        with raises_naming(InputError, "no column 'breed'"):
            read_dataset(str(photos), labels, columns=Columns(label="breed"))


def test_a_column_may_assign_the_splits(photos):
    splits = ["Test" if row % 5 == 0 else "train" for row in range(len(LABELLED))]
    rows = [(*row, split) for row, split in zip(LABELLED, splits, strict=True)]
    dataset = read_dataset(write_table(photos / "all.csv", rows, "path,label,split"))
    assert (dataset.test.names, dataset.parted) == ([path for path, _ in LABELLED[::5]], False)


@pytest.mark.parametrize(
    ("labels", "words"), [(["cat", "NA"], "missing label"), (["a", "A", "b"], "one class or two")]
)
def test_labels_that_may_be_no_class_of_their_own(photos, labels, words):
    rows = [(path, labels[row % len(labels)]) for row, (path, _) in enumerate(LABELLED)]
    with raises_naming(InputError, words, "classes.txt"):
        read_dataset(write_table(photos / "all.csv", rows))


def test_features(tmp_path):
    np.save(tmp_path / "train", np.arange(40.0).reshape(20, 2))
    np.save(tmp_path / "train_labels", np.arange(20) % 2)
    test = read_dataset(str(tmp_path)).test
    assert test.labels.bincount().tolist() == [2, 2]
    assert [f"train/{row[0] / 2:.0f}" for row in test.images[:]] == test.names
    with raises_naming(InputError, "is not a table", "folder"):
        read_dataset(str(tmp_path / "train.npy"))


@pytest.mark.parametrize(("kind", "left"), [(np.asarray, 9), (np.sign, 10)], ids=["embeddings", "codes"])
def test_a_copy_of_a_test_row_is_left_out_unless_it_may_be_chance(tmp_path, kind, left):
    rows = kind(np.random.default_rng(0).normal(size=(12, 64)))
    for split, part in ("train", rows[:10]), ("test", rows[9:]):
        np.save(tmp_path / split, part)
        np.save(tmp_path / f"{split}_labels", np.arange(len(part)) % 2)
    dataset = read_dataset(str(tmp_path))
    assert dataset.train.names == [f"train/{row}" for row in range(left)]
    assert sum("left out 1 copy(s)" in note for note in dataset.notes) == 10 - left
