"""Tables of checked labels."""

import pytest
from kit.errors import raises_naming

from masking_fast.io.answers import read_checked

NAMES, CLASSES = ["train/a.png", "train/cafe\u0301.png", "train/c.png"], ["cat", "dog"]


def read(tmp_path, text, names=NAMES, classes=CLASSES):
    (file := tmp_path / "checked.csv").write_text(text, encoding="utf-8")
    return read_checked(file, names, classes).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "sample,true\ntrain/café.png,cat\ntrain/a.png,dog\n",
        'sample,true,given\n"train/c.png","","cat"\n"train/a.png","dog","cat"\n"train/café.png","cat","cat"\n',
        "True;Path\nDog;.\\train\\a.png\n0;train/café.png\nNA;train/c.png\ndog;train/a.png\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == [1, 0, -100]


def test_row_numbers_and_a_class_named_like_a_blank(tmp_path):
    assert read(tmp_path, "sample,true\n2,NA\n0,\n", range(3), ["EU", "NA"]) == [-100, -100, 1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("path,label\ntrain/a.png,dog\n", ["columns sample and true"]),
        ("sample,true\ntrain/a.png,\n", ["no checked label"]),
        ("sample,true\nc.png,dog\n", ["line 2", "'c.png'", "'train/c.png'"]),
        ("sample,true\ntrain/a.png,dgo\n", ["line 2", "'dgo'"]),
        ("sample,true\ntrain/a.png,dog\ntrain/a.png,cat\n", ["line 3", "line 2"]),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, words):
    with raises_naming(ValueError, "checked.csv", *words):
        read(tmp_path, text)
