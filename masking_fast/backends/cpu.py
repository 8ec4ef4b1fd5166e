"""The CPU back end. For now every job runs the reference's formulas."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from masking_fast.backends import reference, replay, value_checks
from masking_fast.backends.jobs import NAMES, Elbo
from masking_fast.backends.replay import empty_like, plain  # noqa: F401


def instruction_sets() -> list[str]:
    return ["portable"]


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    yield


class elbo(replay._Passes):
    def forward(self, logits: Tensor, target: Tensor, *more: Any) -> Any:  # type: ignore[override]
        value_checks.checked(self.job._replace(target=target))
        return super().forward(logits, target, *more)


def saved_size(job: Any) -> int:
    return replay.saved_size(job) if isinstance(job, Elbo) else 0


def transpose(batch: Tensor, out: Tensor) -> None:
    out.copy_(batch.mT)


def _forward(name: str, job: Any) -> Any:
    result = getattr(reference, name)(value_checks.checked(job))
    return result, result.new_empty(0).float()


for _name in list(NAMES.values())[2:]:
    globals()[f"{_name}_forward"] = partial(_forward, _name)
    globals()[f"{_name}_backward"] = lambda job, saved, grad, wanted: replay.backward(job, grad, wanted)
