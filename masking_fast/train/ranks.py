"""The processes of a run, and how they agree. With one process, each of these is a plain call."""

import os
from collections.abc import Callable
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env

from masking_fast.data.errors import USER_ERRORS

T = TypeVar("T")


def on_cpu() -> bool:
    """Accelerate must be told. Otherwise each process that torchrun starts on a CPU would train alone."""
    return parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()


def world() -> PartialState:
    """This process's device and rank. The first call joins the process group."""
    return PartialState(cpu=on_cpu())


def processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def own_rows(count: int) -> range:
    """This process's share of `count` rows. No row is repeated to make the shares even."""
    return range(world().process_index, count, world().num_processes)


def on_each(action: Callable[[], T]) -> list[T]:
    """Every process's result. If the user's input fails on one, all raise its error, and none hangs."""
    if world().num_processes == 1:
        return [action()]
    try:
        outcome: T | Exception = action()
    except USER_ERRORS as error:
        outcome = error
    outcomes = gather_object([outcome])
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_main(action: Callable[[], T]) -> T:
    """Run in the first process, which alone touches a run's folder, and give all its result."""
    return on_each(lambda: action() if world().is_main_process else None)[0]  # type: ignore[return-value]
