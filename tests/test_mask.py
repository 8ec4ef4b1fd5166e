"""`Mask`: its constructors against dense matrices built by hand, and its errors."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit.errors import raises_naming

from masking_fast import Mask, masking_loss

ANIMALS = ["cat", "dog", "fox"]


@st.composite
def pairs_and_classes(draw):
    classes = draw(st.integers(1, 12))
    index = st.integers(0, classes - 1)
    return draw(st.lists(st.tuples(index, index), max_size=40)), classes


def assert_cells(mask, classes, allowed):
    """`mask` holds the diagonal and each cell where `allowed(true, given)`, however it is read."""
    dense = torch.tensor([[y == j or allowed(y, j) for j in range(classes)] for y in range(classes)])
    assert (mask.num_classes, mask.nnz) == (classes, int(dense.sum()))
    torch.testing.assert_close(mask.to_dense(), dense)
    torch.testing.assert_close(mask.indices(), dense.nonzero().T)


@pytest.mark.parametrize("classes", [1, 2, 3, 10])
def test_standard_structures(classes):
    assert_cells(Mask.identity(classes), classes, lambda y, j: False)
    assert_cells(Mask.full(classes), classes, lambda y, j: True)
    assert_cells(Mask.tridiagonal(classes), classes, lambda y, j: abs(y - j) == 1)


@pytest.mark.parametrize("columns", [[], [3], [5, 3], [0, 9, 0]], ids=str)
def test_column(columns):
    assert_cells(Mask.column(10, columns), 10, lambda y, j: j in columns)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 10, 11])
def test_block(size):
    assert_cells(Mask.block(10, size), 10, lambda y, j: y // size == j // size)


@given(pairs_and_classes())
def test_from_pairs_in_any_order_and_with_repeats(example):
    pairs, classes = example
    assert_cells(Mask.from_pairs(pairs, classes), classes, lambda y, j: (y, j) in pairs)


@given(pairs_and_classes(), st.sampled_from([torch.as_tensor, np.asarray, list]))
def test_from_dense_adds_the_diagonal(example, container):
    pairs, classes = example
    dense = [[(y, j) in pairs for j in range(classes)] for y in range(classes)]
    assert_cells(Mask.from_dense(container(dense)), classes, lambda y, j: (y, j) in pairs)


@given(
    st.lists(st.sampled_from([-3, 0, 1, 10**12]), min_size=1, max_size=12),
    st.sampled_from([torch.as_tensor, np.asarray, list, lambda groups: [str(group) for group in groups]]),
)
def test_from_groups(groups, container):
    assert_cells(Mask.from_groups(container(groups)), len(groups), lambda y, j: groups[y] == groups[j])


@given(pairs_and_classes())
def test_union(example):
    pairs, classes = example
    union = Mask.from_pairs(pairs[::2], classes) | Mask.from_pairs(pairs[1::2], classes)
    assert_cells(union, classes, lambda y, j: (y, j) in pairs)


def test_class_names():
    mask = Mask.from_pairs([("fox", "dog")], ANIMALS)
    assert_cells(mask, 3, lambda y, j: (y, j) == (2, 1))
    for named in (mask, mask | Mask.identity(3), Mask.identity(3) | mask):
        assert list(named.classes) == ANIMALS


def test_equal_cells_make_equal_masks():
    assert Mask.block(2, 2) == Mask.full(2)
    assert hash(Mask.block(2, 2)) == hash(Mask.full(2))
    assert Mask.column(10, [3]) != Mask.column(10, [4])


def test_what_a_mask_takes_and_returns_is_a_copy():
    dense = torch.ones(3, 3, dtype=torch.bool)
    mask = Mask.from_dense(dense)
    for tensor in (dense, mask.indices(), mask.to_dense()):
        tensor.zero_()
    assert_cells(mask, 3, lambda y, j: True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda mask: pickle.loads(pickle.dumps(mask))])
def test_a_copy_of_a_used_mask_works_after_the_original_is_gone(duplicate):
    mask = Mask.from_pairs([("fox", "dog")], ANIMALS)
    inputs = torch.eye(3), torch.arange(3), torch.arange(4.0)
    expected = masking_loss(*inputs, mask)
    mask = duplicate(mask)
    assert masking_loss(*inputs, mask) == expected
    assert list(mask.classes) == ANIMALS


@pytest.mark.parametrize(
    ("build", "nnz"),
    [
        (Mask.tridiagonal, 2_999_998),
        (lambda classes: Mask.column(classes, [7]), 1_999_999),
        (lambda classes: Mask.from_groups(np.arange(classes) % (classes // 2)), 2_000_000),
    ],
    ids=["tridiagonal", "column", "groups"],
)
def test_a_million_classes_stay_sparse(build, nnz):
    mask = build(1_000_000)
    assert mask.indices().shape == (2, nnz)
    assert len(repr(mask)) < 200


BAD = {
    "no-classes": (lambda: Mask.identity(0), ["0"]),
    "negative-classes": (lambda: Mask.tridiagonal(-4), ["-4"]),
    "fractional-classes": (lambda: Mask.full(2.5), ["2.5"]),
    "column-too-large": (lambda: Mask.column(10, [3, 12]), ["columns", "12"]),
    "column-negative": (lambda: Mask.column(10, [-1]), ["columns", "-1"]),
    "block-size": (lambda: Mask.block(10, 0), ["size", "0"]),
    "not-square": (lambda: Mask.from_dense(torch.ones(3, 4).bool()), ["3, 4"]),
    "probabilities": (lambda: Mask.from_dense(torch.full((2, 2), 0.5)), ["bool"]),
    "pair-too-large": (lambda: Mask.from_pairs([(0, 12)], 10), ["pairs", "12"]),
    "pair-negative": (lambda: Mask.from_pairs([(-1, 2)], 10), ["pairs", "-1"]),
    "pair-fractional": (lambda: Mask.from_pairs([(0.5, 2)], 10), ["pairs", "0.5"]),
    "triples": (lambda: Mask.from_pairs([(0, 1, 2), (1, 2, 3)], 10), ["pairs"]),
    "unknown-name": (lambda: Mask.from_pairs([("cat", "cow")], ANIMALS), ["cow"]),
    "repeated-name": (lambda: Mask.from_pairs([], ["cat", "dog", "cat"]), ["classes", "cat"]),
    "no-groups": (lambda: Mask.from_groups([]), []),
    "union-of-sizes": (lambda: Mask.identity(3) | Mask.identity(4), ["3", "4"]),
    "union-of-names": (lambda: Mask.from_pairs([], ANIMALS) | Mask.from_pairs([], ANIMALS[::-1]), ["class"]),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_input(fault):
    build, words = BAD[fault]
    with raises_naming(ValueError, *words):
        build()


def test_groups_may_be_a_list_of_tensors():
    assert Mask.from_groups(list(torch.tensor([0, 0, 1, 1]))) == Mask.block(4, 2)


def test_classes_with_a_blank_group_do_not_form_one():
    groups = np.array(["a", np.nan, "a", np.nan], dtype=object)
    assert Mask.from_groups(groups) == Mask.from_pairs([(0, 2), (2, 0)], 4)


def test_what_leaves_the_order_of_the_classes_open_is_refused():
    assert Mask.full({"dog": 0, "cat": 1}).classes == ["dog", "cat"]
    with raises_naming(ValueError, "out of order", "sorted(classes"):
        Mask.full({"cat": 1, "dog": 0})
    with raises_naming(ValueError, "a set has no order"):
        Mask.from_groups({"a", "b"})


def test_rare_kinds_of_matrix():
    assert Mask.from_dense(np.ones((2, 2), np.uint16)) == Mask.full(2)
    for matrix in (torch.eye(2).to_sparse(), torch.eye(2, dtype=torch.complex64)):
        with raises_naming(ValueError, "dense and real"):
            Mask.from_dense(matrix)
