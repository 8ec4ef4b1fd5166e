"""The processes of a run, and how they agree. With one process, each of these is a plain call."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, parse_flag_from_env

from masking_fast._base.errors import USER_ERRORS

T = TypeVar("T")


def on_cpu() -> bool:
    """Accelerate must be told. Otherwise each process that torchrun starts on a CPU would train alone."""
    return parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()


def world() -> PartialState:
    """This process's device and rank. The first call joins the process group."""
    return PartialState(cpu=on_cpu())


@atexit.register
def _leave() -> None:
    """Gloo's threads free their last tensors late, which aborts a Python that is shutting down."""
    if dist.is_available() and dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()


def processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def own_rows(count: int) -> range:
    """This process's share of `count` rows. No row is repeated to make the shares even."""
    return range(world().process_index, count, world().num_processes)


def on_each(action: Callable[[], T]) -> list[T]:
    """Every process's result. If the user's input fails on one, all raise its error, and none hangs."""
    if world().num_processes == 1:
        return [action()]
    return [_result(outcome) for outcome in gather_object([_outcome(action)])]


def on_main(action: Callable[[], T]) -> T:
    """Run in the first process, which alone touches a run's folder, and give all its result or its error."""
    if world().num_processes == 1:
        return action()
    # A gather would make room for a checkpoint from every process, on every device.
    [outcome] = broadcast_object_list([_outcome(action) if world().is_main_process else None])
    return _result(outcome)


@contextmanager
def watched() -> Iterator[None]:
    """Says so if another process is lost. Gloo raises a plain RuntimeError, from whichever call was next."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistNetworkError) and "gloo/transport" not in str(error):
            raise
        raise ConnectionError(
            "another process of this run has stopped, or does not answer: see its output, "
            "and repeat the command to continue"
        ) from error


def _outcome(action: Callable[[], T]) -> T | Exception:
    try:
        return action()
    except USER_ERRORS as error:
        return error


def _result(outcome: T | Exception) -> T:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
