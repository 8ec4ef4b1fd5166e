"""What the trainer prints on."""

import io
import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from masking_fast.train import ranks


def open_console(stderr: bool = False) -> Console:
    """Names and paths are never wrapped, or read as markup. One process speaks for all."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that it cannot encode must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    quiet = not ranks.world().is_main_process
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet, stderr=stderr)


def progress_bar(console: Console, shown: bool = True) -> Progress:
    """A bar that vanishes when done, and that a log file never sees."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not (shown and console.is_terminal),
        redirect_stdout=not console.stderr,
    )
