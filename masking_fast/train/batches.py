"""How an epoch's images are shared out among steps, processes and accumulated passes."""

import math
from typing import NamedTuple

from torch import Tensor

from masking_fast._base.errors import InputError

FEWEST = 2  # BatchNorm cannot train on a batch of one.


class Pass(NamedTuple):
    """Forward and backward once. Its mean loss counts `weight` times, so a step's images count alike."""

    rows: Tensor
    weight: float


def plan_steps(
    order: Tensor, batch_size: int, accumulate: int, rank: int, processes: int
) -> list[list[Pass]]:
    """One process's passes in each step. No image is dropped or repeated, and all make as many passes."""
    fewest = FEWEST * processes
    if len(order) < fewest:
        raise InputError(f"training needs at least {fewest} images, and there are {len(order)}")
    step_size = batch_size * accumulate * processes
    # A last step with too few images joins the one before.
    steps = order.tensor_split(list(range(step_size, len(order) - fewest + 1, step_size)))
    plan = []
    for rows in steps:
        passes = min(accumulate, math.ceil(len(rows) / (batch_size * processes)), len(rows) // fewest)
        own = rows.tensor_split(passes * processes)[rank::processes]
        plan.append([Pass(part, len(part) * processes / len(rows)) for part in own])
    return plan
