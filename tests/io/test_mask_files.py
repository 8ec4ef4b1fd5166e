"""Mask files, as the library writes them and as people save or type them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kit.errors import raises_naming

from masking_fast import Mask

CLASSES = ["NA", "007", "Cat, big", "dog"]
FLIPS = Mask.from_pairs([("NA", "007"), ("Cat, big", "dog"), ("dog", "Cat, big")], CLASSES)
GROUPS = Mask.from_groups([0, 1, 2, 2], CLASSES)
SAVED = {
    "pairs": ('true,given\nNA,007\n"Cat, big",dog\ndog,"Cat, big"\n', FLIPS),
    "swapped, with a title": (
        "My flips;;\n;;\nGiven;note;TRUE\n7;?;na\n\nDog;;cat, big\n Cat, big ;;DOG\n",
        FLIPS,
    ),
    "typed": ('# so far\ntrue  given\nNA  007\n"Cat, big" dog\ndog "Cat, big"\n', FLIPS),
    "switched": (
        "true\tgiven\tAllow?\nNA\t007\tYes\ndog\tNA\tno\nCat, big\tdog\tx\ndog\tCat, big\t1\n",
        FLIPS,
    ),
    "groups": ("Class group list\nGroup|Class\nPets|dog\npets|Cat, big\n-|NA\n-|007\n", GROUPS),
    "matrix": (";NA;007;Cat, big;dog\nNA;1;1;;\n007;;1;;\nCat, big;0;0;1;1\ndog;;;1\n", FLIPS),
    "groups, one mistyped": ("class;group\ndog;pets.\nCat, big;ｐｅｔｓ\n", GROUPS),
    "matrix with exponents": (
        ";NA;007;dog;Cat, big\nNA;;1.0e+00\n007;0E+00\ndog;;;;1E+00\nCat, big;;;1\n",
        FLIPS,
    ),
    "shuffled matrix": (
        "Flips;;;;\ntrue\\given;DOG;007;NA;Cat, big;\n007;;;;\ndog;;;;x\nNA;;1,0;;\nCat, big;TRUE;;;\n",
        FLIPS,
    ),
    "matrix with no corner": (
        'NA 007 "Cat, big" dog\nNA 1 1 0 0\n007 0 1 0 0\n"Cat, big" 0 0 1 1\ndog 0 0 1 1\n',
        FLIPS,
    ),
    "pandas, saved twice": (',Unnamed: 0,class,group\n0,0,dog,pets\n1,1,"Cat, big",pets\n', GROUPS),
    "matrix with R's blanks": (
        ";NA;007;Cat, big;dog\nNA;1;1;NA;NA\n007;NA;1;NA;NA\nCat, big;NA;NA;1;1\ndog;NA;NA;1;1\n",
        FLIPS,
    ),
    "pandas": (',true,given\n0,NA,007\n1,"Cat, big",dog\n2,dog,"Cat, big"\n', FLIPS),
    "R": ('"true" "given"\n"1" "NA" "007"\n"2" "Cat, big" "dog"\n"3" "dog" "Cat, big"\n', FLIPS),
    "R's groups": (
        '"","class","group"\n"1","dog","pet"\n"2","Cat, big","pet"\n"3","NA",NA\n"4","007",NA\n',
        GROUPS,
    ),
    "a note of two lines": ('class,note,group\ndog,"furry\nNA,,pet",pet\n"Cat, big",,pet\n', GROUPS),
    "matrix of labels by true classes": (
        "label \\ true;NA;007;Cat, big;dog\nNA;;;;\n007;1;;;\nCat, big;;;;1\ndog;;;1;\n",
        FLIPS,
    ),
    "transposed matrix": (
        "noisy \\ true;NA;007;Cat, big;dog\nNA;;;;\n007;1;;;\nCat, big;;;;1\ndog;;;1;\n",
        FLIPS,
    ),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mask.csv"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("form", SAVED)
def test_as_people_save_it(file, form, encoding):
    text, expected = SAVED[form]
    file.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert Mask.from_file(file, CLASSES) == expected


def test_a_column_that_is_not_read_is_named(file):
    file.write_text("true,given,status\na,b,rejected\n")
    with pytest.warns(UserWarning, match="'status' is not read"):
        Mask.from_file(file)


def test_letter_case_that_may_part_two_classes_needs_the_classes(file):
    file.write_text("true,given\nA,a\nB,b\n")
    with raises_naming(ValueError, "line 2", "one class or two"):
        Mask.from_file(file)
    assert Mask.from_file(file, list("AaBb")) == Mask.from_pairs([(0, 1), (2, 3)], list("AaBb"))


@pytest.mark.parametrize(
    "name", ["a\u00a0b", "a\u200cb", "a\u3000b", "a\tb", '"', "a ", "caf\udce9"], ids=ascii
)
def test_any_name_of_a_folder_can_be_written(file, name):
    (mask := Mask.column([name, "other"], [0])).to_file(file)
    assert Mask.from_file(file, mask.classes) == mask


def test_many_writers_of_one_file(file):
    mask = Mask.block(1000, 5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(mask.to_file, [file] * 20))
    assert list(file.parent.iterdir()) == [file]
    assert Mask.from_file(file) == mask


def test_a_link_is_written_through_and_a_bad_place_is_named(file):
    (link := file.with_name("link.csv")).symlink_to(file)
    FLIPS.to_file(link)
    assert Mask.from_file(file) == FLIPS
    with raises_naming(ValueError, "cannot write", "Not a directory"):
        FLIPS.to_file(file / "inner.csv")


def test_classes_that_have_the_names_of_columns_or_of_other_numbers(file):
    file.write_text("class,family,work\nfamily,1,1\nwork,0,1\n")
    assert Mask.from_file(file) == Mask.from_pairs([(0, 1)], ["family", "work"])
    (mask := Mask.column(["2", "1", "0"], [0])).to_file(file)
    assert Mask.from_file(file) == mask
    with raises_naming(ValueError, "cannot keep"):
        Mask.full(["", "a"]).to_file(file)


def test_format_1_stays_readable_and_a_later_one_is_refused(file):
    file.write_text('true,given\n"b","b"\n"a","a"\n"b","a"\n')
    assert Mask.from_file(file) == Mask.from_pairs([("b", "a")], ["b", "a"])
    file.write_text("# masking-fast mask, format 2\ntrue,given\na,b\n")
    with raises_naming(ValueError, "format 2"):
        Mask.from_file(file)


def test_with_no_classes_given_pairs_are_sorted_and_numbers_are_class_numbers(file):
    file.write_text("true,given\ndog,cat\nDog,ant\n")
    assert Mask.from_file(file) == Mask.from_pairs([(2, 1), (2, 0)], ["ant", "cat", "dog"])
    file.write_text("true,given\n2,0\n1,0\n")
    assert Mask.from_file(file) == Mask.column(3, [0])
    assert torch.equal(
        Mask.from_file(file, list("abcd")).indices(), Mask.from_pairs([(2, 0), (1, 0)], 4).indices()
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("true,given\nNA,dog\n\nNA,dgo\n", ["line 4", "'dgo'", "did you mean 'dog'"]),
        ("NA,dog\ndog,NA\n007,NA\n", ["no header", "true,given"]),
        ("1,0,0,0\n0,1,1,0\n0,0,1,0\n0,0,0,1\n", ["no header"]),
        ("true,given\nNA\n", ["line 2", "missing"]),
        ("true,given\nCat, big,dog\n", ["line 2", "quote"]),
        ("true,given,from\nNA,dog,NA\n", ["line 1", "same meaning"]),
        ("true,given,allow\nNA,dog,maybe\n", ["line 2", "'maybe'"]),
        ("class,group\ndog,a\nDOG,b\n", ["line 3", "line 2"]),
        (",NA,dog\nNA,0.7,0.3\ndog,0,1\n", ["line 2", "'0.7'"]),
        ("\n", ["empty"]),
        ("1,1,0\n0,1,0\n1,0,1\n", ["no header"]),
        (",1,1,0\n,0,1,0\n,1,0,1\n", ["no header"]),
        ("0,1\n1,0\n2,1\n", ["no header"]),
        ("    NA dog\nNA  x  x\ndog    x\n", ["line 3", "write 0"]),
        ("given (columns); true (rows),NA,dog\nNA,1,1\ndog,0,1\n", ["line 1", "rows first"]),
        (",NA,dog\nNA,✓,\ndog,,✓\n", ["line 2", "✓"]),
        ("true,given,keep\nNA,dog,True\ndog,NA,False\n", ["'keep'", "allow"]),
        ("true,given,Freq\nNA,dog,7\ndog,NA,0\n", ["'Freq'", "allow"]),
        ("true,given,use\nNA,dog,x\ndog,NA,\n", ["'use'", "allow"]),
        ("NA,dog\ntrue,given\ndog,NA\n", ["line 1", "above the header"]),
        ("source,target\nNA,dog\n", ["no header", "'source', 'target'"]),
        ("a \\ b,NA,dog\nNA,1,1\ndog,0,1\n", ["line 1", "rows first"]),
        ("given,NA,dog\nNA,1,1\ndog,0,1\n", ["line 1", "rows first"]),
        ('true,given,note\nNA,dog,"oops\ndog,NA,\n', ["line 2", "quotes"]),
        ("true,given,ok\nNA,dog,no\n", ["'ok'", "allow"]),
        ("true,given,allow\nNA,dog,yes\ndog,NA\n", ["line 3", "allow"]),
        ("true,given,allow\nNA,dog,yes\nna,dog,no\n", ["line 3", "line 2"]),
    ],
)
def test_what_cannot_be_read_is_named(file, text, words):
    file.write_text(text, encoding="utf-8")
    with raises_naming(ValueError, "mask.csv", *words):
        Mask.from_file(file, CLASSES)
