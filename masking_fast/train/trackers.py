"""The Accelerator of one run, and the experiment trackers that it logs to."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from masking_fast._base.errors import InputError, require_known
from masking_fast.train import ranks
from masking_fast.train.settings import Settings

PROJECT = "masking-fast"


def require_installed(trackers: tuple[str, ...]) -> None:
    """Accelerate would pass over a missing one in silence."""
    for name in trackers:
        require_known("tracker", name, list(LOGGER_TYPE_TO_CLASS))
        if name not in map(str, get_available_trackers()):
            raise InputError(f"--tracker {name} needs that package: install it")


@contextmanager
def tracked_accelerator(settings: Settings, folder: Path | None) -> Iterator[Accelerator]:
    """The classifier casts for itself, so runs of different precisions can share a process."""
    accelerator = Accelerator(
        cpu=ranks.on_cpu(),
        mixed_precision="no",
        log_with=list(settings.tracker) or None,
        project_dir=folder and str(folder / "logs"),
        # Training reads no buffer that differs between processes. Scoring broadcasts them.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )
    # Accelerate does not take the argument that replaces it.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
    config = {name: value for name, value in asdict(settings).items() if isinstance(value, int | float | str)}
    accelerator.init_trackers(PROJECT, config)
    try:
        yield accelerator
    finally:
        for tracker in accelerator.trackers:  # end_training would also leave the process group.
            tracker.finish()
