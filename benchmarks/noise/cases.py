"""The noises and the masks that the suite crosses. Rows are true classes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import masking_fast as mf
from benchmarks.noise.data import Data
from masking_fast.data.noise import corrupt, named_noise

CLASSES = 10
PAPER_NOISES = ("tridiagonal", "column", "block")
_STAY = torch.eye(CLASSES)


def _drawn_noise(seed: int) -> Tensor:
    """Each class has two flips to other classes, both drawn at random, with odds between 0 and 0.8."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(1 - _STAY, 2, generator=generator)
    odds = _STAY.scatter(1, labels, 0.8 * torch.rand(CLASSES, 2, generator=generator))
    return odds / odds.sum(1, keepdim=True)


NOISES = {name: named_noise(name, [*map(str, range(CLASSES))]).to_dense() for name in PAPER_NOISES} | {
    "pairs": 0.55 * _STAY + 0.45 * _STAY.roll(1, 1),
    "sink": 0.65 * _STAY + 0.35 * _STAY[3],
    "uniform": 0.5 * _STAY + 0.5 / CLASSES,
    "none": _STAY,
    "drawn 1": _drawn_noise(1),
    "drawn 2": _drawn_noise(2),
    "drawn 3": _drawn_noise(20),
    "drawn 4": _drawn_noise(21),
    "drawn 5": _drawn_noise(22),
}
MASKS = ("right", "transposed", "unrelated", "half right", "too wide", "none")


def with_noise(data: Data, noise: str, seed: int) -> Data:
    return replace(data, given=corrupt(data.true, mf.Transition.from_dense(NOISES[noise]), seed))


def noisy(data: Data, noise: str) -> Callable[[int], Data]:
    return partial(with_noise, data, noise)


def mask(noise: str, name: str) -> mf.Mask:
    right = NOISES[noise] > 0
    unrelated = _STAY.roll(4, 1).bool() | _STAY.roll(7, 1).bool()
    flips = {
        "right": right,
        "transposed": right.T,
        "unrelated": unrelated,
        "half right": torch.where(torch.arange(CLASSES)[:, None] < CLASSES // 2, right, unrelated),
        "too wide": right | right.T | unrelated,
        "none": torch.ones_like(right),
    }
    return mf.Mask.from_dense(flips[name] | _STAY.bool())


def masks_for(noise: str) -> dict[str, mf.Mask]:
    """Each distinct mask once: a symmetric noise's transposed mask is its right one."""
    masks: dict[str, mf.Mask] = {}
    for name in MASKS:
        if (made := mask(noise, name)) not in masks.values():
            masks[name] = made
    return masks


def held_out(learner: str, noise: str, long_tailed: bool) -> bool:
    """The rows, with all their masks, on which no constant of the rule was chosen: those of two drawn
    noises, and a third of the others but for the perceptron's long tails."""
    turn = list(NOISES).index(noise) + long_tailed + 2 * (learner == "features")
    return noise in ("drawn 3", "drawn 5") or (turn % 3 == 2 and (learner == "features" or not long_tailed))
