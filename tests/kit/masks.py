"""Masks that steer the kernels down each of their paths."""

import torch

from masking_fast import Mask


def shuffled(count, seed=0):
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def scattered_groups(classes, size):
    return Mask.from_groups((shuffled(classes) // size).tolist())


def random(classes, density, seed=0):
    cells = torch.rand(classes, classes, generator=torch.Generator().manual_seed(seed)) < density
    return Mask.from_dense(cells | torch.eye(classes, dtype=torch.bool))


def ladder(classes, *, scattered=False):
    """One label for each count of sources from 1 to C, and one row of each width."""
    cells = torch.ones(classes, classes, dtype=torch.bool).triu()
    order = shuffled(classes) if scattered else torch.arange(classes)
    return Mask.from_dense(cells[order][:, order])


def one_wide_row(classes):
    """Class 1 may be given any label."""
    return Mask.from_pairs([(1, given) for given in range(classes)], classes)


FAMILIES = {
    "identity": Mask.identity,
    "tridiagonal": Mask.tridiagonal,
    "column": lambda classes: Mask.column(classes, sorted({classes // 3, classes // 2})),
    "block": lambda classes: Mask.from_groups([y // 5 for y in range(classes)]),
    "groups": lambda classes: scattered_groups(classes, 7),
    "random": lambda classes: random(classes, 0.3),
    "full": Mask.full,
}
