"""The named masks, the paper's noises, and labels drawn from them."""

import pytest
import torch

from masking_fast._base.errors import InputError
from masking_fast.data.noise import corrupt, named_noise
from masking_fast.data.structures import named_mask
from masking_fast.data.superclasses import SUPERCLASS_OF


def names(count):
    return [f"class {index}" for index in range(count)]


NOISES = {
    "tridiagonal": [[0.6, 0.4, 0, 0], [0.3, 0.4, 0.3, 0], [0, 0.3, 0.4, 0.3], [0, 0, 0.4, 0.6]],
    "column": [
        [0.4, 0, 0, 0.3, 0, 0.3, 0],
        [0, 0.4, 0, 0.3, 0, 0.3, 0],
        [0, 0, 0.4, 0.3, 0, 0.3, 0],
        [0, 0, 0, 0.6, 0, 0.4, 0],
        [0, 0, 0, 0.3, 0.4, 0.3, 0],
        [0, 0, 0, 0.4, 0, 0.6, 0],
        [0, 0, 0, 0.3, 0, 0.3, 0.4],
    ],
    "block": [
        [0.4, 0.15, 0.15, 0.15, 0.15, 0, 0],
        [0.15, 0.4, 0.15, 0.15, 0.15, 0, 0],
        [0.15, 0.15, 0.4, 0.15, 0.15, 0, 0],
        [0.15, 0.15, 0.15, 0.4, 0.15, 0, 0],
        [0.15, 0.15, 0.15, 0.15, 0.4, 0, 0],
        [0, 0, 0, 0, 0, 0.85, 0.15],
        [0, 0, 0, 0, 0, 0.15, 0.85],
    ],
}


@pytest.mark.parametrize("name", NOISES)
def test_noises_are_the_papers(name):
    expected = torch.tensor(NOISES[name])
    torch.testing.assert_close(named_noise(name, names(len(expected))).to_dense(), expected)


@pytest.mark.parametrize("name", NOISES)
def test_labels_flip_at_the_stated_rates(name):
    expected = torch.tensor(NOISES[name])
    count = len(expected)
    true = torch.arange(count).repeat(10_000)
    given = corrupt(true, named_noise(name, names(count)), seed=0)
    rates = torch.bincount(true * count + given, minlength=count**2).view(count, count) / 10_000
    torch.testing.assert_close(rates, expected, atol=0.02, rtol=0)
    assert rates[expected == 0].sum() == 0


def test_the_seed_fixes_the_labels():
    true, noise = torch.arange(10).repeat(20), named_noise("tridiagonal", names(10))
    assert torch.equal(corrupt(true, noise, seed=1), corrupt(true, noise, seed=1))
    assert not torch.equal(corrupt(true, noise, seed=1), corrupt(true, noise, seed=2))


def test_more_classes_than_a_dense_matrix_could_hold():
    true = torch.arange(200_000)
    steps = corrupt(true, named_noise("tridiagonal", names(len(true))), seed=0) - true
    assert (torch.bincount(steps + 1) / len(true)).tolist() == pytest.approx([0.3, 0.4, 0.3], abs=0.01)


@pytest.mark.parametrize("spell", [str, lambda name: name.replace("_", " ").title()])
def test_blocks_follow_cifar100_superclasses(spell):
    classes = sorted(SUPERCLASS_OF)
    dense = named_mask("block", [spell(name) for name in classes]).to_dense()
    assert dense.sum(1).tolist() == [5] * 100
    row = dense[classes.index("beaver")].nonzero().flatten()
    assert [classes[index] for index in row] == ["beaver", "dolphin", "otter", "seal", "whale"]


@pytest.mark.parametrize(
    ("name", "nnz"), [("identity", 10), ("full", 100), ("tridiagonal", 28), ("column", 28), ("block", 50)]
)
def test_masks_carry_the_class_names(name, nnz):
    mask = named_mask(name, names(10))
    assert (mask.nnz, list(mask.classes)) == (nnz, names(10))


@pytest.mark.parametrize(("name", "fewest"), [("column", 6), ("block", 5)])
def test_too_few_classes(name, fewest):
    assert named_noise(name, names(fewest)).support.num_classes == fewest
    with pytest.raises(InputError, match=f"at least {fewest} classes, and the data has {fewest - 1}"):
        named_noise(name, names(fewest - 1))


def test_too_many_classes_for_a_full_mask():
    with pytest.raises(InputError, match="cannot build the full mask"):
        named_mask("full", names(100_000))
