"""The checks that read a tensor's values, which kernels make as they go and the reference needs made for it.

Each is an operator, so that compiled code runs it on real values. Its result is used, so it is kept.
"""

from typing import Any

import torch
from torch import Tensor

from masking_fast._base import operators, scalars
from masking_fast._base.torch_private import assert_on_device, transforms_active
from masking_fast.backends.jobs import LOSSES, Elbo, Head, Job, Product


def checked(job: Job) -> Job:
    fields: dict[str, Any] = {}
    if isinstance(job, LOSSES) and job.target is not None and not job.target.is_floating_point():
        fields["target"] = labels(job.target, job.options.layout.classes, job.options.ignore_index)
    if isinstance(job, Elbo | Head | Product) and job.leak is not None and _readable():
        fields["leak"] = job.leak + _check_leak(job.leak.detach())
    return job._replace(**fields)


def labels(target: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    return _check_labels(target, classes, ignore_index) if _readable() else target


def _readable() -> bool:
    """Under torch.func values cannot be read; a stray label then fails where it is used as an index."""
    return not transforms_active()


def _labels_in_range(target: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    stray = (target < 0) | (target >= classes)
    if ignore_index is not None:
        stray &= target != ignore_index
    if not target.is_cpu:
        assert_on_device(~stray.any(), "target is out of range")
    elif stray.any():
        raise IndexError(f"target {int(target[stray][0])} is out of range for {classes} classes")
    return target.clone()


def _zero_if_in_range(leak: Tensor) -> Tensor:
    if leak.is_cpu:
        scalars.fraction("leak", leak.item())
    else:
        assert_on_device((leak >= 0) & (leak <= 1), "leak must be between 0 and 1")
    return torch.zeros_like(leak)


def _like(tensor: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(tensor)


_check_labels = operators.define(
    "check_labels", "(Tensor target, SymInt classes, SymInt? ignore_index) -> Tensor", _labels_in_range, _like
)
_check_leak = operators.define("check_leak", "(Tensor leak) -> Tensor", _zero_if_in_range, _like)
