"""Masks that nobody could type: from a taxonomy, and from embeddings."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kit import heads
from kit.errors import raises_naming

from masking_fast import Mask

PATHS = {
    "cat": ["animal", "mammal", "feline"],
    "wolf": ["animal", "mammal", "canine"],
    "lynx": ["animal", "mammal", "feline"],
    "carp": ["animal", "fish", "cyprinid"],
    "oak": ["plant"],
    "elm": ["plant"],
}
PARENTS = {
    child: parent
    for leaf, path in PATHS.items()
    for parent, child in zip(path, [*path[1:], leaf], strict=True)
}
GROUPS = {1: [0, 1, 0, 2, 3, 3], 2: [0, 0, 0, 1, 2, 2], 3: [0, 0, 0, 0, 1, 1], 99: [0, 0, 0, 0, 1, 1]}


@pytest.mark.parametrize("depth", GROUPS)
def test_every_form_of_a_taxonomy_gives_the_same_mask(depth):
    names, padded = list(PATHS), [[*path, "", ""][:3] for path in PATHS.values()]
    expected = Mask.from_groups(GROUPS[depth], names)
    for taxonomy in (PATHS, PARENTS, PARENTS | {"animal": None, "plant": None}, PARENTS | {"plant": "plant"}):
        assert Mask.from_taxonomy(taxonomy, depth=depth) == expected
        assert Mask.from_taxonomy(taxonomy, names[::-1], depth=depth) == Mask.from_groups(
            GROUPS[depth][::-1], names[::-1]
        )
    for taxonomy in (PATHS.values(), padded, np.array(padded)):
        assert Mask.from_taxonomy(taxonomy, names, depth=depth) == expected


def test_numbers_for_classes_and_ancestors():
    assert Mask.from_taxonomy({1: 10, 0: 10, 2: 11, 10: 12, 11: 12}) == Mask.from_groups([0, 0, 1])
    assert Mask.from_taxonomy(torch.tensor([[0, 0], [0, 0], [1, 0]])) == Mask.from_groups([0, 0, 1])


def test_branches_that_share_a_name_and_classes_with_no_ancestor_stay_apart():
    assert Mask.from_taxonomy(
        [["toys", "other"], ["food", "other"], [], [], ["toys", "other"]]
    ) == Mask.from_groups([0, 1, 2, 3, 0])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"taxonomy": {"a": "b", "b": "c", "c": "b"}}, ["cycle", "'b'"]),
        ({"taxonomy": PARENTS, "classes": ["cat", "dog"]}, ["taxonomy", "'dog'"]),
        ({"taxonomy": ["animal/cat"]}, ["list of ancestors", "animal/cat"]),
        ({"taxonomy": [["a"]], "classes": 2}, ["taxonomy", "1", "2"]),
        ({"taxonomy": {5: 1, 7: 1}}, ["leaves", "pass classes"]),
        ({"taxonomy": "tree.csv"}, ["taxonomy", "str"]),
        ({"taxonomy": list(PARENTS.items())[1:3]}, ["share an ancestor"]),
        ({"taxonomy": {"feline": ["cat", "lynx"], "canine": ["wolf"]}}, ["children to parents"]),
        ({"taxonomy": {}}, ["taxonomy", "no classes"]),
        ({"taxonomy": PATHS, "depth": 0}, ["depth", "0"]),
        ({"taxonomy": [["root"]] * 20_000}, ["400,000,000", "limit"]),
    ],
)
def test_bad_taxonomies(arguments, words):
    with raises_naming(ValueError, *words):
        Mask.from_taxonomy(**arguments)


@given(
    classes=st.integers(5, 900),
    k=st.integers(1, 3),
    symmetric=st.booleans(),
    scale=st.sampled_from([1, 1e30]),
)
def test_neighbours_are_those_of_a_full_search(monkeypatch, classes, k, symmetric, scale):
    heads.shrink_chunks(monkeypatch, 128)
    vectors = torch.randn(classes, 6, generator=torch.Generator().manual_seed(classes))
    unit = F.normalize(vectors.double())
    cosines = (unit @ unit.T).fill_diagonal_(2)
    gaps = cosines - cosines.topk(k + 1).values[:, -1:]
    surely, maybe = gaps > 1e-5, gaps > -1e-5
    if symmetric:
        surely, maybe = surely | surely.T, maybe | maybe.T
    found = Mask.from_embeddings(vectors * scale, k, symmetric=symmetric).to_dense()
    assert (surely <= found).all()
    assert (found <= maybe).all()
    assert found.sum(1).min() > k


def test_a_head_s_weight_under_autocast_and_an_array_give_the_same_mask():
    weight, names = torch.nn.Linear(4, 300).weight, [f"class {number}" for number in range(300)]
    before = weight.detach().clone()
    with torch.autocast("cpu"):
        assert Mask.from_embeddings(weight, 2, names) == Mask.from_embeddings(before.numpy(), 2, names)
    assert torch.equal(weight, before)


@pytest.mark.parametrize(
    ("embeddings", "k", "words"),
    [
        (torch.ones(4), 1, ["embeddings", "[4]"]),
        ([[1, 0], [0, 0]], 1, ["row 1", "zero"]),
        ([[1, 0], [0, 1], [torch.nan, 1]], 1, ["row 2", "not finite"]),
        ([["a"], ["b"]], 1, ["embeddings", "numbers"]),
        (torch.eye(3), 3, ["k", "3"]),
        (torch.ones(20_000, 1), 19_000, ["limit"]),
    ],
)
def test_bad_embeddings(embeddings, k, words):
    with raises_naming(ValueError, *words):
        Mask.from_embeddings(embeddings, k)
