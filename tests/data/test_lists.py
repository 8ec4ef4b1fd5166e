"""Lists of `path label`, and `--labels`, as people save them."""

import re

import pytest
from kit.errors import raises_naming
from kit.trainer import command, error_of, write_images

from masking_fast._base.errors import InputError
from masking_fast.data.sources import read_dataset
from masking_fast.io.classes import number_labels, read_classes
from masking_fast.io.lists import Columns, read_list

PATHS = ["img/a,1.jpg", "img/b 2.JPG", "img/ç.png"]
HELD_OUT = "img/x.jpg cat\nimg/y.jpg big dog\n"
FORMS = {
    "plain": "img/a,1.jpg cat\nimg/b 2.JPG big dog\nimg/ç.png cat",
    "tabs": "img/a,1.jpg\tcat\r\nimg/b 2.JPG\tbig dog\r\nimg/ç.png\tcat\r\n",
    "commas": "img/a,1.jpg,cat\rimg/b 2.JPG, big dog\rimg/ç.png,cat,,\r",
    "quotes": '"img/a,1.jpg","cat"\n"img/b 2.JPG","big dog"\n"img/ç.png","cat"\n',
    "header": 'path,label\n"img/a,1.jpg",cat\nimg/b 2.JPG,big dog\nimg/ç.png,cat\n',
    "header and no quotes": "path,label\nimg/a,1.jpg,cat\nimg/b 2.JPG,big dog\nimg/ç.png,cat\n",
    "header and spaces": "path label\nimg/a,1.jpg cat\nimg/b 2.JPG big dog\nimg/ç.png cat\n",
    "spreadsheet": "My labels;;\n;;\nLabel;Note;File name\nCAT;;img/a,1.jpg\n;;\n"
    " Big  Dog ;ok;img/b 2.JPG\ncat;;img/ç.png",
    "title": "image label list\n\nimg/a,1.jpg cat\n# checked\nimg/b 2.JPG big dog\n\nimg/ç.png cat\n",
    "pandas": ',file_name,labels\n0,"img/a,1.jpg",cat\n1,img/b 2.JPG,big dog\n2,img/ç.png,cat\n',
    "R": '"path" "label"\n"1" "img/a,1.jpg" "cat"\n"2" "img/b 2.JPG" "big dog"\n"3" "img/ç.png" "cat"\n',
    "R, a subset": '"path"\t"label"\n"7"\t"img/a,1.jpg"\t"cat"\n"2"\t"img/b 2.JPG"\t"big dog"\n'
    '"40"\t"img/ç.png"\t"cat"\n',
    "pandas with no header": '0,"img/a,1.jpg",cat\n1,img/b 2.JPG,big dog\n2,img/ç.png,cat\n',
    "two lines": 'path,note,label\n"img/a,1.jpg","so\n# so",cat\nimg/b 2.JPG,,big dog\nimg/ç.png,,cat',
    "other paths": "img\\a,1.jpg cat\n./img/b 2.JPG big dog\nROOT/img/../img/ç.png cat\n",
    "repeats": "img/a,1.jpg cat\nimg/b 2.JPG big dog\nimg/a,1.jpg Cat\nimg/ç.png cat",
    "a test image": "img/a,1.jpg cat\nimg/x.jpg cat\nimg/b 2.JPG big dog\nimg/ç.png cat",
}


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path, [*PATHS, "img/x.jpg", "img/y.jpg"], [1, 0, 1, 1, 0])
    (tmp_path / "test.txt").write_text(HELD_OUT)
    return tmp_path


def read(root, text, name="train.txt", encoding="utf-8"):
    (root / name).write_bytes(text.replace("ROOT", str(root)).encode(encoding))
    return read_dataset(str(root), None if name == "train.txt" else str(root / name))


@pytest.mark.parametrize("name", ["train.txt", "mine.csv"], ids=["list", "--labels"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(root, form, name):
    dataset = read(root, FORMS[form], name)
    assert dataset.classes == ["big dog", "cat"]
    assert (dataset.train.names, dataset.train.labels.tolist()) == (PATHS, [1, 0, 1])
    assert dataset.train.images == [str(root / path) for path in PATHS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark(root, encoding):
    assert read(root, "\ufeff" + FORMS["header"], encoding=encoding).train.names == PATHS


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("a.jpg cat\nb.jpg кот".encode("cp1251"), 2),
        ("a.jpg café\nb.jpg café\n".encode() + b"c.jpg caf\xe9", 3),
        ("a.jpg cat".encode("utf-16-le"), 1),
        ("a.jpg cat\nb.jpg dog".encode("utf-16")[:-1], 2),
        (b"PK\x03\x04\x00\x00\x00", 1),
    ],
)
def test_other_bytes_than_utf_8_are_refused_with_their_line(root, content, line):
    (root / "train.txt").write_bytes(content)
    with raises_naming(InputError, f"train.txt, line {line}", "as UTF-8"):
        read_dataset(str(root))


def test_columns_that_are_not_read_are_named(root):
    dataset = read(root, "image_id,label,source\nimg/ç.png,cat,web\nimg/b 2.JPG,big dog,web\n")
    assert dataset.classes == ["big dog", "cat"]
    assert "not read: 'source'" in dataset.notes[0]


def test_options_name_the_columns_of_the_training_list(root):
    (root / "train.txt").write_text("Datei,Tier,label\nimg/ç.png,cat,x\nimg/b 2.JPG,big dog,x\n")
    assert read_dataset(str(root), columns=Columns("datei", "Tier")).train.labels.tolist() == [1, 0]
    with raises_naming(InputError, "line 1", "'Datei', 'Tier', 'label'"):
        read_dataset(str(root), columns=Columns(label="Art"))


def test_ids_find_their_files_and_accents_match_however_they_are_stored(root):
    write_images(root, ["img/shot_1.JPEG", "cafe\u0301/a.png"], [0, 1], side=9)
    dataset = read(root, "ImageId,Class\nimg/shot_1,cat\ncaf\u00e9/a.png,big dog\n")
    assert dataset.train.names == ["img/shot_1.JPEG", "cafe\u0301/a.png"]


def test_a_class_with_no_sample_is_named(root):
    (root / "classes.txt").write_text("breed\ncat\ndog\n")
    (root / "test.txt").write_text("img/x.jpg 0\nimg/y.jpg 1\n")
    [note] = read(root, "img/a,1.jpg 0\nimg/ç.png 1\n").notes
    assert "no sample, such as 'dog': remove the line 'breed' if it is a header" in note


@pytest.mark.parametrize(
    "text",
    [
        "cat\ndog, big\n",
        'cat,\n"dog, big",\n',
        ',0\n0,cat\n1,"dog, big"\n',
        "id;name\n1;dog, big\n0;cat\n",
        '"id" "name"\n"1" 0 "cat"\n"2" 1 "dog, big"\n',
    ],
)
def test_classes_as_people_save_them(tmp_path, text):
    (file := tmp_path / "classes.txt").write_text(text)
    assert read_classes(file) == ["cat", "dog, big"]


@pytest.mark.parametrize("label", ["1,000", "1.000"])
def test_a_thousand_is_never_taken_for_one(tmp_path, label):
    (file := tmp_path / "train.csv").write_text(f'path,label\na.jpg,"{label}"\n')
    assert number_labels(read_list(file), [*map(str, range(10))]).tolist() == [1]
    with raises_naming(InputError, "line 2", "'1' or '1000'"):
        number_labels(read_list(file), [*map(str, range(2000))])


@pytest.mark.parametrize("header", ["name", "Class name", "# in order"])
def test_a_header_in_the_class_file_does_not_shift_the_names(root, header):
    (root / "classes.txt").write_text(f"{header}\ncat\nbig dog\n")
    (root / "test.txt").write_text("img/x.jpg 0\nimg/y.jpg 1\n")
    with pytest.raises(InputError, match="seems to start with a header"):
        read(root, "img/a,1.jpg 0\nimg/ç.png 1\n")
    assert read(root, "img/a,1.jpg 0\nimg/ç.png 2\n").classes == [header, "cat", "big dog"]


def test_lists_that_were_joined_with_their_byte_order_marks(root):
    text = "\ufeffimg/a,1.jpg cat\r\n\ufeffimg/b 2.JPG big dog\r\n\ufeffimg/ç.png cat"
    assert read(root, text).train.names == PATHS


def test_numbers_count_from_zero_in_the_class_file(root):
    (root / "classes.txt").write_text("cat\n\neel\nbig dog\n")
    dataset = read(root, "img/a,1.jpg 0\nimg/b 2.JPG 2.0\nimg/ç.png 01\n")
    assert (dataset.classes, dataset.train.labels.tolist()) == (["cat", "eel", "big dog"], [0, 2, 1])


def test_numbers_with_no_class_file_are_names(root):
    (root / "test.txt").write_text("img/x.jpg 10\nimg/y.jpg 2\n")
    dataset = read(root, "img/a,1.jpg 10\nimg/b 2.JPG 2\nimg/ç.png 2.0\n")
    assert (dataset.classes, dataset.train.labels.tolist()) == (["2", "10"], [1, 0, 0])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("img/ç.png", "line 4: img/ç.png has no label"),
        ("img/ç.png ,", "line 4: img/ç.png has no label"),
        ("img/ç.png caat", "line 4: unknown class 'caat'"),
        ("img/a,1.jpg big dog", "line 4: img/a,1.jpg has another label on line 1"),
    ],
)
@pytest.mark.parametrize("class_file", [False, True])
def test_a_bad_line_is_named(root, last, message, class_file):
    if class_file:
        (root / "classes.txt").write_text("cat\nbig dog")
    with pytest.raises(InputError, match=re.escape(f"{root / 'train.txt'}, {message}")):
        read(root, f"img/a,1.jpg cat\nimg/b 2.JPG big dog\n\n{last}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n,,\n", "is empty"),
        ("path,label\n", "has a header and no rows"),
        ("path,label,label\nimg/ç.png,cat,cat", "line 1: the two columns 'label' and 'label'"),
        ("path,label\nimg/ç.png,cat,big dog", "line 2: there are more cells"),
        ("path,label\n,cat", "line 2: there is no path"),
        ("img/ç.png,cat,web", "line 1: 'cat,web' is several cells"),
        ("Bild,Tier\nimg/ç.png,cat", "line 1: cannot tell which of the columns 'Bild', 'Tier'"),
        ("Bild Tier Quelle\nimg/ç.png cat web", "columns 'Bild', 'Tier', 'Quelle'"),
        ("Bild,Tier\nshot_1,cat", "If this line names the columns, name them with --sample-column"),
        ("path,class,category\nimg/ç.png,cat,pet", "columns 'path', 'class', 'category'"),
        ("img/ç.png,cat\npath,label\nimg/x.jpg,cat", "line 1: this row stands above the header"),
        ('text,label\n"Shares fell, again.",cat', "train reads images or saved features"),
        (HELD_OUT, "is a validation or test sample too"),
    ],
)
def test_a_bad_file_is_named(root, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(root, text)


def test_letter_case_that_may_part_two_classes_is_not_guessed(root):
    (root / "test.txt").write_text("img/x.jpg a\nimg/y.jpg A\n")
    text = "img/a,1.jpg a\nimg/ç.png A"
    with pytest.raises(InputError, match="may be one class or two"):
        read(root, text)
    (root / "classes.txt").write_text("A\na")
    assert read(root, text).train.labels.tolist() == [1, 0]


@pytest.mark.parametrize("side", [8, 72])
@pytest.mark.parametrize("content", [None, b"\xff\xd8\xff cut short"], ids=["missing", "broken"])
def test_a_bad_image_is_named_with_its_line(root, side, content):
    read(root, FORMS["title"])
    (root / PATHS[1]).unlink() if content is None else (root / PATHS[1]).write_bytes(content)
    line = error_of(command("train", root, "--out", root / "run", "--mask", "full", "--image-size", side))
    assert f"{root / 'train.txt'}, line 5: cannot read the image {root / PATHS[1]}" in line


class TestLabelsOverClassFolders:
    @pytest.fixture
    def root(self, tmp_path):
        paths = [
            f"{split}/{name}/{n}.png" for split in ("train", "test") for name in ("=a", "b") for n in "12"
        ]
        write_images(tmp_path, paths, [0] * 8)
        return tmp_path

    def test_the_table_chooses_images_and_labels_in_any_order(self, root):
        text = "path,label\ntrain/b/2.png,'=a\ntest/b/1.png,b\ntrain/=a/1.png,1\ntrain/b/1.png,B\n"
        dataset = read(root, text, "labels.csv")
        assert dataset.train.names == ["train/=a/1.png", "train/b/1.png", "train/b/2.png"]
        assert (dataset.train.labels.tolist(), dataset.train.original.tolist()) == ([1, 1, 0], [0, 1, 1])
        assert dataset.test.labels.tolist() == [0, 0, 1, 1]
        assert [note.split()[:3] for note in dataset.notes] == [
            ["left", "out", "1"],
            ["ignored", "1", "label(s)"],
        ]

    @pytest.mark.parametrize(
        ("row", "message"),
        [("train/b/3.png,b", "train/b/3.png is missing"), ("train/b/1.png,2", "unknown class '2'")],
    )
    def test_a_bad_row_is_named(self, root, row, message):
        with pytest.raises(InputError, match=re.escape(f"labels.csv, line 2: {message}")):
            read(root, f"path,label\n{row}", "labels.csv")


def test_a_test_image_that_the_training_list_names_through_a_link_is_left_out(tmp_path):
    write_images(tmp_path / "store", [f"{row}.png" for row in range(4)], [0, 1, 0, 1])
    (data := tmp_path / "data").mkdir()
    (data / "images").symlink_to(tmp_path / "store")
    (data / "train.txt").write_text("".join(f"{tmp_path}/store/{row}.png {row % 2}\n" for row in range(4)))
    (data / "test.txt").write_text("images/2.png 0\nimages/3.png 1\n")
    assert len(read_dataset(str(data)).train) == 2
